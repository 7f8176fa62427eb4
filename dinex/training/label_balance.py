"""Oversample rare labels, which a classifier otherwise learns to ignore. This imports no torch."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

from dinex.data.schema import Row, Task

_MIN_COUNT_RATIO = 3
# The square root of a count has a standard deviation of 0.5, so smaller gaps are sampling noise.
_MIN_ROOT_GAP = 2


def has_rare_labels(task: Task, rows: Iterable[Row]) -> bool:
    """Whether one of the task's fixed labels is at least three times as frequent as another."""
    if task.has_choices:
        return False
    counts = Counter(row.label for row in rows).values()
    max_count, min_count = max(counts), min(counts)
    root_gap = math.sqrt(max_count) - math.sqrt(min_count)
    return max_count >= _MIN_COUNT_RATIO * min_count and root_gap >= _MIN_ROOT_GAP


def compute_epoch_indices(labels: Sequence[str | None]) -> Sequence[int]:
    """Return the indices of an epoch's rows, with those of rare `labels` repeated.

    A label that is k times rarer than the most frequent one is repeated sqrt(k) times. The
    repeats are scaled down where they would more than about double the epoch.
    """
    counts = Counter(labels)
    max_count = max(counts.values())
    extra_repeats = {label: math.sqrt(max_count / count) - 1 for label, count in counts.items()}
    extra_row_count = sum(counts[label] * extra for label, extra in extra_repeats.items())
    scale = len(labels) / max(extra_row_count, len(labels))
    repeats = {label: 1 + round(scale * extra) for label, extra in extra_repeats.items()}
    return array("q", (index for index, label in enumerate(labels) for _ in range(repeats[label])))
