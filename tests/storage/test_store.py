"""Artifact keys, completion markers, model downloads and shard reuse."""

import pytest
from pyarrow import fs
from support.samples import NLI_ROWS

from dinex.storage.shards import create_shards, enqueue_shards, iter_shard_results, process_shard
from dinex.storage.store import ArtifactStore


def test_key_depends_on_content_and_not_location(tmp_path):
    first, second = (
        ArtifactStore.from_location(str(tmp_path)),
        ArtifactStore.from_location(f"file://{tmp_path}/elsewhere"),
    )
    assert first.get_artifact("a", NLI_ROWS).key == second.get_artifact("a", list(NLI_ROWS)).key
    assert first.get_artifact("a", NLI_ROWS).key != first.get_artifact("a", NLI_ROWS[1:]).key


def test_artifact_is_complete_only_after_marker_is_written(tmp_path):
    artifact = ArtifactStore.from_location(str(tmp_path)).get_artifact("a")
    with pytest.raises(TypeError):
        artifact.mark_complete({"unwritable": object()})
    assert not artifact.is_complete
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    artifact.mark_complete({"rows": 3})
    assert artifact.read_summary() == {"rows": 3}


def test_remote_model_is_downloaded_once_per_version(tmp_path):
    artifact = ArtifactStore(
        fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "bucket"
    ).get_artifact("a")
    with artifact.open_model_writer() as directory:
        (directory / "weights").write_bytes(b"123")
    weights_path = artifact.get_local_model() / "weights"
    first_status = weights_path.stat()
    assert (
        weights_path.read_bytes() == b"123"
        and (artifact.get_local_model() / "weights").stat().st_ino == first_status.st_ino
    )
    with artifact.open_model_writer() as directory:
        (directory / "weights").write_bytes(b"4567")
    assert (artifact.get_local_model() / "weights").read_bytes() == b"4567"


def test_changed_item_recomputes_only_its_shard(tmp_path):
    artifact, items = ArtifactStore.from_location(str(tmp_path)).get_artifact("a"), list(range(10))
    names, pending_row_counts = enqueue_shards(artifact, create_shards(items, 4))
    assert list(pending_row_counts.values()) == [4, 4, 2]
    for name in [*names, names[0]]:
        process_shard(artifact, name, lambda shard_items: [item * 2 for item in shard_items])
    assert list(iter_shard_results(artifact, names)) == [item * 2 for item in items]
    items[5] = 99
    names, pending_row_counts = enqueue_shards(artifact, create_shards(items, 4))
    assert pending_row_counts == {names[1]: 4}
