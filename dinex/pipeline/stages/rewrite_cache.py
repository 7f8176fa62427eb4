"""Detect cached SVG results that are invalid, although their keys are current.

Versions up to 0.3.0 stored reasoning tags as text, and stored completions that had all failed. Only
the content distinguishes these from valid results, which stay in use. Newer ones are not inspected.
"""

import itertools
from collections import Counter
from collections.abc import Iterable

from dinex.engines.completions import has_markup
from dinex.engines.failures import has_generation_failed
from dinex.pipeline.stages.augmentation import ADDED_FILE, REJECTED_FILE
from dinex.storage.shards import Shard
from dinex.storage.store import Artifact


def is_stage_invalid(artifact: Artifact) -> bool:
    """Whether the finished SVG `artifact` must not be used."""
    summary = artifact.read_summary()
    if "failed_ids" in summary:
        return False
    if has_generation_failed(summary["kept"], summary["rejected"]):
        return True
    rejected_records = artifact.read_lines(REJECTED_FILE)
    return any(
        has_markup(record["explanation"], record["source_explanation"])
        for record in itertools.chain(
            (record for _, record in artifact.read_lines(ADDED_FILE)), rejected_records
        )
    )


def remove_invalid_shards(artifact: Artifact, shards: Iterable[Shard]) -> None:
    """Delete those of `shards` that `artifact` holds and that must be generated again."""
    file_names = artifact.list_files()
    for shard in shards:
        if shard.name in file_names and _is_shard_invalid(artifact, shard):
            artifact.remove_file(shard.name)


def _is_shard_invalid(artifact: Artifact, shard: Shard) -> bool:
    try:
        results = list(zip(shard.items, artifact.read_json(shard.name), strict=True))
    except ValueError:
        # The store reports and recomputes a corrupt shard.
        return False
    pairs = [
        (text, candidate)
        for text, candidates in results
        for candidate in candidates
        if "detail" not in candidate
    ]
    reason_counts = Counter(candidate["reason"] for _, candidate in pairs)
    kept_count = reason_counts.pop(None, 0)
    return has_generation_failed(kept_count, reason_counts) or any(
        has_markup(candidate["text"], text) for text, candidate in pairs
    )
