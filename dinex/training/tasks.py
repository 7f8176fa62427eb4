"""Factories for each model's TrainingTask.

In all of them, `model_directory` contains the pretrained model and its tokenizer, and
`balance_labels` oversamples the rows of rare labels.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random

from safetensors.torch import load_file

from dinex.data.sampling import sample_rows
from dinex.data.schema import Row, Task
from dinex.engines.codec import Codec
from dinex.models.config import GeneratorConfig, LayerAttentionConfig, PredictorConfig
from dinex.models.networks.causal_generator import CausalGenerator
from dinex.models.networks.direct_predictor import DirectPredictor
from dinex.models.networks.encoder import Encoder
from dinex.models.networks.generator import Generator
from dinex.models.networks.generator_base import GeneratorExample
from dinex.models.networks.layer_attention import LayerAttention
from dinex.models.networks.predictor import Predictor
from dinex.models.networks.scorer import Scorer, ScorerExample
from dinex.models.preprocessing.layer_attention import LayerAttentionPreprocessor
from dinex.models.preprocessing.predictor import (
    DirectPreprocessor,
    PredictorExample,
    PredictorPreprocessor,
    TokenizedRow,
)
from dinex.models.preprocessing.prompts import render_truncated_prompts
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.weight_files import WEIGHTS_FILE
from dinex.training.config import LoraConfig, PerturbationConfig
from dinex.training.label_balance import compute_epoch_indices
from dinex.training.loop import NoiseContext, TrainingTask

MAX_TARGET_TOKENS = 256
CENTRING_ROW_COUNT = 128

ExplainedRow = tuple[Row, Sequence[str]]
ScoredText = tuple[str, float]


def create_generator_task(
    model_directory: Path,
    train_items: Sequence[Row],
    validation_items: Sequence[Row],
    config: GeneratorConfig,
    lora: LoraConfig | None = None,
) -> TrainingTask[Row]:
    """Create the task of generating each row's explanation, for T5 or a chat model.

    An unlabelled row comes from an auxiliary corpus whose fields do not match the job's prompt
    template, so it uses the default prompt.
    """
    codec = Codec(model_directory)
    tokenizer = codec.tokenizer
    eos_id = tokenizer.pretrained.eos_token_id
    is_label_conditioned = config.layout == "shared"

    def build_examples(rows: Sequence[Row], _noise: NoiseContext | None) -> list[GeneratorExample]:
        requests = [
            (
                row,
                row.label if is_label_conditioned else None,
                None if row.label is None else config.prompt,
            )
            for row in rows
        ]
        prompts = render_truncated_prompts(requests, tokenizer, config.max_input_tokens)
        # The engines encode a prompt in the same way.
        prefix, sources = codec.encode_prompts([text for text, _ in prompts], None)
        targets = tokenizer.encode_texts([row.explanation for row in rows])
        # A truncated target also loses its end token, or the model would learn to stop
        # mid-sentence.
        return [
            GeneratorExample(prefix + source, [*target, eos_id][:MAX_TARGET_TOKENS])
            for source, target in zip(sources, targets, strict=True)
        ]

    model = (Generator if codec.is_encoder_decoder else CausalGenerator)(model_directory)
    if lora and lora.rank:
        model.add_adapters(lora.rank, lora.alpha or lora.rank)
    return TrainingTask(model, train_items, validation_items, build_examples)


def create_predictor_task(
    model_directory: Path,
    train_items: Sequence[ExplainedRow],
    validation_items: Sequence[ExplainedRow],
    task: Task,
    config: PredictorConfig,
    perturbation: PerturbationConfig,
    *,
    balance_labels: bool = False,
    keeps_head: bool = False,
) -> TrainingTask[ExplainedRow]:
    """Create a BP, EAP or NILE task. `perturbation` schedules the masking of explanations.

    With `keeps_head`, `model_directory` is a saved predictor of this task and architecture.
    """
    preprocessor = PredictorPreprocessor(Tokenizer(model_directory), task, config)
    mask_id = preprocessor.tokenizer.pretrained.mask_token_id

    def build_examples(
        items: Sequence[ExplainedRow], noise: NoiseContext | None
    ) -> list[PredictorExample]:
        if noise is None:
            return [preprocessor.build_example(*item) for item in items]
        probability = perturbation.get_probability(noise.epoch)
        examples = []
        for item in items:
            tokenized_row = preprocessor.tokenize_row(*item, noise.random)
            masked_row = mask_explanations(tokenized_row, probability, mask_id, noise.random)
            examples.append(preprocessor.assemble_example(masked_row))
        return examples

    epoch_indices = _oversample_rows(row for row, _ in train_items) if balance_labels else None
    model = Predictor(Encoder(model_directory), task, config)
    if keeps_head:
        model.load_state_dict(load_file(model_directory / WEIGHTS_FILE))
    return TrainingTask(model, train_items, validation_items, build_examples, epoch_indices)


def create_direct_task(
    model_directory: Path,
    train_items: Sequence[ExplainedRow],
    validation_items: Sequence[ExplainedRow],
    task: Task,
    config: PredictorConfig,
    *,
    balance_labels: bool = False,
) -> TrainingTask[ExplainedRow]:
    """Create the no-explanation baseline's task, which ignores the items' explanations."""
    preprocessor = DirectPreprocessor(Tokenizer(model_directory), task, config)

    def build_examples(
        items: Sequence[ExplainedRow], _noise: NoiseContext | None
    ) -> list[PredictorExample]:
        return [preprocessor.build_example(*item) for item in items]

    epoch_indices = _oversample_rows(row for row, _ in train_items) if balance_labels else None
    return TrainingTask(
        DirectPredictor(model_directory),
        train_items,
        validation_items,
        build_examples,
        epoch_indices,
    )


def create_layers_task(
    model_directory: Path,
    train_items: Sequence[Row],
    validation_items: Sequence[Row],
    task: Task,
    config: LayerAttentionConfig,
    depth_cost: float | None = None,
    *,
    balance_labels: bool = False,
) -> TrainingTask[Row]:
    """Create a layer-attention task. `depth_cost` selects the loss: see LayerAttention."""
    preprocessor = LayerAttentionPreprocessor(Tokenizer(model_directory), task, config)
    model = LayerAttention(Encoder(model_directory), task, config, depth_cost)
    model.fit_centres(preprocessor.build_examples(sample_rows(train_items, CENTRING_ROW_COUNT, 0)))
    epoch_indices = _oversample_rows(train_items) if balance_labels else None
    return TrainingTask(
        model,
        train_items,
        validation_items,
        lambda rows, _noise: preprocessor.build_examples(rows),
        epoch_indices,
    )


def create_scorer_task(
    model_directory: Path,
    train_items: Sequence[ScoredText],
    validation_items: Sequence[ScoredText],
    freeze_encoder: bool,
) -> TrainingTask[ScoredText]:
    """Create the SSS scorer's regression task. `freeze_encoder` trains only the head."""
    tokenizer = Tokenizer(model_directory)

    def build_examples(
        items: Sequence[ScoredText], _noise: NoiseContext | None
    ) -> list[ScorerExample]:
        return ScorerExample.from_texts(
            [text for text, _ in items], tokenizer, [score for _, score in items]
        )

    encoder = Encoder(model_directory).requires_grad_(not freeze_encoder)
    return TrainingTask(Scorer(encoder), train_items, validation_items, build_examples)


def _oversample_rows(rows: Iterable[Row]) -> Sequence[int]:
    return compute_epoch_indices([row.label for row in rows])


def mask_explanations(
    tokenized_row: TokenizedRow, probability: float, mask_id: int, random: Random
) -> TokenizedRow:
    """Replace each explanation token by `mask_id` with `probability`.

    Either the joint input (s1) or the explanation input (s2) is masked, never both. BP has only s1.
    """
    masked = [
        [mask_id if random.random() < probability else token_id for token_id in ids]
        for ids in tokenized_row.explanations
    ]
    if tokenized_row.standalone_explanations and random.random() < 0.5:
        return dataclasses.replace(tokenized_row, standalone_explanations=masked)
    return dataclasses.replace(tokenized_row, explanations=masked)
