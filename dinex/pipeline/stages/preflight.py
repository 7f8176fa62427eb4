"""Validate a job's models against its config and data, before any training starts."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from dinex.data.sampling import iter_chunks, sample_rows
from dinex.data.schema import Row, Task
from dinex.engines.base import Instruction
from dinex.engines.codec import Codec
from dinex.errors import InputError
from dinex.models.config import (
    ENTAILMENT_MODEL,
    FewShotPrompt,
    GeneratorConfig,
    LayerAttentionConfig,
    PredictorConfig,
)
from dinex.models.labels import find_entailment_label
from dinex.models.linear_heads import LOGIT_COUNT
from dinex.models.preprocessing.entailment import PairPreprocessor
from dinex.models.preprocessing.few_shot import render_chat_prompt
from dinex.models.preprocessing.prompts import render_truncated_prompts
from dinex.models.preprocessing.statements import TextPair
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.sources import ModelSource
from dinex.training.context import MemoryConfig

READABILITY_ROWS = 200
_READABILITY_CHARACTERS = 2000
_CHUNK_ROWS = 4096
_SPARSE_ATTENTION_TYPES = ("longformer", "big_bird")


def check_trainable(
    source: ModelSource, memory: MemoryConfig, *, frozen: bool = False, is_generator: bool = False
) -> None:
    """Reject a local checkpoint with missing tensors, and `memory` options that the model lacks.

    `source` is a generator or an encoder. A `frozen` encoder is not trained. A hub model's weights
    are not downloaded for this, so its tensors are checked when a worker loads them.
    """
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    from dinex.models.networks.encoder import (
        load_encoder_network,
        supports_checkpointing,
        supports_reentrant_checkpointing,
    )
    from dinex.models.pretrained import load_pretrained

    pretrained_config = _load_config(source.fetch_files(weights=False), source)
    if source.is_local:
        load = load_encoder_network
        if pretrained_config.is_encoder_decoder:
            load = functools.partial(load_pretrained, AutoModelForSeq2SeqLM)
        elif is_generator:
            load = functools.partial(load_pretrained, AutoModelForCausalLM)
        # In the checkpoint's own dtype, tensors are memory-mapped and not read.
        load(source.fetch_files(), name=source.name, dtype="auto")
    if not memory.activation_checkpointing or frozen or pretrained_config.is_encoder_decoder:
        return
    model_type = pretrained_config.model_type
    if not supports_checkpointing(pretrained_config):
        raise InputError(
            f"resources.activation_checkpointing: {source.name} ({model_type}) does not "
            "support it; set it to false, and lower resources.micro_batch_tokens to save memory"
        )
    if memory.zero == 3 and not supports_reentrant_checkpointing(pretrained_config):
        raise InputError(
            f"resources.activation_checkpointing: {source.name} ({model_type}) does not "
            "support it with resources.zero=3; use resources.zero=2"
        )


def check_generator(
    source: ModelSource, config: GeneratorConfig, splits: Sequence[Sequence[Row]]
) -> None:
    """Check that `source` is a T5 model or a chat model, and that all prompts can fit."""
    if source.is_encoder_decoder:
        tokenizer = _load_t5_tokenizer(source, splits)
    else:
        tokenizer = _load_chat_tokenizer(source, config, splits)
    is_label_conditioned = config.layout == "shared"
    for rows in iter_chunks(itertools.chain(*splits), _CHUNK_ROWS):
        requests = []
        for row in rows:
            label = (row.label or "") if is_label_conditioned else None
            requests.append((row, label, config.prompt))
        render_truncated_prompts(requests, tokenizer, config.max_input_tokens)


def check_chat_generator(
    source: ModelSource,
    config: GeneratorConfig,
    prompts: Sequence[FewShotPrompt],
    splits: Sequence[Sequence[Row]],
    max_prompt_tokens: int,
) -> None:
    """Check that each of `prompts` and a row fit in `max_prompt_tokens` and the context window."""
    codec = Codec(source.fetch_files(weights=False))
    token_limit = min(max_prompt_tokens, codec.context_tokens - config.max_new_tokens)
    for prompt in prompts:
        instruction = Instruction(prompt.instruction, prompt.demonstrations)
        prefix, (suffix,) = codec.encode_prompts([""], instruction)
        token_count = len(prefix) + len(suffix) + config.max_input_tokens
        if token_count > token_limit:
            raise InputError(
                f"generator.demonstrations={len(prompt.demonstrations)} and "
                f"generator.max_input_tokens={config.max_input_tokens} need {token_count:,} "
                f"tokens, and the limit for {source.name} is {token_limit:,}; lower one of them"
            )
    for rows in iter_chunks(itertools.chain(*splits), _CHUNK_ROWS):
        requests = [(row, None, config.prompt) for row in rows]
        render_truncated_prompts(
            requests, codec.tokenizer, config.max_input_tokens, render_chat_prompt
        )


def check_entailment_model(
    source: ModelSource, task: Task, config: PredictorConfig, splits: Sequence[Sequence[Row]]
) -> None:
    """Check that `source` is an encoder that was trained for NLI, and that each choice can fit."""
    tokenizer = check_encoder(source, _iter_text_samples(splits), config.max_input_tokens)
    pretrained_config = _load_config(source.fetch_files(weights=False), source)
    labels = [label.casefold() for label in pretrained_config.id2label.values()]
    if len(labels) > LOGIT_COUNT or not any(label.startswith("entail") for label in labels):
        raise InputError(
            f"{source.name} is not an entailment model: its labels are {labels[:5]}. Use one that "
            f"was trained for NLI, such as {ENTAILMENT_MODEL}"
        )
    preprocessor = PairPreprocessor(tokenizer, config.max_input_tokens)
    for row in _iter_length_check_rows(task, splits):
        for choice in row.choices:
            preprocessor.build_example(TextPair("", "", choice))


def check_english(source: ModelSource, splits: Sequence[Sequence[Row]]) -> None:
    """Check that the English tokenizer of `source` can read the rows and their explanations."""
    _load_validated_tokenizer(source.fetch_files(weights=False), source, _iter_text_samples(splits))


def check_direct(
    source: ModelSource, task: Task, config: PredictorConfig, splits: Sequence[Sequence[Row]]
) -> None:
    """Check that `source` is a T5 model, and that the rows of `splits` can fit its input."""
    from dinex.models.preprocessing.predictor import DirectPreprocessor

    preprocessor = DirectPreprocessor(_load_t5_tokenizer(source, splits), task, config)
    for row in _iter_length_check_rows(task, splits):
        preprocessor.build_example(row, ())


def check_rewriter(source: ModelSource, texts: Sequence[str]) -> None:
    """Check that the config and tokenizer of `source` load, and that it can tokenize `texts`."""
    model_directory = source.fetch_files(weights=False)
    _load_config(model_directory, source)
    Codec(model_directory)
    _load_validated_tokenizer(model_directory, source, [texts])


def check_meaning_model(source: ModelSource, texts: Sequence[str]) -> None:
    """Check that `source` has an entailment label, and that it can tokenize `texts`."""
    model_directory = source.fetch_files(weights=False)
    find_entailment_label(_load_config(model_directory, source), source.name)
    _load_validated_tokenizer(model_directory, source, [texts])


def check_encoder(
    source: ModelSource, samples: Iterable[Sequence[str]], max_input_tokens: int
) -> Tokenizer:
    """Return the tokenizer of `source`, which must be an encoder that accepts `max_input_tokens`.

    Each list of texts in `samples` is checked separately against the vocabulary.
    """
    from dinex.models.networks.encoder import get_max_input_tokens

    model_directory = source.fetch_files(weights=False)
    pretrained_config, tokenizer = (
        _load_config(model_directory, source),
        _load_validated_tokenizer(model_directory, source, samples),
    )
    special_token_ids = [
        getattr(tokenizer.pretrained, f"{name}_token_id") for name in ("cls", "sep", "mask")
    ]
    has_length_limit = getattr(pretrained_config, "max_position_embeddings", 0) > 0
    if pretrained_config.is_encoder_decoder or None in special_token_ids or not has_length_limit:
        raise InputError(f"{source.name} is not a text encoder, such as BERT or RoBERTa")
    token_limit = get_max_input_tokens(pretrained_config)
    if max_input_tokens > token_limit:
        raise InputError(
            f"{source.name} accepts at most {token_limit} tokens, not {max_input_tokens}; "
            "lower max_input_tokens"
        )
    return tokenizer


def check_predictor(
    source: ModelSource,
    task: Task,
    config: PredictorConfig,
    explanation_count: int,
    splits: Sequence[Sequence[Row]],
) -> None:
    """Check the encoder `source`, and that rows can fit with `explanation_count` explanations."""
    from dinex.models.preprocessing.predictor import MIN_EXPLANATION_TOKENS, PredictorPreprocessor

    preprocessor = PredictorPreprocessor(
        check_encoder(source, _iter_text_samples(splits), config.max_input_tokens), task, config
    )
    placeholders = [" ".join("a" * MIN_EXPLANATION_TOKENS)] * explanation_count
    for row in _iter_length_check_rows(task, splits):
        preprocessor.tokenize_row(row, placeholders)


def check_layers(
    source: ModelSource, task: Task, config: LayerAttentionConfig, splits: Sequence[Sequence[Row]]
) -> None:
    """Check that `source` is an encoder with dense attention that can tokenize `splits`."""
    from dinex.models.preprocessing.layer_attention import LayerAttentionPreprocessor

    model_type = _load_config(source.fetch_files(weights=False), source).model_type
    if model_type in _SPARSE_ATTENTION_TYPES:
        raise InputError(
            f"layers.model: {source.name} ({model_type}) has sparse attention, which cannot be "
            "interpreted; use an encoder such as BERT or RoBERTa"
        )
    contexts = itertools.islice(_iter_text_samples(splits), 0, None, 2)
    LayerAttentionPreprocessor(
        check_encoder(source, contexts, config.max_input_tokens), task, config
    )


def _iter_length_check_rows(task: Task, splits: Sequence[Sequence[Row]]) -> Iterator[Row]:
    # Choices are never truncated, so every row with choices is checked. Otherwise one row suffices.
    for rows in splits:
        yield from rows if task.has_choices else rows[:1]


def _load_t5_tokenizer(source: ModelSource, splits: Sequence[Sequence[Row]]) -> Tokenizer:
    model_directory = source.fetch_files(weights=False)
    if _load_config(model_directory, source).model_type != "t5":
        raise InputError(f"generator.model: {source.name} is not a T5 model, such as Flan-T5")
    return _load_validated_tokenizer(model_directory, source, _iter_text_samples(splits))


def _load_chat_tokenizer(
    source: ModelSource, config: GeneratorConfig, splits: Sequence[Sequence[Row]]
) -> Tokenizer:
    from dinex.training.tasks import MAX_TARGET_TOKENS

    model_directory = source.fetch_files(weights=False)
    tokenizer = _load_validated_tokenizer(model_directory, source, _iter_text_samples(splits))
    if not tokenizer.pretrained.chat_template:
        raise InputError(
            f"generator.model: {source.name} is not a T5 model, such as Flan-T5, or a chat model"
        )
    codec = Codec(model_directory)
    if codec.always_reasons:
        raise InputError(
            f"generator.model: the chat template of {source.name} always opens a reasoning block; "
            "fine-tune a model that can answer directly"
        )
    prefix, (suffix,) = codec.encode_prompts([""], None)
    target_tokens = max(config.max_new_tokens, MAX_TARGET_TOKENS)
    token_count = len(prefix) + len(suffix) + config.max_input_tokens + target_tokens
    if token_count > codec.context_tokens:
        raise InputError(
            f"generator.max_input_tokens={config.max_input_tokens} and an explanation need "
            f"{token_count:,} tokens, and the limit for {source.name} is {codec.context_tokens:,}"
        )
    return tokenizer


def _load_config(model_directory: Path, source: ModelSource) -> Any:
    try:
        return AutoConfig.from_pretrained(model_directory, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot use {source.name}: {str(error).splitlines()[0]}") from error


def _iter_text_samples(splits: Sequence[Sequence[Row]]) -> Iterator[list[str]]:
    for rows in splits:
        sampled_rows = sample_rows(rows, READABILITY_ROWS, 0)
        # Yield them separately, since explanations are often in another language than their rows.
        yield [" ".join(row.context) for row in sampled_rows]
        yield [row.explanation for row in sampled_rows]


@functools.lru_cache(8)
def _load_cached_tokenizer(model_directory: Path, _identity: str) -> Tokenizer:
    return Tokenizer(model_directory)


def _load_validated_tokenizer(
    model_directory: Path, source: ModelSource, samples: Iterable[Sequence[str]]
) -> Tokenizer:
    tokenizer = _load_cached_tokenizer(model_directory, source.identity)
    vocabulary_size = tokenizer.pretrained.vocab_size
    # Without tokenizer files, transformers builds a tokenizer that has only special tokens.
    if vocabulary_size <= len(tokenizer.pretrained.all_special_ids):
        raise InputError(
            f"{source.name} has no tokenizer; save it in the same directory as the weights"
        )
    embedding_count = getattr(_load_config(model_directory, source), "vocab_size", vocabulary_size)
    if vocabulary_size > embedding_count:
        raise InputError(
            f"the tokenizer of {source.name} belongs to another model: it has "
            f"{vocabulary_size:,} tokens, and config.json has vocab_size={embedding_count}"
        )
    for texts in samples:
        tokenizer.require_readable([text[:_READABILITY_CHARACTERS] for text in texts], source.name)
    return tokenizer
