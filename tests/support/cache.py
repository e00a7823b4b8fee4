"""Downloads the programs that tests need into .cache/, once."""

import fcntl
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache"


def ensure_cached(directory: Path, download: Callable[[Path], object]) -> Path:
    """Return `directory`, which `download` creates if it is missing. A file lock serializes test processes."""
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with directory.with_name(f"{directory.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not directory.exists():
                # The atomic rename keeps an interrupted download out of the cache.
                with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
                    download(Path(temporary_directory, "partial"))
                    Path(temporary_directory, "partial").rename(directory)
    return directory


def install_conda_package(directory: Path, package: str) -> Path:
    """Return `directory`, with `package` from conda-forge installed in it."""
    command = ["micromamba", "create", "-q", "-y", "-c", "conda-forge", package]
    return ensure_cached(directory, lambda prefix: subprocess.run([*command, "-p", prefix], check=True))
