"""Label and explain rows with a language model. Each row's result depends on that row alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dinex.annotation.prompts import TeacherPrompts
from dinex.data.schema import Completion, Row
from dinex.engines.base import Engine, Instruction, Sampling, create_request_seed
from dinex.engines.completions import FailedCompletion, has_markup
from dinex.engines.failures import EMPTY, MARKUP, NO_LABEL, TRUNCATED
from dinex.engines.usage import TokenUsage, UsageRecorder
from dinex.inference.review import CheckFunction

_TEMPERATURE = 0.8


@dataclass(frozen=True)
class AnnotationRequest:
    """A `row` that lacks its label, or one that `needs_explanation`."""

    row: Row
    needs_explanation: bool

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> AnnotationRequest:
        return cls(Row.from_dict(values["row"]), values["needs_explanation"])


class Rejection(NamedTuple):
    """A completion that was not used. `detail` is the engine's or provider's message."""

    text: str
    reason: str
    detail: str | None = None


@dataclass
class Annotation:
    """The teacher's result for one row. `explanation` supports the row's label, if it has one."""

    label: str | None = None
    """The teacher's own answer, which it gave without seeing the row's label."""
    label_reason: str = ""
    is_confirmed: bool = False
    """It disagreed with the row's label, and gave the same answer with the options reversed."""
    explanation: str | None = None
    rejections: list[Rejection] = field(default_factory=list)
    usage: TokenUsage = field(default_factory=TokenUsage)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Annotation:
        rejections = [Rejection(*rejection) for rejection in values["rejections"]]
        return replace(cls(**values), rejections=rejections, usage=TokenUsage(**values["usage"]))

    def complete_row(self, row: Row) -> Row:
        """Return `row` with the values that it lacks. Its own are never replaced."""
        explanations = (self.explanation,) if self.explanation else ()
        return replace(
            row, label=row.label or self.label, explanations=row.explanations or explanations
        )


class _Item(NamedTuple):
    row: Row
    should_explain: bool
    annotation: Annotation

    @property
    def label(self) -> str | None:
        return self.row.label or self.annotation.label

    @property
    def needs_explanation(self) -> bool:
        return self.should_explain and self.label is not None and not self.annotation.explanation


@dataclass(frozen=True)
class Teacher:
    """Asks `engine` for a reason and an answer, and then for a justification where one is needed.

    A row gets up to `max_attempts` explanations, until one passes `check_explanations`.
    """

    engine: Engine
    usage_recorder: UsageRecorder
    prompts: TeacherPrompts
    check_explanations: CheckFunction
    max_new_tokens: int
    max_attempts: int

    def __call__(self, requests: Sequence[AnnotationRequest]) -> list[Annotation]:
        items = [_Item(item.row, item.needs_explanation, Annotation()) for item in requests]
        self._request_answers(items)
        unconfirmed_items = [
            item
            for item in items
            if item.label is None or item.annotation.label not in (None, item.label)
        ]
        self._request_answers(unconfirmed_items, is_reversed=True)
        for attempt in range(2, self.max_attempts + 1):
            unlabelled_items = [item for item in items if item.label is None]
            unexplained_items = [item for item in items if item.needs_explanation]
            self._request_answers(unlabelled_items, sampling_seed=attempt)
            self._request_justifications(unexplained_items, attempt if attempt > 2 else None)
        return [item.annotation for item in items]

    def _request_answers(
        self, items: Sequence[_Item], *, is_reversed: bool = False, sampling_seed: int | None = None
    ) -> None:
        prompts = self.prompts
        texts = [prompts.render_question(item.row, is_reversed=is_reversed) for item in items]
        results = self._generate_completions(
            items, texts, prompts.answer_instruction, sampling_seed
        )
        candidates = []
        for item, text in results:
            annotation = item.annotation
            reason, label = prompts.parse_answer(item.row, text)
            if label is None:
                annotation.rejections.append(Rejection(text, NO_LABEL))
                continue
            if annotation.label is None:
                annotation.label, annotation.label_reason = label, reason
            else:
                annotation.is_confirmed = label == annotation.label
            if label == item.label and item.needs_explanation:
                candidates.append((item, reason))
        self._select_explanations(candidates, is_retry=False)

    def _request_justifications(self, items: Sequence[_Item], sampling_seed: int | None) -> None:
        texts = [self.prompts.render_justification(item.row, str(item.label)) for item in items]
        instruction = self.prompts.justification_instruction
        results = self._generate_completions(items, texts, instruction, sampling_seed)
        candidates = [(item, " ".join(text.split())) for item, text in results]
        self._select_explanations(candidates, is_retry=True)

    def _generate_completions(
        self,
        items: Sequence[_Item],
        texts: Sequence[str],
        instruction: Instruction,
        sampling_seed: int | None,
    ) -> list[tuple[_Item, str]]:
        """Return the usable completions, and record each of the others as a rejection."""
        if not items:
            return []
        sampling = None
        if sampling_seed is not None:
            seeds = [create_request_seed(sampling_seed, text) for text in texts]
            sampling = Sampling(_TEMPERATURE, seeds)
        completions = self.engine.generate(texts, self.max_new_tokens, instruction, sampling)
        results = []
        for item, text, completion in zip(items, texts, completions, strict=True):
            item.annotation.usage += self.usage_recorder.pop_usage(text)
            if rejection := _find_rejection(completion, text):
                item.annotation.rejections.append(rejection)
            else:
                results.append((item, completion.text))
        return results

    def _select_explanations(
        self, candidates: Sequence[tuple[_Item, str]], *, is_retry: bool
    ) -> None:
        checks = self.check_explanations(
            [(item.row, str(item.label), text) for item, text in candidates], is_retry
        )
        for (item, text), check in zip(candidates, checks, strict=True):
            if check == "supports":
                item.annotation.explanation = text
            else:
                item.annotation.rejections.append(Rejection(text, check))


def _find_rejection(completion: Completion, prompt_text: str) -> Rejection | None:
    if isinstance(completion, FailedCompletion):
        return Rejection("", completion.reason, completion.detail)
    if completion.truncated:
        return Rejection(completion.text, TRUNCATED)
    if not completion.text:
        return Rejection("", EMPTY)
    return Rejection(completion.text, MARKUP) if has_markup(completion.text, prompt_text) else None
