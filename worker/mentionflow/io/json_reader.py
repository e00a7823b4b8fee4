"""Splits JSON Lines, JSON arrays, indented JSON and server-sent events into records, in constant memory."""

import codecs
import re
from collections.abc import Iterable, Iterator

from mentionflow.io.raw_records import MAX_BUFFERED_BYTES, RawRecord, TruncatedInputError, split_lines
from mentionflow.mention import MAX_BYTES, dump_json

_STRING_BODY = rb'(?:[^"\\\n]++|\\.)*+'
_REST_OF_STRING = re.compile(_STRING_BODY, re.DOTALL)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"' + _STRING_BODY + rb'")*+', re.DOTALL)
_REST_OF_SCALAR = re.compile(rb'[^"\[\]{},\r\n]*+')
_SEPARATORS = re.compile(rb"[\s,\xef\xbb\xbf]*+")


def split_json_lines(chunks: Iterable[bytes]) -> Iterator[RawRecord]:
    """Yield each non-blank line."""
    for line_number, line in enumerate(split_lines(chunks), 1):
        data = line.rstrip(b"\r\n")
        if len(data) > MAX_BYTES or data.removeprefix(codecs.BOM_UTF8).strip():
            yield RawRecord(line_number, data, len(line))


def split_server_sent_events(chunks: Iterable[bytes]) -> Iterator[RawRecord]:
    """Yield Mastodon's HTTP streaming events, in the JSON shape of its WebSocket events."""
    event = b"null"
    for record in split_json_lines(chunks):
        assert isinstance(record.data, bytes)
        name, _, value = record.data.partition(b":")
        if name == b"event":
            event = dump_json(value.strip()[:100].decode(errors="replace"))
        elif name == b"data":
            payload = value if value.lstrip().startswith(b"{") else dump_json(value.strip().decode(errors="replace"))
            yield record._replace(data=b'{"event":%b,"payload":%b}' % (event, payload))
        elif name not in (b"", b"id", b"retry"):
            yield record


def split_json_values(chunks: Iterable[bytes]) -> Iterator[RawRecord]:
    """Yield the items of each top-level array, and each top-level value that is not an array.

    Only brackets and strings are tracked, so an invalid item does not affect the others and numbers keep all digits.
    """
    splitter = _JsonValueSplitter()
    for chunk in chunks:
        yield from splitter.feed(chunk)
    yield from splitter.finish()


class _JsonValueSplitter:
    def __init__(self) -> None:
        self._line_number = 1
        self._item_count: int | None = None  # None outside a top-level array.
        self._value: bytearray | None = None  # The part of the current value that has been read.
        self._depth = 0
        self._in_string = False
        self._pending_backslash = b""  # A backslash at the end of the previous chunk.
        self._value_line_count = 0

    def feed(self, chunk: bytes) -> Iterator[RawRecord]:
        data, self._pending_backslash, offset = self._pending_backslash + chunk, b"", 0
        while offset < len(data):
            if self._value is None:
                offset = self._find_value_start(data, offset)
                continue
            end, is_complete = self._find_value_end(data, offset)
            self._value += data[offset : min(end, offset + MAX_BUFFERED_BYTES - len(self._value))]
            self._value_line_count += data.count(b"\n", offset, end)
            offset = end + len(self._pending_backslash)
            if is_complete:
                yield self._pop_value()

    def finish(self) -> Iterator[RawRecord]:
        if self._item_count is not None or self._depth:
            problem = "the file ends inside this value" if self._depth else "the file ends inside the array"
            cause = "it is truncated, or a bracket or quotation mark is missing"
            yield RawRecord(self._line_number, TruncatedInputError("invalid-json", f"{problem}: {cause}"), 0)
        elif self._value is not None:
            yield self._pop_value()

    def _find_value_start(self, data: bytes, offset: int) -> int:
        start = _skip_match(_SEPARATORS, data, offset)
        self._line_number += data.count(b"\n", offset, start)
        character = data[start : start + 1]
        if character == (b"[" if self._item_count is None else b"]"):
            self._item_count = 0 if self._item_count is None else None
        elif character:
            self._value = bytearray(character)
            self._depth, self._in_string = int(character in b"[{"), character == b'"'
        return start + len(character)

    def _find_value_end(self, data: bytes, offset: int) -> tuple[int, bool]:
        while True:
            pattern = _REST_OF_STRING if self._in_string else _UP_TO_BRACKET if self._depth else _REST_OF_SCALAR
            offset = _skip_match(pattern, data, offset)
            character = data[offset : offset + 1]
            if character in (b"", b"\\"):
                self._pending_backslash = character
                return offset, False
            if self._in_string or character == b'"':
                # A line break also ends a string, which confines a missing quotation mark to its line.
                self._in_string = not self._in_string
            elif not self._depth:
                return offset, True
            else:
                self._depth += 1 if character in b"[{" else -1
                if not self._depth:
                    return offset + 1, True
            offset += 1

    def _pop_value(self) -> RawRecord:
        data = bytes(self._value or b"")
        if self._item_count is not None:
            self._item_count += 1
        record = RawRecord(self._line_number, data, len(data), self._item_count or 0)
        self._line_number += self._value_line_count
        self._value, self._value_line_count = None, 0
        return record


def _skip_match(pattern: re.Pattern[bytes], data: bytes, offset: int) -> int:
    match = pattern.match(data, offset)
    return match.end() if match else offset
