"""Disk-backed lists behave like lists, and keep a corpus out of memory."""

import json
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st
from support.samples import NLI_ROWS, create_fact_rows, write_jsonl

from dinex.data.disk_backed import DiskBackedList, filter_items
from dinex.hashing import compute_hash, compute_streamed_hash
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job

JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


@given(st.lists(st.integers()), st.slices(9))
def test_disk_backed_views_match_list_semantics(items, index_slice):
    odd_items = filter_items(DiskBackedList(items), lambda item: item % 2)
    assert list(odd_items[index_slice]) == [item for item in items if item % 2][index_slice]


@given(st.lists(JSON_VALUES))
def test_streamed_hash_equals_list_hash(items):
    assert compute_streamed_hash("a", iter(items), [DiskBackedList(NLI_ROWS)]) == compute_hash(
        "a", items, [NLI_ROWS]
    )


def test_dry_run_does_not_hold_corpus_in_memory(tmp_path, create_tiny_model, monkeypatch):
    # A dry run tokenizes rows in chunks. Both corpora must fill one, so that its size cancels out.
    monkeypatch.setattr("dinex.pipeline.stages.preflight._CHUNK_ROWS", 256)

    def measure_peak_bytes(row_count):
        data = {"train": str(write_jsonl(tmp_path / "train.jsonl", create_fact_rows(row_count)))}
        job = {
            "data": data,
            "store": str(tmp_path),
            "generator": {"model": str(create_tiny_model("t5"))},
        }
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        tracemalloc.start()
        run_job(
            load_job(tmp_path / "job.yaml", [f"predictor.model={create_tiny_model('bert')}"]),
            dry_run=True,
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    # The first call imports libraries. A row in memory takes about 600 bytes.
    _, small_peak, large_peak = (
        measure_peak_bytes(100),
        measure_peak_bytes(1_000),
        measure_peak_bytes(6_000),
    )
    assert (large_peak - small_peak) / 5_000 < 200
