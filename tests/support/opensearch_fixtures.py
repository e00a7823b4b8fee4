"""OpenSearch fixtures. tests/conftest.py loads them as a plugin, so the whole session shares one server."""

import uuid
from collections.abc import Iterator

import pytest

from tests.support.kafka_fixtures import run_server_or_skip
from tests.support.kafka_harness import Deployment
from tests.support.opensearch_server import OpenSearch
from tests.support.search_deployment import SearchDeployment


@pytest.fixture(scope="session")
def opensearch() -> Iterator[OpenSearch]:
    """A running OpenSearch node."""
    yield from run_server_or_skip(OpenSearch)


@pytest.fixture
def index_name() -> str:
    """An unused index name."""
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def search_deployment(kafka: Deployment, opensearch: OpenSearch) -> SearchDeployment:
    """A fresh namespace with its input and output topics."""
    return SearchDeployment(kafka, opensearch)
