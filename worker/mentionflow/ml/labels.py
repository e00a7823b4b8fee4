"""Label sets: Universal POS tags, and entity types in the BIO scheme."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from mentionflow.errors import SettingsError
from mentionflow.ml.decoding import FORBIDDEN_SCORE, ScoreArray

OUTSIDE_LABEL = "O"
UNIVERSAL_POS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM"),
    *("PART", "PRON", "PROPN", "PUNCT", "SCONJ", "SYM", "VERB", "X"),
)
# Maps the lowercase entity types of common corpora and models to the built-in types.
DEFAULT_LABEL_MAP = {
    **dict.fromkeys(["per", "person"], "person"),
    **dict.fromkeys(["org", "organization", "corp", "corporation", "company"], "company"),
    **dict.fromkeys(["loc", "gpe", "geo-loc", "location"], "location"),
    **dict.fromkeys(["fac", "facility"], "facility"),
    **dict.fromkeys(["prod", "product"], "product"),
    **dict.fromkeys(["movie", "tvshow", "musicartist", "creative-work", "creative_work", "work_of_art"], "media"),
    **dict.fromkeys(["sportsteam"], "sports_team"),
    **dict.fromkeys(["misc", "event", "group", "work"], "other"),
}


def build_bio_labels(entity_types: Iterable[str]) -> list[str]:
    """Return `O`, then the `B-` and `I-` label of each type. So a label starts an entity if its index is odd."""
    return [OUTSIDE_LABEL, *(f"{prefix}-{entity_type}" for entity_type in entity_types for prefix in "BI")]


def get_entity_types(labels: Sequence[str]) -> list[str]:
    """Return the entity types of `labels`. This is the inverse of `build_bio_labels`."""
    return [label[2:] for label in labels[1::2]]


def convert_tags_to_spans(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yield each entity's start token, exclusive end token and type. `tags` may be BIO, IOB1, BIOES or BILOU."""
    start_token, current_type = 0, ""
    for index, tag in enumerate([*tags, OUTSIDE_LABEL]):
        prefix, _, entity_type = tag.partition("-")
        if entity_type != current_type or prefix in ("B", "S", "U"):
            if current_type:
                yield start_token, index, current_type
            start_token, current_type = index, entity_type


def build_bio_constraints(label_count: int) -> ScoreArray:
    """Return transition scores that are 0 where BIO allows a transition, and `FORBIDDEN_SCORE` elsewhere.

    An `I-` label may follow only the `B-` or `I-` label of the same type.
    """
    transitions = np.zeros((label_count, label_count), np.float32)
    for inside_label in range(2, label_count, 2):
        transitions[:, inside_label] = FORBIDDEN_SCORE
        transitions[inside_label - 1 : inside_label + 1, inside_label] = 0
    return transitions


def parse_label_map(value: str, flag: str) -> dict[str, str]:
    """Parse a value such as `ORG=company,MISC=O` into a label map with lowercase keys.

    Args:
        value: Comma-separated `LABEL=type` pairs.
        flag: The option that `value` came from, for the error message.

    Raises:
        SettingsError: A pair is malformed.
    """
    label_map = {}
    for pair in filter(str.strip, value.split(",")):
        if not (match := re.fullmatch(r"\s*([^=\s]+)\s*=\s*(\S+)\s*", pair)):
            raise SettingsError(f"{flag}: {pair!r} should be LABEL=type, as in ORG=company,MISC=O.")
        label_map[match[1].lower()] = match[2]
    return label_map


def map_entity_types(
    source_types: Iterable[str], target_types: Sequence[str], label_map: Mapping[str, str]
) -> dict[str, str]:
    """Map each of `source_types` to its equivalent, or to itself if it has none.

    Args:
        source_types: The types of a corpus or of another model.
        target_types: The types to map to, by case-insensitive name or else through `DEFAULT_LABEL_MAP`.
        label_map: Explicit mappings with lowercase keys, which take precedence.
    """
    defaults = {source: target for source, target in DEFAULT_LABEL_MAP.items() if target in target_types}
    combined_map = defaults | {target.lower(): target for target in target_types} | dict(label_map)
    return {source: combined_map.get(source.lower(), source) for source in source_types}
