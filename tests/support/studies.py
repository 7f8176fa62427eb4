"""Run every shipped study with tiny models, on one Ray cluster, in the working directory."""

import csv
import json
import logging
from pathlib import Path

from dinex.runtime.cluster import Cluster
from dinex.runtime.resources import ResourcesConfig
from dinex.workflows.base import run_on_cluster
from dinex.workflows.job_files import load_study
from dinex.workflows.study.runner import StudyWorkflow
from support.language_models import create_scripted_model
from support.samples import FIXTURES, NLI_ROWS, QA_ROWS, write_jsonl

JOBS = Path(__file__).parents[2] / "jobs"
# Their small vocabularies make these quick to load and save.
ENCODER = FIXTURES / "store-v1/bert"
# This one has no e-SNLI job, and its predictor needs an NLI model.
OBQA_STUDY = JOBS / "studies/augmentation-obqa.yaml"
STUDIES = {
    f"{path.parents[1].name}-{path.stem}": path
    for path in sorted(JOBS.rglob("studies/*.yaml"))
    if path != OBQA_STUDY
}


def create_numbered_rows(rows, count, prefix):
    """Yield `count` canonical records, made unique by `prefix` and their index."""
    for index in range(count):
        row = rows[index % len(rows)]
        field_name, text = next(iter(row.fields.items()))
        unique_fields = {"id": f"{prefix}{index}", field_name: f"{text} ({prefix} {index})"}
        yield (
            row.to_canonical()
            | unique_fields
            | {"explanation": f"{row.explanation} See {prefix} {index}."}
        )


def write_csv(path, records):
    records = list(records)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        for record in records:
            if "choices" in record:
                writer.writerow(record | {"choices": json.dumps(record["choices"])})
            else:
                writer.writerow(record)


def write_datasets(root):
    """Write synthetic datasets below `root`, under the file names of the published ones."""
    statements = [
        {
            "sent0": "Dogs bark.",
            "sent1": f"Dogs fly {index}.",
            "label": "sent1",
            "explanation": f"No {index}",
        }
        for index in range(20)
    ]
    files = {
        "esnli/esnli_train_subset.jsonl": create_numbered_rows(NLI_ROWS, 40, "train"),
        "esnli/esnli_dev.csv": create_numbered_rows(NLI_ROWS, 5, "dev"),
        "esnli/esnli_test.csv": create_numbered_rows(NLI_ROWS, 20, "test"),
        "ecqa/cqa_data_train.csv": create_numbered_rows(QA_ROWS, 30, "train"),
        "ecqa/cqa_data_val.csv": create_numbered_rows(QA_ROWS, 5, "dev"),
        "ecqa/cqa_data_test.csv": create_numbered_rows(QA_ROWS, 10, "test"),
        "ecqa/cqa/dev_rand_split.jsonl": [{"id": f"test{index}"} for index in (0, 3, 4)],
        "obqa/train_complete.jsonl": create_numbered_rows(QA_ROWS, 20, "book"),
        "comve/train.csv": statements,
    }
    for name, records in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_records = write_csv if name.endswith(".csv") else write_jsonl
        write_records(root / name, records)


def write_masked_model(directory):
    import transformers as hf

    hf.AutoModelForMaskedLM.from_pretrained(ENCODER).save_pretrained(directory)
    hf.AutoTokenizer.from_pretrained(ENCODER).save_pretrained(directory)


def create_tiny_overrides():
    t5_directory = FIXTURES / "model-format-1/generator"
    encoder_keys = ("predictor.model", "augment.sss.model", "faithfulness.simulator")
    overrides = [f"{key}={ENCODER}" for key in encoder_keys]
    overrides += [
        f"generator.model={t5_directory}",
        "augment.cr.model=./masked",
        "predictor.max_input_tokens=256",
    ]
    for section in ("augment.svg", "judge", "reader"):
        overrides += [f"{section}.model={t5_directory}", f"{section}.engine.name=auto"]
        overrides += [f"{section}.engine.precision=fp32"]
    overrides += [
        f"{section}.training.epochs=1" for section in ("generator", "predictor", "augment.sss")
    ]
    overrides += ["generator.max_new_tokens=4", "generator.engine.precision=fp32"]
    overrides += ["augment.svg.max_new_tokens=4", "augment.svg.meaning.check=false"]
    return [*overrides, "augment.svg.model=./rewriter", "data.root=sets", "seeds=[0]"]


def main():
    logging.basicConfig()
    logging.getLogger("dinex").setLevel(logging.INFO)
    write_datasets(Path("sets"))
    write_masked_model("masked")
    create_scripted_model(Path("rewriter"), ["<|assistant|> hounds yap </s>"])
    overrides = create_tiny_overrides()
    with Cluster(ResourcesConfig()) as cluster:
        for name, path in STUDIES.items():
            jobs = {"recipe": "esnli, esnli-small", "reported": "esnli, ecqa"}.get(
                path.stem, "esnli"
            )
            run_on_cluster(
                StudyWorkflow(
                    load_study(path, [*overrides, f"only.jobs=[{jobs}]", f"output={name}"])
                ),
                cluster,
            )


if __name__ == "__main__":
    main()
