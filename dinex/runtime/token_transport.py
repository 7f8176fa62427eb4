"""Reject a cluster address to which Ray would send the cluster's token in clear text."""

import os
from urllib.parse import SplitResult, urlsplit

from dinex.errors import InputError
from dinex.runtime.environment import is_loopback

OPT_IN_VARIABLE = "DINEX_ALLOW_CLEARTEXT_TOKEN"


def validate_dashboard_url(address: str) -> SplitResult:
    """Parse the `--address` of `dinex submit`. This opens no connection and resolves no name."""
    url = _parse_url(address)
    if url is None or url.scheme not in ("http", "https"):
        raise InputError(
            "--address is the URL of Ray's dashboard, such as http://127.0.0.1:8265 or https://HOST"
        )
    if url.scheme == "http" and not is_loopback(url.hostname):
        _require_opt_in(
            f"http://{url.netloc}",
            "use https://, or a tunnel to 127.0.0.1 (ray dashboard, kubectl port-forward, ssh -L)",
        )
    return url


def validate_gcs_address(address: str) -> None:
    """Check the `--address` that `ray.init` is given. This opens no connection."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address in ("auto", "local"):
        return
    url = None if "://" in address else _parse_url(f"//{address}")
    if url is None:
        raise InputError(
            "--address is auto, or the HOST:PORT of the head of a cluster that this machine is "
            "part of; to reach a cluster by its dashboard's URL, use dinex submit"
        )
    has_tls = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    if not (is_loopback(url.hostname) or has_tls or _is_cluster_node()):
        _require_opt_in(address, "this machine runs no node of a cluster, so use dinex submit")


def _parse_url(address: str) -> SplitResult | None:
    """Return None for a URL with no host, an invalid port or credentials."""
    try:
        url = urlsplit(address)
        is_valid = url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        return None
    return url if is_valid else None


def _is_cluster_node() -> bool:
    """Whether a raylet on this machine already sends its token over the network."""
    # Ray has no public API to query this without connecting.
    from ray._private.services import find_gcs_addresses

    addresses = find_gcs_addresses()  # type: ignore[no-untyped-call]
    return any(not is_loopback(urlsplit(f"//{address}").hostname) for address in addresses)


def _require_opt_in(address: str, advice: str) -> None:
    sends_no_token = os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled"
    if not sends_no_token and os.environ.get(OPT_IN_VARIABLE) != "1":
        raise InputError(
            f"--address {address} would send the cluster's token in clear text; {advice}. "
            f"On a network that you trust, set {OPT_IN_VARIABLE}=1"
        )
