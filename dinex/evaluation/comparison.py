"""Compare variants over seeds, on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from dinex.evaluation.intervals import combine_estimates, compute_mean_variance

AVERAGE = "(average)"


@dataclass(frozen=True)
class Scores:
    """The per-row outcomes of one variant on one job."""

    is_correct: Sequence[Sequence[bool]]
    """For each seed, whether each row was predicted correctly."""
    rows_hash: str
    """Identifies the rows. Only scores with the same hash are compared."""

    @property
    def accuracies(self) -> list[float]:
        return list(map(fmean, self.is_correct))

    @property
    def row_means(self) -> list[float]:
        return list(map(fmean, zip(*self.is_correct, strict=True)))


def compute_paired_difference(candidate: Scores, baseline: Scores) -> tuple[float, float | None]:
    """Return the accuracy of `candidate` minus that of `baseline`, and its variance.

    The variance is the sum of that over the paired rows and that over each variant's seeds.
    """
    differences = [
        first - second
        for first, second in zip(candidate.row_means, baseline.row_means, strict=True)
    ]
    row_variance = compute_mean_variance(differences)
    seed_variance = sum(
        compute_mean_variance(scores.accuracies) or 0.0 for scores in (candidate, baseline)
    )
    return fmean(differences), None if row_variance is None else row_variance + seed_variance


def build_comparison_table(
    scores: Mapping[tuple[str, str], Scores], baselines: Sequence[str], averaged_jobs: Sequence[str]
) -> list[dict[str, Any]]:
    """Return a record for each (job, variant) in `scores`, compared with the variants `baselines`.

    If there are several `averaged_jobs`, an average follows for each variant that ran on them all.
    """
    records = [_build_record(scores, job, [job], variant, baselines) for job, variant in scores]
    if len(averaged_jobs) > 1:
        for variant in dict.fromkeys(variant for _, variant in scores):
            if all((job, variant) in scores for job in averaged_jobs):
                records.append(_build_record(scores, AVERAGE, averaged_jobs, variant, baselines))
    return records


def _build_record(
    scores: Mapping[tuple[str, str], Scores],
    title: str,
    jobs: Sequence[str],
    variant: str,
    baselines: Sequence[str],
) -> dict[str, Any]:
    variant_scores = [scores[job, variant] for job in jobs]
    seed_count = min(len(job_scores.is_correct) for job_scores in variant_scores)
    record: dict[str, Any] = {
        "job": title,
        "variant": variant,
        "seeds": seed_count,
        "rows": sum(len(job_scores.is_correct[0]) for job_scores in variant_scores),
        "accuracy": fmean(fmean(job_scores.accuracies) for job_scores in variant_scores),
        "deviation": stdev(variant_scores[0].accuracies)
        if len(variant_scores) == 1 and seed_count > 1
        else None,
        "against": {},
    }
    for baseline in baselines:
        baseline_scores = [scores.get((job, baseline)) for job in jobs]
        pairs = [
            (candidate, reference)
            for candidate, reference in zip(variant_scores, baseline_scores, strict=True)
            if reference and candidate.rows_hash == reference.rows_hash
        ]
        if baseline != variant and len(pairs) == len(jobs):
            difference, interval = combine_estimates(
                [compute_paired_difference(*pair) for pair in pairs]
            )
            record["against"][baseline] = {"difference": difference, "interval": interval}
    return record
