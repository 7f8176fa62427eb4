"""`dinex annotate` against a scripted endpoint."""

import json
import os
import signal
import threading
from pathlib import Path

import pytest
from support.commands import run_cli, start_cli, wait_for_exit, wait_until
from support.language_models import run_svg
from support.mock_endpoint import create_completion, create_error
from support.mock_teacher import (
    JUSTIFICATION,
    REASONS,
    create_teacher_response,
    create_ticket_rows,
    read_output,
    read_summary,
    run_annotate,
    server,
)
from support.pages import check_report
from support.samples import create_fact_rows, write_jsonl

from dinex.errors import InputError, RunError

__all__ = ["server"]


def test_missing_values_are_written_and_marked_and_given_ones_stay(server):
    rows = [
        {"text": "My parcel?", "label": "delivery", "explanation": "Mine.", "model": "X1"},
        {"text": "My invoice?", "label": "billing"},
        {"text": "A parcel!"},
        {"text": "An invoice!", "explanation": "Also mine."},
        {"text": "The parcel's price", "label": "Billing"},
        {"text": ""},
    ]
    console = run_annotate(server, rows)
    columns = ("label", "label_model", "explanation", "explanation_model")
    assert [tuple(row[name] for name in columns) for row in read_output()] == [
        ("delivery", None, "Mine.", None),
        ("billing", None, REASONS["billing"], "mock"),
        ("delivery", "mock", REASONS["delivery"], "mock"),
        ("billing", "mock", "Also mine.", None),
        ("Billing", None, JUSTIFICATION, "mock"),
        (None, None, None, None),
    ]
    assert read_output()[0]["model"] == "X1"
    (disagreement,) = read_output("out.jsonl.report/disagreements.jsonl")
    assert (disagreement["id"], disagreement["teacher_label"]) == ("5", "delivery")
    # One request for each of four rows, a confirmation and a justification.
    assert read_summary()["usage"] == {"requests": 6, "prompt_tokens": 600, "completion_tokens": 60}
    assert len(server.requests) == 6 and "disagrees with 1 of your labels" in console


def test_annotating_an_output_again_keeps_its_marks(server):
    run_annotate(server, create_ticket_rows(4, labelled=False), "labels=[billing,delivery]")
    first_rows, request_count = read_output(), len(server.requests)
    run_annotate(server, first_rows, "model=another")
    assert read_output() == first_rows and len(server.requests) == request_count


def test_an_answer_that_follows_the_option_order_is_no_disagreement(server):
    def select_first_option(request_number, text):
        if "Options: " not in text:
            return create_teacher_response(request_number, text)
        first_option = text.rpartition("Options: ")[2].split(";")[0]
        return create_completion(f"{JUSTIFICATION}\nAnswer: {first_option}")

    server.fault = select_first_option
    run_annotate(server, create_ticket_rows(4))
    assert (read_summary()["disagreements"], read_summary()["unexplained"]) == (0, 0)


def test_descriptions_and_user_text_reach_the_prompt_and_report_as_text(server):
    rows = [{"text": "<script>{label}</script> parcel"}]
    run_annotate(server, rows, "labels.billing=Money", "labels.delivery=Post", "instruction=Route")
    assert server.requests[0]["text"] == (
        f"Task: Route\nText: {rows[0]['text']}\nOptions: billing (Money); delivery (Post)"
    )
    assert "&lt;script&gt;{label}" in Path("out.jsonl.report/report.html").read_text()
    check_report(Path("out.jsonl.report/report.html"))


def test_rejected_completions_are_saved_with_reasons_and_no_row_is_dropped(server):
    faults = {
        "parcel 0": create_completion("Where is parcel 0?\nAnswer: delivery"),
        "invoice 1": create_completion("Unclear.\nAnswer: refunds"),
        "parcel 2": create_completion("Couriers", "length"),
        "invoice 3": create_error(400, "Filtered.", code="content_filter"),
    }
    server.fault = lambda number, text: (
        next((response for key, response in faults.items() if key in text), None)
        or create_teacher_response(number, text)
    )
    rows = create_ticket_rows(5, labelled=False)
    run_annotate(server, rows, "labels=[billing,delivery]", "attempts=1")
    rejections = read_output("out.jsonl.report/rejected.jsonl")
    assert {row["source_id"]: row["reason"] for row in rejections} == {
        "r0": "restates",
        "r1": "no_label",
        "r2": "cut_off",
        "r3": "content_filter",
    }
    assert [row["label"] for row in read_output()] == ["delivery", None, None, None, "delivery"]
    assert read_summary()["failed_ids"] == {"content_filter": ["r3"]}


