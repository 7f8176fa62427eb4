"""Training with CUDA graphs and the engine `static`, at the paper's sizes, against transformers.

The weights are random, so this needs neither Ray nor any download: only torch, transformers and
pyarrow. From the repository's root: PYTHONPATH=. python benchmarks/gpu.py
"""

import argparse
import gc
import math
import random
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from dinex.data.sampling import iter_chunks
from dinex.data.schema import Row, Task
from dinex.engines.config import EngineConfig
from dinex.engines.factory import create_engine
from dinex.hardware import Hardware
from dinex.models.config import GeneratorConfig, PredictorConfig
from dinex.models.preprocessing.prompts import render_prompt
from dinex.models.sources import ModelSource
from dinex.runtime.memory_estimates import ModelDimensions, estimate_training_bytes
from dinex.training.config import PerturbationConfig, TrainingConfig
from dinex.training.context import MemoryConfig, WorkerContext
from dinex.training.loop import train_model
from dinex.training.tasks import create_generator_task, create_predictor_task

BATCH_SIZE, MAX_NEW_TOKENS, VOCABULARY_SIZE, WARM_UP_STEPS = 32, 32, 30_000, 16
# The number of rows that a worker receives per call.
SHARD_ROW_COUNT = 256
MODEL_KINDS = ("predictor", "generator")
TASK = Task(("text",), ("a", "b", "c"))
HARDWARE = Hardware.detect_local()
MEMORY = MemoryConfig(cuda_graphs=True)
PRECISION = TrainingConfig().resolve_defaults(HARDWARE).precision


