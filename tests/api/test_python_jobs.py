"""The Python API against the commands, with trackers. Each script runs in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support.commands import can_isolate, run_cli, wrap_in_namespace
from support.mock_endpoint import MockEndpoint
from support.mock_teacher import create_teacher_response, create_ticket_rows
from support.prompted_jobs import read_demo_rows
from support.samples import FIXTURES, create_fact_rows, read_jsonl, write_jsonl

import dinex

pytestmark = pytest.mark.slow

CONFIG = {
    "seed": 3,
    "predictor": {"model": str(FIXTURES / "store-v1/bert"), "explanations": "none"},
}
START_RAY = """
from pathlib import Path
import os, tempfile
from dinex.runtime.environment import create_embedded_environment, create_private_home
home = Path(tempfile.mkdtemp(dir=".")).absolute()
os.environ.update(create_embedded_environment() | create_private_home(home))
import ray
ray.init(address="local", include_dashboard=False)
"""


def run_script(directory, script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(
        wrap_in_namespace(command) if can_isolate() else command,
        cwd=directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Train on a DataFrame with both trackers, and return the directory and the script's output."""
    directory = tmp_path_factory.mktemp("python")
    # Only a training file's label may have this name, so the model must save it.
    rows = [{"Message": row["text"], "Category": row["label"]} for row in read_demo_rows("train")]
    write_jsonl(directory / "rows.jsonl", rows)
    script = f"""
        import json, logging, os, signal, sys
        import pandas as pd
        import dinex

        def get_state():
            return dict(os.environ), signal.getsignal(signal.SIGINT), list(logging.root.handlers)

        frame = pd.read_json("rows.jsonl", lines=True, dtype=False)
        dinex.load({str(FIXTURES / "model-format-1")!r})
        before = get_state()
        config = {CONFIG} | {{"tracking.report_to": ["mlflow", "wandb"]}}
        model = dinex.train(frame, output="python", config=config)
        metrics = dinex.evaluate(model, frame)
        assert get_state() == before and "ray" not in sys.modules
        print(json.dumps([model.hash, metrics["rows"]]))
    """
    environment = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "HOME": str(directory),
    }
    return directory, run_script(directory, script, **environment)


def test_python_and_the_command_give_the_same_model(trained):
    directory, result = trained
    (directory / "job.yaml").write_text(json.dumps(CONFIG | {"data": {"train": "rows.jsonl"}}))
    run_cli(directory, "run", "job.yaml", "output=command", "store=another-store")
    model_hash = dinex.load(directory / "command/model").hash
    assert json.loads(result.stdout) == [model_hash, len(read_demo_rows("train"))]
    assert "Train the predictor" in result.stderr and "Accuracy" in result.stderr


def read_metrics(directory):
    return json.loads((directory / "python/metrics.json").read_text())


def test_mlflow_has_the_parameters_steps_metrics_and_report(trained, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    directory, metrics = trained[0], read_metrics(trained[0])
    client = MlflowClient(f"sqlite:///{directory}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("dinex").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params["seed"]) == (
        "FINISHED",
        "python",
        "3",
    )
    assert run.data.metrics["accuracy"] == metrics["accuracy"]
    losses = {point["step"]: point["loss"] for point in metrics["training"]["predictor"]["curve"]}
    history = client.get_metric_history(run.info.run_id, "predictor/loss")
    assert history and all(point.value == losses[point.step] for point in history)
    assert [artifact.path for artifact in client.list_artifacts(run.info.run_id)] == ["report.html"]


def test_wandb_has_the_parameters_steps_metrics_and_report(trained):
    from wandb.proto.wandb_internal_pb2 import Record

    directory = trained[0]
    (path,) = directory.glob("wandb/offline-run-*/run-*.wandb")
    records = list(map(Record.FromString, iter_log_records(path.read_bytes())))
    values = {}
    for record in records:
        for item in (*record.run.config.update, *record.history.item):
            values[item.key or ".".join(item.nested_key)] = json.loads(item.value_json)
    metrics = read_metrics(directory)
    assert (values["seed"], values["accuracy"]) == (3, metrics["accuracy"])
    point = metrics["training"]["predictor"]["curve"][values["predictor/step"] - 1]
    assert values["predictor/loss"] == point["loss"]
    assert "Confusion matrix" in next(path.parent.glob("files/media/html/*")).read_text()


def iter_log_records(content):
    """Read wandb's transaction log, which has LevelDB's record format after a 7-byte header."""
    block_bytes, header_bytes = 32768, 7
    position, record = header_bytes, b""
    while position + header_bytes <= len(content):
        if (remaining_bytes := block_bytes - position % block_bytes) < header_bytes:
            position += remaining_bytes
            continue
        length, kind = (
            int.from_bytes(content[position + 4 : position + 6], "little"),
            content[position + 6],
        )
        record += content[position + header_bytes :][:length]
        position += header_bytes + length
        # 1 is a complete record, and 4 the last part of one.
        if kind in (1, 4):
            yield record
            record = b""


def test_model_card_has_the_data_models_and_metrics_and_no_path(trained):
    directory, card = trained[0], (trained[0] / "python/model/README.md").read_text()
    assert f"Accuracy {read_metrics(directory)['accuracy']:.1%}" in card
    assert "Predictor: bert" in card and "billing" in card and "## Limits" in card
    assert str(FIXTURES) not in card and "/tmp" not in card


def test_augment_and_annotate_return_rows_and_raise_input_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    added_rows = dinex.augment(create_fact_rows(4), method="eda", config={"ratio": None})
    assert [row["source_id"] for row in added_rows] == ["r0", "r1", "r2", "r3"]
    with MockEndpoint(create_teacher_response) as server:
        config = {"model": "mock", "endpoint": {"url": server.url}}
        rows = dinex.annotate(create_ticket_rows(4), config=config)
    assert [row["explanation_model"] for row in rows] == ["mock"] * 4
    with pytest.raises(dinex.InputError, match=r"^train.jsonl.*no column for 'text'"):
        dinex.train([{"body": "x", "label": "a"}])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["runs"]


@pytest.mark.long
@pytest.mark.extended
def test_map_batches_and_train_use_the_callers_ray(tmp_path):
    texts = [row["text"] for row in read_demo_rows("train")]
    rows = [{"id": str(index), "text": texts[index % len(texts)]} for index in range(10_000)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    write_jsonl(tmp_path / "train.jsonl", read_demo_rows("train"))
    model = str(FIXTURES / "model-format-1")
    script = f"""
        import json, dinex
        def read_dataset(name):
            return ray.data.from_items(list(map(json.loads, open(name))), override_num_blocks=4)
        predictions = read_dataset("rows.jsonl").map_batches(
            dinex.BatchPredictor,
            fn_constructor_args=[{model!r}],
            batch_size=256,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        json.dump(predictions.take_all(), open("batches.json", "w"))
        dinex.train(read_dataset("train.jsonl"), config={CONFIG})
        assert ray.is_initialized()
    """
    result = run_script(tmp_path, START_RAY + textwrap.dedent(script))
    assert "Accuracy" in result.stderr and "Starting Ray" not in result.stderr
    run_cli(tmp_path, "predict", model, "rows.jsonl", "--output", "expected.jsonl")
    actual = sorted(
        json.loads(Path(tmp_path, "batches.json").read_text()), key=lambda row: int(row["id"])
    )
    for row, expected in zip(actual, read_jsonl(tmp_path / "expected.jsonl"), strict=True):
        probabilities = pytest.approx(expected["probabilities"], abs=1e-4)
        assert row == expected | {"probabilities": probabilities}
