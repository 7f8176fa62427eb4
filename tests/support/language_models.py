"""Run SVG and a study's judge in this process, and build chat models with a scripted output."""

import itertools
import json
from pathlib import Path

from dinex.config.loader import create_augment_job
from dinex.data.splits import DataConfig
from dinex.workflows.run import run_job
from support.samples import create_fact_rows, read_jsonl, write_jsonl

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}<|assistant|>"


def run_augment(rows, *overrides, method="svg", dry_run=False):
    """Augment all of `rows` in the working directory, and return the console's text."""
    write_jsonl(Path("in.jsonl"), rows)
    if method == "svg":
        overrides = ("meaning.check=false", "methods=[paraphrase]", *overrides)
    data = DataConfig(train="in.jsonl")
    job = create_augment_job(data, method, "out.jsonl", [], ["ratio=null", *overrides])
    return run_job(job, dry_run=dry_run)


def run_svg(server, *overrides, rows=None):
    """Run SVG against the mock endpoint `server`."""
    return run_augment(
        rows or create_fact_rows(4), f"endpoint.url={server.url}", "model=mock", *overrides
    )


def read_added():
    """Return the explanations that `run_augment` added."""
    return [row["explanation"] for row in read_jsonl(Path("out.jsonl"))]


def read_rejected():
    """Return the reason for each row that `run_augment` rejected, by its source id."""
    rows = read_jsonl(Path("out.jsonl.report/rejected.jsonl"))
    return {row["source_id"]: row["reason"] for row in rows}


def create_scripted_model(
    directory, scripts, *, template=CHAT_TEMPLATE, special=(), end_token=None
):
    """Save a Llama whose next token depends only on the previous one, as `scripts` specify.

    Each script is a string of tokens, and any other token is followed by itself. `special` tokens
    are marked as such, and `end_token` is listed only in generation_config.json.
    """
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = ["<unk>", "<s>", "</s>", "<|assistant|>", *special]
    words = dict.fromkeys([*special, "dogs", "bark", "loudly", *" ".join(scripts).split()])
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(special)
    hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(directory)
    config = hf.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=288,
    )
    network = hf.LlamaForCausalLM(config).requires_grad_(False)
    network.model.layers[0].self_attn.o_proj.weight.zero_()
    network.model.layers[0].mlp.down_proj.weight.zero_()
    network.model.embed_tokens.weight.copy_(torch.eye(len(vocabulary), 64))
    network.lm_head.weight.copy_(torch.eye(len(vocabulary), 64))
    for script in scripts:
        for token, next_token in itertools.pairwise(script.split()):
            network.lm_head.weight[vocabulary[next_token], vocabulary[token]] = 2
    network.save_pretrained(directory)
    end_ids = [vocabulary[token] for token in ("</s>", end_token) if token]
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": end_ids}))
    return directory
