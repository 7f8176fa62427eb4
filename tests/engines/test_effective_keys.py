"""The explanations' artifact key includes the effective precision of the CPU."""

import pytest
import torch
from support.samples import FIXTURES, create_fact_rows, write_jsonl

from dinex.config.job import JobConfig
from dinex.config.loader import apply_overrides
from dinex.data.splits import load_splits
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.plan import ExplainPlan
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore


@pytest.mark.parametrize(
    ("precision", "instruction_set", "has_bf16", "is_fp32"),
    [
        ("bf16", "AVX2", False, True),
        ("bf16", "AVX512", True, False),
        ("int8", "DEFAULT", False, True),
        ("int8", "AVX2", False, False),
    ],
)
def test_key_is_that_of_fp32_where_instructions_are_missing(
    tmp_path, monkeypatch, precision, instruction_set, has_bf16, is_fp32
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instruction_set)

    def compute_key(precision):
        overrides = {
            "data.train": str(write_jsonl(tmp_path / "rows.jsonl", create_fact_rows(30))),
            "generator.model": str(FIXTURES / "model-format-1/generator"),
            "generator.engine.precision": precision,
            "predictor.model": str(FIXTURES / "store-v1/bert"),
            "resources.gpu": False,
        }
        job = apply_overrides(JobConfig(output="out"), overrides)
        context = RunContext(
            job, ArtifactStore.from_location(str(tmp_path / "store")), Cluster(job.resources)
        )
        return ExplainPlan(context, load_splits(job.data)).explain_stage.artifact.key

    assert (compute_key(precision) == compute_key("fp32")) == is_fp32
