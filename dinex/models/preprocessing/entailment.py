"""Tokenize text pairs for an entailment model."""

from dataclasses import dataclass

from dinex.data.novelty import extract_stems
from dinex.errors import InputError
from dinex.models.preprocessing.statements import TextPair
from dinex.models.preprocessing.tokenizer import Tokenizer

# The premise and the context are truncated to no fewer tokens than this, in total.
_MIN_TEXT_TOKENS = 8


@dataclass(frozen=True)
class PairExample:
    """One sequence. Its tokens before `hypothesis_start` belong to the premise."""

    ids: list[int]
    token_types: list[int]
    hypothesis_start: int
    word_overlap: float
    """The fraction of the premise's word stems that the hypothesis has too."""
    truncated: bool


class PairPreprocessor:
    """Builds sequences of at most `max_input_tokens`, with the pair template of `tokenizer`."""

    def __init__(self, tokenizer: Tokenizer, max_input_tokens: int) -> None:
        self.tokenizer, self._max_input_tokens = tokenizer, max_input_tokens
        template = tokenizer.pretrained("a", "a", return_token_type_ids=True)
        self._template = list(
            zip(
                template.sequence_ids(),
                template["input_ids"],
                template["token_type_ids"],
                strict=True,
            )
        )
        self._special_token_count = template.sequence_ids().count(None)

    def build_example(self, pair: TextPair) -> PairExample:
        """Tokenize `pair`, and truncate the longer of its premise and context first."""
        choice_text = f" {pair.choice}" if pair.choice else ""
        premise, context, choice = self.tokenizer.encode_texts(
            [pair.premise, pair.context, choice_text]
        )
        budget = self._max_input_tokens - self._special_token_count - len(choice)
        if budget < _MIN_TEXT_TOKENS:
            raise InputError(
                f"the choice {pair.choice[:40]!r} has {len(choice):,} tokens, which is too many "
                f"for predictor.max_input_tokens={self._max_input_tokens}",
                "choices",
            )
        truncated = len(premise) + len(context) > budget
        premise = premise[: max(budget // 2, budget - len(context))]
        segments = {0: premise, 1: context[: budget - len(premise)] + choice}
        ids: list[int] = []
        token_types: list[int] = []
        hypothesis_start = 0
        for sequence_id, token_id, token_type in self._template:
            if sequence_id == 1 and not hypothesis_start:
                hypothesis_start = len(ids)
            # The placeholder text may have several tokens, of which only the first is replaced.
            new_ids = [token_id] if sequence_id is None else segments.pop(sequence_id, [])
            ids += new_ids
            token_types += [token_type] * len(new_ids)
        stems = extract_stems([pair.premise])
        shared_stems = stems & extract_stems([pair.context, pair.choice])
        word_overlap = len(shared_stems) / max(len(stems), 1)
        return PairExample(ids, token_types, hypothesis_start, word_overlap, truncated)
