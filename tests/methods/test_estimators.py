"""One contract for every estimator."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tagloom_training.estimators import MPMF, SC2MR, UC2MR, KernelRidge
from tests.methods.problems import compute_map, make_clusters

X, Y = make_clusters(200, noise=0.15)


@pytest.fixture(params=[SC2MR, UC2MR, MPMF, KernelRidge])
def estimator(request):
    return request.param()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_checks(estimator):
    check_estimator(estimator)


def test_it_predicts_for_samples_it_has_not_seen(estimator):
    estimator.fit(1000 * X[:150] + 7, Y[:150])
    assert compute_map(estimator.predict_proba(1000 * X[150:] + 7), Y[150:]) > 0.95
    assert estimator.score(1000 * X[150:] + 7, Y[150:]) > 0.85


def test_it_takes_unlabelled_rows_and_context_tags(estimator):
    partial = Y[:150] * (np.arange(150) < 40)[:, None]
    estimator.fit(X[:150], partial, context=csr_array(np.hstack([Y, Y])[:150]))
    assert compute_map(estimator.predict_proba(X[150:]), Y[150:]) > 0.95


def test_sparse_labels_clones_and_pickles_give_the_same_scores(estimator):
    scores = estimator.fit(X, Y).predict_proba(X)
    np.testing.assert_array_equal(clone(estimator).fit(X, csr_array(Y)).predict_proba(X), scores)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(X), scores)


def test_it_works_in_a_pipeline_under_a_grid_search(estimator):
    grid = {f"{type(estimator).__name__.lower()}__random_state": [0, 1]}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), estimator), grid, scoring="average_precision", cv=2, error_score="raise"
    )
    assert search.fit(X, Y).best_score_ > 0.95


def test_bad_input_is_named(estimator):
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    for labels in (2 * Y - 1, Y[:5]):
        with pytest.raises(ValueError, match="samples x labels"):
            estimator.fit(X, labels)
    with pytest.raises(ValueError, match="3 features"):
        estimator.fit(X, Y).predict(X[:, :3])


def test_u_c2mr_puts_samples_with_the_same_labels_together():
    latent = UC2MR().fit(X[:150], Y[:150]).transform(X[150:])
    cosines, same = latent @ latent.T, Y[150:] @ Y[150:].T > 0
    assert cosines[same].mean() > cosines[~same].mean() + 0.6
