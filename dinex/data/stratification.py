"""Selections that keep each label's proportion, for when a random selection does not."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dinex.data.schema import Row

# A random selection is kept if every label has this fraction of its proportional row count.
# Selected rows are part of artifact keys, so a higher value would invalidate stored artifacts.
MIN_PROPORTION = 0.5

Indices = NDArray[np.intp]


class Strata:
    """The label of each row. Rows of a choice task, and unlabelled rows, form one stratum."""

    def __init__(self, rows: Iterable[Row]) -> None:
        codes: dict[str, int] = {}
        row_labels = ("" if row.choices else row.label or "" for row in rows)
        unsorted_codes = np.fromiter(
            (codes.setdefault(label, len(codes)) for label in row_labels), np.intp
        )
        self.labels = sorted(codes)
        # Codes follow the sorted labels, so that ties do not depend on the order of the rows.
        self._codes = np.argsort([codes[label] for label in self.labels])[unsorted_codes]
        self._totals = self._count_labels(self._codes)

    def is_representative(self, indices: Indices) -> bool:
        """Return whether the rows at `indices` have enough rows of every label."""
        expected = self._totals * len(indices) / max(len(self._codes), 1)
        return bool(np.all(self._count_labels(self._codes[indices]) >= MIN_PROPORTION * expected))

    def select_rows(self, order: Indices, row_count: int) -> Indices:
        """Return `row_count` indices: the first in `order` of each label, and at least one."""
        codes = self._codes[order]
        positions = np.empty(len(order), np.intp)
        starts = np.repeat(self._totals.cumsum() - self._totals, self._totals)
        positions[codes.argsort(kind="stable")] = np.arange(len(order)) - starts
        # Adams's apportionment: a label's next row has the priority rows selected / rows in total.
        priorities = positions / self._totals[codes]
        return order[priorities.argsort(kind="stable")[:row_count]]

    def select_groups(
        self, groups: NDArray[np.uint64], is_counted: NDArray[np.bool_], row_count: int
    ) -> NDArray[np.bool_]:
        """Return a mask of complete groups that have about `row_count` counted rows.

        `groups` holds each row's group, and groups are tried in ascending order. Every label
        keeps at least one row outside the mask.
        """
        proportional = np.rint(self._totals * row_count / len(groups))
        mask = self._fill_quotas(groups, is_counted, row_count, proportional)
        if not mask.any():
            # Every group exceeds a quota, as in a file of a few rows.
            mask = self._fill_quotas(groups, is_counted, row_count, self._totals)
        return mask

    def _fill_quotas(
        self,
        groups: NDArray[np.uint64],
        is_counted: NDArray[np.bool_],
        row_count: int,
        quotas: NDArray[np.number],
    ) -> NDArray[np.bool_]:
        remaining = np.minimum(quotas, self._totals - 1)
        mask = np.zeros(len(groups), bool)
        order = groups.argsort(kind="stable")
        _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
        for start, size in zip(starts, sizes, strict=True):
            members = order[start : start + size]
            counts = self._count_labels(self._codes[members])
            if is_counted[members].any() and np.all(counts <= remaining):
                mask[members] = True
                remaining -= counts
                row_count -= int(is_counted[members].sum())
                if row_count <= 0:
                    break
        return mask

    def _count_labels(self, codes: Indices) -> Indices:
        return np.bincount(codes, minlength=len(self.labels))
