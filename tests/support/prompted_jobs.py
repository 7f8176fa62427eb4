"""Jobs with a prompted generator and an entailment predictor, on the bundled demo corpus."""

import json

from dinex.data.sources.registry import SPLITS, get_dataset_files
from support.samples import FIXTURES, read_jsonl, write_jsonl

SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_demo_rows(split):
    return read_jsonl(get_dataset_files("demo", split, None)[0])


def create_tiny_entailment_model(directory):
    """Save a random NLI model. Its small vocabulary is that of the demo corpus."""
    import torch
    import transformers as hf

    encoder_directory = FIXTURES / "store-v1/bert"
    labels = dict(enumerate(["entailment", "neutral", "contradiction"]))
    config = hf.AutoConfig.from_pretrained(encoder_directory, id2label=labels)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    hf.AutoTokenizer.from_pretrained(encoder_directory).save_pretrained(directory)
    return directory


def write_demo_job(directory, test_row_count=8, **sections):
    """Write job.yaml with `sections`, and the demo's rows, to `directory`."""
    for split in SPLITS:
        rows = read_demo_rows(split)
        write_jsonl(
            directory / f"{split}.jsonl", rows[:test_row_count] if split == "test" else rows
        )
    job = {"data": {split: f"{split}.jsonl" for split in SPLITS}, **sections}
    (directory / "job.yaml").write_text(json.dumps(job))
    return directory / "job.yaml"
