"""The `teacher` section of a job."""

from dataclasses import dataclass, field
from typing import Any

from dinex.data.normalization import normalize_label
from dinex.data.parsing.records import convert_to_text
from dinex.data.schema import Task
from dinex.engines.config import LanguageModelConfig
from dinex.errors import InputError


@dataclass(frozen=True)
class TeacherConfig(LanguageModelConfig):
    """The teacher model, and what it is told about the task."""

    labels: dict[Any, Any] | list[Any] | None = field(default=None, hash=False)
    """Label names, or a mapping of names to descriptions. They extend the data's own labels."""
    instruction: str | None = field(default=None, metadata={"min_length": 1})
    """A description of the task, which precedes each row."""
    max_new_tokens: int = field(default=96, metadata={"ge": 1})
    attempts: int = field(default=3, metadata={"ge": 1, "le": 8})
    """The maximum number of explanations for one row, including the first."""
    limit: int | None = field(default=None, metadata={"ge": 1})
    """In a training job, the maximum number of labelled training rows to explain."""

    def __post_init__(self) -> None:
        if self.labels is None:
            return
        if isinstance(self.labels, dict):
            pairs = list(self.labels.items())
        else:
            pairs = [(name, None) for name in self.labels]
        # YAML reads names such as 1 and true as numbers and booleans.
        descriptions = {
            convert_to_text(name, "labels"): convert_to_text(description, "labels")
            for name, description in pairs
        }
        if "" in descriptions or len(set(map(normalize_label, descriptions))) < len(pairs):
            raise InputError("labels must have distinct, non-empty names")
        object.__setattr__(self, "labels", descriptions)

    @property
    def descriptions(self) -> dict[str, str]:
        """Map each name in `labels` to its description, which may be empty."""
        return dict(self.labels or {})

    def get_descriptions(self, task: Task) -> dict[str, str]:
        """Return the description of each label of `task`, whose spelling is the data's."""
        texts = {normalize_label(name): text for name, text in self.descriptions.items()}
        return {label: texts.get(normalize_label(label), "") for label in task.labels}

    @property
    def is_enabled(self) -> bool:
        """Whether a training job has a teacher, which setting any of these keys gives it."""
        return self != TeacherConfig()
