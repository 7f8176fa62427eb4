"""Text metrics of explanations: diversity, and overlap with reference explanations."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from dinex.data.disk_backed import DiskBackedList
from dinex.data.normalization import normalize_text, split_words
from dinex.data.sampling import sample_items
from dinex.data.schema import Row
from dinex.evaluation.schema import OverlapMetrics, QualityMetrics
from dinex.hashing import compute_hash
from dinex.inference.schema import AnyPrediction

DIVERSITY_SAMPLE_SIZE = 5000
NGRAM_SIZES = (1, 2, 3)
# Overlap and diversity converge well below this row count, and hold their texts in memory.
SAMPLE_ROWS = 10_000


def compare_diversity(
    original_texts: Iterable[str], added_texts: Iterable[str], added_fraction: float
) -> dict[str, dict[str, float]]:
    """Return distinct-n (Li et al., 2016) of the original texts, the added ones, and their union.

    Distinct-n falls as a corpus grows, so all three are measured on the same word count.
    `added_fraction` is the fraction of the union that `added_texts` make up.
    """
    original, added = _sample_texts(original_texts), _sample_texts(added_texts)
    original_count = round(len(original) * (1 - added_fraction))
    added_count = round(len(original) * added_fraction)
    mixed = original[:original_count] + added[:added_count]
    samples = {"before": original, "added": added, "after": sorted(mixed)}
    tokenized = {
        name: [split_words(text) for _, text in sample]
        for name, sample in samples.items()
        if sample
    }
    word_budget = min((sum(map(len, texts)) for texts in tokenized.values()), default=0)
    return {name: _measure_diversity(texts, word_budget) for name, texts in tokenized.items()}


def compute_distinct_ngrams(texts: Sequence[Sequence[str]], ngram_size: int) -> float:
    """Return the fraction of n-grams that are distinct in `texts`, which are lists of words."""
    ngrams = [
        tuple(text[start : start + ngram_size])
        for text in texts
        for start in range(len(text) - ngram_size + 1)
    ]
    return len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def _sample_texts(texts: Iterable[str]) -> list[tuple[str, str]]:
    # The index is hashed too, so that duplicates of a text are sampled independently.
    return heapq.nsmallest(
        DIVERSITY_SAMPLE_SIZE,
        ((compute_hash(index, text), text) for index, text in enumerate(texts)),
    )


def _measure_diversity(texts: Sequence[Sequence[str]], word_budget: int) -> dict[str, float]:
    truncated_texts, remaining_count = [], word_budget
    for text in texts:
        truncated_texts.append(text[:remaining_count])
        remaining_count -= len(truncated_texts[-1])
    fractions = {
        f"distinct_{ngram_size}": compute_distinct_ngrams(truncated_texts, ngram_size)
        for ngram_size in NGRAM_SIZES
    }
    return fractions | {
        "mean_words": sum(map(len, texts)) / len(texts),
        "words_measured": word_budget,
    }


def sample_row_predictions[Output](
    row_predictions: Iterable[tuple[Row, Output]], max_rows: int
) -> DiskBackedList[tuple[Row, Output]]:
    """Return the pairs whose rows `sample_rows` selects with `max_rows` and seed 0."""
    return sample_items(row_predictions, max_rows, 0, lambda pair: pair[0].context)


def compute_quality_metrics(row_predictions: Sequence[tuple[Row, AnyPrediction]]) -> QualityMetrics:
    """Return overlap and diversity, over up to `SAMPLE_ROWS` rows."""
    sampled_pairs = sample_row_predictions(row_predictions, SAMPLE_ROWS)
    explained = [
        (row, prediction["explanation"])
        for row, prediction in sampled_pairs
        if "explanation" in prediction and prediction["explanation"] is not None
    ]
    return {
        "overlap": compute_overlap(explained),
        "diversity": compute_diversity([text for _, text in explained]),
    }


def compute_overlap(row_explanations: Sequence[tuple[Row, str]]) -> OverlapMetrics | None:
    """Score each explanation, and a copy of its row's input, against the row's references.

    Rows without a reference are skipped. The result is None if no row has one.
    """
    pairs = [(row, text) for row, text in row_explanations if row.explanations]
    if not pairs:
        return None
    from sacrebleu import BLEU, CHRF

    texts = [text for _, text in pairs]
    input_copies = [" ".join(row.fields.values()) for row, _ in pairs]
    references: Any = list(zip_longest(*(row.explanations for row, _ in pairs)))
    # Crowd workers leave a space before a full stop, which sacrebleu would warn about.
    bleu, chrf = BLEU(force=True, references=references), CHRF(references=references)
    return {
        "bleu": bleu.corpus_score(texts, None).score,
        "chrf": chrf.corpus_score(texts, None).score,
        "input_copy_bleu": bleu.corpus_score(input_copies, None).score,
        "input_copy_chrf": chrf.corpus_score(input_copies, None).score,
        "rows": len(pairs),
        "bleu_signature": str(bleu.get_signature()),
    }


def compute_diversity(texts: Sequence[str]) -> dict[str, float] | None:
    """Return distinct-n, the fraction of distinct `texts`, and their mean word count."""
    if not texts:
        return None
    tokenized_texts = list(map(split_words, texts))
    return {
        f"distinct_{ngram_size}": compute_distinct_ngrams(tokenized_texts, ngram_size)
        for ngram_size in NGRAM_SIZES
    } | {
        "distinct_texts": len(set(map(normalize_text, texts))) / len(texts),
        "mean_words": fmean(map(len, tokenized_texts)),
    }
