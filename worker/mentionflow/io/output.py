"""Output files that are replaced only when complete, and never overwrite an input."""

import errno
import io
import os
import secrets
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from mentionflow.errors import MentionflowError, SettingsError
from mentionflow.io.files import CODECS_BY_SUFFIX

# JSON Lines under one of these names would be misread by whatever opens the file next.
_OTHER_FORMAT_SUFFIXES = frozenset(
    {".csv", ".tsv", ".xls", ".xlsx", ".parquet", ".zip", ".7z", ".tar", ".tgz", ".lz4", ".br", ".gzip", ".zstd"}
)
_MAX_STEM_LENGTH = 50  # Keeps the temporary name within the 255-byte limit on file names.


class OutputFileError(MentionflowError):
    """The output cannot be written."""


def stat_paths(paths: Mapping[str, Path | None]) -> dict[str, os.stat_result]:
    """Return the status of each existing file among `paths`, and of the files in each directory, by description."""
    statuses: dict[str, os.stat_result] = {}
    for description, path in paths.items():
        if path is not None:
            files = path.iterdir() if path.is_dir() else [path]
            statuses |= {f"{description} {file}": file.stat() for file in files if file.is_file()}
    return statuses


@contextmanager
def open_output(path: Path | None, inputs: Mapping[str, os.stat_result]) -> Iterator[io.BufferedIOBase]:
    """Open a JSON Lines output, compressed according to its suffix.

    A regular file is written as `NAME.RANDOM.partial` beside `path`, and renamed when the block ends normally. After
    an exception `path` is unchanged, and a non-empty partial file is kept and named on standard error. Pipes and
    devices are written directly.

    Args:
        path: The output file. None or `-` is standard output.
        inputs: The files that the command reads, by description.

    Raises:
        SettingsError: The output is one of `inputs`, or its suffix names another format.
        OutputFileError: Writing failed.
    """
    if path is not None and str(path) == "-":
        path = None
    try:
        stdout_status = _stat_stream(sys.stdout)
        status = stdout_status if path is None else path.stat() if path.exists() else None
        _check_not_input(str(path or "standard output"), status, inputs)
        _check_not_input("standard error", _stat_stream(sys.stderr), inputs)
        codec = CODECS_BY_SUFFIX.get(path.suffix.lower()) if path else None
        if path and (suffix := (Path(path.stem) if codec else path).suffix.lower()) in _OTHER_FORMAT_SUFFIXES:
            suffixes = ", ".join(f".jsonl{suffix}" for suffix in ("", *CODECS_BY_SUFFIX))
            raise SettingsError(f"--output {path}: the output is JSON Lines, not {suffix}. Use one of {suffixes}")
        with ExitStack() as stack:
            partial_file = None
            # Renaming over /dev/stdout's target would discard what `>>` is appending to.
            if path is None or (status and stdout_status and os.path.samestat(status, stdout_status)):
                file = cast("io.BufferedIOBase", sys.stdout.buffer)
            elif status and not stat.S_ISREG(status.st_mode):
                file = stack.enter_context(path.open("wb"))
            else:
                partial_file = stack.enter_context(_PartialFile(path, status))
                file = partial_file.file
            if codec:
                file = stack.enter_context(codec.open_writer(file))
            try:
                yield file
            finally:
                if partial_file:
                    partial_file.has_content = file.tell() > 0
    except BrokenPipeError:
        raise  # Typer exits silently when the reader closes the pipe, as `head` does.
    except OSError as error:
        raise OutputFileError(f"cannot write {path or 'standard output'}: {error.strerror}") from None


class _PartialFile:
    """A new file that replaces `path`, or the target of that symbolic link, when its context exits normally."""

    def __init__(self, path: Path, status: os.stat_result | None) -> None:
        self._target = path.resolve()
        if status and not os.access(self._target, os.W_OK):  # A rename would ignore a read-only mode.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        self._path = self._target.with_name(f"{self._target.name[:_MAX_STEM_LENGTH]}.{secrets.token_hex(4)}.partial")
        self._status = status
        # Never more permissive than the file that it replaces, even briefly.
        mode = stat.S_IMODE(status.st_mode) if status else 0o666
        self.file = io.BufferedWriter(io.FileIO(self._path, "x", opener=lambda name, flags: os.open(name, flags, mode)))
        self.has_content = False

    def __enter__(self) -> _PartialFile:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            with self.file:
                if error_type is None:
                    self._replace_target()
        finally:
            if not self.has_content:
                self._path.unlink(missing_ok=True)
            elif self._path.exists():
                print(f"{self._target} is unchanged. The incomplete output is in {self._path}", file=sys.stderr)

    def _replace_target(self) -> None:
        self.file.flush()
        if self._status:
            with suppress(PermissionError):  # Only root can keep another user's ownership.
                os.chown(self._path, self._status.st_uid, self._status.st_gid)
            self._path.chmod(stat.S_IMODE(self._status.st_mode))
        os.fsync(self.file.fileno())
        self._path.replace(self._target)


def _stat_stream(stream: object) -> os.stat_result | None:
    try:
        return os.fstat(cast("io.IOBase", stream).fileno())
    except io.UnsupportedOperation:  # The stream is in memory.
        return None


def _check_not_input(name: str, status: os.stat_result | None, inputs: Mapping[str, os.stat_result]) -> None:
    for description, input_status in inputs.items():
        if status and stat.S_ISREG(status.st_mode) and os.path.samestat(status, input_status):
            raise SettingsError(f"{name} is the same file as {description}: write to another file")
