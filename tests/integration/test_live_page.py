"""The live page in a real browser."""

import os
import pty
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

from tests.support.browser import start_browser
from tests.support.live_page import serve_live_page
from tests.support.servers import wait_until

TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def browser():
    with start_browser() as browser:
        yield browser


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(element => element.textContent)"
    return browser.execute_script(script, selector)


def get_requested_urls(browser):
    return set(browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)"))


def drain_terminal(descriptor):
    with suppress(OSError):
        while os.read(descriptor, 4096):
            pass
    os.close(descriptor)


def test_demo_on_terminal_opens_page_and_exits_on_sigint(browser, tmp_path):
    url_file = tmp_path / "url"
    variables = os.environ | {"BROWSER": f"sh -c 'echo $0 > {url_file}' %s"}
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "mentionflow", "demo"]
    with subprocess.Popen(command, env=variables, stdout=terminal, stderr=subprocess.PIPE) as demo:
        os.close(terminal)
        threading.Thread(target=drain_terminal, args=(controller,), daemon=True).start()
        try:
            wait_until(lambda: demo.poll() is not None or (url_file.exists() and url_file.read_text()), "the URL", 300)
            browser.get(url_file.read_text().strip())
            wait_until(lambda: int(*get_texts(browser, "#total")) > 10, "the samples to repeat")
            assert "Chicago" in get_texts(browser, "#mentions mark[data-type=location]")
            assert "luv" in get_texts(browser, "#mentions u")
            assert any("love my new" in line for line in get_texts(browser, "#mentions .normal"))
            assert get_texts(browser, "#entities li")
            wait_until(lambda: float(*get_texts(browser, "#rate")) > 0, "a positive rate")

            browser.find_element("id", "text").send_keys("I am flying to Paris 2morrow")
            wait_until(lambda: get_texts(browser, "#result .normal") == ["I am flying to Paris tomorrow"], "the result")
            assert get_texts(browser, "#result mark") == ["Paris"]
            assert "Paris" not in get_texts(browser, "#mentions mark")
            assert browser.get_log("browser") == []

            demo.send_signal(signal.SIGINT)
            assert (demo.communicate(timeout=60)[1], demo.returncode) == (b"", 0)
            wait_until(lambda: get_texts(browser, "#state") == ["the worker is not responding"], "the offline state")
        finally:
            demo.kill()


def test_page_escapes_markup_and_aligns_highlights_after_emoji(browser, enricher):
    markup = "<img src=x onerror=\"document.title='run'\"><b>bold</b></script>"
    text = f"😍👨‍👩‍👧🇳🇱 𝐰𝐨𝐰 I am flying to London tomorrow {markup}"
    [record] = enricher.enrich([{"id": markup, "author": markup, "source": markup, "title": markup, "content": text}])
    entities = record["enrichment"]["entities"]
    entities.insert(0, entities[0] | {"field": "title", "start": 0, "end": 4, "name": markup, "type": markup})
    with serve_live_page(enricher) as server:
        server.service.feed.add_records([record])
        browser.get(server.url)

        assert wait_until(lambda: get_texts(browser, "#mentions .text"), "the post") == [markup, text]
        assert "London" in get_texts(browser, "#mentions mark[data-type=location]")
        assert get_texts(browser, ".author") == [markup]
        assert markup in get_texts(browser, "#entities .name")
        assert (get_texts(browser, "img, b"), browser.title) == ([], "mentionflow")
        assert get_requested_urls(browser) == {f"{server.url}feed"}
        assert not browser.find_element("id", "login").is_displayed()


def test_page_with_token_shows_posts_only_after_login(browser, enricher):
    text = "I am flying to London tomorrow"
    with serve_live_page(enricher, http_host="0.0.0.0", live_page_token=TOKEN) as server:
        server.service.feed.add_records(enricher.enrich([{"id": 1, "content": text}]))
        browser.get(server.url)
        token_input = browser.find_element("id", "token")
        wait_until(token_input.is_displayed, "the login form")
        token_input.send_keys("an-invalid-token\n")
        wait_until(lambda: get_texts(browser, "#login-error") == ["The token is invalid."], "the login error")
        assert "London" not in browser.page_source

        token_input.send_keys(f"{TOKEN}\n")
        assert wait_until(lambda: get_texts(browser, "#mentions .text"), "the post") == [text]
        browser.find_element("id", "text").send_keys("I am flying to Paris tomorrow")
        wait_until(lambda: get_texts(browser, "#result mark") == ["Paris"], "the result")
        assert {browser.current_url, *get_requested_urls(browser)} == {
            server.url + path for path in ("", "feed", "try")
        }

        browser.refresh()
        assert wait_until(lambda: get_texts(browser, "#mentions .text"), "the post after a reload") == [text]
        assert not browser.find_element("id", "login").is_displayed()
