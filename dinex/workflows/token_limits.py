"""Size a new job's token limits from its rows, with the tokenizers of its models."""

import heapq
import math
from collections.abc import Iterable, Sequence

from dinex.data.schema import Row
from dinex.models.preprocessing.few_shot import render_chat_prompt
from dinex.models.preprocessing.tokenizer import Tokenizer

# The longest input of every encoder that `init` chooses.
MAX_INPUT_TOKENS = 512
_MEASURED_ROW_COUNT = 2_000
# Generated explanations vary in length, and the predictor tokenizes them differently.
_EXPLANATION_MARGIN = 1.3


def select_longest_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the rows with the most bytes of text, so that a corpus is not tokenized entirely."""
    return heapq.nlargest(
        _MEASURED_ROW_COUNT, rows, key=lambda row: len("".join(row.context).encode())
    )


def compute_prompt_limit(rows: Sequence[Row], tokenizer: Tokenizer) -> int:
    """Return the `generator.max_input_tokens` at which no default prompt is truncated."""
    prompts = tokenizer.encode_texts([render_chat_prompt(row, None, None) for row in rows])
    return _round_up(max(map(len, prompts)) + 1)


def compute_predictor_limit(
    rows: Sequence[Row], tokenizer: Tokenizer, max_new_tokens: int | None, *, joint_choices: bool
) -> int:
    """Return the `predictor.max_input_tokens` at which no row is truncated.

    `max_new_tokens` is None if there is no explanation. Without `joint_choices`, a sequence holds
    one choice.
    """
    longest_length = 0
    for row in rows:
        # Each text is followed by a separator.
        lengths = [len(ids) + 1 for ids in tokenizer.encode_texts(row.context)]
        choice_lengths = sorted(lengths[len(row.fields) :], reverse=True)
        length = 1 + sum(lengths[: len(row.fields)])
        length += sum(choice_lengths if joint_choices else choice_lengths[:1])
        if max_new_tokens is not None:
            length += math.ceil(_EXPLANATION_MARGIN * max_new_tokens)
        longest_length = max(longest_length, length)
    return _round_up(longest_length)


def _round_up(token_count: float) -> int:
    return 8 * math.ceil(token_count / 8)
