"""Fine-tuning decoder-only generators, in full and with LoRA."""

import pytest
import torch
import transformers as hf
from support.samples import NLI_ROWS
from support.training_runs import THREE_EPOCHS

from dinex.engines.config import EngineConfig
from dinex.engines.factory import create_engine
from dinex.models.config import GeneratorConfig
from dinex.models.networks.causal_generator import CausalGenerator
from dinex.models.networks.generator_base import GeneratorExample
from dinex.models.preprocessing.prompts import render_prompt
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.training.config import LoraConfig, TrainingConfig
from dinex.training.context import WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import create_generator_task

EXAMPLES = [
    GeneratorExample([3, 4, 5], [6, 7]),
    GeneratorExample(list(range(10, 30)), [8, 9, 10, 2]),
    GeneratorExample([5], [2]),
]
SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = {"sliding_window": 6}
MIXED_WINDOW = WINDOW | {
    "use_sliding_window": True,
    "layer_types": ["full_attention", "sliding_attention"],
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("mistral", WINDOW),
        ("qwen2", MIXED_WINDOW),
        ("qwen3", MIXED_WINDOW),
        ("smollm3", {}),
        ("gemma2", WINDOW),
    ],
)
def test_loss_and_gradients_equal_transformers_on_the_explanation_alone(tmp_path, family, options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SIZES, **options)
    reference = hf.AutoModelForCausalLM.from_config(config)
    reference.save_pretrained(tmp_path)
    expected_loss = 0
    for example in EXAMPLES:
        labels = torch.tensor([[-100] * len(example.source) + example.target])
        output = reference(torch.tensor([example.source + example.target]), labels=labels)
        expected_loss += output.loss * len(example.target)
    model = CausalGenerator(tmp_path)
    loss = model(EXAMPLES).loss
    torch.autograd.backward([loss, expected_loss])
    torch.testing.assert_close(loss, expected_loss)
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=1e-4, rtol=1e-3)


def train_and_export(model_directory, export_directory, lora, config, rows=NLI_ROWS):
    """Return the task, and its loss on `rows` just before the export."""
    torch.manual_seed(0)
    task = create_generator_task(model_directory, rows, rows, GeneratorConfig(), lora)
    train_model(task, config, 0, WorkerContext())
    loss = task.model.eval()(task.build_examples(rows, None)).loss.item()
    task.model.save_weights(export_directory)
    Tokenizer(model_directory).save_files(export_directory)
    return task, loss


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "flan"])
def test_lora_export_has_the_trained_loss_and_unchanged_embeddings(
    create_tiny_model, flan_directory, tmp_path, family
):
    directory = flan_directory if family == "flan" else create_tiny_model(family)
    task, trained_loss = train_and_export(directory, tmp_path, LoraConfig(4), THREE_EPOCHS)
    examples = task.build_examples(NLI_ROWS, None)
    original, exported = (type(task.model)(path).eval() for path in (directory, tmp_path))
    assert exported(examples).loss.item() == pytest.approx(trained_loss, rel=1e-4)
    assert trained_loss < original(examples).loss.item()
    for name in ("get_input_embeddings", "get_output_embeddings"):
        weights = [getattr(model.network, name)().weight for model in (original, exported)]
        assert torch.equal(*weights)


@pytest.mark.slow
def test_chat_model_generates_what_it_memorized_on_every_cpu_engine(create_tiny_model, tmp_path):
    rows = NLI_ROWS[2:4]
    config = TrainingConfig(epochs=40, learning_rate=1e-2, precision="fp32")
    train_and_export(create_tiny_model("llama"), tmp_path, None, config, rows)
    prompts = [render_prompt(row, None, None) for row in rows]
    for name in ("transformers", "packed", "ctranslate2"):
        completions = create_engine(tmp_path, EngineConfig(name), "cpu").generate(prompts, 16)
        assert [completion.text for completion in completions] == [row.explanation for row in rows]
        assert not any(completion.truncated for completion in completions)
