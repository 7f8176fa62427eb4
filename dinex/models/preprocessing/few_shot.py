"""Build a chat generator's instructions and demonstrations from the task and its training rows."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace

from dinex.data.normalization import split_words
from dinex.data.novelty import extract_stems, is_restatement
from dinex.data.schema import Row, Task
from dinex.data.sentences import split_sentences
from dinex.models.config import FewShotPrompt
from dinex.models.preprocessing.builtin_examples import create_justification_prompt
from dinex.models.preprocessing.copy_detection import extract_phrases
from dinex.models.preprocessing.prompts import format_label_question, render_prompt

# These bound a prompt's length, which every generated token attends to.
_MAX_INPUT_CHARACTERS, _MAX_EXPLANATION_CHARACTERS = 400, 400
_PREFERRED_WORD_COUNTS = range(6, 23)
_MAX_LISTED_LABELS = 12
_MIN_NOVEL_STEMS = 2
_MIN_COMMON_PHRASE_ROWS = 3


def render_chat_prompt(row: Row, label: str | None, template: str | None) -> str:
    """Return the user's turn for `row`. With a `label`, it asks for the reason for that label."""
    if template is not None:
        lines = [render_prompt(row, None, template)]
    else:
        lines = [f"{name.capitalize()}: {text}" for name, text in row.fields.items()]
        # Given the answer, a model that also sees the other choices mostly repeats them.
        if row.choices and label is None:
            lines.append(f"Options: {'; '.join(row.choices)}")
    if label is not None:
        lines.append(format_label_question(row, label))
    return "\n".join(lines)


def create_prompts(
    task: Task,
    demonstrations: Sequence[Sequence[Row]],
    instruction: str | None,
    template: str | None,
    common_phrases: Set[str] = frozenset(),
) -> tuple[FewShotPrompt, ...]:
    """Return one prompt for each attempt, from that attempt's list in `demonstrations`.

    Only the first prompt gives no label. `instruction` replaces its default instruction. In a
    choice task the second prompt is built in, and the others follow it.
    `common_phrases` are from `find_common_phrases`.
    """
    prompts = []
    for attempt_index, rows in enumerate(demonstrations):
        is_retry = attempt_index > 0
        examples = tuple(
            (
                render_chat_prompt(_shorten_row(row), row.label if is_retry else None, template),
                _shorten_explanation(row),
            )
            for row in rows
        )
        request = (
            _get_retry_instruction(task) if is_retry else instruction or _get_instruction(task)
        )
        phrases = {phrase for _, explanation in examples for phrase in extract_phrases(explanation)}
        prompts.append(FewShotPrompt(request, examples, tuple(sorted(phrases & common_phrases))))
    if task.has_choices:
        # Its reasons connect a question to its answer, where a corpus often has bare facts.
        prompts.insert(1, _create_builtin_prompt())
    return tuple(prompts[: len(demonstrations)])


def _create_builtin_prompt() -> FewShotPrompt:
    """Its demonstrations are public, so a completion may quote them."""
    prompt = create_justification_prompt(has_choices=True)
    phrases = {phrase for _, reason in prompt.demonstrations for phrase in extract_phrases(reason)}
    return replace(prompt, common_phrases=tuple(sorted(phrases)))


def select_demonstrations(
    task: Task, rows: Iterable[Row], count: int, attempt_count: int
) -> list[list[Row]]:
    """Return up to `count` of the explained `rows` for each attempt, with the labels alternating.

    Short rows whose explanation adds a fact come first. Attempts get different rows, if there are
    enough.
    """
    rows_by_label: defaultdict[str | None, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=_count_defects):
        rows_by_label[None if task.has_choices else row.label].append(row)
    rounds = itertools.zip_longest(*rows_by_label.values())
    ranked_rows = [row for row in itertools.chain.from_iterable(rounds) if row]
    cycle = itertools.cycle(ranked_rows)
    row_count = min(count, len(ranked_rows))
    return [list(itertools.islice(cycle, row_count)) for _ in range(attempt_count)]


def find_common_phrases(rows: Iterable[Row]) -> set[str]:
    """Return the phrases that recur in the explanations of `rows`, as canned reasons do."""
    counts = Counter(
        phrase for row in rows for phrase in extract_phrases(_shorten_explanation(row))
    )
    return {phrase for phrase, count in counts.items() if count >= _MIN_COMMON_PHRASE_ROWS}


def _get_instruction(task: Task) -> str:
    if task.has_choices:
        return "Write one true sentence with the fact that decides which option is correct"
    labels = f" ({', '.join(task.labels)})" if len(task.labels) <= _MAX_LISTED_LABELS else ""
    return f"Write one true sentence with the fact that decides the label{labels}. Do not guess"


def _get_retry_instruction(task: Task) -> str:
    if task.has_choices:
        return (
            "State a general fact about the world that explains this answer, without repeating the "
            "question"
        )
    return "Write one true sentence with the fact that justifies this label. Do not guess"


def _count_defects(row: Row) -> int:
    explanation = _shorten_explanation(row)
    stems, context_stems = extract_stems([explanation]), extract_stems(row.context)
    defects = (
        len(split_words(explanation)) not in _PREFERRED_WORD_COUNTS,
        len(stems - context_stems) < _MIN_NOVEL_STEMS,
        stems.isdisjoint(extract_stems([str(row.label)]) if row.choices else context_stems),
        is_restatement(explanation, row, str(row.label)),
        sum(map(len, row.context)) > _MAX_INPUT_CHARACTERS,
    )
    return sum(defects)


def _shorten_row(row: Row) -> Row:
    max_length = _MAX_INPUT_CHARACTERS // len(row.fields)
    return replace(row, fields={name: text[:max_length] for name, text in row.fields.items()})


def _shorten_explanation(row: Row) -> str:
    """Generation time is proportional to the length, so only the first sentence is shown."""
    sentences, _ = split_sentences(row.explanation.strip())
    return sentences[0][:_MAX_EXPLANATION_CHARACTERS]
