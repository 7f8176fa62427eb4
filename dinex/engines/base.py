"""The `Engine` protocol and its parameter types."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dinex.data.schema import Completion
from dinex.hashing import compute_hash

TOP_P = 0.95


@dataclass(frozen=True)
class Instruction:
    """The `request` that precedes every text, and few-shot `examples` for chat models.

    Each example is a (text, completion) pair.
    """

    request: str
    examples: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Sampling:
    """Parameters of top-p sampling."""

    temperature: float
    seeds: Sequence[int]
    """One per text. Only vLLM, endpoints and the packed engine seed each text separately."""

    def select_indices(self, indices: Sequence[int]) -> Sampling:
        """Return the sampling parameters for the texts at `indices`."""
        return Sampling(self.temperature, [self.seeds[index] for index in indices])


class Engine(Protocol):
    """A local or remote text generator."""

    def generate(
        self,
        texts: Sequence[str],
        max_new_tokens: int,
        instruction: Instruction | None = None,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """Return one completion for each text, in order. Without `sampling`, decoding is greedy.

        A text that the engine rejects gets a `FailedCompletion`, and does not affect the others.
        """


def create_request_seed(*parts: object) -> int:
    """Hash `parts` to a seed that a server can take as a 32-bit integer."""
    return int(compute_hash(*parts)[:7], 16)


def create_chat_messages(text: str, instruction: Instruction | None) -> list[dict[str, str]]:
    """Return the few-shot turns of `instruction`, followed by the user turn for `text`."""
    if instruction is None:
        return [{"role": "user", "content": text}]
    messages = []
    for example, completion in instruction.examples:
        messages.append({"role": "user", "content": f"{instruction.request}:\n{example}"})
        messages.append({"role": "assistant", "content": completion})
    return [*messages, {"role": "user", "content": f"{instruction.request}:\n{text}"}]
