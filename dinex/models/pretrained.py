"""Load a transformers checkpoint, and reject it unless it holds every pretrained tensor."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.utils.logging import set_tqdm_hook

from dinex.errors import InputError

_MAX_LISTED_TENSORS = 3
# Loading changes process-wide state: torch's default dtype and initializers, and the log level.
_LOADING_LOCK = threading.RLock()


def load_pretrained(
    model_class: Any,
    directory: Path,
    *,
    name: str | None = None,
    dtype: torch.dtype | str = torch.float32,
    unused_prefixes: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """Return `model_class.from_pretrained(directory)`, without log messages or progress bars.

    Raises InputError for corrupt weights, and for any missing or mismatched tensor, which
    transformers would initialize randomly.

    Args:
        model_class: A transformers model class or auto class.
        directory: A local directory with config.json and safetensors weights.
        name: The model's name in error messages. The default is `directory`.
        dtype: The parameters' dtype, or "auto" for that of the checkpoint.
        unused_prefixes: Name prefixes of tensors that the caller discards. They may be missing.
        options: Further arguments of `from_pretrained`.
    """
    name = name or str(directory)
    try:
        with silence_transformers():
            network, loading_info = model_class.from_pretrained(
                directory,
                dtype=dtype,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
                # Mismatched tensors are then listed in loading_info, and rejected below.
                ignore_mismatched_sizes=True,
                **options,
            )
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"the weights of {name} are corrupt or incomplete: {error}") from error
    missing = {*loading_info["missing_keys"], *_find_wrongly_tied_tensors(network, directory)}
    mismatched = {tensor_name for tensor_name, _, _ in loading_info["mismatched_keys"]}
    for problem, tensor_names in (("are missing", missing), ("have another shape", mismatched)):
        required = sorted(key for key in tensor_names if not key.startswith(unused_prefixes))
        if required:
            raise InputError(
                f"{name} is not a complete checkpoint of {type(network).__name__}: "
                f"{len(required)} of the tensors that its config.json requires {problem}, such as "
                f"{', '.join(required[:_MAX_LISTED_TENSORS])}"
            )
    return network


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars in the block, then restore the settings.

    One thread at a time is in the block, so it must not wait for another thread that loads.
    """
    logger = logging.getLogger("transformers")
    with _LOADING_LOCK:
        previous_level, previous_hook = logger.level, set_tqdm_hook(_create_disabled_bar)
        logger.setLevel(max(previous_level, logging.ERROR))
        try:
            yield
        finally:
            logger.setLevel(previous_level)
            set_tqdm_hook(previous_hook)


def _create_disabled_bar(
    factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return factory(*args, **kwargs | {"disable": True})


def _find_wrongly_tied_tensors(network: Any, directory: Path) -> list[str]:
    """transformers substitutes the embeddings for Flan-T5's missing head, and reports nothing."""
    # T5Config overwrites tie_word_embeddings, so the value is read from the file.
    config = json.loads(Path(directory, "config.json").read_bytes())
    has_untied_head = config.get("tie_word_embeddings") is False
    head = network.get_output_embeddings()
    if has_untied_head and head and head.weight is network.get_input_embeddings().weight:
        return ["lm_head.weight"]
    return []
