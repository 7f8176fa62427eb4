"""`Trainer` with its defaults, which pads each batch to its longest row."""

import time

import torch
import transformers as hf
from networks import (
    BpPredictor,
    EapPredictor,
    LayerAttentionModel,
    Scorer,
    create_bp_input,
    load_encoder,
    load_generator,
    train_model,
)
from task import TASK, write_measurements

kind, rows, end_times, options = TASK["kind"], TASK["rows"], [], {}


class StepTimer(hf.TrainerCallback):
    def on_step_end(self, *_, **__):
        end_times.append(time.time())


def tokenize_and_pad(texts):
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def collate_eap_batch(batch):
    joint_texts = [tokenizer.sep_token.join([*row["fields"], row["explanation"]]) for row in batch]
    return {
        "joint_inputs": tokenize_and_pad(joint_texts),
        "explanation_inputs": tokenize_and_pad([row["explanation"] for row in batch]),
        "labels": torch.tensor([row["label_index"] for row in batch]),
    }


def encode_row(row):
    if kind == "bp":
        return create_bp_input(tokenizer, row["fields"], row["explanation"]) | {
            "labels": row["label_index"]
        }
    if kind == "layers":
        return {**tokenizer(tokenizer.sep_token.join(row["fields"])), "labels": row["label_index"]}
    return {**tokenizer(row["explanation"]), "labels": float(not row["label_index"])}


if kind == "generator":
    tokenizer, model = load_generator(TASK["model"])
    collator = hf.DataCollatorForSeq2Seq(tokenizer, model)
    rows = [tokenizer(row["prompt"], text_target=row["explanation"]) for row in rows]
else:
    tokenizer, encoder = load_encoder(TASK["model"])
    model = {
        "bp": BpPredictor,
        "eap": EapPredictor,
        "layers": LayerAttentionModel,
        "scorer": Scorer,
    }[kind](encoder, 3)
    if kind == "eap":
        collator, options = collate_eap_batch, {"remove_unused_columns": False}
    else:
        collator, rows = hf.DataCollatorWithPadding(tokenizer), list(map(encode_row, rows))
train_model(model, collator, rows, TASK["batch_size"], callbacks=[StepTimer()], **options)
write_measurements(start_time=end_times[TASK["warm_up_steps"] - 1], end_time=end_times[-1])
