"""`predict`, `interpret` and `augment` replace only the tables that they wrote."""

import json
import logging
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Barrier, BrokenBarrierError, Lock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import run_cli
from support.executors import force_in_process
from support.mock_s3 import select_files
from support.samples import FIXTURES, create_fact_rows, read_jsonl, write_jsonl
from support.stored_job import project, read_files, run_eda, s3, write_file

from dinex.data.formats import writers
from dinex.data.formats.writers import write_rows
from dinex.data.splits import DataConfig
from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.inference.model import Model
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.runtime.executors import selection
from dinex.workflows import inference
from dinex.workflows.evaluate import evaluate_file
from dinex.workflows.predict import predict_file

__all__ = ["project", "s3"]

REQUEST = InferenceRequest("explain", str(FIXTURES / "model-format-1"))
RELEASED_PREDICTION = {
    "id": "1",
    "label": "billing",
    "probabilities": {"billing": 1.0},
    "explanation": "It is about a bill.",
    "explanations": ["It is about a bill."],
    "truncated": False,
    "model_hash": "0",
}


@pytest.fixture(autouse=True)
def input_rows(project):
    write_jsonl(project / "rows.jsonl", create_fact_rows(8))


def predict_rows(output, *overrides):
    predict_file(REQUEST, DataConfig(train="rows.jsonl"), output, overrides)


def call_during_prediction(monkeypatch, function):
    compute_predictions = Model.predict_batch

    def call_and_compute(*arguments):
        function()
        return compute_predictions(*arguments)

    monkeypatch.setattr(Model, "predict_batch", call_and_compute)


@pytest.mark.parametrize("has_previous_output", [False, True])
def test_file_saved_in_shard_directory_during_run_stays(monkeypatch, has_previous_output):
    if has_previous_output:
        predict_rows("shards")
    call_during_prediction(monkeypatch, lambda: write_file("shards/notes.txt"))
    for _ in range(2):
        predict_rows("shards")
        assert sorted(read_files("shards")) == ["notes.txt", "part-00000.parquet"]
    assert pq.read_table("shards/part-00000.parquet").num_rows == 8


def test_table_saved_during_run_stays_and_predictions_are_kept(monkeypatch):
    call_during_prediction(monkeypatch, lambda: write_file("out.jsonl"))
    with pytest.raises(InputError, match="The new results are in") as raised:
        predict_rows("out.jsonl")
    assert Path("out.jsonl").read_text() == "the user's own"
    assert len(read_jsonl(Path(str(raised.value).rpartition(" ")[2], "out.jsonl"))) == 8


@pytest.mark.parametrize("write_table", [predict_rows, run_eda])
def test_edited_or_copied_table_is_not_replaced(write_table):
    write_table("out.csv")
    write_table("out.csv")
    edited_text = Path("out.csv").read_text().replace("\nr", "\nR", 1)
    for name in ("out.csv", "reviewed.csv"):
        write_file(name, edited_text)
        with pytest.raises(InputError, match=f"{name} .* would be lost"):
            write_table(name)
        assert Path(name).read_text() == edited_text


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet", "out"])
def test_released_predictions_are_replaced_unless_annotated(name):
    write_rows([RELEASED_PREDICTION], Path("released", name))
    write_rows([RELEASED_PREDICTION | {"verdict": "wrong"}], Path("annotated", name))
    released_files, annotated_files = read_files("released"), read_files("annotated")
    predict_rows(f"released/{name}")
    assert read_files("released").keys() == released_files.keys()
    assert read_files("released") != released_files
    with pytest.raises(InputError, match="would be lost"):
        predict_rows(f"annotated/{name}")
    assert read_files("annotated") == annotated_files


def test_released_augmentation_output_is_replaced():
    columns = ("id", "explanation", "source_id", "method", "model", "score")
    write_jsonl(Path("out.jsonl"), [dict.fromkeys(columns, "old")])
    report_files = ["job.yaml", "metrics.json", "rejected.jsonl", "report.html"]
    for name in [*report_files, "notes.txt"]:
        write_file(f"out.jsonl.report/{name}")
    write_file("out.jsonl.report/.dinex-output", "\n".join(report_files))
    run_eda("out.jsonl")
    assert [row["method"] for row in read_jsonl(Path("out.jsonl"))] == ["eda", "eda"]
    report = read_files("out.jsonl.report")
    assert [name for name in report if report[name] == b"the user's own"] == ["notes.txt"]


def test_empty_file_is_replaced():
    write_file("out.jsonl", "")
    predict_rows("out.jsonl")
    assert len(read_jsonl(Path("out.jsonl"))) == 8


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("answers.xls", "cannot write answers.xls"),
        ("rows.jsonl", "holds the input"),
        ("rows.jsonl/out.csv", "is a file"),
        ("bert", "the directory contains"),
        ("added.jsonl", "holds the output of `dinex augment`"),
        (".", "name a file"),
    ],
)
def test_invalid_output_is_rejected_before_prediction(project, monkeypatch, output, message):
    run_eda("added.jsonl")
    expected = read_files(project)
    call_during_prediction(monkeypatch, lambda: pytest.fail("the model ran"))
    with pytest.raises(InputError, match=message):
        predict_rows(output)
    assert read_files(project) == expected


