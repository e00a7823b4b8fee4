"""Reads a file or pipe of mentions in batches, and handles compressed files.

On reading, the format and the compression are detected from the content. On writing, the suffix selects the codec.
"""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import select
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Buffer, Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from mentionflow.errors import InputFileError
from mentionflow.io.csv_reader import MAX_HEADER_LINE, MentionCsvReader, decode_lines
from mentionflow.io.decoder import MentionDecoder
from mentionflow.io.json_reader import split_json_lines, split_json_values, split_server_sent_events
from mentionflow.io.raw_records import RawRecord, TruncatedInputError
from mentionflow.mention import MAX_BYTES

CHUNK_BYTES = 1 << 17
BATCH_BYTES = 1 << 17
FILE_HELP = "JSON Lines, a JSON array or CSV, optionally compressed. Use - for standard input."

type _Splitter = Callable[[Iterator[bytes]], Iterator[RawRecord]]

_SIGNATURE_BYTES = 6
_GZIP_SIZE_BYTES = 4
_GZIP_SIZE_TOLERANCE = 1 << 20
_ARRAY_OR_INDENTED_JSON = re.compile(rb'\[\s*+[{\]]|\[[ \t]*+[\r\n]|\{[ \t]*+[\r\n]\s*+"')
_ARRAY_AS_FIRST_LINE = re.compile(rb"\[[^\r\n]*+(?<=\])[\r\n]\s*+\{")
_SERVER_SENT_EVENT_PREFIXES = (b":", b"event:")
_JSON_LINE = re.compile(rb"^[ \t]*+(\{|\[\s*+\{)", re.MULTILINE)


class Codec(NamedTuple):
    """A compression format.

    Attributes:
        name: The format's name, which is also its command-line tool.
        signature: Matches the first bytes of a file.
        open_reader: Wraps a binary file in a decompressor.
        open_writer: Wraps a binary file in a compressor.
    """

    name: str
    signature: re.Pattern[bytes]
    open_reader: Callable[[Any], io.BufferedIOBase]
    open_writer: Callable[[Any], io.BufferedIOBase]


CODECS_BY_SUFFIX = {
    ".gz": Codec(
        "gzip",
        re.compile(rb"\x1f\x8b"),
        lambda file: gzip.GzipFile(fileobj=file, mode="rb"),
        lambda file: gzip.GzipFile("", "wb", compresslevel=6, fileobj=file),
    ),
    ".zst": Codec(
        "zstd",
        re.compile(rb"\x28\xb5\x2f\xfd"),
        # Reddit's dumps use the largest window, 2 GiB.
        partial(zstd.ZstdFile, options={zstd.DecompressionParameter.window_log_max: 31}),
        partial(zstd.ZstdFile, mode="w", options={zstd.CompressionParameter.checksum_flag: True}),
    ),
    ".bz2": Codec("bzip2", re.compile(rb"BZh[1-9](?:1A|\x17r)"), bz2.BZ2File, partial(bz2.BZ2File, mode="w")),
    ".xz": Codec("xz", re.compile(rb"\xfd7zXZ\0"), lzma.LZMAFile, partial(lzma.LZMAFile, mode="w")),
}


