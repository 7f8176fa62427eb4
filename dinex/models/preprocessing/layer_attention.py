"""Convert a row into the layer-attention model's single input sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

from dinex.data.sampling import iter_chunks
from dinex.data.schema import Row, Task
from dinex.errors import InputError
from dinex.models.config import LayerAttentionConfig
from dinex.models.preprocessing.predictor import TokenSequence, join_segments, truncate_segments
from dinex.models.preprocessing.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class LayerExample:
    """A tokenized row. `label_index` is None if the row is unlabelled."""

    sequence: TokenSequence
    field_spans: list[tuple[int, int]]
    """The (start, end) of each field in `sequence`, including its closing separator."""
    label_index: int | None
    truncated: bool

    @property
    def token_count(self) -> int:
        return self.sequence.token_count

    @property
    def target_count(self) -> int:
        return 1


@dataclass(frozen=True)
class LayerAttentionPreprocessor:
    """Builds examples for `task`, which must have fixed labels."""

    tokenizer: Tokenizer
    task: Task
    config: LayerAttentionConfig

    def __post_init__(self) -> None:
        if self.task.has_choices:
            raise InputError("layer attention needs fixed labels, and these rows have choices")
        if 2 * len(self.task.fields) >= self.config.max_input_tokens:
            raise InputError("the text fields do not fit in layers.max_input_tokens")

    def build_examples(self, rows: Sequence[Row]) -> list[LayerExample]:
        """Tokenize `rows`, truncating the longest fields to fit `config.max_input_tokens`."""
        field_names = self.task.fields
        encoded = self.tokenizer.encode_texts(
            [row.fields[name] for row in rows for name in field_names]
        )
        return list(
            map(self._build_example, rows, iter_chunks(encoded, len(field_names)), strict=True)
        )

    def _build_example(self, row: Row, fields: list[list[int]]) -> LayerExample:
        truncated_fields = truncate_segments(fields, self.config.max_input_tokens - 1, 1)
        segments = [(ids, min(index, 1)) for index, ids in enumerate(truncated_fields)]
        label_index = None if row.label is None else self.task.labels.index(row.label)
        return LayerExample(
            *join_segments(segments, self.tokenizer), label_index, truncated_fields != fields
        )
