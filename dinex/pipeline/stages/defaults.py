"""Resolve the keys of an explain job whose defaults depend on its other keys and its hardware."""

import dataclasses
from dataclasses import replace
from typing import Any

from dinex.config.job import GeneratorSectionConfig, JobConfig, PredictorSectionConfig
from dinex.engines.config import GENERATOR_MODEL
from dinex.errors import InputError
from dinex.models.config import (
    ENCODER_MODEL,
    ENTAILMENT_MODEL,
    FINETUNED_GENERATOR_MODEL,
    EntailmentPrecision,
)
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.warm_start import apply_start_model
from dinex.training.learning_rates import resolve_predictor_rate

# A job that sets one of these keys, and leaves the method open, expects fine-tuning.
_GENERATOR_FINETUNING_KEYS = ("layout", "prompt", "share", "training")
_PREDICTOR_FINETUNING_KEYS = (
    *("model", "training", "perturbation", "shuffle_explanations"),
    *("cross_attention", "choices", "overlap_guard", "explanations"),
)


def resolve_explain_job(context: RunContext) -> JobConfig:
    """Return the job of `context` with its models, `generator.mode` and `predictor.kind` set."""
    context = replace(context, job=apply_start_model(context))
    generator = _resolve_generator(context)
    has_chat_model = generator.mode == "prompt" or (
        context.job.predictor.explanations == "generated"
        and generator.layout == "single"
        and not context.resolve_model(str(generator.model)).is_encoder_decoder
    )
    predictor = _resolve_predictor(context, has_chat_model=has_chat_model)
    if predictor.kind == "entailment":
        if generator.layout != "single" and predictor.explanations == "generated":
            raise InputError("predictor.kind=entailment needs generator.layout=single")
        if predictor.shuffle_explanations:
            raise InputError("predictor.shuffle_explanations needs a fine-tuned predictor.kind")
    return replace(context.job, generator=generator, predictor=predictor)


def _resolve_generator(context: RunContext) -> GeneratorSectionConfig:
    job, section = context.job, context.job.generator
    is_remote = section.engine.name == "openai" or bool(section.endpoint.url)
    is_generating = job.predictor.explanations == "generated"
    mode, model = section.mode, section.model
    if mode is None:
        if is_remote:
            mode = "prompt"
        elif section.lora.rank:
            mode = "finetune"
        elif model and is_generating:
            mode = "finetune" if context.resolve_model(model).is_encoder_decoder else "prompt"
        elif job.augment.methods or _has_changes(section, _GENERATOR_FINETUNING_KEYS):
            mode = "finetune"
        else:
            mode = "prompt" if is_generating else "finetune"
    if not model and not is_remote:
        is_t5 = mode == "finetune" or job.predictor.kind == "direct"
        model = FINETUNED_GENERATOR_MODEL if is_t5 else GENERATOR_MODEL
    if is_remote and mode == "finetune":
        raise InputError("generator.endpoint needs generator.mode=prompt")
    if mode == "prompt" and is_generating:
        if section.layout != "single":
            raise InputError("generator.mode=prompt needs generator.layout=single")
        if job.augment.methods or section.lora.rank:
            raise InputError(
                "augment.methods and generator.lora are for fine-tuning a generator, and "
                "generator.mode=prompt trains none; set generator.mode=finetune, or remove them"
            )
    return replace(section, mode=mode, model=model)


def _resolve_predictor(context: RunContext, *, has_chat_model: bool) -> PredictorSectionConfig:
    section = context.job.predictor
    kind = section.kind
    if kind is None:
        expects_finetuning = _has_changes(section, _PREDICTOR_FINETUNING_KEYS)
        kind = "entailment" if has_chat_model and not expects_finetuning else "bp"
    if kind == "entailment":
        precision = resolve_entailment_precision(context, section.precision)
        return replace(
            section, kind=kind, model=section.model or ENTAILMENT_MODEL, precision=precision
        )
    if section.precision == "int8":
        raise InputError("predictor.precision=int8 needs predictor.kind=entailment")
    section = replace(section, kind=kind, model=section.model or ENCODER_MODEL, precision="fp32")
    if kind == "direct":
        return section
    source = context.resolve_model(str(section.model))
    return replace(section, training=resolve_predictor_rate(section.training, source))


def resolve_entailment_precision(context: RunContext, precision: str | None) -> EntailmentPrecision:
    """Return int8 if the workers are CPUs that support it, unless `precision` is fp32."""
    hardware = context.cluster.hardware
    has_int8 = hardware.device == "cpu" and "int8" in hardware.cpu_precisions
    return "int8" if has_int8 and precision != "fp32" else "fp32"


def _has_changes(section: Any, names: tuple[str, ...]) -> bool:
    """Return whether any of the keys `names` of `section` differs from its default."""
    fields = (field for field in dataclasses.fields(section) if field.name in names)
    return any(getattr(section, field.name) != field.default for field in fields)
