"""Every fault scenario on a small load, and the audit on a known faulty output."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from confluent_kafka import Producer

from mentionflow.kafka.ordering import build_output_headers
from tests.support.kafka_harness import Deployment

from .audit import OUTPUTS, audit_topics
from .load import BACKFILL_TIMESTAMP_MS, Kind, Load
from .runner import run_scenario
from .scenario_run import Servers
from .scenarios import FAULTS


@pytest.fixture(scope="module")
def servers(broker, request: pytest.FixtureRequest) -> Iterator[Servers]:
    with Servers(broker=lambda: broker, opensearch=lambda: request.getfixturevalue("opensearch")) as running:
        yield running


@pytest.mark.parametrize("name", FAULTS)
def test_scenario_passes_audit(name: str, servers: Servers, tmp_path: Path) -> None:
    result = run_scenario(name, servers, tmp_path, records=6000)
    for log in sorted(tmp_path.glob("*.log")):
        print(log.read_text()[-5000:])
    assert result.problems == []


def test_audit_counts_lost_misplaced_stale_and_repeated_records(kafka: Deployment) -> None:
    for suffix in OUTPUTS:
        kafka.create_topic(suffix, partitions=1, retention_ms=-1)
    with closing(Load(kafka.address, kafka.get_topic_name("raw"), 8)) as load:
        load.posts, load.kinds = np.array([0, 0, 2, 3, 4, 5, 5, 7]), np.full(8, Kind.ENGLISH)
        load.timestamps[:7], load.timestamps[7] = time.time() * 1000, BACKFILL_TIMESTAMP_MS
        load.send()
    inputs = {int(record.headers[0][1]): record for record in kafka.read_topic("raw")}
    # Post 0 is out of order, 2 repeated, 3 on both topics, 4 missing, 5 not retracted, and 7 stamped 2015.
    serials = {"enriched": [1, 0, 2, 2, 3, 5, 7], "filtered": [3, 6]}
    with closing(Producer({"bootstrap.servers": kafka.address})) as producer:
        for suffix, serial in [(name, number) for name, numbers in serials.items() for number in numbers]:
            record = inputs[serial]
            value = record.value.replace(record.key, b'"%s"' % record.key)
            headers = build_output_headers(record, "id")
            producer.produce(
                kafka.get_topic_name(suffix), value, record.key, headers=headers, timestamp=record.timestamp
            )
        assert producer.flush(60) == 0

    audit = audit_topics(kafka, load)
    assert (audit.lost, audit.misplaced, audit.stale, audit.repeats) == (2, 1, 4, 1)
