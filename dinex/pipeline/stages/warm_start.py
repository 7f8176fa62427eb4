"""Resolve `start_from`: the networks of an earlier model that a job continues to train."""

from dataclasses import replace

from dinex.config.job import JobConfig
from dinex.errors import InputError
from dinex.models.manifest import PREDICTOR_DIRECTORY
from dinex.models.model_directory import ModelDirectory
from dinex.models.preprocessing.prompts import SINGLE_GENERATOR
from dinex.models.sources import ModelSource
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.predictor_inputs import PredictorInputs

_ENCODER_KINDS = ("bp", "eap", "nile")


def apply_start_model(context: RunContext) -> JobConfig:
    """Return the job with the earlier model's networks for the models that it leaves unset."""
    job, model = context.job, _open_start_model(context)
    if not model:
        return job
    manifest, generator, predictor = model.manifest, job.generator, job.predictor
    if not (job.data.test or job.data.dataset):
        raise InputError(
            "start_from needs data.test, since the earlier model may have been trained on rows "
            "that this job would hold out"
        )
    has_generator = bool(manifest.generator and manifest.generator.mode == "finetune")
    has_predictor = bool(manifest.predictor and manifest.predictor.kind in _ENCODER_KINDS)
    if not (has_generator or has_predictor):
        raise InputError(
            f"start_from: {job.start_from} has no fine-tuned generator or encoder to continue "
            "from; run the job without start_from, with the same store"
        )
    if manifest.generator and has_generator and not generator.model:
        if manifest.generator.layout == "per-label":
            raise InputError(
                f"start_from: {job.start_from} has a generator for each label; name one of its "
                "directories in generator.model"
            )
        generator = replace(
            generator,
            model=str(model.root.absolute() / SINGLE_GENERATOR),
            mode=generator.mode or "finetune",
            layout=manifest.generator.layout if generator.layout == "single" else generator.layout,
            prompt=generator.prompt or manifest.generator.prompt,
        )
    if manifest.predictor and not predictor.model:
        kind = predictor.kind or manifest.predictor.kind
        if kind == manifest.predictor.kind != "direct" or (
            has_predictor and kind in _ENCODER_KINDS
        ):
            directory = model.root.absolute() / PREDICTOR_DIRECTORY
            predictor = replace(predictor, kind=kind, model=str(directory))
        if manifest.predictor.explanations == "none" and not (
            generator.model or job.teacher.is_enabled
        ):
            predictor = replace(predictor, explanations="none")
    return replace(job, generator=generator, predictor=predictor)


def has_reusable_head(context: RunContext, source: ModelSource, inputs: PredictorInputs) -> bool:
    """Whether `source` is the earlier predictor, and has the task and the layers of `inputs`."""
    model = _open_start_model(context)
    if not model or source.name != str(model.root.absolute() / PREDICTOR_DIRECTORY):
        return False
    earlier, config = model.manifest.predictor, inputs.config
    assert earlier
    return model.manifest.task == inputs.task and all(
        getattr(earlier, name) == getattr(config, name)
        for name in ("kind", "has_fusion", "cross_attention")
    )


def _open_start_model(context: RunContext) -> ModelDirectory | None:
    location = context.job.start_from
    if not location:
        return None
    return context.get_or_create(
        ("start_from", location), lambda: ModelDirectory.from_location(location)
    )
