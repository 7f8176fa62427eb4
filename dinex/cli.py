"""The command line. Each command imports its dependencies lazily, to keep start-up fast."""

import io
import json
import logging
import math
import shlex
import sqlite3
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dinex.data.parsing import choice_labels
from dinex.errors import InputError, RunError
from dinex.runtime.process_tuning import (
    configure_process,
    skip_interpreter_teardown,
)
from dinex.storage.filesystem import reject_secret

if TYPE_CHECKING:
    from dinex.data.splits import DataConfig

log = logging.getLogger("dinex")
app = typer.Typer(
    help="Train and run NLP models that explain their answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or xlsx: a file, a directory, a pattern or a URI."
DataFile = Annotated[str, typer.Argument(metavar="FILE", help=_FORMATS)]
LabelAs = Annotated[choice_labels.LabelAs, typer.Option(help="How a label names its choice.")]
Sheet = Annotated[str | None, typer.Option(help="Of a workbook that has several.")]
Explanations = Annotated[
    str | None, typer.Option(metavar="FILE", help="A second file of them, joined on id.")
]
Column = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=NAME", help="Read FIELD from the column NAME."),
]
Output = Annotated[
    str,
    typer.Option(
        help="A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file. "
        "No suffix gives a directory of Parquet shards."
    ),
]
ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run's model directory, or a hub id.")
]
Engine = Annotated[
    str, typer.Option(help="auto, packed, ctranslate2, transformers, static or vllm.")
]
Precision = Annotated[
    str | None, typer.Option(help="Of generation: fp32, or the lossy int8 or bf16.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="Run every check, show the stages and the resolved job, and stop."
    ),
]
Address = Annotated[
    str | None, typer.Option(help="A running Ray's address. By default one is started.")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"dinex {version('dinex')}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


@app.command("run")
def run_command(
    job: Annotated[Path, typer.Argument(metavar="JOB.yaml")],
    overrides: Overrides = None,
    dry_run: DryRun = False,
    address: Address = None,
) -> None:
    """Run a job: train and evaluate a model that explains its answers, or only augment."""
    from dinex.workflows.job_files import load_job
    from dinex.workflows.run import run_job

    print(run_job(load_job(job, overrides or ()), address=address, dry_run=dry_run))


@app.command("study")
def study_command(
    file: Annotated[Path, typer.Argument(metavar="STUDY.yaml")],
    overrides: Overrides = None,
    dry_run: DryRun = False,
    address: Address = None,
) -> None:
    """Run a grid of jobs, variants and seeds, and compare them in one report."""
    from dinex.workflows.job_files import load_study
    from dinex.workflows.study.runner import run_study

    print(run_study(load_study(file, overrides or ()), address=address, dry_run=dry_run))


@app.command("submit")
def submit_command(
    job: Annotated[Path, typer.Argument(metavar="JOB.yaml")],
    address: Annotated[str, typer.Option(metavar="URL", help="Of the cluster's dashboard.")],
    overrides: Overrides = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's id, and do not wait for it.")
    ] = False,
) -> None:
    """Run a job of any kind, or a study, on a cluster. Show its log, and exit with its status."""
    from dinex.config.study_loader import is_study
    from dinex.runtime.job_client import JobSubmission
    from dinex.runtime.token_transport import validate_dashboard_url
    from dinex.workflows.job_files import load_job, load_study
    from dinex.workflows.submit import (
        JOB_ENTRYPOINT,
        STUDY_ENTRYPOINT,
        write_bundle,
        write_study_bundle,
    )

    # Validate first, since writing the bundle can fetch and copy 100 MB.
    validate_dashboard_url(address)
    with tempfile.TemporaryDirectory(prefix="dinex-") as bundle_directory:
        if is_study(job):
            write_study_bundle(load_study(job, overrides or ()), Path(bundle_directory))
            entrypoint = STUDY_ENTRYPOINT
        else:
            write_bundle(load_job(job, overrides or ()), Path(bundle_directory))
            entrypoint = JOB_ENTRYPOINT
        submission = JobSubmission(address, Path(bundle_directory), entrypoint)
    print(submission.id, flush=True)
    if detach:
        log.info("%s", submission.format_instructions())
    else:
        raise typer.Exit(submission.follow_logs())


