import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import pipeline

from dinex.augmentation.rewriter import RejectionReason, Rewriter
from dinex.augmentation.svg.config import SvgConfig
from dinex.augmentation.svg.filters import get_rejection_reason, strip_preamble
from dinex.augmentation.svg.method import SvgGenerator
from dinex.data.schema import Completion
from dinex.data.sentences import join_sentences, split_sentences
from dinex.engines.config import (
    CPU_MODEL,
    VLLM_MODEL,
    EngineConfig,
    LanguageModelEngineConfig,
    resolve_engine_config,
)
from dinex.engines.factory import create_engine
from dinex.errors import InputError
from dinex.hardware import Hardware
from dinex.inference.entailment import EntailmentScorer
from dinex.models.config import ENTAILMENT_MODEL
from dinex.models.sources import ModelSource

ALL_METHODS = ("paraphrase", "back-translation")
ORIGINAL = "Two dogs cannot share the 15 bones in box B7."


@pytest.mark.parametrize(
    ("rewrite", "reason"),
    [
        ("The 15 bones in box B7 cannot be shared by 2 dogs.", None),
        (" ... ", RejectionReason.EMPTY),
        ("two dogs cannot share the 15 bones in box b7", RejectionReason.UNCHANGED),
        ("Two dogs of the box of the box of the box of the box", RejectionReason.LOOPING),
        ("Deux chiens ne peuvent pas partager les 15 os", RejectionReason.STILL_FRENCH),
        ("No sharing.", RejectionReason.LENGTH),
        ("Two dogs cannot split the 50 bones in box B7.", RejectionReason.NUMBER_OR_IDENTIFIER),
        ("Three dogs cannot split the 15 bones in box B7.", RejectionReason.NUMBER_OR_IDENTIFIER),
        ("Two dogs cannot split the 15 bones in box B8.", RejectionReason.NUMBER_OR_IDENTIFIER),
    ],
)
def test_filter_returns_reason_of_violated_rule(rewrite, reason):
    assert get_rejection_reason(ORIGINAL, Completion(rewrite)) == reason


def test_truncated_rewrite_is_rejected():
    assert (
        get_rejection_reason("Dogs bark.", Completion("Hounds make noise.", True))
        == RejectionReason.TRUNCATED
    )


@given(st.text())
def test_copy_of_original_is_rejected(text):
    completion = Completion(strip_preamble(text, text.strip()))
    assert get_rejection_reason(text, completion) in (
        RejectionReason.EMPTY,
        RejectionReason.UNCHANGED,
    )


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ('Sure! Here is a paraphrase: "Dogs make noise."', "Dogs make noise."),
        ("Translation: Dogs make noise.", "Dogs make noise."),
        ('"Big" means "large"', '"Big" means "large"'),
        ("One thing is certain: dogs bark.", "One thing is certain: dogs bark."),
    ],
)
def test_strip_preamble_removes_preamble_and_quotes_only(completion, expected):
    assert strip_preamble(completion, "Dogs bark.") == expected


@pytest.mark.parametrize(
    "parts",
    [
        ["Dr. Lee is here.", "he is not late, e.g. at 9.30 a.m. today!", "Why?"],
        ["It costs 5.", 'He said "no."', "Cats, dogs etc. are pets."],
    ],
)
def test_split_sentences_finds_sentence_boundaries(parts):
    assert split_sentences(" ".join(parts))[0] == split_sentences("\n".join(parts))[0] == parts


@given(st.text('aB1.!?"\n ', max_size=40))
def test_split_and_join_preserve_non_whitespace(text):
    assert "".join(join_sentences(*split_sentences(text)).split()) == "".join(text.split())


def test_every_row_may_be_tried_unless_share_is_set():
    assert SvgConfig(0.05).compute_max_tried_rows(100) == 100
    assert SvgConfig(None, share=0.1).compute_max_tried_rows(100) == 10


