"""A job with the real entailment model, whose generator is a mock endpoint with known faults."""

import contextlib
import json

import pytest
from support.executors import force_in_process
from support.mock_endpoint import MockEndpoint, create_completion, create_error
from support.pages import check_report
from support.predictions import assert_equal_predictions
from support.prompted_jobs import read_demo_rows, write_demo_job
from support.samples import read_jsonl

import dinex
from dinex.data.splits import DataConfig
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.workflows.evaluate import evaluate_file
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job

pytestmark = pytest.mark.slow

API_KEY = "key-that-must-not-be-saved"
BILLING_TEXT = "I was charged twice on my card this month."
BILLING_REASON = "The customer was billed two times for a single payment."
GOLD_EXPLANATIONS = {
    row["text"]: row["explanation"]
    for split in ("validation", "test")
    for row in read_demo_rows(split)
}
scripted_responses = []


def create_scripted_response(body):
    """Give a demo row its gold explanation. `scripted_responses` has those for BILLING_TEXT."""
    lines = body["messages"][-1]["content"].splitlines()
    text = lines[1].removeprefix("Text: ")
    if text in GOLD_EXPLANATIONS:
        return create_completion(GOLD_EXPLANATIONS[text])
    response = scripted_responses.pop(0) if text == BILLING_TEXT else "Blue."
    if response is None:
        response = body["messages"][1]["content"]
    return create_completion(response) if isinstance(response, str) else response


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Run the job, and yield its directory, its console text and the endpoint."""
    directory = tmp_path_factory.mktemp("endpoint")
    with (
        MockEndpoint(check_body=create_scripted_response) as server,
        pytest.MonkeyPatch.context() as patch,
        contextlib.chdir(directory),
    ):
        force_in_process(patch)
        patch.setenv("DINEX_ENDPOINT_KEY", API_KEY)
        path = write_demo_job(
            directory,
            24,
            generator={"model": "served", "endpoint": {"url": server.url}},
            predictor={"target_accuracy": 0.9},
        )
        yield directory, run_job(load_job(path)), server


@pytest.fixture(scope="module")
def model(job):
    return dinex.load(job[0] / "runs/job/model")


def predict_with_script(model, *script):
    scripted_responses[:] = script
    (prediction,) = model.predict([{"text": BILLING_TEXT}])
    assert not scripted_responses
    return prediction


def test_run_reports_baselines_checks_and_abstention(job):
    directory, summary, _ = job
    metrics = json.loads((directory / "runs/job/metrics.json").read_text())
    baseline = metrics["baselines"]["no_explanation"]
    assert metrics["accuracy"] > baseline > 0.7
    assert metrics["explanation_gain"]["mean"] == pytest.approx(metrics["accuracy"] - baseline)
    assert sum(metrics["explanations"].values()) == pytest.approx(1)
    assert metrics["explanations"]["supports"] > 0.7 and metrics["abstention"]["accuracy"] >= 0.9
    for text in (summary, (directory / "runs/job/report.html").read_text()):
        assert "Without explanations" in text and "may not be helping" in text
    check_report(directory / "runs/job/report.html")


def test_model_holds_its_prompts_and_no_key(job):
    directory, _, server = job
    manifest = json.loads((directory / "runs/job/model/dinex.json").read_text())
    assert [len(prompt["demonstrations"]) for prompt in manifest["prompts"]] == [8, 8, 8]
    assert {request["key"] for request in server.requests} == {f"Bearer {API_KEY}"}
    saved_files = (
        path for path in (directory / "runs").rglob("*.*") if path.suffix != ".safetensors"
    )
    assert not any(API_KEY.encode() in path.read_bytes() for path in saved_files if path.is_file())


def test_loaded_model_repeats_the_runs_predictions(job, model):
    expected = read_jsonl(job[0] / "runs/job/predictions.jsonl")
    assert_equal_predictions(model.predict(read_demo_rows("test")), expected)


def test_supporting_explanation_needs_one_request(model):
    prediction = predict_with_script(model, BILLING_REASON)
    assert (prediction["label"], prediction["explanation"]) == ("billing", BILLING_REASON)
    assert (prediction["explanation_check"], prediction["explanation_attempt"]) == ("supports", 1)


@pytest.mark.parametrize(
    ("explanation", "expected_check"),
    [
        ("The card was charged twice this month.", "restates"),
        ("Volcanoes erupt when magma rises.", "unrelated"),
        ("The customer's card was shipped twice this month.", "contradicts"),
    ],
)
def test_failed_explanation_is_withheld_after_three_attempts(model, explanation, expected_check):
    prediction = predict_with_script(model, *[explanation] * 3)
    assert (prediction["explanation"], prediction["explanation_check"]) == (None, expected_check)
    assert prediction["explanations"] == [explanation]


def test_later_attempt_replaces_the_explanation_and_not_the_probabilities(job, model):
    failed = predict_with_script(model, *["The card was charged twice."] * 3)
    replaced = predict_with_script(model, "The card was charged twice.", BILLING_REASON)
    assert (replaced["explanation"], replaced["explanation_attempt"]) == (BILLING_REASON, 2)
    assert replaced["probabilities"] == failed["probabilities"]
    assert job[2].requests[-1]["text"].endswith("Label: billing")


def test_copied_demonstration_and_rejected_prompt_fall_back_to_the_baseline(model):
    rejection = create_error(400, "Filtered.", code="content_filter")
    prediction = predict_with_script(model, None, rejection, None)
    assert (prediction["explanations"], prediction["explanation"]) == ([""], None)
    (erased,) = model.predict(
        [{"text": BILLING_TEXT, "explanation": BILLING_REASON}],
        use_explanation=True,
        without_explanation=True,
    )
    assert prediction["probabilities"] == pytest.approx(erased["probabilities_without_explanation"])


def test_label_follows_a_supplied_explanation(model):
    explanations = {
        "billing": "The customer was overcharged on their bill.",
        "delivery": "The parcel was never delivered by the courier.",
    }
    rows = [
        {"text": "Can you help me with this?", "explanation": text}
        for text in explanations.values()
    ]
    predictions = model.predict(rows, use_explanation=True)
    assert [prediction["label"] for prediction in predictions] == list(explanations)


def test_unreadable_row_has_no_check_and_no_retry(model):
    (prediction,) = model.predict([{"text": " "}])
    assert prediction["input_unreadable"] and not prediction["abstained"]
    assert prediction["explanation_check"] is prediction["explanation"] is None


def test_evaluate_gives_the_runs_baseline_and_swaps_explanations(job):
    directory = job[0]
    request = InferenceRequest("explain", "runs/job/model")
    evaluate_file(
        request, DataConfig(train="test.jsonl"), "scores", ["faithfulness.simulator=null"]
    )
    actual, expected = (
        json.loads((directory / name / "metrics.json").read_text())
        for name in ("scores", "runs/job")
    )
    for name in ("accuracy", "baselines", "explanations", "abstention"):
        assert actual[name] == expected[name]
    assert actual["faithfulness"]["swapped"]["accuracy"] < actual["baselines"]["no_explanation"]
