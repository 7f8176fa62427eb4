"""End-to-end jobs through the CLI, on a real embedded Ray cluster, with tiny models."""

import dataclasses
import functools
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.commands import (
    TRACE,
    can_isolate,
    list_external_addresses,
    list_leaked_processes,
    run_cli,
    start_cli,
    wait_for_exit,
)
from support.predictions import assert_equal_predictions
from support.prompted_jobs import create_tiny_entailment_model
from support.samples import QA, QA_ROWS, read_jsonl, write_jsonl

import dinex
from dinex.augmentation.sss import SssConfig
from dinex.data.sources.registry import SPLITS, get_dataset_files
from dinex.errors import InputError
from dinex.models.config import ENTAILMENT_MODEL, PredictorConfig
from dinex.models.sources import ModelSource
from dinex.training.context import WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import create_predictor_task
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job

pytestmark = pytest.mark.slow

STAGES = [
    "Train the SSS scorer",
    "Score extra rows",
    "Select by SSS",
    "Rewrite by SVG",
    "Train the generator",
    "Explain",
    "Train the predictor",
    "Predict",
    "Encode the checker's rows",
    "Train the checker",
    "Check the explanations",
    "Train the no-explanation baseline",
    "Predict without explanations",
]
CHECKER_STAGES, BASELINE_STAGES = STAGES[8:10], STAGES[11:]
TEST_ROW_STAGES = ["Explain", "Predict", "Check the explanations", "Predict without explanations"]
SSS_ADDED_PATH = "runs/job/augmentation/sss-added.jsonl"


def get_trace_wrapper():
    return [*TRACE, "-o", "trace"] if can_isolate() and shutil.which("strace") else []


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory, create_tiny_model, flan_directory):
    """A directory with a job that has every stage, and copies of the demo's data files."""
    # Local directories instead of model names, so that no request goes to the hub.
    meaning_model_directory, scorer_directory = (
        ModelSource.from_name(name).fetch_files() for name in (ENTAILMENT_MODEL, SssConfig.model)
    )
    job_directory = tmp_path_factory.mktemp("job")
    for split in SPLITS:
        shutil.copy(get_dataset_files("demo", split, None)[0], job_directory)
    for family in ("t5", "bert"):
        shutil.copytree(create_tiny_model(family), job_directory / family)
    create_tiny_entailment_model(job_directory / "nli")
    job = {
        "data": {split: f"{split}.jsonl" for split in SPLITS},
        "check": {"model": "nli"},
        "augment": {
            "methods": ["sss", "svg"],
            "sss": {
                "datasets": ["demo-facts"],
                "model": str(scorer_directory),
                "training": {"epochs": 4, "batch_size": 8},
            },
            "svg": {
                "model": str(flan_directory),
                "ratio": 0.05,
                "max_new_tokens": 24,
                "meaning": {"model": str(meaning_model_directory), "threshold": 0.5},
            },
        },
        "generator": {
            "model": "t5",
            "share": 0.5,
            "max_new_tokens": 8,
            "training": {"epochs": 2, "learning_rate": 0.02},
        },
        "predictor": {
            "model": "bert",
            "kind": "eap",
            "training": {"epochs": 2, "learning_rate": 0.002},
        },
    }
    (job_directory / "job.yaml").write_text(json.dumps(job))
    return job_directory


@pytest.fixture(scope="module")
def first_run(job_directory):
    return run_cli(
        job_directory, "run", "job.yaml", "resources.cpus=1", wrapper=get_trace_wrapper()
    )


@pytest.fixture(scope="module")
def model(job_directory, first_run, tmp_path_factory):
    return dinex.load(
        shutil.copytree(job_directory / "runs/job/model", tmp_path_factory.mktemp("to") / "m")
    )


def create_qa_rows(count):
    rows = itertools.islice(itertools.cycle(QA_ROWS), count)
    return [
        dataclasses.replace(
            row, id=str(index), fields={"question": f"{row.fields['question']} {index}"}
        )
        for index, row in enumerate(rows)
    ]


