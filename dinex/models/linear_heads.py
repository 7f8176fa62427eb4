"""The linear heads that map an entailment model's features to labels. This imports no torch.

A pair's features are the NLI logits, the word overlap, the last layer's first token, and the middle
layer's mean over the premise and over the hypothesis.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

FloatArray = NDArray[np.float32]

HEADS_FILE = "heads.safetensors"
LOGIT_COUNT = 3
SCALAR_FEATURE_COUNT = LOGIT_COUNT + 1

# The names of the heads, which are stored.
BASELINE = "baseline"
"""The label from the row alone, calibrated for use without an explanation."""
CONTEXT = "context"
"""The same head, scaled to be added to the logits of EXPLANATION."""
EXPLANATION = "explanation"
"""The label from the explanation."""
RELEVANCE = "relevance"
"""Whether an explanation belongs to another row (0) or to this one (1)."""


class LinearHead(NamedTuple):
    """`weight` has one column for each label, or one in all if each candidate has its own pair."""

    weight: FloatArray
    bias: FloatArray

    def compute_logits(self, features: FloatArray) -> FloatArray:
        """Return one logit for each candidate, from the (pair, feature) `features` of one row."""
        logits: FloatArray = features @ self.weight + self.bias
        return logits.ravel()

    def scale_logits(self, factor: float) -> LinearHead:
        return LinearHead(self.weight * np.float32(factor), self.bias * np.float32(factor))


def get_hidden_size(feature_count: int) -> int:
    """Return the length of each of the three hidden states among `feature_count` features."""
    return (feature_count - SCALAR_FEATURE_COUNT) // 3


def save_heads(heads: Mapping[str, LinearHead], directory: Path) -> None:
    """Write `heads` to their file in `directory`."""
    tensors = {
        f"{name}.{part}": np.ascontiguousarray(tensor)
        for name, head in heads.items()
        for part, tensor in head._asdict().items()
    }
    save_file(tensors, directory / HEADS_FILE)


def load_heads(directory: Path) -> dict[str, LinearHead]:
    """Read the heads that `save_heads` wrote to `directory`."""
    tensors = load_file(directory / HEADS_FILE)
    names = {key.partition(".")[0] for key in tensors}
    return {name: LinearHead(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in names}
