"""The commands that use the search index: `index`, `search` and `delete`."""

import asyncio
import sys
from datetime import datetime
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from mentionflow.cli.display import print_records, render_record, strip_control_characters
from mentionflow.cli.options import CONNECTION, MONITORING, SEARCH, TIME_HELP, parse_time, with_settings
from mentionflow.errors import KafkaClientError, SettingsError
from mentionflow.kafka.links import MAX_LINK_LENGTH
from mentionflow.kafka.producer import open_sender
from mentionflow.linking.catalog import BUILT_IN_TYPES, normalize_entity_type
from mentionflow.mention import dump_json, make_account_deletion, make_deletion, replace_surrogates
from mentionflow.observability.logging import logging_context
from mentionflow.search.documents import VERSION_FIELD
from mentionflow.search.indexer import check_input_topic, run_indexer
from mentionflow.search.queries import MAX_RESULTS, EntityCount, SearchFilter, find_mentions, rank_entities
from mentionflow.settings import Settings

_TOPICS = (
    "namespace",
    "input_topic",
    "output_topic",
    "filtered_topic",
    "dead_letter_topic",
    "create_topics",
    "partitions",
)


@with_settings(*CONNECTION, *_TOPICS, "session_timeout_ms", *MONITORING, *SEARCH)
def index(settings: Settings) -> None:
    """Index the enriched topic into OpenSearch until SIGTERM or Ctrl-C. Start more indexers to share the load."""
    with logging_context(settings):
        run_indexer(settings)


@with_settings("namespace", *(name for name in SEARCH if name != "index_group"))
def search(
    settings: Settings,
    words: Annotated[
        list[str] | None, typer.Argument(help="Words that must all occur, as written or normalized.")
    ] = None,
    entity: Annotated[str | None, typer.Option(metavar="NAME", help="An entity's name, case-insensitive.")] = None,
    entity_type: Annotated[str | None, typer.Option("--type", help="The entity's type, such as company.")] = None,
    entity_id: Annotated[str | None, typer.Option("--id", help="The entity's ID in the catalog.")] = None,
    annotations: Annotated[
        list[str] | None,
        typer.Option("--annotation", metavar="KEY=VALUE", help="A user stage's annotation. Can be repeated."),
    ] = None,
    since: Annotated[datetime | None, typer.Option(parser=parse_time, metavar="TIME", help=TIME_HELP)] = None,
    until: Annotated[
        datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="The end of the period, exclusive.")
    ] = None,
    top: Annotated[bool, typer.Option("--top", help="Rank the entities of the matching mentions.")] = False,
    count: Annotated[int, typer.Option("--count", "-n", min=1, max=MAX_RESULTS, help="The number of results.")] = 20,
    json: Annotated[bool, typer.Option("--json", help="Write JSON Lines even on a terminal.")] = False,
) -> None:
    """Find mentions by words and by entity, newest first: in colour on a terminal, otherwise as JSON Lines."""
    if since and until and since >= until:
        raise SettingsError("--since must be earlier than --until")
    search_filter = SearchFilter(
        words=replace_surrogates(" ".join(words or ())),
        entity_name=replace_surrogates(entity),
        entity_type=replace_surrogates(entity_type and normalize_entity_type(entity_type)),
        entity_id=replace_surrogates(entity_id),
        since=since,
        until=until,
        annotations=tuple(map(_parse_annotation, replace_surrogates(annotations or []))),
    )
    console = Console(soft_wrap=True)
    as_json = json or not console.is_terminal
    if top:
        entity_counts = asyncio.run(rank_entities(settings, search_filter, count))
        if not entity_counts:
            _print_no_results(search_filter)
        elif as_json:
            print_records(entity_count._asdict() for entity_count in entity_counts)
        else:
            console.print(_build_table(entity_counts))
        return
    total_count, mentions = asyncio.run(find_mentions(settings, search_filter, count))
    if not mentions:
        _print_no_results(search_filter)
        return
    for mention in mentions:
        mention.pop(VERSION_FIELD, None)
    if as_json:
        print_records(mentions)
    else:
        for mention in mentions:
            console.print(Text(strip_control_characters(mention.get("@timestamp", "")), "dim"), render_record(mention))
    print(f"Showing {len(mentions):,} of {total_count:,}", file=sys.stderr)


def _parse_annotation(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not key or not separator:
        raise SettingsError(f"invalid --annotation {text!r}: expected KEY=VALUE, such as profanity=true")
    return key, value


def _print_no_results(search_filter: SearchFilter) -> None:
    hints = ["Nothing found"]
    if search_filter.since or search_filter.until:
        hints.append("--since and --until refer to a mention's created_at, not to the time when it was sent")
    if search_filter.entity_type and search_filter.entity_type not in BUILT_IN_TYPES:
        hints.append(f"The built-in types are {', '.join(BUILT_IN_TYPES)}")
    if search_filter.entity_id:
        hints.append("--id takes an exact catalog ID, and --entity takes a name")
    print(". ".join(hints), file=sys.stderr)


def _build_table(entity_counts: list[EntityCount]) -> Table:
    table = Table("entity", "type", Column("posts", justify="right"), Column("distinct", justify="right"), box=None)
    for name, entity_type, post_count, distinct_count in entity_counts:
        table.add_row(
            Text(strip_control_characters(name)),
            Text(strip_control_characters(entity_type)),
            f"{post_count:,}",
            f"{distinct_count:,}",
        )
    return table


@with_settings(*CONNECTION, "namespace", "input_topic")
def delete(
    settings: Settings,
    mention_ids: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="ID", help="A mention's full ID, such as twitter:400. Can be repeated."),
    ] = None,
    authors: Annotated[
        list[str] | None,
        typer.Option(
            "--author",
            metavar="AUTHOR",
            help="An author_id such as twitter:7, or an exact author name, which matches in every source. "
            "Can be repeated.",
        ),
    ] = None,
) -> None:
    """Delete mentions, with their reposts, from both output topics and the index.

    The deletions are written to the input topic, and take effect once a worker and an indexer have read them.
    """
    mention_ids, authors = mention_ids or [], authors or []
    if not mention_ids and not authors:
        raise SettingsError("nothing to delete: give --id or --author")
    if not all(mention_ids):
        raise SettingsError("--id must not be empty")
    if not all(0 < len(author) <= MAX_LINK_LENGTH for author in authors):
        raise SettingsError(f"--author must have 1 to {MAX_LINK_LENGTH} characters")
    deletions = replace_surrogates([*map(make_deletion, mention_ids), *map(make_account_deletion, authors)])
    with open_sender(settings, settings.input_topic, check_input_topic(settings)) as send:
        errors = send([(deletion["id"], dump_json(deletion)) for deletion in deletions])
    print(f"Deletions sent to {settings.input_topic}: {errors.count(None):,}", file=sys.stderr)
    for deletion, error in zip(deletions, errors, strict=True):
        if error:
            raise KafkaClientError(f"the deletion of {deletion['id']!r:.60} was not sent: {error}")
