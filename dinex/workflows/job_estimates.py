"""Size a prompted job for a CPU, and estimate its time and its download."""

import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from dinex.data.sampling import sample_rows
from dinex.data.schema import Row, Task
from dinex.data.sources.registry import Split
from dinex.models.preprocessing.few_shot import render_chat_prompt
from dinex.models.preprocessing.statements import create_pairs
from dinex.models.sources import ModelSource
from dinex.runtime.memory_estimates import ModelDimensions
from dinex.workflows.token_limits import MAX_INPUT_TOKENS

_SAMPLE_ROWS, _CHARACTERS_PER_TOKEN = 200, 4
_EXPLANATION_TOKENS, _CHAT_TEMPLATE_TOKENS, _PAIR_TEMPLATE_TOKENS = 20, 8, 3
# The further explanations for each test row, and the fraction of the matmul rate that each model
# reaches. These are rough estimates for the default models on two AVX2 cores.
_RETRIES_PER_ROW, _GENERATOR_EFFICIENCY, _ENCODER_EFFICIENCY = 0.7, 0.75, 0.6
_GENERATIONS_PER_TEACHER_ROW, _START_SECONDS = 2.6, 100
# With these budgets, a job takes about 20 minutes on those cores.
_TRAINING_TOKEN_BUDGET, _GENERATION_TOKEN_BUDGET = 150_000, 65_000
_MIN_ROWS: dict[Split, int] = {"train": 300, "validation": 100, "test": 100}
_MAX_ROWS: dict[Split, int] = {"train": 1500, "validation": 200, "test": 500}


@dataclass(frozen=True)
class RowCost:
    """The mean token counts of one row: for the generator, and for the entailment model's views."""

    generation: float
    context: float
    explanation: float

    @classmethod
    def from_rows(cls, task: Task, rows: Sequence[Row]) -> RowCost:
        sample = sample_rows(rows, _SAMPLE_ROWS, 0)

        def count_pair_tokens(row: Row, explanation: str | None) -> float:
            pairs = create_pairs(task, row, explanation)
            return sum(_count_tokens(" ".join(pair)) + _PAIR_TEMPLATE_TOKENS for pair in pairs)

        prompt_tokens = fmean(_count_tokens(render_chat_prompt(row, None, None)) for row in sample)
        placeholder = "a" * (_EXPLANATION_TOKENS * _CHARACTERS_PER_TOKEN)
        return cls(
            prompt_tokens + _CHAT_TEMPLATE_TOKENS + _EXPLANATION_TOKENS,
            fmean(count_pair_tokens(row, None) for row in sample),
            fmean(count_pair_tokens(row, placeholder) for row in sample),
        )

    def compute_row_limits(self) -> dict[Split, int]:
        """Return the rows of each split that a CPU's token budgets allow."""
        generated_count = _GENERATION_TOKEN_BUDGET / self.generation
        fraction = generated_count / (_MAX_ROWS["validation"] + _MAX_ROWS["test"])
        counts: dict[Split, float] = {
            "train": _TRAINING_TOKEN_BUDGET / (self.context + self.explanation),
            "validation": fraction * _MAX_ROWS["validation"],
            "test": fraction * _MAX_ROWS["test"],
        }
        return {
            split: min(max(int(round(count, -2)), _MIN_ROWS[split]), _MAX_ROWS[split])
            for split, count in counts.items()
        }

    def estimate_seconds(
        self,
        row_counts: dict[Split, int],
        teacher_rows: int,
        generator: ModelSource,
        encoder: ModelSource,
    ) -> float:
        """Return the time of a run on this machine's CPU, without the download.

        The `generator` is also the teacher of `teacher_rows` rows.
        """
        retry_count = _RETRIES_PER_ROW * row_counts["test"]
        retry_count += _GENERATIONS_PER_TEACHER_ROW * teacher_rows
        generated_count = row_counts["validation"] + row_counts["test"] + retry_count
        encoded_tokens = sum(row_counts.values()) * (self.context + self.explanation)
        encoded_tokens += retry_count * self.explanation
        operation_count = (
            generated_count * self.generation * _count_operations(generator) / _GENERATOR_EFFICIENCY
            + encoded_tokens * _count_operations(encoder) / _ENCODER_EFFICIENCY
        )
        return _START_SECONDS + operation_count / _measure_matmul_rate()


def estimate_download_bytes(sources: Iterable[ModelSource]) -> tuple[int, int]:
    """Return the size of the weights of `sources`, and that of the ones that are not cached."""
    total_bytes = missing_bytes = 0
    for source in sources:
        config = json.loads((source.config_directory / "config.json").read_bytes())
        is_half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
        byte_count = ModelDimensions.from_source(source).parameter_count * (2 if is_half else 4)
        total_bytes += byte_count
        if not any(source.config_directory.glob("*.safetensors")):
            missing_bytes += byte_count
    return total_bytes, missing_bytes


def _count_tokens(text: str) -> float:
    return min(len(text) / _CHARACTERS_PER_TOKEN, MAX_INPUT_TOKENS)


def _count_operations(source: ModelSource) -> int:
    """Return the multiplications and additions for one token. The embeddings need none."""
    dimensions = ModelDimensions.from_source(source)
    return 2 * (dimensions.parameter_count - dimensions.vocabulary_size * dimensions.hidden_size)


def _measure_matmul_rate() -> float:
    """Return this CPU's operations per second, in int8 if it supports that."""
    import torch

    from dinex.models.ops.int8 import use_int8

    size = 2048
    layers, states = torch.nn.Sequential(torch.nn.Linear(size, size)), torch.ones(512, size)
    use_int8(layers)
    durations = []
    with torch.inference_mode():
        for _ in range(8):
            start_time = time.perf_counter()
            layers(states)
            durations.append(time.perf_counter() - start_time)
    return 2 * len(states) * size * size / min(durations)
