"""Creates and migrates the two indexes: the mentions index, and the hidden deletions index."""

import logging
import re
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

import orjson
from opensearchpy import AsyncOpenSearch

from mentionflow.errors import OpenSearchError, SettingsError
from mentionflow.kafka.links import AUTHOR_FIELDS, POST_FIELDS
from mentionflow.search.client import PermanentError, translate_errors

log = logging.getLogger(__name__)

TEMPLATE: dict[str, Any] = orjson.loads(files("mentionflow.search").joinpath("index-template.json").read_bytes())
INDEX_SETTINGS: dict[str, Any] = TEMPLATE["template"]["settings"]
MAPPINGS: dict[str, Any] = TEMPLATE["template"]["mappings"]
MAPPING_VERSION: int = MAPPINGS["_meta"]["mentionflow"]

_DELETIONS_MAPPINGS = {
    "_meta": MAPPINGS["_meta"],
    "dynamic": False,
    "properties": {name: MAPPINGS["properties"][name] for name in (*AUTHOR_FIELDS, *POST_FIELDS, "created_at")},
}
_REPLICAS_SETTING = "index.auto_expand_replicas"
_DEFAULT_REPLICAS = {_REPLICAS_SETTING: "0-1"}
_ZONE_COUNT_PATTERN = re.compile(r"multiple of total awareness attributes \[(\d+)\]")

type IndexSettings = dict[str, Any]


def validate_index_name(index: str) -> str:
    """Return `index` if it is valid. The rule is stricter than OpenSearch's, to exclude patterns, lists and paths.

    Raises:
        SettingsError: The name is invalid.
    """
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,239}", index):
        raise SettingsError(
            f"invalid index name {index!r} (--index): expected 1-240 characters of [a-z0-9._-], "
            "starting with a letter or digit"
        )
    return index


def get_deletions_index(index: str) -> str:
    """Return the name of the deletions index that belongs to the mentions index `index`."""
    return f"{index}.deletions"


async def prepare_indexes(client: AsyncOpenSearch, index: str) -> None:
    """Create the indexes that are missing, and add new fields to an older mapping. Existing templates are kept.

    Raises:
        OpenSearchError: A request failed, or `index` is an alias, a data stream or an index with a foreign mapping.
    """
    if not await _migrate_index(client, index, MAPPINGS):
        has_template = await _install_template(client, index)
        await _create_index(client, index, INDEX_SETTINGS, MAPPINGS, {} if has_template else _DEFAULT_REPLICAS)
    deletions_index = get_deletions_index(index)
    if not await _migrate_index(client, deletions_index, _DELETIONS_MAPPINGS):
        await _create_index(client, deletions_index, {"index.hidden": True}, _DELETIONS_MAPPINGS, _DEFAULT_REPLICAS)


async def _migrate_index(client: AsyncOpenSearch, index: str, mappings: dict[str, Any]) -> bool:
    """Bring the mapping of `index` to `MAPPING_VERSION`. Return False if the index does not exist."""
    try:
        with translate_errors(client):
            response = await client.indices.get_mapping(index=index)
    except PermanentError as error:
        if error.error_type == "index_not_found_exception":
            return False
        raise
    # Even an alias of one index can be rolled over later, and deletes then reach only its new write index.
    if list(response) != [index]:
        raise OpenSearchError(
            f"{index} is an alias or a data stream (of {', '.join(sorted(response))}). After a rollover, edits and "
            "deletions would miss the documents in its older indexes. Set --index to the name of a concrete index."
        )
    current_mappings = response[index]["mappings"]
    version = current_mappings.get("_meta", {}).get("mentionflow")
    if version not in range(1, MAPPING_VERSION + 1):
        raise OpenSearchError(
            f"the index {index} was not created from a supported template: its _meta.mentionflow is {version!r}, "
            f"expected 1 to {MAPPING_VERSION}. Choose another --index, or delete this one."
        )
    if version < MAPPING_VERSION:
        body = {
            "_meta": current_mappings["_meta"] | mappings["_meta"],
            "properties": _find_missing_fields(mappings, current_mappings),
        }
        with translate_errors(client):
            await client.indices.put_mapping(index=index, body=body)
        log.info("Migrated the mapping of %s from version %d to %d", index, version, MAPPING_VERSION)
    return True


def _find_missing_fields(required: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return the properties of `required` that `current` lacks, so that a customized field is never redefined."""
    missing: dict[str, Any] = {}
    for name, field in required.get("properties", {}).items():
        if name not in current.get("properties", {}):
            missing[name] = field
        elif properties := _find_missing_fields(field, current["properties"][name]):
            missing[name] = field | {"properties": properties}
    return missing


async def _install_template(client: AsyncOpenSearch, index: str) -> bool:
    """Install the template, which shapes the index if a write recreates it. Return whether the template exists."""

    def put_template(replicas: IndexSettings) -> Awaitable[Any]:
        template = {"settings": INDEX_SETTINGS | replicas, "mappings": MAPPINGS}
        body = TEMPLATE | {"index_patterns": [index], "template": template}
        return client.indices.put_index_template(name=index, body=body, create=True)  # type: ignore[no-any-return]

    try:
        await _send_with_replicas(client, put_template, _DEFAULT_REPLICAS)
    except PermanentError as error:
        log.info("Continuing without installing the index template: %s", error)
        return "already exists" in str(error)
    return True


async def _create_index(
    client: AsyncOpenSearch, index: str, settings: IndexSettings, mappings: dict[str, Any], replicas: IndexSettings
) -> None:
    def create(replicas: IndexSettings) -> Awaitable[Any]:
        body = {"settings": settings | replicas, "mappings": mappings}
        return client.indices.create(index=index, body=body)  # type: ignore[no-any-return]

    try:
        await _send_with_replicas(client, create, replicas)
        log.info("Created the index %s", index)
    except PermanentError as error:
        if error.error_type != "resource_already_exists_exception":  # Indexers that start together race to create it.
            raise


async def _send_with_replicas(
    client: AsyncOpenSearch, send: Callable[[IndexSettings], Awaitable[Any]], replicas: IndexSettings
) -> None:
    """Call `send(replicas)`. If a zone-balanced cluster rejects that replica count, ask for one copy per zone."""
    try:
        with translate_errors(client):
            await send(replicas)
    except OpenSearchError as error:
        # Reading the zone count from the cluster settings instead would require a cluster-wide permission.
        if not (match := _ZONE_COUNT_PATTERN.search(str(error))):
            raise
        with translate_errors(client):
            await send({_REPLICAS_SETTING: f"0-{int(match[1]) - 1}"})
