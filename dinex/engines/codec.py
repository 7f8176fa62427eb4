"""Encode prompts to token ids and decode completions, identically for every local engine."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dinex.data.schema import Completion
from dinex.engines.base import Instruction, create_chat_messages
from dinex.engines.completions import get_open_reasoning_tag, is_reasoning_token, parse_completion
from dinex.errors import InputError
from dinex.models.preprocessing.tokenizer import Tokenizer

# A private-use character, which no chat template trims or contains.
_TEXT_PLACEHOLDER = "\ue000"
# Each model family's template reads one of these variables, and ignores the others.
_DISABLE_REASONING_OPTIONS = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}


class Codec:
    """The tokenizer, chat template, end tokens and context window in `model_directory`."""

    def __init__(self, model_directory: Path) -> None:
        self.tokenizer = Tokenizer(model_directory)
        pretrained = self.tokenizer.pretrained
        config = _read_config(model_directory / "config.json")
        self.is_encoder_decoder = bool(config.get("is_encoder_decoder"))
        if not self.is_encoder_decoder and not pretrained.chat_template:
            raise InputError(
                f"{model_directory} is neither an encoder-decoder model nor a chat model"
            )
        # A multimodal model nests its language model's configuration in text_config.
        text_config = config.get("text_config") or config
        end_ids = {pretrained.eos_token_id}
        for section in (
            config,
            text_config,
            _read_config(model_directory / "generation_config.json"),
        ):
            listed_ids = section.get("eos_token_id")
            end_ids.update(listed_ids if isinstance(listed_ids, list) else [listed_ids])
        self.end_ids: list[int] = sorted(end_ids - {None})

        self.context_tokens: int = sys.maxsize
        self._open_reasoning_tag = ""
        self._skipped_ids: set[int] = set()
        if not self.is_encoder_decoder:
            context_window = text_config.get("max_position_embeddings") or text_config.get(
                "n_positions"
            )
            self.context_tokens = context_window or sys.maxsize
            self._open_reasoning_tag = get_open_reasoning_tag(self._render_template(None)[1])
            self._skipped_ids = {
                token_id
                for token_id, token in pretrained.added_tokens_decoder.items()
                if token.special and not is_reasoning_token(token.content)
            }

    @property
    def always_reasons(self) -> bool:
        """Whether the chat template starts every completion inside a reasoning block."""
        return bool(self._open_reasoning_tag)

    def encode_prompts(
        self, texts: Sequence[str], instruction: Instruction | None
    ) -> tuple[list[int], list[list[int]]]:
        """Return the token ids of the prefix that all prompts share, and each prompt's suffix."""
        pretrained = self.tokenizer.pretrained
        if self.is_encoder_decoder:
            text_prefix = f"{instruction.request}: " if instruction else ""
            encoded_texts = self.tokenizer.encode_texts([text_prefix + text for text in texts])
            return [], [[*ids, pretrained.eos_token_id] for ids in encoded_texts]
        # The template is tokenised separately from the text, which must not yield control tokens.
        template_parts = self._render_template(instruction)
        prefix_ids, suffix_ids = pretrained(template_parts, add_special_tokens=False)["input_ids"]
        return prefix_ids, [ids + suffix_ids for ids in self.tokenizer.encode_texts(texts)]

    def decode_completion(
        self, ids: Sequence[int], prompt_text: str = "", *, has_stopped: bool = False
    ) -> Completion:
        """Decode the generated token `ids` into the completion of `prompt_text`.

        The completion is truncated unless `ids` contains an end token or `has_stopped` is true.
        """
        end_index = next(
            (index for index, token_id in enumerate(ids) if token_id in self.end_ids), None
        )
        truncated = end_index is None and not has_stopped
        pretrained = self.tokenizer.pretrained
        if self.is_encoder_decoder:
            # These models have no reasoning format; a fine-tuned one repeats tags from its corpus.
            text = pretrained.decode(ids[:end_index], skip_special_tokens=True)
            return Completion(text.strip(), truncated)
        text_ids = [token_id for token_id in ids[:end_index] if token_id not in self._skipped_ids]
        text = pretrained.decode(text_ids)
        return parse_completion(self._open_reasoning_tag + text, prompt_text, truncated=truncated)

    def _render_template(self, instruction: Instruction | None) -> list[str]:
        """Return the chat template's text before the user's text, and after it."""
        rendered: str = self.tokenizer.pretrained.apply_chat_template(
            create_chat_messages(_TEXT_PLACEHOLDER, instruction),
            tokenize=False,
            add_generation_prompt=True,
            **_DISABLE_REASONING_OPTIONS,
        )
        return rendered.rsplit(_TEXT_PLACEHOLDER, 1)


def _read_config(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} does not hold a JSON object: {error}") from error
