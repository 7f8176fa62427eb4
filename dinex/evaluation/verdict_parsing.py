"""Read which of two explanations a judge's free text prefers."""

import re
from typing import Literal

Verdict = Literal["win", "tie", "lose"]

# The text is normalised first, so that each explanation is named by its digit alone.
_REFERENCES = {
    "1": re.compile(r"\b(?:the )?(?:first(?! ?,)|1st|former)\b(?: (?:one|explanation|option))?"),
    "2": re.compile(r"\b(?:the )?(?:second(?! ?,)|2nd|latter)\b(?: (?:one|explanation|option))?"),
}
_NUMBERED = re.compile(r"\b(?:explanation|option|number|choice) ?([12])\b")
_DECORATION = re.compile(r"\\boxed|[*_`\"#\[\]{}()]")
_ECHOED_INSTRUCTION = re.compile(r"\b1(?:,| or) 2,? or tie\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_CONTRAST = r"\b(?:but|while|whereas|although|though|however|yet)\b"
_CLAUSE_END = re.compile(rf"[,;]|(?<=tie):|{_CONTRAST}|\b(?:because|since|so)\b")
_DIGIT = r"(?<![\d.])([12])(?!\.?\d)\b"
_GAP = r"\D{1,60}?\b"
_PRAISE = (
    r"(?:relevant|accura|convinc|direct|clear|complete|logical|effective|support|precise|specific"
    r"|detailed|informative)\w*"
)
_BETTER = rf"(?:better|best|stronger|clearer|superior|preferable|preferred|wins|more {_PRAISE})\b"
_WORSE = rf"(?:worse|weaker|inferior|less {_PRAISE})\b"
_PREFERENCES = (
    re.compile(rf"{_DIGIT}{_GAP}{_BETTER}"),
    re.compile(rf"\b(?:better|best|stronger|winner)\b[a-z ]{{0,40}}?(?: is:?| be|:) {_DIGIT}"),
    re.compile(rf"\b(?:prefer|choose|pick|select|go with|say) {_DIGIT}"),
    re.compile(rf"(?<!correct )\b(?:answer|verdict|choice|reply)(?: is:?|:) {_DIGIT}"),
    re.compile(rf"^{_DIGIT} (?:is (?:correct|right)\.?|supports the correct answer\.)$"),
    re.compile(rf"^(?:i think|it is) {_DIGIT}\.?$"),
)
_DISPREFERENCE = re.compile(rf"{_DIGIT}{_GAP}{_WORSE}")
_TIE = re.compile(r"\b(?:tie|tied|draw|equal|equally|equivalent)\b|\bneither\b.*\bbetter\b")
_BARE_TIE = re.compile(r"(?:both|neither|same)(?: explanations?)?(?: (?:are|is) \w+)?\.?")
_NEGATION = re.compile(r"\b(?:not|no|never|neither|nor|cannot|whether|if|which)\b|n['\u2019]t\b")
_LEADING_DIGIT = re.compile(
    rf"(?:answer|verdict)?[: ]*{_DIGIT} ?(?:$|[.:!-]|,? ?(?:because|since|as)\b)"
)


def parse_verdict(completion: str) -> Verdict | None:
    """Return the verdict on the first explanation, or None unless `completion` has exactly one."""
    text = _normalize_completion(completion)
    sentences = [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]
    if len(sentences) == 1 and _BARE_TIE.fullmatch(sentences[0]):
        return "tie"
    verdicts: set[Verdict] = set()
    for index, sentence in enumerate(sentences):
        digits = set(re.findall(_DIGIT, sentence))
        is_bare_digit = bool(re.fullmatch(r"[12]\.?", sentence))
        if len(digits) == 1 and (is_bare_digit or (index == 0 and _LEADING_DIGIT.match(sentence))):
            verdicts.add(_get_verdict(digits.pop()))
        if not sentence.endswith("?"):
            for clause in _CLAUSE_END.split(sentence):
                verdicts.update(_parse_clause(clause.strip()))
    # A tie that is conceded, as in "equally good, but", is not the verdict.
    tie = _TIE.search(text)
    if tie and sentences[0].rstrip(".") != "tie" and re.search(_CONTRAST, text[tie.end() :]):
        verdicts.discard("tie")
    return verdicts.pop() if len(verdicts) == 1 else None


def _normalize_completion(completion: str) -> str:
    text = _ECHOED_INSTRUCTION.sub("", _DECORATION.sub("", completion.casefold()))
    # A spreadsheet saves 1 as 1.0.
    text = re.sub(r"^([12])\.0$", r"\1", _NUMBERED.sub(r"\1", text).strip())
    for digit, pattern in _REFERENCES.items():
        text = pattern.sub(digit, text)
    return text


def _parse_clause(clause: str) -> list[Verdict]:
    if tie := _TIE.search(clause):
        return [] if _NEGATION.search(clause[: tie.start()]) else ["tie"]
    if _NEGATION.search(clause):
        return []
    matches = (pattern.search(clause) for pattern in _PREFERENCES)
    verdicts = [_get_verdict(match[1]) for match in matches if match]
    if worse := _DISPREFERENCE.search(clause):
        verdicts.append("lose" if worse[1] == "1" else "win")
    return verdicts


def _get_verdict(preferred_digit: str) -> Verdict:
    return "win" if preferred_digit == "1" else "lose"
