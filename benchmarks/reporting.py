"""The measurement type, its table, and the options that the benchmarks share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.table import Column, Table

DataDirectory = Annotated[
    Path, typer.Option("--data", exists=True, file_okay=False, help="The directory that contains the corpora.")
]
Limit = Annotated[int | None, typer.Option(min=100, help="The maximum number of posts in each input.")]
RoundCount = Annotated[int, typer.Option("--rounds", min=1, help="The number of runs, of which the median is shown.")]


class Measurement(NamedTuple):
    """A measured value. Its target, if it has one, is an inclusive `minimum` or an exclusive `maximum`."""

    name: str
    value: float
    unit: str
    minimum: float | None = None
    maximum: float | None = None


def print_measurements(measurements: Iterable[Measurement]) -> None:
    """Print a table that compares each measurement with its target."""
    table = Table("measurement", Column("value", justify="right"), "unit", "target", "result", box=None)
    for measurement in measurements:
        precision = 0 if measurement.value >= 200 else 2
        value = f"{measurement.value:,.{precision}f}"
        table.add_row(measurement.name, value, measurement.unit, *_format_target(measurement))
    Console(width=120).print(table)


def _format_target(measurement: Measurement) -> tuple[str, str]:
    if measurement.minimum is not None:
        target, is_met = f">= {measurement.minimum:g}", measurement.value >= measurement.minimum
    elif measurement.maximum is not None:
        target, is_met = f"< {measurement.maximum:g}", measurement.value < measurement.maximum
    else:
        return "", ""
    return target, "[green]met" if is_met else "[red]not met"
