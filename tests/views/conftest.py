import pytest

from tests.reports import varied_run


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    return varied_run(tmp_path_factory.mktemp("store"))
