"""The self-contained HTML report and the console summary of data augmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

from dinex.data.corpus import MAX_EXPLANATION_CHARACTERS, TOO_LONG
from dinex.engines.failures import format_rejection_counts
from dinex.reports.rendering import format_single_line, render_template

AugmentationSummary = Mapping[str, Any]


def render_augmentation_report(
    name: str, summaries: Mapping[str, AugmentationSummary], examples: Mapping[str, Any]
) -> str:
    """Return the page titled `name`. `summaries` and `examples` are keyed by method."""
    return render_template(
        "augment.html", name=name, **create_template_context(summaries, examples)
    )


def create_template_context(
    summaries: Mapping[str, AugmentationSummary], examples: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the variables of augmentation.html, which the run report also includes."""
    row_accounting = {name: format_row_accounting(summary) for name, summary in summaries.items()}
    return {"augmentation": summaries, "row_accounting": row_accounting, "examples": examples}


def format_augmentation_summary(summary: AugmentationSummary) -> str:
    """Return the console text for one method's `summary`."""
    first_line, *other_lines = format_row_accounting(summary)
    return "\n  ".join([f"{summary['method'].upper()}: {first_line}", *other_lines])


def format_row_accounting(summary: AugmentationSummary) -> list[str]:
    """Return sentences with the counts of added, rejected and excluded rows."""
    kept_count, max_count = summary["kept"], summary["cap"]
    lines = [
        f"Added {_format_row_count(kept_count)} to {summary['rows']:,}; the cap is {max_count:,}."
    ]
    if not max_count:
        lines.append(f"To add rows, raise augment.{summary['method']}.ratio, or set it to null.")
    elif kept_count < max_count:
        shortfall_reason = _format_shortfall_reason(summary)
        lines.append(f"That is {max_count - kept_count:,} short of the cap. {shortfall_reason}")
    for title, counts in (("Rejected", summary["rejected"]), ("Left out", summary["left_out"])):
        if counts:
            lines.append(f"{title}: {format_rejection_counts(counts)}.")
    for reason, failed_ids in summary.get("failed_ids", {}).items():
        lines.append(format_failed_ids(reason, failed_ids, summary["rejected"][reason]))
    if ids := summary["too_long_ids"]:
        listed_ids = ", ".join(map(format_single_line, ids))
        if summary["left_out"].get(TOO_LONG, 0) > len(ids):
            listed_ids += " and others"
        lines.append(f"Over {MAX_EXPLANATION_CHARACTERS:,} characters: id {listed_ids}.")
    return lines


def format_failed_ids(reason: str, row_ids: Sequence[str], failure_count: int) -> str:
    """Return a sentence that names `row_ids`, the first of `failure_count` without a completion."""
    listed_ids = ", ".join(map(format_single_line, row_ids))
    if failure_count > len(row_ids):
        listed_ids += f" ({failure_count:,} in all)"
    return f"No completion ({reason.replace('_', ' ')}): id {listed_ids}."


def _format_shortfall_reason(summary: AugmentationSummary) -> str:
    if summary["method"] != "sss":
        prefix = f"Of {_format_row_count(summary['tried'])} tried, too few passed"
        if summary["untried"]:
            return f"{prefix}; a higher augment.svg.share tries more."
        return f"{prefix}; more augment.{summary['method']}.attempts may help."
    if summary["threshold"] is None:
        return "The scorer does not tell the corpora apart, so there is no threshold."
    return (
        f"{summary['passed']:,} of {summary['candidates']:,} candidates reached the threshold of "
        f"{summary['threshold']:.3f}."
    )


def _format_row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
