"""/healthz while a replica does not respond."""

import asyncio
from types import SimpleNamespace

from ray.exceptions import RayActorError

from dinex.serving.config import RequestLimits
from dinex.serving.model_client import ModelClient
from dinex.serving.readiness import ReadinessProbe


def test_busy_server_shares_one_probe_and_then_reports_its_failure():
    async def run_scenario():
        calls = []

        def call_ready():
            calls.append(asyncio.get_running_loop().create_future())
            if len(calls) == 1:
                calls[0].set_result(True)
            return calls[-1]

        handles = {"layers": SimpleNamespace(is_ready=SimpleNamespace(remote=call_ready))}
        probe = ReadinessProbe(
            [ModelClient("model", None, "", [], handles, RequestLimits(), queued_rows=1)]
        )
        assert await probe.is_ready()
        assert await asyncio.gather(*(probe.is_ready() for _ in range(20))) == [True] * 20
        assert len(calls) == 2
        calls[1].set_exception(RayActorError())
        assert not await probe.is_ready()

    asyncio.run(run_scenario())
