"""`dinex augment` on inputs small enough to need no Ray."""

import csv
import datetime
import json
import os
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.mock_endpoint import MockEndpoint, create_completion, create_rewrite
from support.pages import check_report
from support.samples import create_fact_rows, read_jsonl, write_jsonl

from dinex.config.loader import create_augment_job
from dinex.data.formats.readers import read_records
from dinex.data.parsing.reader import Reader
from dinex.data.splits import DataConfig
from dinex.errors import InputError, RunError
from dinex.evaluation.text_metrics import compare_diversity, compute_distinct_ngrams
from dinex.pipeline.stages import rewrite_methods
from dinex.workflows.job_files import load_job
from dinex.workflows.run import run_job


@pytest.fixture
def augment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)

    def run_augment(rows, *overrides, method="eda", output="out.jsonl", **columns):
        file = rows if isinstance(rows, str) else write_jsonl(tmp_path / "in.jsonl", rows).name
        data = DataConfig(train=file, columns=columns)
        return run_job(create_augment_job(data, method, output, [], overrides))

    return run_augment


def get_endpoint_overrides(server):
    return f"endpoint.url={server.url}", "model=mock", "meaning.check=false", "methods=[paraphrase]"


def test_augment_adds_quarter_of_rows_with_provenance(augment, tmp_path):
    rows = [row | {"Score": 3, "meta": {"by": "a", "tags": [1]}} for row in create_fact_rows(100)]
    assert "Added 25 rows to 100" in augment(rows)
    added, sources = read_jsonl(tmp_path / "out.jsonl"), {row["id"]: row for row in rows}
    assert len({row["source_id"] for row in added}) == len(added) == 25
    for row in added:
        source = sources[row["source_id"]]
        assert row.pop("explanation") != source["explanation"]
        assert row == {
            "id": f"{source['id']}-eda-1",
            **{name: source[name] for name in ("text", "label", "meta")},
            "source_Score": 3,
            "source_id": source["id"],
            "source_explanation": source["explanation"],
            "method": "eda",
            "model": None,
            "score": None,
        }
    assert len(Reader().read(tmp_path / "out.jsonl")) == 25
    first_output = (tmp_path / "out.jsonl").read_text()
    run_job(load_job(tmp_path / "out.jsonl.report/job.yaml", ["output=again.jsonl", "store=new"]))
    assert (tmp_path / "again.jsonl").read_text() == first_output
    augment(rows, "seed=1")
    assert (tmp_path / "out.jsonl").read_text() != first_output


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out"])
def test_augment_keeps_sparse_and_mixed_type_columns(augment, tmp_path, output):
    rows = create_fact_rows(4)
    rows[0] |= {"mixed": 1, "empty": {}, "=cmd": "-5"}
    rows[3] |= {"mixed": "two", "late": 2.5}
    augment(rows, "ratio=null", "attempts=5", output=output)
    (file,) = (tmp_path / output).iterdir() if output == "out" else [tmp_path / output]
    records = [record for _, record in read_records(file, lambda name: name == "id")]
    is_csv = output == "out.csv"
    assert [row["mixed"] or None for row in records] == ["1", None, None, "two"]
    assert (records[0]["empty"], records[3]["late"]) == ("{}", "2.5" if is_csv else 2.5)
    assert records[0]["=cmd"] == "-5"


def test_augment_keeps_non_json_values_and_duplicate_headers(augment, tmp_path):
    row = {
        "explanation": "Ice melts in the warm sun.",
        "on": datetime.date(2020, 1, 2),
        "b": b"\xff",
    }
    pq.write_table(pa.Table.from_pylist([row | {"n": float("nan")}]), tmp_path / "in.parquet")
    augment("in.parquet", "ratio=1")
    (added,) = read_jsonl(tmp_path / "out.jsonl")
    assert (added["on"], added["b"], added["n"]) == ("2020-01-02", "/w==", None)
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Why", "note", "note"], [row["explanation"], "x", "y"]])
    augment("in.csv", "ratio=1", explanation="Why")
    (added,) = read_jsonl(tmp_path / "out.jsonl")
    assert (added["note"], added["note (repeat 1)"]) == ("x", "y")


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet", "out"])
def test_empty_output_is_explained_and_replaceable(augment, tmp_path, output):
    assert "set it to null" in augment(create_fact_rows(1), output=output)
    assert (tmp_path / output).exists()
    assert "Added 1 row " in augment(create_fact_rows(1), "ratio=null", output=output)


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([], [], "has no rows"),
        ([{"text": "a", "why": "b"}], [], "--column explanation=NAME"),
        (create_fact_rows(4), ["ratio=-1"], "augment.eda.ratio"),
        (create_fact_rows(4), ["raito=1"], "did you mean 'ratio'"),
        (create_fact_rows(4), ["output=in.jsonl"], "holds the input"),
        (create_fact_rows(4), ["output=in.jsonl/x.csv"], "is a file"),
        (create_fact_rows(4), ["output=."], "name a file"),
        (
            create_fact_rows(4),
            ["augment.methods=[svg]", "augment.svg.engine.name=openai"],
            "endpoint.url",
        ),
    ],
)
def test_invalid_input_is_rejected_without_writing_files(
    augment, tmp_path, rows, overrides, message
):
    with pytest.raises(InputError, match=message):
        augment(rows, *overrides)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_oversized_row_is_rejected_and_reported_by_id(augment, tmp_path):
    rows = create_fact_rows(100)
    rows[40]["explanation"] = "It goes on and on. " * 10_000
    with MockEndpoint() as server:
        summary = augment(rows, *get_endpoint_overrides(server), "ratio=null", method="svg")
    assert "Over 10,000 characters: id r40." in summary and "1 short of the cap" in summary
    expected = [
        (row["id"], create_rewrite(row["explanation"])) for row in rows if row["id"] != "r40"
    ]
    assert [
        (row["source_id"], row["explanation"]) for row in read_jsonl(tmp_path / "out.jsonl")
    ] == expected
    (rejection,) = read_jsonl(tmp_path / "out.jsonl.report/rejected.jsonl")
    assert (rejection["source_id"], rejection["reason"]) == ("r40", "too_long")


