"""Loading of catalog and correction files. One invalid line rejects the file, so that no item is dropped silently."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Lock

from mentionflow.errors import InputFileError
from mentionflow.io.csv_reader import RowError, find_header, read_rows
from mentionflow.linking.catalog import (
    REQUIRED_COLUMNS,
    Catalog,
    CatalogEntry,
    find_alias_conflicts,
    normalize_column_name,
    parse_entry,
)
from mentionflow.linking.corrections import Correction, CorrectionModel, parse_correction
from mentionflow.linking.store import parse_json_object
from mentionflow.mention import Record
from mentionflow.ml.model import Model
from mentionflow.settings import EnrichmentSettings

# A spreadsheet evaluates a cell with one of these prefixes as a formula, unless an apostrophe escapes it.
FORMULA_PREFIXES = ("=", "+", "-", "@")

_ESCAPED_FORMULA_PREFIXES = tuple(f"'{prefix}" for prefix in FORMULA_PREFIXES)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_REPORTED_ERRORS = 10
_LINE_BREAK_PATTERN = re.compile(r"\r\n?|\n")
_ARRAY_OR_INDENTED_JSON_PATTERN = re.compile(r"\s*+(\[\s*+[{\]]|\{[ \t]*+[\r\n])")

type _LineErrors = list[tuple[int, str]]
type _NumberedRecords = Iterator[tuple[int, Record]]


class LinkingState:
    """The catalog and corrections of one pipeline, initialized from the files that `settings` names.

    Attributes:
        lock: Acquire it to read or update either store, so that a batch sees one version of each.
        catalog: The catalog.
        corrections: The corrections, and the model learned from them.

    Raises:
        InputFileError: A file cannot be read or has an invalid line.
    """

    def __init__(self, settings: EnrichmentSettings, model: Model) -> None:
        self.lock = Lock()
        self.catalog = Catalog(read_catalog(settings.catalog) if settings.catalog else ())
        self.corrections = CorrectionModel(
            model, read_corrections(settings.corrections) if settings.corrections else ()
        )


def read_catalog(path: Path) -> list[CatalogEntry]:
    """Read a catalog in CSV or JSON Lines. The path `-` is standard input.

    Raises:
        InputFileError: The file cannot be read, or has an invalid entry, a duplicate id or an alias conflict.
    """
    text = _read_text(path)
    errors: _LineErrors = []
    records: _NumberedRecords
    if (
        text.lstrip().startswith("{")
        or _ARRAY_OR_INDENTED_JSON_PATTERN.match(text)
        or path.suffix.lower() in _JSON_SUFFIXES
    ):
        records = (
            (line_number, {normalize_column_name(key): value for key, value in record.items()})
            for line_number, record in _iter_json_records(text, errors)
        )
    else:
        records = _iter_csv_records(text, errors)
    entries: dict[str, CatalogEntry] = {}
    line_numbers: dict[str, int] = {}
    for line_number, entry in _parse_records(records, parse_entry, errors):
        if entry.id in entries:
            errors.append((line_number, f"duplicate id {entry.id!r}, first on line {line_numbers[entry.id]}"))
        else:
            entries[entry.id], line_numbers[entry.id] = entry, line_number
    for entry, name, earlier_entry in find_alias_conflicts(entries.values()):
        message = (
            f"the name {name!r} conflicts with entry {earlier_entry.id!r} on line {line_numbers[earlier_entry.id]}"
        )
        errors.append((line_numbers[entry.id], message))
    _raise_for_errors(path, errors)
    return list(entries.values())


def read_corrections(path: Path) -> list[Correction]:
    """Read corrections in JSON Lines. The path `-` is standard input. As on the topic, the last line of an id wins.

    Raises:
        InputFileError: The file cannot be read, or has an invalid correction.
    """
    errors: _LineErrors = []
    records = _iter_json_records(_read_text(path), errors)
    corrections = {correction.id: correction for _, correction in _parse_records(records, parse_correction, errors)}
    _raise_for_errors(path, errors)
    return list(corrections.values())


def _read_text(path: Path) -> str:
    try:
        return (sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise InputFileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputFileError(
            f'{path}, line {line_number}: invalid UTF-8. Save the file as UTF-8 ("CSV UTF-8" in Excel)'
        ) from None


def _iter_json_records(text: str, errors: _LineErrors) -> _NumberedRecords:
    if _ARRAY_OR_INDENTED_JSON_PATTERN.match(text):
        errors.append((1, "expected JSON Lines, got a JSON array or indented JSON. Convert it with `jq -c`"))
        return
    for line_number, line in enumerate(_LINE_BREAK_PATTERN.split(text), 1):
        try:
            if line.strip():
                yield line_number, parse_json_object(line)
        except ValueError as error:
            errors.append((line_number, str(error)))


def _iter_csv_records(text: str, errors: _LineErrors) -> _NumberedRecords:
    lines = io.StringIO(text, newline=None).readlines()
    if not (layout := find_header(lines, normalize_column_name, set(REQUIRED_COLUMNS).issubset)):
        errors.append((1, f"no header row has the required columns {', '.join(REQUIRED_COLUMNS)}"))
        return
    if duplicate := layout.find_duplicate_column():
        errors.append((layout.header_line, f"duplicate column {duplicate!r}"))
    for line_number, row in read_rows(lines[layout.header_line :], layout._replace(padded=True)):
        if isinstance(row, RowError):
            errors.append((line_number, str(row)))
        else:
            yield line_number, {column: _unescape_formula(cell) for column, cell in row.items() if cell}


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith(_ESCAPED_FORMULA_PREFIXES) else cell


def _parse_records[Item](
    records: _NumberedRecords, parse_item: Callable[[Record], Item], errors: _LineErrors
) -> Iterator[tuple[int, Item]]:
    for line_number, record in records:
        try:
            yield line_number, parse_item(record)
        except ValueError as error:
            errors.append((line_number, str(error)))


def _raise_for_errors(path: Path, errors: _LineErrors) -> None:
    messages = [
        f"{path}, line {line_number}: {message}" for line_number, message in sorted(errors)[:_MAX_REPORTED_ERRORS]
    ]
    if len(errors) > len(messages):
        messages.append(f"and {len(errors) - len(messages):,} more")
    if messages:
        raise InputFileError("\n".join(messages))
