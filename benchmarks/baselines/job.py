"""The default job as a plain script, with `datasets`, `Trainer` and `generate`."""

import random

import torch
import transformers as hf
from datasets import load_dataset
from networks import (
    BpPredictor,
    create_bp_input,
    generate_texts,
    load_encoder,
    load_generator,
    train_model,
)
from task import TASK, WORK_DIRECTORY, write_measurements

is_tuned = TASK["tuned"]
use_bf16 = TASK["fast_bf16"] if is_tuned else False
data = load_dataset("json", data_files=TASK["files"], cache_dir=str(WORK_DIRECTORY / "cache"))
hf.set_seed(0)


def train_and_save(model, name, collator, rows, validation):
    training_config, options = TASK[name]["training"], {}
    if is_tuned:
        options = {"train_sampling_strategy": "group_by_length", "optim": "adamw_torch_fused"}
        options |= {"bf16": use_bf16, "per_device_eval_batch_size": 32}
    options |= {key: training_config[key] for key in ("learning_rate", "weight_decay")}
    batch_size_and_epochs = (training_config["batch_size"], training_config["epochs"])
    trainer = train_model(
        model,
        collator,
        rows,
        *batch_size_and_epochs,
        validation,
        warmup_steps=training_config["warmup"],
        **options,
    )
    trainer.save_model(WORK_DIRECTORY / name)
    return trainer


def map_split(split, function, **options):
    return data[split].map(function, remove_columns=data[split].column_names, **options)


generator_tokenizer, generator = load_generator(TASK["generator"]["model"])
training_splits = [
    map_split(
        split,
        lambda rows: generator_tokenizer(rows["prompt"], text_target=rows["explanation"]),
        batched=True,
    )
    for split in ("generator_train", "generator_validation")
]
train_and_save(
    generator,
    "generator",
    hf.DataCollatorForSeq2Seq(generator_tokenizer, generator),
    *training_splits,
)

generator.eval().to(torch.bfloat16 if use_bf16 else torch.float32)
splits = ("train", "validation", "test")
prompts = [prompt for split in splits for prompt in data[split]["prompt"]]
max_new_tokens, batch_size = TASK["generator"]["max_new_tokens"], 64 if is_tuned else 32
texts = generate_texts(
    generator_tokenizer, generator, prompts, max_new_tokens, batch_size, sort_by_length=is_tuned
)
explanations = dict(zip(prompts, texts, strict=True))
del generator


def encode_row(row):
    choices, words = row["choices"], explanations[row["prompt"]].split()
    for choice in random.sample(choices, min(2, len(choices))):
        words.insert(random.randint(0, len(words)), choice)
    return create_bp_input(tokenizer, row["fields"], " ".join(words), choices) | {
        "labels": row["label_index"]
    }


tokenizer, encoder = load_encoder(TASK["predictor"]["model"])
*training_splits, test = (map_split(split, encode_row) for split in splits)
collator = hf.DataCollatorWithPadding(tokenizer)
outputs = train_and_save(
    BpPredictor(encoder, TASK["label_count"]), "predictor", collator, *training_splits
).predict(test)
write_measurements(accuracy=float((outputs.predictions.argmax(1) == outputs.label_ids).mean()))
