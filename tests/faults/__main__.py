"""Runs the fault scenarios on real servers and prints a table: `python -m tests.faults [SCENARIO …]`."""

import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tests.support.kafka_broker import Broker
from tests.support.opensearch_server import OpenSearch

from .runner import Result, run_scenario
from .scenario_run import Servers
from .scenarios import FAULTS, SCENARIOS

COLUMNS = ["records", "faults", "least backlog", "restarts", "lost", "misplaced", "stale", "index wrong", "repeats"]
COLUMNS = [f"{'scenario':17}", *(f"{name:>9}" if name == "records" else name for name in COLUMNS), "seconds", "result"]


def _format_row(result: Result) -> str:
    audit = result.audit
    counts = [result.records, len(result.backlogs), min(result.backlogs, default=None), result.restarts]
    counts += [audit and audit.lost, audit and audit.misplaced, audit and audit.stale, result.wrong_documents]
    counts += [audit and audit.repeats, round(result.seconds)]
    formatted = ("-" if count is None else f"{count:,}" for count in counts)
    cells = [cell.rjust(len(column)) for cell, column in zip(formatted, COLUMNS[1:-1], strict=True)]
    status = f"FAILED: {', '.join(result.problems)}" if result.problems else "ok"
    return f"| {' | '.join([f'{result.name:17}', *cells, '; '.join([status, *result.notes])])} |"


def main(
    scenarios: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(SCENARIOS)}.")] = None,
    records: Annotated[int | None, typer.Option(min=2000, help="By default 200,000, and 5,000,000 for soak.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the load and the timing of the faults.")] = 0,
) -> None:
    """Run the named scenarios, or all but the soak. The exit status is 1 if any fails."""
    names = scenarios or FAULTS
    if unknown := [name for name in names if name not in SCENARIOS]:
        raise typer.BadParameter(f"there is no scenario {unknown[0]}")
    needs_index = any(SCENARIOS[name].indexes for name in names)
    if missing := Broker.find_missing_tools() + (OpenSearch.find_missing_tools() if needs_index else []):
        sys.exit(f"These scenarios need {' and '.join(missing)}.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Leaves no server behind.
    print(f"| {' | '.join(COLUMNS)} |\n| {' | '.join('-' * len(column) for column in COLUMNS)} |", flush=True)
    has_failed = False
    with Servers() as servers:
        for name in names:
            logs = Path(tempfile.mkdtemp(prefix=f"mentionflow-{name}-"))
            result = run_scenario(name, servers, logs, records, seed)
            if result.problems:
                has_failed = True
                result.notes.append(f"logs in {logs}")
            else:
                shutil.rmtree(logs)
            print(_format_row(result), flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    typer.run(main)
