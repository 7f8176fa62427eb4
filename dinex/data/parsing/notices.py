"""Messages about skipped rows and input irregularities, which every command reports."""

from dinex.data.parsing.reader import Reader


def describe_reading(reader: Reader) -> list[str]:
    """Return a line for each kind of skipped row and each notice. Read all the rows first."""
    lines = [f"Skipped {count:,} rows: {reason}" for reason, count in (+reader.skipped).items()]
    return [*lines, *reader.notices]