@app.command("augment")
def augment_command(
    file: DataFile,
    method: Annotated[str, typer.Option(help="sss, svg, eda, rep or cr.")],
    output: Output,
    overrides: Overrides = None,
    extra: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A corpus for SSS to borrow from.")
    ] = None,
    column: Column = None,
    label_as: LabelAs = "auto",
    sheet: Sheet = None,
    explanations: Explanations = None,
    dry_run: DryRun = False,
    address: Address = None,
) -> None:
    """Add new explanations to a corpus, and write the added rows.

    Keys are those of a job. The method's own may be bare: ratio=null lifts the cap.
    """
    from dinex.config.loader import create_augment_job
    from dinex.workflows.run import run_job

    # As in `--extra *.csv`, where the shell puts several files after one option.
    positional_files = []
    if extra:
        positional_files = [argument for argument in overrides or () if "=" not in argument]
    key_overrides = [argument for argument in overrides or () if argument not in positional_files]
    corpora = [*(extra or ()), *positional_files]
    data_config = _create_data_config(file, column, label_as, sheet, explanations)
    job = create_augment_job(data_config, method, output, corpora, key_overrides)
    print(run_job(job, address=address, dry_run=dry_run))


@app.command("annotate")
def annotate_command(
    file: DataFile,
    output: Output,
    overrides: Overrides = None,
    column: Column = None,
    label_as: LabelAs = "auto",
    sheet: Sheet = None,
    explanations: Explanations = None,
    dry_run: DryRun = False,
    address: Address = None,
) -> None:
    """Have a teacher model write the missing explanations and labels, and write every row.

    Keys are those of a job. The teacher's own may be bare: model=NAME, labels=[spam,other].
    """
    from dinex.config.loader import create_annotate_job
    from dinex.workflows.run import run_job

    data_config = _create_data_config(file, column, label_as, sheet, explanations)
    job = create_annotate_job(data_config, output, overrides or ())
    print(run_job(job, address=address, dry_run=dry_run))


@app.command("inspect")
def inspect_command(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help=_FORMATS)],
    column: Column = None,
    label_as: LabelAs = "auto",
    sheet: Sheet = None,
    explanations: Explanations = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print the canonical rows.")] = False,
) -> None:
    """Show how files are read, what may mislead in them, and how they overlap."""
    from dinex.data.inspection import describe_dataset, describe_overlaps
    from dinex.data.parsing.columns import ColumnMapping
    from dinex.data.parsing.reader import Reader
    from dinex.data.sources.files import resolve_input_files
    from dinex.models.config import PredictorConfig

    data_config = _create_data_config(files[0], column, label_as, sheet, explanations)
    rows_by_file = {}
    for file in files:
        read_options = data_config.get_read_options("train")
        reader = Reader(ColumnMapping(data_config.columns), options=read_options)
        rows_by_file[file] = rows = reader.read(*resolve_input_files(file))
        if jsonl:
            sys.stdout.writelines(
                json.dumps(row.to_canonical(), ensure_ascii=False) + "\n" for row in rows
            )
            for reason, count in reader.skipped.items():
                log.info("Skipped %d rows: %s", count, reason)
            for notice in reader.notices:
                log.info("%s", notice)
        else:
            summary = describe_dataset(rows, reader, PredictorConfig.max_input_tokens)
            print(f"{file}\n{summary}\n" if len(files) > 1 else summary)
    if len(rows_by_file) > 1 and not jsonl:
        print(describe_overlaps(rows_by_file))


