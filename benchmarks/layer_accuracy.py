"""Compare the accuracy of layer attention and its ablations over several seeds.

This calls the training loop directly, on a GPU if there is one, and starts no Ray.
"""

import argparse
import dataclasses
import statistics

import numpy as np
import torch

from dinex.config.job import LayersSectionConfig
from dinex.data.sampling import sample_rows
from dinex.data.splits import DataConfig, SplitLimits, Splits, load_splits
from dinex.evaluation.layer_analysis import compare_losses, describe_weights
from dinex.hardware import Hardware
from dinex.models.config import LEVELS, LayerAttentionConfig, get_level
from dinex.models.ops.batching import run_batched
from dinex.models.sources import ModelSource
from dinex.training.context import WorkerContext
from dinex.training.learning_rates import resolve_layers_rate
from dinex.training.loop import train_model
from dinex.training.tasks import create_layers_task

# Each variant's `mixing` and `depth_cost`.
VARIANTS = {
    "default": ("attention", LayersSectionConfig.depth_cost),
    "last": ("last", None),
    "paper": ("attention", None),
    "depth-cost": ("attention", 0.6),
}
# With one epoch there is no checkpoint to select.
EPOCH_VALIDATION_ROWS = 32


def measure_variant(options: argparse.Namespace, splits: Splits, variant: str, seed: int) -> float:
    """Train one model, print its layer weight statistics, and return its accuracy in percent."""
    source, hardware = ModelSource.from_name(options.model), Hardware.detect_local()
    training_config = dataclasses.replace(
        LayersSectionConfig.training, learning_rate=options.learning_rate
    )
    training_config = resolve_layers_rate(training_config, source).resolve_defaults(hardware)
    mixing, depth_cost = VARIANTS[variant]
    torch.manual_seed(seed)
    training_task = create_layers_task(
        source.fetch_files(),
        splits.rows["train"],
        sample_rows(splits.rows["validation"], EPOCH_VALIDATION_ROWS, 0),
        splits.task,
        LayerAttentionConfig(mixing),
        depth_cost,
    )
    train_model(training_task, training_config, seed, WorkerContext(device=hardware.device))
    model = training_task.model.eval()

    def run_batch(batch: list) -> list[tuple]:
        states_BND = model.pool_layers(batch)
        weights_BN, logits_BNC = model.compute_weights(states_BND), model.head(states_BND)
        return list(zip(weights_BN.tolist(), logits_BNC.tolist(), strict=True))

    examples = training_task.build_examples(
        sample_rows(splits.rows[options.split], options.scored_rows, 0), None
    )
    outputs = run_batched(run_batch, examples, hardware.device)
    weights_BN, logits_BNC = map(np.array, zip(*outputs, strict=True))
    labels_B = np.array([example.label_index for example in examples])
    accuracy = 100 * np.mean((weights_BN[..., None] * logits_BNC).sum(1).argmax(1) == labels_B)
    last_layer_accuracy = 100 * np.mean(logits_BNC[:, -1].argmax(1) == labels_B)
    print(
        f"{variant}, seed {seed}: {accuracy:.2f}% on {len(examples):,} {options.split} rows, "
        f"{last_layer_accuracy:.2f}% from its last layer"
    )
    if mixing == "attention":
        print_weights(weights_BN, logits_BNC, labels_B)
    return accuracy


def print_weights(weights_BN: np.ndarray, logits_BNC: np.ndarray, labels_B: np.ndarray) -> None:
    summary, layer_count = describe_weights(weights_BN), weights_BN.shape[1]
    levels = [get_level(index + 1, layer_count) for index in weights_BN.argmax(1)]
    level_fractions = ", ".join(f"{levels.count(name) / len(levels):.1%} {name}" for name in LEVELS)
    print(f"  mean weights {np.round(summary['mean'], 2).tolist()}; rows {level_fractions}")
    print(f"  entropy {summary['entropy']:.2f} of {summary['uniform_entropy']:.2f} bits")
    for name, result in compare_losses(weights_BN, logits_BNC, labels_B).items():
        interval = np.round(result.get("excess_interval", []), 4).tolist()
        print(f"  loss, {name}: {result['loss']:.4f} {interval or ''}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=LayersSectionConfig.model)
    parser.add_argument("--learning-rate", type=float, help="by default, the job's")
    parser.add_argument("--dataset", default="snli")
    parser.add_argument("--root", help="the directory of named datasets, as data.root")
    parser.add_argument("--train-rows", type=int, default=10_000)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--scored-rows", type=int, help="by default, the entire split")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=["default", "last"])
    options = parser.parse_args()
    limit = SplitLimits(train=options.train_rows)
    splits = load_splits(DataConfig(dataset=options.dataset, root=options.root, limit=limit))
    for variant in options.variants:
        accuracies = [measure_variant(options, splits, variant, seed) for seed in options.seeds]
        print(f"{variant}: mean {statistics.mean(accuracies):.2f}%", flush=True)


if __name__ == "__main__":
    main()
