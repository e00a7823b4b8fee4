"""Keys and values as Kafka Connect, Debezium and Schema Registry write them, on a real broker."""

FRAME = b"\0\0\0\0\x07"
AVRO_KEY = FRAME + b"\x04q1"


def test_worker_unwraps_keys_and_values_and_rejects_binary_key(kafka):
    values = [
        FRAME + b'{"id": "q1", "content": "hello"}',
        b'{"schema": {"type": "struct"}, "payload": {"id": "q2", "content": "hello"}}',
        b'{"id": "q3", "content": "hello", "deleted": "true"}',
        b'{"author_id": 7, "account_deleted": true}',
    ]
    kafka.send_records(values, key=b"key", partition=0)
    for key in (b'"q1"', b'{"id":"q2"}', AVRO_KEY):
        kafka.send_records([None], key=key, partition=0)
    kafka.start_process()
    kafka.wait_until_caught_up()
    has_value = {}
    for record in kafka.read_topic("enriched"):
        has_value.setdefault(record.key, []).append(record.value is not None)
    assert has_value == {b"q1": [True, False], b"q2": [True, False], b"q3": [False], b"@account:7": [False]}
    [dead_letter] = kafka.read_topic("dead-letter")
    assert (dead_letter.key, dict(dead_letter.headers)["mentionflow.errors.cause"]) == (AVRO_KEY, b"invalid-id")
