"""Predictions that were stored without the readability columns are published with them."""

import json
import shutil

from support.samples import create_fact_rows, write_jsonl

from dinex.data.splits import load_splits
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.plan import ExplainPlan
from dinex.runtime.cluster import Cluster
from dinex.storage.shards import create_shards
from dinex.storage.store import ArtifactStore
from dinex.workflows.job_files import load_job


def test_stored_label_of_unreadable_row_is_withheld(create_tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "train.jsonl", create_fact_rows(30))
    write_jsonl(tmp_path / "test.jsonl", [{"text": "A dog runs."}, {"text": "แมวนอนอยู่บนเก้าอี้"}])
    job_values = {
        "data": {"train": "train.jsonl", "test": "test.jsonl"},
        "predictor": {"explanations": "none", "model": str(create_tiny_model("bert"))},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job_values))
    job = load_job(tmp_path / "job.yaml")
    plan = ExplainPlan(
        RunContext(job, ArtifactStore.from_location(job.store), Cluster(job.resources)),
        load_splits(job.data),
    )
    predictor_artifact = plan.predictor.artifact
    with predictor_artifact.open_model_writer() as directory:
        shutil.copy(create_tiny_model("bert") / "tokenizer.json", directory)
    predictor_artifact.mark_complete({})
    stored = {"label": "a", "probabilities": {"a": 0.9, "b": 0.1}, "input_truncated": False}
    (shard,) = create_shards(
        [(row.strip_annotations(), False) for row in plan.splits.rows["test"]], 2
    )
    plan.predict_stage.artifact.write_json(shard.name, [stored, stored])

    readable, unreadable = plan.predict_stage.iter_raw_predictions()
    assert readable == stored | {"input_unreadable": False, "unreadable_reason": None}
    assert (unreadable["label"], unreadable["probabilities"]) == (None, {})
    assert unreadable["input_unreadable"] is True
