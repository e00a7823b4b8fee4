"""`mentionflow run` with a custom stage that injects faults.

A text that starts with "POISON" fails, "FAULT" breaks the stage, and "HOLD path" blocks until that file exists.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from mentionflow import Doc, Stage, cli

parser = argparse.ArgumentParser()
parser.add_argument("--thread", action="store_true", help="Run the stage in a thread.")
parser.add_argument("--delay", type=float, default=0, help="Seconds that each mention takes.")
parser.add_argument("--pause", type=Path, help="The stage blocks while this file exists.")
options = parser.parse_args(None if __name__ == "__main__" else [])


class FaultInjectionStage(Stage):
    name = "scripted"
    run_in_thread = options.thread

    def __init__(self) -> None:
        self._is_broken = False

    def process_batch(self, docs: Sequence[Doc]) -> None:
        time.sleep(options.delay * len(docs))
        while options.pause and options.pause.exists():
            time.sleep(0.05)
        for doc in docs:
            instruction, _, argument = doc.text.partition(" ")
            self._is_broken |= instruction == "FAULT"
            if self._is_broken or instruction == "POISON":
                raise ValueError(f"injected failure on {argument}")
            if instruction == "HOLD":
                Path(f"{argument}.reached").touch()
                while not Path(argument).exists():
                    time.sleep(0.05)


if __name__ == "__main__":
    sys.argv[1:] = ["run", "--stages", "__main__:FaultInjectionStage"]
    cli.main()
