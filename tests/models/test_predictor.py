"""The predictor, its preprocessing and its input perturbation."""

import dataclasses
from collections import Counter
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.samples import NLI, NLI_ROWS, QA, QA_ROWS, create_nli_row

from dinex.data.schema import Completion, ExplanationSet, Row, Task
from dinex.errors import InputError
from dinex.inference.label_predictor import LabelPredictor
from dinex.inference.schema import InferenceOptions
from dinex.models.config import PredictorConfig
from dinex.models.networks.encoder import Encoder
from dinex.models.networks.predictor import Predictor
from dinex.models.preprocessing.predictor import (
    MIN_EXPLANATION_TOKENS,
    PredictorPreprocessor,
    insert_choices,
)
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.training.config import PerturbationConfig
from dinex.training.loop import NoiseContext
from dinex.training.tasks import create_predictor_task

PAIR = Task(("sent0", "sent1"), ("sent0", "sent1"))
PAIR_ROWS = [
    Row(row.id, dict(zip(PAIR.fields, row.context, strict=True)), (), "sent1", row.explanations)
    for row in NLI_ROWS
]
VARIANTS = {
    "one explanation": (NLI, NLI_ROWS, 1, {}),
    "one for each label": (NLI, NLI_ROWS, 3, {}),
    "no explanation": (NLI, NLI_ROWS, 0, {"explanations": "none"}),
    "bp": (NLI, NLI_ROWS, 1, {"kind": "bp"}),
    "no cross-attention": (NLI, NLI_ROWS, 1, {"cross_attention": False}),
    "labels name fields": (PAIR, PAIR_ROWS, 1, {}),
    "joint choices": (QA, QA_ROWS, 1, {}),
    "separate choices": (QA, QA_ROWS, 1, {"choices": "separate"}),
}


