"""The commands that update the entity linking of running workers: `catalog` and `feedback`."""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from mentionflow import Enricher
from mentionflow.cli.display import print_records, strip_control_characters
from mentionflow.cli.options import CONNECTION, ENRICHMENT, INPUT, with_settings
from mentionflow.cli.run_summary import read_mentions
from mentionflow.errors import InputFileError, SettingsError
from mentionflow.io.files import FILE_HELP
from mentionflow.kafka.changelog import ChangelogTopic, get_catalog_topic, get_feedback_topic
from mentionflow.linking.catalog import (
    BUILT_IN_TYPES,
    COMMENT_COLUMN_PREFIX,
    CatalogEntry,
    find_alias_conflicts,
    parse_entry,
)
from mentionflow.linking.corrections import Correction, CorrectionSpan, parse_correction
from mentionflow.linking.loading import FORMULA_PREFIXES, read_catalog, read_corrections
from mentionflow.linking.store import ItemStore, StoreItem
from mentionflow.linking.suggestions import suggest_entries
from mentionflow.mention import Record, replace_surrogates
from mentionflow.pipeline import Pipeline, StageFailure
from mentionflow.settings import EnrichmentSettings, Settings
from mentionflow.text.cleaning import compute_fingerprint

_UPDATE_SETTINGS = (*CONNECTION, "namespace", "catalog_topic", "create_topics", "catalog")
_ENTRY_PANEL = "Single entry (instead of FILE)"
# The last two are comment columns. As attributes, they would copy one user's post into every linked entity.
_SUGGESTION_COLUMNS = (
    *("id", "name", "type", "aliases", "context"),
    *(f"{COMMENT_COLUMN_PREFIX}posts", f"{COMMENT_COLUMN_PREFIX}example"),
)

_CORRECTION_PANEL = "Single correction (instead of FILE)"


catalog = typer.Typer(no_args_is_help=True, help="Update or list the catalog of running workers, or suggest entries.")


@catalog.command("push")
@with_settings(*_UPDATE_SETTINGS)
def push_entries(
    settings: Settings,
    file: Annotated[Path | None, typer.Argument(help="A CSV or JSON Lines file, or - for standard input.")] = None,
    entry_id: Annotated[str | None, typer.Option("--id", help="The entry's id.", rich_help_panel=_ENTRY_PANEL)] = None,
    name: Annotated[str | None, typer.Option(help="The canonical name.", rich_help_panel=_ENTRY_PANEL)] = None,
    entity_type: Annotated[
        str | None, typer.Option("--type", help="The entity type, such as company.", rich_help_panel=_ENTRY_PANEL)
    ] = None,
    aliases: Annotated[
        str | None, typer.Option(help="Other names and handles, separated by |.", rich_help_panel=_ENTRY_PANEL)
    ] = None,
    context: Annotated[
        str | None, typer.Option(help="Context words, separated by |.", rich_help_panel=_ENTRY_PANEL)
    ] = None,
) -> None:
    """Add entries, or replace those with the same id. If any entry is invalid, none is sent."""
    record = {"id": entry_id, "name": name, "type": entity_type, "aliases": aliases, "context": context}
    if bool(file) == any(record.values()):
        raise SettingsError("specify either FILE, or --id, --name and --type")
    try:
        entries = {entry.id: entry for entry in (read_catalog(file) if file else [parse_entry(record)])}
    except ValueError as error:
        raise SettingsError(f"invalid entry: {error}") from None
    topic = get_catalog_topic(settings)
    topic.prepare_topic()
    unchanged = [entry for entry in _read_current_items(topic, _read_catalog_file(settings)) if entry.id not in entries]
    for entry, conflicting_name, existing_entry in find_alias_conflicts([*unchanged, *entries.values()]):
        if entry.id in entries:
            raise (InputFileError if file else SettingsError)(
                f"the name {conflicting_name!r} of entry {entry.id!r} conflicts with entry {existing_entry.id!r}: "
                "update or remove that entry first"
            )
    topic.send_changes(entries)
    _print_send_summary(f"Pushed {len(entries):,} to {topic.name}", (entry.type for entry in entries.values()))


@catalog.command("remove")
@with_settings(*_UPDATE_SETTINGS)
def remove_entries(
    settings: Settings, ids: Annotated[list[str], typer.Argument(help="The ids of the entries.")]
) -> None:
    """Remove entries, including those that workers loaded from their --catalog file."""
    _remove_items(get_catalog_topic(settings), ids, _read_catalog_file(settings))


