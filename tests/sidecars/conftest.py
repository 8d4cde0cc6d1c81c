import json
import shutil
import subprocess

import pytest

from tagloom.repository import ModelRepository
from tests.sidecars.album import Album


@pytest.fixture(autouse=True)
def isolate_user_directories(tmp_path, monkeypatch):
    """Keep the tests away from the default model directory and from darktable's library."""
    (tmp_path / "default-model").mkdir()
    monkeypatch.setenv("TAGLOOM_MODEL", str(tmp_path / "default-model"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def album(tmp_path):
    (tmp_path / "photos").mkdir()
    with ModelRepository.open(tmp_path / "model", create=True) as repository:
        assert repository.library.count_images() == 0  # The runner creates the library before it writes.
        yield Album(tmp_path / "photos", repository)


@pytest.fixture(scope="session")
def exiftool(require):
    """Run ExifTool. Without an assignment among the arguments, return each file's fields."""
    require(shutil.which("exiftool"), "ExifTool is not installed")

    def run_exiftool(*arguments):
        is_writing = any("=" in str(argument) or argument == "-tagsFromFile" for argument in arguments)
        options = ["-q", "-overwrite_original"] if is_writing else ["-j", "-G1", "-struct", "-XMP:all", "-Warning"]
        output = subprocess.run(["exiftool", *options, *arguments], capture_output=True, check=True).stdout
        return None if is_writing else json.loads(output)

    return run_exiftool