@pytest.fixture(scope="module")
def tokenizer(create_tiny_model):
    return Tokenizer(create_tiny_model("bert"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_batch_logits_and_gradients_match_single_rows(create_tiny_model, tokenizer, variant):
    task, rows, explanation_count, options = VARIANTS[variant]
    config = PredictorConfig(**options)
    torch.manual_seed(0)
    model = Predictor(Encoder(create_tiny_model("bert")), task, config)
    if config.has_fusion:
        torch.nn.init.normal_(model.fused_head.weight)
    preprocessor = PredictorPreprocessor(tokenizer, task, config)
    examples = [
        preprocessor.build_example(
            row, [row.explanation * (index + 1) for index in range(explanation_count)]
        )
        for row in rows
    ]
    batch_logits = model.compute_logits(examples)
    for row_logits, row, example in zip(batch_logits, rows, examples, strict=True):
        candidate_count = len(task.get_candidates(row))
        torch.testing.assert_close(
            row_logits[:candidate_count], model.compute_logits([example])[0], atol=1e-4, rtol=0
        )
        assert (
            row_logits[candidate_count:].softmax(0).isnan().all()
            and row_logits[:candidate_count].unique().numel() == candidate_count
        )

    batch_gradients = torch.autograd.grad(model(examples).loss, model.parameters())
    row_gradients = torch.autograd.grad(
        sum(model([example]).loss for example in examples), model.parameters()
    )
    torch.testing.assert_close(batch_gradients, row_gradients, atol=1e-3, rtol=1e-3)


def test_eap_initially_equals_bp_and_encodes_explanation_once(create_tiny_model, tokenizer):
    logits = {}
    for kind in ("bp", "eap"):
        config = PredictorConfig(kind=kind, choices="separate")
        encoder = Encoder(create_tiny_model("bert"))
        example = PredictorPreprocessor(tokenizer, QA, config).build_example(
            QA_ROWS[1], ["Ships moor."]
        )
        torch.manual_seed(0)
        logits[kind] = Predictor(encoder, QA, config).compute_logits([example])
    assert (len(example.joint_sequences), len(example.explanation_sequences)) == (4, 1)
    torch.testing.assert_close(logits["bp"], logits["eap"])


@pytest.mark.parametrize(
    ("kind", "epoch", "expected"), [("bp", 0, 0.3), ("bp", 4, 0.1), ("eap", 1, 0.2)]
)
def test_perturbation_follows_schedule_and_masks_only_explanations(
    create_tiny_model, tokenizer, kind, epoch, expected
):
    row = NLI_ROWS[1]
    items = [(row, [row.explanation])] * 600
    config, schedule = PredictorConfig(kind=kind), PerturbationConfig(0.3, decay=0.5)
    training_task = create_predictor_task(
        create_tiny_model("bert"), items, items, NLI, config, schedule
    )
    clean = training_task.build_examples(items[:1], None)[0]
    mask_id = tokenizer.pretrained.mask_token_id
    length = len(tokenizer.encode_texts([row.explanation])[0])
    assert all(
        mask_id not in sequence.ids
        for sequence in clean.joint_sequences + clean.explanation_sequences
    )

    mask_counts = Counter()
    for noisy in training_task.build_examples(items, NoiseContext(epoch, Random(0))):
        masked_inputs = set()
        pairs = zip(
            clean.joint_sequences + clean.explanation_sequences,
            noisy.joint_sequences + noisy.explanation_sequences,
            strict=True,
        )
        for input_index, (before, after) in enumerate(pairs):
            for position, (old_id, new_id) in enumerate(zip(before.ids, after.ids, strict=True)):
                if old_id != new_id:
                    # In both inputs the explanation comes last, before one separator.
                    assert new_id == mask_id and -length - 1 <= position - len(before.ids) < -1
                    mask_counts[input_index] += 1
                    masked_inputs.add(input_index)
        assert len(masked_inputs) <= 1
    assert mask_counts.total() / (len(items) * length) == pytest.approx(expected, abs=0.012)
    assert mask_counts[0] / mask_counts.total() == pytest.approx(
        1 if kind == "bp" else 0.5, abs=0.06
    )


@given(
    st.lists(st.sampled_from(["ice", "melts", "when", "warm"])), st.integers(0, 5), st.integers()
)
def test_overlap_guard_inserts_distinct_choices_and_keeps_all_words(words, count, seed):
    choices = ("A", "B", "C")
    result = insert_choices(" ".join(words), choices, count, Random(seed)).split()
    assert [word for word in result if word not in choices] == words
    assert len(set(result) & set(choices)) == len(result) - len(words) == min(count, 3)


def test_predictor_input_is_independent_of_label(tokenizer):
    for task, row in [(QA, QA_ROWS[1]), (NLI, NLI_ROWS[0])]:
        preprocessor = PredictorPreprocessor(tokenizer, task, PredictorConfig(explanations="gold"))
        relabelled = [dataclasses.replace(row, label=label) for label in task.get_candidates(row)]
        examples = [
            preprocessor.build_example(
                relabelled_row, ExplanationSet.from_gold_row(relabelled_row).texts
            )
            for relabelled_row in relabelled
        ]
        assert all(
            (example.joint_sequences, example.spans)
            == (examples[0].joint_sequences, examples[0].spans)
            for example in examples
        )


@given(st.integers(1, 80), st.integers(0, 80))
def test_explanation_is_truncated_before_context_and_choices_never(
    tokenizer, question_length, explanation_length
):
    config = PredictorConfig(overlap_guard=0, max_input_tokens=48)
    preprocessor = PredictorPreprocessor(tokenizer, QA, config)
    row = dataclasses.replace(QA_ROWS[1], fields={"question": "why " * question_length})
    tokenized_row = preprocessor.tokenize_row(row, ["so " * explanation_length])
    length = len(preprocessor.assemble_example(tokenized_row).joint_sequences[0].ids)
    kept_lengths = len(tokenized_row.fields[0]), len(tokenized_row.explanations[0])
    assert tokenized_row.choices == tokenizer.encode_texts(row.choices)
    assert tokenized_row.truncated == (kept_lengths != (question_length, explanation_length))
    assert length == 48 if tokenized_row.truncated else length <= 48
    assert kept_lengths[0] == question_length or kept_lengths[1] == min(
        explanation_length, MIN_EXPLANATION_TOKENS
    )


def test_choices_over_token_limit_are_rejected(tokenizer):
    preprocessor = PredictorPreprocessor(tokenizer, QA, PredictorConfig(max_input_tokens=16))
    with pytest.raises(InputError, match=r"row Where wo: .*max_input_tokens=16"):
        preprocessor.build_example(QA_ROWS[1], ["because"])


@pytest.mark.parametrize("family", ["bert", "roberta", "t5"])
def test_special_tokens_in_text_are_encoded_as_text(create_tiny_model, family):
    tokenizer = Tokenizer(create_tiny_model(family))
    (ids,) = tokenizer.encode_texts(["a </s> <s> <mask> [SEP] [MASK] <pad> <extra_id_0> b"])
    assert not set(ids) & (set(tokenizer.pretrained.all_special_ids) - {tokenizer.unknown_id})


def test_mostly_unknown_text_is_rejected(create_tiny_model):
    tokenizer = Tokenizer(create_tiny_model("t5"))
    tokenizer.require_readable(["Plain words, and one sign: ☃"], "t5")
    with pytest.raises(InputError, match="unknown tokens"):
        tokenizer.require_readable(["荷物がまだ届いていません ok"], "t5")


def test_prediction_has_predicted_label_explanation_and_truncation_flags(
    create_tiny_model, tmp_path
):
    config = PredictorConfig(max_input_tokens=64)
    Predictor(Encoder(create_tiny_model("bert")), NLI, config).save_weights(tmp_path)
    Tokenizer(create_tiny_model("bert")).save_files(tmp_path)
    explanation_set = ExplanationSet(
        tuple(Completion(f"as {label}", label == "neutral") for label in NLI.labels)
    )
    long = create_nli_row("word " * 100, "A claim.", None, "")
    short, truncated = LabelPredictor(tmp_path, NLI, config, "cpu")(
        [(NLI_ROWS[0], explanation_set), (long, explanation_set)], InferenceOptions()
    )
    assert short["explanation"] == f"as {short['label']}"
    assert (short["truncated"], short["explanations_truncated"]) == (True, [False, False, True])
    assert (short["input_truncated"], truncated["input_truncated"]) == (False, True)
    assert sum(short["probabilities"].values()) == pytest.approx(1)
