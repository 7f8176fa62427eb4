"""Synonyms from WordNet's database files, whose format is in its manual page wndb(5)."""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from dinex.errors import InputError

# Each part of speech, with the regular suffix rules of morphy(7), as suffix:replacement.
_SUFFIX_RULES = {
    "noun": "s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y",
    "verb": "s: ies:y es:e es: ed:e ed: ing:e ing:",
    "adj": "er: est: er:e est:e",
    "adv": "",
}
_SYNONYM_CACHE_SIZE = 50_000
_FILE_NAMES = [
    name
    for part_of_speech in _SUFFIX_RULES
    for name in (f"data.{part_of_speech}", f"{part_of_speech}.exc")
]


class WordNet:
    """A synonym index of `files`, which maps each database file's name to its content."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.get_synonyms = functools.lru_cache(_SYNONYM_CACHE_SIZE)(self._find_synonyms)
        self._senses: dict[str, dict[str, list[tuple[str, ...]]]] = {}
        self._irregular_forms: dict[str, dict[str, list[str]]] = {}
        for part_of_speech in _SUFFIX_RULES:
            self._senses[part_of_speech] = senses = defaultdict[str, list[tuple[str, ...]]](list)
            # The licence at the top of each file is indented.
            for line in files[f"data.{part_of_speech}"].splitlines():
                if not line.startswith(" "):
                    _, _, _, word_count, *fields = line.partition("|")[0].split()
                    # An adjective may carry its position in brackets.
                    words = tuple(
                        word.partition("(")[0] for word in fields[: 2 * int(word_count, 16) : 2]
                    )
                    if len(words) > 1:
                        for word in words:
                            senses[word.lower()].append(words)
            forms = map(str.split, files[f"{part_of_speech}.exc"].splitlines())
            self._irregular_forms[part_of_speech] = {form: lemmas for form, *lemmas in forms}

    def _find_synonyms(self, word: str) -> list[str]:
        """Return the base-form synonyms of all senses of `word`, except names and phrases."""
        synonyms, lemmas = set[str](), {word}
        for part_of_speech, suffix_rules in _SUFFIX_RULES.items():
            rules = (rule.split(":") for rule in suffix_rules.split())
            regular_lemmas = [
                word.removesuffix(suffix) + replacement
                for suffix, replacement in rules
                if word.endswith(suffix)
            ]
            for lemma in (word, *self._irregular_forms[part_of_speech].get(word, regular_lemmas)):
                lemmas.add(lemma)
                synonyms.update(*self._senses[part_of_speech].get(lemma, ()))
        return sorted(
            synonym for synonym in synonyms - lemmas if synonym.isalpha() and synonym.islower()
        )


def read_wordnet_files(directory: str | None) -> dict[str, str]:
    """Return the content of each required file. `directory` is as in `find_wordnet_directory`."""
    path = find_wordnet_directory(directory)
    return {name: (path / name).read_text(encoding="latin-1") for name in _FILE_NAMES}


def find_wordnet_directory(directory: str | None) -> Path:
    """Return `directory`, or if it is None, the first default location that has the files."""
    nltk_paths = (Path(root, "nltk_data/corpora/wordnet") for root in (sys.prefix, Path.home()))
    default_locations = [os.environ.get("WNSEARCHDIR"), "/usr/share/wordnet", *nltk_paths]
    locations = [directory] if directory else default_locations
    search_paths = [Path(location).expanduser() for location in locations if location]
    for path in search_paths:
        if all((path / name).is_file() for name in _FILE_NAMES):
            return path
    raise InputError(
        f"REP needs WordNet's data, which is not in {' or '.join(map(str, search_paths))}. Install "
        "Debian's wordnet-base, or set augment.rep.wordnet to the directory that contains data.noun"
    )
