"""A baseline runs in its own virtual environment. Its only argument is a JSON task file."""

import json
import sys
from pathlib import Path

WORK_DIRECTORY = Path(sys.argv[1]).parent
TASK = json.loads(Path(sys.argv[1]).read_text())


def read_rows(key: str) -> list[dict]:
    """Read the JSON Lines file whose path is `TASK[key]`."""
    return [json.loads(line) for line in Path(TASK[key]).read_bytes().splitlines()]


def write_rows(rows) -> None:
    (WORK_DIRECTORY / "out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_measurements(**measurements: object) -> None:
    (WORK_DIRECTORY / "measurements.json").write_text(json.dumps(measurements))
