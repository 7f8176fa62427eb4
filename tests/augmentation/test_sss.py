import math

import numpy as np
import pytest
from scipy.stats import norm
from support.samples import create_corpus

from dinex.augmentation.sss import Ranking, SssConfig, SssSample, find_threshold
from dinex.errors import InputError


def compute_quantiles(mean, deviation, count=2000):
    """Return evenly spaced quantiles of a normal distribution: a sample with no noise."""
    return list(norm.ppf((np.arange(count) + 0.5) / count, mean, deviation))


def create_sample(**options):
    main = create_corpus(f"Own reason {index % 20}." for index in range(60))
    extra = create_corpus(f"other reason {index % 30}" + "!" * (index // 30) for index in range(90))
    return SssSample(main, extra, SssConfig(**options))


@pytest.mark.parametrize(
    ("main", "extra"),
    [((0.7, 0.1), (0.3, 0.1)), ((0.8, 0.05), (0.3, 0.15)), ((0.6, 0.2), (0.1, 0.08))],
)
def test_threshold_matches_intersection_of_normal_densities(main, extra):
    # Smoothing adds the square of the paper's bandwidth (its formula 5) to each variance.
    (main_mean, main_variance), (extra_mean, extra_variance) = (
        (mean, deviation**2 + (4 * deviation**5 / (3 * 2000)) ** 0.4)
        for mean, deviation in (main, extra)
    )
    coefficients = [
        1 / extra_variance - 1 / main_variance,
        2 * (main_mean / main_variance - extra_mean / extra_variance),
        extra_mean**2 / extra_variance
        - main_mean**2 / main_variance
        + math.log(extra_variance / main_variance),
    ]
    (expected,) = (root for root in np.roots(coefficients) if extra_mean < root < main_mean)
    assert find_threshold(compute_quantiles(*main), compute_quantiles(*extra)) == pytest.approx(
        expected, abs=1e-3
    )


def test_threshold_ignores_minor_mode():
    main = compute_quantiles(0.9, 0.02, 1900) + compute_quantiles(0.35, 0.01, 100)
    extra = compute_quantiles(0.1, 0.02, 1600) + compute_quantiles(0.6, 0.02, 400)
    assert 0.65 < find_threshold(main, extra) < 0.85


def test_densities_without_crossing_select_no_rows():
    low, high = compute_quantiles(0.3, 0.1), compute_quantiles(0.7, 0.1)
    assert [
        find_threshold(low, low),
        find_threshold(low, high),
        find_threshold([0.5] * 9, low),
    ] == [None] * 3
    ranking = Ranking(create_sample(), [0.5] * 30, row_cap=5)
    assert (ranking.threshold, list(ranking.iter_selected()), ranking.densities) == (None, [], None)


def test_ranking_selects_passing_rows_by_score_up_to_cap():
    sample, main, extra = (
        create_sample(),
        compute_quantiles(0.8, 0.1, 10),
        compute_quantiles(0.2, 0.1, 10),
    )
    threshold = find_threshold(main, extra)
    scores = [*extra, threshold, threshold - 1e-9, 0.9, 0.7, *[0.0] * 6]
    row_indices = [row_index for row_index, _ in sample.iter_candidates()]
    ranking = Ranking(sample, main + scores, row_cap=2)
    assert list(ranking.iter_selected()) == [(row_indices[12], 0.9), (row_indices[13], 0.7)]
    assert list(ranking.iter_rejected())[:2] == [
        (row_indices[10], threshold, "over_cap"),
        (row_indices[11], threshold - 1e-9, "below_threshold"),
    ]
    assert ranking.rejection_counts == {"over_cap": 1, "below_threshold": 17}


def test_candidates_exclude_training_rows_and_exclusions_are_counted():
    sample = create_sample(candidates=12)
    assert [score for _, score in sample.train] == [1.0] * 10 + [0.0] * 10
    texts = [text for text, _ in sample.train] + sample.held_out_main
    texts += [text for _, text in sample.iter_candidates()]
    assert len(set(texts)) == len(texts) == 42
    assert sample.count_excluded_rows().total() == 90 - 12
    with pytest.raises(InputError, match="in the extra rows"):
        SssSample(create_corpus("abcdefgh"), create_corpus([]), SssConfig())


def test_random_fraction_replaces_selected_rows():
    sample, main = create_sample(), compute_quantiles(0.8, 0.1, 10)
    scores = [*main, *compute_quantiles(0.2, 0.1, 10), *[0.9] * 4, *[0.0] * 6]
    kept = {}
    for fraction in (0, 0.5, 1):
        ranking = Ranking(sample, scores, 4, fraction)
        kept[fraction] = {row_index for row_index, _ in ranking.iter_selected()}
        assert (len(kept[fraction]), len(kept[fraction] & kept[0])) == (4, 4 - 4 * fraction)
        assert ranking.rejection_counts["replaced_at_random"] == 4 * fraction
        assert (
            len(kept[fraction] | {row_index for row_index, _, _ in ranking.iter_rejected()}) == 20
        )
    assert kept[0.5] - kept[0] < kept[1]
