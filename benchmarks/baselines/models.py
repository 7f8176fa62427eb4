"""The networks of a model directory, called in batches of 32 as a plain script would."""

import json
from pathlib import Path

import torch
import transformers as hf
from networks import (
    DEVICE,
    BpPredictor,
    LayerAttentionModel,
    create_bp_input,
    generate_texts,
    load_generator,
)
from safetensors.torch import load_file

BATCH_SIZE = 32


def _load_network(network_class, model, subdirectory):
    directory = Path(model, subdirectory)
    manifest = json.loads(Path(model, "dinex.json").read_text())
    encoder = hf.AutoModel.from_config(hf.AutoConfig.from_pretrained(directory))
    encoder.pooler = None
    network = network_class(encoder, len(manifest["task"]["labels"]))
    weights = load_file(directory / "model.safetensors")
    network.load_state_dict(
        {name.replace(".network", ""): tensor for name, tensor in weights.items()}
    )
    return manifest, hf.AutoTokenizer.from_pretrained(directory), network.to(DEVICE).eval()


@torch.inference_mode()
def _iter_outputs(network, tokenizer, inputs):
    for start in range(0, len(inputs), BATCH_SIZE):
        batch = tokenizer.pad(inputs[start : start + BATCH_SIZE], return_tensors="pt").to(DEVICE)
        outputs = network(**batch)
        yield from (
            dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)
        )


class Interpreter:
    def __init__(self, model):
        manifest, self.tokenizer, self.network = _load_network(LayerAttentionModel, model, "layers")
        self.labels = manifest["task"]["labels"]

    def __call__(self, rows):
        texts = [row["premise"] + self.tokenizer.sep_token + row["hypothesis"] for row in rows]
        return [
            {
                "label": self.labels[output["logits"].argmax()],
                "layer_weights": output["layer_weights"].tolist(),
            }
            for output in _iter_outputs(
                self.network, self.tokenizer, list(map(self.tokenizer, texts))
            )
        ]


class Explainer:
    def __init__(self, model):
        manifest, self.tokenizer, self.network = _load_network(BpPredictor, model, "predictor")
        self.labels, self.generator_config = manifest["task"]["labels"], manifest["generator"]
        self.generator = load_generator(Path(model, "generator"))

    def __call__(self, rows):
        prompts = [self.generator_config["prompt"].format_map(row) for row in rows]
        texts = generate_texts(
            *self.generator, prompts, self.generator_config["max_new_tokens"], BATCH_SIZE
        )
        return self.predict_labels([[row["premise"], row["hypothesis"]] for row in rows], texts)

    def predict_labels(self, contexts, texts):
        inputs = [
            create_bp_input(self.tokenizer, *pair) for pair in zip(contexts, texts, strict=True)
        ]
        distributions = (
            output["logits"].softmax(0)
            for output in _iter_outputs(self.network, self.tokenizer, inputs)
        )
        return [
            {
                "label": self.labels[scores.argmax()],
                "probabilities": scores.tolist(),
                "explanation": text,
            }
            for scores, text in zip(distributions, texts, strict=True)
        ]
