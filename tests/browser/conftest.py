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
