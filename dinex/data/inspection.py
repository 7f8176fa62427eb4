"""Report how a file was parsed, and which properties could bias a model or its metrics."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from dinex.data.leakage import measure_leakage
from dinex.data.parsing.reader import Reader
from dinex.data.sampling import compute_fingerprint
from dinex.data.schema import Row

MAX_SHOWN_LABELS = 20
_CHARACTERS_PER_TOKEN = 4
_TOKEN = re.compile(r"\w+|\S")


def describe_dataset(rows: Sequence[Row], reader: Reader, max_tokens: int) -> str:
    """Return the `dinex inspect` report on `rows`, which `reader` has finished reading.

    Rows with more than about `max_tokens` tokens are reported as truncated.
    """
    lines = {"rows": f"{len(rows):,}", "skipped": _format_counts(reader.skipped) or "none"}
    if rows:
        choice_counts = sorted({len(row.choices) for row in rows})
        task_type = "fixed-label"
        if choice_counts[0]:
            task_type = f"choice, with {' or '.join(map(str, choice_counts))} choices"
        columns_by_role = {
            role: columns
            for layout in reader.layouts.values()
            for role, columns in layout.get_column_roles().items()
        }
        used_columns = {column for columns in columns_by_role.values() for column in columns}
        unused_columns = dict.fromkeys(
            name for names in reader.layouts for name in names if name and name not in used_columns
        )
        lines = {
            "task": task_type,
            "columns": "; ".join(
                f"{role} = {', '.join(names)}" for role, names in columns_by_role.items()
            ),
            "not read": ", ".join(unused_columns) or "none",
            **lines,
            **_describe_labels(rows),
            "explained": f"{sum(bool(row.explanations) for row in rows):,}",
            "repeats": _describe_duplicates(rows),
            "truncated": _describe_truncation(rows, max_tokens),
            "leakage": measure_leakage(rows),
        }
    named_lines = [*lines.items(), *(("notice", notice) for notice in reader.notices)]
    return "\n".join(f"{name:<10} {_replace_unprintable(value)}" for name, value in named_lines)


def describe_overlaps(files: Mapping[str, Sequence[Row]]) -> str:
    """Report how many rows of each file occur in each earlier one. `files` has the rows by name."""
    lines, fingerprints_by_file = [], dict[str, set[str]]()
    for name, rows in files.items():
        fingerprints = list(map(compute_fingerprint, rows))
        for earlier_name, earlier_fingerprints in fingerprints_by_file.items():
            overlap_count = sum(fingerprint in earlier_fingerprints for fingerprint in fingerprints)
            description = (
                f"{overlap_count:,} of {name}'s {len(fingerprints):,} rows are in {earlier_name}"
            )
            lines.append(f"{'overlap':<10} {description}")
        fingerprints_by_file[name] = set(fingerprints)
    return "\n".join(lines)


def estimate_token_count(*texts: str) -> int:
    """Estimate the total token count of `texts` without a tokenizer, which needs a download.

    Each text counts as its words and punctuation, or by its length if that gives more tokens.
    """
    return sum(
        max(len(_TOKEN.findall(text)), len(text) // _CHARACTERS_PER_TOKEN) + 1 for text in texts
    )


def _describe_labels(rows: Sequence[Row]) -> dict[str, str]:
    label_counts = Counter(
        f"choice {row.choices.index(row.label) + 1}" if row.choices else row.label
        for row in rows
        if row.label is not None
    )
    lines = {
        "labelled": f"{label_counts.total():,}",
        "labels": _format_counts(label_counts) or "none",
    }
    if len(label_counts) > 1:
        max_fraction = max(label_counts.values()) / label_counts.total()
        min_fraction = min(label_counts.values()) / label_counts.total()
        lines["balance"] = (
            f"the most frequent label has {max_fraction:.1%} of the rows, "
            f"and the rarest {min_fraction:.1%}"
        )
    return lines


def _describe_duplicates(rows: Sequence[Row]) -> str:
    labels_by_fingerprint = defaultdict[str, set[str | None]](set)
    for row in rows:
        # Where a label names a field, as in ComVE, the order of the fields changes it.
        labels_by_fingerprint[compute_fingerprint(row)].add(
            row.fields.get(row.label or "", row.label)
        )
    conflict_count = sum(
        len(label_set - {None}) > 1 for label_set in labels_by_fingerprint.values()
    )
    description = f"{len(rows) - len(labels_by_fingerprint):,} rows repeat an earlier one's text"
    if conflict_count:
        description += f"; {conflict_count:,} texts have more than one label"
    return description


def _describe_truncation(rows: Sequence[Row], max_tokens: int) -> str:
    texts = ((*row.context, row.explanation) for row in rows)
    truncated_count = sum(
        sum(map(len, row_texts)) > max_tokens / 2 and estimate_token_count(*row_texts) >= max_tokens
        for row_texts in texts
    )
    return (
        f"about {truncated_count:,} rows, with their explanations, "
        f"are over the default {max_tokens} tokens"
    )


def _format_counts(counts: Counter[str]) -> str:
    entries = [f"{name} ({count:,})" for name, count in counts.most_common(MAX_SHOWN_LABELS)]
    omitted_count = len(counts) - len(entries)
    if omitted_count:
        entries.append(f"and {omitted_count:,} more")
    return ", ".join(entries)


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
