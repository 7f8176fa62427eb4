"""The content of metrics.json for runs and evaluations. The keys are public."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from dinex.data.sources.registry import Split
from dinex.inference.schema import Interpretation

# The lower and upper bound of a 95% confidence interval.
Interval = tuple[float, float]


class AccuracyMetrics(TypedDict):
    """Accuracy over `rows` labelled rows. It is None if there are no such rows."""

    accuracy: float | None
    rows: int
    accuracy_interval: Interval | None


class ClassSummary(TypedDict):
    """The row counts and F1 score of one class."""

    rows: int
    predicted: int
    correct: int
    f1: float


class Baselines(TypedDict):
    """The accuracy and macro-F1 of always predicting the majority class."""

    majority_class: float | None
    majority_class_macro_f1: float | None
    no_explanation: NotRequired[float | None]
    """The accuracy of the same predictor without explanations."""


class ClassMetrics(TypedDict):
    """The metrics that compare predictions with trivial ones."""

    macro_f1: float | None
    baselines: Baselines
    classes: dict[str, ClassSummary]
    learned_nothing: bool | None


class ContaminationMetrics(TypedDict, total=False):
    """Overlap of the test rows with training data. Absent if that data is unknown."""

    rows_repeating_train: int
    accuracy_without_repeats: float | None
    unseen: AccuracyMetrics
    """Only for a dataset that lists the test rows that Flan-T5 was not trained on."""


class ExplanationGain(TypedDict):
    """The accuracy minus that of the no-explanation baseline, with its paired interval."""

    mean: float
    interval: Interval | None


class AbstentionMetrics(AccuracyMetrics):
    """The accuracy on the fraction `coverage` of labelled rows that the model answered."""

    min_confidence: float
    coverage: float


class ExplanationMetrics(TypedDict):
    """A value is None if the model lacks that feature."""

    explanations: dict[str, float] | None
    """The fraction of the checked rows with each `explanation_check`."""
    explanations_replaced: float | None
    explanation_gain: ExplanationGain | None
    abstention: AbstentionMetrics | None


class AgreementMetrics(TypedDict):
    """The fraction of `rows` whose prediction equals the label that a teacher model wrote."""

    agreement: float
    rows: int
    interval: Interval


class PredictionMetrics(AccuracyMetrics, ClassMetrics, ContaminationMetrics, ExplanationMetrics):
    """The keys that every run and evaluation has."""

    chance: float | None
    unlabelled_rows: int
    unreadable_rows: int
    truncated_explanations: int
    truncated_inputs: int
    calibration: CalibrationMetrics | None
    agreement: AgreementMetrics | None


class CalibrationBin(TypedDict):
    """The mean confidence and the accuracy of the rows in one confidence bin."""

    rows: int
    confidence: float
    accuracy: float


class CalibrationMetrics(TypedDict):
    """Expected calibration error, Brier score and log loss, with the non-empty bins."""

    expected_error: float
    brier: float
    log_loss: float
    bins: list[CalibrationBin]


class OverlapMetrics(TypedDict):
    """Corpus BLEU and chrF against the reference explanations, from 0 to 100.

    The `input_copy_` scores are a baseline that uses each row's input fields as its explanation.
    """

    bleu: float
    chrf: float
    input_copy_bleu: float
    input_copy_chrf: float
    rows: int
    bleu_signature: str


class QualityMetrics(TypedDict):
    """Explanation quality. A value is None if no row supports it."""

    overlap: OverlapMetrics | None
    diversity: dict[str, float] | None


class InterventionMetrics(AccuracyMetrics):
    """The effect of one intervention on the predictions."""

    answers_changed: float
    probability_lost: float


class SimulatabilityMetrics(TypedDict):
    """Leakage-adjusted simulatability (LAS), and its components."""

    las: float
    las_interval: Interval | None
    leaking_share: float
    gain_leaking: float | None
    gain_not_leaking: float | None
    simulator_accuracy: dict[str, float]


class FaithfulnessMetrics(TypedDict):
    """The accuracy without an intervention, and the effect of each intervention."""

    rows: int
    accuracy: float | None
    erased: InterventionMetrics
    swapped: InterventionMetrics | None
    explanation_alone: InterventionMetrics
    simulatability: SimulatabilityMetrics | None


class SubsetMetrics(AccuracyMetrics):
    """The model's accuracy on a subset of the test rows, and that of each layer's probe."""

    probes: list[float]


class LayerMetrics(TypedDict, total=False):
    """The analysis of a layer-attention model. Empty if no row is labelled and readable."""

    subsets: dict[str, SubsetMetrics]
    levels: dict[str, int]
    weights: dict[str, Any]
    weights_by_label: dict[str, list[float]]
    loss: dict[str, dict[str, Any]]


class WordAlignment(TypedDict):
    """Attention `weights` from each word in `sources` to each word in `targets`."""

    sources: list[str]
    targets: list[str]
    weights: list[list[float]]


class LayerResult(TypedDict):
    """One test row's input to `LayerMetrics` and the report. The keys are stored in shards."""

    answer: Interpretation
    probes: list[int]
    """The label index that each layer's probe predicts."""
    layer_logits: list[list[float]]
    alignment: WordAlignment | None


class _TrainingRunMetrics(PredictionMetrics):
    data: Mapping[Split, dict[str, int]]
    training: dict[str, dict[str, Any]]


class RunMetrics(_TrainingRunMetrics):
    """metrics.json of an `explain` job."""

    augmentation: dict[str, dict[str, Any]]
    annotation: dict[str, Any] | None


class LayersRunMetrics(_TrainingRunMetrics):
    """metrics.json of a `layers` job."""

    layers: LayerMetrics


class TrialMetrics(RunMetrics, QualityMetrics):
    """metrics.json of one trial in a study."""

    faithfulness: FaithfulnessMetrics | None


class EvaluationMetrics(PredictionMetrics, QualityMetrics):
    """metrics.json of the command `evaluate`."""

    skipped: dict[str, int]
    model_hash: str
    faithfulness: FaithfulnessMetrics | None
