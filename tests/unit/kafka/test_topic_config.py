"""What is derived from a topic's configuration: timestamp limits and retention problems."""

import time

import pytest

from mentionflow.kafka.admin import TimestampLimits, find_retention_problems

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
WEEK = {"retention.ms": str(7 * DAY_MS), "cleanup.policy": "compact,delete"}


@pytest.mark.parametrize(
    ("config", "age_hours", "expected_age_hours"),
    [
        (WEEK, 80, 80),
        (WEEK, 90, None),
        (WEEK, 100_000, None),
        (WEEK, -2, None),
        (WEEK | {"cleanup.policy": "compact"}, 100_000, 100_000),
        (WEEK | {"retention.ms": "-1"}, 100_000, 100_000),
        (WEEK | {"retention.ms": str(2**63 - 1)}, 100_000, 100_000),
        (WEEK | {"message.timestamp.before.max.ms": str(10 * HOUR_MS)}, 20, 10),
        (WEEK | {"message.timestamp.difference.max.ms": str(10 * HOUR_MS)}, 20, 10),
        ({}, 0, 0),
        ({}, 1, None),
    ],
)
def test_adjust_timestamp_stays_within_limits(config, age_hours, expected_age_hours):
    now, limits = int(time.time() * 1000), TimestampLimits.from_config(config)
    timestamp = limits.adjust_timestamp(now - age_hours * HOUR_MS)
    assert (None if timestamp is None else round((now - timestamp) / HOUR_MS)) == expected_age_hours
    assert (now - age_hours * HOUR_MS in limits.get_safe_range()) == (age_hours == expected_age_hours)


@pytest.mark.parametrize("timestamp", [None, -1])
def test_adjust_timestamp_missing_becomes_current_time(timestamp):
    assert TimestampLimits.from_config({"retention.ms": "-1"}).adjust_timestamp(timestamp) is None


SAFE = WEEK | {"delete.retention.ms": str(7 * DAY_MS), "max.compaction.lag.ms": str(DAY_MS)}


@pytest.mark.parametrize(
    ("changes", "is_output", "expected_names"),
    [
        ({}, True, []),
        ({"delete.retention.ms": str(DAY_MS)}, True, ["delete.retention.ms"]),
        ({"delete.retention.ms": str(DAY_MS)}, False, ["delete.retention.ms"]),
        ({"retention.ms": "-1"}, True, ["delete.retention.ms"]),
        ({"cleanup.policy": "compact"}, True, ["delete.retention.ms"]),
        ({"cleanup.policy": "compact", "delete.retention.ms": str(365 * DAY_MS)}, True, []),
        ({"max.compaction.lag.ms": str(2**63 - 1)}, True, ["max.compaction.lag.ms"]),
        ({"max.compaction.lag.ms": str(2**63 - 1)}, False, []),
        ({"cleanup.policy": "delete"}, True, ["cleanup.policy"]),
        ({"cleanup.policy": "delete", "delete.retention.ms": "0"}, False, []),
    ],
)
def test_find_retention_problems_names_setting(changes, is_output, expected_names):
    problems = find_retention_problems("topic", SAFE | changes, is_output)
    assert [problem.split()[0] for problem in problems] == expected_names
