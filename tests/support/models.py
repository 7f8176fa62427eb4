"""Small trained model directories, created without Ray."""

import torch

from dinex.models.config import LayerAttentionConfig, PredictorConfig
from dinex.models.manifest import LAYERS_DIRECTORY, PREDICTOR_DIRECTORY, Manifest
from dinex.models.preprocessing.prompts import get_generator_labels
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.training.config import PerturbationConfig, TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import create_generator_task, create_layers_task, create_predictor_task
from support.samples import NLI

SHORT_TRAINING = TrainingConfig(4, 4, 1e-3, 1e-2, precision="fp32")


def train_and_save(
    training_task, pretrained_directory, output_directory, training_config=SHORT_TRAINING
):
    """Train unless `training_config` is None, and save the model with its tokenizer."""
    if training_config:
        train_model(training_task, training_config, 0, WorkerContext())
    output_directory.mkdir(parents=True)
    training_task.model.save_weights(output_directory)
    Tokenizer(pretrained_directory).save_files(output_directory)


def create_explain_model(
    model_directory,
    encoder_directory,
    t5_directory,
    task,
    rows,
    generator,
    generator_training=None,
    kind="eap",
):
    """Save a trained predictor, and a generator that is trained only with `generator_training`."""
    torch.manual_seed(0)
    for name in get_generator_labels(task, generator):
        train_and_save(
            create_generator_task(t5_directory, rows, rows, generator),
            t5_directory,
            model_directory / name,
            generator_training,
        )
    explanation_count = 1 if generator.layout == "single" else len(task.labels)
    items = [(row, [row.explanation] * explanation_count) for row in rows]
    predictor = PredictorConfig(kind)
    training_task = create_predictor_task(
        encoder_directory, items, items, task, predictor, PerturbationConfig()
    )
    train_and_save(training_task, encoder_directory, model_directory / PREDICTOR_DIRECTORY)
    Manifest(task, {}, predictor, generator).save_manifest(model_directory)
    return model_directory


def create_layers_model(
    model_directory,
    encoder_directory,
    rows,
    task=NLI,
    config=LayerAttentionConfig(),  # noqa: B008
):
    """Train a layer-attention model on `rows`, and save it in `model_directory`."""
    torch.manual_seed(0)
    train_and_save(
        create_layers_task(encoder_directory, rows, rows, task, config),
        encoder_directory,
        model_directory / LAYERS_DIRECTORY,
    )
    Manifest(task, {}, layers=config).save_manifest(model_directory)
    return model_directory