@app.command("init")
def init_command(
    file: DataFile,
    output: Annotated[Path, typer.Option(metavar="JOB.yaml")] = Path("job.yaml"),
    column: Column = None,
    label_as: LabelAs = "auto",
    sheet: Sheet = None,
    explanations: Explanations = None,
    teacher: Annotated[
        bool,
        typer.Option(help="Whether a teacher model writes explanations if the file lacks them."),
    ] = True,
) -> None:
    """Write a job file that fits this data and this machine."""
    from dinex.workflows.init_job import write_job

    data_config = _create_data_config(file, column, label_as, sheet, explanations)
    print(write_job(data_config, output, allows_teacher=teacher))
    print(f"Wrote {output}. To train: dinex run {shlex.quote(str(output))}")


@app.command("predict")
def predict_command(
    model: ModelArgument,
    file: DataFile,
    output: Output,
    overrides: Overrides = None,
    column: Column = None,
    sheet: Sheet = None,
    explanations: Explanations = None,
    engine: Engine = "auto",
    precision: Precision = None,
    show_input: Annotated[
        bool, typer.Option("--show-input", help="Add the exact text that the predictor read.")
    ] = False,
    without_explanation: Annotated[
        bool,
        typer.Option("--without-explanation", help="Add the probabilities with it erased."),
    ] = False,
    use_explanation: Annotated[
        bool, typer.Option("--use-explanation", help="Read the file's, and generate none.")
    ] = False,
    address: Address = None,
) -> None:
    """Answer and explain each row of a file, in order. The keys are store and resources."""
    from dinex.inference.schema import InferenceOptions
    from dinex.pipeline.stages.batch_inference import InferenceRequest
    from dinex.workflows.predict import predict_file

    options = InferenceOptions(show_input, without_explanation, use_explanation)
    request = InferenceRequest("explain", model, options, engine, precision)
    data = _create_data_config(file, column, sheet=sheet, explanations=explanations)
    predict_file(request, data, output, overrides or (), address)


@app.command("evaluate")
def evaluate_command(
    model: ModelArgument,
    file: DataFile,
    output: Annotated[str, typer.Option(metavar="DIR", help="For metrics.json and the report.")],
    overrides: Overrides = None,
    column: Column = None,
    label_as: LabelAs = "auto",
    sheet: Sheet = None,
    explanations: Explanations = None,
    engine: Engine = "auto",
    precision: Precision = None,
    address: Address = None,
) -> None:
    """Score a model on labelled rows: accuracy, calibration, its explanations, faithfulness.

    The keys are store, resources and faithfulness.
    """
    from dinex.pipeline.stages.batch_inference import InferenceRequest
    from dinex.workflows.evaluate import evaluate_file

    request = InferenceRequest("explain", model, engine=engine, precision=precision)
    data = _create_data_config(file, column, label_as, sheet, explanations)
    print(evaluate_file(request, data, output, overrides or (), address))


@app.command("interpret")
def interpret_command(
    model: ModelArgument,
    file: DataFile,
    output: Output,
    overrides: Overrides = None,
    column: Column = None,
    sheet: Sheet = None,
    attention: Annotated[
        bool, typer.Option("--attention", help="Add each layer's attention between words.")
    ] = False,
    address: Address = None,
) -> None:
    """Label each row of a file, and give the weight of each layer in that answer."""
    from dinex.inference.schema import InferenceOptions
    from dinex.pipeline.stages.batch_inference import InferenceRequest
    from dinex.workflows.predict import predict_file

    request = InferenceRequest("interpret", model, InferenceOptions(attention=attention))
    predict_file(
        request, _create_data_config(file, column, sheet=sheet), output, overrides or (), address
    )


