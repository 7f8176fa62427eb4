import json

import pytest
from support.commands import run_cli
from support.samples import FIXTURES, QA_ROWS, write_jsonl

from dinex.models.manifest import MANIFEST_FILE


def test_inspect_prints_column_mapping_and_canonical_rows(tmp_path):
    (tmp_path / "a.csv").write_text("Message,label,note\nHello,spam,x\nBye,ham,y\nHi,spam,z\n")
    stdout = run_cli(tmp_path, "inspect", "a.csv", "--column", "text=Message").stdout
    for expected in ("fixed-label", "text = Message", "not read   note", "spam (2), ham (1)"):
        assert expected in stdout
    records = [row.to_canonical() for row in QA_ROWS]
    lines = run_cli(
        tmp_path, "inspect", write_jsonl(tmp_path / "b.jsonl", records), "--jsonl"
    ).stdout
    assert [json.loads(line) for line in lines.splitlines()] == records


def test_output_is_utf8_in_any_locale(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    write_jsonl(tmp_path / "a.jsonl", [{"text": "Zoë"}])
    assert json.loads(run_cli(tmp_path, "inspect", "a.jsonl", "--jsonl").stdout)["text"] == "Zoë"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect missing.csv", "cannot read missing.csv"),
        ("inspect rows.csv --column text", "FIELD=NAME"),
        ("run missing.yaml", "cannot read the job file"),
        ("run job.yaml sed=1", "did you mean 'seed'"),
        ("run job.yaml", "no training data"),
        ("predict . rows.csv --output out.csv", "not a model directory"),
        ("interpret model rows.csv --output out.csv", "no column for 'premise'"),
        ("predict model rows.csv --output out.csv", "use interpret"),
        ("store nowhere", "there is no store"),
        ("predict newer rows.csv --output out.csv", "upgrade dinex"),
        ("predict corrupt rows.csv --output out.csv", "is corrupt"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(tmp_path, arguments, message):
    (tmp_path / "job.yaml").touch()
    (tmp_path / "rows.csv").write_text("text\nHello\n")
    for name, content in [("newer", '{"format": 99}'), ("corrupt", "{")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / MANIFEST_FILE).write_text(content)
    (tmp_path / "model").symlink_to(FIXTURES / "layers-format-2")
    result = run_cli(tmp_path, *arguments.split(), status=2)
    (line,) = result.stderr.splitlines()
    assert message in line and not result.stdout
