import pytest

from tests.support.collections import fit_collection


@pytest.fixture(scope="session")
def fit(tmp_path_factory):
    """Fit a collection into a directory that outlives the test, so that its held-out predictions can be read."""
    return lambda collection, **options: fit_collection(collection, tmp_path_factory.mktemp("version"), **options)
