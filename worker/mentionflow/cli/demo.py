"""`mentionflow demo`: the real worker on sample mentions, with librdkafka's mock cluster as an embedded broker."""

import logging
import os
import random
import sys
import threading
import time
import webbrowser
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from importlib.resources import files
from typing import Any

from confluent_kafka import Producer
from rich.console import Console

from mentionflow.cli.options import ENRICHMENT, with_settings
from mentionflow.cli.topics import format_as_text, is_output_retraction
from mentionflow.errors import MentionflowError
from mentionflow.kafka.admin import DEFAULT_MAX_MESSAGE_BYTES, get_output_topics
from mentionflow.kafka.producer import SendFunction, open_sender
from mentionflow.kafka.reader import tail_topics
from mentionflow.mention import parse_mention
from mentionflow.observability.logging import configure_logging
from mentionflow.pipeline import Pipeline
from mentionflow.runtime import stop_on_signals
from mentionflow.server.app import serve_service_endpoints
from mentionflow.settings import Settings
from mentionflow.worker.worker import Worker

CLIENT_OPTIONS = {"api_version": (2, 3)}
"""Arguments for kafka-python clients, which cannot detect the mock cluster's version."""


@contextmanager
def run_embedded_broker(topics: Sequence[str]) -> Iterator[str]:
    """Yield the address of a broker with `topics`. It keeps the last 5 MB of each partition, in memory."""
    owner = Producer({"test.mock.num.brokers": 1, "log_level": 3})
    try:
        for topic in topics:
            owner.list_topics(topic, timeout=10)  # The mock has no CreateTopics, but creates a topic on first use.
        (broker,) = owner.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"
    finally:
        owner.close()


_OUTPUT_TIMEOUT_SECONDS = 120
_PAUSE_SECONDS = 0.4


@with_settings(*ENRICHMENT, "live_page", "http_port")
def demo(settings: Settings) -> None:
    """Start a broker and a worker inside this process, stream sample mentions through them, and show the output.

    On a terminal, or with --live-page, it then serves the live page on a free port until Ctrl-C.
    """
    configure_logging(logging.ERROR, settings)
    console = Console(soft_wrap=True, highlight=False)
    samples = files("mentionflow.cli").joinpath("samples.jsonl").read_bytes().splitlines()
    outputs = get_output_topics(settings)
    with run_embedded_broker([settings.input_topic, *outputs]) as address:
        settings = _build_demo_settings(settings, address)
        worker = Worker(settings, **CLIENT_OPTIONS)
        console.print(f"Started an embedded broker on {address}. Starting the worker...", style="dim")
        with (
            serve_service_endpoints(settings, worker) if settings.live_page else nullcontext() as url,
            _run_worker_in_thread(worker, settings) as worker_future,
            open_sender(settings, settings.input_topic, DEFAULT_MAX_MESSAGE_BYTES) as send,
            closing(tail_topics(settings, outputs, from_beginning=True, follow=True, **CLIENT_OPTIONS)) as batches,
        ):
            for sample in samples:
                send([(parse_mention(sample).id, sample)])
                for record in _wait_for_output(batches, worker_future, settings):
                    console.print()
                    console.print(format_as_text(record, settings))
                if console.is_terminal:
                    time.sleep(_PAUSE_SECONDS)
            console.print(f"\n{len(samples)} mentions went from {settings.input_topic} through the worker.")
            if url:
                stop_on_signals(worker.stop)
                console.print(f"The live page shows them repeatedly, until Ctrl-C: {url}", style="bold", markup=False)
                _open_browser(url)
                _send_samples_repeatedly(samples, send, worker_future)
    console.print('Next:\n  mentionflow enrich --text "luv my nissan"\n  mentionflow run --bootstrap-servers HOST:PORT')


def _build_demo_settings(settings: Settings, address: str) -> Settings:
    """Ignore the cluster, input format and bind address that the user's environment variables describe."""
    overrides: dict[str, object] = {"bootstrap_servers": address, "security_protocol": "PLAINTEXT"}
    overrides |= {"sasl_password": None, "http_host": "127.0.0.1", "live_page_token": None}
    overrides |= {"format": "mentionflow", "fields": None, "auto_offset_reset": "earliest"}
    defaults = {"live_page": sys.stdout.isatty(), "http_port": 0}
    unset = {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=overrides | unset)


def _open_browser(url: str) -> None:
    # Without a desktop, `webbrowser` would start a text browser in this terminal.
    has_desktop = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if has_desktop and sys.stdout.isatty():
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


def _send_samples_repeatedly(samples: list[bytes], send: SendFunction, worker_future: Future[None]) -> None:
    while not worker_future.done():
        sample = random.choice(samples)
        send([(parse_mention(sample).id, sample)])
        time.sleep(random.uniform(0, 3 * _PAUSE_SECONDS))


@contextmanager
def _run_worker_in_thread(worker: Worker, settings: Settings) -> Iterator[Future[None]]:
    limits = dict.fromkeys(get_output_topics(settings), DEFAULT_MAX_MESSAGE_BYTES)
    with ThreadPoolExecutor(1) as executor:
        worker_future = executor.submit(worker.run, Pipeline(settings), limits)
        try:
            yield worker_future
        finally:
            worker.stop()
        worker_future.result()


def _wait_for_output(batches: Iterator[list[Any]], worker_future: Future[None], settings: Settings) -> list[Any]:
    deadline = time.monotonic() + _OUTPUT_TIMEOUT_SECONDS
    while not (records := [record for record in next(batches) if not is_output_retraction(record, settings)]):
        if worker_future.done():
            worker_future.result()  # Raises the error that stopped the worker.
        if time.monotonic() > deadline:
            raise MentionflowError(f"the demo's worker published nothing for {_OUTPUT_TIMEOUT_SECONDS} s")
    return records
