"""Makes docs/images/report.png from generated clicks: `python -m tests.backtest.picture`."""

import contextlib
import tempfile
from pathlib import Path

from tests.support.backtests import backtest, click_columns, write_csv
from tests.support.browser import offline_browser
from tests.support.java import CHECKOUT

PICTURE = CHECKOUT / "docs" / "images" / "report.png"


def main():
    columns = click_columns(400_000, change_at=240_000)
    del columns["truth"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        data = write_csv(Path("generated-clicks.csv"), columns)
        done = backtest("--data", data, "--label-delay", 100, "--compare", "fm", "--report", "report.html")
        assert done.status == 0, done.err
        with offline_browser(viewport={"width": 1000, "height": 800}) as browser:
            page = browser.new_page()
            page.goto(Path("report.html").resolve().as_uri())
            last = page.locator("section", has=page.locator("#candidates")).bounding_box()
            clip = {"x": 0, "y": 8, "width": 1000, "height": last["y"] + last["height"] + 6}
            page.screenshot(path=PICTURE, full_page=True, clip=clip)


if __name__ == "__main__":
    main()
