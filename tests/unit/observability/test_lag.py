"""Stall and outage detection, on a fake clock."""

from types import SimpleNamespace

from mentionflow.observability import lag
from mentionflow.settings import Settings


class FakeClockLagMonitor:
    def __init__(self, monkeypatch):
        self.now = 0
        monkeypatch.setattr(lag, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.monitor = lag.LagMonitor(Settings(), "topic", "group")
        self.monitor.partitions = {0}

    def poll_for(self, seconds, backlog, get_committed_offset=lambda now: 5):
        """Record a poll every two seconds, and return the progress check's result."""
        for _ in range(seconds // 2):
            self.now += 2
            self.monitor.record_offsets({0: get_committed_offset(self.now)}, {0: backlog})
        return self.monitor.check_progress()

    def get_samples(self):
        samples = (sample for family in self.monitor.collect() for sample in family.samples)
        return {sample.name.removeprefix("mentionflow_"): sample.value for sample in samples}


def test_check_progress_only_lag_without_commits_is_stall(monkeypatch):
    fake = FakeClockLagMonitor(monkeypatch)
    assert fake.poll_for(3600, backlog=0) is None
    assert fake.poll_for(100, backlog=7) is None
    assert fake.poll_for(3600, backlog=10**6, get_committed_offset=lambda now: now) is None
    assert fake.poll_for(130, backlog=7) == "7 records wait, and none was committed for 120 s"


def test_collect_outage_is_no_stall_and_hides_lag(monkeypatch):
    fake = FakeClockLagMonitor(monkeypatch)
    fake.poll_for(100, backlog=7)
    assert fake.get_samples() == {"broker_up": 1, "lag": 7, "lost_offsets_total": 0}
    fake.now += 600
    assert (fake.monitor.check_progress(), fake.monitor.check_broker()) == (None, "Kafka has not answered for 15 s")
    assert fake.get_samples() == {"broker_up": 0, "lost_offsets_total": 0}
    assert fake.poll_for(100, backlog=7) is None
