"""Load a model directory's networks separately, since Serve runs each in its own process."""

from pathlib import Path
from typing import Any

from dinex.data.schema import Task
from dinex.engines.base import Engine
from dinex.engines.config import EngineConfig
from dinex.engines.endpoint_config import EndpointConfig
from dinex.engines.factory import create_engine
from dinex.engines.reasoning import MAX_REASONING_TOKENS, ReasoningEngine
from dinex.inference.chat_explainer import ChatExplainer
from dinex.inference.entailment_model import EntailmentModel
from dinex.inference.explainer import Explainer
from dinex.inference.finetuned_explainer import FinetunedExplainer
from dinex.inference.label_predictor import BasePredictor, LabelPredictor
from dinex.inference.layer_interpreter import LayerInterpreter
from dinex.inference.review import ExplanationReviewer
from dinex.models.config import PredictorConfig, WeightLayout
from dinex.models.manifest import CHECKER_DIRECTORY, LAYERS_DIRECTORY, PREDICTOR_DIRECTORY
from dinex.models.model_directory import ModelDirectory
from dinex.models.preprocessing.prompts import SINGLE_GENERATOR
from dinex.models.preprocessing.tokenizer import Tokenizer

_ENDPOINT_STALL_TIMEOUT_SECONDS = 120


def load_explainer(
    model_directory: ModelDirectory,
    engine_config: EngineConfig | None,
    device: str,
    weight_layout: WeightLayout,
    *,
    gpu_count: int = 1,
    worker_count: int = 1,
) -> Explainer:
    """Load the generators of `model_directory`, which must have some.

    `engine_config` is None for an endpoint, whose concurrency `worker_count` processes share. vLLM
    shards its model over `gpu_count` GPUs.
    """
    manifest, config = model_directory.manifest, model_directory.manifest.generator
    assert config
    if manifest.endpoint:
        engine = _connect_endpoint(worker_count, **manifest.endpoint)
        return ChatExplainer(engine, None, config, manifest.prompts)
    assert engine_config
    with model_directory.report_corruption() as root:
        if config.mode == "prompt":
            path = root / SINGLE_GENERATOR
            engine = create_engine(path, engine_config, device, gpu_count, weight_layout)
            engine = ReasoningEngine(engine, MAX_REASONING_TOKENS)
            explainer = ChatExplainer(engine, Tokenizer(path), config, manifest.prompts)
            if weight_layout == WeightLayout.REQUESTS:
                explainer.prefill_prompts()
            return explainer
        paths = {name: root / name for name in manifest.get_generator_directories()}
        return FinetunedExplainer(
            paths, manifest.task, config, engine_config, device, weight_layout
        )


def create_predictor(
    directory: Path,
    task: Task,
    config: PredictorConfig,
    device: str,
    generator_directory: Path | None = None,
    weight_layout: WeightLayout = WeightLayout.ANY,
) -> BasePredictor:
    """Load the predictor in `directory`, with the class for `config.kind`."""
    if config.kind == "entailment":
        return EntailmentModel(directory, task, config, device, generator_directory)
    return LabelPredictor(
        directory, task, config, device, generator_directory, weight_layout=weight_layout
    )


def load_label_predictor(
    model_directory: ModelDirectory, device: str, weight_layout: WeightLayout
) -> BasePredictor:
    """Load the predictor of `model_directory`, which must have one."""
    manifest = model_directory.manifest
    assert manifest.predictor
    with model_directory.report_corruption() as root:
        generator_directory = None
        if manifest.generator and manifest.generator.mode == "finetune":
            # All generators have the same tokenizer.
            generator_directory = root / manifest.get_generator_directories()[0]
        return create_predictor(
            root / PREDICTOR_DIRECTORY,
            manifest.task,
            manifest.predictor,
            device,
            generator_directory,
            weight_layout,
        )


def load_reviewer(
    model_directory: ModelDirectory,
    explainer: Explainer,
    device: str,
    predictor: BasePredictor | None = None,
) -> ExplanationReviewer | None:
    """Return None for a model that checks nothing. A loaded `predictor` is reused if it can be."""
    manifest, root = model_directory.manifest, model_directory.root
    if not manifest.check_attempts:
        return None
    if isinstance(predictor, EntailmentModel):
        checker = predictor
    elif manifest.checker:
        checker = EntailmentModel(root / CHECKER_DIRECTORY, manifest.task, manifest.checker, device)
    else:
        assert manifest.predictor
        directory = root / PREDICTOR_DIRECTORY
        checker = EntailmentModel(directory, manifest.task, manifest.predictor, device)
    return ExplanationReviewer(checker.check_explanations, explainer, manifest.check_attempts)


def load_interpreter(
    model_directory: ModelDirectory, device: str, weight_layout: WeightLayout
) -> LayerInterpreter:
    """Load the layer-attention network of `model_directory`, which must have one."""
    manifest = model_directory.manifest
    assert manifest.layers
    return LayerInterpreter(
        model_directory.root / LAYERS_DIRECTORY,
        manifest.task,
        manifest.layers,
        device,
        weight_layout,
    )


def _connect_endpoint(worker_count: int, model: str, concurrency: int, **options: Any) -> Engine:
    from dinex.engines.openai_engine import OpenAiEngine

    config = EndpointConfig(concurrency=max(1, concurrency // worker_count), **options)
    engine = OpenAiEngine(model, config, _ENDPOINT_STALL_TIMEOUT_SECONDS)
    return ReasoningEngine(engine, MAX_REASONING_TOKENS, has_unmarked_reasoning=None)
