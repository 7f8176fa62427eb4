"""Detect that a language model produced no usable completion, and describe the cause."""

from collections.abc import Mapping

from dinex.engines.completions import FailureReason

MAX_REPORTED_IDS = 20
# Like FailureReason's values, these are saved in the store and in reports.
TRUNCATED, EMPTY, MARKUP, NO_LABEL = "cut_off", "empty", "markup", "no_label"
_ADVICE: dict[str, str] = {
    TRUNCATED: "The completions reached the token limit; raise {section}.max_new_tokens",
    EMPTY: "The completions have no text; check {section}.model",
    MARKUP: "The completions contain control tokens; check the model's chat template",
    NO_LABEL: "The completions name none of the labels; use a larger {section}.model",
    FailureReason.REASONING_LIMIT: "The model spent its token limit on reasoning; raise "
    "{section}.max_reasoning_tokens or .max_new_tokens, or use a model that does not reason",
    FailureReason.PROMPT_TOO_LONG: "The prompts exceed the model's context window",
    FailureReason.CONTENT_FILTER: "The provider's content filter rejected the prompts",
    FailureReason.REQUEST_REJECTED: "The endpoint rejected the prompts",
}


def has_generation_failed(usable_count: int, rejection_counts: Mapping[str, int]) -> bool:
    """Return whether no completion is usable, and at least half of the rejections are failures."""
    failure_count = sum(rejection_counts.get(reason, 0) for reason in _ADVICE)
    return not usable_count and 2 * failure_count >= sum(rejection_counts.values()) > 0


def describe_generation_failure(
    rejection_counts: Mapping[str, int], section: str, detail: str | None
) -> str:
    """Return the counts, and advice that names keys of `section` for the most common failure.

    `detail` is an example of the engine's or provider's messages.
    """
    most_common_reason = max(_ADVICE, key=lambda reason: rejection_counts.get(reason, 0))
    advice = _ADVICE[most_common_reason].format(section=section)
    description = f"{format_rejection_counts(rejection_counts)}. {advice}"
    return f"{description} ({detail})" if detail else description


def format_rejection_counts(rejection_counts: Mapping[str, int]) -> str:
    """Return a list such as `3 unchanged, 1 cut off`."""
    return ", ".join(
        f"{count:,} {reason.replace('_', ' ')}" for reason, count in rejection_counts.items()
    )
