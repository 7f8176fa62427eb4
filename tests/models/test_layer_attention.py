"""The layer-attention model, its analyses, and its job."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.commands import run_cli
from support.models import create_layers_model
from support.pages import check_report
from support.samples import NLI, NLI_ROWS, QA, read_jsonl, write_jsonl

import dinex as api
from dinex.config.job import LayersSectionConfig
from dinex.data.schema import Row, Task
from dinex.evaluation.layer_analysis import compare_losses, describe_weights
from dinex.evaluation.linear_probes import fit_probes, predict_with_probes
from dinex.models.config import LEVELS, LayerAttentionConfig, get_level
from dinex.models.networks.encoder import Encoder
from dinex.models.preprocessing.layer_attention import LayerAttentionPreprocessor
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.reports.layer_attention import format_collapse_notice
from dinex.training.config import TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import create_layers_task

FAMILIES = ["bert", "roberta", "distilbert"]
SHORT_ROW = {"premise": "A zookeeper's okapi naps.", "hypothesis": "It <mask> sleeps"}
LONG_ROW = {"premise": "A very long sentence indeed. " * 15, "hypothesis": "Another one. " * 40}


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, create_tiny_model, tmp_path_factory):
    return api.load(
        create_layers_model(
            tmp_path_factory.mktemp("layers"), create_tiny_model(request.param), NLI_ROWS
        )
    )


def test_levels_are_thirds_of_any_depth():
    def get_level_initials(depth):
        return "".join(get_level(layer, depth)[0] for layer in range(1, depth + 1))

    assert list(map(get_level_initials, (1, 2, 4, 6, 12))) == [
        "m",
        "lh",
        "lmmh",
        "llmmhh",
        "llllmmmmhhhh",
    ]


def test_layer_weights_are_per_row_and_independent_of_batch(model):
    (unbatched,) = model.interpret([SHORT_ROW], attention=True)
    long, batched = model.interpret([LONG_ROW, SHORT_ROW], attention=True)
    assert long["input_truncated"] and not unbatched["input_truncated"]
    assert (
        sum(unbatched["layer_weights"]) == pytest.approx(1) and len(unbatched["layer_weights"]) == 2
    )
    assert unbatched["layer_weights"][unbatched["layer"] - 1] == max(unbatched["layer_weights"])
    assert long["layer_weights"] != pytest.approx(unbatched["layer_weights"], abs=1e-3)
    for name in ("layer_weights", "probabilities"):
        assert batched[name] == pytest.approx(unbatched[name], abs=1e-5)
    assert (batched["words"], batched["attention"]) == (unbatched["words"], unbatched["attention"])
    assert "".join(unbatched["words"]["hypothesis"]) == "It<mask>sleeps"
    assert len(long["attention"]["hypothesis"]["premise"][0]) == len(long["words"]["hypothesis"])


@pytest.mark.parametrize("family", FAMILIES)
def test_states_and_attention_match_transformers(create_tiny_model, family):
    directory = create_tiny_model(family)
    examples = LayerAttentionPreprocessor(
        Tokenizer(directory), NLI, LayerAttentionConfig()
    ).build_examples(NLI_ROWS[:2])
    short, sequences = examples[0].sequence, [example.sequence for example in examples]
    inputs = {"input_ids": torch.tensor([short.ids])}
    if family == "bert":
        inputs["token_type_ids"] = torch.tensor([short.segments])
    reference = transformers.AutoModel.from_pretrained(directory, attn_implementation="eager")
    expected = reference(**inputs, output_hidden_states=True, output_attentions=True)
    encoder = Encoder(directory).eval()
    attention = encoder.compute_attention(short)
    torch.testing.assert_close(attention, torch.cat(expected.attentions).mean(1))
    torch.testing.assert_close(attention.sum(2), torch.ones(2, short.token_count))
    layer_states = torch.stack(encoder.compute_layer_states(sequences))[:, : short.token_count]
    torch.testing.assert_close(
        layer_states, torch.cat(expected.hidden_states[1:]), atol=1e-4, rtol=0
    )


def test_word_attention_sums_key_pieces_and_averages_query_pieces(create_tiny_model):
    from dinex.inference.alignment import compute_word_attention

    tokenizer, texts = Tokenizer(create_tiny_model("bert")), {"a": "okapi dog", "b": "cat okapi"}
    piece_count = len(tokenizer.encode_texts(["okapi"])[0])
    assert piece_count > 1
    size = 2 * piece_count + 5
    field_spans = [(1, piece_count + 3), (piece_count + 3, 2 * piece_count + 5)]
    token_attention = torch.arange(float(size))[None, :, None].expand(1, size, size)
    result = compute_word_attention(token_attention, texts, field_spans, tokenizer)
    assert result["words"] == {"a": ["okapi", "dog"], "b": ["cat", "okapi"]}
    mean, dog = (piece_count + 1) / 2, piece_count + 1
    assert result["attention"]["a"]["b"] == [[[mean, mean * piece_count], [dog, dog * piece_count]]]


def test_last_layer_ablation_on_single_field_task(create_tiny_model, tmp_path):
    rows = [Row(row.id, {"text": row.context[0]}, (), row.label) for row in NLI_ROWS]
    task, config = Task(("text",), NLI.labels), LayerAttentionConfig(mixing="last")
    model = api.load(create_layers_model(tmp_path, create_tiny_model("bert"), rows, task, config))
    (interpretation,) = model.interpret([{"text": "A dog runs"}], attention=True)
    assert (interpretation["layer_weights"], interpretation["level"]) == ([0, 1], "higher")
    assert np.shape(interpretation["attention"]["text"]["text"]) == (2, 3, 3)
    with pytest.raises(api.InputError, match="use interpret"):
        model.predict([{"text": "a"}])
    with pytest.raises(api.InputError, match="needs fixed labels"):
        LayerAttentionPreprocessor(Tokenizer(create_tiny_model("bert")), QA, config)


def test_gradient_is_invariant_to_checkpointing_and_micro_batching(
    create_tiny_model,
):
    def compute_gradients(batches, use_checkpointing):
        torch.manual_seed(0)
        training_task = create_layers_task(
            create_tiny_model("bert"), NLI_ROWS, NLI_ROWS, NLI, LayerAttentionConfig(), 0.3
        )
        if use_checkpointing:
            training_task.model.checkpoint_activations()
        for batch in batches:
            training_task.model.train()(training_task.build_examples(batch, None)).loss.backward()
        return [
            parameter.grad
            for parameter in training_task.model.parameters()
            if parameter.requires_grad
        ]

    accumulated = compute_gradients([NLI_ROWS[:2], NLI_ROWS[2:]], use_checkpointing=True)
    torch.testing.assert_close(
        accumulated, compute_gradients([NLI_ROWS], use_checkpointing=False), atol=1e-4, rtol=1e-3
    )


def test_linear_probe_finds_informative_layer():
    torch.manual_seed(0)
    labels, states = torch.randint(3, (600,)), torch.randn(600, 2, 8) * 50 + 1000
    states[torch.arange(600), 1, labels] += 400
    probes = fit_probes(states[:300], labels[:300].tolist(), 3)
    noise, signal = (
        (predict_with_probes(states[300:], *probes) == labels[300:, None]).float().mean(0)
    )
    assert noise < 0.45 and signal == 1


def test_loss_comparison_distinguishes_informative_from_uniform_weights():
    # Each row has one layer that is correct by a logit margin of 2, and one that is equally wrong.
    labels, correct_layers = np.zeros(200, int), np.arange(200) % 2
    logits = np.where((np.arange(2) == correct_layers[:, None])[:, :, None], [2.0, 0], [0, 2.0])
    comparison = compare_losses(np.eye(2)[correct_layers], logits, labels)
    assert comparison["own"]["loss"] == pytest.approx(math.log1p(math.exp(-2)))
    assert comparison["mean"]["loss"] == pytest.approx(math.log(2))
    assert comparison["another_row"]["excess_interval"] == pytest.approx((1, 1), abs=0.15)
    uniform_comparison = compare_losses(np.full((200, 2), 0.5), logits, labels)
    assert uniform_comparison["another_row"]["excess_interval"] == pytest.approx((0, 0), abs=1e-12)
    one_hot, uniform = map(describe_weights, (np.eye(2)[correct_layers], np.full((200, 2), 0.5)))
    assert (one_hot["entropy"], one_hot["variation"], one_hot["heaviest"]) == (0, 0.5, [100, 100])
    assert (uniform["entropy"], uniform["variation"]) == (pytest.approx(1), 0)


def create_pair_rows(row_count, start=0):
    rows = (NLI_ROWS[index % 5] for index in range(start, start + row_count))
    return [
        dataclasses.replace(
            row, id=str(index), fields=row.fields | {"premise": f"{index} <b> {row.context[0]}"}
        )
        for index, row in enumerate(rows, start)
    ]


@pytest.mark.slow
def test_layers_job_writes_analyses_and_model_reproduces_predictions(create_tiny_model, tmp_path):
    test_records = [row.to_canonical() for row in create_pair_rows(30, 100)]
    unlabelled_records = [test_records[0] | {"label": "-"}, test_records[1] | {"label": -1}]
    write_jsonl(tmp_path / "train.jsonl", [row.to_canonical() for row in create_pair_rows(60)])
    write_jsonl(tmp_path / "test.jsonl", test_records + unlabelled_records)
    write_jsonl(tmp_path / "hard.jsonl", test_records[:9])
    training = {"epochs": 3, "batch_size": 8, "learning_rate": 0.003}
    job = {
        "kind": "layers",
        "data": {"train": "train.jsonl", "test": "test.jsonl"},
        "layers": {
            "model": str(create_tiny_model("bert")),
            "hard": "hard.jsonl",
            "training": training,
        },
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert "with another row's" in run_cli(tmp_path, "run", "job.yaml").stdout
    output = tmp_path / "runs/job"
    metrics = json.loads((output / "metrics.json").read_text())
    predictions = read_jsonl(output / "predictions.jsonl")
    is_correct = [
        prediction["label"] == row["label"]
        for prediction, row in zip(predictions, test_records, strict=True)
    ]
    assert (metrics["accuracy"], metrics["data"]["test"]["no agreed label"]) == (
        sum(is_correct) / 30,
        2,
    )
    hard, easy = (metrics["layers"]["subsets"][name] for name in ("hard", "easy"))
    assert (hard["accuracy"], hard["rows"], easy["rows"]) == (sum(is_correct[:9]) / 9, 9, 21)
    assert len(hard["probes"]) == 2 and min(easy["probes"]) > 0.6
    loss = -np.mean(
        [
            math.log(prediction["probabilities"][row["label"]])
            for prediction, row in zip(predictions, test_records, strict=True)
        ]
    )
    assert metrics["layers"]["loss"]["own"]["loss"] == pytest.approx(loss, abs=1e-4)
    for level in LEVELS:
        expected_ids = [
            prediction["id"]
            for prediction, correct in zip(predictions, is_correct, strict=True)
            if correct and prediction["level"] == level
        ]
        assert [row["id"] for row in read_jsonl(output / f"levels/{level}.jsonl")] == expected_ids
    report = (output / "report.html").read_text()
    assert "<line" in report and ">&lt;</text>" in report
    check_report(output / "report.html")

    moved = shutil.move(output / "model", tmp_path / "moved")
    result = run_cli(tmp_path, "interpret", moved, "test.jsonl", "--output", "out.jsonl")
    interpretations = read_jsonl(tmp_path / "out.jsonl")
    assert "Ray" not in result.stderr and len(interpretations) == 32
    for actual, expected in zip(interpretations, predictions, strict=False):
        approximate_fields = {
            name: pytest.approx(expected[name], abs=1e-5)
            for name in ("probabilities", "layer_weights")
        }
        assert actual == expected | approximate_fields


def test_default_loss_trains_encoder_and_head_as_the_last_layer_ablation(create_tiny_model):
    def train_variant(config, depth_cost):
        torch.manual_seed(0)
        training_task = create_layers_task(
            create_tiny_model("bert"), NLI_ROWS, NLI_ROWS, NLI, config, depth_cost
        )
        train_model(
            training_task, TrainingConfig(1, 1, 1e-3, 1e-2, precision="fp32"), 0, WorkerContext()
        )
        states = training_task.model.eval().pool_layers(
            training_task.build_examples(NLI_ROWS, None)
        )
        return training_task.model.head(states[:, -1]), training_task.model.compute_weights(states)

    logits, weights = train_variant(LayerAttentionConfig(), LayersSectionConfig().depth_cost)
    expected_logits, _ = train_variant(LayerAttentionConfig(mixing="last"), None)
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
    assert weights.std(0).min() > 0.01


@pytest.mark.parametrize(
    ("row_counts", "expected"),
    [
        ([1, 0, 0, 4, 15, 80], "95% of the rows have the level 'higher'"),
        ([20, 0, 0, 0, 0, 80], None),
    ],
)
def test_report_states_when_rows_collapse_to_one_level(row_counts, expected):
    notice = format_collapse_notice({"weights": {"heaviest": row_counts}})
    first_clause = None if notice is None else notice.partition(",")[0]
    assert first_clause == expected
