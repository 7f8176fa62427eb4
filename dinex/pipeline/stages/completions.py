"""A stage of a language model's completions, for a study's judge or reader."""

import functools
from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dinex.config.study import StudyModelConfig
from dinex.data.schema import Completion
from dinex.engines.completions import FailedCompletion, FailureReason, has_markup
from dinex.engines.failures import EMPTY, TRUNCATED, describe_generation_failure
from dinex.errors import RunError
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.language_model import LanguageModel
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.shards import Shard, create_shards
from dinex.storage.store import Artifact


class CompletionStage(MapStage):
    """Completes prompts that hold explanations from its `dependencies`.

    `section` is the study's key for `config`. `default_max_new_tokens` applies unless `config` has
    its own limit. All stages with the same model and limit share one artifact.
    """

    def __init__(
        self,
        context: RunContext,
        title: str,
        row_count: int,
        dependencies: Sequence[Stage],
        *,
        section: str,
        config: StudyModelConfig,
        default_max_new_tokens: int,
    ) -> None:
        self.model = LanguageModel(context, config, section)
        self._max_new_tokens = config.max_new_tokens or default_max_new_tokens
        artifact = context.get_or_create(
            ("completions", section), functools.partial(self._select_artifact, context)
        )
        super().__init__(context, title, f"{row_count:,} rows", artifact, dependencies)

    @abstractmethod
    def list_prompts(self) -> list[str]:
        """The dependencies are complete. A prompt that repeats is completed once."""

    @property
    def work_id(self) -> Hashable:
        return self.artifact.path, self.title

    def is_cached(self) -> bool:
        # The shards are named by their prompts, which do not exist before the explanations do.
        return all(stage.is_cached() for stage in self.dependencies) and super().is_cached()

    def validate_inputs(self) -> None:
        self.model.validate_texts([])

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        return [source for source, _ in self.model.loaded_models]

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return self.model.loaded_models

    def get_resource_request(self) -> ResourceRequest:
        return self.model.resource_request

    def iter_shards(self) -> Iterator[Shard]:
        return create_shards(dict.fromkeys(self.list_prompts()), self.model.shard_rows)

    def create_worker_factory(self) -> _EngineFactory:
        return _EngineFactory(self.model, self.artifact, self._max_new_tokens)

    def load_completions(self) -> dict[str, Completion]:
        """Return each prompt's completion. If none has any text, raise RunError with the cause."""
        completions = list(map(_deserialize_completion, self.iter_results()))
        if completions and not any(completion.text for completion in completions):
            # Otherwise the same command would fail again once the endpoint is fixed.
            for shard in self.iter_shards():
                self.artifact.remove_file(shard.name)
            cause = _describe_failures(completions, self.model.section)
            raise RunError(f"the {self.model.section} gave no usable completion: {cause}")
        return dict(zip(dict.fromkeys(self.list_prompts()), completions, strict=True))

    def _select_artifact(self, context: RunContext) -> Artifact:
        arguments = (context.store, self.model.key, self._max_new_tokens)
        artifact = keys.get_completions_artifact(*arguments)
        if _has_unparsed_completions(artifact):
            return keys.get_completions_artifact(*arguments, is_reparsed=True)
        return artifact


@dataclass(frozen=True)
class _EngineFactory:
    model: LanguageModel[StudyModelConfig]
    artifact: Artifact
    max_new_tokens: int

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        engine = self.model.create_engine(allocation, self.artifact)
        return functools.partial(engine.generate, max_new_tokens=self.max_new_tokens)


def _deserialize_completion(stored: str | dict[str, Any]) -> Completion:
    # Versions up to 0.3.0 stored the text alone.
    if isinstance(stored, str):
        return Completion(stored)
    if "reason" in stored:
        reason = FailureReason(stored["reason"])
        return FailedCompletion(reason=reason, detail=stored["detail"])
    return Completion(**stored)


def _has_unparsed_completions(artifact: Artifact) -> bool:
    """Whether a version up to 0.3.0 stored reasoning in `artifact`, or a shard without any text."""
    for name in artifact.list_files():
        if not name.startswith("shard-"):
            continue
        try:
            texts = [stored for stored in artifact.read_json(name) if isinstance(stored, str)]
        except ValueError:
            # The store reports and recomputes a corrupt shard.
            continue
        if texts and (not any(texts) or any(has_markup(text, "") for text in texts)):
            return True
    return False


def _describe_failures(completions: Sequence[Completion], section: str) -> str:
    reason_counts: Counter[str] = Counter()
    detail = None
    for completion in completions:
        if isinstance(completion, FailedCompletion):
            reason_counts[completion.reason] += 1
            detail = detail or completion.detail
        else:
            reason_counts[TRUNCATED if completion.truncated else EMPTY] += 1
    return describe_generation_failure(reason_counts, section, detail)
