"""A dry run rejects what a run would reject, and writes nothing."""

import json
import subprocess
from pathlib import Path

import pytest
from support.commands import run_cli
from support.samples import create_fact_rows, write_jsonl
from support.stored_job import project, read_files, run_eda, run_stored_job, s3, write_file

from dinex.errors import InputError
from dinex.workflows.job_files import load_job, load_study
from dinex.workflows.study.runner import run_study

__all__ = ["project", "s3"]


def dry_run_explain_job(*overrides):
    return run_stored_job(*overrides, dry_run=True)


def dry_run_layers_job(*overrides):
    return run_stored_job("kind=layers", "layers.model=bert", *overrides, dry_run=True)


def dry_run_augment_job(*overrides):
    write_jsonl(Path("rows.jsonl"), create_fact_rows(8))
    return run_eda("out.jsonl", *overrides, dry_run=True)


def dry_run_study(*overrides):
    study = {"jobs": {"demo": "job.yaml"}, "variants": {"bp": {"predictor.kind": "bp"}}}
    path = write_file("study.yaml", json.dumps(study))
    return run_study(load_study(path, overrides), dry_run=True)


DRY_RUNS = [dry_run_explain_job, dry_run_layers_job, dry_run_augment_job, dry_run_study]


@pytest.mark.parametrize(
    ("dry_run", "overrides", "message"),
    [
        (dry_run_explain_job, ["generator.model=bert"], "nor a chat model"),
        (dry_run_explain_job, ["generator.model=bert", "generator.mode=finetune"], "not a T5"),
        (dry_run_explain_job, ["generator.mode=prompt"], "needs a chat model"),
        (dry_run_explain_job, ["check.model=bert"], "not an entailment model"),
        (dry_run_explain_job, ["data.train=japanese.jsonl"], "unknown tokens"),
        (dry_run_explain_job, ["predictor.model=./no-weights"], "safetensors"),
        (dry_run_explain_job, ["seed=1", "resources.workers=9999"], "needs a CPU for each"),
        (dry_run_layers_job, ["layers.model=t5"], "not a text encoder"),
        (
            dry_run_augment_job,
            ["augment.methods=[cr]", "augment.cr.model=t5"],
            "not a text encoder",
        ),
        (dry_run_study, ["predictor.model=t5"], "not a text encoder"),
    ],
)
def test_dry_run_rejects_unusable_model_text_or_resources(project, dry_run, overrides, message):
    labels = ["account", "billing", "delivery", "fault"] * 10
    rows = [
        {"text": "荷物がまだ届いていません" + "ね" * index, "label": label, "explanation": "It is."}
        for index, label in enumerate(labels)
    ]
    write_jsonl(Path("japanese.jsonl"), rows)
    for path in Path("bert").glob("*.json"):
        write_file(Path("no-weights", path.name), path.read_text())
    with pytest.raises(InputError, match=message):
        dry_run(*overrides)


@pytest.mark.parametrize("dry_run", DRY_RUNS)
@pytest.mark.parametrize("key", ["output", "store"])
def test_dry_run_rejects_read_only_bucket(project, s3, dry_run, key):
    s3.is_write_denied = lambda key: True
    with pytest.raises(InputError, match=f"{key}=s3://bucket/result.* cannot be written"):
        dry_run(f"{key}={s3.get_uri('result')}")


@pytest.mark.slow
def test_dry_run_rejects_read_only_mount(project):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs permission to create a mount namespace")
    Path("disk").mkdir()
    wrapper = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none disk && "$@"', "sh"]
    arguments = ["run", "job.yaml", "output=disk/run", "--dry-run"]
    result = run_cli(project, *arguments, wrapper=wrapper, status=2)
    assert result.stderr == "error: output=disk/run cannot be written: Read-only file system\n"


@pytest.mark.parametrize("dry_run", DRY_RUNS)
def test_dry_run_shows_plan_first_and_writes_nothing(project, dry_run):
    stored_paths, stored_files = set(Path("store").rglob("*")), read_files("store")
    assert dry_run().startswith(("# cached: ", "# to run: "))
    assert (set(Path("store").rglob("*")), read_files("store")) == (stored_paths, stored_files)
    names = {path.name for path in project.iterdir()} - {"rows.jsonl", "study.yaml"}
    assert names == {"bert", "job.yaml", "store", "t5"}


def test_dry_run_leaves_no_object_in_bucket(project, s3):
    dry_run_explain_job(f"output={s3.get_uri('team/run')}", f"store={s3.get_uri('team/store')}")
    assert s3.objects == {}


def test_dry_run_output_is_valid_job_file(project):
    job = load_job(write_file("resolved.yaml", dry_run_explain_job("seed=3")))
    assert (job.seed, job.output, job.predictor.kind) == (3, "runs/job", "eap")
