"""The log contains neither posts nor secrets, and in the JSON format every line is JSON."""

import os
import subprocess
import sys

import orjson
import pytest

# Simulates a library and this package, each failing on a post.
FAILING_SCRIPT = """
import asyncio, logging, sys, threading, warnings
from mentionflow.errors import MentionflowError
from mentionflow.settings import Settings
from mentionflow.observability.logging import logging_context

post, password = sys.argv[1:3]

async def look_up_post():
    return {}[post]

async def leak_task():
    asyncio.create_task(look_up_post())
    await asyncio.sleep(0)

with logging_context(Settings()):
    logging.getLogger("aiokafka").warning("login with %s failed\\npermanently", password)
    logging.getLogger("aiokafka").error("crashed: %r", ValueError(post))
    logging.getLogger("aiokafka").debug("fetched %s", post)
    warnings.warn("a library's warning")
    asyncio.run(leak_task())
    thread = threading.Thread(target=float, args=(post,))
    thread.start()
    thread.join()
    try:
        int(post)
    except ValueError as error:
        raise (MentionflowError("a clear cause") if sys.argv[3] == "expected" else RuntimeError(post)) from error
"""
POST, PASSWORD = "a private remark", "hunter-2"
PASSWORD_VARIABLE = {"MENTIONFLOW_OPENSEARCH_PASSWORD": PASSWORD}
URL_VARIABLE = {"MENTIONFLOW_OPENSEARCH_URL": f"https://me:{PASSWORD}@localhost:9200"}


def run_failing_script(log_format, error_kind, secret_variable=PASSWORD_VARIABLE):
    variables = os.environ | {"MENTIONFLOW_LOG_FORMAT": log_format, **secret_variable}
    command = [sys.executable, "-c", FAILING_SCRIPT, POST, PASSWORD, error_kind]
    process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    return process.stderr


@pytest.mark.parametrize(("log_format", "secret_variable"), [("text", PASSWORD_VARIABLE), ("json", URL_VARIABLE)])
def test_log_has_error_types_and_frames_without_posts_or_secrets(log_format, secret_variable):
    log = run_failing_script(log_format, "unexpected", secret_variable)
    assert POST not in log
    assert PASSWORD not in log
    for expected in ("login with *** failed", "crashed: 'ValueError'", "in look_up_post", "KeyError", "RuntimeError"):
        assert expected in log


def test_json_log_is_json_including_fatal_error():
    lines = [orjson.loads(line) for line in run_failing_script("json", "expected").splitlines()]
    assert [line["level"] for line in lines] == ["warning", "error", "warning", "error", "error", "critical"]
    assert lines[0]["time"].endswith("+00:00")
    assert lines[-1]["message"] == "a clear cause"
