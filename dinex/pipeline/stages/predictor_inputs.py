"""The rows and explanations that a predictor of any kind learns from and predicts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dinex.data.schema import ExplanationSet, Row, Task, require_explanations
from dinex.data.sources.registry import Split
from dinex.models.config import PredictorConfig
from dinex.pipeline.stages.explain import ExplainStage

NO_EXPLANATION_MESSAGE = (
    "no training row has an explanation; name the column with data.columns.explanation, "
    "have a teacher write them with teacher.model, or set predictor.explanations=none"
)


@dataclass(frozen=True)
class PredictorInputs:
    """`explain_stage` is None unless the predictor reads generated explanations."""

    task: Task
    config: PredictorConfig
    rows: Mapping[Split, Sequence[Row]]
    explain_stage: ExplainStage | None = None

    def __post_init__(self) -> None:
        if self.config.explanations == "gold":
            require_explanations(self.rows["test"])

    def get_row_identity(self, row: Row) -> object:
        """Return the parts of `row` that can change its prediction, for keys and shard names."""
        gold_explanation = row.explanation if self.config.explanations == "gold" else False
        return row.strip_annotations(), gold_explanation

    def iter_explained_rows(self, split: Split) -> Iterator[tuple[Row, ExplanationSet]]:
        rows = self.rows[split]
        if self.explain_stage:
            return zip(rows, self.explain_stage.iter_explanations(split), strict=True)
        if self.config.explanations == "gold":
            return ((row, ExplanationSet.from_gold_row(row)) for row in rows)
        return ((row, ExplanationSet()) for row in rows)
