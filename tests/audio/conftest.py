import pytest

from tests.audio.listening import listener


@pytest.fixture(scope="module")
def hear():
    with listener() as hear:
        yield hear
