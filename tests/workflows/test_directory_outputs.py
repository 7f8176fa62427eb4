"""A run replaces only what the same job wrote to its output directory."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.mock_s3 import select_files
from support.samples import read_jsonl, write_jsonl
from support.stored_job import STORED_SETTINGS, project, read_files, run_stored_job, s3, write_file

import dinex
from dinex.data.splits import DataConfig
from dinex.errors import InputError, RunError
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.reports.training_run import render_run_report
from dinex.workflows import explain_job
from dinex.workflows.evaluate import evaluate_file
from dinex.workflows.job_files import load_job, load_study
from dinex.workflows.predict import predict_file
from dinex.workflows.run import run_job
from dinex.workflows.study.runner import run_study
from dinex.workflows.submit import write_bundle

__all__ = ["project", "s3"]

RELEASED_RUN_MARKER = (
    "augmentation\njob.yaml\nlevels\nmetrics.json\nmodel\npredictions.jsonl\nreport.html\n"
    "tensorboard"
)
USER_FILES = (
    "augmentation/mine.jsonl",
    "levels/lower.jsonl",
    "model/NOTES.md",
    "model/onnx/config.json",
    "tensorboard/notes.txt",
    "notes.txt",
)


def evaluate_model(output):
    rows = write_jsonl(Path("labelled.jsonl"), [{"text": "I was billed twice", "label": "billing"}])
    request, data = InferenceRequest("explain", "runs/job/model"), DataConfig(train=str(rows))
    return evaluate_file(request, data, output, ["faithfulness.simulator=null"])


def copy_job_file(path):
    return write_file(path, Path("job.yaml").read_text() + f"# {path}\n")


def write_study(path):
    overrides = dict(override.split("=") for override in STORED_SETTINGS)
    study = {"jobs": {"demo": str(Path("job.yaml").absolute())}, "variants": {"eap": overrides}}
    return write_file(path, json.dumps(study))


@pytest.mark.parametrize("marker", [None, RELEASED_RUN_MARKER, ""], ids=["current", "0.3", "0.1"])
def test_rerun_keeps_user_files(project, marker):
    run_stored_job()
    if marker is not None:
        Path("runs/job/.dinex-output").write_text(marker)
        # Those versions wrote no model card.
        Path("runs/job/model/README.md").unlink()
    paths = [write_file(f"runs/job/{name}") for name in USER_FILES]
    run_stored_job("resources.patience=77")
    assert [path.read_text() for path in paths] == ["the user's own"] * len(paths)
    assert load_job(Path("runs/job/job.yaml")).resources.patience == 77


def test_rerun_deletes_only_recorded_stale_files(project):
    run_stored_job()
    write_file("runs/job/model/generator/notes.txt")
    run_stored_job(
        "predictor.explanations=none", "predictor.kind=bp", "predictor.training.epochs=1"
    )
    assert list(read_files("runs/job/model/generator")) == ["notes.txt"]
    assert dinex.load("runs/job/model").predict([{"text": "Hello"}])[0]["explanation"] is None


@pytest.mark.parametrize("name", ["predictions.jsonl", "job.yaml", "model/predictor/config.json"])
def test_rerun_rejects_edited_file(project, name):
    run_stored_job()
    path = Path("runs/job", name)
    path.write_text(path.read_text() + "\n")
    expected = read_files("runs/job")
    with pytest.raises(InputError, match=f"runs/job/{name} was modified"):
        run_stored_job()
    assert read_files("runs/job") == expected
    path.unlink()
    run_stored_job()
    assert path.read_bytes() == expected[name][:-1]


def test_rerun_rejects_symbolic_link_to_archived_model(project):
    run_stored_job()
    Path("runs/job/model").symlink_to(Path("runs/job/model").rename("archive").absolute())
    with pytest.raises(InputError, match="runs/job/model is a symbolic link"):
        run_stored_job()
    assert Path("runs/job/model").is_symlink()


@pytest.mark.parametrize("marker", [None, RELEASED_RUN_MARKER], ids=["current", "0.3"])
def test_other_commands_reject_run_output(project, marker):
    run_stored_job()
    if marker:
        Path("runs/job/.dinex-output").write_text(marker)
    expected = read_files("runs/job")
    with pytest.raises(InputError, match="holds the output of `dinex run"):
        evaluate_model("runs/job")
    with pytest.raises(InputError, match="holds the output of `dinex run"):
        run_study(load_study(write_study("study.yaml"), ["output=runs/job"]))
    request = InferenceRequest("explain", "runs/job/model")
    data = DataConfig(train="labelled.jsonl")
    with pytest.raises(InputError, match="would be lost"):
        predict_file(request, data, "runs/job/predictions.jsonl")
    assert read_files("runs/job") == expected


def test_evaluation_reruns_into_released_output(project):
    run_stored_job()
    for name in ("metrics.json", "predictions.jsonl", "report.html"):
        write_file(f"scores/{name}", "{}")
    write_file("scores/.dinex-output", "metrics.json\npredictions.jsonl\nreport.html")
    evaluate_model("scores")
    assert len(read_jsonl(Path("scores/predictions.jsonl"))) == 1
    with pytest.raises(InputError, match="holds the output of `dinex evaluate`"):
        run_stored_job("output=scores")


def test_same_named_job_files_get_separate_default_outputs(project):
    run_stored_job(path=copy_job_file("paper/esnli.yaml"))
    expected = read_files("runs/esnli")
    message = run_stored_job("resources.patience=77", path=copy_job_file("small/esnli.yaml"))
    assert read_files("runs/esnli") == expected
    assert message.endswith("are in runs/small-esnli")
    assert load_job(copy_job_file("other/small/esnli.yaml")).output.startswith("runs/small-esnli-")
    shutil.rmtree("runs/esnli")
    assert load_job(Path("small/esnli.yaml")).output == "runs/small-esnli"


def test_default_output_avoids_released_output_of_other_models(project):
    run_stored_job()
    Path("runs/job/.dinex-output").write_text(RELEASED_RUN_MARKER)
    other_path = write_file("small/job.yaml", "data: {dataset: demo}")
    assert load_job(other_path).output == "runs/small-job"
    assert load_job(Path("job.yaml"), ["seed=1", "predictor.model=other"]).output == "runs/job"


def test_same_named_study_files_get_separate_default_outputs(project):
    run_study(load_study(write_study("paper/table.yaml")))
    assert load_study(write_study("small/table.yaml")).config.output == "runs/small-table"
    notes = write_file("runs/table/runs/demo/eap/seed-0/notes.txt")
    assert run_study(load_study(Path("paper/table.yaml"))).endswith("are in runs/table")
    assert notes.is_file()


def test_explicit_output_of_other_job_file_is_rejected(project):
    run_stored_job()
    with pytest.raises(InputError, match=f"`dinex run {project}/job.yaml`, which would be lost"):
        run_stored_job("output=runs/job", path=copy_job_file("other.yaml"))


def test_same_job_reruns_after_edit_copy_or_rename(project, monkeypatch):
    def rerun_job(path, *overrides):
        assert run_stored_job(*overrides, path=path).endswith("are in runs/job")

    rerun_job("job.yaml")
    write_file("job.yaml", Path("job.yaml").read_text() + "resources: {patience: 50}\n")
    rerun_job("job.yaml")
    saved_job = Path("runs/job/job.yaml")
    saved_job.write_text(saved_job.read_text().replace("patience: 50", "patience: 60"))
    rerun_job(saved_job)
    assert load_job(saved_job).resources.patience == 60
    rerun_job(project / "job.yaml")
    monkeypatch.chdir(shutil.copytree(project, project.parent / "copy"))
    rerun_job("job.yaml")
    rerun_job(Path("job.yaml").rename("renamed.yaml"), "output=runs/job")


def test_submitted_job_keeps_identity_of_its_file(project, monkeypatch):
    overrides = [*STORED_SETTINGS, f"store={project}/store", f"output={project}/result"]
    for path in (Path("job.yaml"), copy_job_file("other.yaml")):
        (project.parent / path.stem).mkdir()
        write_bundle(load_job(path, overrides), project.parent / path.stem)
    run_job(load_job(Path("job.yaml"), overrides))

    def load_submitted_job(name):
        monkeypatch.chdir(project.parent / name)
        with monkeypatch.context() as patch:
            patch.setenv("RAY_ADDRESS", "local")
            patch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
            return load_job(Path("job.yaml"))

    assert run_job(load_submitted_job("job")).endswith(f"are in {project}/result")
    with pytest.raises(InputError, match="would be lost"):
        run_job(load_submitted_job("other"))


def test_conflict_during_run_keeps_user_file_and_results(project, monkeypatch):
    create_report = render_run_report

    def save_file_and_create_report(*arguments, **options):
        write_file("runs/job/report.html")
        return create_report(*arguments, **options)

    monkeypatch.setattr(explain_job, "render_run_report", save_file_and_create_report)
    with pytest.raises(InputError, match=r"report\.html .* The new results are in") as raised:
        run_stored_job()
    directory = Path(str(raised.value).rpartition(" ")[2])
    assert Path("runs/job/report.html").read_text() == "the user's own"
    assert len(read_jsonl(directory / "predictions.jsonl")) == 24
    assert dinex.load(directory / "model").predict([{"text": "Hello"}])[0]["label"]


def test_concurrent_runs_leave_one_complete_output(project):
    run_stored_job()
    expected = read_files("runs/job")
    del expected["job.yaml"]
    jobs = [
        load_job(Path("job.yaml"), [*STORED_SETTINGS, f"resources.patience={seconds}"])
        for seconds in range(100, 104)
    ]
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(run_job, jobs))
    saved_job = load_job(Path("runs/job/job.yaml"))
    assert saved_job.resources in [job.resources for job in jobs]
    assert read_files("runs/job").items() > expected.items()
    assert {path.name for path in Path("runs/job").glob(".*")} == {".dinex-lock", ".dinex-output"}


def test_kill_while_publishing_to_s3_leaves_complete_output(project, s3):
    output = f"output={s3.get_uri('run')}"
    run_stored_job(output)
    s3.put_object("run/model/NOTES.md", b"the user's own")
    old_files = select_files(s3.objects, "run/")
    s3.history.clear()
    run_stored_job(output, "predictor.training.epochs=1")
    new_files = select_files(s3.objects, "run/")
    assert new_files != old_files
    # Killing the process leaves the bucket in one of its intermediate states.
    interrupted_states = []
    for state in s3.history:
        if (files := select_files(state, "run/")) not in (old_files, new_files):
            assert "metrics.json" not in files
            staged_files = select_files(state, "run/.dinex-staging/")
            assert staged_files | {"model/NOTES.md": b"the user's own"} == new_files
            interrupted_states.append(state)
    state = interrupted_states[len(interrupted_states) // 2]
    s3.objects = {key: value for key, value in state.items() if ".dinex-lock" not in key}
    run_stored_job(output)
    assert select_files(s3.objects, "run/") == old_files
    assert not select_files(s3.objects, "run/.dinex-staging/")


def test_failed_upload_keeps_previous_output(project, s3):
    output = f"output={s3.get_uri('run')}"
    run_stored_job(output)
    expected = select_files(s3.objects, "run/")
    s3.is_write_denied = lambda key: key.endswith("predictor/model.safetensors")
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        run_stored_job(output, "resources.patience=77")
    assert select_files(s3.objects, "run/") == expected
    s3.is_write_denied = re.compile("run/report.html").fullmatch
    with pytest.raises(RunError, match="partly replaced"):
        run_stored_job(output)
    assert select_files(s3.objects, "run/.dinex-staging/") == expected
