"""Study files, and end-to-end studies on a real Ray cluster with tiny models."""

import csv
import functools
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from support import studies
from support.commands import can_isolate, run_cli, wrap_in_namespace
from support.mock_endpoint import MockEndpoint, create_completion
from support.pages import check_report
from support.samples import create_fact_rows, read_jsonl, write_jsonl

import dinex
from dinex.config.job import JobConfig
from dinex.config.loader import apply_overrides
from dinex.data.splits import load_splits
from dinex.errors import InputError
from dinex.evaluation.human_annotation import VERDICT_COLUMN
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.plan import ExplainPlan
from dinex.runtime.cluster import Cluster
from dinex.storage.store import ArtifactStore
from dinex.workflows.job_files import load_job, load_study
from dinex.workflows.run import run_job
from dinex.workflows.study.runner import run_study
from dinex.workflows.submit import write_study_bundle


@pytest.fixture
def create_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", create_fact_rows(3))
    (tmp_path / "job.yaml").write_text("{data: {train: rows.jsonl}, generator: {share: 0.1}}")

    def write_and_load(*overrides, **study_fields):
        study = {"jobs": {"one": "job.yaml"}, "variants": {"a": None}} | study_fields
        (tmp_path / "study.yaml").write_text(json.dumps(study))
        return load_study(tmp_path / "study.yaml", overrides)

    return write_and_load


def test_override_precedence_from_job_file_to_command_line(create_study):
    study = {
        "settings": {"generator.share": 0.2},
        "jobs": {"one": "job.yaml", "two": {"file": "job.yaml", "generator": {"share": 0.3}}},
        "variants": {"a": None, "b": {"generator.share": 0.4, "seeds": [7], "jobs": ["two"]}},
        "seeds": [1, 2],
    }

    def summarize_variants(*overrides):
        job_variants = create_study(*overrides, **study).job_variants
        return [
            (entry.name, entry.variant, entry.job.generator.share, entry.seeds)
            for entry in job_variants
        ]

    assert summarize_variants() == [
        ("one", "a", 0.2, (1, 2)),
        ("two", "a", 0.3, (1, 2)),
        ("two", "b", 0.4, (7,)),
    ]
    study["variants"]["b"]["jobs"] = {"two": {"generator.share": 0.6}}
    study["jobs"]["two"]["seeds"] = [9]
    assert summarize_variants()[1:] == [("two", "a", 0.3, (9,)), ("two", "b", 0.6, (7,))]
    assert summarize_variants("generator.share=0.5", "seed=3", "only.variants=[b]") == [
        ("two", "b", 0.5, (3,))
    ]


@pytest.mark.parametrize(
    ("study_fields", "message"),
    [
        ({"variants": {"../up": None}}, "only letters"),
        ({"variants": {"a": None, "A": None}}, "only in case"),
        ({"variants": {"a": {"predictor.knd": "bp"}}}, "variant a of .*did you mean 'kind'"),
        ({"variants": {"a": {"jobs": ["two"]}}}, "'two' is not one of one"),
        ({"variants": {"a": {"seed": 1}}}, "own `seeds`"),
        ({"variants": {"a": {"seeds": []}}}, "at least 1"),
        ({"variants": {"a": None, "b": {"store": "other"}}}, "same store"),
        ({"variants": {"a": {"kind": "augment"}}}, "of the kind 'explain'"),
        ({"baselines": ["b"]}, "baselines: 'b' is not one of a"),
        ({"judge": {"pairs": [["a", "b"]]}}, "judge.pairs"),
        ({"seed": [1]}, "did you mean 'seeds'"),
        ({"seeds": list(range(2001))}, "over the limit"),
        ({"jobs": {"one": "missing.yaml"}}, "cannot read"),
        ({"jobs": {}}, "no job variant is selected"),
    ],
)
def test_invalid_study_is_rejected(create_study, study_fields, message):
    with pytest.raises(InputError, match=message):
        create_study(**study_fields)