def write_qa_job(directory, model_directory, train_row_count, **resources):
    for name, count in (("train", train_row_count), ("validation", 7), ("test", 101)):
        write_jsonl(
            directory / f"{name}.jsonl", [row.to_canonical() for row in create_qa_rows(count)]
        )
    # Batches of three leave one worker without rows in the last step of a ten-row epoch.
    training = {"batch_size": 3, "learning_rate": 0.001, "precision": "fp32"}
    predictor_options = {"kind": "eap", "perturbation": {"probability": 0.1}, "training": training}
    predictor_options |= {"calibrate": False, "baseline": False}
    job = {
        "data": {split: f"{split}.jsonl" for split in SPLITS},
        "predictor": {"model": str(model_directory), "explanations": "gold", **predictor_options},
        "resources": {"workers": 2, "cpus": 2, "gpu": False, **resources},
    }
    (directory / "qa.yaml").write_text(json.dumps(job))


@pytest.fixture(scope="module")
def two_worker_directory(create_tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("qa")
    write_qa_job(directory, create_tiny_model("bert"), 10)
    run_cli(directory, "run", "qa.yaml", wrapper=get_trace_wrapper())
    return directory


@pytest.fixture
def list_pending_stages(job_directory, first_run, monkeypatch):
    monkeypatch.chdir(job_directory)

    def list_stages(*overrides):
        plan = run_job(load_job(job_directory / "job.yaml", overrides), dry_run=True)
        return re.findall(r"^# to run: (.*) \(", plan, re.MULTILINE)

    return list_stages


def list_stages_from(index, *, has_baseline=False):
    """Return the stages that a change to stage `index` reruns. The checker depends on none."""
    excluded = CHECKER_STAGES if has_baseline else CHECKER_STAGES + BASELINE_STAGES
    return [stage for stage in STAGES[index:] if stage not in excluded]


def parse_executed_stages(result):
    return re.findall(r"\[\d+/\d+\] (.*) \(.*\): \d+ s$", result.stderr, re.MULTILINE)


assert_same_predictions = functools.partial(assert_equal_predictions, tolerance=1e-5)


def test_single_cpu_run_writes_outputs_and_leaks_nothing(job_directory, first_run):
    output = job_directory / "runs/job"
    metrics = json.loads((output / "metrics.json").read_text())
    predictions = read_jsonl(output / "predictions.jsonl")
    rows = read_jsonl(job_directory / "test.jsonl")
    assert parse_executed_stages(first_run) == STAGES
    assert [prediction["id"] for prediction in predictions] == [row["id"] for row in rows]
    correct_count = sum(
        prediction["label"] == row["label"]
        for prediction, row in zip(predictions, rows, strict=True)
    )
    assert (metrics["accuracy"], metrics["rows"]) == (correct_count / 24, 24)
    assert "because" in first_run.stdout and "Accuracy" in first_run.stdout
    assert "Augmentation" in (output / "report.html").read_text()
    assert 0 <= metrics["baselines"]["no_explanation"] <= 1
    assert metrics["explanations"]["supports"] == pytest.approx(
        sum(prediction["explanation"] is not None for prediction in predictions) / 24
    )
    resolved_keys = ["generator.mode=finetune", "predictor.precision=fp32", "resources.cpus=1"]
    assert load_job(output / "job.yaml") == load_job(job_directory / "job.yaml", resolved_keys)
    assert {path.suffix for path in (output / "model").rglob("*.*")} == {
        ".json",
        ".md",
        ".safetensors",
    }
    assert not re.search("INFO|WARNING|Warning|pid=|leaked", first_run.stderr + first_run.stdout)
    assert not list_leaked_processes(job_directory)
    assert not list((job_directory / "home").iterdir())


def test_generator_trains_on_capped_augmented_rows(job_directory, first_run):
    metrics = json.loads((job_directory / "runs/job/metrics.json").read_text())
    sss, svg = metrics["augmentation"]["sss"], metrics["augmentation"]["svg"]
    assert (sss["cap"], svg["cap"], svg["kept"]) == (13, 2, 2)
    assert metrics["training"]["generator"]["rows"] == 52 + sss["kept"] + svg["kept"]
    assert metrics["training"]["predictor"]["rows"] == 52
    rejected = read_jsonl(job_directory / "runs/job/augmentation/svg-rejected.jsonl")
    assert len(rejected) == svg["tried"] - 2 and all(entry["reason"] for entry in rejected)


def test_standalone_sss_selects_same_rows_and_records_source(job_directory, first_run):
    extra_rows = read_jsonl(get_dataset_files("demo-facts", "train", None)[0])
    write_jsonl(job_directory / "one.jsonl", [row | {"shelf": 1} for row in extra_rows[:25]])
    write_jsonl(
        job_directory / "two.jsonl", extra_rows[25:] + read_jsonl(job_directory / "train.jsonl")[:3]
    )
    options = ["--method", "sss", "--output", "sss.jsonl", "--extra", "one.jsonl", "two.jsonl"]
    scorer_directory = load_job(job_directory / "job.yaml").augment.sss.model
    overrides = [f"model={scorer_directory}", "training.epochs=4", "training.batch_size=8"]
    result = run_cli(job_directory, "augment", "train.jsonl", *options, *overrides)
    assert parse_executed_stages(result) == ["Select by SSS"] and "3 in main" in result.stdout
    added, added_by_run = (
        read_jsonl(job_directory / name) for name in ("sss.jsonl", SSS_ADDED_PATH)
    )
    assert added_by_run and [row["explanation"] for row in added[:13]] == [
        row["explanation"] for row in added_by_run
    ]
    report = json.loads((job_directory / "sss.jsonl.report/metrics.json").read_text())
    for row in added:
        assert row["score"] >= report["augmentation"]["sss"]["threshold"] - 1e-4
        assert ("shelf" in row) == (row["source_corpus"] == "one.jsonl") and "label" not in row
    assert "density of scores" in (job_directory / "sss.jsonl.report/report.html").read_text()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_local_run_contacts_no_external_address(
    job_directory, first_run, two_worker_directory, worker_count
):
    if not get_trace_wrapper() and not os.environ.get("CI"):
        pytest.skip("needs strace, iproute2 and permission to create a network namespace")
    assert not list_external_addresses(
        (job_directory if worker_count == 1 else two_worker_directory) / "trace"
    )


def test_cached_rerun_skips_ray_and_gives_same_output(job_directory, first_run):
    second_run = run_cli(job_directory, "run", "job.yaml", "output=again")
    assert parse_executed_stages(second_run) == [] and "Starting Ray" not in second_run.stderr
    for name in ("predictions.jsonl", "metrics.json"):
        assert (job_directory / "again" / name).read_text() == (
            job_directory / "runs/job" / name
        ).read_text()


def test_override_reruns_only_dependent_stages(list_pending_stages):
    assert list_pending_stages("resources.workers=2", "output=elsewhere") == []
    assert (
        list_pending_stages("predictor.kind=bp")
        == list_pending_stages("predictor.training.epochs=1")
        == list_stages_from(6, has_baseline=True)
    )
    assert list_pending_stages("generator.max_new_tokens=9") == list_stages_from(5)
    assert list_pending_stages("generator.engine.precision=int8") == list_stages_from(5)
    assert list_pending_stages("generator.training.epochs=1") == list_stages_from(4)
    assert list_pending_stages("augment.svg.ratio=0.1") == list_stages_from(3)
    assert list_pending_stages("seed=1") == list_stages_from(0, has_baseline=True)
    assert list_pending_stages("check.attempts=1") == ["Check the explanations"]
    assert list_pending_stages("predictor.target_accuracy=0.9") == []


def test_edited_row_reruns_only_dependent_stages(job_directory, list_pending_stages, tmp_path):
    def plan_with_edited_row(split, index, **changes):
        rows = read_jsonl(job_directory / f"{split}.jsonl")
        rows[index] |= changes
        return list_pending_stages(f"data.{split}={write_jsonl(tmp_path / 'edited.jsonl', rows)}")

    assert (
        plan_with_edited_row("test", 3)
        == plan_with_edited_row("test", 3, label="fault", explanation="Other.")
        == []
    )
    assert plan_with_edited_row("test", 3, text="Another message.") == TEST_ROW_STAGES
    source_id = read_jsonl(job_directory / "runs/job/augmentation/svg-added.jsonl")[0]["source_id"]
    index = int(source_id.removeprefix("train-")) - 1
    assert plan_with_edited_row("train", index, explanation="Another reason.")[-8:] == STAGES[3:11]


def test_cache_key_depends_on_model_weights_not_path(job_directory, list_pending_stages, tmp_path):
    for section, family, first_stage_index in [("predictor", "bert", 6), ("generator", "t5", 4)]:
        model_copy = shutil.copytree(job_directory / family, tmp_path / family)
        assert list_pending_stages(f"{section}.model={model_copy}") == []
        weights = {
            name: tensor.clone()
            for name, tensor in load_file(model_copy / "model.safetensors").items()
        }
        next(iter(weights.values())).view(-1)[0] += 1
        save_file(weights, model_copy / "model.safetensors")
        assert list_pending_stages(f"{section}.model={model_copy}") == list_stages_from(
            first_stage_index, has_baseline=section == "predictor"
        )


def test_dry_run_estimates_gpu_resources_and_writes_nothing(
    job_directory, list_pending_stages, tmp_path
):
    path_overrides = [f"store={tmp_path}/store", f"output={tmp_path}/out"]
    assert list_pending_stages(*path_overrides) == STAGES
    gpu_overrides = [
        "generator.model=google/flan-t5-small",
        "resources.workers=8",
        "resources.gpu=true",
    ]
    plan = run_job(
        load_job(job_directory / "job.yaml", path_overrides + gpu_overrides), dry_run=True
    )
    assert re.search(
        r"generator .*\n#     8 workers, 1 GPU each, ZeRO-2; about 3\.\d GB each", plan
    )
    assert not list(tmp_path.iterdir())


def test_predictions_ignore_annotations_and_batch_composition(job_directory, model):
    rows, expected = (
        read_jsonl(job_directory / name) for name in ("test.jsonl", "runs/job/predictions.jsonl")
    )
    unlabelled_rows = [{"id": row["id"], "text": row["text"]} for row in rows]
    assert len({json.dumps(prediction["probabilities"]) for prediction in expected}) == len(rows)
    assert_same_predictions(model.predict(rows), expected)
    assert_same_predictions(model.predict(unlabelled_rows), expected)
    assert_same_predictions([model.predict([row])[0] for row in unlabelled_rows], expected)
    *short_row_predictions, long_row_prediction = model.predict(
        [*reversed(unlabelled_rows), {"text": "very long " * 5000}]
    )
    assert_same_predictions(short_row_predictions[::-1], expected)
    assert long_row_prediction["input_truncated"]


@pytest.mark.long
def test_unlabelled_test_file_gives_same_predictions(job_directory, first_run):
    rows = read_jsonl(job_directory / "test.jsonl")
    # Reversed, so that no cached shard of the first run matches.
    write_jsonl(
        job_directory / "bare.jsonl", [{"id": row["id"], "text": row["text"]} for row in rows[::-1]]
    )
    result = run_cli(job_directory, "run", "job.yaml", "data.test=bare.jsonl", "output=bare")
    assert parse_executed_stages(result) == TEST_ROW_STAGES
    actual, expected = (
        read_jsonl(job_directory / name / "predictions.jsonl") for name in ("bare", "runs/job")
    )
    assert_same_predictions(actual[::-1], expected)
    assert json.loads((job_directory / "bare/metrics.json").read_text())["accuracy"] is None


def test_predict_matches_run_and_api_needs_no_ray_or_pydantic(job_directory, first_run):
    run_cli(job_directory, "predict", "runs/job/model", "test.jsonl", "--output", "out.jsonl")
    expected = read_jsonl(job_directory / "runs/job/predictions.jsonl")
    assert_same_predictions(read_jsonl(job_directory / "out.jsonl"), expected)
    script = (
        "import sys; sys.modules.update(ray=None, pydantic=None); import dinex;"
        "print(dinex.load('runs/job/model').predict([{'text': 'Hi'}], show_input=True))"
    )
    assert b"[CLS] hi [SEP]" in subprocess.check_output(
        [sys.executable, "-c", script], cwd=job_directory
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.test=missing.csv"], "cannot read missing.csv"),
        (["predictor.model=./missing"], "no model directory"),
        (["predictor.model=not a model"], "its download from the hub failed"),
        (["predictor.model=t5"], "not a text encoder"),
        (["generator.model=bert"], "set generator.mode=finetune"),
        (["predictor.max_input_tokens=600"], "at most 512 tokens"),
        (["data.test=japanese.jsonl"], "unknown tokens"),
        (["augment.sss.datasets=[]"], "SSS needs"),
        (["output=t5/config.json"], "is a file"),
        (["output=."], "job.yaml is not from a dinex run"),
    ],
)
def test_invalid_job_is_rejected_before_ray_starts(job_directory, monkeypatch, overrides, message):
    write_jsonl(job_directory / "japanese.jsonl", [{"text": "荷物がまだ届いていません"}])
    monkeypatch.chdir(job_directory)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=message):
        run_job(load_job(job_directory / "job.yaml", ["store=unused", *overrides]))
    assert not (job_directory / "unused").exists()


