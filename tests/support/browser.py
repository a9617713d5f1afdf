"""The Chromium on PATH, driven by Playwright, with no network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def offline_browser(**options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_chromium(), args=["--disable-gpu", "--disable-quic"]
        )
        try:
            yield browser.new_context(offline=True, **options)
        finally:
            browser.close()
