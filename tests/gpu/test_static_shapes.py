"""The opt-in GPU path against the eager one. On a CPU it has the same shapes, and no graphs.

The models and the tokenizer are built here, so that a GPU machine needs no download and no Ray.
"""

import dataclasses
import random

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from dinex.data.schema import Row, Task
from dinex.engines.static_engine import StaticEngine
from dinex.engines.transformers_engine import TransformersEngine
from dinex.errors import RunError
from dinex.models.config import GeneratorConfig, LayerAttentionConfig, PredictorConfig
from dinex.models.ops import passes
from dinex.training.config import LoraConfig, PerturbationConfig, TrainingConfig
from dinex.training.context import MemoryConfig, WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import create_generator_task, create_layers_task, create_predictor_task

TASK = Task(("text",), ("a", "b"))
SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
T5_SIZES = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    torch.manual_seed(0)
    t5_options = T5_SIZES | {"vocab_size": 64, "dropout_rate": 0.0, "decoder_start_token_id": 0}
    networks = {
        "t5": hf.T5ForConditionalGeneration(hf.T5Config(**t5_options)),
        # Large weights give varied text, but would amplify rounding errors in training.
        "varied t5": hf.T5ForConditionalGeneration(
            hf.T5Config(**t5_options, initializer_factor=3.0)
        ),
        "llama": hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, intermediate_size=48)),
        "bert": hf.BertModel(hf.BertConfig(**SIZES, **NO_DROPOUT, intermediate_size=48)),
    }
    roles = ["pad_token", "eos_token", "unk_token", "cls_token", "sep_token", "mask_token"]
    special_tokens = {role: f"<{role}>" for role in roles}
    tokens = [*special_tokens.values(), *(f"w{index}" for index in range(58))]
    backend = Tokenizer(models.WordLevel(dict(zip(tokens, range(64), strict=True)), "<unk_token>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template="{{ messages[0].content }} w0", **special_tokens
    )
    directory = tmp_path_factory.mktemp("models")
    for name, network in networks.items():
        network.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    return {name: directory / name for name in networks}


def create_rows(count):
    generator = random.Random(0)

    def create_text(max_length):
        return " ".join(
            f"w{generator.randrange(58)}" for _ in range(generator.randint(1, max_length))
        )

    return [
        Row("", {"text": create_text(40)}, (), generator.choice("ab"), (create_text(12),))
        for _ in range(count)
    ]


def create_task(kind, directories):
    torch.manual_seed(0)
    rows = create_rows(150)
    if kind == "layers":
        return create_layers_task(directories["bert"], rows, rows[:4], TASK, LayerAttentionConfig())
    if kind == "predictor":
        items = [(row, row.explanations) for row in rows]
        config, perturbation = PredictorConfig("bp"), PerturbationConfig()
        return create_predictor_task(
            directories["bert"], items, items[:4], TASK, config, perturbation
        )
    lora = LoraConfig(4) if kind == "lora" else None
    directory = directories["t5" if kind == "t5" else "llama"]
    return create_generator_task(directory, rows, rows[:4], GeneratorConfig(), lora)


def compute_losses(task, worker, precision="fp32"):
    state = train_model(task, TrainingConfig(1, 8, precision=precision), 0, worker)
    return [*(step["loss"] for step in state.steps), state.epochs[0]["validation_loss"]]


@pytest.mark.parametrize("kind", ["t5", "llama", "lora", "predictor", "layers"])
def test_training_has_the_eager_losses_in_few_shapes(directories, device, kind, monkeypatch):
    worker = WorkerContext(device=device)
    expected = compute_losses(create_task(kind, directories), worker)
    shapes = []
    unpack_buffer = passes.StaticShape.unpack_buffer
    monkeypatch.setattr(
        passes.StaticShape,
        "unpack_buffer",
        lambda shape, buffer: shapes.append(shape) or unpack_buffer(shape, buffer),
    )
    worker = dataclasses.replace(worker, memory=MemoryConfig(cuda_graphs=True))
    assert compute_losses(create_task(kind, directories), worker) == pytest.approx(
        expected, rel=1e-3
    )
    assert 1 <= len(set(shapes)) <= 4 < len(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["t5", "llama", "predictor"])
def test_bf16_graphs_have_the_eager_losses(directories, kind):
    eager, replayed = (
        compute_losses(
            create_task(kind, directories), WorkerContext(device="cuda", memory=memory), "bf16"
        )
        for memory in (MemoryConfig(), MemoryConfig(cuda_graphs=True))
    )
    assert replayed == pytest.approx(eager, rel=0.05)


def test_sizes_round_up_to_a_logarithmic_number_of_values():
    sizes = {size: passes.round_up_size(size, 256) for size in range(1, 4097)}
    assert all(size <= rounded < max(size + 256, 1.5 * size + 1) for size, rounded in sizes.items())
    assert len(set(sizes.values())) <= 9


def test_training_stops_if_a_static_pass_is_wrong(directories, device, monkeypatch):
    create_buffer = passes.StaticShape.create_buffer
    monkeypatch.setattr(
        passes.StaticShape,
        "create_buffer",
        lambda shape, values, device: create_buffer(shape, [rows[::-1] for rows in values], device),
    )
    worker = WorkerContext(device=device, memory=MemoryConfig(cuda_graphs=True))
    with pytest.raises(RunError, match="differs from the eager pass"):
        compute_losses(create_task("predictor", directories), worker)


def test_generation_has_the_eager_text_in_few_shapes(directories, device):
    texts = [row.fields["text"] for row in create_rows(150)]
    expected = TransformersEngine(directories["varied t5"], "fp32", device).generate(texts, 12)
    engine = StaticEngine(directories["varied t5"], "fp32", device)
    for count in (150, 1, 3, 7, 30, 150):
        assert engine.generate(texts[:count], 12) == expected[:count]
    assert len(set(expected)) > 10 and len(engine.seen_shapes) <= 6


@pytest.mark.parametrize("engine_class", [TransformersEngine, StaticEngine])
def test_generation_halves_its_batch_after_running_out_of_memory(directories, device, engine_class):
    texts = [row.fields["text"] for row in create_rows(40)]
    engine = engine_class(directories["varied t5"], "fp32", device)
    expected, batch_sizes = engine.generate(texts, 12), []

    def fail_above_nine_rows(_module, _arguments, output):
        batch_sizes.append(len(output.last_hidden_state))
        if batch_sizes[-1] > 9:
            raise torch.OutOfMemoryError

    engine.network.encoder.register_forward_hook(fail_above_nine_rows)
    assert engine.generate(texts, 12) == expected
    assert 1 <= sum(size > 9 for size in batch_sizes) <= 3
