"""Training jobs with a scripted teacher, a fine-tuned chat generator, and `start_from`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.mock_teacher import (
    create_ticket_rows,
    read_output,
    run_annotate,
    server,
)
from support.predictions import assert_equal_predictions
from support.prompted_jobs import create_tiny_entailment_model
from support.samples import write_jsonl

import dinex
from dinex.data.splits import DataConfig
from dinex.errors import InputError
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.workflows.evaluate import evaluate_file
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job

pytestmark = pytest.mark.slow

ROWS = create_ticket_rows(48)
UNLABELLED_ROWS = create_ticket_rows(48, labelled=False)


__all__ = ["server"]


@pytest.fixture
def run_student(server, create_tiny_model, tmp_path):
    """Return a function that runs a job with a tiny LoRA student, and returns its console text."""
    job = {
        "data": {"train": "train.jsonl", "test": "test.jsonl"},
        "teacher": {"model": "mock", "endpoint": {"url": server.url}},
        "generator": {
            "model": str(create_tiny_model("llama")),
            "lora": {"rank": 2},
            "max_new_tokens": 4,
        },
        "predictor": {
            "kind": "entailment",
            "model": str(create_tiny_entailment_model(tmp_path / "nli")),
        },
    }
    Path("job.yaml").write_text(json.dumps(job))

    def run(train_rows, test_rows, *overrides, dry_run=False):
        write_jsonl(Path("train.jsonl"), train_rows)
        write_jsonl(Path("test.jsonl"), test_rows)
        return run_job(load_job(Path("job.yaml"), ["output=out", *overrides]), dry_run=dry_run)

    return run


def read_metrics(directory="out"):
    return json.loads(Path(directory, "metrics.json").read_text())


def test_teacher_explains_no_test_row_and_the_student_is_saved(server, run_student):
    plan = run_student(ROWS[:40], ROWS[40:], dry_run=True)
    assert "to run: Annotate (40 new" in plan and "to run: Train the generator" in plan
    assert not server.requests and not Path("runs").exists()
    run_student(ROWS[:40], ROWS[40:])
    sent_texts = {request["text"].splitlines()[0] for request in server.requests}
    assert sent_texts == {f"Text: {row['text']}" for row in ROWS[:40]}
    metrics = read_metrics()
    assert (metrics["rows"], metrics["agreement"]) == (8, None)
    assert metrics["training"]["generator"]["rows"] == 36
    assert metrics["annotation"]["usage"]["requests"] == 40
    predictions = dinex.load("out/model").predict(ROWS[40:])
    assert_equal_predictions(predictions, read_output("out/predictions.jsonl"))
    saved_job = load_job(Path("out/job.yaml"))
    assert "to run" not in run_job(saved_job, dry_run=True)


def test_teacher_labels_give_agreement_and_never_accuracy(server, run_student):
    test_rows = [*ROWS[40:42], *UNLABELLED_ROWS[42:]]
    overrides = ["teacher.labels=[billing,delivery]", "predictor.explanations=none"]
    console = run_student(UNLABELLED_ROWS[:40], test_rows, *overrides)
    metrics = read_metrics()
    assert (metrics["rows"], metrics["agreement"]["rows"]) == (2, 6)
    predictions = read_output("out/predictions.jsonl")[2:]
    matches = [
        row["label"] == other["label"] for row, other in zip(ROWS[42:], predictions, strict=True)
    ]
    assert metrics["agreement"]["agreement"] == sum(matches) / 6
    assert "Agreement with the teacher" in console


def test_annotated_file_gives_agreement_in_run_and_evaluate(server, run_student):
    run_annotate(server, UNLABELLED_ROWS, "labels=[billing,delivery]")
    rows, request_count = read_output(), len(server.requests)
    run_student(rows[:40], rows[40:])
    assert len(server.requests) == request_count
    request = InferenceRequest("explain", "out/model")
    evaluate_file(request, DataConfig(train="test.jsonl"), "evaluation")
    for metrics in map(read_metrics, ("out", "evaluation")):
        assert (metrics["accuracy"], metrics["agreement"]["rows"]) == (None, 8)


def test_limit_bounds_the_explained_training_rows(server, run_student):
    run_student(ROWS[:40], ROWS[40:], "teacher.limit=10")
    assert read_metrics()["training"]["generator"]["rows"] == 10


def test_invalid_student_is_rejected_before_any_request(server, run_student, create_tiny_model):
    with pytest.raises(InputError, match="not an entailment model"):
        run_student(ROWS[:40], ROWS[40:], f"predictor.model={create_tiny_model('bert')}")
    assert not server.requests


def test_start_from_continues_the_generator_and_the_entire_predictor(
    run_student, create_tiny_model
):
    common_keys = ["check.model=null", "predictor.baseline=false"]
    encoder_keys = ["predictor.kind=bp", f"predictor.model={create_tiny_model('bert')}"]
    run_student(ROWS[:40], ROWS[40:], *common_keys, *encoder_keys, "output=first")
    unset_keys = [f"{key}=null" for key in ("generator.model", "predictor.model", "predictor.kind")]
    rate_keys = [
        f"{section}.training.{name}=1e-9"
        for section in ("generator", "predictor")
        for name in ("learning_rate", "new_layers_learning_rate")
    ]
    overrides = [*common_keys, *unset_keys, *rate_keys, "start_from=first/model"]
    run_student(ROWS[:40], ROWS[40:], *overrides)
    for network in ("generator", "predictor"):
        earlier, later = (
            load_file(f"{run}/model/{network}/model.safetensors") for run in ("first", "out")
        )
        torch.testing.assert_close(later, earlier)
    with pytest.raises(InputError, match=r"start_from needs data.test"):
        run_student(ROWS[:40], ROWS[40:], *overrides, "data.test=null")
