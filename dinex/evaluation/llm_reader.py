"""Whether an explanation helps a language model to answer (the paper's Table 3)."""

import dataclasses
import re
from collections.abc import Sequence

from dinex.data.normalization import normalize_label, normalize_text
from dinex.data.schema import Row
from dinex.evaluation.llm_judge import flatten_text, format_row

READER_COMPLETION_TOKENS = 24
_NEGATED = re.compile(r" (?:not|no|neither|nor|t|than|instead of) (?:be |an? |the )*$")
_CONCLUDED = re.compile(r" (?:answer|option|label) (?:is )?(?:an? |the )?$")


def create_reader_prompt(row: Row, candidates: Sequence[str], explanation: str | None) -> str:
    """Return a prompt to choose one of `candidates` for `row`, with `explanation` unless None."""
    lines = [format_row(dataclasses.replace(row, choices=()))]
    if explanation is not None:
        lines.append(f"Explanation: {flatten_text(explanation)}")
    options = (f"- {flatten_text(candidate)}" for candidate in candidates)
    return "\n".join([*lines, "Options:", *options, "Reply with the right option, word for word."])


def parse_reader_answer(completion: str, candidates: Sequence[str]) -> str | None:
    """Return the candidate that `completion` gives as its answer, or None if that is ambiguous.

    A negated candidate does not count. Among several, one after words such as "answer is" wins,
    and then the one that it starts with, unless it only lists the candidates.
    """
    bare_completion = normalize_label(completion.strip("*\"'` \n").removeprefix("- "))
    for candidate in candidates:
        if normalize_label(candidate) == bare_completion:
            return candidate
    normalized_candidates = [
        normalize_text(candidate) for candidate in candidates if normalize_text(candidate)
    ]
    # Longer ones first, so that "car park" is not read as "car".
    alternatives = "|".join(map(re.escape, sorted(normalized_candidates, key=len, reverse=True)))
    text = f" {normalize_text(completion)} "
    mentions = [
        mention
        for mention in re.finditer(rf"(?<= )(?:{alternatives})(?= )", text)
        if not _NEGATED.search(text, 0, mention.start())
    ]
    concluded = [mention for mention in mentions if _CONCLUDED.search(text, 0, mention.start())]
    mentioned_texts = {mention[0] for mention in concluded or mentions}
    if len(mentioned_texts) > 1 and not concluded and mentions[0].start() == 1:
        is_list = not text[mentions[0].end() : mentions[1].start()].replace(" or ", "").strip()
        mentioned_texts = set() if is_list else {mentions[0][0]}
    if len(mentioned_texts) != 1:
        return None
    # Candidates such as "A" and "A+" normalize identically, so they require an exact match.
    matching = [
        candidate for candidate in candidates if normalize_text(candidate) in mentioned_texts
    ]
    return matching[0] if len(matching) == 1 else None
