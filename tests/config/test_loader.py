from pathlib import Path

import pytest

from dinex.config.loader import to_yaml
from dinex.data.splits import DataConfig, load_splits
from dinex.errors import InputError
from dinex.models.preprocessing.prompts import check_prompt
from dinex.workflows.job_files import load_job

JOBS = Path(__file__).parents[2] / "jobs"
JOB_FILES = sorted(path for path in JOBS.rglob("*.yaml") if path.parent.name != "studies")


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, *overrides):
        (tmp_path / "mine.yaml").write_text(text)
        return load_job(tmp_path / "mine.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize("path", JOB_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_shipped_job_round_trips_through_yaml(load_text, path):
    job = load_job(path)
    assert load_text(to_yaml(job)) == job


@pytest.mark.parametrize(
    "path",
    [path for path in JOB_FILES if path.parent.name == "jobs" and "prompt:" in path.read_text()],
    ids=str,
)
def test_shipped_prompt_uses_all_dataset_fields(dataset_root, path):
    job = load_job(path)
    task = load_splits(DataConfig(job.data.dataset, str(dataset_root))).task
    check_prompt(task, job.generator)
    assert all(f"{{{name}}}" in job.generator.prompt for name in task.fields)


def test_overrides_take_precedence_and_keep_section_defaults(load_text):
    job = load_text(
        "seed: 1\ngenerator:\n  training: {learning_rate: 2e-5}\npredictor:\n",
        *("seed=2", "store=007", "augment.methods=[svg]", "data.columns.text=A = B"),
        *("predictor.cross_attention=false", "data.limit.test=null"),
    )
    assert (job.seed, job.store, job.output) == (2, "007", "runs/mine")
    assert (job.generator.training.learning_rate, job.generator.training.epochs) == (2e-5, 1)
    assert (job.augment.methods, job.data.columns) == (("svg",), {"text": "A = B"})
    assert job.predictor.cross_attention is False


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("predictor: {training: {epoch: 2}}", "seed=0", "'predictor.training.epoch' .*'epochs'"),
        ("", "genrator.model=x", "did you mean 'generator'"),
        (
            "",
            "predictor.kind=cnn",
            "predictor.kind='cnn'.*'bp', 'eap', 'nile', 'direct' or 'entailment'",
        ),
        ("", "predictor.kind=nile", "generator.layout"),
        ("", "predictor.kind=direct", "explanations=none"),
        ("variants: {}", "seed=0", "use dinex study"),
        ("", "generator.share=1.5", "generator.share.*less than or equal to 1"),
        ("", "generator.training.learning_rate=inf", "finite"),
        ("", "generator.training.precision=fp16", "'auto', 'fp32' or 'bf16'"),
        ("", "data=x", "data is a section"),
        ("", "seed", "key=value"),
        ("seed: 1\nseed: 2\n", "seed=0", "line 2.*duplicate"),
        ("seed: [1\n", "seed=0", "mine.yaml, line"),
        ("- a\n", "seed=0", "key: value"),
    ],
)
def test_invalid_config_error_names_the_problem(load_text, text, override, message):
    with pytest.raises(InputError, match=message):
        load_text(text, override)


@pytest.mark.parametrize(
    "content",
    [
        "seed: " + "[" * 100_000,
        "#" * 300_000,
        "a0: &a0 {b: 1}\n"
        + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
    ],
    ids=["deep", "long", "aliases"],
)
def test_oversized_job_file_is_rejected(load_text, content):
    with pytest.raises(InputError, match="over the limit"):
        load_text(content)
