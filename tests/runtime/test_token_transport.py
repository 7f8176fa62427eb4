"""The addresses that may receive a cluster's token. All servers are loopback mocks."""

import http.server
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.commands import run_cli

from dinex.errors import InputError
from dinex.runtime.cluster import Cluster
from dinex.runtime.job_client import JobSubmission
from dinex.runtime.resources import ResourcesConfig

TOKEN = "0123456789abcdef" * 4
OPT_IN = "DINEX_ALLOW_CLEARTEXT_TOKEN"
DEMO_JOB = Path(__file__).parents[2] / "jobs/demo.yaml"


class ConnectionAttemptedError(Exception):
    pass


@pytest.fixture
def no_connections(monkeypatch):
    """Replace both of Ray's clients, so that an accepted address reaches no network."""

    def raise_attempted(*_args, **_kwargs):
        raise ConnectionAttemptedError

    monkeypatch.setattr("ray.job_submission.JobSubmissionClient", raise_attempted)
    monkeypatch.setattr("ray.init", raise_attempted)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    monkeypatch.setattr(socket, "getaddrinfo", raise_attempted)
    monkeypatch.setattr("ray._private.services.find_gcs_addresses", set)
    monkeypatch.setenv("no_proxy", "")
    for name in (OPT_IN, "RAY_AUTH_MODE", "RAY_USE_TLS", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)


def submit_directory(address):
    JobSubmission(address, Path(), "true")


def join_cluster(address):
    with Cluster(ResourcesConfig(), address) as cluster:
        cluster.connect_ray()


@pytest.mark.usefixtures("no_connections")
@pytest.mark.parametrize(
    ("connect", "address"),
    [
        (submit_directory, "http://head.invalid:8265"),
        (submit_directory, "HTTP://192.0.2.1:8265/"),
        (submit_directory, "http://[2001:db8::1]:8265"),
        (submit_directory, "http://127.0.0.1.invalid"),
        (join_cluster, "head.invalid:6379"),
    ],
)
def test_remote_cleartext_address_requires_opt_in(connect, address, monkeypatch):
    with pytest.raises(InputError, match=f"clear text.*{OPT_IN}=1"):
        connect(address)
    for name, value in ((OPT_IN, "1"), ("RAY_AUTH_MODE", "disabled")):
        with monkeypatch.context() as patch, pytest.raises(ConnectionAttemptedError):
            patch.setenv(name, value)
            connect(address)


@pytest.mark.usefixtures("no_connections")
@pytest.mark.parametrize(
    ("connect", "address"),
    [
        (submit_directory, "https://head.invalid"),
        (submit_directory, "http://localhost:8265"),
        (submit_directory, "http://[::1]:8265"),
        (join_cluster, "127.0.0.1:6379"),
        (join_cluster, "auto"),
    ],
)
def test_loopback_or_encrypted_address_is_accepted(connect, address):
    with pytest.raises(ConnectionAttemptedError):
        connect(address)


@pytest.mark.usefixtures("no_connections")
def test_cluster_node_may_join_its_head(monkeypatch):
    monkeypatch.setattr("ray._private.services.find_gcs_addresses", lambda: {"192.0.2.1:6379"})
    with pytest.raises(ConnectionAttemptedError):
        join_cluster("head.invalid:6379")


@pytest.mark.usefixtures("no_connections")
@pytest.mark.parametrize(
    ("connect", "address"),
    [
        (submit_directory, "http://[::1"),
        (submit_directory, "http://localhost:port"),
        (submit_directory, "http://user:secret@localhost"),
        (join_cluster, "ray://head.invalid:10001"),
        (join_cluster, "http://user:secret@localhost:8265"),
    ],
)
def test_malformed_address_is_rejected_without_quoting_it(connect, address):
    with pytest.raises(InputError, match="--address is") as raised:
        connect(address)
    assert "secret" not in str(raised.value)


@contextmanager
def record_authorization_headers():
    """Yield the URL of a server that returns 401, and the headers that it has received."""
    headers = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            headers.append(self.headers["Authorization"])
            self.send_error(401)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", headers
        finally:
            server.shutdown()


def run_submit(directory, url, status):
    overrides = ["store=/mnt/shared/store", "output=/mnt/shared/demo"]
    arguments = ["submit", DEMO_JOB, *overrides, "--address", url]
    return run_cli(directory, *arguments, status=status, isolated=False)


def test_submit_to_loopback_bypasses_http_proxy(tmp_path, monkeypatch):
    with (
        record_authorization_headers() as (dashboard_url, dashboard_headers),
        record_authorization_headers() as (proxy_url, proxy_headers),
    ):
        variables = {"http_proxy": proxy_url, "no_proxy": "", "NO_PROXY": ""}
        for name, value in (variables | {"RAY_AUTH_TOKEN": TOKEN}).items():
            monkeypatch.setenv(name, value)
        run_submit(tmp_path, dashboard_url, status=2)
    assert (dashboard_headers, proxy_headers) == ([f"Bearer {TOKEN}"], [])


def test_submit_reports_the_cause_of_a_failed_connection(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "*")
    with record_authorization_headers() as (url, headers):
        tls_url = url.replace("http:", "https:")
        result = run_submit(tmp_path, tls_url, status=1)
    assert "SSL" in result.stderr and not headers
