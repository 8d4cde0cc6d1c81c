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

from tagloom.arrays import normalize_rows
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


@pytest.mark.parametrize("estimator_type", [SC2MR, UC2MR, MPMF])
def test_the_latent_space_puts_samples_with_the_same_labels_together(estimator_type):
    latent = estimator_type().fit(X[:150], Y[:150]).transform(X[150:])
    latent = normalize_rows(latent - latent.mean(axis=0))
    cosines, same = latent @ latent.T, Y[150:] @ Y[150:].T > 0
    assert cosines[same].mean() > cosines[~same].mean() + 0.6


def test_the_context_changes_the_default_fit(estimator):
    context = np.eye(2)[(X[:, 0] > 0).astype(int)]
    scores = estimator.fit(X, Y).predict_proba(X)
    assert np.abs(estimator.fit(X, Y, context=context).predict_proba(X) - scores).max() > 1e-3


def test_sparse_features_give_the_same_scores(estimator):
    scores = estimator.fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(estimator.fit(csr_array(X), Y).predict_proba(csr_array(X)), scores)


def test_a_wide_bag_of_words_is_reduced():
    columns = 5_000 * Y.argmax(axis=1)[:, None] + np.random.default_rng(0).integers(0, 10, (200, 5))
    words = csr_array((np.ones(1000), (np.repeat(np.arange(200), 5), columns.ravel())), shape=(200, 20_000))
    assert KernelRidge().fit(words[:150], Y[:150]).score(words[150:], Y[150:]) > 0.95


def test_it_predicts_about_as_many_labels_as_samples_have(estimator):
    tags = np.repeat(Y, 15, axis=1) * (np.random.default_rng(0).random((200, 60)) < 0.2)
    estimator.fit(X[:150], tags[:150])
    for known in (None, tags[150:] * (np.arange(60) % 2)):
        assert estimator.predict(X[150:], known=known).sum(axis=1).mean() == pytest.approx(3, rel=0.5)


@pytest.mark.parametrize("estimator", [SC2MR(), UC2MR(), MPMF(), MPMF(refinement="fold-in"), KernelRidge()], ids=repr)
def test_known_tags_reveal_what_the_features_do_not(estimator):
    noise, twins = np.random.default_rng(0).standard_normal(X.shape), np.hstack([Y, Y])
    estimator.fit(noise[:150], twins[:150])
    assert compute_map(estimator.predict_proba(noise[150:])[:, 4:], Y[150:]) < 0.5
    known = csr_array(np.hstack([Y, 0 * Y])[150:])
    assert compute_map(estimator.predict_proba(noise[150:], known=known)[:, 4:], Y[150:]) > 0.9
    classes = Y.argmax(axis=1)
    estimator.fit(noise[:150], classes[:150], context=Y[:150])
    assert (estimator.predict(noise[150:], context=Y[150:]) == classes[150:]).mean() > 0.8


def test_evidence_of_the_wrong_shape_is_named():
    estimator = KernelRidge().fit(X, Y)
    with pytest.raises(ValueError, match="context has 4 columns, and the estimator was fitted with 0"):
        estimator.predict(X, context=Y)
    with pytest.raises(ValueError, match="known must be a matrix of 200 samples"):
        estimator.predict(X, known=Y[:5])


def test_every_parameter_is_documented(estimator):
    assert [name for name in estimator.get_params() if f"{name}: " not in type(estimator).__doc__] == []
