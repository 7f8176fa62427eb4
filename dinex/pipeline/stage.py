"""A node of a job's dependency graph."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from dinex.models.sources import ModelSource
from dinex.pipeline.context import RunContext
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.storage.store import Artifact


class Stage(ABC):
    """Computes `artifact` from the artifacts of its `dependencies`.

    Constructing a stage computes its key and does no other work. `title` and `size_description`
    appear in the log and in a dry run.
    """

    def __init__(
        self,
        context: RunContext,
        title: str,
        size_description: str,
        artifact: Artifact,
        dependencies: Sequence[Stage] = (),
    ) -> None:
        self.context = context
        self.title = context.title_prefix + title
        self.size_description = size_description
        self.artifact = artifact
        self.dependencies = dependencies

    @property
    def work_id(self) -> Hashable:
        """Equal for stages of different trials that a dry run lists as one."""
        return self.artifact.path, self.size_description

    def is_cached(self) -> bool:
        return self.artifact.is_complete

    def validate_inputs(self) -> None:  # noqa: B027
        """Raise InputError for anything that would fail later. It precedes all stages' work."""

    def describe_resources(self) -> str:
        """Return the workers and memory that a dry run shows."""
        return "the driver alone"

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        """Return the models to download, or to find on every node, before any stage runs."""
        return ()

    def list_local_directories(self) -> Sequence[str]:
        """Return any other directories of this machine that the workers read."""
        return ()

    def compute_max_concurrency(self, dispatcher: Dispatcher) -> int:
        """Return how many stages like this one fit in the resources of `dispatcher` together."""
        return 1

    @abstractmethod
    def compute_artifact(self, dispatcher: Dispatcher) -> None:
        """Do the work, in the driver or through `dispatcher`. The dependencies are complete."""
