import tomllib
from pathlib import Path

from support.commands import run_cli


def test_version_option_prints_project_version(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run_cli(tmp_path, "--version").stdout == f"dinex {project['version']}\n"


def test_column_option_rejects_two_columns_for_one_field(tmp_path):
    (tmp_path / "rows.csv").write_text("title,body,label\nLate,It came on Friday,delivery\n")
    options = ["--column", "text=title", "--column", "text=body"]
    assert "maps text twice" in run_cli(tmp_path, "inspect", "rows.csv", *options, status=2).stderr


def test_usage_error_does_not_quote_a_secret(tmp_path):
    stderr = run_cli(tmp_path, "store", "runs/store", "s3://KEY:abc/def@bucket/x", status=2).stderr
    assert "argument 3" in stderr and "abc/def" not in stderr
