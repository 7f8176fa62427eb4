"""NLP models that explain their answers."""

import importlib
from os import PathLike
from typing import TYPE_CHECKING, Any

from dinex.errors import InputError, RunError

if TYPE_CHECKING:
    from dinex.api.batch_predictor import BatchPredictor
    from dinex.api.jobs import annotate, augment, evaluate, train
    from dinex.inference.model import Model

__all__ = [
    "BatchPredictor",
    "InputError",
    "RunError",
    "annotate",
    "augment",
    "evaluate",
    "load",
    "train",
]
# Imported on first use, since every command and worker imports this package.
_LAZY_MODULES = {
    "BatchPredictor": "dinex.api.batch_predictor",
    **dict.fromkeys(["annotate", "augment", "evaluate", "train"], "dinex.api.jobs"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'dinex' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__


def load(
    model_directory: str | PathLike[str], *, engine: str = "auto", precision: str | None = None
) -> Model:
    """Load the model at a path, URI or hub id, on a GPU if there is one. Ray is not started.

    `engine` names the generation engine. `precision` applies to generation, and defaults to the one
    recorded in the model's manifest.
    """
    from dinex.inference.model import Model
    from dinex.models.model_directory import ModelDirectory

    return Model(ModelDirectory.from_location(model_directory), engine, precision)
