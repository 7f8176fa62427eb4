"""Plain implementations of DINEX's networks on padded batches, and helpers for `Trainer`."""

import torch
import transformers as hf
from task import WORK_DIRECTORY
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compute_masked_mean(states, attention_mask):
    return (states * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


def create_output(logits, labels):
    loss = {} if labels is None else {"loss": functional.cross_entropy(logits, labels)}
    return {**loss, "logits": logits}


class BpPredictor(nn.Module):
    """Scores each choice from its token span, or fixed labels from the entire sequence."""

    def __init__(self, encoder, label_count):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, label_count or 1)

    def forward(self, input_ids, attention_mask, spans, token_type_ids=None, labels=None):
        states = self.encoder(input_ids, attention_mask, token_type_ids).last_hidden_state
        positions = torch.arange(states.shape[1], device=states.device)
        is_in_span = (positions >= spans[..., :1]) & (positions < spans[..., 1:])
        return create_output(
            self.head((is_in_span / is_in_span.sum(2, keepdim=True)) @ states).flatten(1), labels
        )


def create_bp_input(tokenizer, fields, explanation, choices=()):
    texts = [*fields, *choices, explanation]
    ids, segments, spans = [tokenizer.cls_token_id], [0], []
    for index, token_ids in enumerate(tokenizer(texts, add_special_tokens=False).input_ids):
        spans.append((len(ids), len(ids) + len(token_ids) + 1))
        ids += [*token_ids, tokenizer.sep_token_id]
        segments += [int(0 < index < len(texts) - 1)] * (len(token_ids) + 1)
    inputs = {"input_ids": ids, "spans": spans[len(fields) : -1] or [(0, len(ids))]}
    return inputs | {"token_type_ids": segments} if tokenizer.cls_token == "[CLS]" else inputs


class EapPredictor(nn.Module):
    def __init__(self, encoder, label_count, hidden_size=128):
        super().__init__()
        self.encoder, self.narrow = encoder, nn.Linear(encoder.config.hidden_size, hidden_size)
        self.cross_attentions = nn.ModuleList(
            nn.MultiheadAttention(hidden_size, 4, batch_first=True) for _ in "ab"
        )
        self.grus = nn.ModuleList(
            nn.GRU(2 * hidden_size, hidden_size // 2, batch_first=True, bidirectional=True)
            for _ in "ab"
        )
        self.head = nn.Linear(2 * hidden_size, label_count)

    def forward(self, joint_inputs, explanation_inputs, labels):
        encodings = [
            (self.narrow(self.encoder(**inputs)[0]), inputs["attention_mask"])
            for inputs in (joint_inputs, explanation_inputs)
        ]
        means = []
        for (states, attention_mask), (other_states, other_mask), cross_attention, gru in zip(
            encodings, encodings[::-1], self.cross_attentions, self.grus, strict=True
        ):
            attended_states, _ = cross_attention(
                states,
                other_states,
                other_states,
                key_padding_mask=other_mask == 0,
                need_weights=False,
            )
            means.append(
                compute_masked_mean(gru(torch.cat([states, attended_states], 2))[0], attention_mask)
            )
        return create_output(self.head(torch.cat(means, 1)), labels)


class LayerAttentionModel(nn.Module):
    def __init__(self, encoder, label_count):
        super().__init__()
        shape = (encoder.config.num_hidden_layers, encoder.config.hidden_size)
        self.encoder, self.head = encoder, nn.Linear(shape[1], label_count)
        self.centres_ND, self.keys_ND = (nn.Parameter(torch.zeros(shape)) for _ in "ab")

    def forward(self, input_ids, attention_mask, labels=None):
        layers = self.encoder(input_ids, attention_mask, output_hidden_states=True).hidden_states
        means = torch.stack([compute_masked_mean(layer, attention_mask) for layer in layers[1:]], 1)
        states = functional.layer_norm(means - self.centres_ND, means.shape[2:])
        layer_weights = (states * self.keys_ND).sum(2).softmax(1)
        return create_output(self.head((layer_weights[:, :, None] * states).sum(1)), labels) | {
            "layer_weights": layer_weights
        }


class Scorer(nn.Module):
    def __init__(self, encoder, _label_count=None):
        super().__init__()
        self.encoder = encoder.requires_grad_(False)
        self.head = nn.Linear(encoder.config.hidden_size, 1)

    def forward(self, input_ids, attention_mask, labels):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        scores = self.head(compute_masked_mean(states, attention_mask))[:, 0].sigmoid()
        return {"loss": functional.mse_loss(scores, labels), "logits": scores}


def load_encoder(directory):
    encoder = hf.AutoModel.from_pretrained(directory, dtype=torch.float32)
    return hf.AutoTokenizer.from_pretrained(directory), encoder


def load_generator(directory):
    generator = hf.AutoModelForSeq2SeqLM.from_pretrained(directory, dtype=torch.float32)
    return hf.AutoTokenizer.from_pretrained(directory), generator.to(DEVICE)


def generate_texts(
    tokenizer, generator, prompts, max_new_tokens, batch_size=32, sort_by_length=False
):
    ordered_prompts, texts = sorted(prompts, key=len) if sort_by_length else prompts, {}
    for start in range(0, len(prompts), batch_size):
        batch = ordered_prompts[start : start + batch_size]
        inputs = tokenizer(batch, padding=True, return_tensors="pt").to(DEVICE)
        ids = generator.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        texts.update(zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
    return [texts[prompt].strip() for prompt in prompts]


def train_model(
    model, collator, rows, batch_size, epochs=1, validation=None, callbacks=(), **options
):
    arguments = hf.TrainingArguments(
        WORK_DIRECTORY / "trainer",
        per_device_train_batch_size=batch_size,
        num_train_epochs=epochs,
        eval_strategy="epoch" if validation else "no",
        save_strategy="no",
        use_cpu=DEVICE == "cpu",
        **options,
    )
    trainer = hf.Trainer(model, arguments, collator, rows, validation, callbacks=list(callbacks))
    trainer.train()
    return trainer
