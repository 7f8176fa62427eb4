"""The key of every artifact: a hash of everything that can change its content, and nothing else.

The order and nesting of each function's key inputs are a stored format, which tests/pins checks.
Raise an entry of `_VERSIONS` when a change alters what that stage computes. An artifact whose key
is among another's inputs becomes its dependency in the store.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dinex.annotation.prompts import TeacherPrompts
from dinex.data.schema import Row, Task
from dinex.engines.base import Instruction
from dinex.engines.config import EngineConfig, LanguageModelConfig
from dinex.inference.schema import InferenceOptions
from dinex.models.config import (
    FewShotPrompt,
    GeneratorConfig,
    LayerAttentionConfig,
    PredictorConfig,
)
from dinex.models.sources import ModelSource
from dinex.storage.store import Artifact, ArtifactStore
from dinex.training.config import LoraConfig, PerturbationConfig, TrainingConfig

_VERSIONS = {
    "training loop": 1,
    "generator": 1,
    "predictor": 1,
    "layers": 1,
    "scorer": 1,
    "sss": 2,
    "rewrites": 2,
    "faithfulness": 1,
    "completions": 1,
    "inference": 1,
    "prompted explanations": 1,
    "features": 1,
    "heads": 1,
    "review": 2,
    "annotations": 1,
}
# The fields that a key always holds, in order. Any other field joins only if it is not at its
# default, so adding a setting keeps existing keys. If you rename a field, map it here.
_STORED_FIELDS: dict[type, str] = {
    Task: "fields labels",
    Instruction: "request examples",
    InferenceOptions: "show_input without_explanation use_explanation attention",
    GeneratorConfig: "layout prompt max_input_tokens max_new_tokens",
    PredictorConfig: "kind explanations cross_attention choices overlap_guard max_input_tokens",
    LayerAttentionConfig: "mixing max_input_tokens",
    PerturbationConfig: "probability decay",
    TrainingConfig: "epochs batch_size learning_rate new_layers_learning_rate weight_decay warmup "
    "max_gradient_norm precision",
}

# A row's input and its label, for each row of the training split and of the validation split.
LabelledSplits = list[Iterable[tuple[object, str | None]]]


@dataclass(frozen=True)
class TrainingSetup:
    """The inputs that every training stage has in its key. `config` is resolved."""

    source: ModelSource
    config: TrainingConfig
    seed: int


def serialize_config(config: Any) -> dict[str, object]:
    """Return the form in which a key holds the dataclass `config`."""
    values = {name: getattr(config, name) for name in _STORED_FIELDS[type(config)].split()}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in values and value != field.default:
            values[field.name] = value
    return values


def get_engine_key(name: str, precision: str) -> dict[str, str]:
    """`packed` and `ctranslate2` generate the same text in fp32, so they share their keys."""
    if (name, precision) == ("packed", "fp32"):
        name = "ctranslate2"
    return {"name": name, "precision": precision}


def get_language_model_key(config: LanguageModelConfig, source: ModelSource | None) -> list[object]:
    """`config` is resolved, and `source` is None for a model behind an endpoint."""
    endpoint = config.endpoint
    key_inputs: list[object] = [
        source.identity if source else (endpoint.url, config.model),
        get_engine_key(config.engine.name, config.engine.precision),
    ]
    if config.max_reasoning_tokens != LanguageModelConfig.max_reasoning_tokens:
        key_inputs.append({"max_reasoning_tokens": config.max_reasoning_tokens})
    if not source and endpoint.revision:
        key_inputs.append({"revision": endpoint.revision})
    if not source and endpoint.extra_body:
        key_inputs.append({"extra_body": json.dumps(endpoint.extra_body, sort_keys=True)})
    return key_inputs


def get_generator_artifact(
    store: ArtifactStore,
    setup: TrainingSetup,
    config: GeneratorConfig,
    splits: tuple[Sequence[Row], Sequence[Row]],
    augmentations: Sequence[tuple[Artifact, float | None]],
    lora: LoraConfig,
) -> Artifact:
    """`splits` are the training and validation rows. Each augmentation comes with its ratio."""
    key_inputs = [
        *_get_training_key(setup),
        _VERSIONS["generator"],
        (config.layout, config.prompt, config.max_input_tokens),
        splits,
        [(artifact.key, ratio) for artifact, ratio in augmentations],
    ]
    if lora.rank:
        key_inputs.append({"lora": (lora.rank, float(lora.alpha or lora.rank))})
    return store.get_artifact("generator", *key_inputs)


def get_explanations_artifact(
    store: ArtifactStore,
    generators: Iterable[Artifact],
    task: Task,
    config: GeneratorConfig,
    engine: EngineConfig,
) -> Artifact:
    return store.get_artifact(
        "explanations",
        _VERSIONS["generator"],
        [generator.key for generator in generators],
        serialize_config(task),
        serialize_config(config),
        get_engine_key(engine.name, engine.precision),
    )


def get_prompted_explanations_artifact(
    store: ArtifactStore,
    language_model_key: Sequence[object],
    config: GeneratorConfig,
    prompt: FewShotPrompt,
) -> Artifact:
    version = _VERSIONS["prompted explanations"]
    return store.get_artifact(
        "explanations", version, language_model_key, serialize_config(config), prompt
    )


def get_features_artifact(
    store: ArtifactStore,
    source: ModelSource,
    config: PredictorConfig,
    explanations: Artifact | None,
) -> Artifact:
    return store.get_artifact(
        "features",
        _VERSIONS["features"],
        source.identity,
        (config.max_input_tokens, config.precision),
        explanations.key if explanations else None,
    )


def get_heads_artifact(
    store: ArtifactStore,
    features: Sequence[Artifact],
    task: Task,
    shard_names: Sequence[str],
    labels_by_view: Mapping[str, Sequence[int]],
) -> Artifact:
    return store.get_artifact(
        "heads",
        _VERSIONS["heads"],
        [artifact.key for artifact in features],
        serialize_config(task),
        shard_names,
        labels_by_view,
    )


def get_review_artifact(
    store: ArtifactStore,
    predictions: Artifact,
    checker: Artifact,
    attempt_count: int,
    retry_key: object,
) -> Artifact:
    return store.get_artifact(
        "review", _VERSIONS["review"], predictions.key, checker.key, attempt_count, retry_key
    )


def get_predictor_artifact(
    store: ArtifactStore,
    setup: TrainingSetup,
    task: Task,
    config: PredictorConfig,
    perturbation: PerturbationConfig,
    explanations: Artifact | None,
    splits: LabelledSplits,
    *,
    is_shuffled: bool,
    is_balanced: bool,
    keeps_head: bool,
) -> Artifact:
    key_inputs = [
        *_get_training_key(setup),
        _VERSIONS["predictor"],
        serialize_config(task),
        serialize_config(config),
        serialize_config(perturbation),
        explanations.key if explanations else None,
        splits,
    ]
    if is_shuffled:
        key_inputs.append("shuffled")
    if is_balanced:
        key_inputs.append("balanced")
    if keeps_head:
        key_inputs.append("earlier head")
    return store.get_artifact("predictor", *key_inputs)


def get_predictions_artifact(store: ArtifactStore, predictor: Artifact) -> Artifact:
    return store.get_artifact("predictions", _VERSIONS["predictor"], predictor.key)


def get_layers_artifact(
    store: ArtifactStore,
    setup: TrainingSetup,
    task: Task,
    config: LayerAttentionConfig,
    depth_cost: float | None,
    splits: LabelledSplits,
    *,
    is_balanced: bool,
) -> Artifact:
    key_inputs = [
        *_get_training_key(setup),
        _VERSIONS["layers"],
        serialize_config(task),
        serialize_config(config),
        depth_cost,
        splits,
    ]
    # A store from version 0.3.0 can hold a model that had depth_cost=0 under another loss.
    if depth_cost == 0:
        key_inputs.append("decoupled")
    if is_balanced:
        key_inputs.append("balanced")
    return store.get_artifact("layers", *key_inputs)


def get_linear_probes_artifact(store: ArtifactStore, layers: Artifact) -> Artifact:
    return store.get_artifact("probes", _VERSIONS["layers"], layers.key)


def get_interpretations_artifact(
    store: ArtifactStore, layers: Artifact, probe_shard_name: str
) -> Artifact:
    return store.get_artifact("interpretations", _VERSIONS["layers"], layers.key, probe_shard_name)


def get_scorer_artifact(
    store: ArtifactStore,
    setup: TrainingSetup,
    train: Sequence[tuple[str, float]],
    validation: Sequence[tuple[str, float]],
    *,
    is_encoder_frozen: bool,
) -> Artifact:
    return store.get_artifact(
        "scorer",
        *_get_training_key(setup),
        _VERSIONS["scorer"],
        is_encoder_frozen,
        train,
        validation,
    )


def get_scores_artifact(store: ArtifactStore, scorer: Artifact) -> Artifact:
    return store.get_artifact("scores", scorer.key)


def get_sss_artifact(
    store: ArtifactStore,
    scores: Artifact,
    *,
    main_hash: str,
    extra_hash: str,
    overlap_count: int,
    candidate_count: int,
    row_cap: int,
    random_fraction: float,
) -> Artifact:
    """`overlap_count` extra rows were excluded because the main corpus has their explanation."""
    corpora = (main_hash, extra_hash, overlap_count, candidate_count)
    key_inputs = [_VERSIONS["sss"], scores.key, corpora, row_cap]
    if random_fraction:
        key_inputs.append(random_fraction)
    return store.get_artifact("sss", *key_inputs)


def get_rewrites_artifact(
    store: ArtifactStore,
    method: str,
    method_key: object,
    *,
    rewrites_per_row: int,
    attempt_count: int,
    seed: int,
    has_protected_words: bool,
) -> Artifact:
    """The key has no cap, so a run with a higher cap reuses the shards."""
    key_inputs = [
        _VERSIONS["rewrites"],
        method,
        method_key,
        (rewrites_per_row, attempt_count, seed),
    ]
    # Versions up to 0.3.0 replaced parts of abbreviations. Other corpora keep their keys.
    if has_protected_words:
        key_inputs.append("protected words")
    return store.get_artifact("rewrites", *key_inputs)


def get_svg_method_key(
    language_model_key: Sequence[object],
    instructions: Sequence[tuple[str, Sequence[Instruction]]],
    max_new_tokens: int,
    temperature: float | None,
    meaning_check: tuple[ModelSource, float] | None,
) -> list[object]:
    """`temperature` is None if no attempt samples. `meaning_check` is a model and its threshold."""
    meaning_key = None
    if meaning_check:
        meaning_model, threshold = meaning_check
        meaning_key = (meaning_model.identity, threshold)
    prompts = [(method, list(map(serialize_config, chain))) for method, chain in instructions]
    return [*language_model_key, prompts, max_new_tokens, temperature, meaning_key]


def get_selected_rewrites_artifact(
    store: ArtifactStore,
    method: str,
    rewrites: Artifact,
    *,
    corpus_hash: str,
    row_cap: int,
    max_tried_rows: int,
    is_reparsed: bool = False,
) -> Artifact:
    """`is_reparsed` selects a second key, for when the first holds a result that is not valid."""
    key_inputs = [_VERSIONS["rewrites"], rewrites.key, corpus_hash, row_cap, max_tried_rows]
    if is_reparsed:
        key_inputs.append("parsed")
    return store.get_artifact(method, *key_inputs)


def get_annotations_artifact(
    store: ArtifactStore,
    language_model_key: Sequence[object],
    prompts: TeacherPrompts,
    *,
    max_new_tokens: int,
    attempt_count: int,
    checker: tuple[ModelSource, PredictorConfig] | None,
) -> Artifact:
    """The key has no rows, so corpora with the same task share their results."""
    return store.get_artifact(
        "annotations",
        _VERSIONS["annotations"],
        language_model_key,
        serialize_config(prompts.answer_instruction),
        serialize_config(prompts.justification_instruction),
        prompts,
        (max_new_tokens, attempt_count),
        (checker[0].identity, serialize_config(checker[1])) if checker else None,
    )


def get_faithfulness_artifact(
    store: ArtifactStore,
    upstream: Artifact,
    simulator: ModelSource | None,
    simulator_training: TrainingConfig,
) -> Artifact:
    """`upstream` is a study's predictor, or the predictions of the model that is evaluated."""
    simulator_key = None
    if simulator:
        simulator_key = (simulator.identity, serialize_config(simulator_training))
    return store.get_artifact("probes", _VERSIONS["faithfulness"], upstream.key, simulator_key)


def get_completions_artifact(
    store: ArtifactStore,
    language_model_key: Sequence[object],
    max_new_tokens: int,
    *,
    is_reparsed: bool = False,
) -> Artifact:
    """`is_reparsed` selects a second key, for when the first holds results that are not valid."""
    key_inputs = [_VERSIONS["completions"], language_model_key, max_new_tokens]
    if is_reparsed:
        key_inputs.append("parsed")
    return store.get_artifact("replies", *key_inputs)


def get_inference_artifact(
    store: ArtifactStore, model_hash: str, options: InferenceOptions, engine: EngineConfig | None
) -> Artifact:
    """`engine` is None for a model without local generators."""
    engine_key = get_engine_key(engine.name, engine.precision) if engine else None
    return store.get_artifact(
        "answers", _VERSIONS["inference"], model_hash, serialize_config(options), engine_key
    )


def _get_training_key(setup: TrainingSetup) -> list[object]:
    return [
        _VERSIONS["training loop"],
        setup.source.identity,
        serialize_config(setup.config),
        setup.seed,
    ]
