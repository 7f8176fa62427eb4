"""Measure label leakage: how well lexical rules predict the label from the explanation."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from dinex.data.normalization import normalize_text, split_words
from dinex.data.schema import Row

MAX_ROWS, MIN_ROWS, MAX_LABELS = 10_000, 20, 200
_ROWS_PER_HELD_OUT_ROW = 5

# Scores a candidate's text against an explanation, both normalized. The highest score wins.
Rule = Callable[[str, str], tuple[float, ...]]


def _score_first_mention(candidate: str, explanation: str) -> tuple[float, ...]:
    index = f" {explanation} ".find(f" {candidate} ")
    return (1, -index, len(candidate)) if index >= 0 else (0,)


def _score_last_mention(candidate: str, explanation: str) -> tuple[float, ...]:
    index = f" {explanation} ".rfind(f" {candidate} ")
    return (1, index + len(candidate), len(candidate)) if index >= 0 else (0,)


def _score_shared_count(candidate: str, explanation: str) -> tuple[float, ...]:
    return (len(set(candidate.split()).intersection(explanation.split())),)


def _score_shared_fraction(candidate: str, explanation: str) -> tuple[float, ...]:
    (shared_count,) = _score_shared_count(candidate, explanation)
    return (shared_count / max(len(set(candidate.split())), 1),)


def _score_shared_stems(candidate: str, explanation: str) -> tuple[float, ...]:
    return _score_shared_fraction(_extract_stems(candidate), _extract_stems(explanation))


def _score_unshared_fraction(candidate: str, explanation: str) -> tuple[float, ...]:
    return (-_score_shared_fraction(candidate, explanation)[0],)


@functools.lru_cache(maxsize=1024)
def _extract_stems(text: str) -> str:
    """Approximate content words: drop the short ones, and truncate the others' inflections."""
    return " ".join(word[:4] for word in text.split() if len(word) > 3)


_RULES: dict[str, Rule] = {
    "that the explanation names first": _score_first_mention,
    "that the explanation names last": _score_last_mention,
    "with the most words in the explanation": _score_shared_count,
    "with the largest fraction of its words in the explanation": _score_shared_fraction,
    "with the largest fraction of its word stems in the explanation": _score_shared_stems,
    "with the smallest fraction of its words in the explanation": _score_unshared_fraction,
}


def measure_leakage(rows: Sequence[Row]) -> str:
    """Describe the most accurate simple rule that predicts the label from the explanation."""
    sampled_rows = rows[:: math.ceil(len(rows) / MAX_ROWS)]
    usable_rows = [row for row in sampled_rows if row.explanation and row.label is not None]
    if len(usable_rows) < MIN_ROWS:
        return f"not measured: it requires {MIN_ROWS} rows with a label and an explanation"
    if usable_rows[0].choices:
        return _find_best_rule(usable_rows, "choice", ())[1]
    labels = sorted({str(row.label) for row in usable_rows})
    if len(labels) > MAX_LABELS:
        return f"not measured: there are over {MAX_LABELS} labels"
    order = np.random.default_rng(0).permutation(len(usable_rows))
    held_out_indices, train_indices = np.split(order, [len(usable_rows) // _ROWS_PER_HELD_OUT_ROW])
    bayes_accuracy, majority_accuracy = _evaluate_naive_bayes(
        [usable_rows[index] for index in train_indices],
        [usable_rows[index] for index in held_out_indices],
    )
    rule_accuracy, rule_description = _find_best_rule(usable_rows, "label", labels)
    if rule_accuracy > bayes_accuracy:
        return rule_description
    return (
        f"the explanation's words alone give the label in {bayes_accuracy:.1%} of "
        f"{len(held_out_indices):,} held-out rows; "
        f"the most frequent label, in {majority_accuracy:.1%}"
    )


def _find_best_rule(rows: Sequence[Row], noun: str, labels: Sequence[str]) -> tuple[float, str]:
    """Return the best rule's accuracy and its description. A tie counts as a random guess."""
    correct_counts = dict.fromkeys(_RULES, 0.0)
    chance_accuracy = 0.0
    for row in rows:
        explanation = normalize_text(row.explanation)
        # A label that names a field, as in ComVE, represents that field's text.
        texts = {name: normalize_text(row.fields.get(name, name)) for name in labels}
        texts |= {choice: normalize_text(choice) for choice in row.choices}
        chance_accuracy += 1 / len(texts) / len(rows)
        for name, rule in _RULES.items():
            scores = {candidate: rule(text, explanation) for candidate, text in texts.items()}
            best_score = max(scores.values())
            if scores[str(row.label)] == best_score:
                correct_counts[name] += 1 / list(scores.values()).count(best_score)
    name = max(correct_counts, key=correct_counts.__getitem__)
    accuracy = correct_counts[name] / len(rows)
    return (
        accuracy,
        f"the {noun} {name} is correct in {accuracy:.1%}; chance is {chance_accuracy:.1%}",
    )


def _evaluate_naive_bayes(
    train_rows: Sequence[Row], held_out_rows: Sequence[Row]
) -> tuple[float, float]:
    """Return the held-out accuracy of naive Bayes, and that of the majority-label baseline."""
    label_counts = Counter(row.label for row in train_rows)
    labels, word_counts = list(label_counts), defaultdict[str | None, Counter[str]](Counter)
    for row in train_rows:
        word_counts[row.label].update(set(split_words(row.explanation)))
    vocabulary = set[str]().union(*word_counts.values())
    held_out_words = [set(split_words(row.explanation)) & vocabulary for row in held_out_rows]
    totals = np.array([word_counts[label].total() for label in labels]) + len(vocabulary)
    log_likelihoods = {
        word: np.log((np.array([word_counts[label][word] for label in labels]) + 1) / totals)
        for word in set[str]().union(*held_out_words)
    }
    log_prior = np.log(list(label_counts.values()))
    predictions = [
        labels[sum((log_likelihoods[word] for word in words), log_prior).argmax()]
        for words in held_out_words
    ]
    is_correct = [
        prediction == row.label for prediction, row in zip(predictions, held_out_rows, strict=True)
    ]
    majority_label = label_counts.most_common(1)[0][0]
    return float(np.mean(is_correct)), float(
        np.mean([row.label == majority_label for row in held_out_rows])
    )