@pytest.mark.parametrize(
    ("hardware", "model", "expected"),
    [
        (Hardware("cpu", True, True), None, (CPU_MODEL, "packed", "fp32", 1)),
        (Hardware("cuda", True, True), None, (VLLM_MODEL, "vllm", "bf16", 2)),
        (Hardware("cuda", False, True), "chat", ("chat", "vllm", "fp32", 2)),
        (Hardware("cuda", True, True), "t5", ("t5", "transformers", "fp32", 2)),
        (Hardware("cuda", True, False), None, (CPU_MODEL, "transformers", "fp32", 1)),
    ],
)
def test_default_engine_is_vllm_on_supported_gpu(hardware, model, expected):
    def resolve_model(name):
        return SimpleNamespace(
            is_encoder_decoder=name == "t5", model_type="t5" if name == "t5" else "llama"
        )

    config = resolve_engine_config(SvgConfig(model=model), hardware, "augment.svg", resolve_model)
    assert (config.model, config.engine, config.get_methods()) == (
        expected[0],
        LanguageModelEngineConfig(*expected[1:3]),
        ALL_METHODS[: expected[3]],
    )


@pytest.fixture(scope="module")
def meaning_model_directory():
    return ModelSource.from_name(ENTAILMENT_MODEL).fetch_files()


@pytest.mark.slow
def test_model_rewrites_all_sentences_and_rejects_overlong_sentence(flan_directory):
    engine = create_engine(flan_directory, EngineConfig(), "cpu")
    rewrite = Rewriter(SvgGenerator(engine, SvgConfig(methods=ALL_METHODS), None), 4, 1, 0)
    candidates, overlong_candidates = rewrite(
        ["The dog is in the garden. The train is very late.", "word " * 900]
    )
    assert [candidate.instruction for candidate in candidates[:2]] in (
        list(ALL_METHODS),
        list(ALL_METHODS[::-1]),
    )
    assert all(
        "dog" in candidate.text and "train" in candidate.text for candidate in candidates[:2]
    )
    assert {candidate.reason for candidate in overlong_candidates} == {RejectionReason.TOO_LONG}


@pytest.mark.slow
def test_sentence_failing_meaning_check_keeps_original_text(meaning_model_directory):
    rewrites = {
        "The man is very tired.": "The man is extremely tired.",
        "You will get smaller.": "You will get bigger.",
        "A brown dog runs in the park.": "A dog runs outside.",
        "A woman is outside.": "A woman is outside, eating lunch.",
    }

    class StubEngine:
        def generate(self, texts, *_):
            return [Completion(rewrites[text]) for text in texts]

    check_meaning = EntailmentScorer(
        meaning_model_directory, "cpu", "checker"
    ).score_bidirectionally
    rewrite = Rewriter(
        SvgGenerator(StubEngine(), SvgConfig(methods=ALL_METHODS[:1]), check_meaning), 1, 1, 0
    )
    (joined_candidate,), *sentence_candidates = rewrite(["\n".join(rewrites), *rewrites])
    assert [candidate.reason for (candidate,) in sentence_candidates] == [
        None,
        *[RejectionReason.MEANING] * 3,
    ]
    assert joined_candidate.text.split("\n") == ["The man is extremely tired.", *list(rewrites)[1:]]
    assert (
        joined_candidate.reason is None
        and joined_candidate.score == sentence_candidates[0][0].score >= 0.99
    )


@pytest.mark.slow
def test_entailment_probabilities_match_transformers(meaning_model_directory):
    scorer = EntailmentScorer(meaning_model_directory, "cpu", "checker")
    reference = pipeline(
        "text-classification", str(meaning_model_directory), top_k=None, dtype="float32"
    )
    for repeat_count in (1, 14, 30):
        premise, hypothesis = (
            "A boy kicks a red ball. " * repeat_count,
            "A boy may be playing football.",
        )
        scores = {
            result["label"]: result["score"]
            for result in reference({"text": premise, "text_pair": hypothesis})
        }
        probability = scorer.compute_probabilities([(premise, hypothesis), ("Yes.", "No.")])[0]
        assert probability == pytest.approx(scores["entailment"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["contradiction", "neutral", "ENTAILMENT"], "may be misnamed"),
        (["LABEL_0", "not_entailment", "LABEL_2"], "is named entailment"),
    ],
)
def test_meaning_model_with_wrong_or_unnamed_labels_is_rejected(
    meaning_model_directory, tmp_path, labels, message
):
    shutil.copytree(meaning_model_directory, tmp_path, dirs_exist_ok=True)
    config = json.loads((meaning_model_directory / "config.json").read_text())
    config |= {"id2label": dict(enumerate(labels)), "label2id": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        EntailmentScorer(tmp_path, "cpu", "checker")
