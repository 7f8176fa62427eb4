import pytest
import torch
from support.samples import NLI_ROWS, QA_ROWS
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from dinex.engines.base import Instruction, Sampling
from dinex.engines.codec import Codec
from dinex.engines.config import EngineConfig
from dinex.engines.factory import create_engine
from dinex.engines.packed import engine as packed
from dinex.engines.packed.engine import sample_nucleus
from dinex.engines.packed.llama import Llama
from dinex.engines.packed.t5 import T5
from dinex.errors import InputError, RunError
from dinex.hardware import Hardware
from dinex.models.config import WeightLayout
from dinex.models.ops.int8 import Int8Head, Int8Linear, use_int8
from dinex.models.ops.onednn import is_x86, use_onednn
from dinex.models.preprocessing.prompts import render_prompt
from dinex.models.sources import ModelSource

MAX_NEW_TOKENS = 14
PROMPTS = [render_prompt(row, None, None) for row in NLI_ROWS + QA_ROWS] + [
    "Write a long story about a fox.",
    "Translate English to German: The train leaves at nine.",
]
INSTRUCTION = Instruction("Say this in other words", (("It is cold.", "The weather is chilly."),))
SENTENCES = ["Dogs bark.", *(row.explanation for row in NLI_ROWS[1:4])]
requires_x86 = pytest.mark.skipif(not is_x86(), reason="not an x86 processor")


def decode_output(tokenizer, ids):
    text = tokenizer.decode(ids, skip_special_tokens=True).strip()
    return text, ids[-1].item() != tokenizer.eos_token_id


@pytest.fixture(scope="module")
def flan_reference(flan_directory):
    """Run transformers' `generate` on one prompt at a time, without DINEX's code."""
    tokenizer = AutoTokenizer.from_pretrained(flan_directory)
    model = AutoModelForSeq2SeqLM.from_pretrained(flan_directory, dtype=torch.float32)
    inputs = (tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS)
    return [
        decode_output(tokenizer, model.generate(**encoding, max_new_tokens=MAX_NEW_TOKENS)[0])
        for encoding in inputs
    ]


@pytest.fixture(scope="module")
def chat_reference():
    model_directory = ModelSource.from_name("HuggingFaceTB/SmolLM2-135M-Instruct").fetch_files()
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    completions = []
    for sentence in SENTENCES:
        messages = [
            {"role": "user", "content": "Say this in other words:\nIt is cold."},
            {"role": "assistant", "content": "The weather is chilly."},
            {"role": "user", "content": f"Say this in other words:\n{sentence}"},
        ]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        completions.append(decode_output(tokenizer, output[0, inputs["input_ids"].shape[1] :]))
    return model_directory, completions


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packed", "ctranslate2", "transformers"])
def test_t5_matches_transformers_generate_and_marks_truncation(
    flan_directory, flan_reference, name
):
    engine = create_engine(flan_directory, EngineConfig(name), "cpu")
    assert {is_truncated for _, is_truncated in flan_reference} == {True, False}
    assert [
        (completion.text, completion.truncated)
        for completion in engine.generate(PROMPTS, MAX_NEW_TOKENS)
    ] == flan_reference
    assert engine.generate([], MAX_NEW_TOKENS) == []
    assert (
        len(set(engine.generate(PROMPTS[-2:-1] * 4, MAX_NEW_TOKENS, None, Sampling(1, range(4)))))
        > 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packed", "ctranslate2", "transformers"])
def test_chat_model_matches_transformers_generate(chat_reference, name):
    model_directory, expected = chat_reference
    completions = create_engine(model_directory, EngineConfig(name), "cpu").generate(
        SENTENCES, MAX_NEW_TOKENS, INSTRUCTION
    )
    assert [(completion.text, completion.truncated) for completion in completions] == expected


@pytest.mark.slow
def test_int8_llama_logits_are_close_to_fp32_and_batch_invariant(chat_reference):
    directory = chat_reference[0]
    prefix, prompts = Codec(directory).encode_prompts(SENTENCES, INSTRUCTION)

    @torch.inference_mode()
    def compute_logits(model, prompts):
        state = model.create_state_factory(prefix)(prompts)
        first_logits = state.prefill_batch()
        later_logits = state.decode_token(torch.full((len(prompts),), prompts[0][-1]))
        return torch.stack([first_logits, later_logits], 1)

    quantized_model = Llama(directory, quantize=True)
    logits = compute_logits(quantized_model, prompts * 3)[: len(prompts)]
    assert torch.equal(
        logits, torch.cat([compute_logits(quantized_model, [ids]) for ids in prompts])
    )
    expected = compute_logits(Llama(directory), prompts)[:, 0].log_softmax(1)
    divergence = (expected.exp() * (expected - logits[:, 0].log_softmax(1))).sum(1)
    assert divergence.mean() < 0.1


@pytest.mark.slow
def test_threads_share_the_chat_prefix_cache(chat_reference, monkeypatch):
    model_directory, expected = chat_reference
    monkeypatch.setattr(packed, "_MIN_ROWS_PER_THREAD", 1)
    completions = create_engine(model_directory, EngineConfig(), "cpu").generate(
        SENTENCES, MAX_NEW_TOKENS, INSTRUCTION
    )
    assert [(completion.text, completion.truncated) for completion in completions] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "ctranslate2"])
