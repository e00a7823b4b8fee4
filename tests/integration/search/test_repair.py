"""Records of one ID on different input partitions, with a real worker and indexer."""

import itertools
import random

import orjson
from kafka import KafkaProducer

from mentionflow.kafka.ordering import REPAIR_HEADER
from mentionflow.mention import dump_json, make_deletion
from tests.support.kafka_harness import FRENCH, MENTIONFLOW, make_post
from tests.support.search_deployment import NOW_MS, make_enriched, make_record
from tests.support.servers import wait_until

ENGLISH = "my new kettle broke after a week, what a disappointment"
KINDS = ("english", "french", "deleted")


def build_value(mention_id, kind, suffix):
    content = f"{ENGLISH if kind == 'english' else FRENCH} {suffix}"
    return make_deletion(mention_id) if kind == "deleted" else make_post(mention_id, content)


def read_compacted_contents(kafka, suffix):
    values = {record.key.decode(): record.value for record in kafka.read_topic(suffix)}
    return {key: orjson.loads(value)["content"] for key, value in values.items() if value}


def test_repair_unkeyed_input_ends_in_latest_version_on_both_topics(search_deployment):
    kafka = search_deployment.kafka
    cases = {f"{old}-to-{new}": (old, new) for old, new in itertools.product(KINDS[:2], KINDS)}
    worker = kafka.start_process([*MENTIONFLOW, "run"])
    # The worker publishes each later version first, as it does when the earlier one is on a partition that lags.
    later = [dump_json(build_value(key, kind, "2")) for key, (_, kind) in cases.items()]
    later += [dump_json(make_post(key, text) | {"author": "ada"}) for key, text in [("en", ENGLISH), ("fr", FRENCH)]]
    kafka.send_records(later, partition=0, timestamp_ms=NOW_MS)
    kafka.wait_until_caught_up()
    earlier = [dump_json(build_value(key, kind, "1")) for key, (kind, _) in cases.items()]
    kafka.send_records(earlier, partition=1, timestamp_ms=NOW_MS - 5000)
    kafka.wait_until_caught_up()
    assert read_compacted_contents(kafka, "enriched")["english-to-deleted"] == f"{ENGLISH} 1"

    indexer = search_deployment.start_indexer()
    assert kafka.run_command("delete", "--author", "ada").returncode == 0
    enriched = {"english-to-english": f"{ENGLISH} 2", "french-to-english": f"{ENGLISH} 2"}
    filtered = {"english-to-french": f"{FRENCH} 2", "french-to-french": f"{FRENCH} 2"}

    def is_repaired():
        contents = [search_deployment.wait_for_contents(indexer)]
        contents += [read_compacted_contents(kafka, suffix) for suffix in ("enriched", "filtered")]
        return worker.check_alive() and contents == [enriched, enriched, filtered]

    def count_copies():
        return sum(REPAIR_HEADER in record.headers for record in kafka.read_topic("enriched"))

    wait_until(is_repaired, "the repair and the account's deletion")
    assert count_copies() == len(cases)

    # A redelivery is left to the worker, and a superseded deletion stays. A copy that lost a race is repaired in turn.
    records = [make_record(key, None, 2) for key in ("redelivered", "raced")]
    records += [make_record(key, make_enriched(key), 1) for key in ("redelivered", "raced")]
    records[-1].headers.append(REPAIR_HEADER)
    records += [make_record("skewed", make_enriched("skewed"), 1), make_record("skewed", None, timestamp=NOW_MS - 1)]
    records[-1].headers = [(records[-1].headers[0][0], b"input:1:0:%d" % (NOW_MS - 1))]
    search_deployment.produce(records)
    search_deployment.wait_for_contents(indexer)
    assert read_compacted_contents(kafka, "enriched") == enriched | {"redelivered": "hello"}
    assert count_copies() == len(cases) + 2

    # Seeded edits on random partitions, while the indexer is running.
    rng, history = random.Random(0), {}
    with KafkaProducer(bootstrap_servers=kafka.address, linger_ms=50) as producer:
        for index in range(900):
            key = f"random-{rng.randrange(300)}"
            if "deleted" not in history.get(key, ()):
                value = build_value(key, kind := rng.choice([*KINDS[:2], *KINDS]), index)
                history[key] = (kind, value.get("content"))
                options = {"partition": rng.randrange(3), "timestamp_ms": NOW_MS + index}
                producer.send(kafka.get_topic_name("raw"), dump_json(value), **options)
    kafka.wait_until_caught_up()
    search_deployment.produce([make_record(key, None, 3) for key in ("redelivered", "skewed")])
    enriched |= {key: content for key, (kind, content) in history.items() if kind == "english"}
    filtered |= {key: content for key, (kind, content) in history.items() if kind == "french"}
    wait_until(is_repaired, "the repair of the random edits")