def test_kill_while_replacing_shards_never_leaves_readable_mixture(s3, monkeypatch, tmp_path):
    monkeypatch.setattr(writers, "GROUP_ROWS", 3)
    monkeypatch.setattr(writers, "SHARD_GROUPS", 1)
    run_eda(s3.get_uri("shards"), "ratio=null")
    old_shards = select_files(s3.objects, "shards/")
    s3.history.clear()
    run_eda(s3.get_uri("shards"), "ratio=0.5", "seed=1")
    new_shards = select_files(s3.objects, "shards/")
    assert (len(old_shards), len(new_shards)) == (3, 2)
    for index, state in enumerate(s3.history):
        if (shards := select_files(state, "shards/")) not in (old_shards, new_shards):
            (directory := tmp_path / f"state-{index}").mkdir()
            for name, content in shards.items():
                (directory / name).write_bytes(content)
            with pytest.raises(pa.ArrowInvalid, match="part-incomplete"):
                pq.read_table(directory)


@pytest.mark.slow
def test_full_disk_keeps_previous_augmentation_output(project):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs permission to create a mount namespace")
    write_jsonl(
        project / "rows.jsonl", [row | {"notes": "x" * 5000} for row in create_fact_rows(100)]
    )
    run_eda("disk/out.jsonl", "ratio=null")
    expected = read_files(Path("disk").rename("previous"))
    Path("disk").mkdir()
    # The second report fits on the disk, but the second table does not.
    script = (
        "mount -t tmpfs -o size=800k none disk; cp -a previous/. disk; "
        '"$@"; status=$?; cp -a disk after; exit $status'
    )
    arguments = "augment rows.jsonl --method eda --output disk/out.jsonl ratio=null".split()
    wrapper = ["unshare", "--mount", "sh", "-c", script, "sh"]
    result = run_cli(project, *arguments, wrapper=wrapper, status=1)
    assert "No space left on device" in result.stderr
    assert read_files("after") == expected


def test_concurrent_predictions_on_one_output_both_finish(monkeypatch):
    # Use the code path for large files, which writes shards to a store next to the output.
    monkeypatch.setitem(selection._MAX_IN_PROCESS_ROWS, "explain", 0)
    force_in_process(monkeypatch)
    remove_store, barrier, lock = inference._remove_partial_store, Barrier(2), Lock()

    def remove_store_in_worst_order(store):
        # If the commands can overlap, both finish their work before either deletes the store.
        with suppress(BrokenBarrierError):
            barrier.wait(timeout=1)
        with lock:
            remove_store(store)

    monkeypatch.setattr(inference, "_remove_partial_store", remove_store_in_worst_order)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(predict_rows, ["out.jsonl"] * 2))
    assert [row["id"] for row in read_jsonl(Path("out.jsonl"))] == [
        row["id"] for row in create_fact_rows(8)
    ]
    assert not Path("out.jsonl.partial").exists()


@pytest.mark.parametrize("max_in_process_rows", [0, 100], ids=["partial-store", "temporary-store"])
def test_prediction_keeps_and_counts_unreadable_rows(monkeypatch, caplog, max_in_process_rows):
    monkeypatch.setitem(selection._MAX_IN_PROCESS_ROWS, "explain", max_in_process_rows)
    force_in_process(monkeypatch)
    texts = ["I was billed twice", "", "荷物がまだ届いていません", "my bill " * 400]
    write_jsonl(Path("rows.jsonl"), [{"text": text} for text in texts])
    with caplog.at_level(logging.INFO, "dinex"):
        predict_rows("out.jsonl")
    predictions = read_jsonl(Path("out.jsonl"))
    assert [row["label"] is None for row in predictions] == [False, True, True, False]
    assert [row["input_unreadable"] for row in predictions] == [False, True, True, False]
    assert "2 of 4 rows are unreadable" in caplog.text
    assert "1 of 4 rows were truncated" in caplog.text


def test_commands_report_repeated_ids(caplog):
    write_jsonl(Path("rows.jsonl"), [row | {"id": "same"} for row in create_fact_rows(8)])
    with caplog.at_level(logging.INFO, "dinex"):
        predict_rows("out.jsonl")
    for text in (caplog.text, run_eda("added.jsonl")):
        assert re.search(r"\b7 rows.* id\b.*same", text)


def test_evaluation_without_gpu_uses_cpu_on_gpu_host(monkeypatch):
    # Anything that uses the mock GPU fails, since it does not exist.
    def detect_hardware(*, use_gpu=True):
        return Hardware("cuda:99" if use_gpu else "cpu", has_fast_bf16=False)

    monkeypatch.setattr(Hardware, "detect_local", detect_hardware)
    shutil.copy(FIXTURES.parents[1] / "dinex/data/bundled/test.jsonl", "rows.jsonl")
    overrides = ["resources.gpu=false", "faithfulness.simulator=null"]
    evaluate_file(REQUEST, DataConfig(train="rows.jsonl"), "scores", overrides)
    assert json.loads(Path("scores/metrics.json").read_text())["faithfulness"]["rows"] == 24
