"""Builds output records, and drives the indexer as a process or its writer in process."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

from kafka import KafkaProducer
from kafka.admin import OffsetSpec
from kafka.errors import RetriableError

from mentionflow.kafka.admin import list_partitions
from mentionflow.kafka.ordering import ORIGIN_HEADER, RETRACTION_HEADER
from mentionflow.mention import dump_json
from mentionflow.search.client import open_client
from mentionflow.search.deletions import DeletionCascade
from mentionflow.search.documents import IndexOperation
from mentionflow.search.store import DocumentStore
from mentionflow.search.writer import IndexWriter
from mentionflow.settings import Settings
from tests.support.kafka_harness import MENTIONFLOW, Deployment, WorkerProcess
from tests.support.opensearch_server import OpenSearch
from tests.support.servers import wait_until

PARTITIONS = 3
NOW_MS = int(time.time() * 1000)
ENRICHED_TOPIC, FILTERED_TOPIC = "mentions.enriched", "mentions.filtered"


def make_enriched(mention_id: str, content: str = "hello", entities: Iterable[Any] = (), **fields: Any) -> Any:
    """Return an enriched mention with additional top-level `fields`."""
    enrichment = {
        "schema": 1,
        "model": "test",
        "status": "enriched",
        "language": {"code": "en", "confidence": 0.9},
        "repost": False,
        "fingerprint": content[:100],
        "normalized": {"content": content},
        "entities": list(entities),
        **({"annotations": fields.pop("annotations")} if "annotations" in fields else {}),
        "tokens": [{"text": word} for word in content.split()[:50]],
    }
    return {"id": mention_id, "content": content, **fields, "enrichment": enrichment}


def make_entity(name: str, entity_type: str = "company", **fields: Any) -> dict[str, Any]:
    """Return an entity of an enriched mention."""
    return {"field": "content", "start": 0, "end": 1, "text": name, "type": entity_type, "name": name, **fields}


def make_record(
    key: str,
    value: dict[str, Any] | bytes | None,
    origin_offset: int | None = 0,
    *,
    timestamp: int = NOW_MS,
    offset: int = 0,
    topic: str = ENRICHED_TOPIC,
    is_retraction: bool = False,
) -> Any:
    """Return an output record. With `origin_offset=None` it has no origin header, as in release 0.1.0."""
    headers = [] if origin_offset is None else [(ORIGIN_HEADER, f"input:0:{origin_offset}:{timestamp}".encode())]
    return SimpleNamespace(
        topic=topic,
        partition=0,
        offset=offset,
        timestamp=timestamp,
        key=key.encode(),
        value=dump_json(value) if isinstance(value, dict) else value,
        headers=[*headers, RETRACTION_HEADER] if is_retraction else headers,
    )


def make_post_record(mention_id: str, content: str = "hello", origin_offset: int = 0, **fields: Any) -> Any:
    """Return the record of an enriched mention."""
    return make_record(mention_id, make_enriched(mention_id, content, **fields), origin_offset)


class WriterHarness:
    """The indexer's writer and cascade over a real cluster. `published_ids` collects the cascaded deletions."""

    def __init__(self, client: Any, index: str) -> None:
        self.published_ids: list[str] = []
        self.store = DocumentStore(client, index, lambda _: None, lambda: None)
        self.cascade = DeletionCascade(self.store, self._publish_deletions)
        self.writer = IndexWriter(self.store, self.cascade, ENRICHED_TOPIC, FILTERED_TOPIC)

    async def _publish_deletions(self, mention_ids: Collection[str]) -> None:
        self.published_ids += mention_ids


@asynccontextmanager
async def open_writer(index: str, **settings: Any) -> AsyncIterator[WriterHarness]:
    """Yield a harness whose indexes are prepared."""
    async with open_client(Settings(**settings)) as client:
        harness = WriterHarness(client, index)
        await harness.store.prepare()
        yield harness


def write_batches(index: str, batches: Iterable[list[IndexOperation]], **settings: Any) -> list[str]:
    """Prepare the indexes and write each batch. Return the IDs of the cascaded deletions."""

    async def write_all() -> list[str]:
        async with open_writer(index, **settings) as harness:
            for operations in batches:
                await harness.writer.write(operations)
            return harness.published_ids

    return asyncio.run(write_all())


class SearchDeployment:
    """One namespace, on Kafka and in OpenSearch."""

    def __init__(self, kafka: Deployment, opensearch: OpenSearch, **topic_configs: object) -> None:
        self.kafka = kafka
        self.opensearch = opensearch
        self.index = kafka.namespace
        for suffix in ("enriched", "filtered"):
            kafka.create_topic(suffix, PARTITIONS, max_bytes=5_000_000, **topic_configs)

    def start_indexer(self, **settings: object) -> WorkerProcess:
        """Start an indexer process."""
        return self.kafka.start_process([*MENTIONFLOW, "index"], **({"opensearch_url": self.opensearch.url} | settings))

    def produce(self, records: Iterable[Any], suffix: str = "enriched") -> None:
        """Write the key, value, headers and timestamp of each record to a topic."""
        topic = self.kafka.get_topic_name(suffix)
        with KafkaProducer(bootstrap_servers=self.kafka.address, max_request_size=5_000_000, linger_ms=20) as producer:
            futures = [
                producer.send(topic, record.value, record.key, headers=record.headers, timestamp_ms=record.timestamp)
                for record in records
            ]
            producer.flush()
        assert all(future.succeeded() for future in futures)

    def get_lag(self, group: str = "indexers") -> int:
        """Return the number of records on both output topics that the group has not committed."""
        time.sleep(0.3)  # Each call costs three requests, and a tight loop of them starves the indexer under load.
        admin, group_id = self.kafka.admin, self.kafka.get_topic_name(group)
        partitions = list_partitions(
            admin, [self.kafka.get_topic_name("enriched"), self.kafka.get_topic_name("filtered")]
        )
        ends = admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.LATEST))
        try:
            committed = admin.list_group_offsets(group_id)[group_id]
        except RetriableError:  # A broker that has just started has no group coordinator yet.
            committed = {}
        return sum(end.offset for end in ends.values()) - sum(entry.offset for entry in committed.values())

    def wait_for_contents(self, indexer: WorkerProcess, group: str = "indexers") -> dict[str, str]:
        """Wait until the indexer has caught up, and return each document's content by `_id`."""
        wait_until(lambda: indexer.check_alive() and not self.get_lag(group), "the indexer's last commit", 300)
        return {key: document["content"] for key, document in self.opensearch.get_documents(self.index).items()}

    def update_index_settings(self, settings: dict[str, object]) -> None:
        """Change dynamic settings of the mentions index."""
        assert self.opensearch.request("PUT", f"/{self.index}/_settings", settings)["acknowledged"]
