import json

import pytest

from mentionflow import Enricher


@pytest.fixture(scope="session")
def get_entities():
    """A function that returns one text's entities or, given `keys`, a tuple of those values for each."""

    def get_entities(enricher, text, *keys, source=None):
        (record,) = enricher.enrich([{"id": 1, "content": text}])
        entities = [entity for entity in record["enrichment"]["entities"] if source in (None, entity["source"])]
        return [tuple(entity.get(key) for key in keys) for entity in entities] if keys else entities

    return get_entities


@pytest.fixture
def make_corrected_enricher(tmp_path):
    """A function that returns an `Enricher` with a file of the given corrections."""

    def make_corrected_enricher(*corrections, **settings):
        path = tmp_path / "corrections.jsonl"
        path.write_text("".join(json.dumps({"id": index, **record}) + "\n" for index, record in enumerate(corrections)))
        return Enricher(corrections=path, **settings)

    return make_corrected_enricher
