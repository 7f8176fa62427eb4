"""What every stage of a command shares."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dinex.config.job import JobConfig
from dinex.hashing import compute_hash
from dinex.models.sources import ModelSource
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore


@dataclass(frozen=True)
class RunContext:
    """The job that is being planned, its store and its cluster.

    A study copies it for each trial. The copies share both caches.
    """

    job: JobConfig
    store: ArtifactStore
    cluster: Cluster
    title_prefix: str = ""
    """Names the trial in the titles of a study's stages."""
    resolve_model: Callable[[str], ModelSource] = field(
        default_factory=lambda: functools.cache(ModelSource.from_name)
    )
    shared_values: dict[str, Any] = field(default_factory=dict)

    def get_or_create[Value](self, key: object, create_value: Callable[[], Value]) -> Value:
        """Call `create_value` once for each `key`, which is a JSON value or a dataclass."""
        key_hash = compute_hash(key)
        if key_hash not in self.shared_values:
            self.shared_values[key_hash] = create_value()
        value: Value = self.shared_values[key_hash]
        return value
