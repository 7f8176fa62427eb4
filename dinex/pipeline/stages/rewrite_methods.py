"""For each rewriting method: its key, its checks, and how a worker loads it."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from dinex.augmentation.baselines.cr import generate_cr_candidates
from dinex.augmentation.baselines.eda import generate_eda_candidates
from dinex.augmentation.baselines.rep import generate_rep_candidates
from dinex.augmentation.baselines.wordnet import WordNet, read_wordnet_files
from dinex.augmentation.rewriter import CandidateGenerator
from dinex.augmentation.svg.method import SvgGenerator
from dinex.hashing import compute_hash
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.language_model import LanguageModel
from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.store import Artifact

CR_SHARD_ROWS = 512
RULE_SHARD_ROWS = 8192


class RewriteMethod(ABC):
    """It is pickled for the workers, so it keeps no reference to the `RunContext`."""

    title: str
    shard_rows: int
    model_name: str | None = None
    key: object = ()
    """Everything about the method that can change a rewrite."""
    resource_request = ResourceRequest(has_model=False)
    loaded_models: Sequence[tuple[ModelSource, str]] = ()
    """Each worker's models, with their precisions."""

    def validate_texts(self, texts: Sequence[str]) -> None:  # noqa: B027
        """Raise InputError if the method cannot rewrite `texts`, a sample of the explanations."""

    @abstractmethod
    def create_generator(
        self, allocation: WorkerAllocation, artifact: Artifact
    ) -> CandidateGenerator:
        """Load the method on a worker, whose results go to `artifact`."""


class SvgMethod(RewriteMethod):
    title = "Rewrite by SVG"

    def __init__(self, context: RunContext) -> None:
        self._language_model = LanguageModel(context, context.job.augment.svg, "augment.svg")
        self._config = config = self._language_model.config
        self.model_name, self.shard_rows = config.model, self._language_model.shard_rows
        self.resource_request = self._language_model.resource_request
        self.loaded_models = self._language_model.loaded_models
        self._meaning_model, meaning_check = None, None
        if config.meaning.check:
            self._meaning_model = context.resolve_model(config.meaning.model)
            meaning_check = (self._meaning_model, config.meaning.threshold)
            self.resource_request = dataclasses.replace(self.resource_request, has_model=True)
            self.loaded_models = [*self.loaded_models, (self._meaning_model, "fp32")]
        methods = config.get_methods()
        # The first attempt by each method is greedy.
        has_sampling = config.per_row * config.attempts > len(methods)
        self.key = keys.get_svg_method_key(
            self._language_model.key,
            [(method, config.prompts.get_instructions(method)) for method in methods],
            config.max_new_tokens,
            config.temperature if has_sampling else None,
            meaning_check,
        )

    def validate_texts(self, texts: Sequence[str]) -> None:
        self._language_model.validate_texts(texts)
        if self._meaning_model:
            from dinex.pipeline.stages.preflight import check_meaning_model

            check_meaning_model(self._meaning_model, texts)

    def create_generator(
        self, allocation: WorkerAllocation, artifact: Artifact
    ) -> CandidateGenerator:
        check_meaning = None
        if source := self._meaning_model:
            from dinex.inference.entailment import EntailmentScorer

            scorer = EntailmentScorer(source.fetch_files(), allocation.device, source.name)
            check_meaning = scorer.score_bidirectionally
        engine = self._language_model.create_engine(allocation, artifact)
        return SvgGenerator(engine, self._config, check_meaning)


class EdaMethod(RewriteMethod):
    title = "Edit by EDA"

    def __init__(self, _context: RunContext) -> None:
        self.shard_rows = RULE_SHARD_ROWS

    def create_generator(
        self, allocation: WorkerAllocation, artifact: Artifact
    ) -> CandidateGenerator:
        return generate_eda_candidates


class RepMethod(RewriteMethod):
    title, model_name = "Replace by REP", "WordNet"

    def __init__(self, context: RunContext) -> None:
        # The files' content goes to the workers, whose nodes need not have WordNet.
        self._wordnet_files = read_wordnet_files(context.job.augment.rep.wordnet)
        self.key, self.shard_rows = compute_hash(self._wordnet_files), RULE_SHARD_ROWS

    def create_generator(
        self, allocation: WorkerAllocation, artifact: Artifact
    ) -> CandidateGenerator:
        return functools.partial(generate_rep_candidates, WordNet(self._wordnet_files))


class CrMethod(RewriteMethod):
    title, resource_request = "Rebuild by C&R", ResourceRequest()

    def __init__(self, context: RunContext) -> None:
        self.model_name = context.job.augment.cr.model
        self._source = context.resolve_model(self.model_name)
        self.key, self.shard_rows = self._source.identity, CR_SHARD_ROWS
        self.loaded_models = [(self._source, "fp32")]

    def validate_texts(self, texts: Sequence[str]) -> None:
        from dinex.inference.mask_filler import WINDOW_TOKENS
        from dinex.pipeline.stages.preflight import check_encoder

        check_encoder(self._source, [texts], WINDOW_TOKENS + 2)

    def create_generator(
        self, allocation: WorkerAllocation, artifact: Artifact
    ) -> CandidateGenerator:
        from dinex.inference.mask_filler import MaskFiller

        mask_filler = MaskFiller(self._source.fetch_files(), allocation.device, self._source.name)
        return functools.partial(generate_cr_candidates, mask_filler)


REWRITE_METHODS: dict[str, Callable[[RunContext], RewriteMethod]] = {
    "svg": SvgMethod,
    "eda": EdaMethod,
    "rep": RepMethod,
    "cr": CrMethod,
}
