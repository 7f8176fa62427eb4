"""A classifier over a weighted sum of an encoder's layers, with per-row weights.

Shapes: B rows, N layers, D hidden size, C labels.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinex.data.schema import Task
from dinex.models.config import LayerAttentionConfig
from dinex.models.networks.encoder import Encoder, EncoderModel
from dinex.models.ops.batching import LossOutput, compute_classification_loss, run_batched
from dinex.models.ops.packing import compute_span_means
from dinex.models.preprocessing.layer_attention import LayerExample

# Keeps a nonzero weight on every layer, so that each continues to receive gradients.
_ENTROPY_BONUS = 0.05
# AdamW is invariant to this scale. It keeps the keys out of the norm that clips all gradients.
_KEY_LOSS_SCALE = 1e-3


class LayerAttention(EncoderModel):
    """Predicts a label of `task` from an attention-weighted sum of the layers of `encoder`.

    `depth_cost` selects the training loss. None is the mixture's cross-entropy, and 0 is the
    decoupled loss. A positive value adds each layer's loss and a depth penalty of that scale.
    """

    def __init__(
        self,
        encoder: Encoder,
        task: Task,
        config: LayerAttentionConfig,
        depth_cost: float | None = None,
    ) -> None:
        super().__init__(encoder)
        self.head = nn.Linear(encoder.hidden_size, len(task.labels))
        shape = (encoder.config.num_hidden_layers, encoder.hidden_size)
        # A frozen parameter instead of a buffer, since checkpoints store only parameters.
        self.centres_ND = nn.Parameter(torch.zeros(shape), requires_grad=False)
        # Zero keys give every layer the same initial weight.
        self.keys_ND = nn.Parameter(torch.zeros(shape)) if config.mixing == "attention" else None
        self._depth_cost = depth_cost

    def forward(self, examples: Sequence[LayerExample]) -> LossOutput:
        states_BND = self.pool_layers(examples)
        label_indices = [example.label_index for example in examples]
        if self.training and self._depth_cost == 0:
            return self._compute_decoupled_loss(states_BND, label_indices)
        weights_BN = self.compute_weights(states_BND)
        output = compute_classification_loss(
            self.compute_logits(states_BND, weights_BN), label_indices
        )
        if not self.training or self._depth_cost is None:
            return output
        depth = weights_BN.shape[1]
        labels_BN = torch.tensor(label_indices, device=states_BND.device)[:, None].expand(-1, depth)
        logits_BCN = self.head(states_BND).float().transpose(1, 2)
        # Each layer's loss and depth penalty count in proportion to its weight.
        costs_BN = functional.cross_entropy(logits_BCN, labels_BN, reduction="none")
        costs_BN = costs_BN + self._depth_cost * torch.arange(depth).to(costs_BN) / depth
        costs_BN = costs_BN + _ENTROPY_BONUS * (weights_BN + 1e-9).log()
        return output._replace(loss=output.loss + (weights_BN * costs_BN).sum())

    def _compute_decoupled_loss(
        self, states_BND: Tensor, label_indices: Sequence[int | None]
    ) -> LossOutput:
        """Train the encoder and head on the last layer, and only the keys on the mixture.

        When the mixture's loss reaches the encoder, the initially uniform weights train the head
        on lower layers that cannot solve the task, and a short fine-tune does not recover.
        """
        layer_logits_BNC = self.head(states_BND).float()
        output = compute_classification_loss(layer_logits_BNC[:, -1], label_indices)
        weights_BN = self.compute_weights(states_BND.detach())
        # The head is linear, so mixing the layers' logits equals classifying the mixed state.
        mixed_logits_BC = (weights_BN[:, :, None] * layer_logits_BNC.detach()).sum(1)
        key_loss = compute_classification_loss(mixed_logits_BC, label_indices).loss
        return output._replace(loss=output.loss + _KEY_LOSS_SCALE * key_loss)

    @torch.no_grad()
    def fit_centres(self, examples: Sequence[LayerExample]) -> None:
        """Set `centres_ND` to each layer's mean pooled state over `examples`.

        A pooled state is dominated by a component that all rows share, which would otherwise
        dominate the attention scores.
        """
        was_training = self.training
        means = run_batched(
            lambda batch: list(self.eval()._compute_layer_means(batch)), examples, "cpu"
        )
        self.centres_ND.copy_(torch.stack(means).mean(0))
        self.train(was_training)

    def pool_layers(self, examples: Sequence[LayerExample]) -> Tensor:
        """Return each layer's mean state, normalised so that no layer dominates by its scale."""
        return functional.layer_norm(
            self._compute_layer_means(examples) - self.centres_ND, [self.encoder.hidden_size]
        )

    def compute_weights(self, states_BND: Tensor) -> Tensor:
        """Return each row's distribution over layers, from the output of `pool_layers`."""
        if self.keys_ND is None:
            last_BN = torch.zeros_like(states_BND[:, :, 0])
            last_BN[:, -1] = 1
            return last_BN
        return (states_BND * self.keys_ND).sum(2).softmax(1)

    def compute_logits(self, states_BND: Tensor, weights_BN: Tensor) -> Tensor:
        """Classify the sum of the pooled `states_BND`, weighted by `weights_BN`."""
        logits: Tensor = self.head((weights_BN[:, :, None] * states_BND).sum(1))
        return logits.float()

    def _compute_layer_means(self, examples: Sequence[LayerExample]) -> Tensor:
        layer_states = self.encoder.compute_layer_states([example.sequence for example in examples])
        offsets = itertools.accumulate((example.token_count for example in examples), initial=0)
        means = compute_span_means(torch.cat(layer_states, 1), list(itertools.pairwise(offsets)))
        return means.float().view(len(examples), len(layer_states), -1)
