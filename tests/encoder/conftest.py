import pytest

from tagloom.encoders import DEFAULT_ENCODER, ENCODERS
from tagloom.features import DEFAULT_BLOCKS, FeatureExtractor
from tagloom.progress import ignore_progress


@pytest.fixture(scope="session")
def extractor():
    return FeatureExtractor(DEFAULT_BLOCKS)


@pytest.fixture(scope="session")
def graph_path():
    """The default encoder's built image graph."""
    return DEFAULT_ENCODER.image.ensure_built(ignore_progress)


@pytest.fixture(params=ENCODERS)
def encoder(request):
    """Each registered encoder in turn."""
    return ENCODERS[request.param]
