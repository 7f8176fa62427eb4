"""SSS's stages: train the scorer, score the candidates, and select the rows to add."""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dinex.augmentation.provenance import create_rejection_record, create_retrieval_record
from dinex.augmentation.sss import Ranking, SssSample
from dinex.config.job import JobConfig
from dinex.data.corpus import Corpus, CorpusEntry
from dinex.data.formats.delimited import Record
from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.notices import describe_reading
from dinex.data.parsing.reader import Reader
from dinex.data.schema import Row
from dinex.data.sources.files import resolve_input_files
from dinex.data.sources.registry import get_dataset_files
from dinex.errors import InputError
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.stages.augmentation import (
    AugmentationStage,
    iter_added_rows,
    list_too_long_ids,
    sample_texts,
)
from dinex.pipeline.train_stage import TrainingInputs, TrainStage, create_training_setup
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import Shard, create_shards
from dinex.storage.store import Artifact

log = logging.getLogger(__name__)

SHARD_ROWS = 1024
VALIDATION_ROWS = 50


class ScorerTrainStage(TrainStage):
    """Trains the model that tells the explanations of the first of `corpora` from the second's."""

    def __init__(
        self, context: RunContext, sample: SssSample, corpora: tuple[Corpus, Corpus]
    ) -> None:
        config = context.job.augment.sss
        self._sample, self._corpora = sample, corpora
        self.is_encoder_frozen = config.freeze_encoder
        self._validation_items = [(text, 1.0) for text in sample.held_out_main[:VALIDATION_ROWS]]
        self._validation_items += [(text, 0.0) for text in sample.held_out_extra[:VALIDATION_ROWS]]
        setup = create_training_setup(context, config.model, config.training)
        artifact = keys.get_scorer_artifact(
            context.store,
            setup,
            sample.train,
            self._validation_items,
            is_encoder_frozen=config.freeze_encoder,
        )
        size = f"{len(sample.train):,} rows"
        super().__init__(context, "Train the SSS scorer", size, artifact, setup)

    def validate_model(self) -> None:
        from dinex.models.networks.scorer import MAX_SCORER_TOKENS
        from dinex.pipeline.stages.preflight import check_encoder

        check_encoder(self.setup.source, map(sample_texts, self._corpora), MAX_SCORER_TOKENS)

    def create_training_inputs(self) -> TrainingInputs:
        from dinex.training.tasks import create_scorer_task

        create_task = functools.partial(create_scorer_task, freeze_encoder=self.is_encoder_frozen)
        return TrainingInputs(create_task, self._sample.train, self._validation_items, tuple)


class ScoreStage(MapStage):
    """Scores the held-out main explanations of `sample`, and then its candidates."""

    def __init__(self, context: RunContext, scorer: ScorerTrainStage, sample: SssSample) -> None:
        self._scorer, self._sample = scorer, sample
        artifact = keys.get_scores_artifact(context.store, scorer.artifact)
        row_count = len(sample.held_out_main) + sample.candidate_count
        super().__init__(context, "Score extra rows", f"{row_count:,} rows", artifact, [scorer])

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return [(self._scorer.setup.source, "fp32")]

    def iter_shards(self) -> Iterator[Shard]:
        candidates = (text for _, text in self._sample.iter_candidates())
        return create_shards(itertools.chain(self._sample.held_out_main, candidates), SHARD_ROWS)

    def create_worker_factory(self) -> _ScorerFactory:
        return _ScorerFactory(self._scorer.artifact)


