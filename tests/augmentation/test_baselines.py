from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dinex.augmentation.baselines.cr import CrConfig, generate_cr_candidates
from dinex.augmentation.baselines.eda import generate_eda_candidates
from dinex.augmentation.baselines.rep import generate_rep_candidates
from dinex.augmentation.baselines.word_spans import find_plain_words, replace_words
from dinex.augmentation.baselines.wordnet import WordNet, read_wordnet_files
from dinex.augmentation.rewriter import Attempt
from dinex.errors import InputError
from dinex.inference.mask_filler import MaskFiller
from dinex.models.sources import ModelSource

TEXT = "Large dogs chased the small car down a quiet street."


def count_changed_words(text):
    return sum(
        old_word != new_word for old_word, new_word in zip(TEXT.split(), text.split(), strict=True)
    )


@pytest.fixture(scope="module")
def wordnet():
    try:
        return WordNet(read_wordnet_files(None))
    except InputError as error:
        pytest.skip(str(error))


@given(st.integers(1, 60), st.integers(0, 1000))
def test_eda_edits_30_percent_of_words(length, seed):
    original = [f"w{index}" for index in range(length)]
    attempt = Attempt(" ".join(original), 0, seed)
    candidate, repeated_candidate = generate_eda_candidates([attempt, attempt])
    edited_words, edit_count = candidate.text.split(), max(1, round(0.3 * length))
    deleted, inserted = (
        Counter(original) - Counter(edited_words),
        Counter(edited_words) - Counter(original),
    )
    assert candidate == repeated_candidate and edited_words and set(edited_words) <= set(original)
    assert deleted.total() + inserted.total() <= edit_count
    assert compute_lcs_length(original, edited_words) >= length - edit_count


def compute_lcs_length(first, second):
    lengths = [0] * (len(second) + 1)
    for word in first:
        previous_lengths = lengths[:]
        for index, other_word in enumerate(second, 1):
            extended_length = previous_lengths[index - 1] + (word == other_word)
            lengths[index] = max(extended_length, previous_lengths[index], lengths[index - 1])
    return lengths[-1]


def test_eda_uses_all_three_operations():
    candidates = generate_eda_candidates([Attempt("a b c d e f g", 0, seed) for seed in range(60)])
    assert {len(candidate.text.split()) for candidate in candidates} == {5, 7, 9}
    assert any(sorted(candidate.text.split()) == list("abcdefg") for candidate in candidates)


def test_replace_words_preserves_case_punctuation_and_compounds():
    text = "Dogs don't eat B12,\nNASA says (well-known)."
    spans = find_plain_words(text)
    assert (
        replace_words(text, dict.fromkeys(spans, "it")) == "It don't it B12,\nIT it (well-known)."
    )


def test_wordnet_finds_regular_and_irregular_forms(wordnet):
    assert "automobile" in wordnet.get_synonyms("cars") and "car" not in wordnet.get_synonyms(
        "cars"
    )
    assert "kid" in wordnet.get_synonyms("children") and wordnet.get_synonyms("zzzz") == []


def test_rep_replaces_30_percent_of_words_with_synonyms(wordnet):
    for candidate in generate_rep_candidates(
        wordnet, [Attempt(TEXT, 0, seed) for seed in range(20)]
    ):
        assert count_changed_words(candidate.text) == 3
        for old_word, new_word in zip(
            TEXT[:-1].lower().split(), candidate.text[:-1].lower().split(), strict=True
        ):
            assert new_word == old_word or (
                new_word in wordnet.get_synonyms(old_word) and old_word not in ("a", "the", "down")
            )


def test_missing_wordnet_error_names_the_package(tmp_path):
    with pytest.raises(InputError, match="wordnet-base"):
        read_wordnet_files(str(tmp_path))


@pytest.mark.slow
def test_cr_replaces_30_percent_of_words_in_any_batch(monkeypatch):
    fill_masks = MaskFiller(ModelSource.from_name(CrConfig().model).fetch_files(), "cpu", "BERT")
    attempts = [Attempt(TEXT, 0, seed) for seed in range(4)]
    edge_cases = [Attempt(text, 0, 0) for text in ("The [MASK] ran. " * 100, "12 + 7")]
    *candidates, long_candidate, wordless_candidate = generate_cr_candidates(
        fill_masks, attempts + edge_cases
    )
    assert [count_changed_words(candidate.text) for candidate in candidates] == [3] * 4
    assert candidates[:1] == generate_cr_candidates(fill_masks, attempts[:1])
    assert len(long_candidate.text.split()) == 300 and wordless_candidate.text == "12 + 7"
    assert fill_masks([("He drank a cup of coffee.", [(18, 24)])]) == [["tea"]]
    monkeypatch.setattr("dinex.inference.mask_filler._TOP_TOKENS", 1)
    assert generate_cr_candidates(fill_masks, attempts) == candidates


def test_encoder_without_masked_lm_head_is_rejected(create_tiny_model):
    with pytest.raises(InputError, match="no trained head"):
        MaskFiller(create_tiny_model("bert"), "cpu", "bare")
