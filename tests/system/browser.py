"""A real browser at a phone's size."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

_TIMEOUT_MILLISECONDS = 90_000
# What Chromium logs for a failed request, which a test may cause on purpose.
_REQUEST_FAILURE_TEXTS = ("net::ERR", "status of 400", "status of 503")

requires_chromium = pytest.mark.skipif(
    not shutil.which("chromium"), reason="chromium is not installed"
)
expect.set_options(timeout=_TIMEOUT_MILLISECONDS)


@asynccontextmanager
async def open_phone_page():
    """Yield a page on which any error, a policy violation included, fails the test."""
    errors = []

    def record_console_message(message):
        if not any(text in message.text for text in _REQUEST_FAILURE_TEXTS):
            errors.append(message.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 360, "height": 740})
        page.set_default_timeout(_TIMEOUT_MILLISECONDS)
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", record_console_message)
        yield page
        await browser.close()
    assert errors == []


async def has_horizontal_overflow(page):
    return await page.evaluate("document.documentElement.scrollWidth > innerWidth")
