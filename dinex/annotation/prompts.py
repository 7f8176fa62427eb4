"""The teacher's prompts, and the parser of its answers.

The demonstrations are built in. A prompt therefore depends on no other row, and a
row's cached annotation stays valid when the corpus grows.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dinex.data.normalization import normalize_label, normalize_text
from dinex.data.schema import Row
from dinex.engines.base import Instruction
from dinex.models.preprocessing.builtin_examples import (
    CHOICE_EXAMPLES,
    FIXED_LABEL_EXAMPLES,
    create_justification_prompt,
)
from dinex.models.preprocessing.prompts import format_label_question

_ANSWER_REQUEST = (
    "Write one true sentence with the fact that decides which option is correct. On the next "
    'line, write "Answer:" and that option'
)
_ANSWER_LINE = re.compile(r"[*_#]{0,3}\banswer[*_]{0,2}:[*_]{0,2}\s*([^\n]*)", re.IGNORECASE)


@dataclass(frozen=True)
class TeacherPrompts:
    """Renders rows. `descriptions` has each fixed label, and is empty in a choice task."""

    descriptions: Mapping[str, str]
    instruction: str | None = None

    @property
    def answer_instruction(self) -> Instruction:
        """The teacher does not see the row's label, and gives its reason before its answer."""
        examples = FIXED_LABEL_EXAMPLES if self.descriptions else CHOICE_EXAMPLES
        demonstrations = (
            (f"{fields}\nOptions: {'; '.join(options)}", f"{reason}\nAnswer: {answer}")
            for fields, options, answer, reason in examples
        )
        return Instruction(_ANSWER_REQUEST, tuple(demonstrations))

    @property
    def justification_instruction(self) -> Instruction:
        prompt = create_justification_prompt(has_choices=not self.descriptions)
        return Instruction(prompt.instruction, prompt.demonstrations)

    def get_candidates(self, row: Row) -> list[str]:
        return list(self.descriptions or dict.fromkeys(row.choices))

    def render_question(self, row: Row, *, is_reversed: bool = False) -> str:
        """Return the text for `answer_instruction`. `is_reversed` applies to the options."""
        options = list(map(self._format_option, self.get_candidates(row)))
        if is_reversed:
            options.reverse()
        return f"{self._format_fields(row)}\nOptions: {'; '.join(options)}"

    def render_justification(self, row: Row, label: str) -> str:
        """Return the text for `justification_instruction`."""
        question = format_label_question(row, self._format_option(label))
        return f"{self._format_fields(row)}\n{question}"

    def parse_answer(self, row: Row, text: str) -> tuple[str, str | None]:
        """Return the reason in the completion `text`, and the candidate that it names, if any."""
        matches = list(_ANSWER_LINE.finditer(text))
        if not matches:
            return " ".join(text.split()), None
        match = matches[-1]
        reason = text[: match.start()].strip() or text[match.end() :]
        answer = match[1].strip(" *`\"'")
        return " ".join(reason.split()), self._find_candidate(answer, self.get_candidates(row))

    def _find_candidate(self, answer: str, candidates: Sequence[str]) -> str | None:
        # Punctuation is ignored only in the last pass, since it distinguishes A from A+.
        normalizers: list[Callable[[str], str]] = [str.strip, normalize_label, normalize_text]
        for normalize in normalizers:
            matches = [
                candidate
                for candidate in candidates
                for spelling in {normalize(candidate), normalize(self._format_option(candidate))}
                if spelling and spelling == normalize(answer)
            ]
            if len(matches) == 1:
                return matches[0]
        return None

    def _format_option(self, label: str) -> str:
        description = self.descriptions.get(label)
        return f"{label} ({description})" if description else label

    def _format_fields(self, row: Row) -> str:
        lines = [f"Task: {self.instruction}"] if self.instruction else []
        lines += [f"{name.capitalize()}: {text}" for name, text in row.fields.items()]
        if row.explanation:
            lines.append(f"Note: {row.explanation}")
        return "\n".join(lines)
