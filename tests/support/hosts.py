"""Ray hosts on one bridge, each with its own network, processes, /tmp and home. Requires root.

The caller must be in a private network namespace, so that no host has an external route.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

BRIDGE_ADDRESS, HEAD = "10.77.0.1", "10.77.0.10"
DASHBOARD = f"http://{HEAD}:8265"
TOKEN = secrets.token_hex(16)
S3 = {
    "AWS_ENDPOINT_URL": f"http://{BRIDGE_ADDRESS}:8333",
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_HOST_ENVIRONMENT = S3 | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "HOME": "/tmp/home",
    "HF_HOME": HF_HOME,
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "eth0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": TOKEN,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}
# The pretrained models are read-only, as if each host's image held them.
_BOOT_SCRIPT = """set -e
mount --bind "$HF_HOME" "$HF_HOME"; mount -o remount,bind,ro "$HF_HOME"
mount -t tmpfs none /tmp; mount -t tmpfs none /dev/shm
mkdir "$HOME"; cd "$HOME"; echo '{}' > ray_bootstrap_config.yaml
echo 'hosts: files' > /tmp/nsswitch; mount --bind /tmp/nsswitch /etc/nsswitch.conf
hostname "host-${1##*.}"
printf '127.0.0.1 localhost\\n%s %s\\n' "$1" "$(hostname)" > /tmp/hosts
mount --bind /tmp/hosts /etc/hosts
until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
ip link set lo up; ip addr add "$1/24" dev eth0; ip link set eth0 up
ip route add default via "$2"
address=$1; shift 2
ray start --block --node-ip-address "$address" --object-store-memory 300000000 "$@"
"""


def run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def start_bridge():
    run_ip("link set lo up")
    run_ip("link add bridge0 type bridge")
    run_ip(f"addr add {BRIDGE_ADDRESS}/24 dev bridge0")
    run_ip("link set bridge0 up")


def start_s3(directory, log):
    """Start SeaweedFS on the bridge, with its data in `directory` and its output in `log`."""
    credentials = {"accessKey": S3["AWS_ACCESS_KEY_ID"], "secretKey": S3["AWS_SECRET_ACCESS_KEY"]}
    identity = {
        "name": "tester",
        "credentials": [credentials],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    options = (
        f"-ip={BRIDGE_ADDRESS} -dir=. -s3 -s3.config=s3.json "
        "-master.volumeSizeLimitMB=1024 -volume.max=40"
    )
    return subprocess.Popen(
        ["weed", "server", *options.split()], cwd=directory, stdout=log, stderr=log
    )


class Host:
    """A Ray node at the IP `address`, in its own namespaces, with its output in `log`."""

    def __init__(self, address, log):
        self.address, self._log = address, log
        self.start_node()

    def start_node(self):
        role_options = f"--address {HEAD}:6379 --num-cpus 1"
        if self.address == HEAD:
            role_options = f"--head --dashboard-host {HEAD} --num-cpus 0"
        unshare_command = (
            "unshare --net --mount --uts --pid --fork --kill-child --mount-proc".split()
        )
        self.process = psutil.Popen(
            [
                *unshare_command,
                "sh",
                "-c",
                _BOOT_SCRIPT,
                "sh",
                self.address,
                BRIDGE_ADDRESS,
                *role_options.split(),
            ],
            env=_HOST_ENVIRONMENT,
            stdout=self._log,
            stderr=self._log,
        )
        while not self.process.children():
            time.sleep(0.05)
        link = f"veth{self.process.pid}"
        run_ip(f"link add {link} type veth peer name eth0 netns {self.process.pid}")
        run_ip(f"link set {link} master bridge0 up")

    def kill_node(self):
        self.process.kill()
        self.process.wait()

    def has_worker(self, title):
        """Whether one of this host's Ray workers has `title` in its process title."""
        titles = {
            process.pid: process.info["cmdline"] for process in psutil.process_iter(["cmdline"])
        }
        descendants = self.process.children(recursive=True)
        return any(title in " ".join(titles.get(process.pid) or ()) for process in descendants)
