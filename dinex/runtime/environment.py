"""Environment variables that silence Ray's output and confine an embedded Ray to loopback."""

import ipaddress
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

# For every worker, embedded or not. Only the driver shows progress.
WORKER_ENVIRONMENT = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
}
# Otherwise a thread that outlives Ray, as after Ctrl-C, would start an unconfigured instance.
NO_AUTO_CONNECT_ENVIRONMENT = {"RAY_ENABLE_AUTO_CONNECT": "0"}
_LOOPBACK_INTERFACE = "lo" if os.uname().sysname == "Linux" else "lo0"
# Never set these on a multi-node cluster. Ray reads the first at import time.
_LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "VLLM_HOST_IP": "127.0.0.1",
}
# glibc otherwise returns each large tensor to the kernel, and page-faults on the next step.
NO_MALLOC_TRIM_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
# An actor runs outside the main thread, and only the main arena retains freed memory. Huge pages
# avoid most page faults.
CPU_MODEL_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Ray's socket paths add about 70 bytes to the directory's path, and may not exceed 107.
_MAX_TEMPORARY_PATH_BYTES = 20


@contextmanager
def override_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set the environment variables in `values`, and restore the previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def create_embedded_environment() -> dict[str, str]:
    """Return the variables for the driver and its child processes while an embedded Ray runs."""
    # Other local users can reach Ray's ports, so require a new token that is never written to disk.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return WORKER_ENVIRONMENT | NO_AUTO_CONNECT_ENVIRONMENT | _LOOPBACK_ENVIRONMENT | token


def is_loopback(host: str | None) -> bool:
    """Whether `host` is `localhost` or a loopback IP address. No name is resolved."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def get_submitted_address() -> str | None:
    """Return the cluster's address if Ray's Jobs API started this process, else None.

    RAY_ADDRESS alone does not imply a submitted job.
    """
    return os.environ.get("RAY_ADDRESS") if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None


def create_private_home(ray_directory: Path) -> dict[str, str]:
    """Return the variables that make `ray_directory` the HOME of Ray's processes.

    A bootstrap config file in HOME is the only way to disable Ray's cloud metadata requests.
    """
    (ray_directory / "ray_bootstrap_config.yaml").write_text("{}")
    home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    # Workers inherit that HOME, so paths under the real one are passed explicitly.
    defaults = NO_MALLOC_TRIM_ENVIRONMENT | {
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": str(cache / "huggingface"),
        "TORCH_EXTENSIONS_DIR": str(cache / "torch_extensions"),
        "PYTHONUSERBASE": str(home / ".local"),
        "AWS_CONFIG_FILE": str(home / ".aws/config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(home / ".aws/credentials"),
        "CLOUDSDK_CONFIG": str(home / ".config/gcloud"),
    }
    # Google's C++ client, which pyarrow uses, ignores CLOUDSDK_CONFIG.
    gcloud_credentials = home / ".config/gcloud/application_default_credentials.json"
    if gcloud_credentials.exists():
        defaults["GOOGLE_APPLICATION_CREDENTIALS"] = str(gcloud_credentials)
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return unset | {"HOME": str(ray_directory)}


def create_ray_directory() -> Path:
    """Create a temporary directory whose path is short enough for Ray's Unix sockets."""
    default_parent = tempfile.gettempdir()
    parent = (
        default_parent if len(os.fsencode(default_parent)) <= _MAX_TEMPORARY_PATH_BYTES else "/tmp"
    )
    return Path(tempfile.mkdtemp(prefix="dinex-", dir=parent))