@pytest.mark.long
def test_per_label_layout_trains_one_generator_per_label(job_directory, tmp_path):
    rows_by_split = {}
    for split in SPLITS:
        rows_by_split[split] = [
            row for row in read_jsonl(job_directory / f"{split}.jsonl") if row["label"] < "c"
        ]
    data_overrides = [
        f"data.{split}={write_jsonl(tmp_path / f'{split}.jsonl', rows)}"
        for split, rows in rows_by_split.items()
    ]
    overrides = ["augment.methods=[]", "generator.layout=per-label", f"output={tmp_path}/out"]
    result = run_cli(job_directory, "run", "job.yaml", *data_overrides, *overrides)
    assert parse_executed_stages(result)[:2] == [
        f"Train the generator for {label}" for label in ("account", "billing")
    ]
    training = json.loads((tmp_path / "out/metrics.json").read_text())["training"]
    assert training["generator-0"]["rows"] + training["generator-1"]["rows"] == 26
    expected = read_jsonl(tmp_path / "out/predictions.jsonl")
    assert all(len(prediction["explanations"]) == 2 for prediction in expected)
    assert_same_predictions(
        dinex.load(tmp_path / "out/model").predict(rows_by_split["test"]), expected
    )


def assert_matches_single_process(directory, model_directory, train_row_count):
    """Compare the run with training at world size 1, and return its training metrics."""
    training_metrics = json.loads((directory / "runs/qa/metrics.json").read_text())["training"][
        "predictor"
    ]
    section = load_job(directory / "qa.yaml").predictor
    predictor_config = PredictorConfig(explanations="gold")
    train_items, validation_items, test_items = (
        [(row, row.explanations) for row in create_qa_rows(count)]
        for count in (train_row_count, 7, 101)
    )
    torch.manual_seed(0)
    training_task = create_predictor_task(
        model_directory, train_items, validation_items, QA, predictor_config, section.perturbation
    )
    expected = train_model(training_task, section.training, 0, WorkerContext())
    assert training_metrics["epochs"] == [
        pytest.approx(epoch, rel=5e-3) for epoch in expected.epochs
    ]
    predictions = read_jsonl(directory / "runs/qa/predictions.jsonl")
    assert [prediction["id"] for prediction in predictions] == [row.id for row, _ in test_items]
    expected_probabilities = (
        training_task.model.eval()
        .compute_logits(training_task.build_examples(test_items, None))
        .softmax(1)
        .tolist()
    )
    for prediction, probabilities in zip(predictions, expected_probabilities, strict=True):
        actual_probabilities = list(prediction["probabilities"].values())
        assert actual_probabilities == pytest.approx(
            probabilities[: len(actual_probabilities)], abs=5e-3
        )
    return training_metrics


