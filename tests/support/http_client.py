"""Sends HTTP requests to the tests' servers, and locates the programs that tests need."""

import shutil
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest


def send_request(url, body=None, **headers):
    """Send a GET request, or a POST request if there is a body. Return the status, headers and text."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=60)) as connection:
        method, data = ("GET", None) if body is None else ("POST", body.encode())
        connection.request(method, f"{parts.path}?{parts.query}", data, headers)
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())


def require_program(*names):
    """Return the path of the first installed program of `names`, or skip the test."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")