@catalog.command("list")
@with_settings(*CONNECTION, "namespace", "catalog_topic", "catalog")
def list_entries(settings: Settings) -> None:
    """Print the topic's entries as JSON Lines. With --catalog, print the entries of a worker with that file."""
    entries = _read_current_items(get_catalog_topic(settings), _read_catalog_file(settings))
    print_records(entry.to_record() for entry in entries)


@catalog.command("suggest")
@with_settings(*INPUT, *(name for name in ENRICHMENT if name != "stages"))
def print_suggestions(
    settings: EnrichmentSettings,
    file: Annotated[Path, typer.Argument(help=FILE_HELP)],
    min_post_count: Annotated[
        int, typer.Option("--at-least", min=1, help="The minimum number of distinct posts that contain a name.")
    ] = 3,
    max_row_count: Annotated[int, typer.Option("--top", min=1, help="The maximum number of suggestions.")] = 100,
) -> None:
    """Print the frequent companies, products and handles that the catalog lacks, as a CSV catalog."""
    pipeline = Pipeline(EnrichmentSettings.from_settings(settings, stages=()))
    records = (
        result
        for mentions in read_mentions(file, settings)
        for result in pipeline.process(mentions)
        if not isinstance(result, StageFailure)
    )
    suggestions = suggest_entries(records, pipeline.linking_state.catalog, min_post_count)[:max_row_count]
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_SUGGESTION_COLUMNS)
    for entry_id, name, entity_type, aliases, post_count, example in suggestions:
        writer.writerow(map(_escape_cell, (entry_id, name, entity_type, aliases, "", post_count, example)))
    if not suggestions:
        print(f"No new name occurs in {min_post_count} or more distinct posts (see --at-least)", file=sys.stderr)


@with_settings(*CONNECTION, "namespace", "feedback_topic", "create_topics", "corrections", "languages", "model")
def feedback(
    settings: Settings,
    file: Annotated[
        Path | None, typer.Argument(help="A JSON Lines file of corrected mentions, or - for standard input.")
    ] = None,
    text: Annotated[str | None, typer.Option(help="The mention's text.", rich_help_panel=_CORRECTION_PANEL)] = None,
    entities: Annotated[
        list[str] | None,
        typer.Option(
            "--entity",
            metavar="NAME=TYPE",
            help="An entity in the text. Repeatable.",
            rich_help_panel=_CORRECTION_PANEL,
        ),
    ] = None,
    rejected_texts: Annotated[
        list[str] | None,
        typer.Option(
            "--wrong",
            metavar="WORDS",
            help="A span that is not an entity. Repeatable.",
            rich_help_panel=_CORRECTION_PANEL,
        ),
    ] = None,
    correction_id: Annotated[
        str | None,
        typer.Option(
            "--id", help="The id. By default a hash of the text and its spans.", rich_help_panel=_CORRECTION_PANEL
        ),
    ] = None,
    withdrawn_ids: Annotated[
        list[str] | None, typer.Option("--withdraw", metavar="ID", help="Withdraw this correction. Repeatable.")
    ] = None,
    list_corrections: Annotated[
        bool, typer.Option("--list", help="Print the corrections in the format of --corrections.")
    ] = False,
    export: Annotated[bool, typer.Option("--export", help="Print the corrections as training data.")] = False,
) -> None:
    """Send corrections, which all workers apply immediately. If any correction is invalid, none is sent."""
    action_count = sum(map(bool, (file, text, withdrawn_ids, list_corrections, export)))
    if action_count != 1 or (not text and (entities or rejected_texts or correction_id)):
        raise SettingsError(
            "specify exactly one of: FILE, --text with --entity or --wrong, --withdraw, --list, --export"
        )
    topic = get_feedback_topic(settings)
    initial_items = read_corrections(settings.corrections) if settings.corrections else []
    if withdrawn_ids:
        _remove_items(topic, withdrawn_ids, initial_items)
    elif list_corrections:
        print_records(correction.to_record() for correction in _read_current_items(topic, initial_items))
    elif export:
        print_records(_iter_training_records(_read_current_items(topic, initial_items), settings))
    else:
        if file:
            corrections = read_corrections(file)
            description = f"{len(corrections):,}"
        else:
            corrections = [_build_correction(text or "", entities or [], rejected_texts or [], correction_id)]
            description = f"the correction {corrections[0].id!r}"
        topic.send_changes({correction.id: correction for correction in corrections})
        entity_types = (span.type for correction in corrections for span in correction.entities)
        _print_send_summary(f"Sent {description} to {topic.name}", entity_types)


