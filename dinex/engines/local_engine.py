"""The base class of the engines that load model weights. Subclasses implement token selection."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dinex.data.schema import Completion
from dinex.engines.base import Instruction, Sampling
from dinex.engines.codec import Codec
from dinex.engines.completions import FailedCompletion, FailureReason

# A prompt must leave this many context tokens free, unless max_new_tokens is lower.
_MIN_COMPLETION_TOKENS = 128


class GeneratedIds(NamedTuple):
    """One prompt's new tokens. `has_stopped` marks a stop without an end token in `ids`."""

    ids: Sequence[int]
    has_stopped: bool = False


class LocalEngine(ABC):
    """Encodes prompts, rejects those that exceed the context window, and decodes completions."""

    def __init__(self, model_directory: Path) -> None:
        self.codec = Codec(model_directory)
        self.context_tokens = self.max_prompt_tokens = self.codec.context_tokens
        # A tokenizer stores each call's options in its state, so it is not thread-safe.
        self._tokenizer_lock = threading.Lock()

    def generate(
        self,
        texts: Sequence[str],
        max_new_tokens: int,
        instruction: Instruction | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """Implement `Engine.generate`."""
        with self._tokenizer_lock:
            prefix, prompts = self.codec.encode_prompts(texts, instruction)
        reserved_tokens = min(max_new_tokens, _MIN_COMPLETION_TOKENS)
        max_tokens = min(self.max_prompt_tokens, self.context_tokens - reserved_tokens)
        completions: dict[int, Completion] = {}
        accepted_prompts: dict[int, list[int]] = {}
        for index, prompt in enumerate(prompts):
            token_count = len(prefix) + len(prompt)
            if token_count <= max_tokens:
                accepted_prompts[index] = prompt
            else:
                detail = f"the prompt has {token_count:,} tokens, and the limit is {max_tokens:,}"
                reason = FailureReason.PROMPT_TOO_LONG
                completions[index] = FailedCompletion(reason=reason, detail=detail)
        if accepted_prompts:
            free_tokens = (
                self.context_tokens - len(prefix) - max(map(len, accepted_prompts.values()))
            )
            outputs = self._generate_ids(
                prefix,
                list(accepted_prompts.values()),
                min(max_new_tokens, free_tokens),
                sampling.select_indices(list(accepted_prompts)) if sampling else None,
            )
            for index, (ids, has_stopped) in zip(accepted_prompts, outputs, strict=True):
                completions[index] = self.codec.decode_completion(
                    ids, texts[index], has_stopped=has_stopped
                )
        return [completions[index] for index in range(len(prompts))]

    @abstractmethod
    def _generate_ids(
        self,
        prefix: list[int],
        prompts: list[list[int]],
        max_new_tokens: int,
        sampling: Sampling | None,
    ) -> list[GeneratedIds]:
        """Continue `prefix` followed by each of `prompts`, of which there is at least one."""