def test_study_bundle_keeps_variants_and_deduplicates_inputs(create_study, tmp_path):
    variants = {"a": None, "b": {"predictor.kind": "eap", "seeds": [4, 5]}, "c": None}
    overrides = ["output=s3://bucket/out", "store=s3://bucket/store", "only.variants=[a, b]"]
    study = create_study(*overrides, variants=variants, baselines=["c"])
    (bundle := tmp_path / "bundle").mkdir()
    write_study_bundle(study, bundle)
    job_variants = load_study(bundle / "study.yaml").job_variants
    assert [
        (entry.variant, entry.seeds, entry.job.predictor.kind, entry.job.data.train)
        for entry in job_variants
    ] == [
        ("a", (0,), None, "./inputs/1/rows.jsonl"),
        ("b", (4, 5), "eap", "./inputs/1/rows.jsonl"),
    ]
    assert (bundle / "dinex/reports/templates/study.html").exists()
    with pytest.raises(InputError, match="deleted with it"):
        write_study_bundle(create_study(), bundle)


@pytest.mark.parametrize("name", studies.STUDIES)
def test_every_shipped_study_loads(name):
    study = load_study(studies.STUDIES[name])
    assert {entry.variant for entry in study.job_variants} == set(study.config.variants)


@pytest.fixture(scope="module")
def studies_directory(tmp_path_factory):
    from dinex.augmentation.baselines.wordnet import read_wordnet_files

    try:
        read_wordnet_files(None)
    except InputError:
        pytest.skip("REP needs WordNet's data")
    directory = tmp_path_factory.mktemp("studies")
    command = [sys.executable, "-m", studies.__name__]
    run_command = functools.partial(
        subprocess.run, cwd=directory, capture_output=True, text=True, timeout=900
    )
    result = run_command(wrap_in_namespace(command) if can_isolate() else command)
    assert result.returncode == 0, result.stderr[-1500:]
    return directory


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


@pytest.mark.slow
def test_obqa_study_plans_generators_of_2000_rows(tmp_path, dataset_root):
    arguments = ["study", studies.OBQA_STUDY, f"data.root={dataset_root}", "--dry-run"]
    plan = run_cli(tmp_path, *arguments, "seeds=[0]", isolated=False).stdout
    assert len(re.findall(r"Train the generator.*2,[05]00 rows", plan)) == 3, plan


@pytest.mark.long
@pytest.mark.parametrize("name", studies.STUDIES)
def test_every_shipped_study_runs_and_reports_its_predictions(studies_directory, name):
    with (studies_directory / name / "results.csv").open(encoding="utf-8-sig") as file:
        results = [result for result in csv.DictReader(file) if result["job"] == "esnli"]
    expected = [
        entry.variant
        for entry in load_study(studies.STUDIES[name]).job_variants
        if entry.name == "esnli"
    ]
    assert [result["variant"] for result in results] == expected
    is_validation_split = read_metrics(studies_directory / name)["split"] == "validation"
    rows = studies.create_numbered_rows(
        studies.NLI_ROWS, 20, "dev" if is_validation_split else "test"
    )
    labels = {row["id"]: row["label"] for row in rows}
    for result in results:
        predictions = read_jsonl(
            studies_directory / name / f"runs/esnli/{result['variant']}/seed-0/predictions.jsonl"
        )
        accuracy = statistics.fmean(
            labels[prediction["id"]] == prediction["label"] for prediction in predictions
        )
        assert float(result["accuracy"]) == pytest.approx(accuracy)
        for report_name in ("report.md", "report.html"):
            assert re.search(
                rf"{re.escape(result['variant'])}\b.*\b{100 * accuracy:.1f}",
                (studies_directory / name / report_name).read_text(),
            )
    check_report(studies_directory / name / "report.html")


@pytest.mark.long
def test_ecqa_is_reported_for_all_and_unseen_rows(studies_directory):
    results = [
        result
        for result in read_metrics(studies_directory / "jobs-reported")["accuracy"]
        if result["variant"] == "standard"
    ]
    assert [(result["job"], result["rows"]) for result in results if "ecqa" in result["job"]] == [
        ("ecqa", 10),
        ("ecqa (unseen)", 3),
    ]


