"""Semantic Similarity Sampling: retrieve auxiliary explanations that resemble the main corpus's."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from dinex.augmentation.rewriter import compute_row_cap
from dinex.data.corpus import Corpus
from dinex.data.disk_backed import create_temporary_database
from dinex.data.sources.registry import DatasetName
from dinex.errors import InputError

MIN_DISTINCT_EXPLANATIONS = 8
BELOW_THRESHOLD, OVER_CAP, REPLACED = "below_threshold", "over_cap", "replaced_at_random"
_GRID_POINTS = 1024
_PLOT_POINTS = 161


@dataclass(frozen=True)
class SssConfig:
    """The auxiliary `datasets` and `files`, the scorer's `model`, and the limits on selection."""

    datasets: tuple[DatasetName, ...] = ()
    files: tuple[str, ...] = ()
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    freeze_encoder: bool = True
    scorer_rows: int = field(default=1200, metadata={"ge": 4})
    """The paper's m: how many explanations from each corpus the scorer is trained on."""
    candidates: int | None = field(default=None, metadata={"ge": 1})
    ratio: float | None = field(default=0.25, metadata={"ge": 0})
    """The paper's λ_s. None disables the cap."""
    random_share: float = field(default=0.0, metadata={"ge": 0, "le": 1})
    """The fraction of kept rows that random candidates replace, as in the paper's Figure 5."""

    def compute_cap(self, row_count: int, candidate_count: int) -> int:
        """Return the maximum number of candidates to add to `row_count` main rows."""
        return candidate_count if self.ratio is None else compute_row_cap(self.ratio, row_count)


class SssSample:
    """Splits the `main` and `extra` corpora into the scorer's training set and the texts to score.

    The two are disjoint. Texts are deduplicated after normalization, since a duplicate could
    otherwise be on both sides of the split.
    """

    def __init__(self, main: Corpus, extra: Corpus, config: SssConfig) -> None:
        self._extra = extra
        main_count, self._extra_count = (
            main.count_normalized_texts(),
            extra.count_normalized_texts(),
        )
        for corpus_name, count in (("main", main_count), ("extra", self._extra_count)):
            if count < MIN_DISTINCT_EXPLANATIONS:
                raise InputError(
                    f"SSS needs {MIN_DISTINCT_EXPLANATIONS} distinct explanations in the "
                    f"{corpus_name} rows, and found {count}; the extra rows come from --extra, or "
                    "augment.sss.datasets and augment.sss.files"
                )
        self._train_count = train_count = min(
            config.scorer_rows, main_count // 2, self._extra_count // 2
        )
        self.candidate_count = min(
            self._extra_count - train_count, config.candidates or self._extra_count
        )
        main_texts = _list_distinct_texts(main, 2 * train_count)
        extra_texts = _list_distinct_texts(extra, 2 * train_count)
        self.train = [(text, 1.0) for text in main_texts[:train_count]]
        self.train += [(text, 0.0) for text in extra_texts[:train_count]]
        self.held_out_main = main_texts[train_count:]
        # Candidates are in a seeded random order, so the first ones are an unbiased sample.
        self.held_out_extra = extra_texts[train_count:][: self.candidate_count]

    def iter_candidates(self) -> Iterator[tuple[int, str]]:
        """Iterate over the row index and the text of each extra row to score."""
        texts = self._extra.iter_distinct_normalized_texts()
        return itertools.islice(texts, self._train_count, self._train_count + self.candidate_count)

    def count_excluded_rows(self) -> Counter[str]:
        """Count the usable extra rows that are not candidates, by reason."""
        return Counter(
            repeated=self._extra.row_count
            - self._extra.excluded_counts.total()
            - self._extra_count,
            used_to_train_the_scorer=self._train_count,
            over_the_candidate_limit=self._extra_count - self._train_count - self.candidate_count,
        )


