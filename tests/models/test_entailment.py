"""The text pairs of an entailment predictor, their tokens and their features."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import NLI, NLI_ROWS, QA, QA_ROWS

from dinex.data.schema import Row, Task
from dinex.errors import InputError
from dinex.inference.entailment_model import PairEncoder
from dinex.models.config import ENTAILMENT_MODEL, PredictorConfig
from dinex.models.preprocessing.entailment import PairPreprocessor
from dinex.models.preprocessing.statements import TextPair, create_pairs
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.models.sources import ModelSource

MODELS = [ENTAILMENT_MODEL, "FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"]


@functools.cache
def load_tokenizer(name):
    return Tokenizer(ModelSource.from_name(name).fetch_files(weights=False))


def test_pairs_follow_the_task_type():
    assert create_pairs(QA, QA_ROWS[0], "Why") == [
        TextPair("Why", "What melts ice?", choice) for choice in ("heat", "darkness")
    ]
    assert create_pairs(NLI, NLI_ROWS[0], None) == [TextPair("A dog runs.", "An animal moves.")]
    assert create_pairs(NLI, NLI_ROWS[0], "Why") == [TextPair("Why", "An animal moves.")]
    row = Row("", {"claim": "A", "evidence": "B"})
    assert create_pairs(Task(("claim", "evidence"), ("no", "yes")), row, None) == [("B", "A", "")]
    field_task = Task(("claim", "evidence"), ("claim", "evidence"))
    assert create_pairs(field_task, row, None) == [("", "A", ""), ("", "B", "")]


@pytest.mark.parametrize("name", MODELS)
def test_sequence_matches_the_tokenizer_template(name):
    tokenizer = load_tokenizer(name)
    example = PairPreprocessor(tokenizer, 64).build_example(
        TextPair("Ice is cold.", "It is", "ice")
    )
    expected = tokenizer.pretrained("Ice is cold.", "It is ice", return_token_type_ids=True)
    assert (example.ids, example.token_types) == (expected.input_ids, expected.token_type_ids)
    assert example.hypothesis_start == expected.sequence_ids().index(1)
    assert example.word_overlap == 0.5


@given(premise_length=st.integers(0, 60), context_length=st.integers(0, 60))
def test_truncation_keeps_the_choice_and_part_of_each_text(premise_length, context_length):
    tokenizer = load_tokenizer(ENTAILMENT_MODEL)
    pair = TextPair(" ".join(["cat"] * premise_length), " ".join(["dog"] * context_length), "[SEP]")
    example = PairPreprocessor(tokenizer, 32).build_example(pair)
    text = tokenizer.pretrained.decode(example.ids)
    assert len(example.ids) <= 32 and example.ids.count(tokenizer.pretrained.sep_token_id) == 2
    assert text.count("cat") >= min(premise_length, 10)
    assert text.count("dog") >= min(context_length, 10)
    kept_count = text.count("cat") + text.count("dog")
    assert example.truncated == (kept_count < premise_length + context_length)


def test_choice_that_cannot_fit_is_rejected():
    preprocessor = PairPreprocessor(load_tokenizer(ENTAILMENT_MODEL), 32)
    with pytest.raises(InputError, match="max_input_tokens=32"):
        preprocessor.build_example(TextPair("", "", "word " * 30))


@pytest.mark.slow
def test_int8_features_are_close_to_fp32_and_independent_of_the_batch():
    directory = ModelSource.from_name(ENTAILMENT_MODEL).fetch_files()
    groups = [create_pairs(QA, row, row.explanation) for row in QA_ROWS]

    def compute_features(encoder, groups):
        return np.concatenate([features for _, features in encoder.encode_groups(groups)])

    int8, fp32 = (
        PairEncoder(directory, PredictorConfig(precision=precision), "cpu")
        for precision in ("int8", "fp32")
    )
    batched = compute_features(int8, groups)
    separate = np.concatenate(
        [compute_features(int8, [[pair]]) for pairs in groups for pair in pairs]
    )
    assert batched == pytest.approx(separate, abs=1e-4)
    assert (
        np.corrcoef(batched[:, :3].ravel(), compute_features(fp32, groups)[:, :3].ravel())[0, 1]
        > 0.98
    )