def test_two_workers_use_zero_2_and_match_single_process(create_tiny_model, two_worker_directory):
    training_metrics = assert_matches_single_process(
        two_worker_directory, create_tiny_model("bert"), 10
    )
    assert (
        training_metrics["workers"],
        training_metrics["zero"],
        len(training_metrics["curve"]),
    ) == (2, 2, 12)
    (events,) = (two_worker_directory / "runs/qa/tensorboard/predictor").glob(
        "events.out.tfevents.*"
    )
    for name in (b"train/loss", b"train/learning_rate", b"train/tokens_per_second"):
        assert events.read_bytes().count(name) == 12
    assert "tokens per second" in (two_worker_directory / "runs/qa/report.html").read_text()
    with pytest.raises(InputError, match="has no explanation"):
        dinex.load(two_worker_directory / "runs/qa/model").predict(
            [QA_ROWS[0].strip_annotations().to_canonical()]
        )


@pytest.mark.long
def test_training_resumes_from_checkpoint_after_worker_failure(create_tiny_model, tmp_path):
    write_qa_job(tmp_path, create_tiny_model("bert"), 71, zero=3, checkpoint_steps=10)
    process = start_cli(tmp_path, "run", "qa.yaml")
    while not list(tmp_path.glob("runs/store/v1/*/checkpoints/step-10/done.json")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    descendants = psutil.Process(process.pid).children(recursive=True)
    titles = {child: " ".join(child.cmdline()) for child in descendants}
    worker_processes = [child for child, title in titles.items() if "RayTrainWorker" in title]
    assert worker_processes, titles
    worker_processes[0].kill()
    assert "Restart 1 of 3" in wait_for_exit(process, 0).stderr
    training_metrics = assert_matches_single_process(tmp_path, create_tiny_model("bert"), 71)
    assert training_metrics["zero"] == 3 and training_metrics["resumed_at"] in ([10], [20])
    assert not list(tmp_path.glob("runs/store/v1/*/checkpoints"))


@pytest.mark.long
def test_nan_loss_fails_without_traceback_and_caches_nothing(job_directory):
    overrides = ["predictor.explanations=none", "predictor.training.learning_rate=1e30"]
    result = run_cli(
        job_directory, "run", "job.yaml", *overrides, "store=nan", "output=nan-out", status=1
    )
    assert re.search("error: Train the predictor: the loss .* is nan", result.stderr)
    assert "Traceback" not in result.stderr
    assert (
        not list((job_directory / "nan").rglob("done.json"))
        and not (job_directory / "nan-out").exists()
    )


@pytest.mark.long
def test_sigint_stops_ray(job_directory):
    overrides = ["predictor.explanations=none", "predictor.training.epochs=100000", "store=stopped"]
    process = start_cli(job_directory, "run", "job.yaml", *overrides)
    stderr_text = ""
    while "loss=" not in stderr_text:
        stderr_text += (character := process.stderr.read(1))
        assert character, stderr_text
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in stderr
    assert not list_leaked_processes(job_directory)