@pytest.mark.long
@pytest.mark.parametrize("variant", ["direct", "nile"])
def test_trial_job_file_publishes_model_without_training(studies_directory, variant, monkeypatch):
    monkeypatch.chdir(studies_directory)
    monkeypatch.setitem(sys.modules, "ray", None)
    run_directory = Path(f"jobs-tables-1-2/runs/esnli/{variant}/seed-0")
    run_job(job := load_job(run_directory / "job.yaml"))
    rows = list(studies.create_numbered_rows(studies.NLI_ROWS, 20, "test"))
    predictions = dinex.load(f"{job.output}/model").predict(rows)
    for actual, expected in zip(
        predictions, read_jsonl(run_directory / "predictions.jsonl"), strict=True
    ):
        assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
        assert len(actual["explanations"]) == {"direct": 0, "nile": 3}[variant]


def test_shuffling_affects_only_training_rows_and_changes_key(tmp_path):
    def create_predictor_stage(shuffle):
        overrides = {"data.train": str(write_jsonl(tmp_path / "rows.jsonl", create_fact_rows(30)))}
        overrides["predictor"] = {"model": str(studies.ENCODER), "explanations": "gold"}
        job = apply_overrides(
            JobConfig(output="out"), overrides | {"predictor.shuffle_explanations": shuffle}
        )
        context = RunContext(
            job, ArtifactStore.from_location(f"{tmp_path}/store"), Cluster(job.resources)
        )
        return ExplainPlan(context, load_splits(job.data)).predictor

    default_stage, shuffled_stage = create_predictor_stage(False), create_predictor_stage(True)
    train, validation = map(
        list,
        (
            shuffled_stage.create_training_inputs().train,
            shuffled_stage.create_training_inputs().validation,
        ),
    )
    assert all([row.explanation] != texts for row, texts in train)
    assert sorted(texts for _, texts in train) == sorted([row.explanation] for row, _ in train)
    assert validation == list(default_stage.create_training_inputs().validation)
    assert default_stage.artifact.key != shuffled_stage.artifact.key


@pytest.mark.slow
def test_study_reports_endpoint_judge_and_annotation_file(tmp_path, monkeypatch):
    """One variant uses the gold explanations, and the other a randomly initialized generator's."""
    studies.write_datasets(tmp_path / "sets")
    variants = {"gold": {"predictor.explanations": "gold"}, "own": {"augment.methods": []}}
    study = {"jobs": {"esnli": str(studies.JOBS / "esnli.yaml")}, "variants": variants}
    (tmp_path / "judged.yaml").write_text(
        json.dumps(study | {"judge": {"pairs": [["gold", "own"]]}})
    )

    def prefer_gold(_request_number, text):
        return create_completion("1" if re.search("Explanation 1: .*See test", text) else "2")

    with MockEndpoint(prefer_gold) as server:
        overrides = [*studies.create_tiny_overrides(), "judge.model=mock", "output=judged"]
        overrides += [f"judge.endpoint.url={server.url}", "judge.sheet_rows=5", "at_once=1"]
        assert (
            "Model-labelled"
            in run_cli(tmp_path, "study", "judged.yaml", *overrides, isolated=False).stdout
        )
    (result,) = read_metrics(tmp_path / "judged")["judge"]
    assert (result["win"], result["self_agreement"], result["people"]) == (20, 1, None)

    (path,) = tmp_path.glob("judged/sheet-*.csv")
    with path.open(encoding="utf-8-sig") as file:
        annotations = list(csv.DictReader(file))
    assert len(annotations) == 5 and not re.search("gold|own", "".join(annotations[0]))
    for annotation in annotations[:4]:
        annotation[VERDICT_COLUMN] = "1" if "See test" in annotation["explanation 1"] else "2"
    annotations[0][VERDICT_COLUMN] = "Tie"
    studies.write_csv(path, annotations)
    annotated_content = path.read_bytes()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "of which 0 are to run" in run_study(
        load_study(tmp_path / "judged.yaml", overrides), dry_run=True
    )
    run_study(load_study(tmp_path / "judged.yaml", overrides))
    (result,) = read_metrics(tmp_path / "judged")["judge"]
    assert result["people"] == {"win": 3, "tie": 1, "lose": 0}
    assert (result["with_people"]["agreement"], path.read_bytes()) == (0.75, annotated_content)
