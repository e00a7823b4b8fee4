"""Runs stages, and decides whether an exception is caused by one mention or is a systematic failure of the stage.

A systematic failure raises `FatalStageError`. The evidence comes from canaries: synthetic mentions that together have
the properties of ordinary posts. A failure is systematic if the stage fails in the same way on
`_SYSTEMATIC_CANARY_RATIO` of them. Canaries are no evidence for a stage that requires a real mention's id.

A worker commits the offsets of the mentions that failed, so its strict mode stops in two more cases:

- The stage fails in the same way on any canary.
- It fails on more than `MAX_FAILURES` distinct posts within `FAILURE_WINDOW` consecutive mentions. This covers the
  properties that no canary has.
"""

import traceback
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from threading import Lock
from typing import NamedTuple

from mentionflow.batch import Batch
from mentionflow.doc import Doc
from mentionflow.errors import FatalStageError, InvalidMention, StageError
from mentionflow.lang.resources import load_resource, load_resources
from mentionflow.linking.loading import LinkingState
from mentionflow.mention import Mention, Record, create_mention
from mentionflow.ml.model import Model
from mentionflow.pipeline.stage import BuiltinStage, Stage
from mentionflow.serialization import TextColumns, encode_annotations, get_content
from mentionflow.text.cleaning import compute_fingerprint

MAX_FAILURES = 100
FAILURE_WINDOW = 200

# At least this fraction of each language's canaries have an entity, and no single name is in as many.
_SYSTEMATIC_CANARY_RATIO = 1 / 3
_MAX_FAILURES_BEFORE_CANARIES = 20
_CATALOG_ENTRY_COUNT = 5
_TEXT_FIELDS = ("title", "content", "text")
_METADATA = {
    "id": "900000000000000000001",
    "canary": True,
    "source": "twitter",
    "author": "canary",
    "url": "https://example.org/canary",
    "created_at": "2026-05-01T09:30:00Z",
}

type AnyStage = BuiltinStage | Stage


class StageFailure(NamedTuple):
    """The result of a mention on which a stage raised an exception."""

    stage: str
    error: Exception

    def __str__(self) -> str:
        return f"stage {self.stage!r} failed: {type(self.error).__name__}: {self.error}"


type Failures = Iterator[tuple[int, StageFailure]]
"""Failures by index in the batch, in ascending order. Advancing the iterator may call stages."""


@dataclass
class BatchState:
    """A batch in progress, and the mentions that have failed."""

    batch: Batch
    input_indices: Sequence[int]
    """The input index of each mention in `batch`. A mention that fails in a built-in stage is removed from both."""
    failures: dict[int, StageFailure] = field(default_factory=dict)
    """The failures by input index."""
    is_monitored: bool = True
    """Whether the batch counts toward the failure rate."""


@dataclass
class _StageState:
    lock: Lock = field(default_factory=Lock)
    mention_count: int = 0
    recent_failures: dict[str, int] = field(default_factory=dict)
    """The sequence number of each recently failed post, by fingerprint."""
    last_successful_record: Record = field(default_factory=dict)


