"""EAP's fusion: cross-attention between the two encoded inputs, then a GRU over each.

Shapes: T packed tokens, B sequences, L and M padded lengths, D hidden size, F fusion size.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from dinex.models.ops.packing import Packing

FUSION_SIZE = 128
HEAD_COUNT = 4


class _FusionBranch(nn.Module):
    def __init__(self, *, cross_attention: bool) -> None:
        super().__init__()
        self.attention = (
            nn.MultiheadAttention(FUSION_SIZE, HEAD_COUNT, batch_first=True)
            if cross_attention
            else None
        )
        input_size = FUSION_SIZE * (2 if cross_attention else 1)
        self.gru = nn.GRU(input_size, FUSION_SIZE // 2, batch_first=True, bidirectional=True)

    def forward(
        self, states_BLF: Tensor, packing: Packing, other_BMF: Tensor, other_packing: Packing
    ) -> Tensor:
        if self.attention is not None:
            attended_BLF, _ = self.attention(
                states_BLF,
                other_BMF,
                other_BMF,
                key_padding_mask=~other_packing.attention_mask_BL,
                need_weights=False,
            )
            states_BLF = torch.cat([states_BLF, attended_BLF], dim=-1)
        packed = pack_padded_sequence(
            states_BLF, packing.lengths_B, batch_first=True, enforce_sorted=False
        )
        return pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0]


class Fusion(nn.Module):
    """Fuses encoder states of `hidden_size`. `cross_attention=False` leaves only the GRUs."""

    def __init__(self, hidden_size: int, *, cross_attention: bool) -> None:
        super().__init__()
        # These attribute names are tensor names in saved models.
        self.narrow = nn.Sequential(nn.Linear(hidden_size, FUSION_SIZE), nn.LayerNorm(FUSION_SIZE))
        self.joined = _FusionBranch(cross_attention=cross_attention)
        self.alone = _FusionBranch(cross_attention=cross_attention)

    def forward(
        self, states_TD: Tensor, joint_packing: Packing, explanation_packing: Packing
    ) -> tuple[Tensor, Tensor]:
        """Return each joint token's fused state, and each explanation sequence's mean fused state.

        Both packings index into `states_TD`. Sequence b of `explanation_packing` contains the
        explanations for sequence b of `joint_packing`.
        """
        states_TF = self.narrow(states_TD).float()
        joint_BLF = joint_packing.to_padded(states_TF)
        explanation_BMF = explanation_packing.to_padded(states_TF)
        # Not every device has a bf16 GRU, and these layers are cheap in fp32.
        with torch.autocast(states_TF.device.type, enabled=False):
            fused_BLF = self.joined(joint_BLF, joint_packing, explanation_BMF, explanation_packing)
            fused_BMF = self.alone(explanation_BMF, explanation_packing, joint_BLF, joint_packing)
        fused_TF = joint_packing.to_packed(fused_BLF)
        explanation_lengths_B1 = explanation_packing.attention_mask_BL.sum(1, keepdim=True)
        return fused_TF, fused_BMF.sum(1) / explanation_lengths_B1
