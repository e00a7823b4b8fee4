"""`mentionflow index`, between a real Kafka and a real OpenSearch."""

from urllib.parse import quote

import pytest
from confluent_kafka import Producer
from kafka import TopicPartition

from mentionflow.mention import dump_json
from tests.support.kafka_harness import MENTIONFLOW, make_post
from tests.support.search_deployment import NOW_MS, SearchDeployment, make_enriched, make_post_record, make_record
from tests.support.servers import find_free_port, wait_until
from tests.support.tls_auth_proxy import PASSWORD, USERNAME, run_proxy

DUTCH = "Mijn nieuwe waterkoker is na een week al kapot, wat een teleurstelling"
ENGLISH = "my new kettle broke after a week, what a disappointment"


@pytest.fixture
def proxy(opensearch, tmp_path):
    with run_proxy(opensearch.port, tmp_path) as running_proxy:
        yield running_proxy


def test_indexer_log_append_time_and_decreasing_timestamps_keep_last_input_record(kafka, opensearch):
    deployment = SearchDeployment(kafka, opensearch, message_timestamp_type="LogAppendTime")
    to_english, to_dutch = ([f"{name}-{index}" for index in range(150)] for name in ("en", "nl"))
    first_versions = [make_post(key, DUTCH) for key in to_english] + [
        make_post(key, ENGLISH) for key in [*to_dutch, "deleted"]
    ]
    kafka.send_records([*first_versions, make_post("unedited", ENGLISH)], timestamp_ms=NOW_MS)
    edits = [make_post(key, ENGLISH) for key in to_english] + [make_post(key, DUTCH) for key in to_dutch]
    kafka.send_records([*edits, {"id": "deleted", "deleted": True}], timestamp_ms=NOW_MS - 1)
    kafka.start_process([*MENTIONFLOW, "run"])
    indexer = deployment.start_indexer()
    kafka.wait_until_caught_up()
    assert deployment.wait_for_contents(indexer) == dict.fromkeys([*to_english, "unedited"], ENGLISH)
    # The retractions on the filtered topic, one for each enriched mention, store nothing.
    assert opensearch.get_documents(f"{deployment.index}.deletions").keys() == {*to_dutch, "deleted"}


def test_indexer_redelivery_restores_nothing_after_opensearch_restart(search_deployment, opensearch):
    long_id = "é" * 300
    originals = [make_post_record(key, "first") for key in ("kept", "edited", "deleted", "translated", long_id)]
    search_deployment.produce(originals)
    indexer = search_deployment.start_indexer()
    assert len(search_deployment.wait_for_contents(indexer)) == 5
    search_deployment.update_index_settings({"index.gc_deletes": "0s"})
    updates = [make_post_record("edited", "second", 1), make_record("translated", None, 1, is_retraction=True)]
    search_deployment.produce([*updates, make_record("deleted", None, 1), make_record(long_id, None, 1)])
    filtered = [make_record("translated", b"{}", 1), make_record("kept", None, is_retraction=True)]
    search_deployment.produce([*filtered, make_record("invalid", b"{", 1)], "filtered")
    expected = {"kept": "first", "edited": "second"}
    assert search_deployment.wait_for_contents(indexer) == expected

    # During the outage nothing is committed, and the indexer stays alive. The restart clears the deleted versions.
    opensearch.request("POST", f"/{search_deployment.index}/_flush")
    opensearch.kill()
    try:
        search_deployment.produce([*originals, make_post_record("new", "first")])
        wait_until(lambda: indexer.get_metric("mentionflow_index_retries_total") >= 3, "three retries")
        assert search_deployment.get_lag() == 6
        assert (indexer.get("/healthz")[0], indexer.get("/readyz")[0]) == (200, 503)
    finally:
        opensearch.start()
    expected["new"] = "first"
    assert search_deployment.wait_for_contents(indexer) == expected
    indexer.wait_until_ready()
    assert indexer.stop() == 0

    replaying_indexer = search_deployment.start_indexer(index_group=search_deployment.kafka.get_topic_name("replay"))
    assert search_deployment.wait_for_contents(replaying_indexer, "replay") == expected
    assert search_deployment.kafka.read_topic("dead-letter") == []


def test_indexer_blocked_index_is_retried_and_rejected_document_is_dead_lettered(search_deployment, opensearch):
    kafka, index = search_deployment.kafka, search_deployment.index
    indexer = search_deployment.start_indexer().wait_until_ready()
    for block in ("read_only_allow_delete", "write"):  # A full disk sets the first.
        search_deployment.update_index_settings({f"index.blocks.{block}": True})
        search_deployment.produce([make_post_record(block, "retried")])
        wait_until(lambda: indexer.get_metric("mentionflow_index_waiting"), "the indexer to wait")
        assert search_deployment.get_lag() == 1
        search_deployment.update_index_settings({f"index.blocks.{block}": None})
        assert search_deployment.wait_for_contents(indexer)[block] == "retried"

    rejected = make_enriched("rejected", "a private word")
    rejected["enrichment"]["repost"] = "a private word"
    unusable = {"rejected": rejected, "truncated": b"{", "raw": {"id": "raw"}, "list": b"[]"}
    search_deployment.produce([*(make_record(*item) for item in unusable.items()), make_post_record("valid")])
    assert search_deployment.wait_for_contents(indexer).keys() == {"read_only_allow_delete", "write", "valid"}
    dead_letters = {record.key.decode(): record for record in kafka.read_topic("dead-letter")}
    assert {key: dict(record.headers)["mentionflow.errors.cause"] for key, record in dead_letters.items()} == {
        "rejected": b"index-refused",
        "truncated": b"invalid-json",
        "raw": b"not-enriched",
        "list": b"not-enriched",
    }
    headers = dict(dead_letters["rejected"].headers)
    assert headers["__connect.errors.topic"].decode() == kafka.get_topic_name("enriched")
    assert b"enrichment.repost" in headers["__connect.errors.exception.message"]
    assert (dead_letters["truncated"].value, dead_letters["truncated"].timestamp) == (b"{", NOW_MS)
    assert indexer.get_metric("mentionflow_index_records_total", outcome="dead-letter") == 4
    assert indexer.get_metric("mentionflow_index_records_total", outcome="indexed") == 3
    assert "private" not in indexer.log

    # A cluster that has lost its data gets the mapping again, not one inferred from the next document.
    for path in (f"/_index_template/{index}", f"/{index}", f"/{index}.deletions"):
        assert opensearch.request("DELETE", path)["acknowledged"]
    search_deployment.produce([make_post_record("later")])
    assert search_deployment.wait_for_contents(indexer) == {"later": "hello"}
    assert opensearch.request("GET", f"/{index}")[index]["mappings"]["dynamic"] == "false"


