"""Parse chat completion responses and errors in the formats of different providers."""

import json
import re
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from dinex.engines.completions import FailureReason
from dinex.engines.usage import TokenUsage

_LENGTH_REASONS = ("length", "max_tokens", "max_output_tokens", "model_length")
_FILTER_REASONS = ("content_filter", "refusal", "safety", "sensitive", "prohibited_content")
_ABORT_REASONS = ("abort", "error", "insufficient_system_resource")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_REASONING_PART_TYPES = ("thinking", "reasoning", "redacted_thinking")
# Not "quota" alone, which Gemini also uses for its per-minute rate limit.
_OUT_OF_CREDIT = re.compile(
    r"insufficient[_ ](?:quota|balance|credit)|billing_(?:hard_limit|not_active)|credit balance"
    r"|exceeded_current_quota|budget_exceeded",
    re.IGNORECASE,
)
_ERROR_PATTERNS = {
    FailureReason.REASONING_LIMIT: r"max_tokens or model output limit was reached",
    FailureReason.CONTENT_FILTER: r"content[_ ](?:filter|policy|management)|moderation|flagged"
    r"|data_inspection|safety|usage polic",
    FailureReason.PROMPT_TOO_LONG: r"context[_ ](?:length|window|size)|too (?:long|large)",
}


@dataclass(frozen=True)
class ChatResponse:
    """The first choice of a response. `model` is the name that the server reports, if any."""

    text: str
    finish_reason: str
    has_reasoned: bool
    filter_message: str | None
    model: str | None
    usage: TokenUsage

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason in _LENGTH_REASONS

    @property
    def is_filtered(self) -> bool:
        return self.finish_reason.partition(":")[0] in _FILTER_REASONS or bool(self.filter_message)

    @property
    def is_aborted(self) -> bool:
        return self.finish_reason in _ABORT_REASONS


def parse_chat_response(body: str) -> ChatResponse | None:
    """Parse the JSON `body` of a response. Return None if it is not a chat completion."""
    try:
        response = json.loads(body)
        choice = response["choices"][0]
        finish_reason = (choice.get("finish_reason") or "").lower()
        # A filtered or truncated choice may have no message.
        message = (choice.get("message") or {}) if finish_reason else choice["message"]
        text, has_reasoning_part = _read_content(message.get("content"))
        usage = response.get("usage") or {}
        reasoning_tokens = _count_reasoning_tokens(usage)
        has_reasoned = (
            has_reasoning_part
            or any(str(message.get(name) or "").strip() for name in _REASONING_FIELDS)
            or reasoning_tokens > 0
            or (finish_reason in _LENGTH_REASONS and not text.strip())
        )
        filter_message = str(message.get("refusal") or "") or None
        return ChatResponse(
            text,
            finish_reason,
            has_reasoned,
            filter_message,
            response.get("model"),
            _read_usage(usage),
        )
    except ValueError, LookupError, TypeError, AttributeError:
        return None


def get_error_status(body: str) -> int | None:
    """Return the status of an error that a gateway, such as OpenRouter, sent under HTTP 200."""
    try:
        return int(json.loads(body)["error"]["code"])
    except ValueError, LookupError, TypeError:
        return None


def is_out_of_credit(body: str) -> bool:
    """Return whether the error `body` reports an exhausted balance, which is not retryable."""
    return bool(_OUT_OF_CREDIT.search(body))


def classify_rejection(body: str) -> FailureReason:
    """Return why an endpoint rejected one prompt, from the body of its error."""
    for reason, pattern in _ERROR_PATTERNS.items():
        if re.search(pattern, body, re.IGNORECASE):
            return reason
    return FailureReason.REQUEST_REJECTED


def parse_retry_after(header: str | None) -> float:
    """Return the delay in seconds of a Retry-After `header`, which holds seconds or a date."""
    if not header:
        return 0
    try:
        if header[0].isdigit():
            return float(header)
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return 0


def _read_content(content: Any) -> tuple[str, bool]:
    """Return the text of a string or a list of parts, and whether any part is reasoning."""
    if not content or isinstance(content, str):
        return content or "", False
    texts, has_reasoning_part = [], False
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            texts.append(part)
        elif part.get("type") in _REASONING_PART_TYPES or part.get("thought"):
            has_reasoning_part = True
        else:
            texts.append(part.get("text") or "")
    return "".join(texts), has_reasoning_part


def _read_usage(usage: dict[str, Any]) -> TokenUsage:
    prompt_count = int(usage.get("prompt_tokens") or 0)
    # Gemini bills reasoning tokens as output, and includes them only in total_tokens.
    generated_count = int(usage.get("total_tokens") or 0) - prompt_count
    return TokenUsage(
        1, prompt_count, max(int(usage.get("completion_tokens") or 0), generated_count)
    )


def _count_reasoning_tokens(usage: dict[str, Any]) -> int:
    if reported_count := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        return int(reported_count)
    # Gemini includes reasoning tokens only in total_tokens.
    counts = [usage.get(f"{name}_tokens") for name in ("total", "prompt", "completion")]
    total_count, prompt_count, completion_count = (count or 0 for count in counts)
    return 0 if None in counts else total_count - prompt_count - completion_count
