"""The input of a scenario: posts, edits, deletions and invalid records, each with a serial number in a header."""

import time
from enum import IntEnum

import numpy as np
from confluent_kafka import Producer

SERIAL_HEADER = "serial"
FIRST_ID = 2**53 + 1
BACKFILL_TIMESTAMP_MS = 1_430_000_000_000  # In 2015.

_MAX_CLOCK_SKEW_MS = 1_800_000
_ENGLISH_TEMPLATES = [
    b"met %s at the store today #%s https://t.example/%s",
    b"luv my new nissan from %s #%s https://t.example/%s",
    b"why is %s always late lol #%s https://t.example/%s",
]
_FRENCH_TEMPLATE = (
    b"nous avons rendez-vous avec %s demain matin devant la gare pour le petit d\xc3\xa9jeuner #%s https://t.example/%s"
)
_DIGITS_TO_LETTERS = bytes.maketrans(b"0123456789", b"aeioubkrst")


class Kind(IntEnum):
    ENGLISH = 0
    FRENCH = 1
    DELETION = 2
    TOMBSTONE = 3
    INVALID = 4


class Load:
    """A seeded load. A tenth of the records edit or delete an earlier post, half of them a recent one.

    Half of the edits are French, so many change the post's language. Timestamps say nothing about the order: each is
    skewed by up to 30 minutes either way, and 2% are from 2015.

    Attributes:
        posts: For each record, the number of the post that it is about.
        kinds: For each record, its `Kind`.
        timestamps: For each record, its timestamp.
    """

    def __init__(self, address: str, topic: str, count: int, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        serials = np.arange(count)
        is_update = rng.random(count) < 0.1
        max_distances = np.where(rng.random(count) < 0.5, np.minimum(serials, 3000), serials)
        self.posts = np.where(is_update, serials - (rng.random(count) * max_distances).astype(int), serials)
        new_kinds = rng.choice(len(Kind), count, p=[0.845, 0.15, 0, 0, 0.005])
        self.kinds = np.where(is_update, rng.choice(len(Kind), count, p=[0.35, 0.35, 0.15, 0.15, 0]), new_kinds)
        skewed = int(time.time() * 1000) + rng.integers(-_MAX_CLOCK_SKEW_MS, _MAX_CLOCK_SKEW_MS, count)
        self.timestamps = np.where(rng.random(count) < 0.02, BACKFILL_TIMESTAMP_MS, skewed)
        self.count = count
        self.sent_count = 0
        self._topic = topic
        self._errors: list[object] = []
        options = {"bootstrap.servers": address, "enable.idempotence": True, "partitioner": "murmur2", "log_level": 0}
        options |= {"delivery.report.only.error": True, "on_delivery": lambda error, _: self._errors.append(error)}
        self._producer = Producer(options | {"linger.ms": 20, "batch.size": 100_000, "reconnect.backoff.max.ms": 500})

    def send(self, count: int | None = None) -> None:
        """Send the next `count` records, by default all that are left, and wait until the brokers have them."""
        end = self.count if count is None else min(self.count, self.sent_count + count)
        while self.sent_count < end:
            batch = slice(self.sent_count, min(end, self.sent_count + 50_000))  # Half of the producer's queue.
            columns = (column[batch].tolist() for column in (self.posts, self.kinds, self.timestamps))
            for serial, (post, kind, timestamp) in enumerate(zip(*columns, strict=True), self.sent_count):
                key, headers = b"%d" % (FIRST_ID + post), [(SERIAL_HEADER, b"%d" % serial)]
                value = _build_value(key, serial, kind)
                self._producer.produce(self._topic, value, key, timestamp=timestamp, headers=headers)
            if self._producer.flush(300) or self._errors:
                raise RuntimeError(f"the load was not delivered: {self._errors[:1]}")
            self.sent_count = batch.stop

    def get_last_serials(self) -> np.ndarray:
        """Return the serial number of each post's last usable record."""
        usable = np.flatnonzero(self.kinds != Kind.INVALID)
        last_serials = np.full(self.count, -1)
        np.maximum.at(last_serials, self.posts[usable], usable)
        return last_serials[last_serials >= 0]

    def close(self) -> None:
        self._producer.purge()
        self._producer.close()


def _build_value(key: bytes, serial: int, kind: int) -> bytes | None:
    """Every text has a unique name, hashtag and link."""
    if kind <= Kind.FRENCH:
        word = (b"%d" % (serial * 7919 + 100_000)).translate(_DIGITS_TO_LETTERS)
        text = (_FRENCH_TEMPLATE if kind else _ENGLISH_TEMPLATES[serial % 3]) % (word.title(), word[::-1], word)
        return b'{"id":%s,"serial":%d,"content":"%s"}' % (key, serial, text)
    if kind == Kind.DELETION:
        return b'{"id":%s,"deleted":true}' % key
    return None if kind == Kind.TOMBSTONE else b'{"id":%s,"serial":%d,"cont' % (key, serial)
