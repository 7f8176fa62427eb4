"""Raise the token limit for a model that generates reasoning before its final text."""

from collections.abc import Sequence
from dataclasses import dataclass

from dinex.data.schema import Completion
from dinex.engines.base import Engine, Instruction, Sampling
from dinex.engines.completions import FailedCompletion, FailureReason

MAX_REASONING_TOKENS = 4096


@dataclass
class ReasoningEngine:
    """Wraps `engine`, and retries a prompt whose token limit was spent on reasoning.

    The retry has `max_reasoning_tokens` more tokens. The first request keeps the original limit,
    which bounds the cost of a model that repeats itself.
    """

    engine: Engine
    max_reasoning_tokens: int
    has_unmarked_reasoning: bool | None = False
    """Whether completions start inside a reasoning block that a server's chat template opened, so
    that truncated reasoning looks like truncated final text. None until that is tested."""

    def generate(
        self,
        texts: Sequence[str],
        max_new_tokens: int,
        instruction: Instruction | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """Implement `Engine.generate`."""

        def retry_prompts(indices: list[int]) -> list[Completion]:
            return self.engine.generate(
                [texts[index] for index in indices],
                max_new_tokens + self.max_reasoning_tokens,
                instruction,
                sampling.select_indices(indices) if sampling else None,
            )

        completions = self.engine.generate(texts, max_new_tokens, instruction, sampling)
        if not completions or not self.max_reasoning_tokens:
            return completions
        is_all_truncated = all(result.truncated and result.text for result in completions)
        if self.has_unmarked_reasoning is None and is_all_truncated:
            (longer_completion,) = retry_prompts([0])
            # If the truncated text was reasoning, the parsed longer completion omits it.
            is_continuation = longer_completion.text.startswith(completions[0].text)
            self.has_unmarked_reasoning = not longer_completion.truncated and not is_continuation
        indices = [index for index, result in enumerate(completions) if self._is_retryable(result)]
        if indices:
            for index, completion in zip(indices, retry_prompts(indices), strict=True):
                completions[index] = completion
        return completions

    def _is_retryable(self, completion: Completion) -> bool:
        if isinstance(completion, FailedCompletion):
            return completion.reason == FailureReason.REASONING_LIMIT
        return completion.truncated and bool(self.has_unmarked_reasoning)
