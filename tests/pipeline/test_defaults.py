"""The method that a job gets from the keys that it sets."""

from pathlib import Path

import pytest
from support.samples import FIXTURES

from dinex.config.loader import create_job
from dinex.engines.config import GENERATOR_MODEL, EngineConfig, resolve_generator_engine
from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.models.config import ENCODER_MODEL, ENTAILMENT_MODEL, FINETUNED_GENERATOR_MODEL
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.defaults import resolve_explain_job
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore
from dinex.workflows.job_files import load_job

T5 = str(FIXTURES / "store-v1/t5")
ENDPOINT = ["generator.endpoint.url=http://127.0.0.1:1/v1", "generator.model=served"]
JOBS = Path(__file__).parents[2] / "jobs"


def resolve_job(job):
    with Cluster(job.resources, dry_run=True) as cluster:
        return resolve_explain_job(RunContext(job, ArtifactStore.from_location("unused"), cluster))


@pytest.mark.parametrize(
    ("overrides", "generator", "predictor"),
    [
        ([], ("prompt", GENERATOR_MODEL), ("entailment", ENTAILMENT_MODEL)),
        (ENDPOINT, ("prompt", "served"), ("entailment", ENTAILMENT_MODEL)),
        (["predictor.training.epochs=1"], ("prompt", GENERATOR_MODEL), ("bp", ENCODER_MODEL)),
        ([f"generator.model={T5}"], ("finetune", T5), ("bp", ENCODER_MODEL)),
        (["generator.share=0.5"], ("finetune", FINETUNED_GENERATOR_MODEL), ("bp", ENCODER_MODEL)),
        (["augment.methods=[eda]"], ("finetune", FINETUNED_GENERATOR_MODEL), ("bp", ENCODER_MODEL)),
    ],
)
def test_job_gets_the_method_that_its_keys_imply(overrides, generator, predictor):
    job = resolve_job(create_job(Path("job.yaml"), {}, overrides))
    assert (job.generator.mode, job.generator.model) == generator
    assert (job.predictor.kind, job.predictor.model) == predictor
    assert resolve_job(job) == job


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*ENDPOINT, "generator.mode=finetune"], "needs generator.mode=prompt"),
        ([*ENDPOINT, "augment.methods=[eda]"], "trains none"),
        ([*ENDPOINT, "generator.layout=shared"], "needs generator.layout=single"),
        (["generator.layout=shared", "predictor.kind=entailment"], "generator.layout=single"),
        (["predictor.kind=bp", "predictor.precision=int8"], "needs predictor.kind=entailment"),
    ],
)
def test_conflicting_keys_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        resolve_job(create_job(Path("job.yaml"), {}, overrides))


@pytest.mark.parametrize("name", ["comve", "ecqa", "esnli", "obqa"])
def test_paper_job_has_no_check_and_no_calibration(name):
    job = load_job(JOBS / "paper" / f"{name}.yaml")
    assert (job.check.model, job.predictor.calibrate) == (None, False)
    assert job.predictor.kind in ("bp", "eap") and job.generator.model == "google/flan-t5-large"


@pytest.mark.parametrize(
    ("name", "model_type", "hardware", "expected"),
    [
        ("auto", "llama", Hardware("cpu", False), ("packed", "int8")),
        ("auto", "llama", Hardware("cpu", False, cpu_precisions=("fp32",)), ("packed", "fp32")),
        ("auto", "qwen3", Hardware("cpu", False), ("ctranslate2", "fp32")),
        ("transformers", "llama", Hardware("cpu", False), ("transformers", "fp32")),
        ("auto", "llama", Hardware("cuda", True, has_vllm=True), ("vllm", "bf16")),
        ("auto", "llama", Hardware("cuda", True), ("transformers", "bf16")),
    ],
)
def test_chat_generator_gets_an_engine_and_precision_for_the_hardware(
    name, model_type, hardware, expected
):
    engine = resolve_generator_engine(name, None, "int8", model_type, hardware)
    assert engine == EngineConfig(*expected)