class InputFile(io.RawIOBase):
    """An open file or pipe that reports its read position, and when a read is about to block.

    Attributes:
        name: The name for error messages.
        stat: The result of `os.fstat`.
        size: The size in bytes, or None for a pipe.
        position: The offset of the next read.
    """

    def __init__(self, file: io.FileIO, name: str) -> None:
        self._file = file
        self.name = name
        self.stat = os.fstat(file.fileno())
        self.size = self.stat.st_size if stat.S_ISREG(self.stat.st_mode) else None
        self.position = 0
        self._before_blocking: Callable[[], None] = lambda: None

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return whether this is a regular file."""
        return self.size is not None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Move the read position, and return it."""
        self.position = self._file.seek(offset, whence)
        return self.position

    def fileno(self) -> int:
        """Return the file descriptor."""
        return self._file.fileno()

    def readinto(self, buffer: Buffer) -> int:
        """Read into `buffer`, and return the byte count.

        Raises:
            InputFileError: The read failed.
        """
        if self.size is None and not select.select([self], [], [], 0)[0]:
            self._before_blocking()
        try:
            byte_count = os.readinto(self.fileno(), buffer)
        except OSError as error:
            raise InputFileError(f"cannot read {self.name}: {error.strerror}") from None
        self.position += byte_count
        return byte_count

    def read_batches(
        self,
        decoder: MentionDecoder,
        on_batch: Callable[[list[RawRecord]], None],
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        """Read the whole input in batches of about `BATCH_BYTES`.

        Args:
            decoder: Determines the required CSV columns and the accepted formats.
            on_batch: Called with each batch. When a pipe has no more data ready, it gets the partial batch.
            on_idle: Called after that partial batch, before the read blocks.

        Raises:
            InputFileError: The input is unreadable, corrupt or in an unknown format.
        """
        batch: list[RawRecord] = []
        batch_bytes = 0

        def flush_batch() -> None:
            nonlocal batch, batch_bytes
            records, batch, batch_bytes = batch, [], 0
            if records:
                on_batch(records)

        def flush_and_notify() -> None:
            flush_batch()
            on_idle()

        self._before_blocking = flush_and_notify
        for record in split_records(io.BufferedReader(self), decoder):
            batch.append(record)
            batch_bytes += record.size
            if batch_bytes >= BATCH_BYTES:
                flush_batch()
        flush_batch()


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    """Open `path`, or standard input for `-`.

    Raises:
        InputFileError: The file cannot be opened.
    """
    is_stdin = str(path) == "-"
    try:
        file = io.FileIO(sys.stdin.fileno(), closefd=False) if is_stdin else io.FileIO(path)
    except OSError as error:
        raise InputFileError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield InputFile(file, "standard input" if is_stdin else str(path))


def split_records(file: io.BufferedReader, decoder: MentionDecoder) -> Iterator[RawRecord]:
    """Detect the file's compression and format, and yield its records.

    A truncated compressed file gives its complete records, and then one that holds a `TruncatedInputError`.

    Raises:
        InputFileError: The file is corrupt or in an unknown format.
    """
    line_number = 0
    try:
        for record in _split_chunks(read_chunks(file), decoder):
            line_number = record.line
            yield record
    except EOFError:
        error = TruncatedInputError(
            "invalid-compression", "the compressed file is truncated here, so the rest is missing"
        )
        yield RawRecord(line_number + 1, error, 0)


def read_chunks(file: io.BufferedReader) -> Iterator[bytes]:
    """Yield the file's content as it arrives, decompressed if necessary.

    A checksum comes after the data that it covers, and corrupt data can decompress to plausible text. A compressed
    file is therefore verified in full before its first chunk is yielded. A pipe is copied to a temporary file for that.

    Raises:
        InputFileError: The compressed data is corrupt. Nothing was yielded.
        EOFError: The compressed data is truncated. Everything before that point was yielded.
    """
    head = file.read(_SIGNATURE_BYTES)
    codec = next((codec for codec in CODECS_BY_SUFFIX.values() if codec.signature.match(head)), None)
    if codec is None:
        if head:
            yield head
        yield from _iter_chunks(file)
        return
    with ExitStack() as stack:
        seekable_file = file if file.seekable() else _spool(head, file, stack)
        start = file.tell() - len(head) if seekable_file is file else 0
        try:
            seekable_file.seek(start)
            _verify_compressed_file(seekable_file, codec)
            seekable_file.seek(start)
            yield from _iter_chunks(codec.open_reader(seekable_file))
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise InputFileError(
                f"the {codec.name} input is corrupt ({error}). "
                f"To use the unverified part, pipe it through `{codec.name} -dc`"
            ) from None


def _verify_compressed_file(file: io.BufferedIOBase, codec: Codec) -> None:
    """Raise the codec's error if `file` is corrupt. Truncation alters no data, and is not an error here."""
    byte_count = 0
    try:
        for chunk in _iter_chunks(codec.open_reader(file)):
            byte_count += len(chunk)
    except EOFError:
        # A deflate block has no length field, so corruption can also make the decoder run past the end of the file.
        # Such a file ends in the zeros of an unfinished download, or in its trailer: the original size modulo 2**32.
        if codec.name == "gzip":
            file.seek(max(file.seek(0, os.SEEK_END) - _GZIP_SIZE_BYTES, 0))
            size = int.from_bytes(file.read(_GZIP_SIZE_BYTES), "little")
            if not size or (size - byte_count + _GZIP_SIZE_TOLERANCE) % 2**32 < 2 * _GZIP_SIZE_TOLERANCE:
                raise gzip.BadGzipFile("the last block has no end marker") from None


def _iter_chunks(file: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read1, CHUNK_BYTES), b"")


def _spool(head: bytes, pipe: io.BufferedReader, stack: ExitStack) -> io.BufferedIOBase:
    try:
        spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        spool.write(head)
        shutil.copyfileobj(pipe, spool)
        spool.flush()
    except OSError as error:
        raise InputFileError(
            f"cannot copy the compressed input to {tempfile.gettempdir()}: {error.strerror}. "
            "Pass a file instead of a pipe, or set TMPDIR"
        ) from None
    return spool


def _split_chunks(chunks: Iterator[bytes], decoder: MentionDecoder) -> Iterator[RawRecord]:
    csv_reader = MentionCsvReader(decoder)
    head = b""
    while True:
        chunk = next(chunks, b"")
        head += chunk
        content = head.removeprefix(codecs.BOM_UTF8)
        if splitter := _detect_format(content, decoder, csv_reader, is_final=not chunk or len(head) > MAX_BYTES):
            yield from splitter(chain([content], chunks))
            return


def _detect_format(
    head: bytes, decoder: MentionDecoder, csv_reader: MentionCsvReader, is_final: bool
) -> _Splitter | None:
    """Return None while `head` is too short to decide. One line is enough for a valid file with a header."""
    start = head.lstrip()
    if _ARRAY_OR_INDENTED_JSON.match(start) and not _ARRAY_AS_FIRST_LINE.match(start):
        return split_json_values
    if not is_final and (start.rstrip() == b"{" or not (b"\n" in start or b"\r" in start)):
        return None
    if not start or start.startswith((b"{", b"[")):
        return split_json_lines
    if decoder.platform == "mastodon" and start.startswith(_SERVER_SENT_EVENT_PREFIXES):
        return split_server_sent_events
    # A header counts only above the first JSON line, because a slow pipe needs its answer at that line.
    json_line = None if csv_reader.is_headerless else _JSON_LINE.search(head)
    lines = list(islice(decode_lines([head[: json_line.start()] if json_line else head]), MAX_HEADER_LINE + 1))
    if not (is_final := is_final or len(lines) > MAX_HEADER_LINE):
        lines = [line for line in lines if line.endswith(("\n", "\r"))]
    if (is_final or not csv_reader.is_headerless) and (layout := csv_reader.find_layout(lines)):
        return lambda chunks: csv_reader.split_rows(chunks, layout)
    if json_line:  # The lines before it are reported as invalid records.
        return split_json_lines if json_line[1] == b"{" else split_json_values
    if is_final:
        raise InputFileError(csv_reader.describe_missing_header(lines))
    return None
