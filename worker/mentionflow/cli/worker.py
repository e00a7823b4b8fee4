"""The commands that enrich a Kafka topic: `run` and `reprocess`."""

import sys
from datetime import UTC, datetime
from typing import Annotated

import typer

from mentionflow.cli.options import (
    CONNECTION,
    ENRICHMENT,
    INPUT,
    MONITORING,
    TIME_HELP,
    TOPICS,
    WORKER,
    parse_time,
    with_settings,
)
from mentionflow.errors import SettingsError
from mentionflow.io.decoder import MentionDecoder
from mentionflow.observability.logging import logging_context
from mentionflow.pipeline import Pipeline
from mentionflow.runtime import configure_gc, stop_on_signals
from mentionflow.settings import Settings
from mentionflow.worker.reprocess import Reprocessor, resolve_settings
from mentionflow.worker.supervisor import run_supervisor
from mentionflow.worker.worker import run_worker


@with_settings(*CONNECTION, *TOPICS, *INPUT, *WORKER, *MONITORING, *ENRICHMENT)
def run(settings: Settings) -> None:
    """Enrich the input topic until SIGTERM or Ctrl-C. Use --processes, or start more workers, to share the load."""
    with logging_context(settings):
        MentionDecoder(settings)  # An invalid --fields fails before any request to the brokers.
        if settings.processes > 1:
            run_supervisor(settings)
        else:
            run_worker(settings)


_OUTCOME_LABELS = {
    "filtered": "filtered",
    "deleted": "deleted",
    "superseded": "superseded",
    "dead-letter": "dead letters",
}


@with_settings(*CONNECTION, *TOPICS, *INPUT, "consumer_group", "log_format", *ENRICHMENT)
def reprocess(
    settings: Settings,
    since: Annotated[datetime, typer.Option(parser=parse_time, metavar="TIME", help=TIME_HELP)],
    force: Annotated[bool, typer.Option("--force", help="Accept settings that differ from the workers'.")] = False,
) -> None:
    """Enrich what has reached the input topic since TIME again, with the workers' settings, and exit."""
    with logging_context(settings):
        if since > datetime.now(UTC):
            raise SettingsError(f"--since is in the future: {since:%Y-%m-%d %H:%M} UTC. Add your zone, as in +02:00.")
        settings = resolve_settings(settings, force)
        reprocessor = Reprocessor(settings, Pipeline(settings), round(since.timestamp() * 1000))
        stop_on_signals(reprocessor.stop)
        configure_gc()
        reprocessor.run()
    counts = reprocessor.outcome_counts
    others = "".join(f", {counts[outcome]:,} {label}" for outcome, label in _OUTCOME_LABELS.items() if counts[outcome])
    print(f"Reprocessed: {counts['enriched']:,} enriched{others}", file=sys.stderr)
    if counts["skipped"]:
        print(f"Skipped records that hold no mention: {counts['skipped']:,}", file=sys.stderr)
