"""Seeded selections of rows. None depends on an id or on the order of the rows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from random import Random

import numpy as np
from numpy.typing import NDArray

from dinex.data.disk_backed import DiskBackedList, ensure_disk_backed
from dinex.data.normalization import normalize_text
from dinex.data.schema import Row, format_labels
from dinex.data.stratification import Strata
from dinex.errors import InputError
from dinex.hashing import compute_hash


def sample_rows(rows: Iterable[Row], limit: int | None, seed: object) -> DiskBackedList[Row]:
    """Return at most `limit` rows, selected by `seed`, in input order. None selects all rows."""
    return sample_items(rows, limit, seed, lambda row: row.context)


def sample_items[Item](
    items: Iterable[Item], limit: int | None, seed: object, get_key: Callable[[Item], object]
) -> DiskBackedList[Item]:
    """Return at most `limit` items in input order, ranked by the hash of `seed` and `get_key`."""
    stored_items = ensure_disk_backed(items)
    if limit is None or limit >= len(stored_items):
        return stored_items
    order = _compute_ranks(seed, map(get_key, stored_items)).argsort(kind="stable")
    return stored_items.select_indices(np.sort(order[:limit]))


def sample_training_rows(
    rows: Iterable[Row], limit: int | None, seed: object
) -> DiskBackedList[Row]:
    """Return the rows of `sample_rows`, or a stratified sample if those underrepresent a label."""
    stored_rows = ensure_disk_backed(rows)
    if limit is None or limit >= len(stored_rows):
        return stored_rows
    strata = Strata(stored_rows)
    if limit < len(strata.labels):
        raise InputError(
            f"data.limit.train={limit} is less than the number of labels, so some of these "
            f"would have no training row: {format_labels(strata.labels)}"
        )
    order = _compute_ranks(seed, (row.context for row in stored_rows)).argsort(kind="stable")
    indices = order[:limit]
    if not strata.is_representative(indices):
        indices = strata.select_rows(order, limit)
    return stored_rows.select_indices(np.sort(indices))


def split_by_group(
    rows: Iterable[Row],
    row_count: int,
    seed: object,
    predicate: Callable[[Row], object] = lambda _: True,
) -> tuple[DiskBackedList[Row], DiskBackedList[Row]]:
    """Return (selected rows, remaining rows), keeping rows with the same context together.

    About `row_count` of the selected rows satisfy `predicate`. The remaining rows are for training,
    so the split is stratified if they would otherwise underrepresent a label.
    """
    stored_rows = ensure_disk_backed(rows)
    groups = _compute_ranks(seed, map(_get_group_key, stored_rows))
    is_counted = np.fromiter((bool(predicate(row)) for row in stored_rows), bool)
    order, group_sizes = np.unique(groups[is_counted], return_counts=True)
    group_count = int(np.searchsorted(group_sizes.cumsum(), max(row_count, 1))) + 1
    # At least one group is not selected, so that the remainder is never empty.
    is_selected = np.isin(groups, order[: min(group_count, len(np.unique(groups)) - 1)])
    strata = Strata(stored_rows)
    if not strata.is_representative(np.flatnonzero(~is_selected)):
        is_selected = strata.select_groups(groups, is_counted, max(row_count, 1))
    selected_rows = stored_rows.select_indices(np.flatnonzero(is_selected))
    return selected_rows, stored_rows.select_indices(np.flatnonzero(~is_selected))


def _compute_ranks(seed: object, keys: Iterable[object]) -> NDArray[np.uint64]:
    return np.fromiter((int(compute_hash(seed, key)[:16], 16) for key in keys), np.uint64)


def create_derangement(count: int, seed: object) -> list[int]:
    """Return a permutation of `range(count)` that has no fixed point, unless `count` is 1."""
    order = Random(compute_hash(seed)).sample(range(count), count)
    successors = dict(zip(order, order[1:] + order[:1], strict=True))
    return [successors[index] for index in range(count)]


def iter_chunks[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield consecutive lists of `size` items. The last can be shorter."""
    return map(list, itertools.batched(items, size, strict=False))


def compute_fingerprint(row: Row) -> str:
    """Return a key that ignores case, punctuation and the order of the choices of `row`."""
    texts = [normalize_text(text) or text for text in row.context]
    ordered_count = 0 if "sent0" in row.fields else len(row.fields)
    return "\n".join(texts[:ordered_count] + sorted(texts[ordered_count:]))


def _get_group_key(row: Row) -> str:
    # Several hypotheses share a premise, and their explanations share its words.
    premise = row.fields.get("premise")
    return normalize_text(premise) if premise else compute_fingerprint(row)
