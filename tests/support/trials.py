"""Trials of a growing collection. `benchmarks.growth` runs them on photos, and the tests on generated features."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from tagloom.annotation.ranking import compute_accepted
from tagloom.arrays import BoolArray, Features, FloatArray, IntArray
from tagloom.encoders import get_encoder
from tagloom.labels import Label
from tagloom.library import TrainingCollection
from tagloom.metadata.capture import CaptureMetadata
from tagloom.model import Model
from tagloom.starter import STARTER_THRESHOLD, load_starter_vocabulary
from tagloom_training.metrics import compute_average_precisions
from tests.support.collections import create_collection, fit_collection, select_features

type Route = Literal["table", "feedback"]

_DAY_SECONDS = 86_400
_PLACES = ("Lisbon", "Lake Tahoe", "Hallstatt", "Cornwall", "Kyoto")


def measure_growth(
    training: TrainingCollection, test: TrainingCollection, counts: Sequence[int], route: Route, seed: int = 0
) -> Iterator[tuple[float, float]]:
    """Yield test mAP and the F1 of accepted labels, with each of `counts` examples per label.

    An example gets only the label that it is an example of, and the other training images stay untagged.
    """
    truth, test_truth = training.present.toarray() > 0, test.present.toarray() > 0
    order = np.random.default_rng(seed).permutation(len(truth))
    ranks = np.zeros(truth.shape, dtype=np.intp)
    ranks[order] = truth[order].cumsum(axis=0)
    for count in counts:
        given = truth & (ranks <= count)
        if count:
            listed, accepted = (given, None) if route == "table" else (np.zeros_like(given), given)
            model = fit_collection(create_collection(training.features, training.labels, listed, accepted))
            columns = [model.get_column(label.kind, label.name) or 0 for label in training.labels]
            all_scores = model.predict_scores(test.features)
            scores, is_accepted = all_scores[:, columns], compute_accepted(model, all_scores)[:, columns]
        else:
            scores = predict_zero_shot(test.features, [label.name for label in training.labels])
            is_accepted = scores >= STARTER_THRESHOLD
        f1 = 2 * (is_accepted & test_truth).sum() / (is_accepted.sum() + test_truth.sum())
        yield float(np.nanmean(compute_average_precisions(scores, csr_array(test_truth)))), float(f1)


def predict_zero_shot(features: Features, names: Sequence[str]) -> FloatArray:
    """Return images x names: the scores that `label=NAME` gets from the starter."""
    encoder = get_encoder(features)
    assert encoder is not None
    vocabulary = load_starter_vocabulary(encoder)
    texts = vocabulary.encode_names(names, encoder)
    return vocabulary.predict_names(features[encoder.name], names, texts, encoder.get_tokens(features))


def measure_starter_retention(collection: TrainingCollection, tagged_count: int) -> float:
    """Return the fraction of the starter's accepted labels that remain after `tagged_count` images get their tags."""
    given = collection.present.toarray() * (np.arange(len(collection.identities)) < tagged_count)[:, None]
    before, after = (
        _list_accepted(fit_collection(create_collection(collection.features, collection.labels, cells)), collection)
        for cells in (0 * given, given)
    )
    return len(before & after) / len(before)


def _list_accepted(model: Model, collection: TrainingCollection) -> set[tuple[int, int | None]]:
    """Return rows and starter words. The library's tag `cloud` stands for the starter's concept `clouds`."""
    accepted = compute_accepted(model, model.predict_scores(collection.features))
    assert model.starter is not None
    return {
        (row, model.starter.get_column(model.labels[column].name)) for row, column in np.argwhere(accepted).tolist()
    }


def measure_places(collection: TrainingCollection, themes: IntArray, *, has_gps: bool) -> tuple[float, float]:
    """Return the fractions of photos that get a place keyword: in new similar events, and in the place's own event.

    Each of five `themes` (one number from 0 to 4 for each image) is divided into a past event, of which two thirds
    of the photos keep their tags and get a place, and a new event of the same theme, a year later and elsewhere.
    """
    turns = np.zeros(len(themes), dtype=np.intp)
    for theme in range(len(_PLACES)):
        turns[themes == theme] = np.arange((themes == theme).sum())
    is_new, is_tagged = turns % 5 >= 3, turns % 5 < 2
    times = (30 * themes + 365 * is_new) * _DAY_SECONDS + 120.0 * turns
    latitudes = 5.0 * themes + 2 * is_new + 1e-4 * turns if has_gps else np.full(len(themes), np.nan)
    given: BoolArray = np.hstack([collection.present.toarray(), np.eye(len(_PLACES))[themes]]) * is_tagged[:, None] > 0
    labels = [*collection.labels, *(Label("tag", name) for name in _PLACES)]
    past = create_collection(select_features(collection.features, ~is_new), labels, given[~is_new])
    model = fit_collection(
        replace(past, taken_at=times[~is_new], latitude=latitudes[~is_new], longitude=latitudes[~is_new])
    )
    captures = [
        CaptureMetadata(time, *((degrees, degrees) if has_gps else (None, None)))
        for time, degrees in zip(times.tolist(), latitudes.tolist(), strict=True)
    ]
    accepted = compute_accepted(model, model.predict_scores(collection.features, captures=captures))
    places = accepted[:, [model.get_column("tag", name) or 0 for name in _PLACES]]
    own_places = places[np.arange(len(themes)), themes]
    return float(places[is_new].any(axis=1).mean()), float(own_places[~is_new & ~is_tagged].mean())
