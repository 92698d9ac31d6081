import os

import pytest

from tests.browser import driving


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop, which other tests need.
def browser():
    try:
        with driving.chromium() as launched:
            yield launched
    except driving.NoBrowserError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
