"""The self-contained HTML report and the console summary of a `layers` job."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dinex.data.normalization import split_words
from dinex.data.schema import Row
from dinex.evaluation.schema import LayerMetrics, LayerResult, LayersRunMetrics
from dinex.models.config import LEVELS, get_level
from dinex.reports.diagnosis import create_diagnosis_context
from dinex.reports.rendering import render_template
from dinex.reports.training_run import format_accuracy

EXAMPLES_PER_LEVEL = 3
_COLLAPSE_FRACTION = 0.9
# In SVG user units, for a monospaced font of size 12.
_CHARACTER_WIDTH = 7.25
_WORD_GAP = 10
_MIN_WIDTH = 760
_MAX_LINKS_PER_WORD = 2


def render_layer_report(
    name: str,
    metrics: LayersRunMetrics,
    row_results: Sequence[tuple[Row, LayerResult]],
    models: Mapping[str, str],
) -> str:
    """Return the page titled `name`. `row_results` has each test row with its analysis."""
    eligible_pairs = [
        (row, result)
        for row, result in row_results
        if result["alignment"] and row.label in (None, result["answer"]["label"])
    ]
    examples = {
        level: _select_examples(
            [pair for pair in eligible_pairs if pair[1]["answer"]["level"] == level]
        )
        for level in LEVELS
    }
    return render_template(
        "layers.html",
        name=name,
        models=models,
        examples=examples,
        collapse_notice=format_collapse_notice(metrics["layers"]),
        **create_diagnosis_context(
            metrics, [(row, result["answer"]) for row, result in row_results]
        ),
    )


def format_collapse_notice(layer_metrics: LayerMetrics) -> str | None:
    """Return a sentence if nearly all rows in `layer_metrics` have one level, and else None."""
    if not layer_metrics:
        return None
    row_counts = layer_metrics["weights"]["heaviest"]
    level_counts = Counter[str]()
    for layer, row_count in enumerate(row_counts, 1):
        level_counts[get_level(layer, len(row_counts))] += row_count
    ((level, row_count),) = level_counts.most_common(1)
    fraction = row_count / level_counts.total()
    if fraction < _COLLAPSE_FRACTION:
        return None
    return f"{fraction:.0%} of the rows have the level '{level}', so a row's level says little"


def format_layer_summary(metrics: LayersRunMetrics) -> str:
    """Return the console text: accuracy by subset, row counts by level, and the losses."""
    lines = [format_accuracy(metrics)]
    if layers := metrics["layers"]:
        for name, subset in list(layers["subsets"].items())[1:]:
            lines.append(f"  {name}: {subset['accuracy']:.1%} on {subset['rows']:,}")
        levels = ", ".join(f"{count:,} {level}" for level, count in layers["levels"].items())
        loss, swapped_loss, mean_loss = (entry["loss"] for entry in layers["loss"].values())
        lines += [
            f"Correct rows by the level of their heaviest layer: {levels}",
            f"Loss: {loss:.4f} with a row's own weights, {swapped_loss:.4f} with another row's, "
            f"{mean_loss:.4f} with the mean",
        ]
    if collapse_notice := format_collapse_notice(layers):
        lines.append(collapse_notice)
    return "\n".join(lines)


def _select_examples(pairs: Sequence[tuple[Row, LayerResult]]) -> list[dict[str, Any]]:
    # One row per distinct first field, since adjacent rows often share their premise.
    distinct_pairs = {row.context[0]: (row, result) for row, result in reversed(pairs)}
    sorted_pairs = sorted(
        distinct_pairs.values(), key=lambda pair: max(map(len, pair[0].context)) > 90
    )
    return [
        {
            "row": row,
            "interpretation": result["answer"],
            **compute_alignment_layout(**result["alignment"]),
        }
        for row, result in sorted_pairs[:EXAMPLES_PER_LEVEL]
        if result["alignment"]
    ]


def compute_alignment_layout(
    sources: Sequence[str], targets: Sequence[str], weights: Sequence[Sequence[float]]
) -> dict[str, Any]:
    """Return SVG coordinates for two centered lines of words, and the strongest links.

    `weights[i][j]` is the attention from `sources[i]` to `targets[j]`.
    """
    width = max(_MIN_WIDTH, *(sum(map(_get_word_width, line)) for line in (sources, targets)))
    source_centers = _compute_word_centers(sources, width)
    target_centers = _compute_word_centers(targets, width)
    # Punctuation is an attention sink, and would hide the links between words.
    source_indices = [index for index, word in enumerate(sources) if split_words(word)]
    target_indices = [index for index, word in enumerate(targets) if split_words(word)]
    word_pairs = itertools.product(source_indices, target_indices)
    max_weight = max((weights[source][target] for source, target in word_pairs), default=0) or 1
    links = [
        (source_centers[source], target_centers[target], weights[source][target] / max_weight)
        for source in source_indices
        for target in sorted(target_indices, key=weights[source].__getitem__)[-_MAX_LINKS_PER_WORD:]
    ]
    lines = [
        list(zip(target_centers, targets, strict=True)),
        list(zip(source_centers, sources, strict=True)),
    ]
    return {"width": width, "lines": lines, "links": links}


def _get_word_width(word: str) -> float:
    return _CHARACTER_WIDTH * len(word) + _WORD_GAP


def _compute_word_centers(line: Sequence[str], width: float) -> list[float]:
    word_widths = list(map(_get_word_width, line))
    edges = itertools.accumulate(word_widths, initial=(width - sum(word_widths)) / 2)
    return [round((left + right) / 2, 1) for left, right in itertools.pairwise(edges)]
