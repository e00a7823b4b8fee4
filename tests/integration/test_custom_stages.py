"""Custom stages in the worker and in `reprocess`, on Apache Kafka."""

import json

from tests.support.kafka_harness import MENTIONFLOW

STAGES = "tests.support.stages:VerbStage,tests.support.stages:ProcessIdStage"


def read_annotations(kafka):
    records = [json.loads(record.value) for record in kafka.read_topic("enriched") if record.value]
    return {record["id"]: record["enrichment"]["annotations"] for record in records}


def test_worker_custom_stages_annotate_report_metrics_and_isolate_failures(kafka):
    kafka.send_records(
        [
            {"id": "poison", "content": "POISON"},
            {"id": "set", "content": "this one is UNSERIALIZABLE"},
            *({"id": index, "content": "I love it"} for index in range(200)),
        ]
    )
    worker = kafka.start_process([*MENTIONFLOW, "run", "--stages", STAGES, "--processes", "2"])
    kafka.wait_until_caught_up()

    annotations = read_annotations(kafka)
    assert annotations.keys() == set(map(str, range(200)))
    assert all(values["verbs"] == ["love"] for values in annotations.values())
    for stage in ("verbs", "process_id"):
        assert worker.get_metric("mentionflow_stage_seconds_total", stage=stage) > 0
    dead_letters = {record.key: dict(record.headers) for record in kafka.read_topic("dead-letter")}
    assert {key: headers["__connect.errors.stage"] for key, headers in dead_letters.items()} == {
        b"poison": b"verbs",
        b"set": b"process_id",
    }
    assert {headers["mentionflow.errors.cause"] for headers in dead_letters.values()} == {b"stage-failed"}
    assert b"doc.annotations['process_id']" in dead_letters[b"set"]["__connect.errors.exception.message"]
    assert worker.stop() == 0

    result = kafka.run_command("reprocess", "--since", "1h", "--stages", STAGES)
    reprocessed = read_annotations(kafka)
    assert reprocessed.keys() == annotations.keys()
    assert all(reprocessed[key]["process_id"] != values["process_id"] for key, values in annotations.items()), result


def test_worker_stage_failing_on_every_entity_exits_without_committing(kafka):
    kafka.send_records(
        [{"id": index, "content": "flying to Paris" if index == 0 else "all good"} for index in range(50)], partition=0
    )
    worker = kafka.start_process([*MENTIONFLOW, "run", "--stages", "tests.support.stages:BrokenEntityStage"])
    assert worker.wait() == 1
    assert "'broken' fails systematically" in worker.log
    assert kafka.sum_committed_offsets() == 0
    assert kafka.read_topic("enriched") == kafka.read_topic("dead-letter") == []
