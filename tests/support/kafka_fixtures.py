from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.kafka_broker import Broker
from tests.support.kafka_harness import Deployment
from tests.support.servers import Server, run_server


def run_server_or_skip[S: Server](server_class: type[S]) -> Iterator[S]:
    if missing := server_class.find_missing_tools():
        pytest.skip(f"{server_class.name} needs {' and '.join(missing)}, which this machine lacks")
    with run_server(server_class) as server:
        yield server


@pytest.fixture(scope="session")
def broker() -> Iterator[Broker]:
    yield from run_server_or_skip(Broker)


@pytest.fixture
def kafka(broker: Broker, tmp_path: Path) -> Iterator[Deployment]:
    """A fresh namespace with an input topic."""
    with closing(Deployment(broker.address, tmp_path)) as deployment:
        deployment.create_topic("raw")
        yield deployment
        for worker in deployment.workers:
            print(worker.log)  # pytest shows this when the test fails.
