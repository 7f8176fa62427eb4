"""Run a stage on workers of its own, through Ray Train or Ray Data."""

import dataclasses
from collections.abc import Generator
from dataclasses import dataclass

from dinex.runtime.cluster import Cluster
from dinex.runtime.executors.base import MapRequest, TrainRequest
from dinex.runtime.executors.ray_data import map_on_ray
from dinex.runtime.executors.ray_train import train_on_ray
from dinex.runtime.resources import WorkerAllocation
from dinex.runtime.watchdog import start_watchdog_actor


@dataclass(frozen=True)
class RayExecutor:
    """Starts the workers of `allocation` on `cluster` for each request."""

    cluster: Cluster
    allocation: WorkerAllocation
    stall_timeout_seconds: float

    def run_training(self, request: TrainRequest) -> None:
        allocation, cluster = self._prepare_cluster(self.allocation.worker_count), self.cluster
        with cluster.track_stage(), start_watchdog_actor(self.stall_timeout_seconds) as watchdog:
            train_on_ray(request, allocation, watchdog, cluster.temporary_directory)

    def map_shards(self, request: MapRequest) -> Generator[str]:
        # The other actors are pending, so an autoscaler adds nodes for them.
        allocation, cluster = self._prepare_cluster(1), self.cluster
        with cluster.track_stage(), start_watchdog_actor(self.stall_timeout_seconds) as watchdog:
            yield from map_on_ray(request, allocation, watchdog)

    def _prepare_cluster(self, min_worker_count: int) -> WorkerAllocation:
        self.cluster.actor_pool.terminate_idle_actors()
        min_allocation = dataclasses.replace(self.allocation, worker_count=min_worker_count)
        cpu_count = self.cluster.wait_for_workers(min_allocation).cpu_count
        return dataclasses.replace(self.allocation, cpu_count=cpu_count)
