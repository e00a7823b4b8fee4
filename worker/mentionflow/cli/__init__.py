"""The command line."""

import sys
from importlib import import_module
from typing import Annotated, NamedTuple

import typer

from mentionflow.errors import MentionflowError


class Command(NamedTuple):
    """An entry of the command table.

    Attributes:
        module: The module in this package that has a function or Typer group with the command's name.
        summary: The line in `mentionflow --help`.
    """

    module: str
    summary: str


COMMANDS = {
    "demo": Command("demo", "Run a local demo with an embedded broker."),
    "run": Command("worker", "Run the worker: enrich a Kafka topic."),
    "enrich": Command("enrich", "Enrich a file or one text, without a broker."),
    "send": Command("topics", "Publish mentions to the input topic."),
    "delete": Command("search", "Delete mentions by ID or by author."),
    "tail": Command("topics", "Print a topic's records as they arrive."),
    "replay": Command("topics", "Replay dead letters."),
    "reprocess": Command("worker", "Enrich a past period again."),
    "index": Command("search", "Index the enriched topic into OpenSearch."),
    "search": Command("search", "Find mentions in OpenSearch."),
    "catalog": Command("catalog", "Update the workers' catalog, or suggest entries for it."),
    "feedback": Command("catalog", "Publish entity corrections to the workers."),
    "train": Command("train", "Train a model."),
    "evaluate": Command("evaluate", "Evaluate a model."),
    "adapt": Command("train", "Adapt a model to unlabelled mentions."),
    "teacher": Command("train", "Label unlabelled posts with a fine-tuned large encoder."),
}


def main() -> None:
    """Run the command in `sys.argv`, and print a `MentionflowError` without a traceback."""
    try:
        _build_app(next((argument for argument in sys.argv[1:] if argument in COMMANDS), None))(prog_name="mentionflow")
    except MentionflowError as error:
        sys.exit(f"mentionflow: {error}")


def _build_app(requested_command: str | None) -> typer.Typer:
    """Import only `requested_command`, because importing Faust and the models would delay `--help` by seconds."""
    # Typer's tracebacks can show local variables, which may hold secrets.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    if requested_command is None:
        app.rich_markup_mode = None  # The command list needs no panels, and importing Rich would triple its time.
    app.callback()(_handle_global_options)
    for name, (module, summary) in COMMANDS.items():
        command = getattr(import_module(f"{__name__}.{module}"), name) if name == requested_command else lambda: None
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, short_help=summary)(command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("mentionflow", version("mentionflow"))
        raise typer.Exit


def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Label social mentions with their language, normalized text, parts of speech and entities."""
