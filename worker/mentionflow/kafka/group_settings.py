"""The workers' enrichment settings, recorded in Kafka so that `reprocess` and `replay` use the same ones.

Each worker writes them as the metadata of its committed offsets, which needs no topic and no further permission.
"""

import hashlib
import logging
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
from kafka import KafkaAdminClient, errors
from pydantic import BaseModel, ValidationError

from mentionflow.errors import SettingsError
from mentionflow.kafka.clients import connect
from mentionflow.settings import EnrichmentSettings, Settings

log = logging.getLogger(__name__)

RECORDED_SETTINGS = (
    *(name for name in EnrichmentSettings.model_fields if name != "processes"),
    "catalog_topic",
    "feedback_topic",
)
"""The settings that determine a worker's output."""

# These name code to import or a model to download, so they are compared but never taken from the cluster.
_NEVER_ADOPTED = ("stages", "accurate")
# Half of Kafka's default offset.metadata.max.bytes. A larger commit would be rejected.
_MAX_METADATA_BYTES = 2048


class SettingsSnapshot(BaseModel):
    """One worker's recorded settings.

    Attributes:
        digests: A hash of each setting that has a value. For a file or a model directory it covers the content, so
            that copies on different hosts are equal.
        values: The values, with absolute paths. Empty if they did not fit into the metadata.
    """

    digests: dict[str, str]
    values: dict[str, Any] = {}

    @classmethod
    def from_settings(cls, settings: Settings) -> SettingsSnapshot:
        """Record `settings`, reading the files that they name."""
        values = {name: value for name in RECORDED_SETTINGS if (value := getattr(settings, name)) not in (None, ())}
        return cls(
            digests={name: _compute_digest(value) for name, value in values.items()},
            values={
                name: str(value.absolute()) if isinstance(value, Path) else value for name, value in values.items()
            },
        )

    def encode(self) -> str:
        """Return the offset metadata."""
        # A path that is not valid UTF-8 cannot be serialized.
        with suppress(orjson.JSONEncodeError):
            if len(metadata := orjson.dumps({"digests": self.digests, "values": self.values})) <= _MAX_METADATA_BYTES:
                return metadata.decode()
        return orjson.dumps({"digests": self.digests}).decode()


def read_worker_snapshots(settings: Settings) -> list[SettingsSnapshot]:
    """Return the settings recorded with the consumer group's offset for each input partition that has them."""
    group = settings.consumer_group
    with connect(KafkaAdminClient, settings) as admin:
        try:
            offsets = admin.list_group_offsets(group)[group]
        except errors.GroupAuthorizationFailedError:
            log.warning("Cannot read the workers' settings: this user may not describe the group %s", group)
            return []
    snapshots = []
    for partition, committed in offsets.items():
        if partition.topic == settings.input_topic:
            with suppress(ValidationError):  # Committed by release 0.1.0, or by an administration tool.
                snapshots.append(SettingsSnapshot.model_validate_json(committed.metadata or ""))
    return snapshots


def adopt_worker_settings(
    settings: Settings, snapshots: Sequence[SettingsSnapshot], names: Collection[str] = RECORDED_SETTINGS
) -> Settings:
    """Return `settings` with the workers' value for each of `names` that the user did not set.

    A setting is left alone if the workers disagree on it, or if its file is missing or different on this host.
    """
    adopted = {}
    for name in names:
        digests = {snapshot.digests.get(name) for snapshot in snapshots}
        if name in settings.model_fields_set or name in _NEVER_ADOPTED or len(digests) != 1:
            continue
        for snapshot in snapshots:
            if name in snapshot.values:
                with suppress(SettingsError):  # The value is from another release. The mismatch is reported later.
                    value = getattr(Settings.from_settings(settings, **{name: snapshot.values[name]}), name)
                    if _compute_digest(value) in digests:
                        adopted[name] = value
                        break
    if changed := [_format_flag(name, value) for name, value in adopted.items() if value != getattr(settings, name)]:
        log.info("Using the workers' settings: %s", " ".join(changed))
    return Settings.from_settings(settings, **adopted)


def find_mismatches(settings: Settings, snapshots: Sequence[SettingsSnapshot]) -> list[str]:
    """Return a description of each recorded setting in which `settings` differs from any worker's."""
    local = SettingsSnapshot.from_settings(settings)
    mismatches: dict[str, str] = {}
    for snapshot in snapshots:
        for name in dict.fromkeys([*local.digests, *snapshot.digests]):
            if local.digests.get(name) != snapshot.digests.get(name):
                expected, actual = _describe_setting(snapshot, name), _describe_setting(local, name)
                actual = "a file with other content" if actual == expected else actual
                mismatches[name] = f"the workers use {expected}, and this command {actual}"
    return list(mismatches.values())


def _describe_setting(snapshot: SettingsSnapshot, name: str) -> str:
    if name not in snapshot.digests:
        return f"no {_format_flag(name)}"
    return _format_flag(name, snapshot.values[name]) if name in snapshot.values else f"another {_format_flag(name)}"


def _format_flag(name: str, value: object = None) -> str:
    text = ",".join(map(str, value)) if isinstance(value, (list, tuple)) else value
    flag = f"--{name.replace('_', '-')}" + ("" if value is None else f" {text}")
    return flag if flag.isprintable() else repr(flag)


def _compute_digest(value: object) -> str:
    if not isinstance(value, Path):
        return hashlib.sha256(orjson.dumps(value, default=str)).hexdigest()[:16]
    path = value / "model.json" if value.is_dir() else value  # The manifest has the checksum of each file.
    if path.is_file():  # Reading a pipe would consume it.
        with suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return secrets.token_hex(8)  # Unknown content is equal to no other.
