"""Prompt validation, rendering and truncation for each generator layout."""

import dataclasses

import pytest
from support.samples import NLI, NLI_ROWS, QA, QA_ROWS, create_nli_row

from dinex.engines.config import EngineConfig
from dinex.engines.factory import create_engine
from dinex.errors import InputError
from dinex.inference.finetuned_explainer import FinetunedExplainer
from dinex.models.config import GeneratorConfig
from dinex.models.preprocessing.prompts import (
    check_prompt,
    get_generator_labels,
    render_prompt,
    render_truncated_prompts,
)
from dinex.models.preprocessing.tokenizer import Tokenizer
from dinex.training.tasks import create_generator_task


def test_braces_in_fields_are_not_parsed():
    row = create_nli_row("{hypothesis} {0.__class__}", "{{x}}", "neutral", "")
    assert (
        render_prompt(row, None, "{premise} / {hypothesis}") == "{hypothesis} {0.__class__} / {{x}}"
    )


@pytest.mark.parametrize(
    ("task", "config"),
    [
        (NLI, GeneratorConfig(prompt="{premise}")),
        (NLI, GeneratorConfig(prompt="{premise} {hypothesis} {label}")),
        (NLI, GeneratorConfig(prompt="{premise.__class__} {hypothesis}")),
        (NLI, GeneratorConfig(prompt="{premise:>99999999} {hypothesis}")),
        (NLI, GeneratorConfig(prompt="{premise} {hypothesis} {")),
        (NLI, GeneratorConfig("shared", prompt="{premise} {hypothesis}")),
        (QA, GeneratorConfig("per-label")),
    ],
)
def test_prompt_or_layout_mismatching_task_is_rejected(task, config):
    with pytest.raises(InputError, match=r"generator\.(prompt|layout)"):
        check_prompt(task, config)


def test_truncation_preserves_choices_and_instruction(create_tiny_model):
    tokenizer = Tokenizer(create_tiny_model("t5"))
    row = dataclasses.replace(QA_ROWS[0], fields={"question": "why " * 50_000})
    ((text, is_truncated),) = render_truncated_prompts([(row, None, None)], tokenizer, 40)
    assert is_truncated and text.endswith("- heat\n- darkness\nExplain the answer.")
    assert 36 <= len(tokenizer.encode_texts([text])[0]) < 40


@pytest.mark.parametrize("layout", ["single", "shared", "per-label"])
def test_only_shared_generator_is_label_conditioned(create_tiny_model, layout):
    rows = [dataclasses.replace(NLI_ROWS[0], label=label) for label in NLI.labels]
    training_task = create_generator_task(
        create_tiny_model("t5"), rows, [], GeneratorConfig(layout)
    )
    sources = {tuple(example.source) for example in training_task.build_examples(rows, None)}
    assert len(sources) == (3 if layout == "shared" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["single", "shared", "per-label"])
def test_explanations_are_in_label_order(flan_directory, create_tiny_model, layout):
    prompt = "Translate English to French: {label}" if layout == "shared" else None
    config = GeneratorConfig(layout, prompt, max_new_tokens=6)
    # The second of three generators is an untrained model, which generates until max_new_tokens.
    directories = dict(
        zip(
            get_generator_labels(NLI, config),
            [flan_directory, create_tiny_model("t5"), flan_directory],
            strict=False,
        )
    )
    explainer = FinetunedExplainer(directories, NLI, config, EngineConfig("transformers"), "cpu")
    texts = explainer(NLI_ROWS[:2])[1].texts
    if layout == "single":
        assert len(texts) == 1
    elif layout == "shared":
        engine = create_engine(flan_directory, EngineConfig("transformers"), "cpu")
        expected = engine.generate([prompt.format(label=label) for label in NLI.labels], 6)
        assert texts == [completion.text for completion in expected] and len(set(texts)) == 3
    else:
        assert texts[0] == texts[2] != texts[1]
