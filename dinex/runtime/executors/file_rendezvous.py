"""File-based rendezvous for training workers on one machine.

torch's default TCP store listens on every interface with no authentication, and makes a reverse DNS
query for its loopback address.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from torch import distributed


@dataclass
class FileRendezvous(TorchConfig):
    """A Ray Train backend config whose `init_method` is the file:// URI of the rendezvous file."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        init_tasks = [
            worker_group.execute_single_async(
                rank,
                _init_process_group,
                backend_config.backend,
                backend_config.init_method,
                rank,
                len(worker_group),
                timedelta(seconds=backend_config.timeout_s),
            )
            for rank in range(len(worker_group))
        ]
        ray.get(init_tasks)


def _init_process_group(
    backend: str, init_method: str, rank: int, world_size: int, timeout: timedelta
) -> None:
    distributed.init_process_group(backend, init_method, timeout, rank=rank, world_size=world_size)
