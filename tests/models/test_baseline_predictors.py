"""The baseline predictors: NILE and direct prediction."""

import pytest
import torch
from support.samples import NLI, NLI_ROWS, QA, QA_ROWS
from transformers import T5ForConditionalGeneration

from dinex.models.config import PredictorConfig
from dinex.training.config import PerturbationConfig
from dinex.training.tasks import create_direct_task, create_predictor_task


def test_nile_label_score_depends_only_on_its_explanation(create_tiny_model):
    config = PredictorConfig("nile", max_input_tokens=24)
    training_task = create_predictor_task(
        create_tiny_model("bert"), [], [], NLI, config, PerturbationConfig()
    )
    texts = [("Dogs bark.", "Cats purr.", last) for last in ("Fish swim.", "long " * 50)]
    examples = training_task.build_examples(
        [(NLI_ROWS[0], explanations) for explanations in (*texts, texts[0][::-1])], None
    )
    baseline, changed, reversed_order = training_task.model.eval().compute_logits(examples).tolist()
    assert (
        changed[:2] == pytest.approx(baseline[:2], abs=1e-5)
        and abs(changed[2] - baseline[2]) > 1e-3
    )
    assert reversed_order == pytest.approx(baseline[::-1], abs=1e-5)
    max_lengths = [
        max(sequence.token_count for sequence in example.joint_sequences) for example in examples
    ]
    assert [length == 24 for length in max_lengths] == [False, True, False]


@pytest.mark.parametrize(("task", "rows"), [(NLI, NLI_ROWS), (QA, QA_ROWS)])
def test_direct_predictor_score_is_candidate_log_probability(create_tiny_model, task, rows):
    training_task = create_direct_task(
        create_tiny_model("t5"), [], [], task, PredictorConfig("direct", "none")
    )
    examples = training_task.build_examples([(row, ()) for row in rows], None)
    reference = T5ForConditionalGeneration.from_pretrained(create_tiny_model("t5"))
    for example, scores in zip(
        examples, training_task.model.eval().compute_logits(examples), strict=True
    ):
        source = torch.tensor([example.joint_sequences[0].ids])
        expected = [
            -reference(source, labels=torch.tensor([candidate.ids])).loss.item()
            * candidate.token_count
            for candidate in example.explanation_sequences
        ]
        assert scores[scores.isfinite()].tolist() == pytest.approx(expected, rel=1e-4)
