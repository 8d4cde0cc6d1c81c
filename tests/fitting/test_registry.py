"""A new method is one scorer, one solver and one registry entry."""

from dataclasses import dataclass
from typing import ClassVar

import pytest

from tagloom.arrays import FloatArray, normalize_rows
from tagloom.model import export_version, load_model
from tagloom.model.scorers import SCORERS
from tagloom_training.estimators import MethodClassifier
from tagloom_training.methods import METHOD_SPECS, SETTINGS_TYPES, MethodSpec, register_method
from tests.methods.problems import compute_map, make_clusters
from tests.support.collections import fit_collection, generate_collection


@dataclass(frozen=True)
class CentroidScorer:
    is_bounded: ClassVar = False

    centroids: FloatArray

    def predict(self, inputs):
        return inputs.vectors @ self.centroids.T

    def export(self, merger):
        return CentroidScorer(merger.remove_photos(self.centroids.T).T)


@dataclass(frozen=True)
class CentroidSettings:
    scale: float = 1.0


def fit_centroids(data, settings):
    return CentroidScorer(settings.scale * normalize_rows(data.present.T @ data.vectors))


class CentroidClassifier(MethodClassifier):
    method, setting_names = "centroid", {}

    def __init__(self, random_state=0):
        self.random_state = random_state


@pytest.fixture(autouse=True)
def registered_method():
    register_method("centroid", MethodSpec(CentroidScorer, fit_centroids, CentroidSettings(), {"scale": 2}))
    yield
    for registry in METHOD_SPECS, SCORERS, SETTINGS_TYPES:
        del registry["centroid"]


def test_a_registered_method_is_tuned_blended_stored_exported_and_served(tmp_path):
    collection = generate_collection(200, 12)
    model = fit_collection(collection, tmp_path / "version")
    assert "centroid" in model.methods
    assert "methods.centroid.scale" in model.manifest.hyperparameters
    assert "centroid:soft_logit" in model.weights.ensemble.calibrations["tag"].networks["blend"].input_names
    truth = collection.present.toarray()
    assert compute_map(model.predict_scores(collection.features, "centroid"), truth) > truth.mean() + 0.1
    export_version(tmp_path / "version", tmp_path / "export")
    assert "centroid" in load_model(tmp_path / "export").methods


def test_a_registered_method_works_as_an_estimator():
    vectors, labels = make_clusters(100, noise=0.15)
    assert compute_map(CentroidClassifier().fit(vectors, labels).predict_proba(vectors), labels) > 0.95