class StageRunner:
    """Calls stages, each under its own lock, and isolates their failures.

    Args:
        default_model: The model that canonicalizes names in a language without a model.
        build_canaries: Returns the canary records.
        strict: Whether one failing canary, or a high failure rate, makes a failure systematic.
    """

    def __init__(self, default_model: Model, build_canaries: Callable[[], list[Record]], strict: bool) -> None:
        self._default_model = default_model
        self._build_canaries = build_canaries
        self._strict = strict
        self._stage_states: defaultdict[str, _StageState] = defaultdict(_StageState)

    def try_stage(self, stages: Sequence[AnyStage], state: BatchState) -> Failures | None:
        """Run the last of `stages` on a batch that has passed the others. This calls no other stage.

        Returns:
            None if every mention passed. Otherwise the failures, which must be given to `isolate_failures`.
        """
        stage, indices = stages[-1], _select_mentions(stages[-1], state)
        stage_state = self._stage_states[stage.name]
        if state.is_monitored:
            stage_state.mention_count += len(indices)
        if not isinstance(stage, Stage):
            if self._run_builtin_stages([stage], state.batch):
                return self._find_failures(stages, state.batch, indices)
            return None
        failures = self._find_failures(stages, state.batch, indices)
        # Without this limit, a stage that times out on every mention would do so for the whole batch.
        first_failures = list(islice(failures, _MAX_FAILURES_BEFORE_CANARIES))
        return chain(first_failures, failures) if first_failures else None

    def isolate_failures(self, stages: Sequence[AnyStage], state: BatchState, failures: Failures) -> None:
        """Record in `state` the mentions that fail again on their own. This calls all of `stages` again.

        Raises:
            FatalStageError: The failure is systematic.
        """
        stage, batch = stages[-1], state.batch
        indices = _select_mentions(stage, state)
        first_sequence_number = self._stage_states[stage.name].mention_count - len(indices)
        checked_signatures = set()
        for index, failure in failures:
            if not isinstance(failure.error, InvalidMention):
                if (signature := _get_signature(failure.error)) not in checked_signatures:
                    checked_signatures.add(signature)
                    self._check_canaries(stages, signature)
                # The canaries pass now, so the first failure may have been transient.
                if not (repeated := dict(self._find_failures(stages, batch, [index]))):
                    continue
                failure = repeated[index]
                if self._strict and state.is_monitored:
                    sequence_number = first_sequence_number + bisect_left(indices, index)
                    self._check_failure_rate(failure, batch.mentions[index], sequence_number)
            state.failures[state.input_indices[index]] = failure
        if not isinstance(stage, Stage) and (batch_failure := self._rebuild_batch(stages, state)):
            raise _build_fatal_error(batch_failure, "on a batch whose mentions pass individually")

    def _run_builtin_stages(self, stages: Sequence[AnyStage], batch: Batch) -> StageFailure | None:
        for stage in stages:
            assert not isinstance(stage, Stage), "built-in stages must precede custom stages"
            try:
                with self._stage_states[stage.name].lock:
                    stage.process_batch(batch)
            except Exception as error:
                return StageFailure(stage.name, error)
        return None

    def _rebuild_batch(self, stages: Sequence[AnyStage], state: BatchState) -> StageFailure | None:
        """Run the built-in `stages` on a new batch without the failed mentions."""
        mentions = dict(zip(state.input_indices, state.batch.mentions, strict=True))
        state.input_indices = [index for index in mentions if index not in state.failures]
        state.batch = Batch([mentions[index] for index in state.input_indices])
        return self._run_builtin_stages(stages, state.batch)

    def _find_failures(self, stages: Sequence[AnyStage], batch: Batch, indices: Sequence[int]) -> Failures:
        """Run the last of `stages` on the mentions at `indices`, and yield those that fail."""
        stage = stages[-1]
        if not isinstance(stage, Stage):
            # A built-in stage modifies columns that all mentions share, so each attempt starts from a new batch.
            yield from _bisect_failures(
                lambda subset: self._run_builtin_stages(stages, Batch([batch.mentions[index] for index in subset])),
                indices,
            )
            return
        columns = [TextColumns(language_batch, self._default_model) for language_batch in batch.language_batches]
        is_batched = type(stage).process_batch is not Stage.process_batch
        for group in [indices] if is_batched else ([index] for index in indices):
            yield from _bisect_failures(lambda subset: self._run_custom_stage(stage, batch, columns, subset), group)

    def _run_custom_stage(
        self, stage: Stage, batch: Batch, columns: Sequence[TextColumns], indices: Sequence[int]
    ) -> StageFailure | None:
        """Store the annotations only if every mention passes, so that a failed attempt leaves no trace."""
        docs = {index: Doc(batch, index, columns[batch.language_batch_indices[index] or 0]) for index in indices}
        stage_state = self._stage_states[stage.name]
        try:
            with stage_state.lock:
                stage.process_batch(list(docs.values()))
            encoded = {index: encode_annotations(doc.annotations) for index, doc in docs.items() if doc.annotations}
        except Exception as error:
            return StageFailure(stage.name, error)
        for index in indices:
            batch.annotations.pop(index, None)
        batch.annotations |= encoded
        stage_state.last_successful_record = batch.mentions[indices[-1]].record
        return None

    def _check_canaries(self, stages: Sequence[AnyStage], signature: tuple[type, str]) -> None:
        stage_state = self._stage_states[stages[-1].name]
        template = stage_state.last_successful_record
        canaries = self._build_canaries()
        failures, tested_count = self._run_canaries(stages, [_copy_metadata(template, canary) for canary in canaries])
        matches = [index for index, failure in failures.items() if _get_signature(failure.error) == signature]
        if len(failures) == tested_count:
            matches = [] if template and self._requires_real_id(stages, template) else [*matches, *failures]
        if not matches or (not self._strict and len(matches) < _SYSTEMATIC_CANARY_RATIO * tested_count):
            stage_state.last_successful_record = template
            return
        failure = failures[matches[0]]
        # The message is logged, so it quotes only an error that arose without the user's data.
        plain_failure = self._run_canaries(stages, [canaries[matches[0]]])[0].get(0)
        stage_state.last_successful_record = template
        if plain_failure and _get_signature(plain_failure.error) == _get_signature(failure.error):
            raise _build_fatal_error(plain_failure, "on a canary mention", quote=True) from plain_failure.error
        raise _build_fatal_error(failure, "on a canary mention")

    def _requires_real_id(self, stages: Sequence[AnyStage], record: Record) -> bool:
        """Return whether the last stage passes on `record` only under its real id, as a lookup by id does."""
        failures, _ = self._run_canaries(stages, [record, _copy_metadata(record, record | {"id": _METADATA["id"]})])
        return failures.keys() == {1}

    def _run_canaries(self, stages: Sequence[AnyStage], records: list[Record]) -> tuple[dict[int, StageFailure], int]:
        """Return the last stage's failures by index, except deliberate rejections, and how many records it received."""
        state = BatchState(Batch(list(map(create_mention, records))), range(len(records)))
        for count, stage in enumerate(stages, 1):
            indices = _select_mentions(stage, state)
            failures = {}
            if isinstance(stage, Stage) or self._run_builtin_stages([stage], state.batch):
                for index, failure in self._find_failures(stages[:count], state.batch, indices):
                    failures[state.input_indices[index]] = failure
                state.failures |= failures
                if not isinstance(stage, Stage) and (batch_failure := self._rebuild_batch(stages[:count], state)):
                    raise _build_fatal_error(batch_failure, "on a batch whose mentions pass individually")
        errors = {
            index: failure for index, failure in failures.items() if not isinstance(failure.error, InvalidMention)
        }
        return errors, len(indices)

    def _check_failure_rate(self, failure: StageFailure, mention: Mention, sequence_number: int) -> None:
        """Count copies of a post once, so that one malformed post that is widely reposted cannot stop processing."""
        stage_state = self._stage_states[failure.stage]
        recent = stage_state.recent_failures
        recent[compute_fingerprint(get_content(mention.fields), mention.fields.get("title", ""))] = sequence_number
        recent = {key: failed_at for key, failed_at in recent.items() if sequence_number - failed_at < FAILURE_WINDOW}
        if len(recent) > MAX_FAILURES:
            stage_state.recent_failures = {}
            raise _build_fatal_error(failure, f"on {len(recent)} distinct posts within {FAILURE_WINDOW} mentions")
        stage_state.recent_failures = recent


