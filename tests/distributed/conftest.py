import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="session")
def on_two_ranks():
    ranks = Ranks()
    yield ranks
    ranks.close()
