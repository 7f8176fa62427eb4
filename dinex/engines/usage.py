"""Count the requests and tokens that an endpoint reports."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class TokenUsage:
    """The counts of answered requests. The tokens are 0 if the server reports none."""

    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: TokenUsage) -> TokenUsage:
        return TokenUsage(
            self.requests + other.requests,
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
        )


class UsageRecorder:
    """Sums the usage of each prompt text, including its retries, until that is popped."""

    def __init__(self) -> None:
        self._usage_by_text: dict[str, TokenUsage] = {}
        self._lock = threading.Lock()

    def add_usage(self, text: str, usage: TokenUsage) -> None:
        with self._lock:
            self._usage_by_text[text] = self._usage_by_text.get(text, TokenUsage()) + usage

    def pop_usage(self, text: str) -> TokenUsage:
        with self._lock:
            return self._usage_by_text.pop(text, TokenUsage())
