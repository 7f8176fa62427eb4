"""The model directory's manifest: everything except the weights that determines a prediction."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dinex.data.schema import Task
from dinex.errors import InputError
from dinex.hashing import hash_file
from dinex.models.config import (
    Calibration,
    FewShotPrompt,
    GeneratorConfig,
    LayerAttentionConfig,
    PredictorConfig,
)
from dinex.models.preprocessing.prompts import get_generator_labels

FORMAT_VERSION = 4
MANIFEST_FILE, MODEL_CARD_FILE = "dinex.json", "README.md"
PREDICTOR_DIRECTORY, CHECKER_DIRECTORY, LAYERS_DIRECTORY = "predictor", "checker", "layers"

ModelKind = Literal["explain", "interpret"]


@dataclass(frozen=True)
class Manifest:
    """The content of dinex.json. It has either `layers`, or `predictor` and maybe `generator`.

    `columns` is the column mapping of the training data.
    """

    task: Task
    columns: dict[str, str]
    predictor: PredictorConfig | None = None
    generator: GeneratorConfig | None = None
    generation_precision: str = "fp32"
    layers: LayerAttentionConfig | None = None
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file, by relative path. Empty in format 1."""
    prompts: tuple[FewShotPrompt, ...] = ()
    """A prompted generator's, for each attempt."""
    endpoint: dict[str, Any] | None = None
    """A remote generator's `model`, and the job's `generator.endpoint`, which holds no key."""
    checker: PredictorConfig | None = None
    """The model that checks explanations, for a predictor that cannot."""
    check_attempts: int = 0
    """The number of explanations that may be generated and checked for one row."""
    calibration: Calibration = Calibration()

    @property
    def kind(self) -> ModelKind:
        return "interpret" if self.layers else "explain"

    def get_network_directories(self) -> list[str]:
        """Return the names of the subdirectories that contain networks."""
        if self.layers:
            return [LAYERS_DIRECTORY]
        checker_names = [CHECKER_DIRECTORY] if self.checker else []
        return [PREDICTOR_DIRECTORY, *self.get_generator_directories(), *checker_names]

    def get_generator_directories(self) -> list[str]:
        """Return the names of the subdirectories that contain generators."""
        if not self.generator or self.endpoint:
            return []
        return list(get_generator_labels(self.task, self.generator))

    def compute_file_hashes(self, directory: Path) -> dict[str, str]:
        """Hash the network files in `directory`, except hidden ones, which file managers create."""
        paths = (
            path
            for subdirectory in self.get_network_directories()
            for path in sorted((directory / subdirectory).glob("[!.]*.*"))
        )
        return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}

    def save_manifest(self, directory: Path) -> None:
        """Write dinex.json to `directory`, with the current hashes of its network files."""
        content = {
            "format": FORMAT_VERSION,
            **dataclasses.asdict(self),
            "files": self.compute_file_hashes(directory),
        }
        (directory / MANIFEST_FILE).write_text(
            json.dumps(content, indent=2) + "\n", encoding="utf-8"
        )

    @classmethod
    def load(cls, directory: Path) -> Manifest:
        """Read dinex.json in `directory`. Raises InputError if it is missing, corrupt or newer."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            nested_directory = directory / "model"
            hint = (
                f"; try {nested_directory}" if (nested_directory / MANIFEST_FILE).is_file() else ""
            )
            raise InputError(
                f"{directory} is not a model directory: it has no {MANIFEST_FILE}{hint}"
            )
        try:
            content = json.loads(path.read_bytes())
            if content["format"] <= FORMAT_VERSION:
                return cls._from_dict(content)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is corrupt: {error!r}") from error
        raise InputError(
            f"{directory} has format {content['format']}, and this dinex reads up to "
            f"{FORMAT_VERSION}; upgrade dinex"
        )

    @classmethod
    def _from_dict(cls, content: dict[str, Any]) -> Manifest:
        task, generator, layers = content["task"], content["generator"], content.get("layers")
        return cls(
            Task(tuple(task["fields"]), tuple(task["labels"])),
            dict(content["columns"]),
            None if layers else PredictorConfig(**content["predictor"]),
            GeneratorConfig(**generator) if generator else None,
            content["generation_precision"],
            LayerAttentionConfig(**layers) if layers else None,
            dict(content.get("files", {})),
            tuple(
                FewShotPrompt(
                    prompt["instruction"],
                    tuple(map(tuple, prompt["demonstrations"])),
                    tuple(prompt["common_phrases"]),
                )
                for prompt in content.get("prompts", ())
            ),
            content.get("endpoint"),
            PredictorConfig(**content["checker"]) if content.get("checker") else None,
            content.get("check_attempts", 0),
            Calibration(**content.get("calibration", {})),
        )
