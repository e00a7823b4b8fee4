"""Runs the main benchmarks, and compares each measurement with its target: `make bench DATA=DIRECTORY`."""

import os
import platform
import sys
from importlib.metadata import version

import typer

from benchmarks import accuracy, commands, inputs, languages, library, linking, worker
from benchmarks.reporting import DataDirectory, print_measurements


def main(data_directory: DataDirectory) -> None:
    """Measure mentionflow against the peer. Use an idle machine."""
    if missing := [name for name in (*inputs.CORPORA, *accuracy.CORPORA) if not (data_directory / name).is_dir()]:
        sys.exit(f"corpora not found in {data_directory}: {', '.join(missing)}. docs/benchmarks.md has their sources.")
    packages = ", ".join(f"{name} {version(name)}" for name in ("mentionflow", "spacy", "py3langid"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, {packages}")
    for module in (languages, accuracy, library, commands, worker, linking):
        print()
        print_measurements(module.run_benchmark(data_directory))


if __name__ == "__main__":
    typer.run(main)
