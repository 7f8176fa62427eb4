"""Validate and render generator prompts."""

import string
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from dinex.data.schema import Row, Task
from dinex.errors import InputError
from dinex.models.config import GeneratorConfig

if TYPE_CHECKING:
    from dinex.models.preprocessing.tokenizer import Tokenizer


SINGLE_GENERATOR = "generator"
_MAX_ANSWER_CHARACTERS = 200

# A row, the label to explain if there is one, and the job's template if it has one.
PromptRequest = tuple[Row, str | None, str | None]
PromptRenderer = Callable[[Row, str | None, str | None], str]


def get_generator_labels(task: Task, config: GeneratorConfig) -> dict[str, str | None]:
    """Map each generator's name to the label that it explains, or None if it is not per-label."""
    if config.layout == "per-label":
        return {f"generator-{index}": label for index, label in enumerate(task.labels)}
    return {SINGLE_GENERATOR: None}


def check_prompt(task: Task, config: GeneratorConfig) -> None:
    """Raise InputError unless the layout and prompt placeholders of `config` match `task`."""
    if task.has_choices and config.layout != "single":
        raise InputError("generator.layout: a choice task has one generator; use 'single'")
    if config.prompt is None:
        return
    expected = {*task.fields}
    if task.has_choices:
        expected.add("choices")
    if config.layout == "shared":
        expected.add("label")
    try:
        placeholders = [parsed[1:] for parsed in string.Formatter().parse(config.prompt)]
    except ValueError as error:
        raise InputError(f"generator.prompt: {error}; double a literal brace") from error
    names = {name for name, _, _ in placeholders if name is not None}
    if names != expected or any(
        format_spec or conversion for _, format_spec, conversion in placeholders
    ):
        raise InputError(
            f"generator.prompt: with the layout {config.layout!r} its placeholders must be "
            f"exactly {sorted(expected)}, each as a plain {{name}}; it has {sorted(names)}"
        )


def render_prompt(row: Row, label: str | None, template: str | None) -> str:
    """Render `template`, or the default prompt, for `row` and the `label` to explain.

    Values are substituted once, and are never parsed as templates.
    """
    values = dict(row.fields)
    if row.choices:
        values["choices"] = "\n".join(f"- {choice}" for choice in row.choices)
    if label is not None:
        # If the label names a field, that field's text is more informative than its name.
        values["label"] = row.fields.get(label, label)
    if template is not None:
        return template.format_map(values)
    lines = [f"{name.capitalize()}: {value}" for name, value in values.items()]
    return "\n".join([*lines, "Explain the answer."])


def render_retry_prompt(row: Row, label: str | None, template: str | None) -> str:
    """Render the prompt for `row` without a label, and then ask for the reason for `label`."""
    return f"{render_prompt(row, None, template)}\n{format_label_question(row, str(label))}"


def format_label_question(row: Row, label: str) -> str:
    """Return the lines that state `label`, or the field that it names."""
    text = row.fields.get(label, label)[:_MAX_ANSWER_CHARACTERS]
    # Asked why a text has a fixed label, a model invents a cause of what the text describes.
    return f"Answer: {text}\nWhy?" if row.choices else f"Label: {text}"


def render_truncated_prompts(
    requests: Sequence[PromptRequest],
    tokenizer: Tokenizer,
    max_tokens: int,
    render: PromptRenderer = render_prompt,
) -> list[tuple[str, bool]]:
    """Return (prompt, is_truncated) for each (row, label, template), within `max_tokens`."""
    texts = [render(*request) for request in requests]
    return [
        # One position is reserved for the end-of-sequence token.
        (text, False)
        if len(ids) < max_tokens
        else (_render_truncated_prompt(request, tokenizer, max_tokens, render), True)
        for request, text, ids in zip(requests, texts, tokenizer.encode_texts(texts), strict=True)
    ]


def _render_truncated_prompt(
    request: PromptRequest, tokenizer: Tokenizer, max_tokens: int, render: PromptRenderer
) -> str:
    """Truncate the longest fields, which preserves the choices and the instruction."""
    row, label, template = request

    def render_capped(max_characters: int) -> str:
        fields = {name: text[:max_characters] for name, text in row.fields.items()}
        return render(Row(row.id, fields, row.choices), label, template)

    def is_within_limit(max_characters: int) -> bool:
        return len(tokenizer.encode_texts([render_capped(max_characters)])[0]) < max_tokens

    if not is_within_limit(1):
        raise InputError(
            f"row {row.id}: the prompt and choices alone need more than "
            f"generator.max_input_tokens={max_tokens}",
            "choices",
        )
    low, high = 1, max(map(len, row.fields.values()))
    while high - low > 1:
        middle = min((low + high) // 2, 16 * low)
        low, high = (middle, high) if is_within_limit(middle) else (low, middle)
    return render_capped(low)
