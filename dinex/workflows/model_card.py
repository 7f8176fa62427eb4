"""The README.md of a model directory, in the format of the Hugging Face hub."""

import re
from pathlib import Path

from dinex.config.job import JobConfig
from dinex.data.schema import format_labels
from dinex.evaluation.schema import LayersRunMetrics, RunMetrics
from dinex.models.manifest import MODEL_CARD_FILE, Manifest
from dinex.reports.rendering import format_single_line, render_template
from dinex.reports.training_run import format_accuracy
from dinex.workflows.run_outputs import get_report_title


def write_model_card(
    directory: Path, job: JobConfig, manifest: Manifest, metrics: RunMetrics | LayersRunMetrics
) -> None:
    """It names no path, endpoint or row, since it is written to be published."""
    task, models = manifest.task, list_base_models(job, manifest)
    hub_models = [name for name in models.values() if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)]
    source = job.data.dataset or Path(str(job.data.train).partition("?")[0]).name
    text = render_template(
        "model_card.md",
        name=format_single_line(get_report_title(job.output)),
        manifest=manifest,
        models=models,
        hub_models=list(dict.fromkeys(hub_models)),
        labels=format_single_line(format_labels(task.labels)),
        source=format_single_line(source),
        row_counts={split: counts["used"] for split, counts in metrics["data"].items()},
        results=format_accuracy(metrics).splitlines(),
        has_demonstrations=bool(manifest.prompts),
    )
    (directory / MODEL_CARD_FILE).write_text(text, encoding="utf-8")


def list_base_models(job: JobConfig, manifest: Manifest) -> dict[str, str]:
    """Return the pretrained model of each role. A local one has only its directory's name."""
    is_direct = job.predictor.kind == "direct"
    names = {
        "layers": manifest.layers and job.layers.model,
        "teacher": job.teacher.model,
        "generator": manifest.generator and job.generator.model,
        "predictor": manifest.predictor and (job.generator if is_direct else job.predictor).model,
        "checker": manifest.checker and job.check.model,
    }
    return {
        role: format_single_line(Path(name).name if Path(name).expanduser().is_dir() else name)
        for role, name in names.items()
        if isinstance(name, str)
    }
