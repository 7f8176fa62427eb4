"""The label predictors: BP, NILE, and EAP as a residual on BP.

Shapes: T packed tokens, B joint sequences, C candidates, D hidden size, F fusion size.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dinex.data.schema import Task
from dinex.models.config import PredictorConfig
from dinex.models.networks.encoder import Encoder, EncoderModel
from dinex.models.networks.fusion import FUSION_SIZE, Fusion
from dinex.models.ops.batching import LossOutput, compute_classification_loss
from dinex.models.ops.packing import Packing, compute_span_means
from dinex.models.preprocessing.predictor import PredictorExample


class Predictor(EncoderModel):
    """Scores the candidates of `task` with `encoder`, in the architecture that `config` selects."""

    def __init__(self, encoder: Encoder, task: Task, config: PredictorConfig) -> None:
        super().__init__(encoder)
        # Text candidates share one output unit. Fixed labels have one unit each.
        has_text_candidates = task.has_choices or task.labels_name_fields or config.kind == "nile"
        self.output_count = 1 if has_text_candidates else len(task.labels)
        self.head = nn.Linear(encoder.hidden_size, self.output_count)
        self.fusion = None
        if config.has_fusion:
            self.fusion = Fusion(encoder.hidden_size, cross_attention=config.cross_attention)
            self.fused_head = nn.Linear(3 * FUSION_SIZE, self.output_count, bias=False)
            # EAP is initially equal to BP, so untrained layers cannot degrade a short fine-tune.
            nn.init.zeros_(self.fused_head.weight)

    def forward(self, examples: Sequence[PredictorExample]) -> LossOutput:
        return compute_classification_loss(
            self.compute_logits(examples), [example.label_index for example in examples]
        )

    def is_correct(self, examples: Sequence[PredictorExample]) -> list[bool]:
        """Return whether each example's highest-scoring candidate is its label."""
        predictions = self.compute_logits(examples).argmax(1).tolist()
        return [
            prediction == example.label_index
            for prediction, example in zip(predictions, examples, strict=True)
        ]

    def compute_logits(self, examples: Sequence[PredictorExample]) -> Tensor:
        """Return logits of shape (row, candidate), padded with -inf."""
        joint_sequences = [sequence for example in examples for sequence in example.joint_sequences]
        explanation_sequences = [
            sequence for example in examples for sequence in example.explanation_sequences
        ]
        states_TD = self.encoder(joint_sequences + explanation_sequences)

        starts = [0, *itertools.accumulate(len(sequence.ids) for sequence in joint_sequences)]
        row_offsets = [
            0,
            *itertools.accumulate(len(example.joint_sequences) for example in examples),
        ]
        sequence_indices, spans = [], []
        for row_offset, example in zip(row_offsets, examples, strict=False):
            for index, start, end in example.spans:
                sequence_indices.append(row_offset + index)
                spans.append((starts[row_offset + index] + start, starts[row_offset + index] + end))

        scores = self.head(compute_span_means(states_TD[: starts[-1]], spans))
        if self.fusion is not None:
            device = states_TD.device
            joint_TF, explanation_BF = self.fusion(
                states_TD,
                Packing([len(sequence.ids) for sequence in joint_sequences], device),
                _create_explanation_packing(examples, starts[-1], device),
            )
            candidate_CF = compute_span_means(joint_TF, spans)
            explanation_CF = explanation_BF[sequence_indices]
            scores = scores + self.fused_head(
                torch.cat([candidate_CF, explanation_CF, candidate_CF * explanation_CF], 1)
            )

        row_scores = scores.float().split([len(example.spans) for example in examples])
        row_logits = [
            row.squeeze(1) if self.output_count == 1 else row.diagonal() for row in row_scores
        ]
        return pad_sequence(row_logits, batch_first=True, padding_value=-torch.inf)


def _create_explanation_packing(
    examples: Sequence[PredictorExample], start: int, device: torch.device
) -> Packing:
    """Locate each joint sequence's explanations in the packed states, from offset `start`.

    A row's explanations are encoded once, and all of its choices share those states.
    """
    starts, lengths = [], []
    for example in examples:
        length = sum(len(sequence.ids) for sequence in example.explanation_sequences)
        starts += [start] * len(example.joint_sequences)
        lengths += [length] * len(example.joint_sequences)
        start += length
    return Packing(lengths, device, starts)
