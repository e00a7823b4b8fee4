"""The undecoded records that a file is split into. Splitting is cheap, so decoding can run in other processes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mentionflow.errors import InputFileError, InvalidMention
from mentionflow.io.dates import format_date, is_ambiguous_date, parse_date
from mentionflow.io.decoder import DecodeResult, MentionDecoder
from mentionflow.mention import MAX_BYTES, Mention, Record, dump_json

MAX_BUFFERED_BYTES = MAX_BYTES + 3
"""How much of an oversized record is kept: enough to exceed `MAX_BYTES` without its byte-order mark."""


class TruncatedInputError(InvalidMention):
    """A record that ends the reading early, so that an unknown number of records after it are missing."""


class RawRecord(NamedTuple):
    """One record of a file.

    Attributes:
        line: The number of the line that it starts on.
        data: JSON bytes, a CSV row, or the error that prevented reading either.
        size: Its approximate size in bytes.
        item_number: Its 1-based position in a JSON array, or 0. A whole array can be on one line.
    """

    line: int
    data: bytes | Record | InvalidMention
    size: int
    item_number: int = 0

    @property
    def location(self) -> str:
        """The location for an error message, such as `line 3, item 2`."""
        return f"line {self.line}, item {self.item_number}" if self.item_number else f"line {self.line}"

    def decode(self, decoder: MentionDecoder) -> list[DecodeResult]:
        """Return the record's mentions, skipped events and error."""
        if isinstance(self.data, bytes):
            return decoder.decode_json(self.data)
        return [self.data] if isinstance(self.data, InvalidMention) else decoder.decode_record(self.data)


def encode_input_value(record: RawRecord, mention: Mention, decoder: MentionDecoder, day_first: bool | None) -> bytes:
    """Return a mention's value for the input topic, in the native format so that one worker serves every source.

    Args:
        record: The record that `mention` was decoded from. Its bytes are reused if they need no change.
        mention: The mention to encode. A deletion is encoded without the deleted text.
        decoder: The decoder that produced it.
        day_first: The field order of a `created_at` such as 01/05/2026, or None if it is unknown.

    Raises:
        InputFileError: `created_at` is ambiguous and `day_first` is None.
    """
    created_at = mention.record.get("created_at")
    if isinstance(created_at, str) and is_ambiguous_date(created_at):
        if date := parse_date(created_at, day_first):
            return dump_json(mention.record | {"created_at": format_date(date)})
        # A platform's dates follow no locale. On Bluesky the author sets them, and must not be able to stop a stream.
        if day_first is None and (isinstance(record.data, dict) or not decoder.platform):
            raise InputFileError(
                f"{record.location}: the date {created_at!r:.40} may have the day or the month first. "
                "Send the file again with --day-first or --month-first"
            )
    if isinstance(record.data, bytes) and not (decoder.converts_records or mention.deleted):
        return record.data
    return dump_json(mention.record)


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield each line, with its LF, CRLF or CR, as soon as it is complete. An oversized line is truncated."""
    pending = b""
    for chunk in chunks:
        if len(pending) >= MAX_BUFFERED_BYTES and not (b"\n" in chunk or b"\r" in chunk or pending.endswith(b"\r")):
            continue
        lines = (pending + chunk).splitlines(keepends=True)
        pending = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""
        yield from lines
    if pending:
        yield pending
