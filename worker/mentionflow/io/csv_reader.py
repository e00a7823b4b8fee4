"""Reads CSV as people save it: any common delimiter, a title above the header, blank rows and padded values.

`find_header` and `read_rows` read any table. `MentionCsvReader` converts rows to mention records.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Self

from mentionflow.errors import InputFileError, InvalidMention
from mentionflow.io.decoder import MentionDecoder
from mentionflow.io.field_mapping import HASH_PATH, STANDARD_FIELDS, TEXT_FIELDS
from mentionflow.io.raw_records import RawRecord, TruncatedInputError, split_lines
from mentionflow.mention import MAX_BYTES, Record, parse_flag

DELIMITERS = ",;\t"
MAX_HEADER_LINE = 20

type Row = dict[str, str]

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
# An id that was converted to a float, which keeps 15 significant digits.
_ROUNDED_ID = re.compile(r"\d(?:[.,]\d+)?[Ee]\+\d{2,3}|\d{16,}\.0")
_INTEGRAL_FLOAT = re.compile(r"(\d+)\.0")
_PLATFORM_TEXT_COLUMNS = ("full_text", "body", "selftext")
_ENCODING_HINT = 'Save the file as UTF-8, in Excel as "CSV UTF-8"'
_FIELDS_HINT = (
    "Name the columns, as in --fields id=TweetId,content=TweetText,created_at=TweetDate. "
    f"Without a header, number them: id=1,content=2. Without ids, use id={HASH_PATH}"
)


class CsvLayout(NamedTuple):
    """The structure of a table.

    Attributes:
        header_line: The header's line number, or 0 for a table without a header.
        delimiter: The character between values.
        columns: The column names. A column without a heading has an empty name.
        padded: Whether to strip the spaces around values.
        header_key: The normalized header, by which a repeated header row is recognized.
    """

    header_line: int
    delimiter: str
    columns: list[str]
    padded: bool
    header_key: str = ""

    def find_duplicate_column(self) -> str | None:
        """Return the first column name that occurs more than once, or None."""
        return next((name for name, count in Counter(self.columns).items() if name and count > 1), None)


class RowError(ValueError):
    """A row that cannot be read."""


class UnterminatedRowError(RowError):
    """A row whose end cannot be found, so that the rows after it are not read."""


def find_header(
    lines: Sequence[str], get_column_name: Callable[[str], str], has_required_columns: Callable[[set[str]], bool]
) -> CsvLayout | None:
    """Find the first line that names the required columns. A title or Excel's `sep=` line may precede it.

    Args:
        lines: The first lines of the file. At most `MAX_HEADER_LINE` are examined.
        get_column_name: Maps a heading to its column name.
        has_required_columns: Tests the set of column names of a candidate line.
    """
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            headings = _split_line(line, delimiter)
            columns = list(map(get_column_name, headings))
            if has_required_columns(set(columns)):
                padded = f"{delimiter} " in line or f" {delimiter}" in line
                return CsvLayout(line_number, delimiter, columns, padded, _make_header_key(headings))
    return None


def read_rows(
    lines: Iterable[str], layout: CsvLayout, max_row_bytes: float = math.inf
) -> Iterator[tuple[int, Row | RowError]]:
    """Yield the starting line number and the values, or the error, of each row.

    Blank rows and repeated headers are skipped.

    Args:
        lines: The lines after the header, with their line terminators.
        layout: The table's structure.
        max_row_bytes: The size at which a row ends the reading with an `UnterminatedRowError`.
    """
    delimiter, columns = layout.delimiter, layout.columns
    is_well_quoted = _compile_row_pattern(layout).fullmatch
    recorder = _LineRecorder(lines, max_row_bytes)
    reader = csv.reader(recorder, delimiter=delimiter, skipinitialspace=layout.padded)
    while True:
        start_line = layout.header_line + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
            row_text = recorder.pop_text()
            # The csv module silently drops a stray quotation mark, or lets it consume the following rows.
            if '"' in row_text and not is_well_quoted(row_text):
                raise RowError("a quotation mark opens here and does not close at the value's end. Double any inside")
            stripped = list(map(str.strip, cells))
            if any(stripped[len(columns) :]) or any(
                cell for name, cell in zip(columns, stripped, strict=False) if not name
            ):
                raise RowError(f"a value has no column heading. Quote any value that contains {delimiter!r}")
            if any(stripped) and _make_header_key(stripped) != layout.header_key:
                values = zip(columns, stripped if layout.padded else cells, strict=False)
                yield start_line, {name: cell for name, cell in values if name}
        except csv.Error as error:
            # Continuing would read the inside of a quoted value as rows.
            message = f"{error}, so the rest is not read. Look for a quotation mark that never closes"
            yield start_line, UnterminatedRowError(message)
            return
        except RowError as error:
            end_line = layout.header_line + reader.line_num
            error_type = UnterminatedRowError if recorder.is_exhausted else RowError
            extent = f" (the row runs to line {end_line})" if end_line > start_line else ""
            yield start_line, error_type(f"{error}{extent}")


def decode_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yield the lines as text. Invalid bytes become surrogates, so that they invalidate only their own row."""
    return (line.decode(errors="surrogateescape") for line in split_lines(chunks))


