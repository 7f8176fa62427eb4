"""`dinex doctor`, and how a job meets a GPU that is unusable or full."""

import json
from pathlib import Path

import pytest
import torch
from support.executors import force_in_process

from dinex.config.job import JobConfig
from dinex.errors import RunError
from dinex.runtime.resources import ResourcesConfig
from dinex.training.strategy import DdpStrategy
from dinex.workflows import doctor
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job


def list_problems(job):
    return [item.format_line() for item in doctor.iter_findings(job, None) if item.is_problem]


def test_doctor_names_each_problem_with_its_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor, "has_visible_gpu", lambda: False)
    assert not list_problems(JobConfig(store=str(tmp_path / "store")))
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(doctor, "has_visible_gpu", lambda: True)
    (tmp_path / "file").touch()
    store_problem, gpu_problem = list_problems(JobConfig(store=str(tmp_path / "file/store")))
    assert "is a file" in store_problem and "set store=" in store_problem
    assert "NVIDIA driver 580" in gpu_problem
    job = JobConfig(store=str(tmp_path), resources=ResourcesConfig(gpu=True))
    assert "there is no GPU" in list_problems(job)[0]


@pytest.mark.slow
def test_training_halves_its_micro_batch_after_running_out_of_memory(
    tmp_path, monkeypatch, create_tiny_model
):
    monkeypatch.chdir(tmp_path)
    force_in_process(monkeypatch)
    predictor = {"model": str(create_tiny_model("bert")), "explanations": "none"}
    Path("job.yaml").write_text(json.dumps({"data": {"dataset": "demo"}, "predictor": predictor}))
    accumulate_gradients = DdpStrategy.accumulate_gradients

    def run_with_memory(max_tokens):
        def fail_above_limit(strategy, examples, *arguments, **options):
            if sum(example.token_count for example in examples) > max_tokens:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return accumulate_gradients(strategy, examples, *arguments, **options)

        monkeypatch.setattr(DdpStrategy, "accumulate_gradients", fail_above_limit)
        run_job(load_job(Path("job.yaml"), [f"store=store-{max_tokens}", "output=out"]))
        summary = json.loads(Path("out/metrics.json").read_text())["training"]["predictor"]
        return [point["loss"] for point in summary["curve"]]

    assert run_with_memory(128) == pytest.approx(run_with_memory(10_000), rel=1e-4)
    with pytest.raises(RunError, match="activation_checkpointing"):
        run_with_memory(1)
