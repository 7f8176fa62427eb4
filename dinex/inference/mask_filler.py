"""Replace masked words with a masked language model's most probable alternatives."""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForMaskedLM

from dinex.data.sampling import iter_chunks
from dinex.errors import InputError
from dinex.models.ops.batching import pad_sequences, run_batched
from dinex.models.ops.onednn import use_onednn
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.pretrained import load_pretrained

WINDOW_TOKENS = 126
_TOP_TOKENS = 64


@dataclass(frozen=True, slots=True)
class _Window:
    ids: list[int]
    masked_words: list[str]

    @property
    def token_count(self) -> int:
        return len(self.ids)


class MaskFiller:
    """The masked language model in `model_directory`. `name` identifies it in error messages."""

    def __init__(self, model_directory: Path, device: str, name: str) -> None:
        self._tokenizer, self._device = Tokenizer(model_directory), device
        try:
            network = load_pretrained(AutoModelForMaskedLM, model_directory, name=name)
        except InputError as error:
            raise InputError(
                f"{error}. If it has no trained head for masked words, use one such as BERT"
            ) from error
        self._network: Any = network.to(device)
        use_onednn(network)
        # Only the masked positions are projected onto the vocabulary.
        self._thread_state = threading.local()
        network.get_output_embeddings().register_forward_pre_hook(
            lambda _, states: states[0][self._thread_state.is_masked]
        )
        self._get_word = functools.cache(self._decode_word)

    def __call__(
        self, masked_texts: Sequence[tuple[str, Sequence[tuple[int, int]]]]
    ) -> list[list[str]]:
        """Return a replacement for each span. Each text has its ordered character spans to mask."""
        windows = [
            window for text, spans in masked_texts for window in self._create_windows(text, spans)
        ]
        words = itertools.chain.from_iterable(
            run_batched(self._fill_batch, windows, self._device, budget_divisor=2)
        )
        return [[next(words) for _ in spans] for _, spans in masked_texts]

    def _create_windows(self, text: str, spans: Sequence[tuple[int, int]]) -> list[_Window]:
        pretrained = self._tokenizer.pretrained
        mask_id = pretrained.mask_token_id
        boundaries = [0, *itertools.chain.from_iterable(spans), len(text)]
        unmasked_spans = zip(boundaries[::2], boundaries[1::2], strict=True)
        segments = [text[start:end].rstrip() for start, end in unmasked_spans]
        first_ids, *other_ids = self._tokenizer.encode_texts(segments)
        ids = list(first_ids)
        for segment_ids in other_ids:
            ids += [mask_id, *segment_ids]
        masked_words = (text[start:end] for start, end in spans)
        return [
            _Window(
                [pretrained.cls_token_id, *window_ids, pretrained.sep_token_id],
                list(itertools.islice(masked_words, window_ids.count(mask_id))),
            )
            for window_ids in iter_chunks(ids, WINDOW_TOKENS)
        ]

    def _fill_batch(self, batch: list[_Window]) -> list[list[str]]:
        pretrained = self._tokenizer.pretrained
        ids, attention_mask = pad_sequences(
            [window.ids for window in batch], pretrained.pad_token_id, self._device
        )
        self._thread_state.is_masked = ids == pretrained.mask_token_id
        logits = self._network(input_ids=ids, attention_mask=attention_mask).logits
        top_ids = logits.topk(min(_TOP_TOKENS, logits.shape[1])).indices.tolist()
        ranked_ids = map(_iter_ranked_ids, logits, top_ids, strict=True)
        return [
            [self._select_replacement(next(ranked_ids), word) for word in window.masked_words]
            for window in batch
        ]

    def _select_replacement(self, ranked_ids: Iterator[int], original: str) -> str:
        words = filter(None, map(self._get_word, ranked_ids))
        return next((word for word in words if word.casefold() != original.casefold()), original)

    def _decode_word(self, token_id: int) -> str | None:
        """Return the text of `token_id` if it is a complete alphabetic word, else None."""
        word: str = self._tokenizer.pretrained.decode([token_id]).strip()
        if word.isalpha() and self._tokenizer.encode_texts([f" {word}"]) == [[token_id]]:
            return word
        return None


def _iter_ranked_ids(logits_V: Tensor, top_ids: list[int]) -> Iterator[int]:
    """Yield ids by descending logit. The vocabulary is sorted only if `top_ids` is exhausted."""
    yield from top_ids
    yield from logits_V.argsort(descending=True)[len(top_ids) :].tolist()
