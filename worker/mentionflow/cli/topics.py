"""The commands that write and read topics without enriching: `send`, `tail` and `replay`."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer
from aiokafka import ConsumerRecord
from rich.console import Console
from rich.text import Text

from mentionflow.cli.display import render_record, strip_control_characters
from mentionflow.cli.options import CONNECTION, INPUT, with_settings
from mentionflow.cli.run_summary import BatchReport, RunSummary
from mentionflow.errors import InvalidMention
from mentionflow.io.decoder import MentionDecoder
from mentionflow.io.files import FILE_HELP, open_input
from mentionflow.io.raw_records import RawRecord, encode_input_value
from mentionflow.kafka.admin import prepare_topics
from mentionflow.kafka.dead_letters import CONNECT_HEADER_PREFIX, MENTIONFLOW_HEADER_PREFIX
from mentionflow.kafka.group_settings import adopt_worker_settings, read_worker_snapshots
from mentionflow.kafka.ordering import is_retraction
from mentionflow.kafka.producer import SendFunction, open_sender
from mentionflow.kafka.reader import tail_topics
from mentionflow.kafka.replay import Replay
from mentionflow.mention import Record, dump_json
from mentionflow.observability.logging import configure_logging
from mentionflow.runtime import configure_gc
from mentionflow.settings import Settings

_ERROR_HEADERS = {
    "topic": CONNECT_HEADER_PREFIX + "topic",
    "partition": CONNECT_HEADER_PREFIX + "partition",
    "offset": CONNECT_HEADER_PREFIX + "offset",
    "stage": CONNECT_HEADER_PREFIX + "stage",
    "cause": MENTIONFLOW_HEADER_PREFIX + "cause",
    "message": CONNECT_HEADER_PREFIX + "exception.message",
}


def is_output_retraction(record: ConsumerRecord, settings: Settings) -> bool:
    """Return whether `record` is a retraction. On the input and dead-letter topics that header has no meaning."""
    return is_retraction(record) and record.topic not in (settings.input_topic, settings.dead_letter_topic)


def format_as_json(record: ConsumerRecord, settings: Settings) -> bytes:
    """Return one line of JSON. A tombstone becomes a deletion or a retraction, and a dead letter includes its error."""
    if record.topic == settings.dead_letter_topic:
        return dump_json({"error": _read_error(record), "key": _decode(record.key), "value": _decode(record.value)})
    if is_output_retraction(record, settings):
        return dump_json({"id": _decode(record.key), "retracted": True})
    if record.value is None:
        return dump_json(_build_deletion(record))
    line: bytes = record.value.replace(b"\n", b" ").replace(b"\r", b" ")
    return line


def format_as_text(record: ConsumerRecord, settings: Settings) -> Text:
    """Return text for a terminal, with entities in color."""
    if record.topic == settings.dead_letter_topic:
        error = _read_error(record)
        heading = strip_control_characters("{topic}[{partition}] at offset {offset}".format_map(error))
        return Text.assemble(
            (heading, "bold"),
            (strip_control_characters(f"  dead letter: {error['message']}"), "red"),
            f"\n  {strip_control_characters(_decode(record.value) or '')[:500]}",
        )
    if is_output_retraction(record, settings):
        return Text.assemble(
            (strip_control_characters(_decode(record.key)), "bold"), ("  now on the other output topic", "dim")
        )
    # The input topic, and any other, holds values that are not enriched mentions.
    with suppress(ValueError, LookupError, TypeError, AttributeError, InvalidMention):
        return render_record(_build_deletion(record) if record.value is None else orjson.loads(record.value))
    return Text(strip_control_characters(_decode(record.value)))


def _read_error(record: ConsumerRecord) -> Record:
    headers = dict(record.headers)
    return {name: _decode(headers.get(header)) for name, header in _ERROR_HEADERS.items()}


def _build_deletion(record: ConsumerRecord) -> Record:
    return {"id": _decode(record.key), "deleted": True}


def _decode(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="replace")


@with_settings(*CONNECTION, "namespace", "input_topic", "create_topics", "partitions", *INPUT)
def send(
    settings: Settings,
    file: Annotated[Path, typer.Argument(help=FILE_HELP)],
    day_first: Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="How to read a created_at such as 01/05/2026.")
    ] = None,
) -> None:
    """Put mentions on the input topic, keyed by id. An invalid record is reported and skipped, with exit status 1."""
    decoder, summary, topic = MentionDecoder(settings), RunSummary(), settings.input_topic
    with (
        open_input(file) as input_file,
        open_sender(settings, topic, prepare_topics(settings, [topic])[topic]) as send_values,
    ):
        input_file.read_batches(
            decoder, lambda records: summary.add_report(_send_batch(send_values, records, decoder, day_first))
        )
    print(f"Sent {summary.record_count - summary.error_count:,} to {topic}", file=sys.stderr)
    summary.raise_for_errors()


def _send_batch(
    send_values: SendFunction, records: list[RawRecord], decoder: MentionDecoder, day_first: bool | None
) -> BatchReport:
    report = BatchReport()
    decoded = report.decode_records(records, decoder)
    values = [(mention.id, encode_input_value(record, mention, decoder, day_first)) for record, mention in decoded]
    for (record, _), error in zip(decoded, send_values(values), strict=True):
        if error is not None:
            report.add_error(record, error)
    return report


@with_settings(*CONNECTION, "namespace", "input_topic", "output_topic", "filtered_topic", "dead_letter_topic")
def tail(
    settings: Settings,
    topic: Annotated[str, typer.Argument(help="raw, enriched, filtered, dead-letter, or a full name.")] = "enriched",
    from_beginning: Annotated[bool, typer.Option("--from-beginning", help="Start at the oldest record.")] = False,
    follow: Annotated[bool, typer.Option(help="Wait for new records, or show what the topic holds and end.")] = True,
    count: Annotated[int | None, typer.Option("--count", "-n", min=1, help="End after this many records.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Write JSON Lines on a terminal too.")] = False,
    retractions: Annotated[
        bool, typer.Option("--retractions", help="Also show the tombstones of mentions on the other output topic.")
    ] = False,
) -> None:
    """Watch a topic: in color on a terminal, otherwise as JSON Lines. It joins no group and commits nothing."""
    name = {
        "raw": settings.input_topic,
        "enriched": settings.output_topic,
        "filtered": settings.filtered_topic,
        "dead-letter": settings.dead_letter_topic,
    }.get(topic, topic)
    from_beginning = from_beginning or not follow
    if not from_beginning:
        print(f"Waiting for new records on {name}. --from-beginning shows earlier ones too.", file=sys.stderr)
    console = Console(soft_wrap=True)
    is_piped = not console.is_terminal
    with closing(tail_topics(settings, [name], from_beginning=from_beginning, follow=follow)) as batches:
        records = _iter_with_flush(batches)
        if not retractions:
            records = (record for record in records if not is_output_retraction(record, settings))
        for record in islice(records, count):
            if is_piped:
                sys.stdout.buffer.write(format_as_json(record, settings) + b"\n")
            elif json:
                print(strip_control_characters(format_as_json(record, settings).decode(errors="replace")))
            else:
                console.print(format_as_text(record, settings))
    sys.stdout.flush()  # Here a closed pipe ends the command quietly, and at exit it would not.


def _iter_with_flush(batches: Iterable[list[Any]]) -> Iterator[Any]:
    """Yield the records of `batches`, and flush standard output after each batch."""
    for records in batches:
        yield from records
        sys.stdout.flush()


_SKIP_REASONS = {
    "superseded": "whose id has a later record (an edit, a deletion or an earlier replay), or a deleted parent",
    "unreadable": "that still hold no mention. Check --format and --fields, or pass --force",
    "expired": "whose originals have left the topic, as a later deletion may have. --force sends them",
    "lost": "that were too large or private to keep, and whose originals have left the topic",
}


@with_settings(*CONNECTION, "namespace", "input_topic", "output_topic", "dead_letter_topic", "consumer_group", *INPUT)
def replay(
    settings: Settings,
    cause: Annotated[list[str] | None, typer.Option(help="Only dead letters with this cause. Repeatable.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Also those that cannot be checked for later edits.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and send nothing.")] = False,
) -> None:
    """Send dead letters again once their cause is fixed. None undoes a later edit or deletion, or is sent twice."""
    configure_logging(settings=settings)
    settings = adopt_worker_settings(settings, read_worker_snapshots(settings), INPUT)
    job = Replay(settings, cause or (), force, dry_run)
    configure_gc()
    job.run()

    verb = "Would send" if dry_run else "Sent"
    sent = _format_counts(job.outcome_counts, "sent") or 0
    print(f"{verb} {sent} from {settings.dead_letter_topic} again", file=sys.stderr)
    for outcome, reason in _SKIP_REASONS.items():
        if counts := _format_counts(job.outcome_counts, outcome):
            print(f"Left out {counts} {reason}", file=sys.stderr)


def _format_counts(outcome_counts: Counter[tuple[str, str]], requested_outcome: str) -> str:
    """Return the total of one outcome and its counts by cause, or an empty string if there is none."""
    counts = {
        cause: count for (outcome, cause), count in sorted(outcome_counts.items()) if outcome == requested_outcome
    }
    details = ", ".join(f"{count:,} {cause}" for cause, count in counts.items())
    return strip_control_characters(f"{sum(counts.values()):,} ({details})") if counts else ""