class MentionCsvReader:
    """Reads a table of mentions. Every value is a string, except that of the `deleted` column.

    Attributes:
        is_headerless: Whether the `fields` setting refers to columns by number.
    """

    def __init__(self, decoder: MentionDecoder) -> None:
        paths = decoder.field_mapping.paths if decoder.field_mapping else {}
        self._id_column = paths.get("id", "id")
        self._deleted_column = paths.get("deleted", "deleted")
        default_text_columns = (*TEXT_FIELDS, *_PLATFORM_TEXT_COLUMNS) if decoder.platform else TEXT_FIELDS
        self._text_columns = [paths[field] for field in TEXT_FIELDS if field in paths] or list(default_text_columns)
        self._mapped_columns = {*paths.values()} - {HASH_PATH}
        known_columns = (*STANDARD_FIELDS, *self._text_columns, *self._mapped_columns)
        self._column_names = {_normalize_heading(name): name for name in known_columns}
        self.is_headerless = bool(self._mapped_columns) and all(
            re.fullmatch("[0-9]{1,4}", column) for column in self._mapped_columns
        )

    def find_layout(self, lines: Sequence[str]) -> CsvLayout | None:
        """Return the layout of the table that starts with `lines`, or None if the required columns are missing.

        Raises:
            InputFileError: The header repeats a column.
        """
        if self.is_headerless:
            return self._find_headerless_layout(lines)
        layout = find_header(lines, self._get_column_name, lambda columns: not self._get_missing_columns(columns))
        if not layout:
            return None
        if duplicate := layout.find_duplicate_column():
            raise InputFileError(f"line {layout.header_line}: the column {duplicate!r:.60} occurs twice")
        # pandas and R write the row index under an empty heading.
        return layout._replace(columns=[layout.columns[0] or "1", *layout.columns[1:]])

    def describe_missing_header(self, lines: Sequence[str]) -> str:
        """Return the error message for `lines` in which `find_layout` finds no table."""
        if any(_UNDECODED_BYTE.search(line) or "\0" in line for line in lines[:2]):
            return f"line 1: not UTF-8 text. {_ENCODING_HINT}. Of compressed files, gzip, zstd, bzip2 and xz are read"
        required = self._get_missing_columns(set())
        header = find_header(lines, self._get_column_name, lambda names: self._get_missing_columns(names) != required)
        if header and not self.is_headerless:
            line_number = header.header_line
            missing = " or ".join(map(repr, self._get_missing_columns(set(header.columns))))
            problem = f"the header has no column {missing}, only {', '.join(map(repr, header.columns)):.200}"
        else:
            line_number, line = next((pair for pair in enumerate(lines, 1) if pair[1].strip()), (1, ""))
            problem = f"{line.strip()[:150]!r} is neither JSON nor a CSV header with the columns {', '.join(required)}"
        return f"line {line_number}: {problem}. {_FIELDS_HINT}"

    def split_rows(self, chunks: Iterable[bytes], layout: CsvLayout) -> Iterator[RawRecord]:
        """Yield one record for each row of the whole file in `chunks`."""
        csv.field_size_limit(MAX_BYTES)
        for line_number, row in read_rows(islice(decode_lines(chunks), layout.header_line, None), layout, MAX_BYTES):
            try:
                if isinstance(row, RowError):
                    error_type = TruncatedInputError if isinstance(row, UnterminatedRowError) else InvalidMention
                    raise error_type("invalid-csv", str(row))
                yield RawRecord(line_number, self._convert_row(row), sum(map(len, row.values())) + len(row))
            except InvalidMention as error:
                yield RawRecord(line_number, error, len(error.message))

    def _get_column_name(self, heading: str) -> str:
        return self._column_names.get(_normalize_heading(heading), heading.strip())

    def _get_missing_columns(self, columns: set[str]) -> list[str]:
        text_columns = self._text_columns[:1] if columns.isdisjoint(self._text_columns) else []
        return sorted({self._id_column, *text_columns, *self._mapped_columns} - {HASH_PATH, *columns})

    def _find_headerless_layout(self, lines: Sequence[str]) -> CsvLayout | None:
        """Choose the delimiter that gives the most lines the same column count."""
        delimiters = reversed(DELIMITERS)  # The comma loses a tie, because texts contain commas.
        shapes = Counter((delimiter, len(_split_line(line, delimiter))) for delimiter in delimiters for line in lines)
        min_column_count = max(map(int, self._mapped_columns))
        for (delimiter, column_count), _ in shapes.most_common():
            if column_count > 1 and column_count >= min_column_count:
                return CsvLayout(0, delimiter, [str(index + 1) for index in range(column_count)], padded=False)
        return CsvLayout(0, ",", ["1"], padded=False) if min_column_count == 1 else None

    def _convert_row(self, row: Row) -> Record:
        row_text = "".join([*row, *row.values()])
        if not row_text.isascii() and _UNDECODED_BYTE.search(row_text):
            raise InvalidMention("invalid-utf8", f"not UTF-8. {_ENCODING_HINT}")
        record: Record = {name: value for name, value in row.items() if value}
        if record.keys().isdisjoint(self._text_columns):
            record |= {name: "" for name in self._text_columns if name in row}
        if self._id_column in record:
            record[self._id_column] = _parse_id(row[self._id_column].strip())
        if flag := record.pop(self._deleted_column, "").strip():
            record[self._deleted_column] = parse_flag(flag, self._deleted_column)
        return record


