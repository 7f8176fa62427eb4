"""Run one training function on every worker of a Ray Train group."""

import logging
import time
import uuid
from pathlib import Path
from typing import Any

from dinex.runtime.executors.base import TRAINING_FAILURE, TrainRequest
from dinex.runtime.failures import capture_error, create_worker_error
from dinex.runtime.resources import WorkerAllocation
from dinex.runtime.threads import start_daemon_task
from dinex.runtime.watchdog import LOADING_TIMEOUT_SECONDS, StatusReporter, WorkerStatus
from dinex.training.context import WorkerContext

_POLL_SECONDS = 0.25


def train_on_ray(
    request: TrainRequest, allocation: WorkerAllocation, watchdog: Any, ray_directory: Path | None
) -> None:
    """Block until training ends. `ray_directory` is an embedded Ray's, and None on a cluster."""
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    from dinex.runtime.executors.file_rendezvous import FileRendezvous

    logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    # Ray Train would resume an earlier run of the same name.
    run_name, artifact = f"ray-{uuid.uuid4().hex}", request.artifact
    # The other ranks wait in a collective while rank 0 uploads a checkpoint.
    rendezvous = TorchConfig(timeout_s=LOADING_TIMEOUT_SECONDS)
    if ray_directory:
        rendezvous = FileRendezvous(
            init_method=(ray_directory / run_name).as_uri(), timeout_s=LOADING_TIMEOUT_SECONDS
        )
    trainer = TorchTrainer(
        _run_worker,
        torch_config=rendezvous,
        train_loop_config={
            "function": ray.put(request.function),
            "watchdog": watchdog,
            "thread_count": allocation.cpu_count,
            "memory": request.memory,
        },
        scaling_config=ScalingConfig(
            num_workers=allocation.worker_count,
            use_gpu=bool(allocation.gpu_count),
            resources_per_worker={"CPU": allocation.cpu_count, "GPU": allocation.gpu_count},
        ),
        run_config=RunConfig(
            run_name, storage_path=artifact.path, storage_filesystem=artifact.filesystem
        ),
    )
    # On the main thread, Ray Train would install its own SIGINT handler.
    training = start_daemon_task(trainer.fit)
    status, is_done = WorkerStatus(), False
    while not is_done:
        time.sleep(_POLL_SECONDS)
        is_done = training.done()
        status = ray.get(watchdog.get_combined_status.remote())
        if status.progress:
            request.show_progress(status.progress)
    kill_reason = ray.get(watchdog.get_kill_reason.remote())
    artifact.get_subdirectory(run_name).remove_all()
    if error := training.exception():
        if status.error and not kill_reason:
            raise status.error
        raise create_worker_error(error, kill_reason) from error


def _run_worker(config: dict[str, Any]) -> None:
    import ray
    import torch
    from ray.train import get_context
    from ray.train.torch import get_device

    torch.set_num_threads(config["thread_count"])
    function = ray.get(config["function"])
    # Progress goes through the watchdog, since `ray.train.report` is a barrier across all ranks.
    reporter = StatusReporter(config["watchdog"])
    context = WorkerContext(
        rank=get_context().get_world_rank(),
        world_size=get_context().get_world_size(),
        device=str(get_device()),
        report_progress=reporter.set_progress,
        memory=config["memory"],
    )
    with reporter.monitor_task():
        error = capture_error(TRAINING_FAILURE, function, context)
    if error:
        reporter.send_error(error)
        raise error
