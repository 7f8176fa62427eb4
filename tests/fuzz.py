"""Fuzz the parsers: `pip install atheris`, then `python tests/fuzz.py -max_total_time=60`.

Any input must produce rows or an InputError, and valid JSON must parse as in the json module.
"""

import io
import json
import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["dinex"]):
    from dinex.data.formats import json_stream
    from dinex.data.formats.delimited import read_delimited_records
    from dinex.data.formats.json_stream import read_json_records
    from dinex.data.parsing.reader import Reader
    from dinex.data.parsing.records import extract_explanations
    from dinex.data.sentences import split_sentences
    from dinex.errors import InputError

PREFIXES = [
    "",
    "text,label\n",
    "text\tlabel\n",
    "question;choices;label\nq;",
    '{"question": "q", "choices": [',
]


def parse_text(text):
    def open_file():
        return io.StringIO(text, newline="")

    reader = Reader()
    with suppress(InputError):
        list(
            reader.parse_records(
                read_json_records("file", open_file(), reader.columns.is_known_column)
            )
        )
    with suppress(InputError):
        list(
            reader.parse_records(
                read_delimited_records("file", open_file, reader.columns.is_known_column)
            )
        )


def assert_matches_json_module(text):
    document = f'[{{"text": {text}}}]'
    try:
        expected = json.loads(document)
    except ValueError, RecursionError:
        return
    if all(isinstance(item, dict) for item in expected):
        actual = read_json_records("file", io.StringIO(document), bool)
        assert json.dumps([record for _, record in actual]) == json.dumps(expected)


def fuzz_one_input(data):
    if len(data) < 2:
        return
    json_stream.CHUNK_CHARACTERS, text = 1 + data[0] % 32, data[2:].decode(errors="replace")
    parse_text(PREFIXES[data[1] % len(PREFIXES)] + text)
    assert_matches_json_module(text)
    with suppress(InputError):
        extract_explanations({"cell": f"['{text}]"}, ["cell"])
    assert "".join("".join(split_sentences(text)[0]).split()) == "".join(text.split())


if __name__ == "__main__":
    atheris.Setup(sys.argv, fuzz_one_input)
    atheris.Fuzz()