class SssStage(AugmentationStage):
    """Selects the extra rows that are most like the `main` corpus. It creates its dependencies.

    The cap is a fraction of `base_row_count`.
    """

    def __init__(self, context: RunContext, main: Corpus, base_row_count: int) -> None:
        self._config = config = context.job.augment.sss
        self._main, self._overlap_count = main, 0
        self._extra = Corpus(self._iter_extra_entries(context.job), context.job.seed)
        self._sample = sample = SssSample(main, self._extra, config)
        self._row_cap = config.compute_cap(base_row_count, sample.candidate_count)
        self.scorer = ScorerTrainStage(context, sample, (main, self._extra))
        self._score_stage = ScoreStage(context, self.scorer, sample)
        artifact = keys.get_sss_artifact(
            context.store,
            self._score_stage.artifact,
            main_hash=main.content_hash,
            extra_hash=self._extra.content_hash,
            overlap_count=self._overlap_count,
            candidate_count=sample.candidate_count,
            row_cap=self._row_cap,
            random_fraction=config.random_share,
        )
        size = f"up to {self._row_cap:,} rows"
        super().__init__(context, "Select by SSS", size, artifact, [self._score_stage])

    def select_added_rows(self, train_rows: Sequence[Row]) -> Iterable[Row]:
        row_cap = self._config.compute_cap(len(train_rows), self._row_cap)
        return itertools.islice(iter_added_rows(self.artifact), row_cap)

    def compute_artifact(self, dispatcher: Dispatcher) -> None:
        config, extra, sample = self._config, self._extra, self._sample
        scores = self._score_stage.iter_results()
        ranking = Ranking(sample, scores, self._row_cap, config.random_share)
        overlap_counts = Counter(in_main=self._overlap_count)
        summary = {
            "method": "sss",
            "model": config.model,
            "rows": self._main.row_count,
            "extra_rows": extra.row_count + self._overlap_count,
            "left_out": dict(extra.excluded_counts + sample.count_excluded_rows() + overlap_counts),
            "too_long_ids": list_too_long_ids(self._main, extra),
            "candidates": sample.candidate_count,
            "threshold": ranking.threshold,
            "passed": ranking.passed_count,
            "cap": self._row_cap,
            "kept": ranking.kept_count,
            "rejected": dict(+ranking.rejection_counts),
            "densities": ranking.densities,
        }
        added, rejected = self._iter_added(ranking), self._iter_rejected(ranking)
        self._save_results(self._main, added, rejected, summary)

    def _iter_extra_entries(self, job: JobConfig) -> Iterator[CorpusEntry]:
        columns = ColumnMapping(saved=job.data.columns, needs_context=job.kind != "augment")
        for name, paths in _list_extra_corpora(job):
            has_explanations = False
            reader = Reader(columns, with_labels=False)
            for entry in reader.iter_entries(*paths):
                has_explanations |= bool(entry.row.explanation)
                if self._main.has_normalized_text(entry.row.explanation):
                    self._overlap_count += 1
                else:
                    yield dataclasses.replace(entry, origin=name)
            for line in describe_reading(reader):
                log.info("%s: %s", name, line)
            if not has_explanations:
                raise InputError(f"augment.sss: {name} has no explanations")

    def _iter_added(self, ranking: Ranking) -> Iterator[tuple[Row, Record]]:
        for index, score in ranking.iter_selected():
            entry = self._extra.get_entry(index)
            row = dataclasses.replace(entry.row, explanations=entry.row.explanations[:1])
            yield row, create_retrieval_record(entry, score, self._config.model)

    def _iter_rejected(self, ranking: Ranking) -> Iterator[Record]:
        model = self._config.model
        for entry, reason in self._extra.iter_unusable_entries():
            yield create_rejection_record(create_retrieval_record(entry, None, model), reason)
        for index, score, reason in ranking.iter_rejected():
            entry = self._extra.get_entry(index)
            yield create_rejection_record(create_retrieval_record(entry, score, model), reason)


def _list_extra_corpora(job: JobConfig) -> list[tuple[str, list[Path]]]:
    """Return each corpus's name and files. A lone file's name has no directory if it is unique."""
    config = job.augment.sss
    if job.data.dataset in config.datasets:
        raise InputError(f"augment.sss.datasets: {job.data.dataset} is the job's own dataset")
    corpora = [
        (str(name), get_dataset_files(name, "train", job.data.root)) for name in config.datasets
    ]
    files = {location: resolve_input_files(location) for location in config.files}
    short_names = {
        location: paths[0].name if len(paths) == 1 else location
        for location, paths in files.items()
    }
    name_counts = Counter(short_names.values())
    for location, short_name in short_names.items():
        corpora.append((short_name if name_counts[short_name] == 1 else location, files[location]))
    return corpora


@dataclass(frozen=True)
class _ScorerFactory:
    scorer: Artifact

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.inference.text_scorer import TextScorer

        return TextScorer(self.scorer.get_local_model(), allocation.device)
