"""The ordering rule for records of one mention ID."""

import random
from itertools import combinations
from types import SimpleNamespace

import pytest

from mentionflow.kafka.ordering import (
    ORIGIN_HEADER,
    RETRACTION_HEADER,
    Position,
    Version,
    build_output_headers,
    is_retraction,
)


def make_record(topic="raw", partition=0, offset=0, timestamp=0, value=b"{}", headers=()):
    return SimpleNamespace(
        topic=topic, partition=partition, offset=offset, timestamp=timestamp, value=value, headers=list(headers)
    )


def make_version(position, origin=None, is_deletion=False):
    return Version(Position.decode(position), origin and Position.decode(origin), is_deletion)


LATER_AND_EARLIER = {
    "offset_beats_timestamp": (("out:0:1:5", "a:0:8:5"), ("out:0:0:9", "a:0:7:9")),
    "origin_beats_late_write": (("out:0:1:5", "a:0:8:5"), ("out:0:2:99", "a:0:7:4")),
    "origin_beats_log_append_time": (("out:0:1:50", "a:0:8:5"), ("filtered:0:9:51", "a:0:7:4")),
    "timestamp_across_partitions": (("out:0:0:1", "a:0:1:6"), ("out:0:1:2", "a:1:7:5")),
    "deletion_wins_tie": (("out:0:0:5", "a:0:1:5", True), ("out:0:1:5", "a:1:7:5")),
    "recreated_input_topic": (("out:0:1:6", "b:0:0:6"), ("out:0:0:5", "a:0:700:5")),
    "no_origins_by_offset": (("out:0:1:4",), ("out:0:0:5",)),
    "no_origins_across_topics": (("filtered:0:0:6",), ("out:0:9:5",)),
    "origin_after_upgrade": (("out:0:1:4", "a:0:1:4"), ("out:0:0:5",)),
    "origin_beats_other_topic": (("out:0:1:4", "a:0:1:4"), ("filtered:0:7:5",)),
    "origin_on_recreated_output_topic": (("out:0:0:9", "a:0:1:9"), ("out:0:700:5",)),
    "no_origin_during_rolling_upgrade": (("out:0:2:6",), ("out:0:1:5", "a:0:1:5")),
}


@pytest.mark.parametrize(("later", "earlier"), LATER_AND_EARLIER.values(), ids=LATER_AND_EARLIER)
def test_supersedes_later_version_wins(later, earlier):
    assert make_version(*later).supersedes(make_version(*earlier))
    assert not make_version(*earlier).supersedes(make_version(*later))


@pytest.mark.parametrize(
    ("first", "second"),
    [(("out:0:1:5", "a:0:8:5"), ("out:0:2:9", "a:0:8:5")), (("out:0:1:5",), ("filtered:1:2:5",))],
    ids=["copies", "same_timestamp_on_both_topics"],
)
def test_supersedes_copies_are_tied(first, second):
    assert not make_version(*first).supersedes(make_version(*second))
    assert not make_version(*second).supersedes(make_version(*first))


def test_supersedes_random_versions_is_asymmetric():
    rng = random.Random(0)

    def make_position():
        return Position(rng.choice("ab"), rng.randrange(2), rng.randrange(3), rng.randrange(3))

    versions = [Version(make_position(), rng.choice([None, make_position()]), rng.random() < 0.3) for _ in range(150)]
    assert not any(version.supersedes(version) for version in versions)
    assert not any(first.supersedes(second) and second.supersedes(first) for first, second in combinations(versions, 2))


def test_supersedes_any_delivery_order_keeps_last_input_record():
    rng = random.Random(0)
    for _ in range(200):
        inputs = [make_record(offset=offset, timestamp=rng.randrange(-1, 5)) for offset in range(5)]
        deliveries = rng.sample(inputs * 2, 10)
        current = None
        for offset, record in enumerate(deliveries):
            output = make_record("out", 0, offset, rng.randrange(5), headers=build_output_headers(record, "a"))
            if current is None or not current.supersedes(Version.from_output(output)):
                current = Version.from_output(output)
        assert current.origin == Position.from_record(inputs[-1])._replace(topic="a")


def test_output_headers_drop_forged_origin_and_retraction():
    forged = [("trace", b"1"), (ORIGIN_HEADER, b"a:0:999:999"), RETRACTION_HEADER]
    record = make_record(partition=2, offset=7, timestamp=5, value=None, headers=forged)
    assert build_output_headers(record, "a") == [("trace", b"1"), (ORIGIN_HEADER, b"a:2:7:5")]
    assert Version.from_input(record).origin is None


@pytest.mark.parametrize(
    "value", [None, b"", b"a:0:1", b"a:0:-1:1", b"a:0:1:1\n", b"\xff:0:1:1", b"a:0:1:" + b"9" * 20]
)
def test_from_output_malformed_origin_is_ignored(value):
    assert Version.from_output(make_record(headers=[(ORIGIN_HEADER, value)])).origin is None


def test_from_output_retraction_is_not_deletion():
    retraction, deletion = make_record(value=None, headers=[RETRACTION_HEADER]), make_record(value=None)
    assert (is_retraction(retraction), Version.from_output(retraction).is_deletion) == (True, False)
    assert (is_retraction(deletion), Version.from_output(deletion).is_deletion) == (False, True)
