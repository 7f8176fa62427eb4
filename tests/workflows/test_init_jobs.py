"""Every job that `dinex init` writes runs, with limits that fit its rows."""

import contextlib
import csv
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.commands import run_cli
from support.samples import create_fact_rows, read_jsonl, write_jsonl

from dinex.data.splits import DataConfig, ExplanationFiles, load_splits
from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.models.preprocessing.entailment import PairPreprocessor
from dinex.models.preprocessing.few_shot import render_chat_prompt
from dinex.models.preprocessing.prompts import render_truncated_prompts
from dinex.models.preprocessing.statements import create_pairs
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.sources import ModelSource
from dinex.workflows import init_job
from dinex.workflows.init_job import write_job
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job

CPU = Hardware("cpu", False)
# Names that YAML would parse differently if they were not quoted.
COLUMN_NAMES = st.sampled_from(
    ["plain", "null", "007", "a: b", "#x, {y}", "two\nlines", "it's", "größe"]
)


def write_csv(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


def initialize_job(directory, records):
    path = write_jsonl(directory / "rows.jsonl", records)
    write_job(DataConfig(train=str(path)), directory / "job.yaml", CPU)
    return load_job(directory / "job.yaml")


def check_job(job):
    """Plan the job, and run every check that precedes training."""
    run_job(job, dry_run=True)


def load_tokenizer(model):
    return Tokenizer(ModelSource.from_name(model).fetch_files(weights=False))


@pytest.mark.slow
@settings(max_examples=6)
@example(row_count=40, explained_count=40, choice_word_count=0, column="null", has_second_file=True)
@example(
    row_count=120, explained_count=2, choice_word_count=0, column="a: b", has_second_file=False
)
@example(
    row_count=30, explained_count=30, choice_word_count=130, column="007", has_second_file=False
)
@given(
    row_count=st.integers(20, 80),
    explained_count=st.sampled_from([0, 1, 5, 80]),
    choice_word_count=st.sampled_from([0, 2, 100]),
    column=COLUMN_NAMES,
    has_second_file=st.booleans(),
)
def test_init_writes_a_job_that_passes_every_check(
    tmp_path_factory, row_count, explained_count, choice_word_count, column, has_second_file
):
    directory = tmp_path_factory.mktemp("init")
    records, explanations = [], []
    for index in range(row_count):
        choices = {}
        if choice_word_count:
            choices = {
                f"choice{number}": f"{number} {'word ' * choice_word_count}" for number in range(4)
            }
        label = choices[f"choice{index % 4}"] if choices else "ab"[index % 2]
        explanation = f"Because of case {index}." if index < explained_count else ""
        records.append({"id": f"r{index}", column: f"Case {index}", **choices, "label": label})
        explanations.append({"id": f"r{index}", "explanation": explanation})
    explanations_file = None
    if has_second_file and explained_count:
        explanations_file = "why, #1.csv"
        write_csv(directory / explanations_file, explanations[:explained_count])
    else:
        records = list(map(dict.__or__, records, explanations, strict=True))
    write_csv(directory / "rows.csv", records)
    data = DataConfig(
        train="rows.csv",
        columns={"question" if choice_word_count else "text": column},
        explanations=ExplanationFiles(explanations_file),
    )
    with contextlib.chdir(directory):
        write_job(data, directory / "job.yaml", CPU)
        job = load_job(directory / "job.yaml")
        assert job.data == data
        check_job(job)
    if row_count >= 30 and not choice_word_count:
        assert job.predictor.explanations == "generated"
        assert job.teacher.is_enabled == (explained_count < 16)


@pytest.mark.slow
def test_init_sizes_limits_with_the_real_tokenizers(tmp_path):
    # Codes have far more tokens than their word or character counts suggest.
    codes = " ".join(f"x{index}q{index % 7}z" for index in range(60))
    job = initialize_job(
        tmp_path, [row | {"text": f"{codes} {row['id']}"} for row in create_fact_rows(30)]
    )
    splits = load_splits(job.data)
    preprocessor = PairPreprocessor(
        load_tokenizer(job.predictor.model), job.predictor.max_input_tokens
    )
    requests = [(row, None, None) for row in splits.rows["train"]]
    max_input_tokens = job.generator.max_input_tokens
    prompts = render_truncated_prompts(
        requests, load_tokenizer(job.generator.model), max_input_tokens, render_chat_prompt
    )
    assert not any(is_truncated for _, is_truncated in prompts)
    for row in splits.rows["train"]:
        (pair,) = create_pairs(splits.task, row, row.explanation)
        assert not preprocessor.build_example(pair).truncated


@pytest.mark.parametrize(("memory_bytes", "size"), [(4e9, "360M"), (24e9, "1.7B")])
def test_init_fits_the_generator_to_memory_and_estimates(tmp_path, monkeypatch, memory_bytes, size):
    monkeypatch.setattr(init_job, "read_memory_bytes", lambda: memory_bytes)
    path = write_jsonl(tmp_path / "rows.jsonl", create_fact_rows(40))
    estimate = write_job(DataConfig(train=str(path)), tmp_path / "job.yaml", CPU)
    assert size in load_job(tmp_path / "job.yaml").generator.model
    assert {"360M": "of 1.1 GB", "1.7B": "of 3.8 GB"}[size] in estimate and "minutes" in estimate


@pytest.mark.slow
def test_init_writes_nothing_if_no_job_can_run(tmp_path):
    choices = ["word " * 600 + ending for ending in "ab"]
    records = [
        {"question": f"Case {index}", "choices": choices, "label": index % 2} for index in range(30)
    ]
    with pytest.raises(InputError, match="choices"):
        initialize_job(tmp_path, records)
    assert not (tmp_path / "job.yaml").exists()


@pytest.mark.long
def test_init_chooses_an_encoder_that_reads_the_script(tmp_path):
    records = [row | {"text": f"แมวนอนอยู่บนเก้าอี้ {row['id']}"} for row in create_fact_rows(30)]
    job = initialize_job(tmp_path, records)
    check_job(job)
    assert "multilingual" in job.predictor.model and job.predictor.explanations == "none"


@pytest.mark.long
def test_initialized_job_runs_and_learns_a_rare_label(tmp_path):
    common_templates = ["My parcel {} is late.", "Please resend invoice {}.", "Where is order {}?"]
    records = [
        {"text": common_templates[index % 3].format(index), "label": "normal"}
        for index in range(190)
    ]
    records += [{"text": f"Charger {index} caught fire.", "label": "urgent"} for index in range(20)]
    records[0]["explanation"] = "A late parcel is routine."
    write_jsonl(tmp_path / "rows.jsonl", records)
    run_cli(tmp_path, "init", "rows.jsonl", "--no-teacher")
    result = run_cli(tmp_path, "run", "job.yaml", "output=out")
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["macro_f1"] == 1 and "majority-class baseline" in result.stdout
    assert not any(
        row["input_unreadable"] for row in read_jsonl(tmp_path / "out/predictions.jsonl")
    )
