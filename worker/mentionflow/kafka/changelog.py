"""The catalog and feedback topics: their record format, and reading and writing them."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from aiokafka import ConsumerRecord

from mentionflow.errors import KafkaClientError
from mentionflow.kafka.admin import prepare_changelog_topics
from mentionflow.kafka.producer import open_sender
from mentionflow.kafka.reader import poll_topics, tail_topics
from mentionflow.linking.catalog import CatalogEntry, parse_entry
from mentionflow.linking.corrections import Correction, parse_correction
from mentionflow.linking.loading import LinkingState
from mentionflow.linking.store import ItemStore, StoreItem, parse_json_object
from mentionflow.mention import Record, dump_json
from mentionflow.settings import Settings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# The broker responds as soon as there is a record, so a long wait adds little latency and saves CPU time.
_FETCH_MAX_WAIT_MS = 500


@dataclass(frozen=True)
class ChangelogTopic[Item: StoreItem]:
    """A compacted topic of items, keyed by ID. A removal is a record with a value, as compaction drops tombstones.

    Attributes:
        settings: The connection settings.
        name: The topic's name.
        parse_item: Converts a record's value into an item, or raises `ValueError`.
    """

    settings: Settings
    name: str
    parse_item: Callable[[Record], Item]

    def apply_record(self, record: ConsumerRecord, store: ItemStore[Item]) -> None:
        """Apply one record to `store`. A tombstone reverts its ID to the item from the file, if any.

        Raises:
            ValueError: The record is invalid. `store` is unchanged.
        """
        if not record.key:
            raise ValueError("the record has no key")
        item_id = record.key.decode()
        if record.value is None:
            store.revert_item(item_id)
            return
        value = parse_json_object(record.value)
        if (version := value.pop("format", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(f"the record has format {version!r:.20}, and this release reads {FORMAT_VERSION}")
        item = None if value.get("removed") is True else self.parse_item(value)
        if item is not None and item.id != item_id:
            raise ValueError("the record's key is not its id")
        store.set_item(item_id, item)

    def read_into(self, store: ItemStore[Item]) -> int:
        """Apply all current records of the topic to `store`, and return the number of invalid records."""
        invalid_count = 0
        with closing(tail_topics(self.settings, [self.name], from_beginning=True, follow=False)) as batches:
            for record in chain.from_iterable(batches):
                try:
                    self.apply_record(record, store)
                except ValueError:
                    invalid_count += 1
        return invalid_count

    def prepare_topic(self) -> int:
        """Create the topic if it is missing, and return its `max.message.bytes`."""
        return prepare_changelog_topics(self.settings, [self.name])[self.name]

    def send_changes(self, changes: Mapping[str, Item | None]) -> None:
        """Write each item of `changes`, or a removal for an ID that maps to None.

        Raises:
            KafkaClientError: An item is too large for the topic. The others have been written.
        """
        records = []
        for item_id, item in changes.items():
            fields = item.to_record() if item else {"id": item_id, "removed": True}
            records.append((item_id, dump_json({"format": FORMAT_VERSION, **fields})))
        with open_sender(self.settings, self.name, self.prepare_topic()) as send:
            errors = [f"{key!r} is {error}" for key, error in zip(changes, send(records), strict=True) if error]
        if errors:
            raise KafkaClientError(f"sent all but {len(errors):,}: {errors[0]}")


def get_catalog_topic(settings: Settings) -> ChangelogTopic[CatalogEntry]:
    """Return the topic of catalog changes."""
    return ChangelogTopic(settings, settings.catalog_topic, parse_entry)


def get_feedback_topic(settings: Settings) -> ChangelogTopic[Correction]:
    """Return the topic of corrections."""
    return ChangelogTopic(settings, settings.feedback_topic, parse_correction)


class ChangelogConsumer:
    """Keeps a pipeline's catalog and corrections up to date. Every worker reads all of both topics.

    Args:
        settings: The connection settings and the topic names.
        state: The catalog and corrections to update.
        on_record: Called for each record with its kind (`catalog` or `feedback`) and outcome (`applied` or `skipped`).
    """

    def __init__(
        self, settings: Settings, state: LinkingState, on_record: Callable[[str, str], None] = lambda *_: None
    ) -> None:
        self._settings = settings
        self._state = state
        self._on_record = on_record
        self._caught_up = threading.Event()
        self._is_stopping = False
        self._topics: dict[str, tuple[str, ChangelogTopic[Any], ItemStore[Any]]] = {
            settings.catalog_topic: ("catalog", get_catalog_topic(settings), state.catalog),
            settings.feedback_topic: ("feedback", get_feedback_topic(settings), state.corrections),
        }

    @contextmanager
    def run_in_background(self, stop_caller: Callable[[], None], is_stopping: Callable[[], bool]) -> Iterator[None]:
        """Catch up with both topics, and then keep reading in a thread until exit.

        Args:
            stop_caller: Called if the thread fails, so that the caller does not continue with an outdated catalog.
                The error is raised on exit.
            is_stopping: Ends the wait for catching up if it returns True.
        """
        prepare_changelog_topics(self._settings, list(self._topics))
        with ThreadPoolExecutor(1, "changelog") as executor:
            future = executor.submit(self._consume_topics)
            future.add_done_callback(lambda _: stop_caller())
            try:
                while not (self._caught_up.wait(0.1) or is_stopping()):
                    pass
                yield
            finally:
                self._is_stopping = True
            future.result()

    def _consume_topics(self) -> None:
        batches = poll_topics(self._settings, list(self._topics), True, fetch_max_wait_ms=_FETCH_MAX_WAIT_MS)
        with closing(batches):
            for records, is_caught_up in batches:
                if records:
                    with self._state.lock:
                        for record in records:
                            self._apply_record(record)
                if self._caught_up.is_set():
                    if records:
                        self._log_item_counts("Read new changes")
                elif is_caught_up:
                    self._log_item_counts("Caught up")
                    self._caught_up.set()
                if self._is_stopping:
                    return

    def _log_item_counts(self, event: str) -> None:
        entry_count, correction_count = len(self._state.catalog.items), len(self._state.corrections.items)
        log.info("%s. Catalog entries: %d, corrections: %d", event, entry_count, correction_count)

    def _apply_record(self, record: ConsumerRecord) -> None:
        kind, topic, store = self._topics[record.topic]
        try:
            topic.apply_record(record, store)
        except ValueError as error:
            # A correction's error may quote its post.
            reason = error if kind == "catalog" else "invalid correction"
            location = (record.topic, record.partition, record.offset)
            log.warning("Skipped %s, partition %d, offset %d: %s", *location, reason)
            self._on_record(kind, "skipped")
        else:
            self._on_record(kind, "applied")
