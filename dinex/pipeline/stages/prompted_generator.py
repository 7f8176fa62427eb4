"""The stage in which a prompted chat model explains rows."""

import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dinex.config.job import extract_model_config
from dinex.data.disk_backed import filter_items
from dinex.data.sampling import compute_fingerprint, sample_training_rows
from dinex.data.schema import Row, Task
from dinex.data.sources.registry import Split
from dinex.engines.config import (
    LanguageModelConfig,
)
from dinex.errors import InputError
from dinex.hashing import compute_hash
from dinex.inference.explainer import Explainer
from dinex.models.config import FewShotPrompt, GeneratorConfig
from dinex.models.manifest import Manifest
from dinex.models.preprocessing.few_shot import (
    create_prompts,
    find_common_phrases,
    select_demonstrations,
)
from dinex.models.preprocessing.prompts import SINGLE_GENERATOR, check_prompt
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.explain import ExplainStage
from dinex.pipeline.stages.language_model import LanguageModel, create_chat_model
from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.store import Artifact

_CANDIDATE_ROWS = 2000


class PromptedExplainStage(ExplainStage):
    """Explains `splits` of `rows`, with demonstrations from its training rows.

    A row is never its own demonstration: no demonstration repeats a validation or test row, and
    `rows_to_explain` lacks the training rows that are demonstrations.
    """

    def __init__(
        self,
        context: RunContext,
        task: Task,
        rows: Mapping[Split, Sequence[Row]],
        splits: Sequence[Split],
    ) -> None:
        job, section = context.job, context.job.generator
        config = extract_model_config(GeneratorConfig, section)
        check_prompt(task, config)
        model_config = LanguageModelConfig(section.model, section.engine, section.endpoint)
        self._model = create_chat_model(context, model_config, "generator")
        self.shard_rows = self._model.shard_rows
        candidates = _sample_candidates(task, rows, job.seed)
        count = section.demonstrations
        if "train" in splits:
            count = min(count, len(rows["train"]) // 2)
        demonstrations = select_demonstrations(task, candidates, count, job.check.attempts)
        self._prompts = create_prompts(
            task,
            demonstrations,
            section.instruction,
            config.prompt,
            find_common_phrases(candidates),
        )
        self.retry_key = self._prompts[1:]
        rows_to_explain = {split: rows[split] for split in splits}
        if "train" in splits:
            fingerprints = set(map(compute_fingerprint, demonstrations[0]))
            rows_to_explain["train"] = filter_items(
                rows["train"], lambda row: compute_fingerprint(row) not in fingerprints
            )
        artifact = keys.get_prompted_explanations_artifact(
            context.store, self._model.key, config, self._prompts[0]
        )
        super().__init__(context, artifact, config, rows_to_explain, {})

    def validate_inputs(self) -> None:
        from dinex.engines.vllm_engine import MAX_PROMPT_TOKENS
        from dinex.pipeline.stages.preflight import check_chat_generator

        self._model.validate_texts(())
        if source := self._model.source:
            splits = list(self.rows_to_explain.values())
            is_vllm = self._model.config.engine.name == "vllm"
            max_tokens = MAX_PROMPT_TOKENS if is_vllm else sys.maxsize
            check_chat_generator(source, self.config, self._prompts, splits, max_tokens)

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        return [source for source, _ in self._model.loaded_models]

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return self._model.loaded_models

    def get_resource_request(self) -> ResourceRequest:
        return self._model.resource_request

    def create_explainer_factory(self) -> _ChatExplainerFactory:
        return _ChatExplainerFactory(self._model, self.artifact, self.config, self._prompts)

    def export_generators(self, directory: Path, manifest: Manifest) -> Manifest:
        config = self._model.config
        manifest = dataclasses.replace(manifest, generator=self.config, prompts=self._prompts)
        if not self._model.source:
            endpoint = {"model": config.model, **dataclasses.asdict(config.endpoint)}
            return dataclasses.replace(manifest, endpoint=endpoint)
        self._model.source.copy_files(directory / SINGLE_GENERATOR)
        return dataclasses.replace(manifest, generation_precision=config.engine.precision)


@dataclass(frozen=True)
class _ChatExplainerFactory:
    model: LanguageModel[LanguageModelConfig]
    artifact: Artifact
    config: GeneratorConfig
    prompts: Sequence[FewShotPrompt]

    def create_explainer(self, allocation: WorkerAllocation) -> Explainer:
        from dinex.inference.chat_explainer import ChatExplainer
        from dinex.models.preprocessing.tokenizer import Tokenizer

        engine = self.model.create_engine(allocation, self.artifact)
        tokenizer = Tokenizer(self.model.source.fetch_files()) if self.model.source else None
        return ChatExplainer(engine, tokenizer, self.config, self.prompts)


def _sample_candidates(task: Task, rows: Mapping[Split, Sequence[Row]], seed: int) -> list[Row]:
    """Return explained training rows that no other split repeats, in an order set by `seed`."""
    explained_rows = filter_items(rows["train"], lambda row: row.explanation)
    sample = sample_training_rows(explained_rows, max(_CANDIDATE_ROWS, len(task.labels)), seed)
    candidates = {compute_fingerprint(row): row for row in sample}
    for row in itertools.chain(rows["validation"], rows["test"]):
        candidates.pop(compute_fingerprint(row), None)
    if not candidates:
        raise InputError(
            "every training row with an explanation is also a validation or test row, so none can "
            "be a demonstration"
        )
    return sorted(candidates.values(), key=lambda row: compute_hash(seed, row.context))