class Ranking:
    """Ranks the candidates of `sample` on disk, and selects up to `row_cap` above the threshold.

    `scores` are those of the held-out main rows, followed by those of the candidates. The threshold
    is estimated from the held-out rows, whose count is bounded. Random candidates replace
    `random_fraction` of the selected rows.
    """

    def __init__(
        self, sample: SssSample, scores: Iterable[float], row_cap: int, random_fraction: float = 0.0
    ) -> None:
        remaining_scores = iter(scores)
        main_scores = list(itertools.islice(remaining_scores, len(sample.held_out_main)))
        extra_scores = list(itertools.islice(remaining_scores, len(sample.held_out_extra)))
        self.threshold = find_threshold(main_scores, extra_scores)
        self.densities = estimate_densities(main_scores, extra_scores)
        self._database = create_temporary_database(self, "CREATE TABLE scores (row_index, score)")
        row_indices = (row_index for row_index, _ in sample.iter_candidates())
        scored_rows = zip(row_indices, itertools.chain(extra_scores, remaining_scores), strict=True)
        self._database.executemany("INSERT INTO scores VALUES (?, ?)", scored_rows)
        # A threshold of None is NULL, which no score passes.
        query = "SELECT count(*) FROM scores WHERE score >= ?"
        self.passed_count: int = self._database.execute(query, (self.threshold,)).fetchone()[0]
        self.kept_count = min(self.passed_count, row_cap)
        self._selected_ranks = self._select_ranks(sample.candidate_count, random_fraction)
        self.rejection_counts = Counter({BELOW_THRESHOLD: 0, OVER_CAP: 0})
        self.rejection_counts.update(reason for _, _, reason in self.iter_rejected())

    def iter_selected(self) -> Iterator[tuple[int, float]]:
        """Iterate over the row index and the score of each selected candidate."""
        query = "SELECT * FROM ranked WHERE rowid = ? + 1"
        return (self._database.execute(query, (rank,)).fetchone() for rank in self._selected_ranks)

    def iter_rejected(self) -> Iterator[tuple[int, float, str]]:
        """Yield the row index, score and rejection reason of each other candidate, best first."""
        selected_ranks = (
            self._selected_ranks
            if isinstance(self._selected_ranks, range)
            else set(self._selected_ranks)
        )
        cursor = self._database.execute("SELECT * FROM ranked ORDER BY rowid")
        for rank, (row_index, score) in enumerate(cursor):
            if rank in selected_ranks:
                continue
            if rank < self.kept_count:
                yield row_index, score, REPLACED
            elif rank < self.passed_count:
                yield row_index, score, OVER_CAP
            else:
                yield row_index, score, BELOW_THRESHOLD

    def _select_ranks(self, candidate_count: int, random_fraction: float) -> Sequence[int]:
        """Create the table `ranked`, and return the ranks of the selected rows."""
        self._database.execute(
            "CREATE TABLE ranked AS SELECT * FROM scores ORDER BY score DESC, rowid"
        )
        if not random_fraction:
            return range(self.kept_count)
        # The candidate order is already seeded. With these fixed seeds, a higher random_fraction
        # replaces a superset of the rows.
        ranks = list(range(self.kept_count))
        replaced_count = round(random_fraction * self.kept_count)
        replaced_indices = Random(0).sample(ranks, self.kept_count)[:replaced_count]
        unselected_ranks = range(self.kept_count, candidate_count)
        replacements = Random(0).sample(
            unselected_ranks, min(self.kept_count, len(unselected_ranks))
        )
        for index, rank in zip(replaced_indices, replacements, strict=False):
            ranks[index] = rank
        return ranks


def find_threshold(main_scores: Sequence[float], extra_scores: Sequence[float]) -> float | None:
    """Return the score at which the two densities cross between their modes, or None."""
    import numpy as np
    from scipy.optimize import brentq

    if not (estimates := _fit_densities(main_scores, extra_scores)):
        return None
    main_kde, extra_kde = estimates
    all_scores = [*main_scores, *extra_scores]
    grid = np.linspace(min(all_scores), max(all_scores), _GRID_POINTS)
    main_density, extra_density = main_kde(grid), extra_kde(grid)
    between_modes = range(extra_density.argmax(), main_density.argmax())
    difference = main_density - extra_density
    crossings = [index for index in between_modes if difference[index] <= 0 < difference[index + 1]]
    if not crossings:
        return None
    # Of several crossings, select the one that minimizes the misclassified probability mass.
    best_index = min(crossings, key=lambda index: difference[: index + 1].sum())
    lower_bound, upper_bound = grid[best_index], grid[best_index + 1]
    return float(
        brentq(lambda score: (main_kde(score) - extra_kde(score))[0], lower_bound, upper_bound)
    )


def estimate_densities(
    main_scores: Sequence[float], extra_scores: Sequence[float]
) -> dict[str, list[float]] | None:
    """Return both densities on a grid from 0 to 1, for plotting. None if either has no variance."""
    import numpy as np

    if not (estimates := _fit_densities(main_scores, extra_scores)):
        return None
    grid = np.linspace(0, 1, _PLOT_POINTS)
    curves = (density(grid).round(4).tolist() for density in estimates)
    return dict(zip(("main", "extra"), curves, strict=True))


def _list_distinct_texts(corpus: Corpus, max_count: int) -> list[str]:
    indexed_texts = itertools.islice(corpus.iter_distinct_normalized_texts(), max_count)
    return [text for _, text in indexed_texts]


def _fit_densities(*samples: Sequence[float]) -> list[Any]:
    """Return a kernel density estimate for each of `samples`, or [] if any has no variance."""
    from scipy.stats import gaussian_kde

    if any(len(set(scores)) < 2 for scores in samples):
        return []
    return [gaussian_kde(scores, "silverman") for scores in samples]
