"""The worker's lifecycle: start, run until a stop request or a failure, drain, and exit."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka.structs import TopicPartition
from faust.types import ChannelT

from mentionflow.errors import KafkaClientError, MentionflowError, StageError
from mentionflow.kafka.admin import SizeLimits, get_output_topics, prepare_topics, read_topic_id
from mentionflow.kafka.changelog import ChangelogConsumer
from mentionflow.kafka.clients import translate_kafka_errors
from mentionflow.kafka.dead_letters import MIN_MESSAGE_BYTES
from mentionflow.kafka.group_settings import SettingsSnapshot
from mentionflow.kafka.patches.faust import BatchApp
from mentionflow.kafka.producer import BatchProducer, BatchTooLargeError, open_producer
from mentionflow.mention import Mention, Record, create_mention
from mentionflow.ml.blas import limit_blas_threads
from mentionflow.observability.lag import LagMonitor
from mentionflow.observability.metrics import TextMetrics, WorkerMetrics
from mentionflow.pipeline import Pipeline
from mentionflow.runtime import configure_gc, stop_on_signals
from mentionflow.server.app import serve_service_endpoints
from mentionflow.server.live_page import Feed, Snapshot, create_view
from mentionflow.settings import Settings
from mentionflow.worker.agents import AsyncStageRunner, build_steps, chain_agents
from mentionflow.worker.checkpoint import OffsetManager
from mentionflow.worker.routing import RecordBatch, Router

log = logging.getLogger(__name__)

MAX_BATCH_RECORDS = 1000
# A stage that runs in a thread is slow. It gets smaller batches, so that those in flight still drain within seconds.
MAX_THREADED_BATCH_RECORDS = 40
# With the time to commit and to leave the group, this stays within the 10 s that `docker stop` allows.
DRAIN_TIMEOUT_SECONDS = 5
TRY_TEXT_TIMEOUT_SECONDS = 10


def run_worker(settings: Settings) -> None:
    """Run one worker and its HTTP endpoints in this process, until SIGTERM or SIGINT."""
    worker = Worker(settings)
    stop_on_signals(worker.stop)
    with serve_service_endpoints(settings, worker):
        worker.prepare_and_run()


class Worker:
    """One member of the consumer group. All methods except `run` and `prepare_and_run` may be called from any thread.

    Args:
        settings: The worker's settings.
        **admin_options: Further arguments for the admin client that reads the input topic's ID.

    Attributes:
        registry: The worker's Prometheus metrics.
    """

    _text_metrics: TextMetrics

    def __init__(self, settings: Settings, **admin_options: Any) -> None:
        self._settings = settings
        self._read_topic_id = partial(read_topic_id, settings, settings.input_topic, **admin_options)
        self._commit_metadata = SettingsSnapshot.from_settings(settings).encode()
        self._metrics = WorkerMetrics()
        self._lag_monitor = LagMonitor(settings, settings.input_topic, settings.consumer_group)
        self.registry = self._metrics.registry
        self.registry.register(self._lag_monitor)
        self._feed = Feed()
        self._stage_runner: AsyncStageRunner | None = None
        self._offset_manager: OffsetManager | None = None
        self._is_stopping = False
        self._loop_ticked_at: float | None = None
        self._error: Exception | None = None

    def stop(self) -> None:
        """Request that `run` drains, commits and returns."""
        self._is_stopping = True

    def check_health(self) -> str | None:
        """Return why the worker needs a restart, or None. A Kafka outage is no such reason."""
        limit = self._settings.stall_seconds
        if self._loop_ticked_at is not None and time.monotonic() - self._loop_ticked_at > limit:
            return f"the event loop has been blocked for more than {limit:g} s"
        return self._lag_monitor.check_progress()

    def check_readiness(self) -> str | None:
        """Return why the worker cannot process records now, or None."""
        offset_manager = self._offset_manager
        if self._is_stopping:
            return "stopping"
        if offset_manager is None:
            return "starting"
        return self._lag_monitor.check_broker() or (None if offset_manager.is_member else "not in the consumer group")

    def get_snapshots(self) -> list[Snapshot]:
        """Return the live page's data."""
        return [self._feed.take_snapshot()]

    def try_text(self, text: str) -> Record:
        """Enrich `text` with the running pipeline, without publishing it, and return its view for the live page.

        Raises:
            MentionflowError: The worker is not running or is busy, or a stage fails on `text`.
        """
        if (runner := self._stage_runner) is None:
            raise MentionflowError("the worker is not running")
        mention = create_mention({"id": "tried", "content": text})
        try:
            future = asyncio.run_coroutine_threadsafe(runner.process_mention(mention), runner.loop)
            result = future.result(TRY_TEXT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise MentionflowError(f"the worker was busy for {TRY_TEXT_TIMEOUT_SECONDS} s") from None
        if not isinstance(result, dict):
            raise StageError(f"the {result.stage} stage fails on this text")
        return create_view(result)

    def prepare_and_run(self) -> None:
        """Load the models, prepare the topics, read the catalog and the corrections, and call `run`."""
        settings = self._settings
        pipeline = Pipeline(settings)
        changelog_topics = [settings.catalog_topic, settings.feedback_topic]
        limits = prepare_topics(settings, get_output_topics(settings), changelog_topics)
        pipeline.warm_up()
        self._metrics.track_linking_state(pipeline.linking_state)
        changelog = ChangelogConsumer(settings, pipeline.linking_state, self._metrics.count_change)
        with changelog.run_in_background(self.stop, lambda: self._is_stopping), self._lag_monitor.run_in_background():
            configure_gc()
            self.run(pipeline, limits)

    def run(self, pipeline: Pipeline, limits: SizeLimits) -> None:
        """Enrich the input topic until `stop`. On any failure, raise without committing.

        Args:
            pipeline: The loaded pipeline.
            limits: The size limit of each output topic.
        """
        self._text_metrics = TextMetrics(pipeline, self.registry)
        while not self._is_stopping:
            for topic, limit in limits.items():
                if limit < MIN_MESSAGE_BYTES:
                    raise KafkaClientError(
                        f"max.message.bytes of {topic} is {limit}; the minimum is {MIN_MESSAGE_BYTES}"
                    )
            try:
                with translate_kafka_errors(self._settings), limit_blas_threads():
                    asyncio.run(self._run_app(pipeline, limits))
            except BatchTooLargeError as error:
                # After an exit, the restarted worker would fail on the same record.
                limits = {**limits, error.topic: error.size // 2}
                log.warning("%s rejected %d bytes: rejoining with half of that as its limit", error.topic, error.size)
        log.info("Stopped")

    async def _run_app(self, pipeline: Pipeline, limits: SizeLimits) -> None:
        self._error = None
        async with open_producer(self._settings, limits) as producer:
            app = BatchApp(self._settings)
            try:
                await self._consume_input(app, pipeline, Router(self._settings, limits), producer)
            finally:
                self._offset_manager = self._stage_runner = None
                # Leaving the group frees the partitions at once, instead of after the session timeout.
                with suppress(TimeoutError):
                    await asyncio.wait_for(app.stop(), 1.5)

    async def _consume_input(self, app: BatchApp, pipeline: Pipeline, router: Router, producer: BatchProducer) -> None:
        settings, consumer = self._settings, app.batch_consumer
        offset_manager = OffsetManager(consumer, settings, self._metrics, self._read_topic_id, self._commit_metadata)
        consumer.before_rebalance = lambda: self._capture_error(offset_manager.drain_and_commit())
        consumer.after_rebalance = self._handle_assignment
        consumer.on_offset_reset = partial(self._handle_offset_reset, offset_manager)
        self._stage_runner = AsyncStageRunner(pipeline)
        steps = build_steps(self._stage_runner, router, producer, offset_manager, self._metrics, self._observe_batch)
        first_channel = chain_agents(app, steps, self._capture_error)
        await app.start()
        await consumer.subscribe([settings.input_topic])
        self._offset_manager = offset_manager
        log.info("Reading %s in the group %s", settings.input_topic, settings.consumer_group)

        has_threaded_stage = any(stage.run_in_thread for stage in pipeline.stages)
        max_records = MAX_THREADED_BATCH_RECORDS if has_threaded_stage else MAX_BATCH_RECORDS
        loops = [_feed_agents(offset_manager, first_channel, max_records), offset_manager.run_commit_loop()]
        background_tasks = [asyncio.create_task(self._capture_error(loop)) for loop in loops]
        try:
            while not (self._is_stopping or self._error):
                self._loop_ticked_at = time.monotonic()
                await asyncio.sleep(0.1)
        finally:
            for task in background_tasks:
                task.cancel()
        if not self._error:
            await self._capture_error(_drain_batches(offset_manager))
        if self._error:
            raise self._error

    def _handle_assignment(self, partitions: set[TopicPartition]) -> None:
        self._lag_monitor.partitions = numbers = {partition.partition for partition in partitions}
        listed = ", ".join(map(str, sorted(numbers)))
        log.info("Joined the group, with %s", f"partitions {listed}" if listed else "no partition: on standby")
        self._metrics.count_assignment(len(partitions))

    def _handle_offset_reset(
        self, offset_manager: OffsetManager, partition: TopicPartition, old_offset: int, new_offset: int
    ) -> None:
        self._lag_monitor.record_offset_reset(partition, old_offset, new_offset)
        offset_manager.invalidate_topic_id()

    def _observe_batch(self, batch: RecordBatch, records: list[Record]) -> None:
        if records:
            self._text_metrics(batch.state.batch, records)
        if self._settings.live_page:
            self._feed.add_records(
                records, {item.id for item in batch.decoded if isinstance(item, Mention) and item.deleted}
            )

    async def _capture_error(self, awaitable: Awaitable[None]) -> None:
        """Await an agent or a background task. The first error of any of them ends the run."""
        try:
            await awaitable
        except Exception as error:
            self._error = self._error or error


async def _feed_agents(offset_manager: OffsetManager, channel: ChannelT[Any], max_records: int) -> None:
    async for batch in offset_manager.fetch_batches(max_records):
        await channel.put(batch)  # type: ignore[arg-type]


async def _drain_batches(offset_manager: OffsetManager) -> None:
    log.info("Stopping: finishing the records in flight")
    try:
        await asyncio.wait_for(offset_manager.drain_and_commit(DRAIN_TIMEOUT_SECONDS), DRAIN_TIMEOUT_SECONDS + 2)
    except TimeoutError:
        raise KafkaClientError("Kafka did not answer the last commit: the latest records will be read again") from None
