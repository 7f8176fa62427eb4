"""Submit a working directory to a cluster through the Ray Jobs API, and stream the job's log."""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

from dinex.errors import InputError, RunError
from dinex.runtime.environment import is_loopback
from dinex.runtime.failures import summarize_error
from dinex.runtime.token_transport import validate_dashboard_url

log = logging.getLogger(__name__)

_JOB_SUBCOMMANDS = ("logs --follow", "stop")


class JobSubmission:
    """Uploads `working_directory` to the dashboard at `address`, and runs `entrypoint` in it.

    Ray's client sends the token from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token.
    """

    def __init__(self, address: str, working_directory: Path, entrypoint: str) -> None:
        url = validate_dashboard_url(address)
        if url.scheme == "http" and is_loopback(url.hostname):
            # Ray's client follows HTTP_PROXY even for loopback, which would give it the token.
            os.environ["no_proxy"] = "*"
        # In Ray's client, either variable would override `address`.
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            os.environ.pop(name, None)
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)
        logging.getLogger("ray").setLevel(logging.ERROR)
        self._address = address
        try:
            self._client: Any = JobSubmissionClient(url.geturl())
            # Send no environment variables: anyone who can list the jobs can read them.
            self.id: str = self._client.submit_job(
                entrypoint=entrypoint, runtime_env={"working_dir": str(working_directory)}
            )
        except AuthenticationError as error:
            raise InputError(
                f"the token for {address} is missing or was rejected; "
                "put the cluster's token in RAY_AUTH_TOKEN"
            ) from error
        except (OSError, RuntimeError) as error:
            # Ray's ConnectionError omits the cause, such as an untrusted certificate.
            cause = error.__context__ if isinstance(error, ConnectionError) else None
            raise RunError(
                f"cannot submit to {address}: {summarize_error(cause or error)}"
            ) from error

    def format_instructions(self) -> str:
        """Return the commands that follow and stop the job."""
        commands = (
            f"ray job {subcommand} {self.id} --address {self._address}"
            for subcommand in _JOB_SUBCOMMANDS
        )
        return "The job is still running. To follow or to stop it:\n  " + "\n  ".join(commands)

    def follow_logs(self) -> int:
        """Copy the job's log to standard error, and return its exit status."""
        import aiohttp

        try:
            asyncio.run(self._stream_log())
            while not (job := self._client.get_job_info(self.id)).status.is_terminal():
                time.sleep(1)
        except KeyboardInterrupt:
            log.info("%s", self.format_instructions())
            raise
        except (OSError, RuntimeError, aiohttp.ClientError) as error:
            raise RunError(
                f"lost the connection to {self._address}: {summarize_error(error)}\n"
                f"{self.format_instructions()}"
            ) from error
        if job.status == "SUCCEEDED":
            return 0
        # With these two exit codes, the job has already logged its error message.
        if job.driver_exit_code in (1, 2):
            return int(job.driver_exit_code)
        raise RunError(f"the job ended as {job.status}: {summarize_error(job.message or '')}")

    async def _stream_log(self) -> None:
        async for text in self._client.tail_job_logs(self.id):
            print(text, end="", file=sys.stderr, flush=True)
