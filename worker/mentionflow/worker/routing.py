"""Decodes a batch of input records into mentions, and builds the output records for each."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from aiokafka import ConsumerRecord

from mentionflow.errors import InvalidMention
from mentionflow.io.decoder import DecodeResult, MentionDecoder, Skipped
from mentionflow.kafka.admin import SizeLimits
from mentionflow.kafka.dead_letters import build_dead_letter, get_error_cause
from mentionflow.kafka.ordering import RETRACTION_HEADER, Header, build_output_headers
from mentionflow.kafka.producer import AssignmentLease, Offsets, ProducerRecord, get_record_size
from mentionflow.mention import Mention, Record, dump_json
from mentionflow.pipeline import BatchState, StageFailure
from mentionflow.settings import Settings


@dataclass(eq=False)
class RecordBatch:
    """Up to a thousand input records. Faust sees one event, so its overhead is paid once per batch.

    Attributes:
        lease: The lease under which the records were fetched.
        records: The input records, from any of the lease's partitions.
        next_offsets: Each partition's position after this batch, past transaction markers and aborted records too.
        topic_id: The input topic's ID, for the origin headers.
        fetched_at: The `time.monotonic` of the fetch.
        decoded: The decoded content of each record.
        state: The pipeline's state for the mentions that are not deletions.
        outcome_counts: The number of records by outcome and cause.
        delivery_futures: The futures of the output's writes, or None if the batch was not published.
    """

    lease: AssignmentLease
    records: list[ConsumerRecord]
    next_offsets: Offsets
    topic_id: str = "unknown"
    fetched_at: float = field(default_factory=time.monotonic)
    decoded: list[DecodeResult] = field(default_factory=list)
    state: BatchState = field(init=False)
    outcome_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    delivery_futures: list[asyncio.Future[int]] | None = None


log = logging.getLogger(__name__)

_RETRACTION_SIZE = get_record_size(None, None, [RETRACTION_HEADER]) - get_record_size(None, None, [])
# Creates a named tuple in half the time of its generated `__new__`.
_new_tuple = tuple.__new__


class Router:
    """Turns a batch into output records that fit their topics, in input order.

    An enriched or filtered mention also leaves a retraction on the other of those two topics, and a deletion leaves a
    tombstone on both. The last record of an ID on each topic therefore depends only on its last usable input record.
    """

    def __init__(self, settings: Settings, limits: SizeLimits) -> None:
        self._settings = settings
        self._limits = limits
        self._decoder = MentionDecoder(settings)
        self._checked_page: tuple[ConsumerRecord | None, bool] = None, False
        enriched, filtered = settings.output_topic, settings.filtered_topic
        self._topics_by_status = {"enriched": (enriched, filtered), "filtered": (filtered, enriched)}

    def decode_record(self, record: ConsumerRecord) -> list[DecodeResult]:
        """Decode one input record. Of a page's mentions with the same ID only the last is kept.

        All mentions of a record have the same origin, so the ordering rule could not tell two versions apart.
        """
        outcomes = self._decoder.decode_message(record.key, record.value)
        if len(outcomes) == 1:
            return outcomes
        latest = {outcome.id: outcome for outcome in outcomes if isinstance(outcome, Mention)}
        return [
            Skipped("other") if isinstance(outcome, Mention) and latest[outcome.id] is not outcome else outcome
            for outcome in outcomes
        ]

    def decode_batch(self, batch: RecordBatch) -> None:
        """Decode the batch's records. A record that holds a page of posts is repeated for each of them."""
        pairs = [(record, outcome) for record in batch.records for outcome in self.decode_record(record)]
        batch.records, batch.decoded = [record for record, _ in pairs], [outcome for _, outcome in pairs]

    def route_batch(self, batch: RecordBatch, results: Iterable[Record | StageFailure]) -> list[ProducerRecord]:
        """Return the batch's output records, and count its outcomes.

        Args:
            batch: A decoded batch.
            results: The pipeline's result for each of its mentions that is not a deletion.
        """
        outputs: list[ProducerRecord] = []
        remaining_results = iter(results)
        for record, outcome in zip(batch.records, batch.decoded, strict=True):
            try:
                if isinstance(outcome, InvalidMention):
                    outputs.append(self._build_dead_letter(batch, record, "parse", outcome))
                elif isinstance(outcome, Skipped):
                    batch.outcome_counts["skipped", outcome.kind] += 1
                elif outcome.deleted:
                    outputs += self._route_deletion(batch, record, outcome.id.encode())
                elif isinstance(result := next(remaining_results), dict):
                    outputs += self._route_result(batch, record, outcome.id.encode(), result)
                else:
                    outputs.append(self._build_dead_letter(batch, record, result.stage, result.error))
            except InvalidMention as size_error:
                outputs.append(self._build_dead_letter(batch, record, "publish", size_error))
        return outputs

    def _route_deletion(self, batch: RecordBatch, record: ConsumerRecord, key: bytes) -> list[ProducerRecord]:
        headers = build_output_headers(record, batch.topic_id)
        size = get_record_size(key, None, headers)
        tombstones = [
            self._build_tombstone(topic, record, key, headers, size) for topic in self._topics_by_status["enriched"]
        ]
        batch.outcome_counts["deleted", ""] += 1
        return tombstones

    def _route_result(
        self, batch: RecordBatch, record: ConsumerRecord, key: bytes, result: Record
    ) -> list[ProducerRecord]:
        enrichment = result["enrichment"]
        topic, other_topic = self._topics_by_status[enrichment["status"]]
        headers = build_output_headers(record, batch.topic_id)
        overhead = get_record_size(key, None, headers)
        value, cause = dump_json(result), ""
        if overhead + len(value) > self._limits[topic]:
            value = dump_json({**result, "enrichment": {**enrichment, "tokens": [], "omitted": ["tokens"]}})
            cause = "tokens-omitted"
            self._check_size(topic, overhead + len(value))
        retraction_headers = [*headers, RETRACTION_HEADER]
        if (size := overhead + _RETRACTION_SIZE) > self._limits[other_topic]:
            retraction = self._build_tombstone(other_topic, record, key, retraction_headers, size)
        else:
            retraction = _new_tuple(ProducerRecord, (other_topic, key, None, retraction_headers, record.timestamp))
        batch.outcome_counts[enrichment["status"], cause] += 1
        return [_new_tuple(ProducerRecord, (topic, key, value, headers, record.timestamp)), retraction]

    def _build_tombstone(
        self, topic: str, record: ConsumerRecord, key: bytes, headers: list[Header], size: int
    ) -> ProducerRecord:
        """Build a tombstone. If its `size` is over the topic's limit, keep only its origin and retraction headers."""
        if size > self._limits[topic]:
            headers = headers[-2:] if headers[-1] is RETRACTION_HEADER else headers[-1:]
            self._check_size(topic, get_record_size(key, None, headers))
        return ProducerRecord(topic, key, None, headers, record.timestamp)

    def _check_size(self, topic: str, size: int) -> None:
        if size > self._limits[topic]:
            raise InvalidMention(
                "output-too-large",
                f"the output record has {size:,} bytes, and max.message.bytes of {topic} is {self._limits[topic]:,}: "
                "raise that limit",
            )

    def _build_dead_letter(
        self, batch: RecordBatch, record: ConsumerRecord, stage: str, error: Exception
    ) -> ProducerRecord:
        cause = get_error_cause(error)
        batch.outcome_counts["dead-letter", cause] += 1
        location = (record.topic, record.partition, record.offset)
        log.warning("Dead letter from %s[%d] at offset %d: %s in %s", *location, cause, stage)
        limit = self._limits[self._settings.dead_letter_topic]
        letter = build_dead_letter(record, stage, error, self._settings, limit, self._has_private_post(record))
        # The traceback's frames refer to the batch, which refers to the error. That cycle would keep both in memory.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return letter

    def _has_private_post(self, record: ConsumerRecord) -> bool:
        """Return whether `record` is a page with a private post. The result is kept for its other failed items."""
        if self._decoder.platform and self._checked_page[0] is not record:
            outcomes = self._decoder.decode_message(record.key, record.value)
            self._checked_page = record, any(isinstance(item, Skipped) and item.kind == "private" for item in outcomes)
        return self._checked_page[1]
