"""`Enricher`: the library interface to the pipeline."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from threading import Lock
from typing import Any, Literal, get_args, overload
from weakref import WeakSet

from mentionflow.errors import InvalidMention, SettingsError
from mentionflow.io.decoder import DecodeResult, MentionDecoder, Skipped
from mentionflow.mention import Mention, Record
from mentionflow.pipeline.isolation import StageFailure
from mentionflow.pipeline.pipeline import MAX_BATCH_CHARACTERS, MAX_BATCH_MENTIONS, Pipeline
from mentionflow.pipeline.stage import Stage
from mentionflow.settings import EnrichmentSettings

OnError = Literal["raise", "return", "skip"]


class Enricher:
    """Enriches mentions in the calling process.

    An instance may be shared between threads, which it serves one batch at a time. It can be pickled, and it works in
    a child process that was forked during a call. In both cases the copy loads the models again on first use.

    Args:
        settings: The settings. By default they are read from the `MENTIONFLOW_*` environment variables.
        stages: Custom stages to run after the built-in ones, as instances or as `module:Class` strings. This
            replaces the `stages` setting.
        **overrides: Individual settings, as in `Enricher(languages="en,nl")`. Those of the servers have no effect.

    Attributes:
        skipped: The number of a platform's events that contained no public post, by kind.

    Raises:
        SettingsError: A setting is unknown or invalid.
        ModelError: A model cannot be loaded.
        InputFileError: The catalog or the corrections cannot be read.
        StageError: A custom stage cannot be loaded or is declared incorrectly.
    """

    def __init__(
        self,
        settings: EnrichmentSettings | None = None,
        *,
        stages: Iterable[Stage | str] | str | None = None,
        **overrides: Any,
    ) -> None:
        if not isinstance(settings, EnrichmentSettings | None):
            raise SettingsError(
                f"settings must be an EnrichmentSettings, got {type(settings).__name__}: "
                'pass values as keywords, as in Enricher(languages="en,nl")'
            )
        if stages is not None:
            if not isinstance(stages, Iterable):
                raise SettingsError(f"stages must be a list, such as [MyStage()], got {type(stages).__name__}")
            overrides["stages"] = stages if isinstance(stages, str) else ()
        settings = EnrichmentSettings.from_settings(settings, **overrides)
        self.skipped: Counter[str] = Counter()
        self._stages = [] if stages is None or isinstance(stages, str) else list(stages)
        self._decoder = MentionDecoder(settings)
        self._pipeline: Pipeline | None = Pipeline(settings, custom_stages=self._stages, strict=False)
        self._settings = _make_paths_absolute(settings)
        self._lock = Lock()
        _INSTANCES.add(self)

    def enrich(self, mentions: Iterable[Record]) -> list[Record]:
        """Return the output record of each mention, in order. The input is not modified.

        Raises:
            InvalidMention: A mention cannot be enriched. The message has its index.
            FatalStageError: A stage fails systematically.
        """
        return list(self.pipe(mentions, batch_size=MAX_BATCH_MENTIONS))

    @overload
    def pipe(
        self, records: Iterable[Record], on_error: Literal["raise", "skip"] = ..., *, batch_size: int = ...
    ) -> Iterator[Record]: ...

    @overload
    def pipe(
        self, records: Iterable[Record], on_error: OnError, *, batch_size: int = ...
    ) -> Iterator[Record | InvalidMention]: ...

    def pipe(
        self, records: Iterable[Record], on_error: OnError = "raise", *, batch_size: int = 1000
    ) -> Iterator[Record | InvalidMention]:
        """Enrich records lazily, and yield the results in order.

        Args:
            records: Any iterable, which may be infinite. It is read one batch ahead of the results.
            on_error: What to do with a record that cannot be enriched: `raise` its `InvalidMention` after yielding
                all earlier results, `return` that error as the record's result, or `skip` the record.
            batch_size: The maximum number of records to read before yielding a result.

        Raises:
            InvalidMention: A record cannot be enriched, and `on_error` is `raise`.
            FatalStageError: A stage fails systematically, whatever `on_error` is.
            SettingsError: `on_error` or `batch_size` is invalid.
            TypeError: `records` is a single mention or a string.
        """
        if isinstance(records, (Mapping, str, bytes)):
            raise TypeError(
                f'expected a list of mentions, such as [{{"id": 1, "content": "…"}}], got {type(records).__name__}'
            )
        if on_error not in get_args(OnError):
            raise SettingsError(f"on_error must be 'raise', 'return' or 'skip', got {on_error!r}")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise SettingsError(f"batch_size must be a positive integer, got {batch_size!r}")
        return self._iter_results(iter(records), on_error, min(batch_size, MAX_BATCH_MENTIONS))

    def __getstate__(self) -> dict[str, Any]:
        return {"_settings": self._settings, "_stages": self._stages, "skipped": self.skipped.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._decoder = MentionDecoder(self._settings)
        self._reset()
        _INSTANCES.add(self)

    def _reset(self) -> None:
        self._pipeline = None
        self._lock = Lock()

    def _iter_results(
        self, records: Iterator[Record], on_error: OnError, batch_size: int
    ) -> Iterator[Record | InvalidMention]:
        for indices, outcomes in self._decode_batches(records, batch_size):
            results = iter(self._process_batch(outcomes))
            for index, outcome in zip(indices, outcomes, strict=True):
                result = next(results) if isinstance(outcome, Mention) else outcome
                if isinstance(result, dict):
                    yield result
                elif not isinstance(result, Skipped) and on_error != "skip":
                    error = _build_error(index, result)
                    if on_error == "raise":
                        raise error
                    yield error

    def _decode_batches(
        self, records: Iterator[Record], batch_size: int
    ) -> Iterator[tuple[list[int], list[DecodeResult]]]:
        """Yield batches of decoded items, with the index of the record that each item came from."""
        indices: list[int] = []
        outcomes: list[DecodeResult] = []
        character_count = 0
        try:
            for index, record in enumerate(records):
                for outcome in self._decoder.decode_record(record):
                    indices.append(index)
                    outcomes.append(outcome)
                    if isinstance(outcome, Mention):
                        character_count += sum(map(len, outcome.fields.values()))
                if len(outcomes) >= batch_size or character_count > MAX_BATCH_CHARACTERS:
                    yield indices, outcomes
                    indices, outcomes, character_count = [], [], 0
        except Exception:
            yield indices, outcomes  # The caller's iterator cannot return these records again.
            raise
        if outcomes:
            yield indices, outcomes

    def _process_batch(self, outcomes: list[DecodeResult]) -> list[Record | StageFailure]:
        with self._lock:
            if self._pipeline is None:
                self._pipeline = Pipeline(self._settings, custom_stages=self._stages, strict=False)
            mentions = [outcome for outcome in outcomes if isinstance(outcome, Mention)]
            if len(mentions) < len(outcomes):
                self.skipped.update(outcome.kind for outcome in outcomes if isinstance(outcome, Skipped))
            return list(self._pipeline.process_batch(mentions, preallocate=True))


def _build_error(index: int, failure: InvalidMention | StageFailure) -> InvalidMention:
    if isinstance(failure, InvalidMention):
        return InvalidMention(failure.cause, f"mentions[{index}]: {failure}")
    cause = failure.error.cause if isinstance(failure.error, InvalidMention) else "stage-failed"
    error = InvalidMention(cause, f"mentions[{index}]: {failure}")
    error.__cause__ = failure.error
    return error


def _make_paths_absolute(settings: EnrichmentSettings) -> EnrichmentSettings:
    """Return settings that refer to the same files from any working directory."""
    paths: dict[str, object] = {name: value.absolute() for name, value in settings if isinstance(value, Path)}
    if settings.accurate and Path(settings.accurate).is_dir():
        paths["accurate"] = str(Path(settings.accurate).absolute())
    return settings.model_copy(update=paths)


def _reset_busy_instances() -> None:
    """Run in a forked child, where a call that another thread had begun leaves locks held and caches inconsistent."""
    for enricher in _INSTANCES:
        if enricher._lock.locked():
            enricher._reset()


_INSTANCES: WeakSet[Enricher] = WeakSet()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_reset_busy_instances)
