"""Read rows from files or from records in memory, and count the skipped records."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dinex.data.corpus import CorpusEntry
from dinex.data.disk_backed import DiskBackedList
from dinex.data.formats.delimited import LocatedRecord, Record
from dinex.data.formats.readers import read_records
from dinex.data.normalization import normalize_label
from dinex.data.parsing.annotation_exports import (
    NOT_ANNOTATED,
    AnnotatedItem,
    get_prodigy_options,
    parse_export,
)
from dinex.data.parsing.choice_labels import (
    LabelAs,
    LabelInterpretations,
    describe_invalid_label,
    get_unambiguous_choice,
    infer_label_encoding,
    interpret_label,
)
from dinex.data.parsing.columns import ColumnLayout, ColumnMapping
from dinex.data.parsing.comve import convert_comve_records, is_comve_column
from dinex.data.parsing.explanation_join import JoinedExplanations
from dinex.data.parsing.label_spellings import merge_label_spellings
from dinex.data.parsing.model_labels import ModelLabels
from dinex.data.parsing.records import (
    MultipleLabelsError,
    convert_record,
    extract_choices,
    extract_unmapped_columns,
    flatten_record,
)
from dinex.data.parsing.row_audit import RowAudit
from dinex.data.schema import Row
from dinex.data.sources.files import resolve_input_files
from dinex.errors import InputError

NO_AGREEMENT = "no agreed label"
MULTIPLE_LABELS = "several labels"
UNMATCHED = "explanations of ids that no row has"
_NO_AGREEMENT_LABELS = ("-", "-1")


@dataclass(frozen=True)
class ReadOptions:
    """Options for parsing one input. `sheet` selects a workbook's sheet by name."""

    label_as: LabelAs = "auto"
    """The encoding of a choice task's labels."""
    sheet: str | None = None
    explanations: str | None = None
    """The location of a file of explanations to join on id."""
    label_names: tuple[str, ...] = ()
    """The names of the labels 0, 1, 2 and so on, where a named dataset defines them."""


@dataclass(frozen=True)
class _FileProperties:
    """Properties of the entire input. Each is computed by another pass, if a row needs it."""

    get_label_encoding: Callable[[], str | None] = lambda: None
    has_fixed_options: Callable[[], bool] = lambda: False
    has_label_column: Callable[[], bool] = lambda: False
    get_text_columns: Callable[[], Iterable[str]] = tuple


class _UnparsableFileError(Exception):
    """An auxiliary pass found a syntax error, whose message already contains its location."""


class _SkippedRecordError(Exception):
    """The record is valid but gives no row. The message is a key of `Reader.skipped`."""