def save_model(directory: Path, kind: str, tiny: bool) -> Path:
    """Save a random model with the dimensions of Flan-T5-large or RoBERTa-large, unless `tiny`."""
    hidden_size, layer_count = (64, 2) if tiny else (1024, 24)
    torch.manual_seed(0)
    if kind == "generator":
        dimensions = {
            "d_model": hidden_size,
            "d_kv": hidden_size // 16,
            "d_ff": hidden_size * 11 // 4,
            "num_heads": 16,
        }
        dimensions |= {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
        network = hf.T5ForConditionalGeneration(hf.T5Config(num_layers=layer_count, **dimensions))
    else:
        dimensions = {
            "hidden_size": hidden_size,
            "intermediate_size": 4 * hidden_size,
            "num_attention_heads": 16,
        }
        config = hf.RobertaConfig(
            num_hidden_layers=layer_count, type_vocab_size=1, pad_token_id=0, **dimensions
        )
        network = hf.RobertaModel(config)
    network.save_pretrained(directory / kind)
    roles = ["pad_token", "eos_token", "unk_token", "cls_token", "sep_token", "mask_token"]
    special_tokens = {role: f"<{role}>" for role in roles}
    tokens = [*special_tokens.values(), *(f"w{number}" for number in range(VOCABULARY_SIZE))]
    tokenizer = Tokenizer(
        models.WordLevel({token: token_id for token_id, token in enumerate(tokens)}, "<unk_token>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(
        directory / kind
    )
    return directory / kind


def create_random_rows(row_count: int) -> list[Row]:
    """Approximate e-SNLI's length distribution, whose variance determines the cost of padding."""
    random_generator = random.Random(0)

    def create_text(median_length: int) -> str:
        length = min(120, 1 + int(random_generator.lognormvariate(0, 0.45) * median_length))
        return " ".join(f"w{random_generator.randrange(VOCABULARY_SIZE)}" for _ in range(length))

    return [
        Row("", {"text": create_text(30)}, (), random_generator.choice("abc"), (create_text(16),))
        for _ in range(row_count)
    ]


def train_with_dinex(kind: str, directory: Path, rows: list[Row]) -> list[float]:
    """Train for one epoch, and return the end time of each step."""
    if kind == "generator":
        training_task = create_generator_task(directory, rows, rows[:1], GeneratorConfig())
    else:
        items, config = [(row, row.explanations) for row in rows], PredictorConfig(kind=kind)
        training_task = create_predictor_task(
            directory, items, items[:1], TASK, config, PerturbationConfig()
        )
    worker_context = WorkerContext(device=HARDWARE.device, memory=MEMORY)
    steps = train_model(
        training_task, TrainingConfig(1, BATCH_SIZE, precision=PRECISION), 0, worker_context
    ).steps
    return [step["time"] for step in steps]


def train_baseline(kind: str, directory: Path, rows: list[Row]) -> list[float]:
    """Return each step's end time. Pre-tokenized rows and no loss sync favour this baseline."""
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    if kind == "generator":
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(directory, dtype=torch.float32)
    else:
        model = hf.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=3)
    model.to(HARDWARE.device).train()
    optimizer, end_times = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for batch in [
        create_baseline_batch(kind, tokenizer, chunk) for chunk in iter_chunks(rows, BATCH_SIZE)
    ]:
        ids, mask, labels = (tensor.to(model.device, non_blocking=True) for tensor in batch)
        with torch.autocast(HARDWARE.device, torch.bfloat16, enabled=PRECISION == "bf16"):
            loss = model(ids, mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_times.append(time.time())
    return end_times


def create_baseline_batch(kind: str, tokenizer, rows: list[Row]) -> tuple:
    if kind == "generator":
        texts = [render_prompt(row, None, None) for row in rows]
        labels = tokenizer([row.explanation for row in rows], padding=True, return_tensors="pt")
        labels = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
    else:
        texts = [f"{row.fields['text']} {row.explanation}" for row in rows]
        labels = torch.tensor([TASK.labels.index(row.label) for row in rows])
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    return inputs.input_ids, inputs.attention_mask, labels


def compare_training(kind: str, directory: Path, step_count: int) -> None:
    rows = create_random_rows(BATCH_SIZE * (WARM_UP_STEPS + step_count))
    step_milliseconds = []
    peak_sizes = []
    for implementation in (train_with_dinex, train_baseline):
        end_times = implementation(kind, directory, rows)[WARM_UP_STEPS - 1 :]
        step_milliseconds.append(1000 * (end_times[-1] - end_times[0]) / (len(end_times) - 1))
        peak_sizes.append(read_peak_gigabytes())
    dimensions = ModelDimensions.from_source(ModelSource.from_name(str(directory)))
    estimate = estimate_training_bytes(dimensions, MEMORY, 1) / 1e9
    print(
        f"train {kind}: {step_milliseconds[0]:.1f} ms a step against {step_milliseconds[1]:.1f}, "
        f"{step_milliseconds[1] / step_milliseconds[0]:.2f}x; "
        f"{peak_sizes[0]:.1f} GB against {peak_sizes[1]:.1f}, and estimated as {estimate:.1f}"
    )


def read_peak_gigabytes() -> float:
    """Return the peak reserved GPU memory since the previous call, or NaN on a CPU."""
    if HARDWARE.device != "cuda":
        return math.nan
    peak = torch.cuda.max_memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak / 1e9


def compare_generation(directory: Path, precision: str, row_count: int) -> None:
    """Compare throughput. With random weights no row ends early, which favours the baseline."""
    engine = create_engine(directory, EngineConfig("static", precision), HARDWARE.device)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(directory, dtype=dtype).to(HARDWARE.device)
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)

    def generate_with_dinex(texts: list[str]) -> list[str]:
        return [completion.text for completion in engine.generate(texts, MAX_NEW_TOKENS)]

    def generate_baseline(texts: list[str]) -> list[str]:
        terminated_texts = [f"{text} <eos_token>" for text in texts]
        inputs = tokenizer(terminated_texts, padding=True, return_tensors="pt").to(model.device)
        output = model.generate(
            inputs.input_ids, attention_mask=inputs.attention_mask, max_new_tokens=MAX_NEW_TOKENS
        )
        return [text.strip() for text in tokenizer.batch_decode(output, skip_special_tokens=True)]

    all_texts = [row.fields["text"] for row in create_random_rows(row_count + SHARD_ROW_COUNT)]
    for implementation in (generate_with_dinex, generate_baseline):
        implementation(all_texts[row_count:])
    for batch_size, texts in ((1, all_texts[:3]), (SHARD_ROW_COUNT, all_texts[:row_count])):
        rates, completions = [], []
        for implementation in (generate_with_dinex, generate_baseline):
            start_time = time.perf_counter()
            completions.append(
                [
                    completion
                    for chunk in iter_chunks(texts, batch_size)
                    for completion in implementation(chunk)
                ]
            )
            rates.append(len(texts) / (time.perf_counter() - start_time))
        match_count = sum(
            text == baseline_text for text, baseline_text in zip(*completions, strict=True)
        )
        print(
            f"generate in {precision}, {batch_size} at a time: {rates[0]:.1f} rows/s against "
            f"{rates[1]:.1f}, {rates[0] / rates[1]:.2f}x; "
            f"same text on {match_count} of {len(texts)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=96, help="after the warm-up; a multiple of 16")
    parser.add_argument("--rows", type=int, default=1024, help="rows to generate text for")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, to test this script")
    options = parser.parse_args()
    if HARDWARE.device != "cuda" and not options.tiny:
        parser.error("no CUDA device is available; --tiny runs on a CPU")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    name = torch.cuda.get_device_name() if HARDWARE.device == "cuda" else "CPU"
    print(name, PRECISION, "torch", torch.__version__, "transformers", hf.__version__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        with torch.device(HARDWARE.device):
            encoder, t5 = (
                save_model(Path(temporary_directory), kind, options.tiny) for kind in MODEL_KINDS
            )
        read_peak_gigabytes()
        compare_training("bp", encoder, options.steps)
        compare_training("generator", t5, options.steps)
        for precision in ("bf16", "fp32"):
            compare_generation(t5, precision, options.rows)


if __name__ == "__main__":
    main()
