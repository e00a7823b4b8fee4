"""The catalog and corrections of running workers, changed as a user does it."""

import uuid
from contextlib import closing
from pathlib import Path

import orjson
from kafka import KafkaProducer

from tests.support.kafka_broker import Broker
from tests.support.kafka_harness import MENTIONFLOW, Deployment, WorkerProcess, make_post
from tests.support.servers import wait_until

RUN = [*MENTIONFLOW, "run"]
TEXT = "my zolpirex and my amtavir go in the blorp wizzle"
CORRECTION = ("feedback", "--id", "c1", "--text", "a blorp wizzle broke", "--entity", "blorp wizzle=gadget")


def run_command(kafka: Deployment, *arguments: str, **settings: object) -> list[dict]:
    result = kafka.run_command(*arguments, **settings)
    assert result.returncode == 0, result.stderr
    return [orjson.loads(line) for line in result.stdout.splitlines()]


def wait_for_changes(count: int, *workers: WorkerProcess) -> None:
    wait_until(
        lambda: all(worker.get_metric("mentionflow_changes_total") == count for worker in workers), "the changes"
    )


def get_linked_names(source: Deployment, *readers: Deployment) -> list[set[str]]:
    """Send the text to every partition. Return the linked names for each reader, whose workers must agree."""
    mention_id = uuid.uuid4().hex
    for partition in range(3):
        source.send_records([make_post(mention_id, TEXT)], partition=partition)

    def read_enrichments(reader: Deployment) -> list[dict]:
        actual = [
            orjson.loads(item.value)["enrichment"]
            for item in reader.read_topic("enriched")
            if item.key.decode() == mention_id
        ]
        return actual if len(actual) >= 3 else []

    names = []
    for reader in readers or [source]:
        actual = wait_until(lambda reader=reader: read_enrichments(reader), "the output")
        assert len({(item.get("catalog"), item.get("corrections")) for item in actual}) == 1
        (agreed,) = {
            frozenset(name["text"] for name in item["entities"] if name["source"] != "model") for item in actual
        }
        names.append(set(agreed))
    return names


def test_workers_apply_changes_across_restart(kafka: Deployment, tmp_path: Path) -> None:
    file = tmp_path / "catalog.csv"
    file.write_text("id,name,type\nz,Zolpirex,product\n")
    first, second = kafka.start_process(RUN, catalog=file), kafka.start_process(RUN, catalog=file)

    def wait_for_rebalance(*workers: WorkerProcess) -> None:
        wait_until(
            lambda: sorted(worker.get_metric("mentionflow_partitions") for worker in workers) == [1, 2], "sharing"
        )

    wait_for_rebalance(first, second)
    assert get_linked_names(kafka) == [{"zolpirex"}]

    run_command(kafka, "catalog", "push", "--id", "a", "--name", "Amtavir", "--type", "product")
    run_command(kafka, "catalog", "remove", "z")
    run_command(kafka, *CORRECTION)
    with KafkaProducer(bootstrap_servers=kafka.address) as producer:
        for bad in (b"not JSON", b'{"id": "b"}', b'{"format": 2, "removed": true}'):
            producer.send(kafka.get_topic_name("catalog"), bad, b"a").get()
    wait_for_changes(6, first, second)
    assert first.get_metric("mentionflow_changes_total", outcome="skipped") == 3
    assert get_linked_names(kafka) == [{"amtavir", "blorp wizzle"}]
    assert "Read new changes. Catalog entries: 1, corrections: 1" in first.log

    assert second.stop() == 0
    second = kafka.start_process(RUN, catalog=file).wait_until_ready()
    assert second.get_metric("mentionflow_changes_total") == 6
    wait_for_rebalance(first, second)
    assert get_linked_names(kafka) == [{"amtavir", "blorp wizzle"}]
    assert second.get_metric("mentionflow_mentions_total") > 0

    run_command(kafka, "feedback", "--withdraw", "c1")
    with KafkaProducer(bootstrap_servers=kafka.address) as producer:
        producer.send(kafka.get_topic_name("catalog"), None, b"z").get()
    wait_for_changes(8, first, second)
    assert get_linked_names(kafka) == [{"amtavir", "zolpirex"}]


def test_namespaces_on_one_input_have_separate_catalogs(kafka: Deployment, broker: Broker, tmp_path: Path) -> None:
    (tmp_path / "other").mkdir()
    with closing(Deployment(broker.address, tmp_path / "other")) as other:
        run_command(kafka, "catalog", "push", "-", stdin="id,name,type\nz,Zolpirex,product\n")
        run_command(other, *CORRECTION)
        for worker in (kafka.start_process(RUN), other.start_process(RUN, input_topic=kafka.get_topic_name("raw"))):
            worker.wait_until_ready()
        assert get_linked_names(kafka, kafka, other) == [{"zolpirex"}, {"blorp wizzle"}]


def test_catalog_list_and_feedback_export_return_sent_items(kafka: Deployment) -> None:
    entry = {"id": "z", "name": "Zolpirex", "type": "product", "aliases": ["Zolp"], "attributes": {"format": "pill"}}
    run_command(kafka, "catalog", "push", "-", stdin=orjson.dumps(entry).decode())
    conflict = kafka.run_command("catalog", "push", "--id", "y", "--name", "ZOLP", "--type", "company")
    assert (conflict.returncode, "'z'" in conflict.stderr) == (1, True)
    assert run_command(kafka, "catalog", "list") == [entry]

    run_command(kafka, "feedback", "--text", "got my blorp wizzle in London", "--entity", "blorp wizzle=gadget")
    [exported] = run_command(kafka, "feedback", "--export")
    assert [entity["type"] for entity in exported["entities"]] == ["gadget", "location"]
