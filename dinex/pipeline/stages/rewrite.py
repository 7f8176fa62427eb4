"""SVG or a baseline as a stage: rewrite rows in a seeded order, and stop at the cap."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from dinex.augmentation.baselines.word_spans import find_plain_words, find_replaceable_words
from dinex.augmentation.provenance import create_id, create_rejection_record, create_rewrite_record
from dinex.augmentation.rewriter import Candidate, RewriteConfig, Rewriter
from dinex.augmentation.selection import RewriteSelection
from dinex.data.corpus import Corpus, CorpusEntry
from dinex.data.formats.delimited import Record
from dinex.data.sampling import sample_rows
from dinex.data.schema import Row
from dinex.engines.completions import FailureReason
from dinex.engines.failures import (
    MAX_REPORTED_IDS,
    describe_generation_failure,
    has_generation_failed,
)
from dinex.errors import RunError
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.row_cache import RowCache
from dinex.pipeline.stages.augmentation import (
    AugmentationStage,
    iter_added_rows,
    list_too_long_ids,
    sample_texts,
)
from dinex.pipeline.stages.rewrite_cache import is_stage_invalid, remove_invalid_shards
from dinex.pipeline.stages.rewrite_methods import REWRITE_METHODS, RewriteMethod
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.memory_estimates import describe_inference_resources
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import create_shards
from dinex.storage.store import Artifact


class RewriteStage(AugmentationStage):
    """Rewrites the explanations of `corpus` with the method `method_name`.

    It is no `MapStage`, because it consumes shards as they complete and cancels the rest at the
    cap. The shards are in an artifact of their own, whose key has no cap and no corpus.
    """

    def __init__(self, context: RunContext, method_name: str, corpus: Corpus) -> None:
        config: RewriteConfig = getattr(context.job.augment, method_name)
        self._config, self._method_name, self._corpus = config, method_name, corpus
        self._method = REWRITE_METHODS[method_name](context)
        self._row_cap = config.compute_cap(corpus.explained_row_count)
        self._max_tried_rows = config.compute_max_tried_rows(corpus.explained_row_count)
        replaces_words = method_name in ("rep", "cr")
        self._shard_artifact = keys.get_rewrites_artifact(
            context.store,
            method_name,
            self._method.key,
            rewrites_per_row=config.per_row,
            attempt_count=config.attempts,
            seed=context.job.seed,
            has_protected_words=replaces_words and _has_protected_words(corpus),
        )
        get_artifact = functools.partial(
            keys.get_selected_rewrites_artifact,
            context.store,
            method_name,
            self._shard_artifact,
            corpus_hash=corpus.content_hash,
            row_cap=self._row_cap,
            max_tried_rows=self._max_tried_rows,
        )
        artifact = get_artifact()
        # Generators that were trained on the invalid rows hold the first key.
        if method_name == "svg" and artifact.is_complete and is_stage_invalid(artifact):
            artifact = get_artifact(is_reparsed=True)
        size = f"up to {self._row_cap:,} from {self._max_tried_rows:,} rows"
        super().__init__(context, self._method.title, size, artifact)

    def select_added_rows(self, train_rows: Sequence[Row]) -> Sequence[Row]:
        labels = {row.label for row in train_rows}
        rows = (row for row in iter_added_rows(self.artifact) if row.label in labels)
        return sample_rows(rows, self._config.compute_cap(len(train_rows)), self.context.job.seed)

    def validate_inputs(self) -> None:
        if self._row_cap and self._max_tried_rows:
            self._method.validate_texts(sample_texts(self._corpus))

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        if not self._row_cap:
            return ()
        return [source for source, _ in self._method.loaded_models]

    def describe_resources(self) -> str:
        request = self._method.resource_request
        use_gpu = request.has_model and self.context.cluster.hardware.device == "cuda"
        return describe_inference_resources(
            self._method.loaded_models,
            self.context.job.resources,
            request.gpu_count if use_gpu else 0,
            request.default_worker_count,
        )

    def compute_artifact(self, dispatcher: Dispatcher) -> None:
        corpus, method, shard_artifact = self._corpus, self._method, self._shard_artifact
        selection = RewriteSelection(corpus, self._row_cap, self._max_tried_rows)
        if self._method_name == "svg":
            shards = create_shards(_iter_texts(selection), method.shard_rows)
            remove_invalid_shards(shard_artifact, shards)
        cache = RowCache(shard_artifact, _iter_texts(selection))
        completed_names = dispatcher.map_shards(
            self.title,
            shard_artifact,
            cache.create_pending_shards(method.shard_rows),
            _RewriterFactory(method, shard_artifact, self._config, self.context.job.seed),
            method.resource_request,
        )
        with closing(completed_names):
            results = cache.iter_results(_iter_texts(selection), completed_names)
            selection.add_candidates([Candidate(**item) for item in items] for items in results)
        if has_generation_failed(selection.kept_count, selection.rejection_counts):
            # Otherwise the same command would fail again once the endpoint is fixed.
            cache.discard_results()
            raise RunError(self._describe_failure(selection))
        summary = {
            "method": self._method_name,
            "model": method.model_name,
            "rows": corpus.row_count,
            "left_out": dict(+corpus.excluded_counts),
            "too_long_ids": list_too_long_ids(corpus),
            "tried": selection.tried_count,
            "untried": corpus.row_count - corpus.excluded_counts.total() - selection.tried_count,
            "cap": self._row_cap,
            "kept": selection.kept_count,
            "rejected": dict(selection.rejection_counts.most_common()),
            "failed_ids": self._find_failed_ids(selection),
        }
        added, rejected = self._iter_added(selection), self._iter_rejected(selection)
        self._save_results(corpus, added, rejected, summary)

    def _find_failed_ids(self, selection: RewriteSelection) -> dict[str, list[str]]:
        """Return the first ids of the rows that got no completion, for each reason."""
        failed_ids: dict[str, list[str]] = {}
        for index, _, candidate in selection.iter_candidates(kept=False):
            if candidate.reason in FailureReason:
                row_ids = failed_ids.setdefault(str(candidate.reason), [])
                if len(row_ids) < MAX_REPORTED_IDS:
                    row_id = self._corpus.get_entry(index).row.id
                    if row_id not in row_ids:
                        row_ids.append(row_id)
        return failed_ids

    def _describe_failure(self, selection: RewriteSelection) -> str:
        details = (
            f"id {self._corpus.get_entry(index).row.id!r}: {candidate.detail}"
            for index, _, candidate in selection.iter_candidates(kept=False)
            if candidate.detail
        )
        cause = describe_generation_failure(
            selection.rejection_counts, f"augment.{self._method_name}", next(details, None)
        )
        return f"{self.title} kept no rewrite of {selection.tried_count:,} rows: {cause}"

    def _iter_added(self, selection: RewriteSelection) -> Iterator[tuple[Row, Record]]:
        ordinal = 0
        for index, position, candidate in selection.iter_candidates(kept=True):
            entry = self._corpus.get_entry(index)
            ordinal = 1 if position == 1 else ordinal + 1
            # The input may hold rows that an earlier run added.
            while self._corpus.has_id(create_id(entry, self._method_name, ordinal)):
                ordinal += 1
            row = dataclasses.replace(entry.row, explanations=(candidate.text,))
            yield row, self._create_record(entry, ordinal, candidate)

    def _iter_rejected(self, selection: RewriteSelection) -> Iterator[Record]:
        for entry, reason in self._corpus.iter_unusable_entries():
            yield self._create_rejection(entry, Candidate("", reason))
        for index, _, candidate in selection.iter_candidates(kept=False):
            yield self._create_rejection(self._corpus.get_entry(index), candidate)

    def _create_rejection(self, entry: CorpusEntry, candidate: Candidate) -> Record:
        record = self._create_record(entry, 0, candidate)
        return create_rejection_record(record, str(candidate.reason), candidate.detail)

    def _create_record(self, entry: CorpusEntry, ordinal: int, candidate: Candidate) -> Record:
        model_name = self._method.model_name
        return create_rewrite_record(entry, ordinal, candidate, self._method_name, model_name)


def _iter_texts(selection: RewriteSelection) -> Iterator[str]:
    return (text for _, text in selection.iter_source_texts())


def _has_protected_words(corpus: Corpus) -> bool:
    texts = corpus.iter_texts()
    return any(find_replaceable_words(text) != find_plain_words(text) for text in texts)


@dataclass(frozen=True)
class _RewriterFactory:
    method: RewriteMethod
    artifact: Artifact
    config: RewriteConfig
    seed: int

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        generate_candidates = self.method.create_generator(allocation, self.artifact)
        return Rewriter(generate_candidates, self.config.per_row, self.config.attempts, self.seed)
