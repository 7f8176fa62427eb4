"""Tokens that the word-level baselines must not change, and the ids of added rows."""

import sys
from pathlib import Path

import pytest
from support.language_models import read_added, run_augment
from support.samples import read_jsonl

from dinex.augmentation.baselines.cr import generate_cr_candidates
from dinex.augmentation.rewriter import Attempt
from dinex.augmentation.svg.filters import get_rejection_reason
from dinex.data.schema import Completion

PROTECTED_TOKENS = [
    "U.K.",
    "e.g.",
    "Dr.",
    "PIN",
    "sales@shop.net",
    "https://shop.net/track/order?page=top",
    "notes.txt",
    "@support",
    "#sale",
    "[MASK]",
    "<table>",
    "C",
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)


@pytest.fixture
def wordnet_directory(tmp_path):
    """A database in which each part of a protected token has a synonym."""
    words = "k e dr pin sales track notes support sale mask table c parcel".split()
    directory = tmp_path / "wordnet"
    directory.mkdir()
    for part in ("noun", "verb", "adj", "adv"):
        lines = (f"0 0 n 02 {word} 0 package 0 | gloss\n" for word in words)
        (directory / f"data.{part}").write_text("".join(lines))
        (directory / f"{part}.exc").touch()
    return directory


def test_rep_keeps_abbreviations_and_addresses(wordnet_directory):
    rows = [
        {"explanation": f"So ({token}) is on the parcel, as it was."} for token in PROTECTED_TOKENS
    ]
    run_augment(rows, f"wordnet={wordnet_directory}", method="rep")
    assert read_added() == [row["explanation"].replace("parcel", "package") for row in rows]


@pytest.mark.parametrize("token", PROTECTED_TOKENS)
def test_cr_masks_no_abbreviation_or_address(token):
    def fill_masks(masked_texts):
        return [["new"] * len(spans) for _, spans in masked_texts]

    attempts = [Attempt(f"see {token}", 0, seed) for seed in range(20)]
    assert {candidate.text for candidate in generate_cr_candidates(fill_masks, attempts)} == {
        f"new {token}"
    }


def test_svg_rejects_a_changed_url():
    rewrite = Completion("Please visit https://shop.net/support.")
    assert get_rejection_reason("Go to https://shop.net/help.", rewrite) == "number_or_identifier"


def test_added_ids_are_unique_and_differ_from_source_ids():
    source_ids = ["7", "7", "7-eda-1", "7-eda-3"]
    rows = [
        {"id": row_id, "explanation": f"The parcel number {index} has not left the depot yet."}
        for index, row_id in enumerate(source_ids)
    ]
    run_augment(rows, "per_row=2", "attempts=9", method="eda")
    added_ids = [row["id"] for row in read_jsonl(Path("out.jsonl"))]
    assert len(added_ids) == len(set(added_ids) - set(source_ids)) == 8
