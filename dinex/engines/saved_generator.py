"""Select the engine for the generators of a saved model."""

import json

from dinex.engines.config import EngineConfig, resolve_generator_engine
from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.models.model_directory import ModelDirectory


def select_engine(
    model: ModelDirectory, name: str, precision: str | None, hardware: Hardware
) -> EngineConfig | None:
    """Return the effective engine on `hardware`, or None if `model` has no local generator.

    Raises InputError for an engine `name` or a `precision` that cannot run it. A `precision` of
    None selects the manifest's.
    """
    manifest = model.manifest
    if manifest.endpoint:
        if name != "auto" or precision:
            raise InputError("this model generates through an endpoint; set no engine or precision")
        return None
    if not manifest.generator:
        EngineConfig.from_names(name, precision or "fp32").resolve_defaults(hardware.device)
        return None
    with model.report_corruption() as root:
        config_path = root / manifest.get_generator_directories()[0] / "config.json"
        model_type = json.loads(config_path.read_bytes()).get("model_type")
    saved_precision = manifest.generation_precision
    return resolve_generator_engine(name, precision, saved_precision, model_type, hardware)
