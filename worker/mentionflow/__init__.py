"""A streaming enrichment worker for social listening."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mentionflow.errors import (
    FatalStageError,
    InputFileError,
    InvalidMention,
    KafkaClientError,
    MentionflowError,
    ModelError,
    OpenSearchError,
    SettingsError,
    StageError,
)

if TYPE_CHECKING:
    from mentionflow.doc import Doc, Entity, Token
    from mentionflow.enricher import Enricher
    from mentionflow.pipeline.stage import Stage
    from mentionflow.settings import EnrichmentSettings, Settings

__all__ = [
    "Doc",
    "Enricher",
    "EnrichmentSettings",
    "Entity",
    "FatalStageError",
    "InputFileError",
    "InvalidMention",
    "KafkaClientError",
    "MentionflowError",
    "ModelError",
    "OpenSearchError",
    "Settings",
    "SettingsError",
    "Stage",
    "StageError",
    "Token",
]

_LAZY_MODULES = {
    "Doc": "doc",
    "Enricher": "enricher",
    "EnrichmentSettings": "settings",
    "Entity": "doc",
    "Settings": "settings",
    "Stage": "pipeline.stage",
    "Token": "doc",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `mentionflow --help` does not import numpy."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
