"""Parse a language model's raw output into a completion or a failure reason."""

import re
from dataclasses import dataclass
from enum import StrEnum

from dinex.data.schema import Completion


class FailureReason(StrEnum):
    """Why an engine returned no text for a prompt."""

    # These values are saved in the store and in reports.
    REASONING_LIMIT = "reasoning_limit"
    PROMPT_TOO_LONG = "prompt_too_long"
    CONTENT_FILTER = "content_filter"
    REQUEST_REJECTED = "request_rejected"


@dataclass(frozen=True, slots=True, kw_only=True)
class FailedCompletion(Completion):
    """The result of a failed prompt. `detail` is the engine's or provider's message."""

    text: str = ""
    reason: FailureReason
    detail: str | None = None


_TAG_NAME = r"(?:\w+:)?(?:think|thinking|thought|thoughts|reasoning|reflection|scratchpad)"
# Each pair is the start and the end of a reasoning block, in one model family's format.
_REASONING_DELIMITERS = (
    (rf"<{_TAG_NAME}(?: [^<>]{{0,80}})?>", rf"</{_TAG_NAME} ?>|<{_TAG_NAME} ?/>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    (r"◁think▷", r"◁/think▷"),
    (r"<\|(?:begin_of_thought|start_thinking)\|>", r"<\|(?:end_of_thought|end_thinking)\|>"),
    (r"<\|inner_prefix\|>", r"<\|inner_suffix\|>"),
    (r"<\|channel>", r"<channel\|>"),
    (r"<\|channel\|>analysis", r"<\|channel\|>final[^<]{0,40}<\|message\|>"),
    # The previous format, from a server that drops its special tokens.
    (r"\Aanalysis(?-i:(?=[A-Z]))", r"assistantfinal"),
    (r"\AHere (?:is my thought process|are my reasoning steps):", r"\[BEGIN FINAL RESPONSE\]"),
)
_REASONING_DELIMITER = re.compile(
    "(?P<end>{})|{}".format(
        "|".join(end for _, end in _REASONING_DELIMITERS),
        "|".join(start for start, _ in _REASONING_DELIMITERS),
    ),
    re.IGNORECASE,
)
# DeepSeek's tokens have full-width bars (U+FF5C), and U+2581 in place of spaces.
_END_TOKEN = re.compile(
    r"</s>|<eos>|<end_of_turn>|<turn\|>|<\w+:eos>|\[\|endofturn\|\]|\[e~\[|\[END FINAL RESPONSE\]"
    r"|<\|(?:im_end|end|eot|eot_id|eom|eom_id|eos|endoftext|end_of_text|end_of_turn|return|user"
    r"|end_of_turn_token)\|>|<\uff5c(?:end\u2581of\u2581sentence|user)\uff5c>",
    re.IGNORECASE,
)
_CONTENT_WRAPPER = re.compile(
    r"</?(?:answer|response)>|<\|(?:(?:begin|end)_of_(?:solution|box)|(?:start|end)_response)\|>",
    re.IGNORECASE,
)
_CONTROL_TOKEN = re.compile(r"<[|\uff5c][\w\u2581]{1,40}[|\uff5c]>|<start_of_turn>|\[/?INST\]")
_MARKUP_PATTERNS = (_REASONING_DELIMITER, _END_TOKEN, _CONTENT_WRAPPER, _CONTROL_TOKEN)
# The parts of gpt-oss's delimiters that are tokens of their own.
_CHANNEL_TOKENS = ("<|channel|>", "<|message|>")


def parse_completion(
    raw_text: str, prompt_text: str, *, truncated: bool, has_reasoned: bool = False
) -> Completion:
    """Return the completion in `raw_text`, without reasoning blocks and end tokens.

    A tag that occurs in `prompt_text` is user text, and is kept. `truncated` means that generation
    reached the token limit, and `has_reasoned` that it spent tokens on reasoning that `raw_text`
    omits. If both are true, the result is a `FailedCompletion`.
    """
    prompt_text = prompt_text.casefold()
    content, has_reasoning_text = _strip_reasoning(raw_text.strip(), prompt_text)
    for end_token in _END_TOKEN.finditer(content):
        if not _is_quoted(end_token, prompt_text):
            content, truncated = content[: end_token.start()], False
            break
    if truncated and (has_reasoned or has_reasoning_text):
        return FailedCompletion(truncated=True, reason=FailureReason.REASONING_LIMIT)
    content = _CONTENT_WRAPPER.sub(
        lambda tag: tag[0] if _is_quoted(tag, prompt_text) else "", content
    )
    return Completion(content.strip(), truncated)


def has_markup(text: str, prompt_text: str) -> bool:
    """Return whether `text` has a reasoning tag or a control token that `prompt_text` lacks."""
    prompt_text = prompt_text.casefold()
    matches = (match for pattern in _MARKUP_PATTERNS for match in pattern.finditer(text))
    return not all(_is_quoted(match, prompt_text) for match in matches)


def is_reasoning_token(token: str) -> bool:
    """Return whether `parse_completion` needs the special `token` to delimit reasoning."""
    return token in _CHANNEL_TOKENS or bool(_REASONING_DELIMITER.fullmatch(token))


def get_open_reasoning_tag(prompt_suffix: str) -> str:
    """Return the reasoning tag that a chat template's `prompt_suffix` leaves open, or ''."""
    delimiters = list(_REASONING_DELIMITER.finditer(prompt_suffix))
    if not delimiters or delimiters[-1]["end"]:
        return ""
    return delimiters[-1][0]


def _strip_reasoning(text: str, prompt_text: str) -> tuple[str, bool]:
    """Return the text outside reasoning blocks, and whether any block had content."""
    content_parts: list[str] = []
    reasoning_parts: list[str] = []
    position, is_in_block = 0, False
    for delimiter in _REASONING_DELIMITER.finditer(text):
        is_end = bool(delimiter["end"])
        is_structural = is_end if is_in_block else delimiter.start() == 0
        if not is_structural and _is_quoted(delimiter, prompt_text):
            continue
        preceding_text = text[position : delimiter.start()]
        if is_in_block:
            reasoning_parts.append(preceding_text)
        elif is_end and text[delimiter.end() :].strip():
            # The chat template opened this block, so its start tag is part of the prompt.
            reasoning_parts += [*content_parts, preceding_text]
            content_parts = []
        elif is_end and not reasoning_parts:
            # The chat template opened this block, and generation ended before the final text.
            reasoning_parts.append(preceding_text)
        else:
            content_parts.append(preceding_text)
        position, is_in_block = delimiter.end(), not is_end
    if is_in_block:
        reasoning_parts.append(text[position:])
    else:
        content_parts.append(text[position:])
    content = " ".join(part.strip() for part in content_parts if part.strip())
    return content, is_in_block or any(part.strip() for part in reasoning_parts)


def _is_quoted(markup: re.Match[str], prompt_text: str) -> bool:
    return markup[0].casefold() in prompt_text
