"""A row whose text a model cannot read gets no label, and has a reason."""

import pytest
from support.models import create_explain_model, create_layers_model
from support.samples import NLI, NLI_ROWS

import dinex
from dinex.models.config import GeneratorConfig

READABLE = {"premise": "A dog runs.", "hypothesis": "An animal moves."}
THAI = "แมวนอนอยู่บนเก้าอี้"
# BERT's vocabulary has these letters, and T5's does not.
HIRAGANA = "ねこはここにいます"


@pytest.fixture(scope="module")
def model(create_tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("explaining")
    config = GeneratorConfig("shared", max_new_tokens=2)
    return dinex.load(
        create_explain_model(
            directory, create_tiny_model("bert"), create_tiny_model("t5"), NLI, NLI_ROWS, config
        )
    )


@pytest.fixture(scope="module")
def layer_model(create_tiny_model, tmp_path_factory):
    return dinex.load(
        create_layers_model(tmp_path_factory.mktemp("layered"), create_tiny_model("bert"), NLI_ROWS)
    )


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"premise": THAI}, "100% of field 'premise' is outside the model's vocabulary"),
        ({"hypothesis": HIRAGANA}, "100% of field 'hypothesis' is outside the model's vocabulary"),
        ({"premise": "🐕🐕"}, "100% of field 'premise' is outside the model's vocabulary"),
        ({"premise": None}, "field 'premise' is empty"),
        ({"hypothesis": " \u200b"}, "field 'hypothesis' is empty"),
        ({"premise": "", "hypothesis": ""}, "field 'premise' is empty"),
    ],
)
def test_unreadable_row_has_no_label_and_others_are_predicted(model, overrides, reason):
    (expected,) = model.predict([READABLE])
    unreadable, readable = model.predict([READABLE | overrides, READABLE], without_explanation=True)
    assert unreadable["label"] is None and unreadable["explanation"] is None
    assert (unreadable["input_unreadable"], unreadable["unreadable_reason"]) == (True, reason)
    assert unreadable["probabilities"] == unreadable["probabilities_without_explanation"] == {}
    assert unreadable["explanations"] == [] and list(unreadable) == list(readable)
    assert (readable["input_unreadable"], readable["unreadable_reason"]) == (False, None)
    assert readable["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)


@pytest.mark.parametrize(
    "premise", ["Good dog 🐕🐕🐕🐕🐕🐕🐕🐕", f"The sign says {THAI[:3]}.", "?"]
)
def test_some_unknown_tokens_leave_a_row_readable(model, premise):
    (prediction,) = model.predict([READABLE | {"premise": premise}])
    assert prediction["label"] in NLI.labels


def test_empty_row_needs_no_supplied_explanation(model):
    rows = [{"premise": "", "hypothesis": ""}, READABLE | {"explanation": ["a", "b", "c"]}]
    empty, readable = model.predict(rows, use_explanation=True)
    assert empty["label"] is None and readable["explanations"] == ["a", "b", "c"]


def test_interpretation_of_unreadable_row_is_empty(layer_model):
    rows = [READABLE | {"premise": THAI}, {"premise": "", "hypothesis": ""}, READABLE]
    *unreadable_rows, readable = layer_model.interpret(rows, attention=True)
    for row in unreadable_rows:
        assert (row["label"], row["layer"], row["level"]) == (None, None, None)
        assert (row["layer_weights"], row["attention"], row["input_unreadable"]) == ([], {}, True)
    assert readable["words"]["premise"] == ["A", "dog", "runs", "."]