def test_int8_engine_generates_expected_text(flan_directory, name):
    engine = create_engine(flan_directory, EngineConfig(name, "int8"), "cpu")
    assert "fährt" in engine.generate(PROMPTS[-1:], MAX_NEW_TOKENS)[0].text


@requires_x86
@pytest.mark.parametrize("batch_shape", [(1,), (3,), (2, 70)])
@pytest.mark.parametrize("sign", [1, -1])
def test_int8_matmul_is_exact_at_range_limits(batch_shape, sign):
    torch.manual_seed(0)
    weight, states = (
        torch.randint(-63, 64, (40, 512)),
        torch.randint(-127, 128, (*batch_shape, 512)),
    )
    weight[:, :64], states[..., :64] = 63, 127 * sign
    network = torch.nn.Sequential(torch.nn.Linear(512, 40, bias=False))
    network[0].weight.data = weight / 4
    use_int8(network)
    scales = 2.0 ** torch.randint(-20, 20, (*batch_shape, 1))
    assert torch.equal(network(states * scales), states @ weight.T * scales / 4)
    assert not network(torch.zeros(*batch_shape, 512)).any()


@requires_x86
@torch.inference_mode()
def test_int8_head_recovers_the_exact_argmax():
    torch.manual_seed(0)
    linear, states = torch.nn.Linear(64, 3000, bias=False), torch.randn(500, 64)
    expected = linear(states).max(1)
    assert not torch.equal(Int8Linear(linear)(states).argmax(1), expected.indices)
    torch.testing.assert_close(Int8Head(linear)(states).max(1), expected)


