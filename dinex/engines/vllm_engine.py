"""Generation by vLLM, for chat models on a GPU. vLLM does not support T5."""

import json
import os
import re
import tempfile
import uuid
from pathlib import Path
from typing import Any

from dinex.engines.base import TOP_P, Sampling
from dinex.engines.event_loop import RequestLoop
from dinex.engines.local_engine import GeneratedIds, LocalEngine
from dinex.errors import RunError
from dinex.heartbeat import mark_progress

# vLLM reserves memory for the longest sequence that it must accept. Prompts are short, and the
# remainder is for a reasoning model's completion.
MAX_PROMPT_TOKENS, MAX_CONTEXT_TOKENS = 2048, 8192
# The remaining memory is for the meaning check, which shares the first GPU.
GPU_MEMORY_FRACTION = 0.85


class VllmEngine(LocalEngine):
    """Runs the chat model in `model_directory` on `device`, sharded across `gpu_count` GPUs.

    Any number of threads may call `generate`, and their requests share the engine's batches.
    """

    def __init__(self, model_directory: Path, precision: str, device: str, gpu_count: int) -> None:
        super().__init__(model_directory)
        self.context_tokens = min(self.context_tokens, MAX_CONTEXT_TOKENS)
        self.max_prompt_tokens = MAX_PROMPT_TOKENS
        self._error_log = _ErrorLog()
        self._loop = RequestLoop()
        options = create_engine_options(model_directory, precision, device, gpu_count)
        options["max_model_len"] = self.context_tokens
        (self._engine,) = self._loop.gather_requests([self._start_engine(options)])

    def _generate_ids(
        self,
        prefix: list[int],
        prompts: list[list[int]],
        max_new_tokens: int,
        sampling: Sampling | None,
    ) -> list[GeneratedIds]:
        from vllm import SamplingParams

        options = [
            SamplingParams(
                temperature=sampling.temperature if sampling else 0,
                top_p=TOP_P if sampling else 1,
                seed=sampling.seeds[index] if sampling else None,
                max_tokens=max_new_tokens,
                stop_token_ids=self.codec.end_ids,
                detokenize=False,
            )
            for index in range(len(prompts))
        ]
        return self._loop.gather_requests(
            map(self._generate_completion, (prefix + ids for ids in prompts), options, strict=True)
        )

    async def _start_engine(self, options: dict[str, Any]) -> Any:
        from vllm import AsyncEngineArgs, AsyncLLMEngine

        try:
            return AsyncLLMEngine.from_engine_args(AsyncEngineArgs(**options))
        except Exception as error:
            raise RunError(f"vLLM failed to load: {self._error_log.find_cause(error)}") from error

    async def _generate_completion(self, prompt: list[int], options: Any) -> GeneratedIds:
        from vllm.inputs import tokens_input

        request = self._engine.generate(tokens_input(prompt), options, uuid.uuid4().hex)
        try:
            async for partial_result in request:
                mark_progress()
                output = partial_result.outputs[0]
        except Exception as error:
            failure = "died" if self._engine.errored else "rejected a request"
            raise RunError(f"vLLM {failure}: {self._error_log.find_cause(error)}") from error
        if output.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a request with finish_reason={output.finish_reason!r}")
        return GeneratedIds(list(output.token_ids), has_stopped=output.finish_reason == "stop")


def create_engine_options(
    model_directory: Path, precision: str, device: str, gpu_count: int
) -> dict[str, Any]:
    """Return the keyword arguments of vLLM's `AsyncEngineArgs`, except `max_model_len`."""
    options = {
        "model": str(model_directory),
        "dtype": "bfloat16" if precision == "bf16" else "float32",
        "enable_prefix_caching": True,
        "generation_config": "vllm",
        "disable_log_stats": True,
    }
    if device == "cpu":
        # CUDA graphs are for a GPU, and a CPU's compile step is slow.
        return options | {"enforce_eager": True}
    return options | {
        "gpu_memory_utilization": GPU_MEMORY_FRACTION,
        "tensor_parallel_size": gpu_count,
        # The actor holds all these GPUs already, so vLLM must not request more from Ray.
        "distributed_executor_backend": "mp" if gpu_count > 1 else "uni",
    }


class _ErrorLog:
    """Captures the errors of vLLM's subprocess, since its exceptions only refer to that log."""

    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="dinex-vllm-")
        self._log_path = Path(self._directory.name, "log")
        config_path = Path(self._directory.name, "config.json")
        handlers = {
            "all": {"class": "logging.StreamHandler"},
            "errors": {
                "class": "logging.FileHandler",
                "filename": str(self._log_path),
                "level": 40,
            },
        }
        loggers = {"vllm": {"handlers": list(handlers), "level": "INFO", "propagate": False}}
        logging_config = {
            "handlers": handlers,
            "loggers": loggers,
            "disable_existing_loggers": False,
        }
        self._log_path.touch()
        config_path.write_text(json.dumps({"version": 1, **logging_config}))
        os.environ["VLLM_LOGGING_CONFIG_PATH"] = str(config_path)

    def find_cause(self, error: Exception) -> str:
        log_text = self._log_path.read_text(errors="replace")
        causes = re.findall(r"^[\w.]*Error: .*|^.*died unexpectedly.*", log_text, re.MULTILINE)
        return str(causes[0] if causes else error.__cause__ or error)
