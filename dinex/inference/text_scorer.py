"""Score a batch of texts with a trained SSS scorer."""

from collections.abc import Sequence
from pathlib import Path

from dinex.models.networks.encoder import Encoder
from dinex.models.networks.scorer import Scorer, ScorerExample
from dinex.models.ops.batching import run_batched
from dinex.models.preprocessing.tokenizer import Tokenizer


class TextScorer:
    """The scorer in `model_directory`. Calling it returns one score for each text."""

    def __init__(self, model_directory: Path, device: str) -> None:
        self._tokenizer = Tokenizer(model_directory)
        self._scorer = Scorer(Encoder(model_directory, pretrained=False))
        self._scorer.load(model_directory, device)
        self._device = device

    def __call__(self, texts: Sequence[str]) -> list[float]:
        examples = ScorerExample.from_texts(texts, self._tokenizer)
        return run_batched(
            lambda batch: self._scorer.compute_scores(batch).tolist(), examples, self._device
        )