def _read_current_items[Item: StoreItem](topic: ChangelogTopic[Item], initial_items: Iterable[Item]) -> list[Item]:
    """Return the items, sorted by id, of a worker that loads `initial_items` from a file and then reads `topic`."""
    store = ItemStore(initial_items)
    if invalid_count := topic.read_into(store):
        print(f"Skipped {invalid_count:,} invalid records of {topic.name}, as workers do", file=sys.stderr)
    return [store.items[item_id] for item_id in sorted(store.items)]


def _remove_items[Item: StoreItem](
    topic: ChangelogTopic[Item], ids: Sequence[str], initial_items: Iterable[Item]
) -> None:
    """Send a removal record for each id, including unknown ids, which may be in a file that only the workers have.

    Raises:
        SettingsError: An id is blank. Nothing is sent.
    """
    if not all(ids := [item_id.strip() for item_id in ids]):
        raise SettingsError("an id must not be blank")
    topic.prepare_topic()
    current_ids = {item.id for item in _read_current_items(topic, initial_items)}
    topic.send_changes(dict.fromkeys(ids))
    for item_id in ids:
        if item_id in current_ids:
            print(f"Removed {item_id!r} from {topic.name}", file=sys.stderr)
        else:
            print(f"{item_id!r} is not in {topic.name}. Workers that have it in a file remove it", file=sys.stderr)


def _print_send_summary(summary: str, entity_types: Iterable[str]) -> None:
    """Print `summary`, and list any custom `entity_types`: they are valid but often mistakes, such as `brand`."""
    print(f"{summary}. To update earlier mentions, run `mentionflow reprocess --since TIME`", file=sys.stderr)
    if custom_types := sorted(set(entity_types).difference(BUILT_IN_TYPES)):
        type_list = ", ".join(map(repr, custom_types))
        print(f"Custom entity types: {type_list:.200}. Built-in types: {', '.join(BUILT_IN_TYPES)}", file=sys.stderr)


def _read_catalog_file(settings: Settings) -> list[CatalogEntry]:
    return read_catalog(settings.catalog) if settings.catalog else []


def _escape_cell(value: object) -> str:
    """Prevent formula injection. Semicolons are replaced because some spreadsheets treat them as delimiters."""
    text = strip_control_characters(value).replace(";", ",").strip()
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text


def _build_correction(
    text: str, entity_flags: Sequence[str], rejected_texts: Sequence[str], correction_id: str | None
) -> Correction:
    """Build a partial correction from the values of `--text`, `--entity`, `--wrong` and `--id`."""
    if not (entity_flags or rejected_texts):
        raise SettingsError("--text requires --entity NAME=TYPE or --wrong WORDS")
    entities = []
    for flag in entity_flags:
        name, _, entity_type = flag.rpartition("=")
        if not (name and entity_type):
            raise SettingsError(f"invalid --entity {flag!r}: expected NAME=TYPE, such as Zolpirex=product")
        entities.append({"text": name, "type": entity_type})
    # The id covers the spans, so a second correction of a text replaces the first only if it has the same spans.
    span_texts = sorted(map(str.casefold, (*(entity["text"] for entity in entities), *rejected_texts)))
    correction_id = correction_id or compute_fingerprint(replace_surrogates(" | ".join([text, *span_texts])))
    record = {"id": correction_id, "content": text, "entities": entities, "wrong": [*rejected_texts], "partial": True}
    try:
        return parse_correction(record)
    except ValueError as error:
        raise SettingsError(f"invalid correction: {error}") from None


def _iter_training_records(corrections: Sequence[Correction], settings: Settings) -> Iterator[Record]:
    """Complete partial corrections with predicted entities, since training treats unlabeled tokens as negatives."""
    mentions = [{"id": item.id, "content": item.content} for item in corrections if item.is_partial]
    overrides = {"corrections": None, "format": "mentionflow", "fields": None, "stages": ()}
    enriched = iter(Enricher(settings, **overrides).enrich(mentions) if mentions else ())
    for correction in corrections:
        spans = list(correction.entities)
        for entity in next(enriched)["enrichment"]["entities"] if correction.is_partial else ():
            labeled_spans = (*spans, *correction.rejected_spans)
            if all(end <= entity["start"] or entity["end"] <= start for start, end, _ in labeled_spans):
                spans.append(CorrectionSpan(entity["start"], entity["end"], entity["type"]))
        yield Correction(correction.id, correction.content, tuple(sorted(spans))).to_record()
