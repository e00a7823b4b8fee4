"""`mentionflow enrich`: runs the pipeline on one text, or on a file in several processes and in input order."""

import sys
from contextlib import closing, redirect_stdout
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from mentionflow import Enricher
from mentionflow.cli.display import render_pos_tags, render_record
from mentionflow.cli.options import ENRICHMENT, INPUT, with_settings
from mentionflow.cli.run_summary import BatchReport, RunSummary
from mentionflow.errors import SettingsError
from mentionflow.io.decoder import MentionDecoder
from mentionflow.io.files import BATCH_BYTES, FILE_HELP, InputFile, open_input
from mentionflow.io.output import open_output, stat_paths
from mentionflow.io.parallel import OrderedProcessPool, can_fork
from mentionflow.io.raw_records import RawRecord
from mentionflow.mention import dump_json
from mentionflow.ml.blas import limit_blas_threads
from mentionflow.pipeline import Pipeline, StageFailure
from mentionflow.runtime import configure_gc
from mentionflow.settings import EnrichmentSettings

if TYPE_CHECKING:
    from rich.progress import Progress

# A spawned child loads the models itself, which pays off only for an input of at least this many batches.
_MIN_BATCHES_FOR_SPAWN = 30

_OUTPUT_HELP = (
    "The JSON Lines file to write, compressed if it ends in .gz, .zst, .bz2 or .xz. By default standard output."
)


@with_settings(*INPUT, *ENRICHMENT, "processes")
def enrich(
    settings: EnrichmentSettings,
    file: Annotated[Path | None, typer.Argument(help=FILE_HELP)] = None,
    text: Annotated[str | None, typer.Option(help="Enrich this text and print it with highlighted entities.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
) -> None:
    """Enrich a file without Kafka, in input order. Invalid records are reported and skipped, with exit status 1."""
    if text is not None:
        if file or output:
            raise SettingsError("--text cannot be combined with FILE or --output")
        _print_enriched_text(text, settings)
    elif file is None and sys.stdin.isatty():
        raise SettingsError('nothing to enrich: give a FILE, or try --text "luv my nissan"')
    else:
        enrich_file(file or Path("-"), output, settings)


def enrich_file(input_path: Path, output_path: Path | None, settings: EnrichmentSettings) -> None:
    """Write the enriched records of `input_path` to `output_path`, or to standard output.

    An existing output file is kept if the input has only invalid records or cannot be read to its end.

    Raises:
        MentionflowError: A record was rejected, or the input, the output or the pipeline failed.
    """
    with open_input(input_path) as file:
        with redirect_stdout(sys.stderr):
            enricher = BatchEnricher(settings, Pipeline(settings, strict=False))
        inputs = stat_paths(_get_setting_paths(settings)) | {f"the input ({file.name})": file.stat}
        with open_output(output_path, inputs) as output, redirect_stdout(sys.stderr):
            configure_gc()
            max_processes = settings.processes if "processes" in settings.model_fields_set else None
            summary = _enrich_in_parallel(enricher, file, output, max_processes)
            if summary.is_all_rejected or (summary.is_truncated and output_path and output_path.exists()):
                summary.raise_for_errors()  # Raises inside the block, so that the output is not replaced.
    summary.raise_for_errors()


class BatchEnricher:
    """Converts a batch of raw records to output lines. It is pickled as its settings, without the models."""

    def __init__(self, settings: EnrichmentSettings, pipeline: Pipeline | None = None) -> None:
        self.decoder = MentionDecoder(settings)
        self._settings = settings
        self._pipeline = pipeline

    def __reduce__(self) -> tuple[object, ...]:
        return BatchEnricher, (self._settings,)

    def __call__(self, records: list[RawRecord]) -> tuple[bytes, BatchReport]:
        """Return the batch's JSON Lines and its report."""
        report = BatchReport()
        decoded = report.decode_records(records, self.decoder)
        lines = []
        # A user stage's print() must not end up among the records.
        with redirect_stdout(sys.stderr), limit_blas_threads():
            if self._pipeline is None:  # In a spawned child.
                self._pipeline = Pipeline(self._settings, strict=False)
                configure_gc()
            results = self._pipeline.process_lazily([mention for _, mention in decoded])
            for (record, _), result in zip(decoded, results, strict=True):
                if isinstance(result, StageFailure):
                    report.add_error(record, result)
                else:
                    lines.append(dump_json(result))
        return b"\n".join([*lines, b""]), report


def _get_setting_paths(settings: EnrichmentSettings) -> dict[str, Path | None]:
    """Return the files and directories that `settings` names, by description. The stages must be imported."""
    names = {"--accurate": settings.accurate}
    for reference in settings.stages:
        names[f"the module of --stages {reference},"] = sys.modules[reference.partition(":")[0]].__file__
    paths = {"--catalog": settings.catalog, "--corrections": settings.corrections, "--model": settings.model}
    return paths | {description: Path(name) for description, name in names.items() if name}


def _enrich_in_parallel(
    enricher: BatchEnricher, file: InputFile, output: BufferedIOBase, max_processes: int | None
) -> RunSummary:
    from joblib import cpu_count  # Imported late, so that --text starts sooner.

    # The first batch fills the caches that forked children inherit.
    serial_batch_count = 1 if can_fork() or max_processes else _MIN_BATCHES_FOR_SPAWN
    large_batch_count = 0
    with _create_progress_bar(output) as progress, limit_blas_threads():
        task = progress.add_task("", total=file.size)
        summary = RunSummary(partial(progress.console.out, highlight=False))

        def write_result(result: tuple[bytes, BatchReport]) -> None:
            lines, report = result
            output.write(lines)
            output.flush()
            summary.add_report(report)
            progress.update(
                task, completed=file.position, description=f"{summary.record_count:,} records", refresh=True
            )

        def submit_batch(records: list[RawRecord]) -> None:
            nonlocal large_batch_count
            large_batch_count += sum(record.size for record in records) >= BATCH_BYTES // 4
            pool.submit(records, parallelize=large_batch_count > serial_batch_count)

        # torch uses every core itself. Unlike the standard library, joblib respects a container's CPU quota.
        max_processes = max_processes or (1 if "torch" in sys.modules else cpu_count())
        with closing(OrderedProcessPool(enricher, write_result, max_processes)) as pool:
            file.read_batches(enricher.decoder, submit_batch, on_idle=lambda: pool.drain(until_readable=file))
            pool.drain()
    return summary


def _create_progress_bar(output: BufferedIOBase) -> Progress:
    """Return a bar that is shown on a terminal, unless the records are written there too."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    return Progress(
        BarColumn(),
        TaskProgressColumn(),
        "{task.description}",
        TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # It would start a thread, which makes forking unsafe.
        disable=not sys.stderr.isatty() or output.isatty(),
        redirect_stdout=False,
        transient=True,
    )


def _print_enriched_text(text: str, settings: EnrichmentSettings) -> None:
    enricher = Enricher(settings, format="mentionflow", fields=None)
    with limit_blas_threads():
        [record] = enricher.enrich([{"id": "text", "content": text}])
    console = Console(soft_wrap=True)
    console.print(render_record(record))
    if record["enrichment"]["tokens"]:
        console.print(render_pos_tags(record))
