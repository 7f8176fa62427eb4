"""Convert rows and their explanations into predictor inputs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from dinex.data.schema import Row, Task
from dinex.errors import InputError
from dinex.hashing import compute_hash
from dinex.models.config import PredictorConfig
from dinex.models.preprocessing.prompts import render_truncated_prompts
from dinex.models.preprocessing.tokenizer import Tokenizer


def insert_choices(explanation: str, choices: Sequence[str], count: int, random: Random) -> str:
    """Insert `count` distinct `choices` between the words of `explanation`, drawn with `random`.

    This keeps a predictor from selecting whichever choice the explanation mentions. The label is
    deliberately not a parameter.
    """
    words = explanation.split()
    for choice in random.sample(choices, min(count, len(choices))):
        words.insert(random.randint(0, len(words)), choice)
    return " ".join(words)


# Below this length the context is truncated instead, so that the predictor still reads the
# explanation that the user sees.
MIN_EXPLANATION_TOKENS = 8

TokenIds = list[int]


@dataclass(frozen=True, slots=True)
class TokenizedRow:
    """A row's token ids, truncated to the limit but not yet joined into sequences."""

    fields: list[TokenIds]
    choices: list[TokenIds]
    explanations: list[TokenIds]
    standalone_explanations: list[TokenIds]
    """A copy of `explanations` for EAP's second input. Empty for other predictors."""
    label_index: int | None
    truncated: bool


@dataclass(frozen=True, slots=True)
class PredictorExample:
    """A row's input sequences. `label_index` is None if the row is unlabelled."""

    joint_sequences: list[TokenSequence]
    """s1: context and explanations. One sequence, or one for each candidate."""
    explanation_sequences: list[TokenSequence]
    """s2: one sequence for each explanation."""
    spans: list[tuple[int, int, int]]
    """Each candidate's (joint sequence index, start, end): the tokens that it is scored on."""
    label_index: int | None
    truncated: bool

    @property
    def token_count(self) -> int:
        return sum(
            len(sequence.ids) for sequence in (*self.joint_sequences, *self.explanation_sequences)
        )

    @property
    def target_count(self) -> int:
        return 1


@dataclass(frozen=True)
class PredictorPreprocessor:
    """Builds the examples of a BP, EAP or NILE predictor for `task`."""

    tokenizer: Tokenizer
    task: Task
    config: PredictorConfig

    def build_example(self, row: Row, explanations: Sequence[str]) -> PredictorExample:
        """Tokenize and assemble `row` with its `explanations`, deterministically."""
        return self.assemble_example(self.tokenize_row(row, explanations))

    def tokenize_row(
        self, row: Row, explanations: Sequence[str], random: Random | None = None
    ) -> TokenizedRow:
        """Tokenize `row` and `explanations`. Explanations are truncated first, and choices never.

        Training passes `random` for the overlap guard. By default it is seeded from the content.
        """
        candidates = self.task.get_candidates(row)
        choices = candidates if self.task.has_choices else ()
        if choices and self.config.overlap_guard:
            random = random or Random(compute_hash(row.context, explanations))
            insert_count = self.config.overlap_guard
            explanations = [
                insert_choices(text, choices, insert_count, random) for text in explanations
            ]
        texts = [*(row.fields[name] for name in self.task.fields), *choices, *explanations]
        encoded = self.tokenizer.encode_texts(texts)
        choices_start = len(self.task.fields)
        explanations_start = len(self.task.fields) + len(choices)
        field_ids = encoded[:choices_start]
        choice_ids = encoded[choices_start:explanations_start]
        explanation_ids = encoded[explanations_start:]

        has_separate_choices = self.config.choices == "separate"
        if choice_ids and has_separate_choices:
            choice_token_count = max(_count_tokens([ids]) for ids in choice_ids)
        else:
            choice_token_count = _count_tokens(choice_ids)
        token_budget = self.config.max_input_tokens - 1 - choice_token_count
        explanation_groups = [
            truncate_segments(
                group, token_budget - _count_tokens(field_ids), MIN_EXPLANATION_TOKENS
            )
            for group in self._group_explanations(explanation_ids)
        ]
        kept_explanations = [ids for group in explanation_groups for ids in group]
        explanation_token_count = max(map(_count_tokens, explanation_groups))
        kept_fields = truncate_segments(field_ids, token_budget - explanation_token_count, 1)
        if _count_tokens(kept_fields) + explanation_token_count > token_budget:
            raise InputError(
                f"row {row.id}: its choices and explanations do not fit in "
                f"predictor.max_input_tokens={self.config.max_input_tokens}",
                "choices",
            )
        return TokenizedRow(
            kept_fields,
            choice_ids,
            kept_explanations,
            kept_explanations if self.config.has_fusion else [],
            label_index=None if row.label is None else candidates.index(row.label),
            truncated=(kept_fields, kept_explanations) != (field_ids, explanation_ids),
        )

    def assemble_example(self, tokenized_row: TokenizedRow) -> PredictorExample:
        """Join the parts of `tokenized_row` into sequences, and locate each candidate's span."""
        if tokenized_row.choices and self.config.choices == "separate":
            choice_groups = [[choice] for choice in tokenized_row.choices]
        else:
            choice_groups = [tokenized_row.choices]
        joint_sequences: list[TokenSequence] = []
        spans = []
        for choices, explanations in itertools.product(
            choice_groups, self._group_explanations(tokenized_row.explanations)
        ):
            # Segment 1 marks the text to classify: the choices, or the fields after the first.
            if choices:
                second_segment_start = len(tokenized_row.fields)
            elif self.task.labels_name_fields:
                second_segment_start = 0
            else:
                second_segment_start = 1
            parts = [
                (ids, int(index >= second_segment_start))
                for index, ids in enumerate(tokenized_row.fields)
            ]
            parts += [(ids, 1) for ids in choices] + [(ids, 0) for ids in explanations]
            sequence, part_spans = join_segments(parts, self.tokenizer)
            spans += [
                (len(joint_sequences), *span)
                for span in self._get_candidate_spans(part_spans, tokenized_row, choices)
            ]
            joint_sequences.append(sequence)
        explanation_sequences = [
            join_segments([(ids, 0)], self.tokenizer)[0]
            for ids in tokenized_row.standalone_explanations
        ]
        return PredictorExample(
            joint_sequences,
            explanation_sequences,
            spans,
            tokenized_row.label_index,
            tokenized_row.truncated,
        )

    def _group_explanations(self, explanations: list[TokenIds]) -> list[list[TokenIds]]:
        """Group explanations by sequence. NILE scores each label on its explanation only."""
        return [[ids] for ids in explanations] if self.config.kind == "nile" else [explanations]

    def _get_candidate_spans(
        self,
        part_spans: list[tuple[int, int]],
        tokenized_row: TokenizedRow,
        choices: Sequence[TokenIds],
    ) -> list[tuple[int, int]]:
        """Return each candidate's span: the text that represents it, or else the full sequence."""
        task, field_count = self.task, len(tokenized_row.fields)
        if choices:
            return part_spans[field_count : field_count + len(choices)]
        if len(tokenized_row.explanations) == len(task.labels):
            return part_spans[field_count:]
        if task.labels_name_fields:
            return [part_spans[task.fields.index(label)] for label in task.labels]
        return [(0, part_spans[-1][1])] * len(task.labels)


