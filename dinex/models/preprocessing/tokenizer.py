"""Tokenize user text without interpreting any of it as special tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from dinex.errors import InputError


class Tokenizer:
    """Wraps the transformers tokenizer in `directory`, which is exposed as `pretrained`."""

    def __init__(self, directory: Path) -> None:
        try:
            # vLLM installs mistral-common, whose backend has no chat template and no offsets.
            self.pretrained: Any = AutoTokenizer.from_pretrained(
                directory, trust_remote_code=False, mistral_format=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"the tokenizer in {directory} is missing or corrupt: {error}"
            ) from error
        self.unknown_id: int | None = self.pretrained.unk_token_id
        self._special_ids = frozenset(self.pretrained.all_special_ids)

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of `texts`, with no special token even for `</s>` or `<mask>`."""
        if not texts:
            return []
        encoded: list[list[int]] = self.pretrained(
            list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
        )["input_ids"]
        if self.unknown_id is None:
            return encoded
        # SentencePiece vocabularies also contain their special tokens as ordinary pieces.
        return [
            [self.unknown_id if token_id in self._special_ids else token_id for token_id in ids]
            for ids in encoded
        ]

    def split_words(self, text: str, token_count: int) -> tuple[list[str], list[int]]:
        """Return the words in the first `token_count` tokens, and each token's word index."""
        encoded = self.pretrained(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        word_ids = encoded.word_ids()[:token_count]
        word_indices = {word_id: index for index, word_id in enumerate(dict.fromkeys(word_ids))}
        words = [text[slice(*encoded.word_to_chars(word_id))].strip() for word_id in word_indices]
        return words, [word_indices[word_id] for word_id in word_ids]

    def require_readable(self, texts: Sequence[str], model_name: str) -> None:
        """Raise InputError, naming `model_name`, if most characters of `texts` are unknown."""
        if not texts:
            return
        encoded = self.pretrained(
            list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        unknown_count = character_count = 0
        for text, ids, offsets in zip(
            texts, encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            character_count += len("".join(text.split()))
            for token_id, (start, end) in zip(ids, offsets, strict=True):
                if token_id == self.unknown_id:
                    unknown_count += len(text[start:end].strip())
        if 2 * unknown_count > character_count:
            raise InputError(
                f"the tokenizer of {model_name} turns {unknown_count / character_count:.0%} "
                "of the text into unknown tokens; use a model that was trained on this language"
            )

    def save_files(self, directory: Path) -> None:
        """Write the tokenizer's files to `directory`."""
        self.pretrained.save_pretrained(directory)
