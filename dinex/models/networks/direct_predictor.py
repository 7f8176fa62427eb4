"""The no-explanation baseline: a sequence-to-sequence model scores each candidate.

Shapes: B rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dinex.models.networks.generator import Generator
from dinex.models.ops.batching import LossOutput, compute_classification_loss
from dinex.models.ops.packing import Packing
from dinex.models.preprocessing.predictor import PredictorExample


class DirectPredictor(Generator):
    """Classifies a row by the log-probability of each candidate's text given its prompt."""

    def forward(self, examples: Sequence[PredictorExample]) -> LossOutput:  # type: ignore[override]
        return compute_classification_loss(
            self.compute_logits(examples), [example.label_index for example in examples]
        )

    def compute_logits(self, examples: Sequence[PredictorExample]) -> Tensor:
        """Return each candidate's log-probability, padded with -inf. A prompt is encoded once."""
        sources = [example.joint_sequences[0].ids for example in examples]
        targets = [target.ids for example in examples for target in example.explanation_sequences]
        candidate_counts = [len(example.explanation_sequences) for example in examples]
        source_lengths_B = torch.tensor(list(map(len, sources)))
        lengths, starts = (
            values_B.repeat_interleave(torch.tensor(candidate_counts)).tolist()
            for values_B in (source_lengths_B, source_lengths_B.cumsum(0) - source_lengths_B)
        )
        source_packing = Packing(lengths, self.network.device, starts)
        token_losses = torch.split(
            self.compute_token_losses(sources, targets, source_packing), list(map(len, targets))
        )
        scores = -torch.stack([candidate_losses.sum() for candidate_losses in token_losses])
        return pad_sequence(list(torch.split(scores, candidate_counts)), True, -torch.inf)
