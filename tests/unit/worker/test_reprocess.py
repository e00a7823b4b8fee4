"""The index of each mention's latest input record."""

import random
from types import SimpleNamespace

from mentionflow.mention import create_mention
from mentionflow.worker.reprocess import LatestRecordIndex


def test_latest_record_index_unkeyed_input_publishes_latest_last():
    rng = random.Random(0)
    decoded = []
    for timestamp in range(3000):
        record = SimpleNamespace(topic="raw", timestamp=timestamp, partition=rng.randrange(3), offset=timestamp)
        mention = create_mention({"id": rng.randrange(1500), "content": "hello", "deleted": rng.random() < 0.2})
        decoded.append((record, mention))
    latest = {mention.id: (record, mention) for record, mention in decoded}
    index = LatestRecordIndex(len(decoded))
    for item in sorted(decoded, key=lambda item: item[0].partition):
        index.add_record(*item)
    published = [item for item in sorted(decoded, key=lambda item: -item[0].partition) if index.is_latest(*item)]
    assert {mention.id: (record, mention) for record, mention in published} == latest
    assert all(mention.deleted for _, mention in published if latest[mention.id][1].deleted)
