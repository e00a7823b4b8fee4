"""Reading UTF-8 training files, optionally gzipped, with errors that name the file and line."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from mentionflow.errors import InputFileError

# A 1-based line number and the line's text.
type NumberedLine = tuple[int, str]


class CorpusError(InputFileError):
    """A line of a training file is malformed."""

    def __init__(self, path: Path, line_number: int, reason: str) -> None:
        super().__init__(f"{path}, line {line_number}: {reason}")


def read_text(path: Path) -> str:
    """Return a file's text without its byte order mark. A `.gz` file is decompressed.

    Raises:
        InputFileError: The file is unreadable, corrupt or not UTF-8.
    """
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except OSError as error:
        raise InputFileError(f"Cannot read {path}: {error.strerror or error}") from error
    except (EOFError, zlib.error) as error:
        raise InputFileError(f"Cannot read {path}: the gzip data is corrupt or truncated") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise CorpusError(path, line_number, "invalid UTF-8. Convert the file to UTF-8.") from error


def read_lines(path: Path) -> list[NumberedLine]:
    """Return a file's lines with their line numbers."""
    return list(enumerate(read_text(path).split("\n"), 1))


def split_blocks(lines: Iterable[NumberedLine]) -> Iterator[list[NumberedLine]]:
    """Yield the groups of lines that blank lines separate."""
    return (list(block) for is_blank, block in groupby(lines, lambda line: not line[1].strip()) if not is_blank)


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix that identifies the format, such as `.jsonl` for `posts.jsonl.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
