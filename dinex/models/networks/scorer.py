"""SSS's regression model, which scores a text's similarity to the main dataset's explanations.

Shapes: T packed tokens, D hidden size.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinex.models.networks.encoder import Encoder, EncoderModel
from dinex.models.ops.batching import LossOutput
from dinex.models.ops.packing import compute_span_means
from dinex.models.preprocessing.predictor import TokenSequence, join_segments
from dinex.models.preprocessing.tokenizer import Tokenizer

MAX_SCORER_TOKENS = 128


@dataclass(frozen=True, slots=True)
class ScorerExample:
    """A tokenized text and its target `score`, which inference ignores."""

    sequence: TokenSequence
    score: float = 0.0

    @classmethod
    def from_texts(
        cls, texts: Sequence[str], tokenizer: Tokenizer, scores: Sequence[float] = ()
    ) -> list[ScorerExample]:
        """Tokenize `texts`, truncated to MAX_SCORER_TOKENS. The target `scores` default to 0."""
        return [
            cls(join_segments([(ids[: MAX_SCORER_TOKENS - 2], 0)], tokenizer)[0], score)
            for ids, score in zip(
                tokenizer.encode_texts(texts), scores or [0.0] * len(texts), strict=True
            )
        ]

    @property
    def token_count(self) -> int:
        return len(self.sequence.ids)

    @property
    def target_count(self) -> int:
        return 1


class Scorer(EncoderModel):
    """A regression head on the mean-pooled states of `encoder`."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.head = nn.Linear(encoder.hidden_size, 1)

    def forward(self, examples: Sequence[ScorerExample]) -> LossOutput:
        scores = self.compute_scores(examples)
        targets = torch.tensor([example.score for example in examples], device=scores.device)
        return LossOutput(functional.mse_loss(scores, targets, reduction="sum"))

    def compute_scores(self, examples: Sequence[ScorerExample]) -> Tensor:
        """Return a score between 0 and 1 for each example."""
        states_TD = self.encoder([example.sequence for example in examples])
        offsets = [0, *itertools.accumulate(example.token_count for example in examples)]
        logits: Tensor = self.head(compute_span_means(states_TD, list(itertools.pairwise(offsets))))
        return logits.float().squeeze(1).sigmoid()