@app.command("serve")
def serve_command(
    models: Annotated[list[str], typer.Argument(metavar="[NAME=]MODEL...")],
    host: Annotated[str, typer.Option(help="Any but loopback needs DINEX_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    engine: Engine = "auto",
    precision: Precision = None,
    examples: Annotated[
        str | None, typer.Option(metavar="FILE", help="The page shows its first rows.")
    ] = None,
) -> None:
    """Serve models over HTTP, with a page to try them."""
    from dinex.serving.local_server import serve_locally

    raise typer.Exit(serve_locally(models, host, port, engine, precision, examples))


@app.command("push")
def push_command(
    model: ModelArgument,
    repository: Annotated[str, typer.Argument(metavar="OWNER/NAME")],
    public: Annotated[bool, typer.Option("--public", help="By default it is private.")] = False,
    yes: Annotated[
        bool,
        typer.Option("--yes", help="Upload training rows or an endpoint's URL without asking."),
    ] = False,
) -> None:
    """Upload a model, with its model card, to the Hugging Face hub."""
    from dinex.models.model_directory import ModelDirectory
    from dinex.workflows.push import describe_private_content, push_model

    directory = ModelDirectory.from_location(model)
    if notices := " ".join(describe_private_content(directory.manifest)):
        log.warning("%s: %s", model, notices)
        if not (yes or (sys.stdin.isatty() and typer.confirm("Upload it?", err=True))):
            raise InputError("nothing was uploaded; to upload that too, add --yes")
    print(push_model(directory, repository, is_public=public))


@app.command("doctor")
def doctor_command(overrides: Overrides = None, address: Address = None) -> None:
    """Check the versions, GPUs, extras, store and cluster. The keys are store and resources."""
    from dinex.config.job import JobConfig
    from dinex.config.loader import create_inference_job
    from dinex.workflows.doctor import iter_findings

    job = create_inference_job("unused", JobConfig.store, overrides or ())
    has_problem = False
    for finding in iter_findings(job, address):
        # A connection to Ray redirects sys.stdout.
        print(finding.format_line(), file=sys.__stdout__, flush=True)
        has_problem |= finding.is_problem
    raise typer.Exit(int(has_problem))


@app.command("store")
def store_command(
    location: Annotated[str, typer.Argument(metavar="[STORE]")] = "runs/store",
    remove_older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Remove stages that have been idle so long."),
    ] = None,
) -> None:
    """List a store's stages by size and last use. Those of running jobs are never removed."""
    from dinex.storage.garbage_collection import collect_garbage, format_usage_table
    from dinex.storage.store import ArtifactStore

    min_idle_days = math.inf if remove_older_than is None else remove_older_than
    print(
        format_usage_table(
            *collect_garbage(
                ArtifactStore.from_location(location),
                lambda usage: usage.idle_days >= min_idle_days,
            )
        )
    )


def _create_data_config(
    file: str,
    column_options: list[str] | None,
    label_as: Any = "auto",
    sheet: str | None = None,
    explanations: str | None = None,
) -> DataConfig:
    """Build the data section from flags. Each of `column_options` has the form FIELD=NAME."""
    from dinex.data.splits import DataConfig, ExplanationFiles

    mapping: dict[str, str] = {}
    for option in column_options or ():
        field, _, column_name = option.partition("=")
        if not field or not column_name:
            raise InputError(f"--column {option}: expected FIELD=NAME, such as text=Message")
        if mapping.setdefault(field, column_name) != column_name:
            raise InputError(
                f"--column maps {field} twice: to {mapping[field]!r} and to {column_name!r}"
            )
    explanation_files = ExplanationFiles(explanations)
    return DataConfig(
        train=file, columns=mapping, label_as=label_as, sheet=sheet, explanations=explanation_files
    )


@skip_interpreter_teardown()
def main() -> None:
    """Run the command line. An InputError exits with status 2, and other known failures with 1."""
    configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        # Check before typer parses, since its error messages quote the argument.
        for index, argument in enumerate(sys.argv[1:], 1):
            reject_secret(f"argument {index}", argument)
        app(prog_name="dinex")
    except sqlite3.OperationalError as error:
        log.error("error: in the temporary directory (TMPDIR): %s", error)
        sys.exit(1)
    except (InputError, RunError, OSError) as error:
        log.error("error: %s", error)
        sys.exit(2 if isinstance(error, InputError) else 1)
