import subprocess
import sys

# Runs in a subprocess, because forking the multithreaded test process is unsafe.
SCRIPT = """
import os, signal, sys, time
from contextlib import closing
from mentionflow.io import parallel
from mentionflow.errors import MentionflowError

def process_batch(batch):
    if batch == "fault":
        raise MentionflowError("the stage is broken")
    if batch == "die while sending":
        signal.setitimer(signal.ITIMER_REAL, 0.2)  # SIGALRM terminates the process.
        return bytes(20_000_000)
    time.sleep(0.3 if batch == "slow" else 0)
    return batch, os.getpid()

if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        parallel.can_fork = lambda: False
    with closing(parallel.OrderedProcessPool(process_batch, lambda result: print(*result, sep=","), 2)) as pool:
        for batch in sys.argv[2:]:
            pool.submit(batch, parallelize=batch != "small")
            time.sleep(2 if batch.startswith("die") else 0)
        pool.drain()
"""


def run_script(directory, *arguments):
    (directory / "script.py").write_text(SCRIPT)
    return subprocess.run(
        [sys.executable, directory / "script.py", *arguments], capture_output=True, text=True, timeout=120
    )


def test_pool_keeps_order_behind_slow_batch(tmp_path):
    batches = ["small", "slow", *map(str, range(20)), "small"]
    for method in ("fork", "spawn"):
        results = [line.split(",") for line in run_script(tmp_path, method, *batches).stdout.splitlines()]
        assert [batch for batch, _ in results] == batches
        assert len({process for _, process in results}) == 3


def test_pool_child_killed_while_sending_raises(tmp_path):
    assert (
        "was killed by signal 14, so the output is incomplete"
        in run_script(tmp_path, "fork", "die while sending").stderr
    )


def test_pool_propagates_child_error(tmp_path):
    assert run_script(tmp_path, "fork", "a", "fault").stderr.endswith("MentionflowError: the stage is broken\n")
