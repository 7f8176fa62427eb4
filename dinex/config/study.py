"""The schema of a study file, and the job variants that it expands to."""

from dataclasses import dataclass, field
from typing import Any, Literal

from dinex.config.job import JobConfig
from dinex.engines.config import LanguageModelConfig
from dinex.errors import InputError
from dinex.storage.filesystem import has_secret
from dinex.training.config import TrainingConfig


@dataclass(frozen=True)
class FaithfulnessConfig:
    """The faithfulness evaluation. `training` applies to the simulator."""

    rows: int = field(default=2000, metadata={"ge": 1, "le": 50_000})
    """The maximum number of rows to evaluate. A larger split is sampled."""
    simulator: str | None = "sentence-transformers/all-MiniLM-L6-v2"
    """The encoder that measures simulatability, or None to skip that metric."""
    training: TrainingConfig = TrainingConfig(epochs=1, learning_rate=None)


@dataclass(frozen=True)
class StudyModelConfig(LanguageModelConfig):
    """A language model, and the number of test `rows` that it evaluates."""

    rows: int = field(default=500, metadata={"ge": 1, "le": 50_000})
    max_new_tokens: int | None = field(default=None, metadata={"ge": 1})
    """None selects the default, which differs between the judge and the reader."""


@dataclass(frozen=True)
class JudgeConfig(StudyModelConfig):
    """The language-model judge, which compares the explanations of `pairs` of variants."""

    pairs: tuple[tuple[str, str], ...] = ()
    sheet_rows: int = field(default=50, metadata={"ge": 1})
    sheets: tuple[str, ...] = ()
    """Completed annotation files, in addition to the one in the output directory."""


@dataclass(frozen=True)
class ReaderConfig(StudyModelConfig):
    """The language-model reader, which is given the explanations of `variants`."""

    variants: tuple[str, ...] = ()


@dataclass(frozen=True)
class StudyFaithfulnessConfig(FaithfulnessConfig):
    """The faithfulness evaluation of the listed `variants`."""

    variants: tuple[str, ...] = ()


@dataclass(frozen=True)
class TrialFilter:
    """Restricts a study to these `jobs` and `variants`. An empty tuple selects all."""

    jobs: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()


@dataclass(frozen=True)
class StudyConfig:
    """A study file: a grid of `jobs`, `variants` and `seeds`. `settings` apply to every job."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    output: str = field(default="", metadata={"min_length": 1})
    jobs: dict[str, str | dict[str, Any]] = field(default_factory=dict)
    """Each value is a job file's path, or a mapping with that path in `file` and job keys."""
    settings: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """Each value has job keys, and may override `seeds` and `jobs`."""
    seeds: tuple[int, ...] = field(default=(0,), metadata={"min_length": 1})
    baselines: tuple[str, ...] = ()
    average: tuple[str, ...] = ()
    split: Literal["test", "validation"] = "test"
    at_once: int | None = field(default=None, metadata={"ge": 1})
    only: TrialFilter = TrialFilter()
    faithfulness: StudyFaithfulnessConfig = StudyFaithfulnessConfig()
    judge: JudgeConfig = JudgeConfig()
    reader: ReaderConfig = ReaderConfig()

    def __post_init__(self) -> None:
        if any(map(has_secret, (self.output, *self.judge.sheets))):
            raise InputError("a location must contain no password")


@dataclass(frozen=True)
class JobVariant:
    """The job called `name`, resolved with the keys of `variant`, to run with each of `seeds`."""

    name: str
    variant: str
    job: JobConfig
    seeds: tuple[int, ...]


@dataclass(frozen=True)
class Study:
    """A validated study file, and the job variants that its filter selects."""

    config: StudyConfig
    job_variants: tuple[JobVariant, ...]
