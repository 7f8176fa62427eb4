"""The tutorial's and the README's commands, taken from those pages, with their real models."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Run shell commands in a copy of the repository that uses this virtual environment."""
    for name in ("examples", "jobs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "Makefile", tmp_path)
    # Link the entire package, since Ray's workers import from the working directory first.
    (tmp_path / "dinex").symlink_to(ROOT / "dinex")
    (tmp_path / ".venv").symlink_to(BIN_DIRECTORY.parent)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BIN_DIRECTORY}:{os.environ['PATH']}")
    monkeypatch.setenv("MAKEFLAGS", "INSTALLED=")
    return lambda command: subprocess.check_output(command, shell=True, text=True)


def test_tutorial_commands_train_and_serve_a_model(shell):
    commands, request_command = read_code_blocks("docs/tutorial.md", "sh")
    init, run, serve = commands.splitlines()
    shell(init)
    shell(run)
    metrics = json.loads(Path("runs/plants/metrics.json").read_text())
    assert metrics["annotation"]["explanations_written"] >= 20
    with subprocess.Popen(serve.split(), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "http://127.0.0.1:8000" in server.stdout.readline()
            prediction = json.loads(shell(request_command))
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    assert prediction["label"] == "pests" and len(prediction["explanation"].split()) > 3


@pytest.mark.extended
def test_notebook_trains_evaluates_and_predicts(shell):
    notebook = nbformat.read("examples/quickstart.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": "examples"}}).execute()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(bool(line) for cell in cells for line in cell.source.splitlines()) < 10
    accuracy, table = (cell.outputs[-1]["data"]["text/plain"] for cell in cells[1:])
    assert float(accuracy) > 0.5 and "explanation" in table
    assert any("Predict" in output.get("text", "") for output in cells[0].outputs)


@pytest.mark.extended
def test_readme_commands_succeed(shell):
    lines = "".join(read_code_blocks("README.md", "sh")).splitlines()
    # Skip `dinex serve`, which the tutorial test covers, and the recursive `make test`.
    outputs = [shell(line) for line in lines if not line.startswith(("make test", "dinex serve"))]
    assert "because" in outputs[0]
    for name in re.findall(r"--output (\S+\.csv)", "\n".join(lines)):
        assert len(Path(name).read_text().splitlines()) > 5
    (script,) = read_code_blocks("README.md", "python")
    stdout = subprocess.check_output([sys.executable, "-P", "-c", script], text=True)
    assert stdout.startswith("billing")


def test_paper_recipe_runs_sss_svg_a_finetuned_generator_and_eap(shell):
    shell("dinex run jobs/diversify.yaml")
    metrics = json.loads(Path("runs/diversify/metrics.json").read_text())
    manifest = json.loads(Path("runs/diversify/model/dinex.json").read_text())
    assert all(metrics["augmentation"][method]["kept"] for method in ("sss", "svg"))
    assert (manifest["generator"]["mode"], manifest["predictor"]["kind"]) == ("finetune", "eap")
    assert metrics["accuracy"] > 0.7 and metrics["explanations"]["supports"] > 0.3
