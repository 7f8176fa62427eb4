"""Request workers from a cluster, and learn from Ray's autoscaler when it cannot provide them.

No open-source autoscaler reports its node types or limits, so a request is the only way to ask.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

from dinex.errors import RunError
from dinex.runtime.resources import WorkerAllocation

log = logging.getLogger(__name__)

_POLL_SECONDS, _LOG_DELAY_SECONDS = 1, 5
# The autoscaler's view of the nodes lags, so one report that a request is infeasible can be stale.
_MIN_INFEASIBLE_SECONDS = 8


def is_autoscaling() -> bool:
    """Whether the connected cluster runs autoscaler v2, as `ray up` and the manifests start it."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return bool(is_autoscaler_v2(fetch_from_server=True))


def request_workers(
    allocation: WorkerAllocation,
    timeout_seconds: float,
    has_running_stage: Callable[[], bool],
    *,
    waits_if_busy: bool = True,
) -> bool:
    """Return True once the cluster has room for `allocation`, and False if it never will.

    With `waits_if_busy`, a request that does not fit beside other work is waited for. Raises
    RunError after `timeout_seconds`, excluding any time in which this job `has_running_stage`.
    """
    from ray.util import placement_group, remove_placement_group

    bundle = {"CPU": allocation.cpu_count, "GPU": allocation.gpu_count}
    group = placement_group([bundle] * allocation.worker_count)
    start_time = last_feasible_time = time.monotonic()
    deadline, is_logged = start_time + timeout_seconds, False
    try:
        while not group.wait(min(_POLL_SECONDS, timeout_seconds)):
            now = time.monotonic()
            if not _is_reported_infeasible(group) or (waits_if_busy and _is_cluster_busy()):
                last_feasible_time = now
            elif now - last_feasible_time > _MIN_INFEASIBLE_SECONDS:
                return False
            if has_running_stage():
                deadline = now + timeout_seconds
            if now > deadline:
                raise RunError(
                    f"the cluster did not provision {allocation.describe_workers()} within "
                    f"resources.wait ({timeout_seconds:g} s)"
                )
            if not is_logged and now - start_time > _LOG_DELAY_SECONDS:
                log.info("Waiting for the cluster to provision %s", allocation.describe_workers())
                is_logged = True
        return True
    finally:
        remove_placement_group(group)


def _is_reported_infeasible(group: Any) -> bool:
    """Whether `group` fits no set of nodes that the autoscaler may add to those in use."""
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    if not is_autoscaling():
        return False
    # `ray.autoscaler.v2.sdk.get_cluster_status` parses this reply, but drops these requests.
    reply = autoscaler_pb2.GetClusterStatusReply()  # type: ignore[attr-defined]
    gcs_client = internal_kv_get_gcs_client()  # type: ignore[no-untyped-call]
    reply.ParseFromString(gcs_client.get_cluster_status())
    requests = reply.autoscaling_state.infeasible_gang_resource_requests
    return any(group.id.hex() in request.details for request in requests)


def _is_cluster_busy() -> bool:
    import ray

    totals, available = ray.cluster_resources(), ray.available_resources()
    return any(available.get(name, 0) < totals.get(name, 0) for name in ("CPU", "GPU"))
