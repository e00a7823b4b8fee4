"""The catalog and feedback topics of release 0.1.0, on a real broker."""

import json
from pathlib import Path

from kafka import KafkaProducer

from tests.support.kafka_harness import Deployment

STORED_DIRECTORY = Path(__file__).parents[1] / "cases/stored-v1"


def test_list_commands_stored_topics_print_stored_output(kafka: Deployment):
    expected_catalog = (STORED_DIRECTORY / "catalog-list.jsonl").read_text(encoding="utf-8")
    expected_feedback = (STORED_DIRECTORY / "feedback-list.jsonl").read_text(encoding="utf-8")
    # These removals of unknown ids create the topics, as the release's first commands did.
    assert kafka.run_command("catalog", "remove", "unknown").returncode == 0
    assert kafka.run_command("feedback", "--withdraw", "unknown").returncode == 0
    with KafkaProducer(bootstrap_servers=kafka.address) as producer:
        for topic in ("catalog", "feedback"):
            for line in (STORED_DIRECTORY / f"topics/{topic}.jsonl").read_text(encoding="utf-8").splitlines():
                record = json.loads(line)
                producer.send(kafka.get_topic_name(topic), record["value"].encode(), record["key"].encode()).get()

    for arguments, expected in [(("catalog", "list"), expected_catalog), (("feedback", "--list"), expected_feedback)]:
        result = kafka.run_command(*arguments)
        assert (result.returncode, result.stdout, result.stderr) == (0, expected, "")

    # The default id is unchanged, so repeating the release's command replaces its correction.
    flags = ("--text", "my Quinzo broke on Friday", "--entity", "Quinzo=product", "--wrong", "Friday")
    assert kafka.run_command("feedback", *flags).returncode == 0
    assert kafka.run_command("feedback", "--list").stdout == expected_feedback
