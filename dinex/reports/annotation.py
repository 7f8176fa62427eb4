"""The HTML report and the console summary of a teacher's annotations."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from dinex.annotation.summary import AnnotatedRow
from dinex.engines.failures import format_rejection_counts
from dinex.reports.augmentation import format_failed_ids
from dinex.reports.rendering import render_template

_EXAMPLE_COUNT, _DISAGREEMENT_COUNT = 10, 100

# Each call iterates over all rows from the first.
AnnotatedRowSource = Callable[[], Iterable[AnnotatedRow]]


def render_annotation_report(
    name: str, summary: Mapping[str, Any], iter_rows: AnnotatedRowSource
) -> str:
    """Return the page titled `name`."""
    return render_template(
        "annotate.html", name=name, **create_template_context(summary, iter_rows)
    )


def create_template_context(
    summary: Mapping[str, Any], iter_rows: AnnotatedRowSource
) -> dict[str, Any]:
    """Return the variables of annotation.html, which the run report also includes."""
    written = ((row, result) for row, result in iter_rows() if result and result.explanation)
    disputed = ((row, result) for row, result in iter_rows() if result and result.is_confirmed)
    return {
        "annotation": summary,
        "annotation_lines": _format_lines(summary),
        "annotated_rows": list(islice(written, _EXAMPLE_COUNT)),
        "disagreements": list(islice(disputed, _DISAGREEMENT_COUNT)),
    }


def format_annotation_summary(summary: Mapping[str, Any]) -> str:
    return "\n  ".join(_format_lines(summary))


def _format_lines(summary: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{summary['model']} wrote {summary['explanations_written']:,} explanations and "
        f"{summary['labels_written']:,} labels for {summary['rows']:,} rows.",
        f"{summary['new']:,} rows were new to it. {summary['unexplained']:,} have no explanation, "
        f"and {summary['unlabelled']:,} no label.",
    ]
    if rejection_counts := summary["rejected"]:
        lines.append(f"Rejected completions: {format_rejection_counts(rejection_counts)}.")
    for reason, row_ids in summary["failed_ids"].items():
        lines.append(format_failed_ids(reason, row_ids, rejection_counts[reason]))
    if disagreement_count := summary["disagreements"]:
        lines.append(f"It disagrees with {disagreement_count:,} of your labels, which are kept.")
    if usage := summary["usage"]:
        lines.append(
            f"The endpoint answered {usage['requests']:,} requests, and reported "
            f"{usage['prompt_tokens']:,} prompt and {usage['completion_tokens']:,} completion "
            "tokens."
        )
    return lines
