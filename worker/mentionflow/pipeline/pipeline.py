"""The stages in order. Every interface runs this one pipeline."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from mentionflow.batch import Batch
from mentionflow.lang.registry import ModelRegistry
from mentionflow.linking.loading import LinkingState
from mentionflow.mention import Mention, Record, create_mention
from mentionflow.ml.model import Model
from mentionflow.pipeline.isolation import AnyStage, BatchState, Failures, StageFailure, StageRunner, build_canaries
from mentionflow.pipeline.language import LanguageStage
from mentionflow.pipeline.linking import LinkingStage
from mentionflow.pipeline.ner import NerStage
from mentionflow.pipeline.normalization import NormalizationStage
from mentionflow.pipeline.pos import PosStage
from mentionflow.pipeline.stage import Stage, load_stage, validate_stages
from mentionflow.pipeline.tokenization import TokenizationStage
from mentionflow.pipeline.transformer_ner import TransformerNerStage
from mentionflow.serialization import iter_records
from mentionflow.settings import EnrichmentSettings

MAX_BATCH_MENTIONS = 2000
MAX_BATCH_CHARACTERS = 250_000

# Has an unknown word, slang, an HTML entity, a hashtag and an emoji, each of which loads data on first use.
_WARM_UP_RECORD = {"id": "warm-up", "content": "luv my zolpirexx &amp; #it 😀 2morow"}


class Pipeline:
    """The built-in stages, followed by the custom stages. Use it from one thread, except for `try_stage`.

    Args:
        settings: The languages, models, catalog, corrections and custom stages.
        model: A model that replaces the bundled model of its language, instead of `settings.model`.
        custom_stages: Stages to run after those of `settings.stages`.
        strict: Whether weak evidence makes a failure systematic, as a caller that commits offsets requires. See
            `pipeline.isolation`.

    Attributes:
        stages: All stages, in order.
        entity_types: The entity types that the models predict.
    """

    def __init__(
        self,
        settings: EnrichmentSettings,
        model: Model | None = None,
        custom_stages: Iterable[Stage | str] = (),
        *,
        strict: bool = True,
    ) -> None:
        # Loaded first, so that a wrong name is reported before the models are read.
        loaded_stages = [load_stage(stage) for stage in (*settings.stages, *custom_stages)]
        self.model_registry = registry = ModelRegistry(settings, model)
        self.stages: list[AnyStage] = [
            LanguageStage(list(registry.models), registry.keep_all_languages, registry.models.values()),
            TokenizationStage(registry),
            PosStage(registry),
            NerStage(registry),
        ]
        self.entity_types = list(registry.default_model.ner.types)
        if settings.accurate:
            transformer_stage = TransformerNerStage(
                settings.accurate, settings.accurate_labels, settings.accurate_below, registry.default_model
            )
            self.stages.append(transformer_stage)
            self.entity_types += [name for name in transformer_stage.entity_types if name not in self.entity_types]
        self.linking_state = LinkingState(settings, registry.default_model)
        self.stages += [LinkingStage(registry, self.linking_state), NormalizationStage(registry), *loaded_stages]
        validate_stages(self.stages)
        default_language = registry.default_model.manifest.language
        self._runner = StageRunner(
            registry.default_model, partial(build_canaries, self.linking_state, default_language), strict
        )

    def process(self, mentions: Sequence[Mention]) -> list[Record | StageFailure]:
        """Return one result for each mention, in order. A deletion's result is its record.

        Raises:
            FatalStageError: A stage fails systematically.
        """
        return [result for batch in _split_batches(mentions) for result in self.process_batch(batch, preallocate=True)]

    def process_lazily(self, mentions: Sequence[Mention]) -> Iterator[Record | StageFailure]:
        """Yield the results of `process`. This is faster if the caller drops each result before it takes the next."""
        return chain.from_iterable(map(self.process_batch, _split_batches(mentions)))

    def process_batch(self, mentions: Sequence[Mention], preallocate: bool = False) -> Iterator[Record | StageFailure]:
        """Return the results of `process` for one batch, whose size the caller must limit. See `iter_records`."""
        state = self.create_batch([mention for mention in mentions if not mention.deleted])
        deletion_count = len(mentions) - len(state.batch.mentions)
        for stage in self.stages:
            self.run_stage(stage, state)
        results = self.iter_results(state, preallocate)
        return (
            (mention.record if mention.deleted else next(results) for mention in mentions)
            if deletion_count
            else results
        )

    def warm_up(self) -> None:
        """Load the data that the built-in stages load on first use. Custom stages are not called."""
        state = self.create_batch([create_mention(_WARM_UP_RECORD)])
        for stage in self.stages:
            if not isinstance(stage, Stage):
                self.run_stage(stage, state)
        list(self.iter_results(state))

    def create_batch(self, mentions: Sequence[Mention]) -> BatchState:
        """Create a batch of mentions, none of which may be a deletion."""
        return BatchState(Batch(list(mentions)), range(len(mentions)))

    def run_stage(self, stage: AnyStage, state: BatchState) -> None:
        """Run one stage on a batch that has passed the earlier stages, and record the mentions that fail.

        Raises:
            FatalStageError: The stage fails systematically.
        """
        if failures := self.try_stage(stage, state):
            self.isolate_failures(stage, state, failures)

    def try_stage(self, stage: AnyStage, state: BatchState) -> Failures | None:
        """Run one stage and no other, so that this may be called from another thread.

        Returns:
            None if every mention passed. Otherwise the argument for `isolate_failures`.
        """
        return self._runner.try_stage(self._get_stages_through(stage), state)

    def isolate_failures(self, stage: AnyStage, state: BatchState, failures: Failures) -> None:
        """Record the mentions that cause the failures that `try_stage` returned. This runs the earlier stages again.

        Raises:
            FatalStageError: The stage fails systematically.
        """
        self._runner.isolate_failures(self._get_stages_through(stage), state, failures)

    def iter_results(self, state: BatchState, preallocate: bool = False) -> Iterator[Record | StageFailure]:
        """Return the result of each mention of a batch that has passed all stages. See `iter_records`."""
        records = iter_records(state.batch, self.model_registry.default_model, preallocate)
        return _merge_failures(records, state) if state.failures else records

    def _get_stages_through(self, stage: AnyStage) -> list[AnyStage]:
        return self.stages[: [other.name for other in self.stages].index(stage.name) + 1]


def _merge_failures(records: Iterator[Record], state: BatchState) -> Iterator[Record | StageFailure]:
    """A mention that failed in a custom stage is still in the batch, so its record is discarded here."""
    batch_members = set(state.input_indices)
    for index in range(len(batch_members | state.failures.keys())):
        record = next(records) if index in batch_members else {}
        yield state.failures.get(index, record)


def _split_batches(mentions: Iterable[Mention]) -> Iterator[list[Mention]]:
    batch: list[Mention] = []
    character_count = 0
    for mention in mentions:
        batch.append(mention)
        character_count += sum(map(len, mention.fields.values()))
        if len(batch) == MAX_BATCH_MENTIONS or character_count > MAX_BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch
