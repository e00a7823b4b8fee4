"""Headless Chromium, without background network access."""

import os
from contextlib import contextmanager

from selenium import webdriver

from tests.support.http_client import require_program

_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
_FLAGS += " disable-sync disable-dev-shm-usage no-proxy-server window-size=1200,900"


@contextmanager
def start_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium", "chromium-browser", "google-chrome")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _FLAGS.split():
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium refuses to start as root without it.
    with webdriver.Chrome(options, webdriver.ChromeService(require_program("chromedriver"))) as browser:
        yield browser
