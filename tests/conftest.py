"""Shared fixtures, and the rule that a skipped test fails when CI=true."""

import os
import subprocess
import sys
from importlib.util import find_spec

import hypothesis
import pytest

import mentionflow
from mentionflow.settings import ENV_PREFIX

# Loaded here, so that the tests of every directory share one Kafka and one OpenSearch.
pytest_plugins = ["tests.support.kafka_fixtures", "tests.support.opensearch_fixtures"]

IN_CI = os.environ.get("CI") == "true"
MODULES_BY_EXTRA = {"torch": ("torch",), "methods": ("scipy", "spacy", "en_core_web_sm")}

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

# A developer's own settings must not point the tests at their broker.
for variable in [name for name in os.environ if name.upper().startswith(ENV_PREFIX)]:
    del os.environ[variable]


@pytest.fixture(scope="session")
def enricher():
    """One `Enricher` with the default settings."""
    return mentionflow.Enricher()


@pytest.fixture(scope="session")
def cli():
    """A function that runs `mentionflow` in a subprocess and returns the `CompletedProcess`, with text output."""

    def run_command(*arguments, stdin="", **variables):
        command = [sys.executable, "-m", "mentionflow", *map(str, arguments)]
        environment = os.environ | {"COLUMNS": "200"} | variables
        return subprocess.run(command, input=stdin, env=environment, capture_output=True, encoding="utf-8", timeout=300)

    return run_command


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for extra, modules in MODULES_BY_EXTRA.items():
        if item.get_closest_marker(extra) and not all(map(find_spec, modules)):
            pytest.skip(f"needs the {extra} extra, which `make test-extras` installs")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


def _fail_skip_in_ci(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"A skipped test fails when CI=true. {report.longrepr[-1]}"
    return report