def test_a_teacher_that_answers_nothing_fails_and_is_not_cached(server):
    server.fault = lambda *_: create_completion("I", "length")
    with pytest.raises(RunError, match=r"annotated none of 4 rows.*teacher.max_new_tokens"):
        run_annotate(server, create_ticket_rows(4))
    server.fault = create_teacher_response
    run_annotate(server, create_ticket_rows(4))
    assert read_summary()["explanations_written"] == 4


def test_unlabelled_rows_need_label_names(server):
    with pytest.raises(InputError, match=r"teacher.labels="):
        run_annotate(server, create_ticket_rows(4, labelled=False))


def test_tasks_without_an_annotation_are_annotated_and_not_skipped(server):
    result = [{"from_name": "label", "type": "choices", "value": {"choices": ["billing"]}}]
    tasks = [
        {"id": 1, "data": {"text": "My invoice?"}, "annotations": [{"result": result}]},
        {"id": 2, "data": {"text": "My parcel?"}, "annotations": []},
    ]
    Path("export.json").write_text(json.dumps(tasks))
    run_annotate(server, "export.json", "labels=[delivery]")
    assert [row["label"] for row in read_output()] == ["billing", "delivery"]


def test_dry_run_estimates_the_new_rows_and_sends_nothing(server):
    run_annotate(server, create_ticket_rows(10))
    plan = run_annotate(server, create_ticket_rows(30), dry_run=True)
    assert "20 new of 30 rows" in plan and "20 requests, with about" in plan
    assert len(server.requests) == 10


@pytest.mark.parametrize(
    "row_count", [200, pytest.param(5000, marks=[pytest.mark.long, pytest.mark.extended])]
)
@pytest.mark.parametrize("command", ["annotate", "augment"])
def test_adding_50_rows_sends_50_requests(server, command, row_count):
    total_count = row_count + 50

    def run_command(select_rows):
        if command == "annotate":
            run_annotate(server, select_rows(create_ticket_rows(total_count)))
        else:
            run_svg(server, rows=select_rows(create_fact_rows(total_count)))

    if command == "augment":
        server.fault = lambda *_: None
    # The new rows are spread over the file, so that every shard boundary moves.
    run_command(lambda rows: [row for index, row in enumerate(rows) if index % (total_count // 50)])
    assert len(server.requests) == row_count
    run_command(list)
    assert len(server.requests) == len(read_output()) == total_count


def test_corrupt_shard_or_index_is_computed_again(server):
    run_annotate(server, create_ticket_rows(4))
    expected = read_output()
    for pattern in ("shard-*", "index/shard-*"):
        (path,) = Path("runs/store/v1").glob(f"annotations-*/{pattern}")
        path.write_text(path.read_text().replace("Banks", "Tanks")[:-1])
        run_annotate(server, create_ticket_rows(4))
        assert read_output() == expected


@pytest.mark.long
def test_killed_annotate_resumes_to_the_same_output(server, tmp_path):
    rows, release = create_ticket_rows(640), threading.Event()
    run_annotate(server, rows, "store=reference")
    expected = read_output()
    server.requests.clear()

    def block_late_requests(number, text):
        if number > 400:
            release.wait(120)
        return create_teacher_response(number, text)

    server.fault = block_late_requests
    write_jsonl(tmp_path / "in.jsonl", rows)
    command = ["annotate", "in.jsonl", "--output", "resumed.jsonl"]
    command += [f"endpoint.url={server.url}", "model=mock"]
    process = start_cli(tmp_path, *command, isolated=False)
    wait_until(lambda: len(list(tmp_path.glob("runs/store/v1/*/shard-*"))) >= 2, timeout=120)
    os.killpg(process.pid, signal.SIGKILL)
    wait_for_exit(process, -signal.SIGKILL)
    server.fault = create_teacher_response
    release.set()
    run_cli(tmp_path, *command, isolated=False)
    assert read_output("resumed.jsonl") == expected
    metrics = json.loads(Path("resumed.jsonl.report/metrics.json").read_text())
    assert 0 < metrics["annotation"]["new"] <= 640 - 256
