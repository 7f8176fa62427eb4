"""Measure how far a model's predictions depend on its explanations."""

import dataclasses
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from dinex.data.sampling import create_derangement
from dinex.data.schema import ExplanationSet, Row
from dinex.evaluation.accuracy import compute_accuracy
from dinex.evaluation.intervals import combine_estimates, compute_mean_variance
from dinex.evaluation.schema import FaithfulnessMetrics, InterventionMetrics, SimulatabilityMetrics
from dinex.inference.schema import InferenceOptions, Prediction

PredictFunction = Callable[
    [Sequence[tuple[Row, ExplanationSet]], InferenceOptions], list[Prediction]
]
InterventionResult = dict[str, Any]


def run_interventions(
    predict: PredictFunction, items: Sequence[tuple[Row, ExplanationSet]]
) -> list[InterventionResult]:
    """Return each item's prediction, and its probabilities with and without each intervention.

    The keys of the results are stored in shards. `usual` is the one without an intervention.
    """
    baseline_predictions = predict(items, InferenceOptions(without_explanation=True))
    source_indices = create_derangement(len(items), "swap")
    swapped_items = [
        (row, items[index][1]) for (row, _), index in zip(items, source_indices, strict=True)
    ]
    context_free_items = [(row.strip_context(), explanation_set) for row, explanation_set in items]
    return [
        {
            "label": baseline["label"],
            "explanation": _get_read_explanation(baseline),
            "usual": baseline["probabilities"],
            "erased": baseline["probabilities_without_explanation"],
            "swapped": swapped["probabilities"],
            "explanation_alone": context_free["probabilities"],
        }
        for baseline, swapped, context_free in zip(
            baseline_predictions,
            predict(swapped_items, InferenceOptions()),
            predict(context_free_items, InferenceOptions()),
            strict=True,
        )
    ]


def _get_read_explanation(prediction: Prediction) -> str:
    """Return the explanation for the label, even if it failed the predictor's own check."""
    explanation = prediction["explanation"]
    return prediction["explanations"][0] if explanation is None else explanation


def relabel_with_predictions(
    rows: Sequence[Row], results: Sequence[InterventionResult]
) -> list[Row]:
    """Return a simulator's training data: `rows` with the model's label and explanation."""
    return [
        dataclasses.replace(row, label=result["label"], explanations=(result["explanation"],))
        for row, result in zip(rows, results, strict=True)
    ]


def summarize_faithfulness(
    all_rows: Sequence[Row], all_results: Sequence[InterventionResult | None]
) -> FaithfulnessMetrics | None:
    """Summarize `all_results`, which has None for an unreadable row. None if all are unreadable."""
    rows = [row for row, result in zip(all_rows, all_results, strict=True) if result]
    results = [result for result in all_results if result]
    if not results:
        return None
    simulations = [result["simulated"] for result in results if result.get("simulated")]
    return {
        "rows": len(rows),
        "accuracy": _compute_effect("usual", rows, results)["accuracy"],
        "erased": _compute_effect("erased", rows, results),
        # A single row has no other row to swap explanations with.
        "swapped": _compute_effect("swapped", rows, results) if len(rows) > 1 else None,
        "explanation_alone": _compute_effect("explanation_alone", rows, results),
        "simulatability": compute_simulatability(simulations) if simulations else None,
    }


def _compute_effect(
    intervention: str, rows: Sequence[Row], results: Sequence[InterventionResult]
) -> InterventionMetrics:
    is_correct, is_changed, probability_drops = [], [], []
    for row, result in zip(rows, results, strict=True):
        probabilities, original_label = result[intervention], result["label"]
        label = max(probabilities, key=probabilities.__getitem__)
        if row.label is not None:
            is_correct.append(row.label == label)
        is_changed.append(label != original_label)
        probability_drops.append(result["usual"][original_label] - probabilities[original_label])
    return {
        **compute_accuracy(is_correct),
        "answers_changed": fmean(is_changed),
        "probability_lost": fmean(probability_drops),
    }


def compute_simulatability(simulations: Sequence[dict[str, bool]]) -> SimulatabilityMetrics:
    """Return leakage-adjusted simulatability (Hase et al., 2020), from -1 to 1.

    `simulations` has, for each row, whether the simulator predicted the model's label from each
    view. The gain from adding the explanation to the context is averaged separately over leaking
    explanations, which reveal the label by themselves, and the others. An empty group is ignored.
    """
    leaking_gains: list[int] = []
    other_gains: list[int] = []
    for is_correct in simulations:
        gains = leaking_gains if is_correct["explanation"] else other_gains
        gains.append(is_correct["both"] - is_correct["context"])
    groups = [gains for gains in (leaking_gains, other_gains) if gains]
    las, interval = combine_estimates(
        [(fmean(gains), compute_mean_variance(gains)) for gains in groups]
    )
    return {
        "las": las,
        "las_interval": interval,
        "leaking_share": len(leaking_gains) / len(simulations),
        "gain_leaking": fmean(leaking_gains) if leaking_gains else None,
        "gain_not_leaking": fmean(other_gains) if other_gains else None,
        "simulator_accuracy": {
            view: fmean(is_correct[view] for is_correct in simulations) for view in simulations[0]
        },
    }
