"""Macro-F1, the majority-class baseline, and a test of whether predictions depend on the labels."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist, fmean

from dinex.data.schema import Row
from dinex.evaluation.schema import ClassMetrics

_SIGNIFICANCE_LEVEL = 0.05
# Fewer rows than this support no statement about the model.
_MIN_VERDICT_ROWS = 10
# Cohen's kappa, below which agreement is negligible.
_MIN_KAPPA = 0.1


@dataclass
class ClassCounts:
    """For each class, the rows that have it as their label, as their prediction, and as both."""

    labelled: Counter[str] = field(default_factory=Counter)
    predicted: Counter[str] = field(default_factory=Counter)
    correct: Counter[str] = field(default_factory=Counter)

    def add_row(self, label: str, prediction: str | None) -> None:
        """Count one row. A `prediction` of None is an error that belongs to no class."""
        self.labelled[label] += 1
        if prediction is not None:
            self.predicted[prediction] += 1
        if prediction == label:
            self.correct[label] += 1

    def compute_f1(self, name: str) -> float:
        """Return the F1 score of the class `name`, which must be labelled or predicted."""
        return 2 * self.correct[name] / (self.labelled[name] + self.predicted[name])

    def compute_macro_f1(self) -> float:
        """Return the mean F1 score of the classes that are labelled or predicted."""
        return fmean(map(self.compute_f1, sorted(self.labelled | self.predicted)))


def compute_class_metrics(outcomes: Iterable[tuple[Row, str | None]]) -> ClassMetrics:
    """Return the keys of metrics.json that compare predictions with trivial ones.

    `outcomes` are labelled rows, each with its predicted label, or None if it is unreadable.
    In a choice task, a class is a position in the list of choices.
    """
    counts = ClassCounts()
    # The number of choices alone would make a guess correlate with the label.
    readable_by_choice_count = defaultdict[int, ClassCounts](ClassCounts)
    for row, predicted_label in outcomes:
        label = get_class_name(row, str(row.label))
        prediction = None if predicted_label is None else get_class_name(row, predicted_label)
        counts.add_row(label, prediction)
        if prediction is not None:
            readable_by_choice_count[len(row.choices)].add_row(label, prediction)
    if not counts.labelled:
        return {
            "macro_f1": None,
            "baselines": {"majority_class": None, "majority_class_macro_f1": None},
            "classes": {},
            "learned_nothing": None,
        }
    class_names = sorted(counts.labelled | counts.predicted)
    majority_class = max(class_names, key=counts.labelled.__getitem__)
    row_count, majority_count = counts.labelled.total(), counts.labelled[majority_class]
    baseline = ClassCounts(
        counts.labelled,
        predicted=Counter({majority_class: row_count}),
        correct=Counter({majority_class: majority_count}),
    )
    return {
        "macro_f1": counts.compute_macro_f1(),
        "baselines": {
            "majority_class": majority_count / row_count,
            "majority_class_macro_f1": baseline.compute_macro_f1(),
        },
        "classes": {
            name: {
                "rows": counts.labelled[name],
                "predicted": counts.predicted[name],
                "correct": counts.correct[name],
                "f1": counts.compute_f1(name),
            }
            for name in class_names
        },
        "learned_nothing": _has_learned_nothing(readable_by_choice_count),
    }


def get_class_name(row: Row, label: str) -> str:
    """Return `label`, or in a choice task its position."""
    return f"choice {row.choices.index(label) + 1}" if row.choices else label


def _has_learned_nothing(groups: Mapping[int, ClassCounts]) -> bool | None:
    """Whether the predictions are no better than shuffled ones. None if the rows cannot tell."""
    labelled = sum((group.labelled for group in groups.values()), Counter[str]())
    row_count = labelled.total()
    if row_count < _MIN_VERDICT_ROWS or len(labelled) < 2:
        return None
    correct_count = sum(group.correct.total() for group in groups.values())
    means, variances = zip(*map(_compute_shuffled_moments, groups.values()), strict=True)
    excess_count = correct_count - sum(means)
    critical_count = NormalDist().inv_cdf(1 - _SIGNIFICANCE_LEVEL) * math.sqrt(sum(variances))
    # The continuity correction is 1, since a swap of two predictions changes up to 2 rows.
    if excess_count - 1 > critical_count:
        return False
    is_negligible = excess_count < _MIN_KAPPA * (row_count - sum(means))
    if is_negligible or correct_count <= max(labelled.values()):
        return True
    return None


def _compute_shuffled_moments(counts: ClassCounts) -> tuple[float, float]:
    """Return the mean and variance of the correct count over all permutations of predictions."""
    row_count = counts.labelled.total()
    fractions = [
        (label_count / row_count, counts.predicted[name] / row_count)
        for name, label_count in counts.labelled.items()
    ]
    agreement = sum(labelled * predicted for labelled, predicted in fractions)
    skew = sum(labelled * predicted * (labelled + predicted) for labelled, predicted in fractions)
    variance = row_count**2 / max(row_count - 1, 1) * (agreement + agreement**2 - skew)
    return row_count * agreement, max(variance, 0.0)