@dataclass
class Reader:
    """Converts files, or records in memory, to rows."""

    columns: ColumnMapping = field(default_factory=ColumnMapping)
    with_labels: bool = True
    """Prediction reads without labels, so that no row is skipped because of its label."""
    options: ReadOptions = ReadOptions()
    keep_empty_text: bool = False
    """Return a row whose text fields are all empty, instead of raising InputError."""
    keep_unlabelled: bool = False
    """Return a row that is not annotated yet, or has no agreed label, instead of skipping it."""
    keep_all_columns: bool = False
    """Give an entry all columns of its record, including those that its row was read from."""
    model_labels: ModelLabels = field(default_factory=ModelLabels)
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of rows that were skipped, by reason."""
    notices: list[str] = field(default_factory=list)
    """Sentences to show the user about the input. Complete after the last row."""
    first_unlabelled_location: str | None = None
    """The file and line of the first returned row that has no label."""
    layouts: dict[tuple[str, ...], ColumnLayout] = field(default_factory=dict)

    def read(self, *paths: Path) -> DiskBackedList[Row]:
        """Read all rows of `paths`, and give the spelling variants of a label one spelling."""
        return merge_label_spellings(DiskBackedList(self.iter_rows(*paths)))

    def iter_rows(self, *paths: Path) -> Iterator[Row]:
        """Yield the rows of `paths`, with each label as it is spelled in the file."""
        return (entry.row for entry in self.iter_entries(*paths, with_unmapped_columns=False))

    def iter_entries(
        self, *paths: Path, with_unmapped_columns: bool = True
    ) -> Iterator[CorpusEntry]:
        """Yield the rows of `paths` as corpus entries.

        `with_unmapped_columns` also collects the columns that have no role.
        """
        join = None
        if join_location := self.options.explanations:
            join_records = (
                record
                for path in resolve_input_files(join_location)
                for record in read_records(path, self.columns.is_known_column)
            )
            join = JoinedExplanations(join_records, self.columns)
        yield from self._parse_files(paths, with_unmapped_columns, join)
        if not self.layouts:
            raise InputError(f"{paths[0]} has no rows")
        found_roles = {
            name for layout in self.layouts.values() for name in layout.get_column_roles()
        }
        for role, column in self.columns.mapping.items():
            if role not in found_roles and not (join and role == "explanation"):
                names = list(next(iter(self.layouts)))
                raise InputError(f"{paths[0]}: no column {column!r} (for {role}) among {names}")
        if join and not join.matched_count:
            raise InputError(f"no id in {join_location} matches a row of {paths[0]}")
        self.skipped += Counter({UNMATCHED: join.count_unmatched() if join else 0})

    def parse_records(self, records: Iterable[tuple[str, object]]) -> Iterator[Row]:
        """Yield one row for each record in memory. `records` pairs each with its location."""
        first_row: Row | None = None
        for row_number, (location, record) in enumerate(records, 1):
            try:
                if not isinstance(record, Mapping):
                    type_name = type(record).__name__
                    raise InputError(f"expected a mapping of names to text, found {type_name}")
                row, _ = self._parse_record(record, row_number, _FileProperties(), {})
                first_row = first_row or row
                _check_same_fields(row, first_row)
            except InputError as error:
                raise InputError(f"{location}: {error}", error.field) from None
            yield row

    def _parse_files(
        self, paths: Sequence[Path], with_unmapped_columns: bool, join: JoinedExplanations | None
    ) -> Iterator[CorpusEntry]:
        properties, audit = self._create_file_properties(paths), RowAudit()
        task_labels = self.columns.task.labels if self.columns.task else ()
        task_label_keys = set(map(normalize_label, task_labels))
        first_row: Row | None = None
        for row_number, (location, record) in enumerate(self._iter_records(paths), 1):
            item = None
            try:
                if item := parse_export(record, self.columns, properties.has_fixed_options):
                    row, layout, values = self._parse_item(item, row_number, properties)
                else:
                    row, layout = self._parse_record(record, row_number, properties, {})
                    values = record
                if join:
                    if not layout.id:
                        self.columns.require_column("id", tuple(flatten_record(values)))
                    row = join.join_row(row)
                unmapped_columns: Record = {}
                if with_unmapped_columns:
                    unmapped_columns = extract_unmapped_columns(
                        values, self._get_used_columns(layout)
                    )
                first_row = first_row or row
                _check_same_fields(row, first_row)
                if _is_disputed(row):
                    self._skip_unlabelled(NO_AGREEMENT)
                    row = dataclasses.replace(row, label=None)
                if row.label and task_labels and normalize_label(row.label) not in task_label_keys:
                    raise InputError(
                        f"unknown label {row.label!r} (id {row.id}); "
                        f"the training rows have {list(task_labels)}"
                    )
            except _SkippedRecordError as reason:
                self.skipped[str(reason)] += 1
                continue
            except _UnparsableFileError as error:
                raise InputError(str(error)) from None
            except InputError as error:
                if not (item and isinstance(error, MultipleLabelsError)):
                    raise InputError(f"{location}: {error}", error.field) from None
                self.skipped[MULTIPLE_LABELS] += 1
                audit.add_multi_label_item(location, error)
                continue
            if row.label is None and not self.first_unlabelled_location:
                self.first_unlabelled_location = location
            self.model_labels.add_row(row, values)
            audit.add_row(location, record, row)
            yield CorpusEntry(row, unmapped_columns)
        self.notices += audit.check_rows()

    def _parse_record(
        self,
        record: Mapping[str, object],
        row_number: int,
        properties: _FileProperties,
        fallback_columns: Mapping[str, Sequence[str]],
    ) -> tuple[Row, ColumnLayout]:
        try:
            flat_record, layout = self._resolve_layout(record, fallback_columns)
        except InputError:
            if not self.keep_empty_text:
                raise
            # Spark and other JSON writers omit a key whose value is null.
            completed = {**dict.fromkeys(properties.get_text_columns()), **record}
            flat_record, layout = self._resolve_layout(completed, fallback_columns)
        row = convert_record(
            flat_record,
            layout,
            row_number,
            with_label=self.with_labels,
            keep_empty_text=self.keep_empty_text,
        )
        if row.label and row.choices:
            choice = self._resolve_choice(
                row.label, flat_record, layout, properties.get_label_encoding
            )
            row = dataclasses.replace(row, label=choice)
        elif row.label and row.label.isdecimal() and self.options.label_names:
            names = {str(index): name for index, name in enumerate(self.options.label_names)}
            row = dataclasses.replace(row, label=names.get(row.label, row.label))
        return row, layout

    def _parse_item(
        self, item: AnnotatedItem, row_number: int, properties: _FileProperties
    ) -> tuple[Row, ColumnLayout, Record]:
        """Return the row with the annotators' most frequent label, and its layout and columns."""
        if self.with_labels and not item.annotations:
            self._resolve_layout(item.data, item.fallback_columns)
            self._skip_unlabelled(item.skip_reason)
        candidates = []
        for annotation in item.annotations or [{}]:
            values = item.data | annotation
            row, layout = self._parse_record(values, row_number, properties, item.fallback_columns)
            candidates.append((row, layout, values))
        votes = Counter(row.label for row, _, _ in candidates if row.label).most_common(2)
        if len(votes) == 2 and votes[0][1] == votes[1][1]:
            self._skip_unlabelled(NO_AGREEMENT)
            row, layout, values = candidates[0]
            return dataclasses.replace(row, label=None, explanations=()), layout, values
        if votes:
            candidates = [entry for entry in candidates if entry[0].label == votes[0][0]]
        elif self.with_labels and properties.has_label_column():
            self._skip_unlabelled(NOT_ANNOTATED)
        row, layout, values = candidates[0]
        explanations = dict.fromkeys(text for entry in candidates for text in entry[0].explanations)
        return dataclasses.replace(row, explanations=tuple(explanations)), layout, values

    def _skip_unlabelled(self, reason: str) -> None:
        # An item that an annotator rejected is skipped in any case.
        if not (self.keep_unlabelled and reason in (NO_AGREEMENT, NOT_ANNOTATED)):
            raise _SkippedRecordError(reason)

    def _iter_records(self, paths: Sequence[Path]) -> Iterator[LocatedRecord]:
        def is_column(name: str) -> bool:
            return self.columns.is_known_column(name) or is_comve_column(name)

        for path in paths:
            records = read_records(path, is_column, self.options.sheet)
            if not self.columns.mapping:
                records = convert_comve_records(path, records)
            yield from records

    def _resolve_layout(
        self, record: Mapping[str, object], fallback_columns: Mapping[str, Sequence[str]]
    ) -> tuple[Record, ColumnLayout]:
        flat_record = flatten_record(record, self.columns.get_nested_paths())
        if (names := tuple(flat_record)) not in self.layouts:
            self.layouts[names] = self.columns.resolve_layout(names, fallback_columns)
        return flat_record, self.layouts[names]

    def _resolve_choice(
        self,
        label: str,
        flat_record: Record,
        layout: ColumnLayout,
        get_label_encoding: Callable[[], str | None],
    ) -> str:
        options, keys = extract_choices(flat_record, layout.choices)
        interpretations, encoding = interpret_label(label, options, keys), None
        if self.options.label_as != "auto":
            encoding = str(self.options.label_as)
        elif choice := get_unambiguous_choice(interpretations):
            return choice
        elif interpretations:
            encoding = get_label_encoding()
        if encoding is None or encoding not in interpretations:
            raise describe_invalid_label(label, options, interpretations, encoding)
        return interpretations[encoding]

    def _create_file_properties(self, paths: Sequence[Path]) -> _FileProperties:
        def iterate_records() -> Iterator[Record]:
            try:
                yield from (record for _, record in self._iter_records(paths))
            except InputError as error:
                raise _UnparsableFileError(str(error)) from error

        # These passes skip an invalid row, which the main pass reports with its line.
        @functools.cache
        def has_fixed_options() -> bool:
            if self.columns.task:
                return not self.columns.task.has_choices
            first_options: set[str] = set()
            for record in iterate_records():
                with suppress(InputError):
                    options = set(get_prodigy_options(record).values())
                    first_options = first_options or options
                    if options and options != first_options:
                        return False
            return True

        def iterate_layouts() -> Iterator[tuple[Record, ColumnLayout]]:
            for record in iterate_records():
                with suppress(InputError):
                    item = parse_export(record, self.columns, has_fixed_options)
                    item = item or AnnotatedItem(record, [{}])
                    for annotation in item.annotations:
                        yield self._resolve_layout(item.data | annotation, item.fallback_columns)

        def iterate_interpretations() -> Iterator[LabelInterpretations]:
            for flat_record, layout in iterate_layouts():
                with suppress(InputError):
                    if label := convert_record(flat_record, layout, 0, with_label=True).label:
                        yield interpret_label(label, *extract_choices(flat_record, layout.choices))

        def get_text_columns() -> Iterable[str]:
            return next((layout.fields.values() for _, layout in iterate_layouts()), ())

        return _FileProperties(
            functools.cache(lambda: infer_label_encoding(iterate_interpretations())),
            has_fixed_options,
            functools.cache(lambda: any(layout.label for _, layout in iterate_layouts())),
            functools.cache(get_text_columns),
        )

    def _get_used_columns(self, layout: ColumnLayout) -> set[str | None]:
        if self.keep_all_columns:
            return set()
        # Only the first explanation column is rewritten, so the others count as unmapped.
        columns = {*layout.fields.values(), *layout.choices, *layout.explanation[:1], layout.id}
        return columns | {layout.label if self.with_labels else None}


def _is_disputed(row: Row) -> bool:
    # Outside NLI, "-" and "-1" are ordinary labels, for example of sentiment.
    is_nli = "premise" in row.fields and not row.choices
    return is_nli and normalize_label(row.label or "") in _NO_AGREEMENT_LABELS


def _check_same_fields(row: Row, first_row: Row) -> None:
    if _list_input_names(row) != _list_input_names(first_row):
        raise InputError(
            f"has {_list_input_names(row)}, but the first row has {_list_input_names(first_row)}"
        )


def _list_input_names(row: Row) -> list[str]:
    return [*row.fields, *(["choices"] if row.choices else [])]
