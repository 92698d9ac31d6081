import os

import pytest

from tests.browser import driving


# The scope is one module, because Playwright occupies the thread's event loop, which other tests need.
@pytest.fixture(scope="module")
def browser():
    try:
        with driving.chromium() as launched:
            yield launched
    except driving.NoBrowserError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a run's report. Afterwards the page must have had no error, and must fit its window."""
    pages = []

    def open_report(run, width=1280, theme="light", **options):
        page = driving.watched_page(browser, viewport={"width": width, "height": 800}, color_scheme=theme)
        pages.append(page)
        page.goto(run.to_html(tmp_path / "report.html", **options).as_uri())
        driving.settle(page)
        return page.locator(".wb-app")

    yield open_report
    for page in pages:
        assert page.problems == [] and page.locator(".wb-failure").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        page.close()
