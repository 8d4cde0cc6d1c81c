import pytest

from tagloom.repository import ModelRepository


@pytest.fixture
def repository(tmp_path):
    with ModelRepository.open(tmp_path / "model", database_url="", create=True) as opened:
        yield opened