def test_report_lists_rejection_reasons_and_escapes_html(augment, tmp_path):
    rows = [row | {"explanation": f"<script>{row['explanation']}"} for row in create_fact_rows(8)]
    with MockEndpoint(
        lambda request_number, text: create_completion(
            text, "stop" if request_number > 1 else "length"
        )
    ) as server:
        summary = augment(rows, *get_endpoint_overrides(server), method="svg")
    assert "2 short of the cap" in summary and "Rejected: 7 unchanged, 1 cut off." in summary
    assert read_jsonl(tmp_path / "out.jsonl") == []
    report_html = (tmp_path / "out.jsonl.report/report.html").read_text()
    assert (
        "&lt;script&gt;" in report_html
        and "<script" not in report_html
        and "http" not in report_html
    )
    check_report(tmp_path / "out.jsonl.report/report.html")


def test_rejected_api_key_caches_nothing_and_is_not_saved(augment, tmp_path, monkeypatch):
    monkeypatch.setenv("DINEX_ENDPOINT_KEY", "sk-secret")
    with MockEndpoint(lambda *_: (401, {}, "bad key sk-secret")) as server:
        with pytest.raises(RunError, match="rejected the key in DINEX_ENDPOINT_KEY"):
            augment(create_fact_rows(8), *get_endpoint_overrides(server), method="svg")
        assert not (tmp_path / "out.jsonl").exists()
        server.fault = lambda *_: None
        assert "Added 2 rows" in augment(
            create_fact_rows(8), *get_endpoint_overrides(server), method="svg"
        )
    assert not any(
        b"sk-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_custom_prompt_is_sent_and_changes_cache_key(augment):
    prompt_overrides = (
        "prompts.paraphrase.request=Say {it}",
        'prompts.paraphrase.examples=[["a", "b"]]',
    )
    with MockEndpoint() as server:
        for overrides in ((), prompt_overrides, prompt_overrides):
            augment(
                create_fact_rows(1),
                *get_endpoint_overrides(server),
                "ratio=1",
                *overrides,
                method="svg",
            )
    default_messages, custom_messages = (request["body"]["messages"] for request in server.requests)
    assert len(default_messages) == 11 and [
        message["content"] for message in custom_messages[:2]
    ] == ["Say {it}:\na", "b"]


def test_duplicate_openbookqa_facts_are_rewritten_once(augment, dataset_root, tmp_path):
    augment(str(dataset_root / "obqa/train_complete.jsonl"), "ratio=null", "attempts=9")
    (shard,) = tmp_path.glob("runs/store/v1/rewrites-*/shard-*")
    added = read_jsonl(tmp_path / "out.jsonl")
    rejected = read_jsonl(tmp_path / "out.jsonl.report/rejected.jsonl")
    assert len(json.loads(shard.read_text())) == 1294
    assert len({row["source_id"] for row in added + rejected}) == 4957
    assert len(added) > 4900 and all(row["humanScore"] and row["choices"] for row in added)


def test_rule_based_method_runs_multiple_shards_without_ray(augment, tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite_methods, "RULE_SHARD_ROWS", 100)
    assert "Added 150 rows to 600" in augment(create_fact_rows(600))


def test_sss_runs_on_small_corpus_without_ray(augment, create_tiny_model, tmp_path):
    extra_rows = [{"explanation": f"The train number {index} leaves late."} for index in range(40)]
    extra_path = write_jsonl(tmp_path / "extra.jsonl", extra_rows)
    augment(
        create_fact_rows(40),
        f"model={create_tiny_model('bert')}",
        f"files=[{extra_path}]",
        method="sss",
    )
    metrics = json.loads((tmp_path / "out.jsonl.report/metrics.json").read_text())
    assert metrics["augmentation"]["sss"]["candidates"] == 20


def test_in_process_load_error_names_model(augment, create_tiny_model, tmp_path, capsys):
    os.truncate(
        shutil.copytree(create_tiny_model("t5"), tmp_path / "t5") / "model.safetensors", 100
    )
    with pytest.raises(InputError, match=r"weights of .*t5 are corrupt"):
        augment(create_fact_rows(8), "model=./t5", "meaning.check=false", method="svg")
    assert "Traceback" not in capsys.readouterr().err


def test_diversity_is_measured_on_equal_word_counts():
    assert compute_distinct_ngrams([["a", "b", "a", "b"], ["a", "b"]], 2) == 2 / 4
    diversity = compare_diversity(["a a"] * 40, [f"b{index} c{index}" for index in range(10)], 0.2)
    assert {metrics["words_measured"] for metrics in diversity.values()} == {20}
    assert (diversity["before"]["distinct_1"], diversity["added"]["distinct_1"]) == (1 / 20, 1)
    assert 1 / 20 < diversity["after"]["distinct_1"] < 1
