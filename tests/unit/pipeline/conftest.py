from collections import defaultdict

import pytest

from mentionflow import EnrichmentSettings
from mentionflow.pipeline import Pipeline


@pytest.fixture(scope="session")
def loaded_pipeline(tmp_path_factory):
    catalog = tmp_path_factory.mktemp("catalog") / "catalog.csv"
    catalog.write_text("id,name,type,country\nzorblat,Zorblat,company,NL\n")
    return Pipeline(EnrichmentSettings(languages="en,nl,es", catalog=catalog))


@pytest.fixture
def pipeline(loaded_pipeline, monkeypatch):
    """A pipeline for en, nl and es with a catalog. Changes to its stages and failure history end with the test."""
    monkeypatch.setattr(loaded_pipeline, "stages", list(loaded_pipeline.stages))
    runner = loaded_pipeline._runner
    monkeypatch.setattr(runner, "_stage_states", defaultdict(runner._stage_states.default_factory))
    return loaded_pipeline
