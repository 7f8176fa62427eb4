"""Find rows that a model cannot read, and withhold their predictions. This imports no torch."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from tokenizers import Tokenizer

from dinex.data.schema import Row
from dinex.inference.schema import AnyPrediction

TOKENIZER_FILE = "tokenizer.json"
# About as much text as a model reads before its input is truncated.
_CHECKED_CHARACTERS = 2000
_MAX_UNKNOWN_FRACTION = 0.5
# Any other field, such as a title beside a body, may be empty unless all fields are.
_REQUIRED_FIELDS = ("premise", "hypothesis", "question", "sent0", "sent1")
_NULL_COLUMNS = (
    *("label", "explanation", "explanation_check", "explanation_attempt"),
    *("layer", "level"),
)


def find_empty_field(row: Row) -> str | None:
    """Return the name of a field of `row` that needs text and has none, if there is one."""
    empty_names = [name for name, text in row.fields.items() if not any(map(_is_visible, text))]
    for name in empty_names:
        if name in _REQUIRED_FIELDS or len(empty_names) == len(row.fields):
            return name
    return None


class ReadabilityChecker:
    """Applies the tokenizers of all networks that read a row, since any of them can lose its text.

    `model_directories` each hold a tokenizer.json.
    """

    def __init__(self, model_directories: Iterable[Path]) -> None:
        self._vocabularies = [_Vocabulary(path / TOKENIZER_FILE) for path in model_directories]

    def get_unreadable_reason(self, row: Row) -> str | None:
        """Return why `row` cannot be read, or None if it can."""
        texts = {name: text.strip()[:_CHECKED_CHARACTERS] for name, text in row.fields.items()}
        if empty_field := find_empty_field(row):
            return f"field {empty_field!r} is empty"
        # Together, since one choice can be a symbol that is outside the vocabulary.
        texts["choices"] = " ".join(row.choices)[:_CHECKED_CHARACTERS]
        for (name, text), vocabulary in itertools.product(texts.items(), self._vocabularies):
            fraction = vocabulary.compute_unknown_fraction(text)
            if fraction > _MAX_UNKNOWN_FRACTION:
                return f"{fraction:.0%} of field {name!r} is outside the model's vocabulary"
        return None

    def mark_prediction[Output: AnyPrediction](self, row: Row, prediction: Output) -> Output:
        """Add the readability columns. For an unreadable row, every other column is emptied."""
        reason = self.get_unreadable_reason(row)
        columns: dict[str, Any] = dict(prediction)
        if reason is not None:
            columns = {
                column: None if column in _NULL_COLUMNS else type(value)()
                for column, value in columns.items()
            }
        columns.update(input_unreadable=reason is not None, unreadable_reason=reason)
        return cast(Output, columns)


def complete_stored_predictions[Output: AnyPrediction](
    rows: Iterable[Row],
    predictions: Iterable[Output],
    get_model_directories: Callable[[], Sequence[Path]],
) -> Iterator[Output]:
    """Mark the predictions that an earlier version stored without the readability columns.

    `get_model_directories` is called only if there is such a prediction.
    """
    get_checker = functools.cache(lambda: ReadabilityChecker(get_model_directories()))
    for row, prediction in zip(rows, predictions, strict=True):
        if "input_unreadable" in prediction:
            yield prediction
        else:
            yield get_checker().mark_prediction(row, prediction)


class _Vocabulary:
    def __init__(self, path: Path) -> None:
        definition = path.read_text(encoding="utf-8")
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        # Unigram models store an id, the others a token. Byte-level BPE has neither.
        model = json.loads(definition)["model"]
        self._unknown_id: int | None = model.get("unk_id")
        if model.get("unk_token"):
            self._unknown_id = self._tokenizer.token_to_id(model["unk_token"])

    def compute_unknown_fraction(self, text: str) -> float:
        """Return the fraction of the letters and digits of `text` that become the unknown token.

        All visible characters count if `text` has no letter or digit, as with emoji alone.
        """
        if self._unknown_id is None:
            return 0.0
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        if self._unknown_id not in encoding.ids:
            return 0.0
        unknown_spans = (
            range(*span)
            for token_id, span in zip(encoding.ids, encoding.offsets, strict=True)
            if token_id == self._unknown_id
        )
        unknown_indices = set(itertools.chain.from_iterable(unknown_spans))
        is_counted = str.isalnum if any(map(str.isalnum, text)) else _is_visible
        counted_indices = {index for index, character in enumerate(text) if is_counted(character)}
        return len(counted_indices & unknown_indices) / max(len(counted_indices), 1)


def _is_visible(character: str) -> bool:
    return character.isprintable() and not character.isspace()
