"""Renders records on a terminal. A mention's data is never interpreted as markup or as escape sequences."""

import sys
from collections.abc import Iterable

from rich.text import Text

from mentionflow.mention import Record, create_mention, dump_json

_ENTITY_COLORS = {
    "company": "cyan",
    "product": "green",
    "person": "magenta",
    "location": "yellow",
    "facility": "blue",
    "media": "red",
    "sports_team": "bright_blue",
    "job_title": "bright_magenta",
}
_CONTROL_CHARACTERS = [*range(0x20), *range(0x7F, 0xA0)]
_BIDI_CONTROLS = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_REPLACEMENTS = dict.fromkeys([*_CONTROL_CHARACTERS, *_BIDI_CONTROLS, 0x2028, 0x2029], " ")


def strip_control_characters(value: object) -> str:
    """Return `str(value)` with a space for each control character, so that offsets are unchanged."""
    return str(value).translate(_REPLACEMENTS)


def print_records(records: Iterable[Record]) -> None:
    """Write JSON Lines to standard output."""
    is_terminal = sys.stdout.isatty()
    for line in map(dump_json, records):
        output = strip_control_characters(line.decode()).encode() if is_terminal else line
        sys.stdout.buffer.write(output + b"\n")
    sys.stdout.buffer.flush()


def render_record(record: Record) -> Text:
    """Render an enriched, filtered or deleted record: its texts with colored entities, and their normalized forms."""
    heading = Text.assemble((strip_control_characters(record["id"]), "bold"))
    if record.get("deleted") is True:
        return heading.append("  deleted", "dim")
    enrichment = record["enrichment"]
    language = enrichment["language"]
    labels = [f"{language['code']} {language['confidence']:.2f}"]
    if enrichment["status"] == "filtered":
        labels.append("filtered")
    if enrichment["repost"]:
        labels.append("repost")
    lines = [heading.append(strip_control_characters("  " + ", ".join(labels)), "dim")]
    for field, text in create_mention(record).fields.items():
        entities = [entity for entity in enrichment["entities"] if entity["field"] == field]
        lines.append(_highlight_entities(text, entities))
        normalized = enrichment["normalized"].get(field, text)
        if normalized != text:
            lines.append(Text(f"= {strip_control_characters(normalized)}", "dim"))
    return Text("\n  ").join(lines)


def render_pos_tags(record: Record) -> Text:
    """Render an enriched record's tokens as word/TAG."""
    line = Text(" ")
    for token in record["enrichment"]["tokens"]:
        line.append(f" {strip_control_characters(token['text'])}")
        line.append(f"/{strip_control_characters(token['pos'])}", "dim")
    return line


def _highlight_entities(text: str, entities: list[Record]) -> Text:
    """Bracket each entity with its type, so that the line is also readable without color."""
    line = Text()
    offset = 0
    for entity in entities:
        color = _ENTITY_COLORS.get(entity["type"], "default")
        line.append(strip_control_characters(text[offset : entity["start"]]))
        line.append(f"[{strip_control_characters(entity['text'])}", f"bold {color}")
        line.append(f" {strip_control_characters(entity['type']).upper()}]", color)
        offset = entity["end"]
    return line.append(strip_control_characters(text[offset:]))
