"""Packed sequences compared with transformers' forward pass over padded batches."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.samples import NLI_ROWS
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer, T5ForConditionalGeneration

from dinex.models.config import GeneratorConfig
from dinex.models.networks.encoder import Encoder
from dinex.models.networks.generator import Generator
from dinex.models.ops.attention import compute_packed_attention
from dinex.models.ops.dropout import apply_dropout
from dinex.models.ops.packing import Packing
from dinex.models.preprocessing.predictor import TokenSequence
from dinex.models.preprocessing.prompts import render_prompt
from dinex.training.tasks import create_generator_task


def assert_same_gradients(model, reference_model):
    expected = {
        name: parameter.grad
        for name, parameter in reference_model.named_parameters()
        if parameter.grad is not None
    }
    actual = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        tolerance = 1e-4 * gradient.abs().max().item() + 1e-6
        torch.testing.assert_close(actual[name], gradient, rtol=0, atol=tolerance, msg=name)


@pytest.mark.parametrize("model", ["tiny", pytest.param("flan", marks=pytest.mark.slow)])
def test_generator_loss_and_gradients_match_padded_batch(create_tiny_model, request, model):
    directory = (
        create_tiny_model("t5") if model == "tiny" else request.getfixturevalue("flan_directory")
    )
    training_task = create_generator_task(directory, NLI_ROWS, [], GeneratorConfig())
    examples = training_task.build_examples(NLI_ROWS, None)
    loss = training_task.model.eval()(examples).loss / sum(
        example.target_count for example in examples
    )
    loss.backward()

    reference = T5ForConditionalGeneration.from_pretrained(directory, dtype=torch.float32)
    batch = AutoTokenizer.from_pretrained(directory)(
        [render_prompt(row, None, None) for row in NLI_ROWS],
        text_target=[row.explanation for row in NLI_ROWS],
        padding=True,
        return_tensors="pt",
    )
    batch["labels"][batch["labels"] == 0] = -100
    expected_loss = reference(**batch).loss
    expected_loss.backward()
    torch.testing.assert_close(loss, expected_loss)
    assert_same_gradients(training_task.model.network, reference)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_encoder_states_and_gradients_match_padded_batch(create_tiny_model, family):
    directory = create_tiny_model(family)
    pairs = AutoTokenizer.from_pretrained(directory)(
        *zip(*(row.context for row in NLI_ROWS), strict=True)
    )
    segments = pairs.get("token_type_ids") or [[0] * len(ids) for ids in pairs["input_ids"]]
    encoder = Encoder(directory)
    states = encoder(
        [TokenSequence(*pair) for pair in zip(pairs["input_ids"], segments, strict=True)]
    )

    reference = AutoModel.from_pretrained(directory, attn_implementation="eager")
    padding_ids = {"input_ids": reference.config.pad_token_id}
    batch = {
        name: pad_sequence([torch.tensor(row) for row in rows], True, padding_ids.get(name, 0))
        for name, rows in pairs.items()
        if family == "bert" or name != "token_type_ids"
    }
    expected = reference(**batch).last_hidden_state[batch["attention_mask"].bool()]
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    for output in (states, expected):
        (output * direction).mean().backward()
    assert_same_gradients(encoder.network, reference)


def test_attention_with_negligible_dropout_matches_fused_kernel():
    packing = Packing([5, 2, 7], torch.device("cpu"))
    inputs = torch.randn(3, 14, 2, 4, generator=torch.Generator().manual_seed(0))
    fused_output, dropout_output = (
        compute_packed_attention(
            *inputs, packing, packing, scale=0.5, dropout_probability=dropout_probability
        )
        for dropout_probability in (0.0, 1e-12)
    )
    torch.testing.assert_close(fused_output, dropout_output)


@given(st.lists(st.tuples(*[st.sampled_from([1, 2, 9, 70, 120])] * 2), min_size=1, max_size=8))
def test_bucketed_attention_matches_per_row_attention(lengths):
    random, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    query_lengths, key_lengths = zip(*lengths, strict=True)
    input_lengths = (query_lengths, key_lengths, key_lengths)
    packed_inputs = [
        torch.randn(sum(sequence_lengths), 2, 4, generator=random)
        for sequence_lengths in input_lengths
    ]
    bias = torch.randn(1, 2, 120, 120, generator=random)
    expected = []
    for query, key, value in zip(
        *map(torch.split, packed_inputs, input_lengths, strict=True), strict=True
    ):
        scores = torch.einsum("lhd,mhd->hlm", query, key) / 2 + bias[0, :, : len(query), : len(key)]
        expected.append(torch.einsum("hlm,mhd->lhd", scores.softmax(-1), value))
    for is_training in (True, False):
        with torch.set_grad_enabled(is_training):
            actual = compute_packed_attention(
                *packed_inputs,
                Packing(query_lengths, cpu),
                Packing(key_lengths, cpu),
                bias,
                scale=0.5,
                dropout_probability=0,
            )
        torch.testing.assert_close(actual, torch.cat(expected))


def test_buckets_split_where_padding_exceeds_limit():
    packing = Packing([10, 10, 9, 4, 4, 3], torch.device("cpu"))
    bucket_lengths = {
        max_padding: [
            bucket.lengths_B.tolist() for bucket in packing.split_buckets(packing, max_padding)[0]
        ]
        for max_padding in (0, 19, 300)
    }
    assert bucket_lengths[0] == [[10, 10], [9], [4, 4], [3]]
    assert bucket_lengths[19] == [[10, 10, 9], [4, 4, 3]]
    assert bucket_lengths[300] == [[10, 10, 9, 4, 4, 3]]


def test_dropout_preserves_mean_and_draws_independent_seeded_masks():
    torch.manual_seed(0)
    first, second = (apply_dropout(torch.ones(200_000), 0.1) for _ in range(2))
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.004)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(apply_dropout(torch.ones(200_000), 0.1), first)


@pytest.mark.slow
def test_untied_flan_lm_head_survives_saving(flan_directory, tmp_path):
    from safetensors.torch import load_file

    Generator(flan_directory).save_weights(tmp_path)
    network = Generator(tmp_path).network
    original = load_file(flan_directory / "model.safetensors")["lm_head.weight"]
    assert torch.equal(network.lm_head.weight, original)
    assert not torch.equal(network.lm_head.weight, network.shared.weight)
    assert not network.config.scale_decoder_outputs
