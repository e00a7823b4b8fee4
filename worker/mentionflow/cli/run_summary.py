"""Counts and reports the errors and skipped events of the commands that read a file of mentions."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from io import BufferedReader
from itertools import batched
from pathlib import Path

from mentionflow.cli.display import strip_control_characters
from mentionflow.errors import InputFileError, InvalidMention
from mentionflow.io.decoder import MentionDecoder
from mentionflow.io.files import open_input, split_records
from mentionflow.io.raw_records import RawRecord, TruncatedInputError
from mentionflow.mention import Mention
from mentionflow.settings import EnrichmentSettings

_MISSING_FIELD_CAUSES = ("missing-id", "missing-text")
_BATCH_SIZE = 500


@dataclass
class BatchReport:
    """The errors and counts of one batch. It is picklable, so that a child process can return it.

    Attributes:
        errors: The line number, array item number and message of each rejected record.
        skipped: The number of events without a public post, by kind.
        record_count: The number of mentions and rejected records.
        has_missing_fields: Whether a record lacks an id or a text, which suggests a missing --format or --fields.
        is_truncated: Whether an error left the rest of the input unread.
    """

    errors: list[tuple[int, int, str]] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    record_count: int = 0
    has_missing_fields: bool = False
    is_truncated: bool = False

    def decode_records(self, records: Iterable[RawRecord], decoder: MentionDecoder) -> list[tuple[RawRecord, Mention]]:
        """Decode `records`, count all results, and return each mention with the record that it came from."""
        mentions = []
        for record in records:
            for result in record.decode(decoder):
                if isinstance(result, Mention):
                    mentions.append((record, result))
                elif isinstance(result, InvalidMention):
                    self.add_error(record, result)
                    self.has_missing_fields |= result.cause in _MISSING_FIELD_CAUSES and not decoder.converts_records
                    self.is_truncated |= isinstance(result, TruncatedInputError)
                else:
                    self.skipped[result.kind] += 1
        self.record_count = len(mentions) + len(self.errors)
        return mentions

    def add_error(self, record: RawRecord, reason: object) -> None:
        """Add an error for `record`."""
        self.errors.append((record.line, record.item_number, strip_control_characters(f"{record.location}: {reason}")))


def _print_warning(message: str) -> None:
    print(message, file=sys.stderr)


class RunSummary:
    """Prints each error as its batch is added, and keeps only totals.

    Attributes:
        record_count: The number of mentions and rejected records.
        error_count: The number of rejected records.
        is_truncated: Whether an error left the rest of the input unread.
    """

    def __init__(self, print_error: Callable[[str], None] = _print_warning) -> None:
        self._print_error = print_error
        self._skipped: Counter[str] = Counter()
        self._has_missing_fields = self.is_truncated = False
        self.record_count = self.error_count = 0

    @property
    def is_all_rejected(self) -> bool:
        """Whether there are records, and none is valid."""
        return 0 < self.error_count == self.record_count

    def add_report(self, report: BatchReport) -> None:
        """Print the report's errors in input order, and add its counts."""
        for *_, message in sorted(report.errors):
            self._print_error(message)
        self.record_count += report.record_count
        self.error_count += len(report.errors)
        self._skipped += report.skipped
        self._has_missing_fields |= report.has_missing_fields
        self.is_truncated |= report.is_truncated

    def raise_for_errors(self) -> None:
        """Print the counts of skipped events, which are not errors.

        Raises:
            InputFileError: At least one record was rejected.
        """
        if self._skipped:
            counts = ", ".join(f"{kind} {count:,}" for kind, count in self._skipped.most_common())
            _print_warning(f"Events with no public post: {counts}")
        if self.error_count:
            hint = ". For records of another shape, use --format or --fields" if self._has_missing_fields else ""
            raise InputFileError(f"left out {self.error_count:,} of {self.record_count:,} records{hint}")


def read_mentions(path: Path, settings: EnrichmentSettings) -> Iterator[list[Mention]]:
    """Yield a file's mentions in batches, without deletions. Invalid records are reported and skipped.

    Raises:
        InputFileError: The file is unreadable, or all of its records are invalid.
    """
    decoder, summary = MentionDecoder(settings), RunSummary()
    with open_input(path) as file:
        for batch in batched(split_records(BufferedReader(file), decoder), _BATCH_SIZE, strict=False):
            report = BatchReport()
            mentions = report.decode_records(batch, decoder)
            summary.add_report(report)
            yield [mention for _, mention in mentions if not mention.deleted]
    try:
        summary.raise_for_errors()
    except InputFileError as error:
        if summary.is_all_rejected:
            raise
        _print_warning(f"mentionflow: {error}")
