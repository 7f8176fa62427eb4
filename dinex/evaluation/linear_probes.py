"""Fit a linear probe to each encoder layer, and analyze test rows with the probes.

Shapes: B rows, N layers, D hidden size.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dinex.data.schema import Row, Task
from dinex.evaluation.schema import LayerResult, WordAlignment
from dinex.inference.layer_interpreter import LayerInterpreter

# Per level and shard. The report selects its examples from these rows.
_MAX_ALIGNED_ROWS = 6
# Applies to the weights for standardized states, and is added to the mean loss.
_L2_PENALTY = 0.02
_MAX_ITERATIONS = 100


def fit_layer_probes(interpreter: LayerInterpreter, task: Task, items: Sequence[Any]) -> list[Any]:
    """Fit probes to the serialized rows `items`, and return the weights and biases as lists."""
    rows = list(map(Row.from_dict, items))
    label_indices = [task.labels.index(str(row.label)) for row in rows]
    _, states = interpreter.interpret_with_states(rows)
    return [parameter.tolist() for parameter in fit_probes(states, label_indices, len(task.labels))]


@torch.inference_mode()
def analyze_layers(
    interpreter: LayerInterpreter, probes: Sequence[Any], items: Sequence[Any]
) -> list[LayerResult]:
    """Analyze the serialized rows `items`. `probes` is the result of `fit_layer_probes`."""
    rows = list(map(Row.from_dict, items))
    interpretations, states = interpreter.interpret_with_states(rows)
    probe_predictions = predict_with_probes(states, *map(states.new_tensor, probes)).tolist()
    # The head is linear, so these give the logits under any other weights.
    layer_logits = interpreter.network.head(states).tolist()
    results: list[LayerResult] = []
    level_counts = Counter[str | None]()
    for row, interpretation, probe_labels, logits in zip(
        rows, interpretations, probe_predictions, layer_logits, strict=True
    ):
        # Both are None for an unreadable row.
        layer, level = interpretation["layer"], interpretation["level"]
        level_counts[level] += 1
        alignment = None
        if layer is not None and level_counts[level] <= _MAX_ALIGNED_ROWS:
            alignment = _compute_alignment(interpreter, row, layer)
        results.append(
            {
                "answer": interpretation,
                "probes": probe_labels,
                "layer_logits": logits,
                "alignment": alignment,
            }
        )
    return results


def _compute_alignment(interpreter: LayerInterpreter, row: Row, layer: int) -> WordAlignment:
    """Return the attention in `layer` from the last field to the first (hypothesis to premise)."""
    word_attention = interpreter.compute_attention(row)
    names, words = list(word_attention["words"]), word_attention["words"]
    weights = word_attention["attention"][names[-1]][names[0]][layer - 1]
    return {"sources": words[names[-1]], "targets": words[names[0]], "weights": weights}


def fit_probes(
    states_BND: Tensor, label_indices: Sequence[int], label_count: int
) -> tuple[Tensor, Tensor]:
    """Fit a logistic regression to each layer.

    Return its weights (layer, hidden, label) and biases, which apply to unstandardized states.
    """
    mean_ND, std_ND = states_BND.mean(0), states_BND.std(0, correction=0) + 1e-6
    scaled_NBD = ((states_BND - mean_ND) / std_ND).transpose(0, 1).contiguous()
    targets = torch.tensor(label_indices, device=states_BND.device)
    probes = [_fit_probe(scaled_BD, targets, label_count) for scaled_BD in scaled_NBD]
    weights, biases = map(torch.stack, zip(*probes, strict=True))
    weights = weights / std_ND[:, :, None]
    return weights, biases - (mean_ND[:, :, None] * weights).sum(1)


def predict_with_probes(states_BND: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Return the label index that each probe predicts, with shape (row, layer)."""
    return (torch.einsum("bnd,ndc->bnc", states_BND, weights) + biases).argmax(2)


def _fit_probe(states_BD: Tensor, label_indices: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
    weights = states_BD.new_zeros(states_BD.shape[1], label_count, requires_grad=True)
    bias = states_BD.new_zeros(label_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, bias], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = functional.cross_entropy(states_BD @ weights + bias, label_indices)
        loss = loss + _L2_PENALTY * weights.square().sum()
        torch.autograd.backward(loss)
        return loss.detach()

    optimizer.step(compute_loss)  # type: ignore[no-untyped-call]
    return weights.detach(), bias.detach()