def build_canaries(linking_state: LinkingState, default_language: str) -> list[Record]:
    """Return the posts of every language's `canaries.toml`, and posts that name the first catalog entries.

    Languages that are not enabled are included, because filtering them is part of the pipeline's work.
    """
    posts = [post for resource in load_resources("canaries").values() for post in resource["posts"]]
    template = (load_resource("canaries", default_language) or load_resource("canaries"))["catalog_template"]
    with linking_state.lock:
        entries = list(islice(linking_state.catalog.items.values(), _CATALOG_ENTRY_COUNT))
    posts += [{"content": template.format(name=entry.name)} for entry in entries]
    return [_METADATA | post for post in posts]


def _copy_metadata(template: Record, canary: Record) -> Record:
    """Return `canary` with the fields of `template` other than its texts, since a custom stage may depend on them.

    The id keeps the template's format but is not equal to it, so that a stage's side effects miss the real mention.
    """
    metadata = {key: value for key, value in template.items() if key not in _TEXT_FIELDS}
    return canary | metadata | {"id": template.get("id", "") + canary["id"], "canary": True}


def _select_mentions(stage: AnyStage, state: BatchState) -> Sequence[int]:
    """Return the batch indices of the mentions that `stage` processes."""
    if not isinstance(stage, Stage):
        return range(len(state.batch.mentions))
    return [
        index
        for index, language_batch_index in enumerate(state.batch.language_batch_indices)
        if language_batch_index is not None and state.input_indices[index] not in state.failures
    ]


def _bisect_failures(attempt: Callable[[Sequence[int]], StageFailure | None], indices: Sequence[int]) -> Failures:
    """Halve `indices` until each failure is attributed to one mention."""
    if indices and (failure := attempt(indices)):
        if len(indices) == 1:
            yield indices[0], failure
        else:
            yield from _bisect_failures(attempt, indices[: len(indices) // 2])
            yield from _bisect_failures(attempt, indices[len(indices) // 2 :])


def _get_signature(error: Exception) -> tuple[type, str]:
    """Return the type of an exception and the location that raised it."""
    *_, (frame, line_number) = traceback.walk_tb(error.__traceback__)
    return type(error), f"{frame.f_code.co_filename}:{line_number}"


def _build_fatal_error(failure: StageFailure, evidence: str, quote: bool = False) -> FatalStageError:
    """Unless `quote` is set, omit the exception's own message, which may contain a post's text."""
    error_type, location = _get_signature(failure.error)
    if quote and isinstance(failure.error, StageError):
        detail = str(failure.error)
    else:
        detail = f"{error_type.__name__} at {location}" + (f": {failure.error}" if quote else "")
    return FatalStageError(f"stage {failure.stage!r} fails systematically, {evidence}: {detail}")
