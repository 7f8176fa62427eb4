"""Which of a worker's exceptions lead to a restart, with the libraries' real exceptions."""

import errno
import http.server
import importlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx2
import pytest

from dinex.errors import RunError, WorkerLostError
from dinex.runtime.failures import capture_error


def get_failure_class(function, *arguments):
    return type(capture_error("a worker failed", function, *arguments))


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (importlib.import_module, "no_such_package"),
        (open, "/no/such/file"),
        (int, "text"),
        (raise_error, RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")),
        (raise_error, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
        (raise_error, PermissionError(errno.EACCES, os.strerror(errno.EACCES))),
    ],
)
def test_deterministic_error_is_not_retried(function, argument):
    assert get_failure_class(function, argument) is RunError


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ECONNRESET, errno.ETIMEDOUT])
def test_transient_os_error_is_retried_even_when_wrapped(code):
    error, wrapper = OSError(code, os.strerror(code)), RuntimeError("cannot save")
    wrapper.__cause__ = error
    assert get_failure_class(raise_error, error) is WorkerLostError
    assert get_failure_class(raise_error, wrapper) is WorkerLostError


@pytest.fixture(scope="module")
def status_server():
    """The URL of a server that responds to /STATUS/... with that status."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(int(self.path.split("/")[1]))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def read_from_s3(url, status):
    from pyarrow import fs

    filesystem = fs.S3FileSystem(
        endpoint_override=url,
        region="us-east-1",
        anonymous=True,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )
    filesystem.open_input_file(f"{status}/object")


def read_from_hub(url, status):
    from huggingface_hub.utils import hf_raise_for_status

    hf_raise_for_status(httpx2.head(f"{url}/{status}/model", trust_env=False))


@pytest.mark.parametrize("read", [read_from_s3, read_from_hub])
def test_remote_storage_error_is_retried_only_if_transient(read, status_server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for status in (429, 500, 502, 503):
        assert get_failure_class(read, status_server, status) is WorkerLostError, status
    for status in (403, 404):
        assert get_failure_class(read, status_server, status) is RunError, status
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert get_failure_class(read, url, 200) is WorkerLostError


def test_loss_of_a_gloo_peer_is_retried(monkeypatch):
    import torch
    from torch.distributed import HashStore, ProcessGroupGloo

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = HashStore(), timedelta(seconds=30)
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: ProcessGroupGloo(store, rank, 2, timeout), (0, 1)))
    del groups[1]
    assert get_failure_class(lambda: groups[0].allreduce([torch.ones(1)]).wait()) is WorkerLostError