@pytest.mark.slow
def test_int8_falls_back_to_fp32_on_unsupported_cpu(flan_directory, flan_reference, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    completions = create_engine(flan_directory, EngineConfig(precision="int8"), "cpu").generate(
        PROMPTS, MAX_NEW_TOKENS
    )
    assert [(completion.text, completion.truncated) for completion in completions] == flan_reference


@requires_x86
@pytest.mark.slow
def test_int8_t5_output_is_batch_invariant(flan_directory):
    config = EngineConfig(precision="int8")
    batched_completions = create_engine(flan_directory, config, "cpu").generate(PROMPTS * 3, 40)
    single_row_model = create_engine(
        flan_directory, config, "cpu", weight_layout=WeightLayout.FEW_ROWS
    )
    assert [
        single_row_model.generate([prompt], 40)[0] for prompt in PROMPTS
    ] * 3 == batched_completions


@pytest.mark.slow
def test_packed_output_is_batch_invariant_after_cache_growth(flan_directory, monkeypatch):
    expected = create_engine(flan_directory, EngineConfig("transformers"), "cpu").generate(
        PROMPTS, 40
    )
    engine = create_engine(flan_directory, EngineConfig("packed"), "cpu")
    assert any(completion.truncated for completion in expected)
    sampled = engine.generate(PROMPTS, 8, None, Sampling(1, range(12)))
    assert engine.generate(PROMPTS, 40) == expected
    monkeypatch.setattr(packed, "_MAX_BATCH_ROWS", 4)
    monkeypatch.setattr(packed, "_MIN_ROWS_PER_THREAD", 1)
    assert engine.generate(PROMPTS[::-1], 40) == expected[::-1]
    assert engine.generate(PROMPTS, 8, None, Sampling(1, range(12))) == sampled


@pytest.mark.slow
def test_bf16_engine_generates_expected_text(flan_directory):
    engine = create_engine(flan_directory, EngineConfig(precision="bf16"), "cpu")
    assert "fährt" in engine.generate(PROMPTS[-1:], MAX_NEW_TOKENS)[0].text


@pytest.mark.slow
@pytest.mark.skipif(torch.cpu.get_capabilities().get("amx_bf16", False), reason="AMX is untested")
def test_bf16_t5_logits_are_batch_invariant(flan_directory):
    single_row_model, batch_model = T5(flan_directory), T5(flan_directory)
    for model in (single_row_model, batch_model):
        layout = WeightLayout.FEW_ROWS if model is single_row_model else WeightLayout.ANY
        use_onednn(model.network, torch.bfloat16, model.is_decode_layer, layout)
    is_exact = Hardware.detect_local(use_gpu=False).has_fast_bf16
    prompts = Codec(flan_directory).encode_prompts(["Why?", *PROMPTS], None)[1]

    @torch.inference_mode()
    def compute_logits(model, batch):
        state = model.create_state_factory([])(batch)
        decode_logits = (
            state.decode_token(torch.full((len(batch),), token_id)) for token_id in (37, 1782, 19)
        )
        return torch.stack([state.prefill_batch(), *decode_logits], 1)

    single_row_logits = torch.cat(
        [compute_logits(single_row_model, [prompt]) for prompt in prompts[:5]]
    )
    # Without bf16 instructions this is fp32, whose rounding errors do not change a token.
    torch.testing.assert_close(
        compute_logits(batch_model, prompts)[:5],
        single_row_logits,
        rtol=0,
        atol=0 if is_exact else 1e-3,
    )


def test_nucleus_sampling_matches_token_probabilities():
    # The first three tokens reach 0.95, so their probabilities are renormalized by their sum, 0.97.
    logits = torch.tensor([0.02, 0.3, 0.6, 0.01, 0.07]).log().expand(970, -1)
    sampled_ids = sample_nucleus(logits, [(index + 0.5) / 970 for index in range(970)])
    assert sampled_ids.bincount(minlength=5).tolist() == [0, 300, 600, 0, 70]


def test_faulty_conversion_is_rejected_and_not_cached(create_tiny_model, tmp_path, monkeypatch):
    from ctranslate2.converters import TransformersConverter

    load_model = TransformersConverter.load_model

    def load_corrupt_model(*args, **kwargs):
        model = load_model(*args, **kwargs)
        model.decoder.final_layer_norm.weight.data.neg_()
        return model

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(TransformersConverter, "load_model", load_corrupt_model)
    with pytest.raises(RunError, match="disagrees"):
        create_engine(create_tiny_model("t5"), EngineConfig("ctranslate2"), "cpu")
    assert not list(tmp_path.rglob("model.bin"))


def test_default_engine_is_fp32_and_depends_on_device():
    assert EngineConfig().resolve_defaults("cpu") == EngineConfig("packed", "fp32")
    assert EngineConfig().resolve_defaults("cuda") == EngineConfig("transformers", "fp32")


def test_int8_requires_a_cpu_engine():
    int8_config = EngineConfig(precision="int8")
    assert int8_config.resolve_defaults("cpu") == EngineConfig("packed", "int8")
    assert int8_config.resolve_defaults("cuda") == EngineConfig("transformers", "fp32")
    with pytest.raises(InputError, match="not in int8"):
        EngineConfig("transformers", "int8").resolve_defaults("cpu")


@requires_x86
@pytest.mark.parametrize("instruction_set", ["AVX2", "AVX512", "DEFAULT"])
@pytest.mark.parametrize("shape", [(1, 8), (1, 5, 8), (10_000, 8), (2, 5000, 8)])
def test_onednn_linear_matches_torch_linear(monkeypatch, instruction_set, shape):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instruction_set)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4, bias=False))
    states, original_weight = torch.randn(shape), network[0].weight.detach()
    with torch.inference_mode():
        expected = network(states)
    use_onednn(network, is_decode_layer=lambda layer: layer == "1")
    original_weight.zero_()
    with torch.inference_mode():
        torch.testing.assert_close(network(states), expected)