def join_segments(
    parts: Sequence[tuple[TokenIds, int]], tokenizer: Tokenizer
) -> tuple[TokenSequence, list[tuple[int, int]]]:
    """Join (token ids, segment id) `parts`. Also return their spans, with closing separators."""
    ids, segment_ids, spans = [tokenizer.pretrained.cls_token_id], [0], []
    separator_id = tokenizer.pretrained.sep_token_id
    for part, segment_id in parts:
        spans.append((len(ids), len(ids) + len(part) + 1))
        ids += [*part, separator_id]
        segment_ids += [segment_id] * (len(part) + 1)
    return TokenSequence(ids, segment_ids), spans


def _count_tokens(parts: Sequence[TokenIds]) -> int:
    """Return the total length of `parts`, with one separator each."""
    return sum(len(part) + 1 for part in parts)


def truncate_segments(parts: list[TokenIds], token_budget: int, min_length: int) -> list[TokenIds]:
    """Truncate the longest `parts` equally to fit `token_budget`, but not below `min_length`."""
    if _count_tokens(parts) <= token_budget:
        return parts
    max_length = max(token_budget, min_length)
    while (
        max_length > min_length
        and sum(min(len(part), max_length) + 1 for part in parts) > token_budget
    ):
        max_length -= 1
    return [part[:max_length] for part in parts]


@dataclass(frozen=True)
class DirectPreprocessor:
    """Builds the examples of a DirectPredictor for `task`."""

    tokenizer: Tokenizer
    task: Task
    config: PredictorConfig

    def build_example(self, row: Row, _explanations: Sequence[str]) -> PredictorExample:
        """Put the prompt in `joint_sequences`, and the candidates in `explanation_sequences`."""
        candidates = self.task.get_candidates(row)
        lines = [f"{name.capitalize()}: {{{name}}}" for name in self.task.fields]
        template = "\n".join([*lines, "Options:", "{choices}", "Which option is the answer?"])
        request = (Row(row.id, row.fields, candidates), None, template)
        max_tokens = self.config.max_input_tokens
        ((prompt, is_truncated),) = render_truncated_prompts([request], self.tokenizer, max_tokens)
        eos_id = self.tokenizer.pretrained.eos_token_id
        source, *targets = (
            TokenSequence([*ids, eos_id], [])
            for ids in self.tokenizer.encode_texts([prompt, *candidates])
        )
        label_index = None if row.label is None else candidates.index(row.label)
        return PredictorExample([source], targets, [], label_index, is_truncated)


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """Token `ids` and their token type ids, `segments`."""

    ids: list[int]
    segments: list[int]

    @property
    def token_count(self) -> int:
        return len(self.ids)
