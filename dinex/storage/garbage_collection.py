"""Record artifact usage, list artifacts, and remove those that no running job has pinned."""

import itertools
import posixpath
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pyarrow import fs

from dinex.errors import InputError
from dinex.storage.filesystem import path_exists, remove_path
from dinex.storage.leases import acquire_lease
from dinex.storage.store import LOCKS, Artifact, ArtifactStore

_RUN_LEASES_DIRECTORY = ".running"
_COLLECTOR_LEASES_DIRECTORY = ".cleaning"
_LAST_USE_DIRECTORY = ".used"
_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class ArtifactUsage:
    """An artifact's size in bytes, its last use in Unix time, and whether a run has pinned it."""

    name: str
    size: int
    last_use: float
    is_pinned: bool

    @property
    def idle_days(self) -> float:
        return max(0.0, time.time() - self.last_use) / _DAY_SECONDS


@contextmanager
def pin_artifacts(store: ArtifactStore) -> Iterator[None]:
    """Protect the artifacts that `store` has referenced so far from garbage collection.

    The pin lasts until the block exits. Corrupt or outdated artifacts are emptied first.
    """
    filesystem, names = store.filesystem, sorted(store.referenced_artifacts)
    with acquire_lease(
        filesystem, f"{store.artifacts_path}/{_RUN_LEASES_DIRECTORY}", names
    ) as lease:
        # Runs and collectors both write their lease before they list the other's, so at least one
        # of them detects the other.
        while lease.read_active_leases(f"{store.artifacts_path}/{_COLLECTOR_LEASES_DIRECTORY}"):
            time.sleep(0.5)
        try:
            store.discard_invalid_artifacts()
            yield
        finally:
            with suppress(OSError):
                last_use_path = f"{store.artifacts_path}/{_LAST_USE_DIRECTORY}"
                filesystem.create_dir(last_use_path)
                for name in names:
                    filesystem.open_output_stream(f"{last_use_path}/{name}").close()


def collect_garbage(
    store: ArtifactStore, should_remove: Callable[[ArtifactUsage], bool]
) -> tuple[list[ArtifactUsage], list[ArtifactUsage]]:
    """Remove each unpinned artifact for which `should_remove` returns True.

    Return the kept artifacts and the removed ones, each in descending order of size.
    """
    filesystem = store.filesystem
    if not path_exists(filesystem, store.artifacts_path):
        raise InputError(f"there is no store at {store.root}")
    kept, removed = [], []
    with acquire_lease(
        filesystem, f"{store.artifacts_path}/{_COLLECTOR_LEASES_DIRECTORY}"
    ) as lease:
        run_leases = lease.read_active_leases(f"{store.artifacts_path}/{_RUN_LEASES_DIRECTORY}")
        pinned_names = set(itertools.chain(*run_leases))
        for usage in sorted(_list_usages(store, pinned_names), key=lambda usage: -usage.size):
            if usage.is_pinned or not should_remove(usage):
                kept.append(usage)
                continue
            Artifact(filesystem, f"{store.artifacts_path}/{usage.name}", "").remove_all()
            for directory in (_LAST_USE_DIRECTORY, LOCKS):
                remove_path(filesystem, f"{store.artifacts_path}/{directory}/{usage.name}")
            removed.append(usage)
    return kept, removed


def format_usage_table(kept: list[ArtifactUsage], removed: list[ArtifactUsage]) -> str:
    """Format the result of `collect_garbage` as the table that `dinex store` prints."""
    lines = [f"{'Size':>10}  {'Last use':<16}  Stage"]
    table_rows = [(usage, "in use" if usage.is_pinned else "") for usage in kept]
    table_rows += [(usage, "removed") for usage in removed]
    for usage, note in table_rows:
        last_use = time.strftime("%Y-%m-%d %H:%M", time.localtime(usage.last_use))
        size = _format_megabytes(usage.size)
        lines.append(f"{size:>10}  {last_use}  {usage.name}  {note}".rstrip())
    for usages, status in ((removed, "removed"), (kept, "in the store")):
        if usages or usages is kept:
            size = _format_megabytes(sum(usage.size for usage in usages))
            noun = "stage" if len(usages) == 1 else "stages"
            lines.append(f"{size:>10}  {status}, in {len(usages):,} {noun}")
    return "\n".join(lines)


def _list_usages(store: ArtifactStore, pinned_names: set[str]) -> list[ArtifactUsage]:
    sizes, last_use_times = defaultdict[str, int](int), defaultdict[str, float](float)
    selector = fs.FileSelector(store.artifacts_path, recursive=True)
    for info in store.filesystem.get_file_info(selector):
        name = posixpath.relpath(info.path, store.artifacts_path).partition("/")[0]
        if info.is_file and name == _LAST_USE_DIRECTORY:
            last_use_times[info.base_name] = max(
                last_use_times[info.base_name], info.mtime_ns / 1e9
            )
        # Only directories named like an artifact are listed, so no other can be removed.
        elif info.is_file and ArtifactStore.is_artifact_name(name):
            sizes[name] += info.size
            last_use_times[name] = max(last_use_times[name], info.mtime_ns / 1e9)
    return [
        ArtifactUsage(name, size, last_use_times[name], name in pinned_names)
        for name, size in sizes.items()
    ]


def _format_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
