"""Headless Chromium, from PATH."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.conftest import IN_CI

WAIT_MS = 20_000


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if IN_CI else pytest.skip)("Chromium is missing: no `chromium` on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-quic"]
        )


@contextmanager
def tab(browser, url, **options):
    """A page with storage of its own, and the list of its errors and alerts."""
    with browser.new_context(base_url=url, **options) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(WAIT_MS)
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda alert: (problems.append(alert.message), alert.dismiss()))
        yield page, problems
