"""The report of `dinex inspect`, and the job file that `dinex init` writes."""

import random

import pytest
from support.commands import run_cli
from support.samples import create_fact_rows, write_jsonl

from dinex.data.leakage import measure_leakage
from dinex.data.schema import Row
from dinex.data.splits import DataConfig, load_splits
from dinex.hardware import Hardware
from dinex.workflows.init_job import write_job
from dinex.workflows.job_files import load_job


def test_inspect_reports_balance_repeats_overlap_and_long_rows(tmp_path):
    irregular_rows = [{"text": "CASE 0!", "label": "b"}, {"text": "word " * 300, "label": "b"}]
    write_jsonl(tmp_path / "train.jsonl", create_fact_rows(6) + irregular_rows)
    write_jsonl(tmp_path / "test.jsonl", create_fact_rows(10)[4:])
    report = run_cli(tmp_path, "inspect", "train.jsonl", "test.jsonl").stdout
    for expected in (
        "the most frequent label has 62.5% of the rows, and the rarest 37.5%",
        "1 rows repeat an earlier one's text; 1 texts have more than one label",
        "about 1 rows",
        "2 of test.jsonl's 6 rows are in train.jsonl",
    ):
        assert expected in report


def test_leakage_is_high_only_if_explanations_name_label():
    labels = random.Random(0).choices(["cat", "dog"], k=1000)

    def measure_accuracy(create_explanation):
        rows = [
            Row("", {"text": "t"}, (), label, (create_explanation(index),))
            for index, label in enumerate(labels)
        ]
        return float(measure_leakage(rows).partition("label in ")[2].partition("%")[0])

    assert measure_accuracy(lambda index: f"It is a {labels[index]}.") == 100
    assert 40 < measure_accuracy(lambda index: f"It has {index % 7} spots.") < 60
    choice_rows = [
        Row("", {"question": "q"}, ("cat", "dog"), label, ("Dog, not cat.",)) for label in labels
    ]
    majority_count = max(labels.count("cat"), labels.count("dog"))
    assert f"correct in {majority_count / 10}%; chance is 50.0%" in measure_leakage(choice_rows)


def test_init_saves_options_and_does_not_overwrite(tmp_path, monkeypatch):
    lines = [
        "Body: #1,null,Why",
        *(f"Case {index},{'ab'[index % 2]},As {index}." for index in range(40)),
    ]
    (tmp_path / "007 [a].csv").write_text("\n".join(lines))
    columns = ["--column=text=Body: #1", "--column=label=null", "--column=explanation=Why"]
    run_cli(tmp_path, "init", "007 [a].csv", *columns, "--output", "job.yaml")
    job_text = (tmp_path / "job.yaml").read_text()
    monkeypatch.chdir(tmp_path)
    row = load_splits(load_job(tmp_path / "job.yaml").data).rows["train"][0]
    assert row.explanation == f"As {row.fields['text'][5:]}." and len(job_text.splitlines()) < 25
    assert "exists" in run_cli(tmp_path, "init", "007 [a].csv", *columns, status=2).stderr
    assert (tmp_path / "job.yaml").read_text() == job_text


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_init_adapts_job_to_dataset_and_hardware(tmp_path, device):
    def create_job(records):
        path = write_jsonl(tmp_path / f"{len(records)}.jsonl", records)
        data, job_path = DataConfig(train=str(path)), path.with_suffix(".yaml")
        write_job(data, job_path, Hardware(device, False), allows_teacher=False)
        return load_job(job_path)

    large_job = create_job(
        [row | {"label": f"l{index % 60}"} for index, row in enumerate(create_fact_rows(3000))]
    )
    assert large_job.data.limit.train == (1500 if device == "cpu" else None)
    assert large_job.predictor.kind == "entailment" and "Instruct" in large_job.generator.model
    unexplained_job = create_job(
        [{"text": f"{index} " + "word " * 300, "label": index % 2} for index in range(30)]
    )
    assert (
        unexplained_job.predictor.explanations == "none"
        and unexplained_job.predictor.max_input_tokens > 300
    )
    assert ("roberta" in unexplained_job.predictor.model) == (device == "cuda")
