"""An instruction-following model on any engine, for generators, teachers, SVG and studies."""

import dataclasses
from collections.abc import Sequence

from dinex.engines.base import Engine
from dinex.engines.config import (
    GENERATOR_MODEL,
    EngineConfig,
    LanguageModelConfig,
    LanguageModelEngineConfig,
    check_precision,
    resolve_engine_config,
    resolve_generator_engine,
)
from dinex.engines.endpoint_config import EndpointConfig, read_api_key
from dinex.engines.factory import create_engine
from dinex.engines.reasoning import ReasoningEngine
from dinex.engines.usage import UsageRecorder
from dinex.errors import InputError
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.served_model import ServedModelCheck
from dinex.runtime.resources import ResourceRequest, WorkerAllocation
from dinex.storage.store import Artifact

# vLLM is most efficient with a thousand concurrent requests. On other engines a shard is at most
# a few minutes' work, since the shards in flight at the cap, or at a kill, are wasted.
SHARD_ROWS = {
    "vllm": 1024,
    "static": 1024,
    "packed": 256,
    "ctranslate2": 256,
    "openai": 128,
    "transformers": 128,
}


class LanguageModel[Config: LanguageModelConfig]:
    """Resolves `config` for the job's hardware. `section` is its key, for error messages.

    It is pickled for the workers, so it keeps no reference to `context`.
    """

    def __init__(self, context: RunContext, config: Config, section: str) -> None:
        hardware, self._resources = context.cluster.hardware, context.job.resources
        self.config = resolve_engine_config(config, hardware, section, context.resolve_model)
        self.section, self._has_vllm = section, hardware.has_vllm
        engine_name = self.config.engine.name
        if self._resources.tensor_parallel > 1 and engine_name != "vllm":
            raise InputError(
                f"resources.tensor_parallel is for the engine vllm, and this is {engine_name}"
            )
        # All language models of the command share this list, which is complete after planning.
        self._all_endpoints = context.get_or_create("endpoints", list[EndpointConfig])
        self.source: ModelSource | None = None
        """None for a model behind an endpoint."""
        if not self.config.is_remote:
            self.source = context.resolve_model(str(self.config.model))
        elif self.config.endpoint not in self._all_endpoints:
            self._all_endpoints.append(self.config.endpoint)

    @property
    def key(self) -> list[object]:
        return keys.get_language_model_key(self.config, self.source)

    @property
    def shard_rows(self) -> int:
        return SHARD_ROWS[self.config.engine.name]

    @property
    def loaded_models(self) -> list[tuple[ModelSource, str]]:
        return [(self.source, self.config.engine.precision)] if self.source else []

    @property
    def resource_request(self) -> ResourceRequest:
        is_remote = self.config.is_remote
        return ResourceRequest(
            has_model=not is_remote,
            gpu_count=self._resources.tensor_parallel,
            max_concurrent_shards=2 if self.config.engine.name in ("vllm", "openai") else 1,
            max_worker_count=self.config.endpoint.concurrency if is_remote else None,
            default_worker_count=1 if is_remote else None,
        )

    def validate_texts(self, texts: Sequence[str]) -> None:
        """Raise InputError if the engine cannot start, or its tokenizer cannot read `texts`."""
        if not self.source:
            read_api_key(self.config.endpoint, self._all_endpoints)
            return
        if self.config.engine.name == "vllm" and not self._has_vllm:
            raise InputError('the engine vllm is not installed: pip install ".[vllm]"')
        from dinex.pipeline.stages.preflight import check_rewriter

        check_rewriter(self.source, texts)

    def create_engine(
        self,
        allocation: WorkerAllocation,
        artifact: Artifact,
        usage_recorder: UsageRecorder | None = None,
    ) -> Engine:
        """Start the engine on a worker of `allocation`, whose completions go to `artifact`.

        Only an endpoint reports to `usage_recorder`.
        """
        config = self.config
        if not self.source:
            engine = self._create_remote_engine(allocation, artifact, usage_recorder)
            return ReasoningEngine(engine, config.max_reasoning_tokens, has_unmarked_reasoning=None)
        engine_config = EngineConfig.from_names(config.engine.name, config.engine.precision)
        check_precision(engine_config)
        directory = self.source.fetch_files()
        engine = create_engine(directory, engine_config, allocation.device, allocation.gpu_count)
        return ReasoningEngine(engine, config.max_reasoning_tokens)

    def _create_remote_engine(
        self, allocation: WorkerAllocation, artifact: Artifact, usage_recorder: UsageRecorder | None
    ) -> Engine:
        from dinex.engines.openai_engine import OpenAiEngine

        endpoint = self.config.endpoint
        worker_concurrency = endpoint.concurrency // allocation.worker_count
        return OpenAiEngine(
            str(self.config.model),
            dataclasses.replace(endpoint, concurrency=worker_concurrency),
            self._resources.patience,
            read_api_key(endpoint, self._all_endpoints),
            None if endpoint.allow_model_change else ServedModelCheck(artifact, self.section),
            usage_recorder,
        )


def create_chat_model[Config: LanguageModelConfig](
    context: RunContext, config: Config, section: str
) -> LanguageModel[Config]:
    """Resolve a prompted generator or a teacher, which by default runs in int8 on a CPU."""
    if config.is_remote:
        return LanguageModel(context, config, section)
    hardware = context.cluster.hardware
    model = config.model or GENERATOR_MODEL
    source = context.resolve_model(model)
    if source.is_encoder_decoder:
        raise InputError(f"{section}.model: a prompt needs a chat model, not {source.name}")
    precision = None if config.engine.precision == "auto" else config.engine.precision
    engine = resolve_generator_engine(
        config.engine.name, precision, "int8", source.model_type, hardware
    )
    engine_config = LanguageModelEngineConfig(engine.name, engine.precision)
    config = dataclasses.replace(config, model=model, engine=engine_config)
    return LanguageModel(context, config, section)
