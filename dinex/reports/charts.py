"""The reports' charts, drawn by Matplotlib and returned as `data:` URIs of SVG images."""

import base64
import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from dinex.evaluation.schema import CalibrationBin
from dinex.models.config import get_level

_BLUE, _ORANGE, _GREY = "#2f62d8", "#b86a00", "#5f6672"
_LEVEL_COLORS = {"lower": "#117a6d", "middle": _ORANGE, "higher": "#7b57d6"}
# In inches. At this width the text is still legible on a phone.
_WIDTH, _HEIGHT = 3.7, 2.7
_MAX_POINTS = 200
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "dinex",
    # A user's label may contain dollar signs.
    "text.parse_math": False,
}


def draw_reliability(bins: Sequence[CalibrationBin]) -> str:
    """Plot each confidence bin's accuracy, as a point whose area follows its row count."""

    def draw_axes(axes: Any) -> None:
        confidences, accuracies, row_counts = (
            np.array([values[name] for values in bins])
            for name in ("confidence", "accuracy", "rows")
        )
        axes.plot([0, 1], [0, 1], "--", color=_GREY, linewidth=1, label="perfect calibration")
        axes.plot(confidences, accuracies, color=_BLUE, linewidth=1)
        areas = 10 + 150 * row_counts / row_counts.max()
        axes.scatter(confidences, accuracies, areas, _BLUE, clip_on=False, label="rows in a bin")
        axes.set(xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1), ylim=(0, 1))
        axes.legend(markerscale=0.5)
        _format_percentages(axes.xaxis, axes.yaxis)

    return _render_chart(draw_axes)


def draw_coverage(confidences: Sequence[float], is_correct: Sequence[bool]) -> str:
    """Plot the accuracy of the most confident rows against the fraction of rows that they are."""

    def draw_axes(axes: Any) -> None:
        order = np.argsort(confidences, kind="stable")[::-1]
        counts = np.arange(1, len(order) + 1)
        accuracies = np.cumsum(np.array(is_correct)[order]) / counts
        indices = np.unique(np.linspace(len(order) // 20, len(order) - 1, _MAX_POINTS).astype(int))
        axes.plot(counts[indices] / len(order), accuracies[indices], color=_BLUE, clip_on=False)
        axes.set(xlabel="Coverage: rows answered", ylabel="Accuracy", xlim=(0, 1))
        axes.set_ylim(max(0, accuracies[indices].min() - 0.1), 1)
        axes.set_title(f"{accuracies[-1]:.1%} on all rows", loc="right", fontsize=9)
        _format_percentages(axes.xaxis, axes.yaxis)

    return _render_chart(draw_axes)


def draw_fractions(fractions: Mapping[str, float]) -> str:
    """Draw one horizontal bar for each named fraction."""

    def draw_axes(axes: Any) -> None:
        bars = axes.barh(list(fractions), list(fractions.values()), color=_BLUE)
        axes.bar_label(bars, [f"{value:.0%}" for value in fractions.values()], padding=3)
        axes.set_xlim(0, 1)
        axes.invert_yaxis()
        _format_percentages(axes.xaxis)

    return _render_chart(draw_axes, height=0.5 + 0.3 * len(fractions))


def draw_training_curve(curve: Sequence[Mapping[str, float]], name: str) -> str:
    """Plot the metric `name` by step, with its final value."""

    def draw_axes(axes: Any) -> None:
        values = [point[name] for point in curve]
        axes.plot(
            [point["step"] for point in curve], values, color=_BLUE, marker="o", markevery=[-1]
        )
        axes.set(xlabel="Step", ylabel=name.replace("_", " ").capitalize())
        axes.set_title(f"final {values[-1]:.4g}", loc="right", fontsize=9)
        axes.locator_params("x", integer=True)

    return _render_chart(draw_axes, height=2.1)


def draw_densities(densities: Mapping[str, Sequence[float]], threshold: float | None) -> str:
    """Plot SSS's score densities, which are sampled evenly from 0 to 1."""

    def draw_axes(axes: Any) -> None:
        for name, color in (("extra", _ORANGE), ("main", _BLUE)):
            scores = np.linspace(0, 1, len(densities[name]))
            axes.fill_between(
                scores, densities[name], color=color, alpha=0.35, label=f"{name} rows"
            )
        if threshold is not None:
            axes.axvline(threshold, color=_GREY, linestyle="--", label=f"threshold {threshold:.3f}")
        axes.set(xlabel="Score", ylabel="Density")
        axes.legend()

    return _render_chart(draw_axes)


def draw_probe_accuracies(subsets: Mapping[str, Any]) -> str:
    """Plot the accuracy of each layer's probe, for each subset of the test rows."""

    def draw_axes(axes: Any) -> None:
        for name, metrics in subsets.items():
            accuracies = metrics["probes"]
            label = f"{name}: {accuracies[-1]:.1%} at the last layer"
            axes.plot(range(1, len(accuracies) + 1), accuracies, marker=".", label=label)
        axes.set(xlabel="Layer", ylabel="Accuracy")
        axes.locator_params("x", integer=True)
        axes.legend()
        _format_percentages(axes.yaxis)

    return _render_chart(draw_axes)


def draw_layer_weights(weights: Sequence[float]) -> str:
    """Draw a bar for each layer, in the color of its level."""

    def draw_axes(axes: Any) -> None:
        layers = range(1, len(weights) + 1)
        colors = [_LEVEL_COLORS[get_level(layer, len(weights))] for layer in layers]
        axes.bar(layers, weights, color=colors)
        axes.set(xlabel="Layer", ylabel="Weight", ylim=(0, 1))
        axes.locator_params("x", integer=True)
        _format_percentages(axes.yaxis)

    return _render_chart(draw_axes, height=1.6)


def _format_percentages(*axis_list: Any) -> None:
    for axis in axis_list:
        axis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")


def _render_chart(draw_axes: Callable[[Any], None], height: float = _HEIGHT) -> str:
    # Otherwise Matplotlib creates directories in the home directory, and reads the user's style.
    os.environ.setdefault("MPLCONFIGDIR", str(user_cache_path("dinex") / "matplotlib"))
    import matplotlib
    from matplotlib.figure import Figure

    stream = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure((_WIDTH, height), layout="constrained")
        draw_axes(figure.subplots())
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(stream.getvalue()).decode()}"
