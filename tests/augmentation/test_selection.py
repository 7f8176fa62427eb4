from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from support.samples import create_corpus

from dinex.augmentation.rewriter import Candidate, RewriteConfig, Rewriter
from dinex.augmentation.selection import RewriteSelection


def run_selection(
    texts, cap, rewrite=lambda text: [Candidate(f"{text} again")], max_tried_rows=None, seed=0
):
    """Return the selection, and the texts whose rewrites it requested."""
    selection = RewriteSelection(create_corpus(texts, seed), cap, max_tried_rows or len(texts))
    requested_texts = []

    def iter_rewrites():
        for _, text in selection.iter_source_texts():
            requested_texts.append(text)
            yield rewrite(text)

    selection.add_candidates(iter_rewrites())
    return selection, requested_texts


def list_kept(selection):
    return [(index, candidate.text) for index, _, candidate in selection.iter_candidates(kept=True)]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(0, 40))
def test_texts_are_rewritten_once_and_rows_are_kept_once_within_cap(facts, cap):
    texts = [f"fact {fact}" for fact in facts]
    selection, requested_texts = run_selection(texts, cap)
    kept_rows = list_kept(selection)
    assert len(requested_texts) == len(set(requested_texts)) == min(cap, len(set(texts)))
    assert len(kept_rows) == len(dict(kept_rows)) == selection.kept_count == min(cap, len(texts))
    assert kept_rows == sorted(kept_rows) and all(
        text == f"{texts[row_index - 1]} again" for row_index, text in kept_rows
    )
    # No rewrite is used twice while another text has none.
    assert len({text for _, text in kept_rows}) == len(requested_texts)


@given(st.permutations(range(20)))
def test_selection_depends_on_seed_and_not_on_input_order(order):
    def select_texts(indices, seed):
        return run_selection([f"fact {index}" for index in indices], 5, seed=seed)[1]

    assert select_texts(order, 0) == select_texts(range(20), 0) != select_texts(range(20), 1)


def test_rewrite_matching_corpus_or_earlier_rewrite_is_duplicate():
    rewrites = {"a": "Cats purr!", "b": "new", "c": "New.", "cats purr": "other"}
    selection, _ = run_selection(list(rewrites), 9, lambda text: [Candidate(rewrites[text])])
    assert (selection.kept_count, selection.rejection_counts) == (2, {"duplicate": 2})


def test_rejected_rows_count_as_tried_and_duplicates_reuse_results():
    selection, requested_texts = run_selection(
        ["a", "b"] * 5, 9, lambda _: [Candidate("", "empty")], max_tried_rows=5
    )
    assert (len(requested_texts), selection.tried_count, selection.rejection_counts) == (
        2,
        5,
        {"empty": 5},
    )


def test_rewriter_retries_until_per_row_distinct_rewrites():
    rewrites = ["one", "One!", "same", "two", "three", "four"]

    def generate_candidates(attempts):
        return [Candidate(rewrites[attempt.index]) for attempt in attempts]

    (candidates,) = Rewriter(generate_candidates, per_row=3, attempts=2, seed=0)(["Same."])
    assert [candidate.text for candidate in candidates if not candidate.reason] == [
        "one",
        "two",
        "three",
    ]
    assert Counter(candidate.reason for candidate in candidates) == {
        None: 3,
        "duplicate": 1,
        "unchanged": 1,
    }
    selection, _ = run_selection(
        ["a", "b"], 4, lambda text: [Candidate(text + suffix) for suffix in "xyz"]
    )
    assert sorted(Counter(index for index, _ in list_kept(selection)).values()) == [1, 3]


def test_cap_tolerates_float_rounding_and_can_be_disabled():
    assert RewriteConfig(0.29).compute_cap(100) == 29
    assert RewriteConfig(None, per_row=3).compute_cap(100) == 300
