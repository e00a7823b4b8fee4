"""The chain of Faust agents: receive, one for each stage, publish, acknowledge."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any

import faust
from faust.types import ChannelT

from mentionflow.kafka.producer import BatchProducer
from mentionflow.mention import Mention, Record
from mentionflow.observability.metrics import WorkerMetrics
from mentionflow.pipeline import BatchState, Pipeline, StageFailure
from mentionflow.pipeline.isolation import AnyStage
from mentionflow.server.live_page import MAX_MENTIONS
from mentionflow.worker.checkpoint import MAX_BATCHES_IN_FLIGHT, OffsetManager
from mentionflow.worker.routing import RecordBatch, Router

type Step = Callable[[RecordBatch], Awaitable[None]]
type ErrorGuard = Callable[[Awaitable[None]], Awaitable[None]]
type BatchObserver = Callable[[RecordBatch, list[Record]], None]
"""Receives each published batch with its enriched and filtered records. Only the last few have their tokens."""


class AsyncStageRunner:
    """Runs a pipeline's stages on the event loop, or in a thread if a stage sets `run_in_thread`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.loop = asyncio.get_running_loop()

    async def run_stage(self, stage: AnyStage, state: BatchState) -> None:
        """Run one stage on a batch, and record the mentions that fail.

        Raises:
            FatalStageError: The stage fails systematically.
        """
        if not stage.run_in_thread:
            self.pipeline.run_stage(stage, state)
        elif failures := await asyncio.to_thread(self.pipeline.try_stage, stage, state):
            # On the event loop, because this runs the earlier stages again.
            self.pipeline.isolate_failures(stage, state, failures)

    async def process_mention(self, mention: Mention) -> Record | StageFailure:
        """Enrich a mention that is on no topic. Its failure does not count toward a stage's failure rate."""
        state = self.pipeline.create_batch([mention])
        state.is_monitored = False
        for stage in self.pipeline.stages:
            await self.run_stage(stage, state)
        (result,) = self.pipeline.iter_results(state)
        return result


def build_steps(
    runner: AsyncStageRunner,
    router: Router,
    producer: BatchProducer,
    offset_manager: OffsetManager,
    metrics: WorkerMetrics,
    observe_batch: BatchObserver,
) -> dict[str, Step]:
    """Return the function that each agent applies to a batch, by agent name and in order."""
    pipeline = runner.pipeline

    async def receive_batch(batch: RecordBatch) -> None:
        with metrics.time_stage("receive"):
            router.decode_batch(batch)
            mentions = [item for item in batch.decoded if isinstance(item, Mention) and not item.deleted]
            batch.state = pipeline.create_batch(mentions)

    async def run_stage(stage: AnyStage, batch: RecordBatch) -> None:
        if batch.lease.is_active:
            with metrics.time_stage(stage.name):
                await runner.run_stage(stage, batch.state)

    async def publish_batch(batch: RecordBatch) -> None:
        if await offset_manager.can_publish(batch):
            records: list[Record] = []
            with metrics.time_stage("publish"):
                outputs = router.route_batch(batch, _collect_records(pipeline.iter_results(batch.state), records))
            with metrics.time_stage("observe"):
                observe_batch(batch, records)
            batch.delivery_futures = await producer.send(outputs, batch.lease)

    steps: dict[str, Step] = {"receive": receive_batch}
    steps |= {stage.name: partial(run_stage, stage) for stage in pipeline.stages}
    return steps | {"publish": publish_batch, "acknowledge": offset_manager.acknowledge_batch}


def chain_agents(app: faust.App, steps: dict[str, Step], guard: ErrorGuard) -> ChannelT[Any]:
    """Create an agent for each step that feeds the next one's channel, and return the first channel.

    Args:
        app: The Faust app.
        steps: The result of `build_steps`.
        guard: Must stop the worker on any error. Faust would restart the agent and continue without the batch.
    """
    channels = [app.channel(maxsize=MAX_BATCHES_IN_FLIGHT) for _ in steps]
    for (name, step), input_channel, output_channel in zip(steps.items(), channels, [*channels[1:], None], strict=True):
        app.agent(input_channel, name=name)(_create_agent(step, output_channel, guard))
    return channels[0]


def _collect_records(
    results: Iterable[Record | StageFailure], records: list[Record]
) -> Iterator[Record | StageFailure]:
    """Yield `results`, and append the records to `records`. Free the tokens that the live page cannot show."""
    for result in results:
        if isinstance(result, dict):
            records.append(result)
            if len(records) > MAX_MENTIONS:
                records[-MAX_MENTIONS - 1]["enrichment"]["tokens"] = []
        yield result


def _create_agent(step: Step, output_channel: ChannelT[Any] | None, guard: ErrorGuard) -> Callable[[Any], Any]:
    async def process_batches(batches: AsyncIterable[Any]) -> None:
        async for batch in batches:
            await step(batch)
            if output_channel is not None:
                await output_channel.put(batch)

    async def run_agent(batches: AsyncIterable[Any]) -> None:
        await guard(process_batches(batches))

    return run_agent
