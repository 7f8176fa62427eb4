"""Synonyms from NLTK's reader of WordNet. nlpaug's own would download a tagger."""

import io
import random

import nltk
from nltk.corpus.reader import WordNetCorpusReader
from task import TASK, read_rows, write_rows


class SystemWordNetReader(WordNetCorpusReader):
    """Debian's copy lacks two parts of NLTK's WordNet data, which synonyms do not need."""

    def open(self, file):
        names = "".join(f"{number} {number} 1\n" for number in range(45))
        return io.StringIO(names) if file == "lexnames" else super().open(file)

    def map_wn(self, version="wordnet"):
        return None


nltk.data.path.append(TASK["wordnet"])
wordnet = SystemWordNetReader(TASK["wordnet"], None)


def replace_synonyms(text):
    words = text.split()
    remaining_count = max(1, round(0.3 * len(words)))
    for index in random.sample(range(len(words)), len(words)):
        word = words[index].lower()
        if synonyms := {
            name for synset in wordnet.synsets(word) for name in synset.lemma_names()
        } - {word}:
            words[index], remaining_count = random.choice(sorted(synonyms)), remaining_count - 1
        if not remaining_count:
            break
    return " ".join(words)


write_rows(row | {"explanation": replace_synonyms(row["explanation"])} for row in read_rows("file"))