class _LineRecorder:
    """Iterates over lines, recording those of the current row and limiting their size."""

    def __init__(self, lines: Iterable[str], max_row_bytes: float) -> None:
        self._lines = iter(lines)
        self._max_row_bytes = max_row_bytes
        self._row_lines: list[str] = []
        self._row_bytes = 0
        self.is_exhausted = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if (line := next(self._lines, None)) is None:
            self.is_exhausted = True
            raise StopIteration
        self._row_lines.append(line)
        self._row_bytes += len(line.encode(errors="surrogateescape"))
        if self._row_bytes > self._max_row_bytes:
            raise csv.Error(f"the row is longer than the limit of {self._max_row_bytes:,} bytes")
        return line

    def pop_text(self) -> str:
        text = "".join(self._row_lines)
        self._row_lines, self._row_bytes = [], 0
        return text


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))


def _make_header_key(cells: list[str]) -> str:
    return "\n".join(cells).casefold().replace(" ", "").lstrip("\ufeff").rstrip("\n")


def _compile_row_pattern(layout: CsvLayout) -> re.Pattern[str]:
    padding = " *+" if layout.padded else ""
    value = rf'{padding}(?:"(?:[^"]++|"")*+" *+|(?!")[^{layout.delimiter}\r\n]*+)'
    return re.compile(rf"{value}(?:{layout.delimiter}{value})*+[\r\n]*+")


def _normalize_heading(heading: str) -> str:
    return "_".join(heading.casefold().replace("-", " ").split())


def _parse_id(text: str) -> str:
    if _ROUNDED_ID.fullmatch(text):
        raise InvalidMention("invalid-id", f"the id was rounded to {text[:30]}: import that column as text")
    return match[1] if (match := _INTEGRAL_FLOAT.fullmatch(text)) else text