def test_indexer_secured_cluster_recovers_from_overload_dead_node_and_hung_request(search_deployment, broker, proxy):
    proxy.bulk_statuses = [429, 503, 429]
    proxy.max_bulk_bytes = 5000
    records = [make_post_record(str(index)) for index in range(40)]
    search_deployment.produce([*records, make_post_record("huge", "la " * 5000)])
    urls = {"opensearch_url": f"https://127.0.0.1:{find_free_port()},{proxy.url}"}
    indexer = search_deployment.start_indexer(**(proxy.get_client_settings() | urls), **broker.get_secured_settings())
    assert search_deployment.wait_for_contents(indexer).keys() == set(map(str, range(40)))
    assert [record.key for record in search_deployment.kafka.read_topic("dead-letter")] == [b"huge"]
    assert not proxy.bulk_statuses

    indexer.wait_until_ready()
    retry_count = indexer.get_metric("mentionflow_index_retries_total")
    proxy.forwarding.clear()
    search_deployment.produce([make_post_record("delayed")])
    wait_until(lambda: indexer.get("/readyz")[0] == 503, "readiness to fail")
    assert (indexer.get("/healthz")[0], indexer.get_metric("mentionflow_index_waiting")) == (200, 1)
    assert indexer.get_metric("mentionflow_index_retries_total") == retry_count  # The request has not timed out.
    proxy.forwarding.set()
    assert "delayed" in search_deployment.wait_for_contents(indexer.wait_until_ready())
    assert PASSWORD not in indexer.log

    url = proxy.url.replace("//", f"//{USERNAME}:{quote(PASSWORD, safe='')}@")
    settings = {"opensearch_url": url, "opensearch_ca_location": proxy.certificate}
    assert search_deployment.kafka.run_command("search", "hello", **settings).stderr == "Showing 20 of 41\n"


def test_indexer_records_removed_before_indexing_are_counted(search_deployment):
    kafka = search_deployment.kafka
    search_deployment.produce([make_post_record("1", "first")])
    indexer = search_deployment.start_indexer()
    search_deployment.wait_for_contents(indexer)
    assert indexer.stop() == 0
    search_deployment.produce(make_post_record("1", str(offset), offset) for offset in (1, 2, 3))
    (partition,) = {TopicPartition(record.topic, record.partition) for record in kafka.read_topic("enriched")}
    kafka.admin.delete_records({partition: 3})
    indexer = search_deployment.start_indexer()
    assert search_deployment.wait_for_contents(indexer) == {"1": "3"}
    assert indexer.get_metric("mentionflow_lost_offsets_total") == 2


def test_indexer_wrong_password_exits_without_logging_it(search_deployment, proxy):
    url = proxy.url.replace("//", f"//{USERNAME}:not-the-secret@")
    indexer = search_deployment.start_indexer(opensearch_url=url, opensearch_ca_location=proxy.certificate)
    assert indexer.wait() == 1
    assert "status 401. Check --opensearch-username" in indexer.log
    assert "not-the-secret" not in indexer.log
    assert "Traceback" not in indexer.log


def test_indexer_waiting_batch_stays_uncommitted_across_rebalance(search_deployment, proxy):
    proxy.bulk_statuses = [503] * 1000
    search_deployment.produce([make_post_record("waiting")])
    first_indexer = search_deployment.start_indexer(**proxy.get_client_settings())
    wait_until(lambda: first_indexer.get_metric("mentionflow_index_retries_total"), "a retry")
    # The second indexer cannot write either, and whichever owns the partition after the rebalance starts again.
    second_indexer = search_deployment.start_indexer(**proxy.get_client_settings())
    wait_until(lambda: second_indexer.check_alive() and "Joined the group" in second_indexer.log, "the rebalance")
    assert first_indexer.stop() == 0
    assert search_deployment.get_lag() == 1
    proxy.bulk_statuses = []
    assert search_deployment.wait_for_contents(second_indexer) == {"waiting": "hello"}

    kafka = search_deployment.kafka
    producer = Producer({"bootstrap.servers": kafka.address, "transactional.id": kafka.namespace})
    producer.init_transactions()
    for key, end_transaction in [("aborted", producer.abort_transaction), ("committed", producer.commit_transaction)]:
        producer.begin_transaction()
        producer.produce(kafka.get_topic_name("enriched"), dump_json(make_enriched(key)), key)
        producer.flush()
        end_transaction()
    assert search_deployment.wait_for_contents(second_indexer).keys() == {"waiting", "committed"}
