"""Inference options, input parsing, and the types of predictions. This imports no torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict, final

from dinex.data.parsing.columns import ColumnMapping
from dinex.data.parsing.reader import Reader
from dinex.data.schema import Completion, ExplanationSet, Row, require_explanations
from dinex.errors import InputError
from dinex.models.manifest import Manifest

# Indexed by source field, target field, layer, source word and target word.
AttentionByField = dict[str, dict[str, list[list[list[float]]]]]
ExplanationCheck = Literal["supports", "contradicts", "restates", "unrelated"]


class _SharedColumns(TypedDict):
    label: str | None
    """None if the row is unreadable."""
    probabilities: dict[str, float]
    input_truncated: bool
    # ReadabilityChecker.mark_prediction adds these two.
    input_unreadable: NotRequired[bool]
    unreadable_reason: NotRequired[str | None]
    # create_output_row adds these two.
    id: NotRequired[str]
    model_hash: NotRequired[str]


@final
class Prediction(_SharedColumns):
    """The output of an `explain` model for one row. Its keys are stored, and are output columns."""

    explanation: str | None
    """The reason for `label`, or None if no explanation passed the check."""
    explanations: list[str]
    """Those that the predictor read."""
    truncated: bool
    """Whether any explanation reached `max_new_tokens`."""
    explanations_truncated: list[bool]
    explanation_check: NotRequired[ExplanationCheck | None]
    """That of `explanation`, or of the first attempt if all failed. None without a checker."""
    explanation_attempt: NotRequired[int | None]
    """1 if the predictor read `explanation`, and more if it was generated for `label`."""
    abstained: NotRequired[bool]
    explanation_supplied: NotRequired[bool]
    predictor_input: NotRequired[list[str]]
    probabilities_without_explanation: NotRequired[dict[str, float]]


@final
class Interpretation(_SharedColumns):
    """The output of a `layers` model for one row. Its keys are stored, and are output columns."""

    layer_weights: list[float]
    layer: int | None
    """The layer with the largest weight, counted from 1."""
    level: str | None
    words: NotRequired[dict[str, list[str]]]
    attention: NotRequired[AttentionByField]


class WordAttention(TypedDict):
    """The columns that the option `attention` adds to an `Interpretation`."""

    words: dict[str, list[str]]
    attention: AttentionByField


AnyPrediction = Prediction | Interpretation
RowPrediction = tuple[Row, Prediction]

OUTPUT_TYPES = {"explain": Prediction, "interpret": Interpretation}
# The header of a table with no rows: a subset of the keys in OUTPUT_TYPES, as a test checks.
OUTPUT_COLUMNS = {
    "explain": ("id", "label", "probabilities", "explanation", "explanations", "truncated"),
    "interpret": ("id", "label", "probabilities", "layer_weights", "level"),
}


@dataclass(frozen=True)
class InferenceOptions:
    """Per-request options. The field names and their order are hashed into artifact keys.

    `show_input` adds the predictor's decoded input, `without_explanation` the probabilities with
    the explanation erased, and `attention` word-level attention. `use_explanation` reads each
    row's explanation instead of generating one.
    """

    show_input: bool = False
    without_explanation: bool = False
    use_explanation: bool = False
    attention: bool = False


def create_column_mapping(
    manifest: Manifest, mapping: Mapping[str, str] | None = None
) -> ColumnMapping:
    """Return the model's saved column mapping, overridden by the user's `mapping` if given."""
    return ColumnMapping(
        mapping or {}, manifest.task, manifest.columns, mappable=mapping is not None
    )


def parse_rows(
    manifest: Manifest, records: Iterable[object], *, keep_empty_text: bool = False
) -> list[Row]:
    """Read `records` as rows of the model's task. Empty text is an error unless it is kept."""
    if isinstance(records, Mapping | str):
        raise InputError("expected a list of rows; put a single row in a list")
    reader = Reader(
        create_column_mapping(manifest), with_labels=False, keep_empty_text=keep_empty_text
    )
    return list(
        reader.parse_records((f"row {number}", record) for number, record in enumerate(records, 1))
    )


def is_explanation_supplied(manifest: Manifest, options: InferenceOptions) -> bool:
    """Return whether the predictor reads its explanations from the input rows."""
    source = manifest.predictor.explanations if manifest.predictor else "none"
    if options.use_explanation and source == "none":
        raise InputError("this model was trained without explanations", "use_explanation")
    return options.use_explanation or source == "gold"


def get_supplied_explanations(
    manifest: Manifest, rows: Sequence[Row], options: InferenceOptions
) -> list[ExplanationSet] | None:
    """Return the explanations of each of `rows`, or None if they must be generated."""
    if not is_explanation_supplied(manifest, options):
        return None if manifest.generator else [ExplanationSet()] * len(rows)
    # A row with no text gets no prediction, so it needs no explanation.
    rows_with_text = [row for row in rows if any(row.fields.values())]
    require_explanations(rows_with_text)
    if not manifest.generator or manifest.generator.layout == "single":
        return [ExplanationSet.from_gold_row(row) for row in rows]
    labels = list(manifest.task.labels)
    for row in rows_with_text:
        if len(row.explanations) != len(labels):
            raise InputError(
                f"row {row.id}: this model reads a list of explanations, one for each of {labels}",
                "explanation",
            )
    placeholders = ("",) * len(labels)
    texts_by_row = (row.explanations if any(row.fields.values()) else placeholders for row in rows)
    return [ExplanationSet(tuple(map(Completion, texts))) for texts in texts_by_row]
