import pytest

from tests.support.ranks import ranks


@pytest.fixture(scope="module", autouse=True)
def no_rank_is_left():
    yield
    assert ranks() == []
