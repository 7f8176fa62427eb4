"""Generation by CTranslate2 on a CPU."""

import ctypes
from pathlib import Path
from typing import Any

import ctranslate2
import torch

from dinex.engines.base import TOP_P, Sampling
from dinex.engines.local_engine import GeneratedIds, LocalEngine
from dinex.errors import InputError, RunError
from dinex.hashing import compute_hash, hash_directory
from dinex.heartbeat import mark_progress
from dinex.models.pretrained import silence_transformers
from dinex.storage.local_cache import get_cached_directory

BATCH_ROWS = 64
_COMPUTE_TYPES = {"fp32": "float32", "int8": "int8"}
_CHECK_PROMPTS = (
    "Why do wet clothes dry faster in the sun?",
    "Name an animal that lives in the sea.",
)
_CHECK_TOKEN_COUNT = 6
_OMP_PAUSE_SOFT = 1
# The mean log-probability error that rounding can cause. A faulty conversion far exceeds it.
_MAX_MEAN_ERROR = {"fp32": 0.01, "int8": 1.0}


class CTranslate2Engine(LocalEngine):
    """Runs the model in `model_directory` in `precision`, from a locally cached conversion."""

    def __init__(self, model_directory: Path, precision: str) -> None:
        super().__init__(model_directory)
        self._precision = precision
        self._model: Any = None
        key = compute_hash(hash_directory(model_directory), precision, ctranslate2.__version__)
        converted_directory = get_cached_directory(
            "ctranslate2",
            key,
            lambda staging_path: self._convert_model(model_directory, staging_path),
        )
        if self._model is None:
            self._load_model(converted_directory)

    def _generate_ids(
        self,
        prefix: list[int],
        prompts: list[list[int]],
        max_new_tokens: int,
        sampling: Sampling | None,
    ) -> list[GeneratedIds]:
        _release_torch_threads()
        options = {
            "max_batch_size": BATCH_ROWS,
            "beam_size": 1,
            # A top-k of 1 is greedy, and 0 is the full vocabulary.
            "sampling_topk": 0 if sampling else 1,
            "sampling_topp": TOP_P if sampling else 1,
            "sampling_temperature": sampling.temperature if sampling else 1,
            "callback": mark_progress,
            "end_token": self.codec.end_ids,
            "return_end_token": True,
        }
        tokens = [self._convert_to_tokens(ids) for ids in prompts]
        if self.codec.is_encoder_decoder:
            results = self._model.translate_batch(
                tokens,
                max_input_length=0,
                min_decoding_length=0,
                max_decoding_length=max_new_tokens,
                **options,
            )
            convert_to_ids = self.codec.tokenizer.pretrained.convert_tokens_to_ids
            return [GeneratedIds(convert_to_ids(result.hypotheses[0])) for result in results]
        results = self._model.generate_batch(
            tokens,
            static_prompt=self._convert_to_tokens(prefix),
            include_prompt_in_result=False,
            max_length=max_new_tokens,
            **options,
        )
        return [GeneratedIds(result.sequences_ids[0]) for result in results]

    def _convert_to_tokens(self, ids: list[int]) -> list[str]:
        return list(self.codec.tokenizer.pretrained.convert_ids_to_tokens(ids))

    def _load_model(self, converted_directory: Path) -> None:
        model_class = (
            ctranslate2.Translator if self.codec.is_encoder_decoder else ctranslate2.Generator
        )
        self._model = model_class(
            str(converted_directory),
            compute_type=_COMPUTE_TYPES[self._precision],
            intra_threads=torch.get_num_threads(),
        )

    def _convert_model(self, model_directory: Path, staging_path: Path) -> None:
        try:
            with silence_transformers():
                converter = ctranslate2.converters.TransformersConverter(str(model_directory))
                converter.convert(str(staging_path), quantization=_COMPUTE_TYPES[self._precision])
        except ValueError as error:
            cause = str(error).split("(")[0].strip()
            raise InputError(
                f"{model_directory}: {cause}; use the engine 'transformers'"
            ) from error
        self._load_model(staging_path)
        self._check_against_reference(model_directory)

    def _check_against_reference(self, model_directory: Path) -> None:
        """Raise RunError if the conversion's log-probabilities differ from those of transformers.

        A conversion can succeed and still be wrong, so this runs before it is cached. Loading the
        reference also rejects missing tensors, which the converter initializes randomly.
        """
        from dinex.engines.transformers_engine import TransformersEngine

        reference = TransformersEngine(model_directory, "fp32", "cpu")
        prefix, prompts = self.codec.encode_prompts(_CHECK_PROMPTS, None)
        absolute_errors = []
        for prompt in (prefix + ids for ids in prompts):
            target_ids = reference.continue_ids([prompt], _CHECK_TOKEN_COUNT)[0]
            source, target = self._convert_to_tokens(prompt), self._convert_to_tokens(target_ids)
            if self.codec.is_encoder_decoder:
                actual = self._model.score_batch([source], [target])[0].log_probs[: len(target_ids)]
            else:
                actual = self._model.score_batch([source + target])[0].log_probs[-len(target_ids) :]
            expected = reference.compute_log_probabilities(prompt, target_ids)
            for actual_value, expected_value in zip(actual, expected, strict=True):
                absolute_errors.append(abs(actual_value - expected_value))
        # The negated comparison also rejects NaN.
        if not sum(absolute_errors) / len(absolute_errors) <= _MAX_MEAN_ERROR[self._precision]:
            raise RunError(
                f"CTranslate2's {self._precision} conversion of {model_directory} disagrees with "
                "the original model; use the engine 'transformers'"
            )


def _release_torch_threads() -> None:
    """Terminate torch's OpenMP threads, which it recreates when it next needs them.

    With more threads than cores, even idle ones, OpenMP sleeps at each barrier instead of spinning.
    Not every build has OpenMP.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)
