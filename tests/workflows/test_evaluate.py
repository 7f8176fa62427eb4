"""`dinex evaluate` on predictors that were trained to use their explanations, or to ignore them."""

import json
from random import Random

import pytest
import torch
from support.commands import run_cli
from support.models import train_and_save
from support.pages import check_report
from support.samples import FIXTURES, read_jsonl, write_jsonl

from dinex.data.schema import Row, Task
from dinex.data.splits import DataConfig
from dinex.errors import InputError
from dinex.models.config import PredictorConfig
from dinex.models.manifest import PREDICTOR_DIRECTORY, Manifest
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.training.config import PerturbationConfig, TrainingConfig
from dinex.training.tasks import create_predictor_task
from dinex.workflows.evaluate import evaluate_file

TASK = Task(("text",), ("cold", "hot"))
LABEL_WORDS = {"cold": "snow", "hot": "fire"}


def create_rows(row_count, informative_field, seed):
    """Yield rows in which only `informative_field` contains a word that predicts the label."""
    random_generator = Random(seed)
    for index in range(row_count):
        label = TASK.labels[index % 2]
        words = {
            field_name: random_generator.choice(["table", "chair"])
            for field_name in ("text", "explanation")
        }
        words[informative_field] = LABEL_WORDS[label]
        text = f"{words['text']} {random_generator.randrange(1000)}"
        yield Row(str(index), {"text": text}, (), label, (f"{words['explanation']} it is",))


@pytest.fixture
def train_and_evaluate(create_tiny_model, tmp_path):
    def run_evaluation(informative_field):
        torch.manual_seed(0)
        predictor_config = PredictorConfig("bp", "gold")
        items = [(row, row.explanations) for row in create_rows(160, informative_field, 0)]
        training_task = create_predictor_task(
            create_tiny_model("bert"),
            items,
            items[:16],
            TASK,
            predictor_config,
            PerturbationConfig(0),
        )
        training_config = TrainingConfig(4, 16, 5e-3, 1e-2, precision="fp32")
        train_and_save(
            training_task,
            create_tiny_model("bert"),
            tmp_path / "model" / PREDICTOR_DIRECTORY,
            training_config,
        )
        Manifest(TASK, {}, predictor_config).save_manifest(tmp_path / "model")
        input_path = write_jsonl(
            tmp_path / "in.jsonl",
            [row.to_canonical() for row in create_rows(200, informative_field, 1)],
        )
        overrides = [
            f"faithfulness.simulator={create_tiny_model('bert')}",
            "faithfulness.training.epochs=3",
        ]
        overrides += ["faithfulness.training.learning_rate=5e-3"]
        request = InferenceRequest("explain", f"{tmp_path}/model")
        data = DataConfig(train=str(input_path))
        evaluate_file(request, data, f"{tmp_path}/out", overrides)
        metrics = json.loads((tmp_path / "out/metrics.json").read_text())
        assert metrics["accuracy"] > 0.95 and metrics["overlap"]["chrf"] == 100
        return metrics["faithfulness"]

    return run_evaluation


def test_interventions_affect_predictor_that_uses_explanations(train_and_evaluate):
    faithfulness = train_and_evaluate("explanation")
    assert min(faithfulness[name]["answers_changed"] for name in ("erased", "swapped")) > 0.3
    assert (
        faithfulness["swapped"]["accuracy"]
        < 0.7
        < 0.9
        < faithfulness["explanation_alone"]["accuracy"]
    )
    assert faithfulness["simulatability"]["gain_leaking"] > 0.3


def test_interventions_do_not_affect_predictor_that_ignores_explanations(train_and_evaluate):
    faithfulness = train_and_evaluate("text")
    assert max(faithfulness[name]["answers_changed"] for name in ("erased", "swapped")) < 0.1
    assert (
        faithfulness["explanation_alone"]["accuracy"]
        < 0.7
        < 0.9
        < faithfulness["swapped"]["accuracy"]
    )
    assert abs(faithfulness["simulatability"]["las"]) < 0.1


def test_evaluate_command_scores_file_and_escapes_misclassified_rows(tmp_path):
    stored_predictions = read_jsonl(FIXTURES / "model-format-1.jsonl")
    labels = list(stored_predictions[0]["probabilities"])
    records = [{"text": "<script>alert(1)</script>", "label": label.upper()} for label in labels]
    write_jsonl(tmp_path / "in.jsonl", [*records, {"text": "No label here", "label": ""}])
    command = ["evaluate", FIXTURES / "model-format-1", "in.jsonl", "--output", "out"]
    result = run_cli(tmp_path, *command, "faithfulness.simulator=null")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["accuracy"], metrics["unlabelled_rows"]) == (1 / len(labels), 1)
    assert metrics["overlap"] is metrics["faithfulness"]["simulatability"] is None
    report_html = (tmp_path / "out/report.html").read_text()
    assert (
        report_html.count("&lt;script&gt;") == len(labels) - 1
        and "<script>alert" not in report_html
    )
    assert "explanation erased" in result.stdout
    assert check_report(tmp_path / "out/report.html") == len(labels) - 1


@pytest.mark.parametrize(
    ("row", "output", "override", "message"),
    [
        ({"text": "Hi"}, "out", "faithfulness.rows=5", "no label to score"),
        ({"text": "Hi", "label": "other"}, "out", "faithfulness.rows=5", "unknown label"),
        ({"text": "Hi", "label": "fault"}, "out", "faithfulness.row=5", "did you mean 'rows'"),
        ({"text": "Hi", "label": "fault"}, ".", "faithfulness.rows=5", "would be lost"),
    ],
)
def test_invalid_input_is_rejected_before_evaluation(
    tmp_path, monkeypatch, row, output, override, message
):
    monkeypatch.chdir(tmp_path)
    data = DataConfig(train=str(write_jsonl(tmp_path / "predictions.jsonl", [row])))
    with pytest.raises(InputError, match=message):
        evaluate_file(
            InferenceRequest("explain", str(FIXTURES / "model-format-1")), data, output, [override]
        )
    assert not (tmp_path / "out").exists()


def test_layer_attention_model_has_no_faithfulness_metrics(tmp_path):
    stored_predictions = read_jsonl(FIXTURES / "layers-format-2.jsonl")
    input_path = write_jsonl(
        tmp_path / "in.jsonl",
        [prediction["row"] | {"label": prediction["label"]} for prediction in stored_predictions],
    )
    request = InferenceRequest("explain", str(FIXTURES / "layers-format-2"))
    evaluate_file(request, DataConfig(train=str(input_path)), f"{tmp_path}/out")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["accuracy"], metrics["faithfulness"]) == (1, None)
