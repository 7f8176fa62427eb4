"""Run jobs on a head and two worker nodes without a shared filesystem: `make test-cluster`.

Storage is a real S3 server. This requires root, iproute2, and SeaweedFS's `weed` on the PATH.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
from support.hosts import DASHBOARD, HEAD, S3, TOKEN, Host, start_bridge, start_s3
from support.samples import create_fact_rows, read_jsonl, write_jsonl

from dinex.data.sources.registry import SPLITS, get_dataset_files
from dinex.models.sources import ModelSource
from dinex.storage.filesystem import resolve_filesystem, resolve_local_path, upload_path
from dinex.workflows.job_files import load_job

DEMO_JOB_PATH = str(Path(__file__).absolute().parents[1] / "jobs/diversify.yaml")
STORE_OVERRIDE = "store=s3://dinex/store"


def start_program(*arguments, token=TOKEN):
    """Start a program on the client host, with its output redirected to the file `log`."""
    environment = os.environ | {"DINEX_ALLOW_CLEARTEXT_TOKEN": "1"}
    if token:
        environment["RAY_AUTH_TOKEN"] = token
    program = Path(sys.executable).with_name(arguments[0])
    return subprocess.Popen(
        [program, *arguments[1:]],
        env=environment,
        stdout=(log_file := Path("log").open("w")),
        stderr=log_file,
    )


def submit_job(*arguments, **options):
    return start_program("dinex", "submit", *arguments, "--address", DASHBOARD, **options)


def read_log():
    return Path("log").read_text()


def wait_for_exit(process, status=0):
    assert process.wait(1500) == status, read_log()
    return read_log()


def wait_until(condition, process=None, timeout_seconds=900):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline and not (process and process.poll() is not None), (
            read_log()
        )
        time.sleep(0.5)


def report_success(description):
    print(f"{time.strftime('%T')} ok: {description}", flush=True)


def is_responding(url, **headers):
    try:
        return httpx2.get(url, headers=headers).status_code < 500
    except httpx2.TransportError:
        return False


def list_objects(prefix):
    from pyarrow import fs

    filesystem, path = resolve_filesystem("s3://dinex")
    file_infos = filesystem.get_file_info(fs.FileSelector(f"{path}/{prefix}", True, True))
    return [file_info.path for file_info in file_infos if file_info.is_file]


def query_dashboard(path):
    return httpx2.get(
        f"{DASHBOARD}{path}", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60
    )


def has_node_count(count):
    nodes = query_dashboard("/api/v0/nodes").json()["data"]["result"]["result"]
    return sum(node["state"] == "ALIVE" for node in nodes) == count


def check_validation_errors():
    for token in (None, "wrong"):
        process = submit_job(DEMO_JOB_PATH, STORE_OVERRIDE, "output=s3://dinex/no", token=token)
        assert "RAY_AUTH_TOKEN" in wait_for_exit(process, 2)
    assert query_dashboard("/api/jobs/").json() == []
    report_success("a job without the token is rejected")
    predictor_only = ["predictor.explanations=none", "output=s3://dinex/no"]
    assert "cannot read what the driver writes" in wait_for_exit(
        submit_job(DEMO_JOB_PATH, *predictor_only, "store=/tmp/store"), 2
    )
    report_success("a store that only the head can reach is rejected")
    assert "can give 2 CPUs" in wait_for_exit(
        submit_job(DEMO_JOB_PATH, *predictor_only, STORE_OVERRIDE, "resources.workers=3"), 2
    )
    report_success("a worker count above the cluster's capacity is rejected")
    ray_submit_command = [
        "ray",
        "job",
        "submit",
        "--address",
        DASHBOARD,
        "--working-dir",
        str(Path(DEMO_JOB_PATH).parent),
    ]
    assert "deleted with it" in wait_for_exit(
        start_program(*ray_submit_command, "--", "dinex", "run", "diversify.yaml", *predictor_only),
        1,
    )
    report_success(
        "under plain `ray job submit`, a store in the job's working directory is rejected"
    )


def check_augmentation(workers):
    upload_path(
        write_jsonl(Path("facts.jsonl"), create_fact_rows(150_000)),
        *resolve_filesystem("s3://dinex/facts.jsonl"),
    )
    Path("eda.yaml").write_text(
        "kind: augment\ndata: {train: 's3://dinex/facts.jsonl'}\n"
        "augment: {methods: [eda], eda: {ratio: null}}\noutput: s3://dinex/added.jsonl\n"
    )
    process = submit_job("eda.yaml", STORE_OVERRIDE)
    wait_until(lambda: all(host.has_worker("MapWorker") for host in workers), process)
    wait_for_exit(process)
    rows = read_jsonl(resolve_local_path("s3://dinex/added.jsonl"))
    rows += read_jsonl(resolve_local_path("s3://dinex/added.jsonl.report/rejected.jsonl"))
    assert sorted(int(row["source_id"][1:]) for row in rows) == list(range(150_000))
    report_success("an augment job ran from S3 to S3 on both workers")


def check_training(workers):
    overrides = ["output=s3://dinex/demo", "resources.workers=2", "resources.checkpoint_steps=10"]
    process = submit_job(DEMO_JOB_PATH, STORE_OVERRIDE, *overrides)
    wait_until(
        lambda: any(
            "/generator-" in key and "step-10/done" in key for key in list_objects("store")
        ),
        process,
    )
    workers[1].kill_node()
    wait_until(
        lambda: "Waiting for the cluster" in read_log().partition("Restart 1 of")[2], process
    )
    workers[1].start_node()
    print(wait_for_exit(process)[-900:])
    training_metrics = json.loads(resolve_local_path("s3://dinex/demo/metrics.json").read_text())[
        "training"
    ]
    assert {(metrics["workers"], metrics["zero"]) for metrics in training_metrics.values()} == {
        (2, 2)
    }
    assert training_metrics["generator"]["resumed_at"] == [10]
    assert not any("checkpoints" in name for name in list_objects("store"))
    report_success("the demo trained under ZeRO-2 on both workers, and resumed after one failed")

    test_path = str(get_dataset_files("demo", "test", None)[0])
    wait_for_exit(
        start_program(
            "dinex", "predict", "s3://dinex/demo/model", test_path, "--output", "here.jsonl"
        )
    )
    local_predictions, cluster_predictions = map(
        read_jsonl, (Path("here.jsonl"), resolve_local_path("s3://dinex/demo/predictions.jsonl"))
    )
    assert [
        (prediction["label"], prediction["explanation"]) for prediction in local_predictions
    ] == [(prediction["label"], prediction["explanation"]) for prediction in cluster_predictions]
    report_success("its model gives the same predictions on the client host")


def check_concurrent_stages(workers):
    for split in SPLITS:
        rows = read_jsonl(get_dataset_files("demo", split, None)[0])
        write_jsonl(Path(f"{split}.jsonl"), [row for row in rows if row["label"] < "c"])
    overrides = [f"data.{split}={split}.jsonl" for split in SPLITS]
    overrides += ["augment.methods=[]", "generator.layout=per-label", "generator.training.epochs=1"]
    wait_for_exit(
        submit_job(
            DEMO_JOB_PATH,
            STORE_OVERRIDE,
            "output=s3://dinex/two",
            "predictor.training.epochs=1",
            *overrides,
            "--detach",
        )
    )
    job_id = read_log().split()[0]
    wait_until(lambda: all(host.has_worker("RayTrainWorker") for host in workers))
    wait_until(lambda: query_dashboard(f"/api/jobs/{job_id}").json()["end_time"])
    assert query_dashboard(f"/api/jobs/{job_id}").json()["status"] == "SUCCEEDED"
    report_success("a detached job, on uploaded files, trained two generators concurrently")


def check_study(_workers):
    variants = {kind: {"predictor.kind": kind} for kind in ("bp", "eap")}
    overrides = {"predictor.explanations": "gold", "predictor.training.epochs": 1}
    study = {"jobs": {"demo": DEMO_JOB_PATH}, "settings": overrides, "variants": variants}
    Path("study.yaml").write_text(json.dumps(study))
    assert "2 run concurrently" in wait_for_exit(
        submit_job("study.yaml", STORE_OVERRIDE, "output=s3://dinex/study")
    )
    assert "| demo | eap | 1 | 24 |" in resolve_local_path("s3://dinex/study/report.md").read_text()
    report_success("a study ran its two variants concurrently")


def main():
    os.environ |= S3 | {"HOME": os.getcwd(), "XDG_CACHE_HOME": os.getcwd()}  # noqa: PTH109
    from pyarrow import fs

    server_log = Path("servers.log").open("w")  # noqa: SIM115
    Path("log").touch()
    start_bridge()
    start_s3(Path.cwd(), server_log)
    Host(HEAD, server_log)
    wait_until(
        lambda: is_responding(S3["AWS_ENDPOINT_URL"]) and is_responding(f"{DASHBOARD}/api/version")
    )
    fs.S3FileSystem(
        endpoint_override=S3["AWS_ENDPOINT_URL"], allow_bucket_creation=True
    ).create_dir("dinex")
    workers = [Host(f"10.77.0.{number}", server_log) for number in (11, 12)]
    wait_until(lambda: has_node_count(3))
    checks = {
        "validation": lambda _: check_validation_errors(),
        "augmentation": check_augmentation,
        "training": check_training,
        "concurrency": check_concurrent_stages,
        "study": check_study,
    }
    for name in sys.argv[1:] or checks:
        checks[name](workers)
    jobs = query_dashboard("/api/jobs/").text
    assert TOKEN not in jobs and S3["AWS_SECRET_ACCESS_KEY"] not in jobs
    report_success("no secret is in the jobs' metadata")


if __name__ == "__main__":
    if os.getpid() == 1:
        main()
    else:
        from huggingface_hub.constants import HF_HOME

        demo = load_job(Path(DEMO_JOB_PATH))
        for key, name in demo.get_model_names().items():
            if name and key != "augment.cr.model":
                ModelSource.from_name(name).fetch_files()
        # The child is PID 1 of its namespace, so the kernel kills every server when it exits.
        unshare_command = "unshare --net --pid --fork --kill-child --mount-proc".split()
        with tempfile.TemporaryDirectory() as temporary_directory:
            command = [*unshare_command, sys.executable, Path(__file__).absolute(), *sys.argv[1:]]
            offline_environment = os.environ | {"HF_HOME": HF_HOME, "HF_HUB_OFFLINE": "1"}
            sys.exit(
                subprocess.run(command, cwd=temporary_directory, env=offline_environment).returncode
            )
