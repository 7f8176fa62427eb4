"""Find a demonstration's text in a completion, since demonstrations are private training data."""

from dinex.data.normalization import normalize_text, split_words
from dinex.models.config import FewShotPrompt

_PHRASE_WORDS, _MIN_TEXT_WORDS = 8, 3


def extract_phrases(text: str) -> set[str]:
    """Return each run of `_PHRASE_WORDS` normalized words, or all of a shorter `text`."""
    words = split_words(text)
    if len(words) < _MIN_TEXT_WORDS:
        return set()
    starts = range(max(1, len(words) - _PHRASE_WORDS + 1))
    return {" ".join(words[start : start + _PHRASE_WORDS]) for start in starts}


class CopyDetector:
    """Holds the phrases of the demonstrations of `prompt`, except its `common_phrases`."""

    def __init__(self, prompt: FewShotPrompt) -> None:
        self._phrases: set[str] = set()
        for input_text, explanation in prompt.demonstrations:
            values = [line.split(": ", 1)[-1] for line in input_text.splitlines()]
            self._phrases.update(*map(extract_phrases, [*values, explanation]))
        self._phrases.difference_update(prompt.common_phrases)

    def is_copy(self, completion: str, prompt_text: str) -> bool:
        """Return whether `completion` quotes a demonstration that `prompt_text` does not quote."""
        padded_completion = f" {normalize_text(completion)} "
        normalized_prompt = normalize_text(prompt_text)
        return any(
            f" {phrase} " in padded_completion and phrase not in normalized_prompt
            for phrase in self._phrases
        )
