"""Servers that bind every interface or start Ray by hand, and so run in a network namespace."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.commands import (
    TRACE,
    can_isolate,
    list_external_addresses,
    start_cli,
    wrap_in_namespace,
)
from support.samples import FIXTURES

from dinex.runtime.environment import (
    create_embedded_environment,
    create_private_home,
    create_ray_directory,
)

pytestmark = pytest.mark.slow

KEY = secrets.token_hex(16)
SERVE_FILE = Path(__file__).parents[2] / "serve/cpu.yaml"


@pytest.fixture(autouse=True)
def require_namespace():
    if not (can_isolate() and all(map(shutil.which, ("strace", "curl")))) and not os.getenv("CI"):
        pytest.skip("needs strace, curl, iproute2 and permission to create a network namespace")


def run_in_namespace(process, *command, **options):
    """Run a command in the namespace of `process`."""
    user_options = ["--user", "--preserve-credentials"] if os.geteuid() else []
    nsenter_command = ["nsenter", "--target", str(process.pid), "--net", *user_options]
    return subprocess.run([*nsenter_command, *command], capture_output=True, text=True, **options)


def send_request(process, path, *options):
    result = run_in_namespace(
        process, "curl", "-s", "-w", "\n%{http_code}", f"127.0.0.1:8000{path}", *options
    )
    body, _, status = result.stdout.rpartition("\n")
    return int(status), body


def assert_requires_api_key(process):
    row = ["-d", '{"text": "I was billed twice."}', "-H", "Host: models.example"]
    for invalid_header in ("", "Bearer", f"Bearer {KEY[:-1]}", f"Basic {KEY}", "Bearer é"):
        status, body = send_request(
            process, "/v1/explain", *row, "-H", f"Authorization: {invalid_header}"
        )
        assert (status, json.loads(body)["error"]["field"]) == (401, "Authorization")
    paths = ("/metrics", "/v1/models", "/", "/healthz")
    assert [send_request(process, path)[0] for path in paths] == [401, 401, 200, 200]
    status, body = send_request(process, "/v1/explain", *row, "-H", f"Authorization: Bearer {KEY}")
    assert status == 200 and json.loads(body)["explanation"]


def test_public_server_requires_api_key_and_contacts_no_external_host(tmp_path, monkeypatch):
    monkeypatch.setenv("DINEX_API_KEY", KEY)
    arguments = ["serve", str(FIXTURES / "model-format-1"), "--host", "0.0.0.0"]
    process = start_cli(tmp_path, *arguments, wrapper=[*TRACE, "-o", "trace"])
    try:
        assert process.stdout.readline().startswith("Serving"), process.stderr.read()
        assert_requires_api_key(process)
    finally:
        psutil.Process(process.pid).children()[0].terminate()
        _, log = process.communicate(timeout=120)
    assert process.returncode == 0 and not re.search(f"INFO|WARNING|{KEY}", log), log
    assert not list_external_addresses(tmp_path / "trace")


def test_shipped_serve_file_deploys_and_requires_api_key(tmp_path):
    shutil.copytree(FIXTURES / "model-format-1", tmp_path / "runs/demo/model")
    ray_directory, bin_directory = create_ray_directory(), Path(sys.executable).parent
    variables = os.environ | create_embedded_environment() | create_private_home(ray_directory)
    head_arguments = f"start --head --block --num-cpus 2 --temp-dir {ray_directory}".split()
    options = {"cwd": tmp_path, "stdout": subprocess.DEVNULL, "start_new_session": True}
    secret = {"DINEX_API_KEY": KEY}
    head_process = subprocess.Popen(
        wrap_in_namespace([bin_directory / "ray", *head_arguments]),
        env=variables | secret,
        **options,
    )

    def run_serve(*arguments):
        return run_in_namespace(head_process, bin_directory / "serve", *arguments, env=variables)

    try:
        deadline = time.monotonic() + 240
        while (
            not list(ray_directory.glob("*/sockets/raylet"))
            or run_serve("deploy", SERVE_FILE).returncode
        ):
            assert head_process.poll() is None and time.monotonic() < deadline
            time.sleep(1)
        while send_request(head_process, "/healthz")[0] != 200:
            assert time.monotonic() < deadline, run_serve("status").stdout
            time.sleep(1)
        assert_requires_api_key(head_process)
        assert KEY not in run_serve("config").stdout
    finally:
        os.killpg(head_process.pid, signal.SIGKILL)
        head_process.wait()
        shutil.rmtree(ray_directory, ignore_errors=True)
