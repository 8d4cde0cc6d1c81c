import shutil

import pytest


@pytest.fixture
def model_directory(drawn_model, tmp_path_factory):
    """A copy of `drawn_model` that the test may modify."""
    return shutil.copytree(drawn_model, tmp_path_factory.mktemp("annotation") / "model")
