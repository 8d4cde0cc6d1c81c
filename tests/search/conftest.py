import io
import shutil

import pytest

from tagloom.annotation.tagger import Tagger
from tagloom.indexes import scores, synced
from tagloom.ingestion.uploads import ingest_upload
from tagloom.labels import parse_label
from tagloom.repository import ModelRepository
from tagloom.search import Finder


@pytest.fixture
def repository(drawn_model, tmp_path):
    with ModelRepository.open(shutil.copytree(drawn_model, tmp_path / "model"), database_url="") as opened:
        yield opened


@pytest.fixture
def model(repository):
    return repository.load_model()


@pytest.fixture
def on_disk_indexes(monkeypatch):
    """Lower the thresholds, so that the drawn library gets base layers on disk and several blocks."""
    monkeypatch.setattr(synced, "MAX_IN_MEMORY_ROWS", 30)
    monkeypatch.setattr(synced, "BLOCK_ROWS", 16)
    monkeypatch.setattr(scores, "BLOCK_ROWS", 16)
    monkeypatch.setattr(scores, "_LABEL_TABLE_ROWS", 50)


@pytest.fixture(params=["in memory", "on disk"])
def finder(request, repository, model):
    if request.param == "on disk":
        request.getfixturevalue("on_disk_indexes")
    finder = Finder(repository, model)
    finder.build_indexes()
    yield finder
    finder.close()


@pytest.fixture
def add_image(repository, model):
    """Upload a picture through a separate connection, as another process would, and return its features."""
    with ModelRepository.open(repository.path, database_url="") as other:
        tagger = Tagger(other, model)

        def upload_picture(id, picture, tags=(), format="JPEG", **options):
            picture.save(file := io.BytesIO(), format, **options)
            ingest_upload(tagger, file.getvalue(), id=id, labels=[*map(parse_label, tags)])
            return other.library.get_features(id, tagger.extractor.keys)

        yield upload_picture
