"""A study's metrics as tables, for HTML, Markdown and CSV."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dinex.evaluation.comparison import AVERAGE
from dinex.evaluation.schema import InterventionMetrics
from dinex.reports.augmentation import format_failed_ids
from dinex.reports.rendering import render_template

StudyMetrics = Mapping[str, Any]

_MAX_NAMED_IDS = 20


@dataclass(frozen=True)
class Table:
    """A table of formatted cells. `note` is the caption under its `title`."""

    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def render_study_html(name: str, metrics: StudyMetrics) -> str:
    """Return the HTML report titled `name`. `metrics` is the study's metrics.json."""
    return render_template("study.html", name=name, tables=build_tables(metrics))


def render_study_markdown(name: str, metrics: StudyMetrics) -> str:
    """Return the Markdown report titled `name`. `metrics` is the study's metrics.json."""
    parts = [f"# {_escape_markdown(name)}"]
    for table in build_tables(metrics):
        rows = (table.header, ["---"] * len(table.header), *table.rows)
        table_text = "\n".join(f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
        parts += [f"## {table.title}", _escape_markdown(table.note), table_text]
    return "\n\n".join(parts) + "\n"


def flatten_study_metrics(metrics: StudyMetrics) -> Iterator[dict[str, Any]]:
    """Yield the rows of results.csv: the accuracy records, with three columns per baseline."""
    for record in metrics["accuracy"]:
        flat_record = {key: value for key, value in record.items() if key != "against"}
        for baseline in metrics["baselines"]:
            comparison = record["against"].get(baseline, {})
            low, high = comparison.get("interval") or (None, None)
            columns = {"difference": comparison.get("difference"), "low": low, "high": high}
            flat_record |= {f"{key} against {baseline}": value for key, value in columns.items()}
        yield flat_record


def build_tables(metrics: StudyMetrics) -> list[Table]:
    """Return the tables for which `metrics` has at least one row."""
    tables = (
        _build_accuracy_table(metrics),
        _build_explanation_table(metrics),
        _build_faithfulness_table(metrics),
        _build_judge_table(metrics),
        _build_reader_table(metrics),
    )
    return [table for table in tables if table.rows]


def _build_accuracy_table(metrics: StudyMetrics) -> Table:
    baselines, records = metrics["baselines"], metrics["accuracy"]
    note = (
        f"Percent of {metrics['split']} rows: the mean over seeds, and their standard deviation. "
        "Differences are in points, paired by row. Their 95% intervals cover the choice of rows, "
        "and the seeds where there are several."
    )
    if any(record["job"] == AVERAGE for record in records):
        note += f" The average is over {', '.join(metrics['averaged'])}."
    for run in metrics["runs"]:
        for method, row_count in run.get("added_rows", {}).items():
            if not row_count:
                name = f"{run['job']}/{run['variant']}/seed-{run['seed']}"
                note += f" In {name}, {method} added no rows, so that run is not augmented by it."
    header = [
        "Job",
        "Variant",
        "Seeds",
        "Rows",
        "Accuracy",
        *(f"Against {baseline}" for baseline in baselines),
    ]
    cells = [
        [
            *_get_job_and_variant(record),
            str(record["seeds"]),
            f"{record['rows']:,}",
            _format_points(record["accuracy"])
            + ("" if record["deviation"] is None else f" ± {_format_points(record['deviation'])}"),
            *(_format_difference(**record["against"].get(baseline, {})) for baseline in baselines),
        ]
        for record in records
    ]
    return Table("Accuracy", note, header, cells)


def _build_explanation_table(metrics: StudyMetrics) -> Table:
    first_runs = {(run["job"], run["variant"]): run for run in reversed(metrics["runs"])}
    header = ["Job", "Variant", "BLEU", "chrF", "Distinct-2", "Words", "Calibration error"]
    cells = [
        [
            *_get_job_and_variant(run),
            *(f"{run['overlap'][key]:.1f}" if run["overlap"] else "" for key in ("bleu", "chrf")),
            _format_points(run["diversity"]["distinct_2"]),
            f"{run['diversity']['mean_words']:.1f}",
            _format_points(run["calibration_error"]),
        ]
        for run in reversed(first_runs.values())
        if run["diversity"]
    ]
    return Table("Explanations", "From each variant's first seed.", header, cells)


def _build_faithfulness_table(metrics: StudyMetrics) -> Table:
    note = (
        "Accuracy when the explanation is erased, swapped for another row's, or read alone, with "
        "the percent of answers that change. LAS is leakage-adjusted simulatability, in points."
    )
    header = ["Job", "Variant", "Rows", "Usual", "Erased", "Swapped", "Alone", "LAS", "Leaking"]
    cells = []
    for run in metrics["runs"]:
        if faithfulness := run["faithfulness"]:
            effects = (faithfulness[name] for name in ("erased", "swapped", "explanation_alone"))
            simulatability = faithfulness["simulatability"] or {}
            cells.append(
                [
                    *_get_job_and_variant(run),
                    f"{faithfulness['rows']:,}",
                    _format_points(faithfulness["accuracy"]),
                    *map(_format_effect, effects),
                    _format_difference(
                        simulatability.get("las"), simulatability.get("las_interval")
                    ),
                    _format_points(simulatability.get("leaking_share")),
                ]
            )
    return Table("Faithfulness", note, header, cells)


def _format_effect(effect: InterventionMetrics | None) -> str:
    if not effect:
        return ""
    return f"{_format_points(effect['accuracy'])} ({_format_points(effect['answers_changed'])})"


def _build_judge_table(metrics: StudyMetrics) -> Table:
    records = metrics["judge"]
    note = (
        f"Model-labelled, by {_get_model_name(records)}. Each pair is asked in both orders. "
        "Self-agreement is the percent of pairs where the two orders agree; the others count as "
        "ties."
    )
    note += _describe_failed_rows(records)
    count_keys = ("win", "tie", "lose", "same_text", "unreadable")
    header = ["Job", "Variant", "Against", "Win", "Tie", "Lose", "Same text", "Unreadable"]
    header += ["Self-agreement", "People: win, tie, lose", "Agreement with people"]
    cells = [
        [
            *_get_job_and_variant(record),
            record["against"],
            *(str(record[name]) for name in count_keys),
            _format_points(record["self_agreement"]),
            ", ".join(map(str, (record["people"] or {}).values())),
            _format_points((record["with_people"] or {}).get("agreement")),
        ]
        for record in records
    ]
    return Table("Judge", note, header, cells)


def _build_reader_table(metrics: StudyMetrics) -> Table:
    records = metrics["reader"]
    model_name = _get_model_name(records)
    note = f"{model_name} answers with each variant's explanations. An unreadable reply is wrong."
    note += _describe_failed_rows(records)
    header = ["Job", "Explanations", "Rows", "Accuracy", "Against none", "Unreadable"]
    cells = [
        [
            *_get_job_and_variant(record),
            f"{record['rows']:,}",
            _format_points(record["accuracy"]),
            _format_difference(**next(iter(record["against"].values()), {})),
            str(record["unreadable"]),
        ]
        for record in records
    ]
    return Table("A language model as the reader", note, header, cells)


def _describe_failed_rows(records: Sequence[StudyMetrics]) -> str:
    """Name the rows that got no completion, which the table counts as unreadable."""
    ids_by_reason: dict[str, set[str]] = {}
    for record in records:
        for reason, row_ids in record["failed_ids"].items():
            ids_by_reason.setdefault(reason, set()).update(row_ids)
    return "".join(
        f" {format_failed_ids(reason, sorted(row_ids)[:_MAX_NAMED_IDS], len(row_ids))}"
        for reason, row_ids in ids_by_reason.items()
    )


def _get_job_and_variant(record: StudyMetrics) -> tuple[str, str]:
    return record["job"], record["variant"]


def _get_model_name(records: Sequence[StudyMetrics]) -> str:
    return records[0]["model"] if records else ""


def _format_points(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}"


def _format_difference(
    difference: float | None = None, interval: Sequence[float] | None = None
) -> str:
    if difference is None:
        return ""
    interval_text = f" ({100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})" if interval else ""
    return f"{100 * difference:+.1f}{interval_text}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
