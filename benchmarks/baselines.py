"""What the methods are compared with. Each takes training vectors and labels, and scores test vectors."""

import numpy as np
from scipy.sparse import csr_array
from sklearn.decomposition import NMF
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from tagloom.arrays import BoolArray, FloatArray, get_top_columns, normalize_rows
from tagloom_training.metrics import compute_average_precisions

_NEIGHBOR_COUNT = 20
_TOPICS = 50
_TUNING_LABELS = 24


def predict_neighbors(training: FloatArray, labels: FloatArray, test: FloatArray) -> FloatArray:
    """The labels of the nearest training images, with Gaussian weights."""
    cosines = test @ training.T
    nearest = get_top_columns(cosines, _NEIGHBOR_COUNT)
    weights = np.exp(10 * np.take_along_axis(cosines, nearest, axis=1))
    return np.asarray(np.vecmat(weights / weights.sum(axis=1, keepdims=True), labels[nearest]))


def predict_probe(training: FloatArray, labels: FloatArray, test: FloatArray) -> FloatArray:
    """One class-balanced logistic regression a label, its penalty chosen on a quarter of the training rows."""

    def fit_and_predict(vectors: FloatArray, truth: FloatArray, queries: FloatArray, penalty: float) -> FloatArray:
        model = LogisticRegression(alpha=penalty, class_weight="balanced", max_iter=300)
        return np.array(
            [
                model.fit(vectors, column).predict_proba(queries)[:, 1] if np.ptp(column) else 0 * queries[:, 0]
                for column in truth.T
            ]
        ).T

    random = np.random.default_rng(0)
    is_validation = random.random(len(training)) < 0.25
    tuning_labels = labels[
        :,
        random.permutation(np.flatnonzero(labels[is_validation].any(axis=0) & labels[~is_validation].any(axis=0)))[
            :_TUNING_LABELS
        ],
    ]
    mean_precisions = {
        value: compute_average_precisions(
            fit_and_predict(training[~is_validation], tuning_labels[~is_validation], training[is_validation], value),
            csr_array(tuning_labels[is_validation]),
        ).mean()
        for value in (1 / 0.3, 1 / 3, 1 / 30)
    }
    return fit_and_predict(training, labels, test, max(mean_precisions, key=mean_precisions.__getitem__))


def predict_svms(training: FloatArray, labels: FloatArray, test: FloatArray) -> FloatArray:
    """One Gaussian-kernel SVM a label, as in all the baselines of Qi et al."""
    gram, test_gram = rbf_kernel(training, gamma=1), rbf_kernel(test, training, gamma=1)
    model = SVC(C=3, kernel="precomputed")
    return np.array(
        [
            model.fit(gram, column).decision_function(test_gram) if np.ptp(column) else 0 * test_gram[:, 0]
            for column in labels.T
        ]
    ).T


def predict_paradigms(
    training: FloatArray, concepts: FloatArray, annotated: BoolArray, tags: FloatArray, test: FloatArray
) -> dict[str, FloatArray]:
    """Content alone, context alone, and their two fusions (Qi et al., sections 6.3 and 6.4).

    The context is PLSI's topics, which is NMF under the KL divergence. An image without tags, as every test image
    is, takes the topics of its nearest tagged images.
    """
    tagged = tags.any(axis=1)
    plsi = NMF(_TOPICS, beta_loss="kullback-leibler", solver="mu", init="nndsvda", max_iter=300, random_state=0)
    tagged_topics = normalize_rows(plsi.fit_transform(csr_array(tags[tagged])))
    topics, test_topics = (
        normalize_rows(predict_neighbors(training[tagged], tagged_topics, vectors)) for vectors in (training, test)
    )
    topics[tagged] = tagged_topics
    content = predict_svms(training[annotated], concepts[annotated], test)
    context = predict_svms(topics[annotated], concepts[annotated], test_topics)
    joined, test_joined = normalize_rows(np.hstack([training, topics])), normalize_rows(np.hstack([test, test_topics]))
    early = predict_svms(joined[annotated], concepts[annotated], test_joined)
    return {"CMR": content, "CxMR": context, "early fusion": early, "late fusion": content + context}
