"""The files in cluster/ and k8s/, against Ray's schema and a real Kubernetes API server."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from support.samples import FIXTURES

from dinex.workflows.job_files import load_job

ROOT = Path(__file__).parents[2]
MANIFESTS = sorted((ROOT / "k8s").glob("*.yaml"))


def read_yaml(path):
    return YAML(typ="safe", pure=True).load(path)


@pytest.mark.parametrize("name", ["aws.yaml", "on-premises.yaml"])
def test_cluster_file_matches_ray_schema_and_requires_token(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = read_yaml(ROOT / "cluster" / name)
    for role in ("head", "worker"):
        assert "RAY_AUTH_MODE=token" in config[f"{role}_start_ray_commands"][-1]
    validate_config(prepare_config(config))


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_manifest_has_gpu_autoscaling_token_auth_non_root_user_and_no_inline_secrets(path):
    spec = read_yaml(path)["spec"]
    cluster = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
    assert cluster["authOptions"]["mode"] == "token" and cluster["enableInTreeAutoscaling"]
    (workers,) = cluster["workerGroupSpecs"]
    assert workers["minReplicas"] == 0
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    for group in (cluster["headGroupSpec"], workers):
        pod = group["template"]["spec"]
        secrets = [
            variable["valueFrom"]["secretKeyRef"]
            for variable in pod["containers"][0].get("env", ())
        ]
        assert pod["securityContext"]["runAsNonRoot"]
        assert len(secrets) == ("serveConfigV2" in spec)
    if "entrypoint" in spec:
        _, _, job, *overrides = shlex.split(spec["entrypoint"])
        loaded = load_job(ROOT / job.removeprefix("/opt/dinex/"), overrides)
        assert loaded.output.startswith("s3://") and loaded.store.startswith("s3://")
        limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert (loaded.resources.workers or 1) <= limits["nvidia.com/gpu"]


def test_ray_service_embeds_gpu_serve_file_with_valid_deployment_names():
    from ray.serve.schema import ServeDeploySchema

    from dinex.serving.app import build
    from dinex.serving.config import ServeConfig

    config = read_yaml(ROOT / "serve/gpu.yaml")
    assert read_yaml(read_yaml(ROOT / "k8s/rayservice.yaml")["spec"]["serveConfigV2"]) == config
    (application_config,) = ServeDeploySchema.model_validate(config).applications
    locations = {"esnli": f"{FIXTURES}/model-format-1", "snli": f"{FIXTURES}/layers-format-2"}
    assert locations.keys() == application_config.args["models"].keys()
    app = build(ServeConfig(**application_config.args | {"models": locations}))
    models = app._bound_deployment.init_args[0]
    deployment_names = {
        replica._bound_deployment.name
        for *_, replicas in models.values()
        for replica in replicas.values()
    }
    assert {deployment.name for deployment in application_config.deployments} == deployment_names


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    definitions = os.environ.get("DINEX_TEST_CRDS")
    if not (definitions and all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl")))):
        pytest.skip("needs KubeRay's CRDs in DINEX_TEST_CRDS, and etcd, kube-apiserver and kubectl")
    directory = tmp_path_factory.mktemp("kubernetes")
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    client_port, peer_port, api_port = (listener.getsockname()[1] for listener in sockets)
    for listener in sockets:
        listener.close()
    subprocess.run(
        ["openssl", "genrsa", "-out", directory / "key"], check=True, capture_output=True
    )
    (directory / "tokens").write_text("test-token,admin,1,system:masters\n")
    client_url, peer_url = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    commands = [
        f"etcd --listen-client-urls {client_url} --advertise-client-urls {client_url} "
        f"--listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} "
        f"--initial-cluster default={peer_url}",
        f"kube-apiserver --etcd-servers {client_url} --bind-address 127.0.0.1 "
        f"--secure-port {api_port} "
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir certs "
        "--token-auth-file tokens --service-account-issuer test --service-account-key-file key "
        "--service-account-signing-key-file key --service-cluster-ip-range 10.0.0.0/24",
    ]
    process_options = {
        "cwd": directory,
        "stdout": subprocess.DEVNULL,
        "stderr": (directory / "log").open("w"),
    }
    servers = [subprocess.Popen(command.split(), **process_options) for command in commands]

    def run_kubectl(*arguments, text=None):
        connection_options = (
            f"--server https://127.0.0.1:{api_port} --token test-token --insecure-skip-tls-verify"
        )
        command = ["kubectl", *connection_options.split(), "--cache-dir", directory, *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    try:
        while run_kubectl("get", "--raw", "/readyz").returncode:
            assert all(server.poll() is None for server in servers), (directory / "log").read_text()
            time.sleep(0.5)
        run_kubectl("create", "-f", definitions).check_returncode()
        run_kubectl("wait", "--for", "condition=established", "crd", "--all").check_returncode()
        yield run_kubectl
    finally:
        for server in servers:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_api_server_accepts_manifest_and_rejects_unknown_field(kubectl, path):
    create = ("create", "--validate=strict", "-f", "-")
    rejected = kubectl(*create, text=path.read_text().replace("maxReplicas", "maxReplica"))
    assert rejected.returncode and "unknown field" in rejected.stderr
    accepted = kubectl(*create, text=path.read_text())
    assert (accepted.returncode, accepted.stderr) == (0, "")


@pytest.fixture(scope="module")
def create_restricted_pod(kubectl):
    """Return a function that creates a pod in a namespace that enforces `restricted`."""
    kubectl("create", "namespace", "restricted").check_returncode()
    label = "pod-security.kubernetes.io/enforce=restricted"
    kubectl("label", "namespace", "restricted", label).check_returncode()
    kubectl("create", "serviceaccount", "default", "-n", "restricted").check_returncode()

    def create_pod(pod_spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "test-"}}
        text = json.dumps(pod | {"spec": pod_spec})
        return kubectl("create", "--validate=strict", "-n", "restricted", "-f", "-", text=text)

    return create_pod


@pytest.mark.slow
@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_restricted_namespace_accepts_every_pod(create_restricted_pod, path):
    manifest = read_yaml(path)
    spec = manifest["spec"]
    cluster = spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec
    pods = [
        group["template"]["spec"]
        for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    ]
    # KubeRay adds the autoscaler to the head's pod, with these options.
    security_context = cluster["autoscalerOptions"]["securityContext"]
    pods[0]["containers"].append(
        {"name": "autoscaler", "image": "dinex", "securityContext": security_context}
    )
    if manifest["kind"] == "RayJob":
        pods.append(spec["submitterPodTemplate"]["spec"])
    for pod in pods:
        accepted = create_restricted_pod(pod)
        assert (accepted.returncode, accepted.stderr) == (0, "")
        assert "violates PodSecurity" in create_restricted_pod(pod | {"securityContext": {}}).stderr
