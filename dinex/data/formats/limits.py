"""Size limits on input files, which stop a reader before it runs out of memory."""

MAX_CELL_CHARACTERS = 1_000_000
# A line of a table, a JSON value, or a Parquet row.
MAX_RECORD_CHARACTERS = 16_000_000
MAX_DEPTH = 32
MAX_COLUMNS = 20_000
MAX_WORKBOOK_BYTES = 500_000_000
