"""The help texts and the OpenAPI schema change only on purpose.

To update the snapshots, run `python tests/pins/test_interface_snapshots.py`.
"""

import json
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from dinex.cli import app
from dinex.serving.config import RequestLimits
from dinex.serving.routes import Api

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"
HELP_SNAPSHOTS = {"help/dinex.txt": []} | {
    f"help/{command}.txt": [command] for command in get_command(app).commands
}
SNAPSHOT_NAMES = ["openapi.json", *HELP_SNAPSHOTS]


def render_snapshot(name):
    if name == "openapi.json":
        schema = Api({}, RequestLimits()).create_app(None, loopback=True).openapi()
        return json.dumps(schema, indent=2) + "\n"
    arguments = [*HELP_SNAPSHOTS[name], "--help"]
    return CliRunner().invoke(app, arguments, prog_name="dinex", terminal_width=100).output


@pytest.mark.parametrize("name", SNAPSHOT_NAMES)
def test_interface_matches_snapshot(name):
    assert render_snapshot(name) == (SNAPSHOT_DIRECTORY / name).read_text()


def test_every_snapshot_has_an_interface():
    paths = SNAPSHOT_DIRECTORY.rglob("*.*")
    assert {str(path.relative_to(SNAPSHOT_DIRECTORY)) for path in paths} == set(SNAPSHOT_NAMES)


if __name__ == "__main__":
    for snapshot_name in SNAPSHOT_NAMES:
        (SNAPSHOT_DIRECTORY / snapshot_name).write_text(render_snapshot(snapshot_name))
