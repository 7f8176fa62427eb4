"""Metrics of a layer-attention model. Shapes: B rows, N layers, C labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr, log_softmax

from dinex.data.schema import Row
from dinex.evaluation.accuracy import compute_accuracy
from dinex.evaluation.intervals import compute_mean_interval
from dinex.evaluation.schema import LayerMetrics, LayerResult
from dinex.models.config import LEVELS

Array = NDArray[Any]
SWAP_COUNT = 10


def compute_layer_metrics(
    rows: Sequence[Row],
    results: Sequence[LayerResult],
    labels: Sequence[str],
    is_hard: Sequence[bool] | None,
) -> LayerMetrics:
    """Analyze the labelled, readable `rows`. `is_hard` assigns each to the hard or easy subset."""
    scored_indices = [
        index
        for index, row in enumerate(rows)
        if row.label is not None and results[index]["answer"]["label"] is not None
    ]
    if not scored_indices:
        return {}
    scored_results = [results[index] for index in scored_indices]
    labels_B = np.array([labels.index(str(rows[index].label)) for index in scored_indices])
    predicted_labels = [str(result["answer"]["label"]) for result in scored_results]
    is_correct_B = np.array(list(map(labels.index, predicted_labels))) == labels_B
    probe_labels_BN = np.array([result["probes"] for result in scored_results])
    is_probe_correct_BN = probe_labels_BN == labels_B[:, None]
    weights_BN = np.array([result["answer"]["layer_weights"] for result in scored_results])
    logits_BNC = np.array([result["layer_logits"] for result in scored_results])
    subsets = {"test": np.ones_like(is_correct_B)}
    if is_hard is not None:
        subsets |= {
            "hard": np.array(is_hard)[scored_indices],
            "easy": ~np.array(is_hard)[scored_indices],
        }
    level_counts = Counter(
        result["answer"]["level"]
        for result, is_correct in zip(scored_results, is_correct_B, strict=True)
        if is_correct
    )
    return {
        "subsets": {
            name: {
                **compute_accuracy(is_correct_B[mask_B].tolist()),
                "probes": _compute_column_means(is_probe_correct_BN[mask_B]),
            }
            for name, mask_B in subsets.items()
            if mask_B.any()
        },
        "levels": {level: level_counts[level] for level in LEVELS},
        "weights": describe_weights(weights_BN),
        "weights_by_label": {
            labels[label_index]: _compute_column_means(weights_BN[labels_B == label_index])
            for label_index in np.unique(labels_B).tolist()
        },
        "loss": compare_losses(weights_BN, logits_BNC, labels_B),
    }


def describe_weights(weights_BN: Array) -> dict[str, Any]:
    """Return statistics of the layer weights.

    Entropies are in bits. `variation` is the mean total variation distance from the mean weights.
    """
    mean_N, layer_count = weights_BN.mean(0), weights_BN.shape[1]
    return {
        "mean": mean_N.tolist(),
        "deviation": weights_BN.std(0).tolist(),
        "heaviest": np.bincount(weights_BN.argmax(1), minlength=layer_count).tolist(),
        "entropy": float(entr(weights_BN).sum(1).mean() / np.log(2)),
        "uniform_entropy": float(np.log2(layer_count)),
        "variation": float(np.abs(weights_BN - mean_N).sum(1).mean() / 2),
    }


def compare_losses(weights_BN: Array, logits_BNC: Array, labels_B: Array) -> dict[str, Any]:
    """Return the loss with each row's own weights, another row's, and the mean weights.

    `excess_interval` is the 95% interval of the increase over the loss with a row's own weights.
    """

    def compute_losses(weights: Array) -> Array:
        logits_BC = (weights[..., None] * logits_BNC).sum(1)
        return np.asarray(-log_softmax(logits_BC, axis=1)[np.arange(len(labels_B)), labels_B])

    generator, swapped_losses = np.random.default_rng(0), []
    for _ in range(SWAP_COUNT):
        # Each row takes its neighbour's weights in a random cycle, so none keeps its own.
        cycle = generator.permutation(len(labels_B))
        swapped_losses.append(compute_losses(weights_BN[np.roll(cycle, 1)[cycle.argsort()]]))
    baseline_losses = compute_losses(weights_BN)
    alternative_losses = {
        "another_row": np.mean(swapped_losses, axis=0),
        "mean": compute_losses(weights_BN.mean(0)),
    }
    return {"own": {"loss": float(baseline_losses.mean())}} | {
        name: {
            "loss": float(losses_B.mean()),
            "excess_interval": compute_mean_interval((losses_B - baseline_losses).tolist()),
        }
        for name, losses_B in alternative_losses.items()
    }


def _compute_column_means(values_BN: Array) -> list[float]:
    return list(values_BN.mean(0).tolist())
