"""Labels of an occasion or a place stay there, and labels of what is seen do not."""

from dataclasses import replace

import numpy as np
import pytest

from tagloom.labels import Label
from tagloom.metadata.capture import CaptureMetadata
from tagloom_training.fitting.events import infer_events
from tagloom_training.fitting.splits import split_rows
from tagloom_training.methods import TrainingSet
from tests.methods.problems import make_clusters, make_empty_targets, make_targets
from tests.support.collections import create_collection, generate_named_collection, select_features
from tests.support.trials import measure_places

DAY = 86_400.0
VECTORS, THEMES = make_clusters(200, size=137, clusters=5, noise=0.09, dtype=np.float32)
FEATURES = {"color": VECTORS[:, :64], "edge": VECTORS[:, 64:]}
THEME_IDS, ROWS = THEMES.argmax(axis=1), np.arange(200)
PLACES = [Label("tag", f"place {theme}") for theme in range(5)]
# Five events, one for each theme, in which every other photo has the place as a keyword.
TRIPS = replace(
    create_collection(FEATURES, PLACES, THEMES * (ROWS % 2)[:, None]), taken_at=THEME_IDS * 30 * DAY + 60 * ROWS
)


def list_accepted(model, row, capture):
    scores = model.predict_scores(select_features(FEATURES, [row]), captures=capture and [capture])[0]
    return [card.name for card, score in zip(model.labels, scores, strict=True) if score >= card.threshold]


@pytest.mark.parametrize("has_gps", [False, True])
def test_places_spread_in_their_own_event_and_not_to_similar_ones(has_gps):
    collection = generate_named_collection(150, ["giraffe", "lighthouse", "pizza", "tractor", "violin"])
    assert measure_places(collection, np.arange(150) % 5, has_gps=has_gps) == (0, 1)


def test_the_event_decides_whatever_the_photo_shows_and_a_file_without_metadata_has_no_place(fit):
    model = fit(TRIPS)
    assert all(card.event_bound for card in model.labels)
    assert list_accepted(model, 0, CaptureMetadata(30 * DAY + 3_600)) == ["place 1"]
    for capture in CaptureMetadata(400 * DAY), CaptureMetadata(), None:
        assert list_accepted(model, 0, capture) == []


def test_a_place_spreads_near_its_coordinates_but_an_occasion_at_a_shared_location_does_not(fit):
    latitudes = np.array([10.0, 20, 30, 40, 40])[THEME_IDS]
    model = fit(replace(TRIPS, latitude=latitudes, longitude=latitudes))
    assert list_accepted(model, 1, CaptureMetadata(900 * DAY, 10.02, 10.02)) == ["place 0"]
    assert list_accepted(model, 0, CaptureMetadata(900 * DAY, 11, 10)) == []
    assert list_accepted(model, 0, CaptureMetadata(3_600, 50, 50)) == [], "the same time, in another country"
    assert list_accepted(model, 4, CaptureMetadata(900 * DAY, 40, 40)) == []


def test_directories_are_the_events_of_undated_photos_unless_they_are_classes(fit):
    undated = {"taken_at": np.full(200, np.nan), "directories": [f"/photos/{theme}" for theme in THEME_IDS]}
    trips, classes = (
        fit(replace(TRIPS, **undated)),
        fit(replace(create_collection(FEATURES, PLACES, THEMES), **undated)),
    )
    assert list_accepted(trips, 0, CaptureMetadata(directory="/photos/2")) == ["place 2"]
    assert list_accepted(trips, 0, CaptureMetadata(directory="/photos/new")) == []
    assert list_accepted(classes, 0, CaptureMetadata(directory="/photos/new")) == ["place 0"]


@pytest.mark.parametrize("events", [ROWS % 15, 0 * ROWS], ids=["a subject on three occasions", "subjects in one event"])
def test_visible_subjects_are_not_bound_to_their_events(fit, events):
    model = fit(replace(TRIPS, taken_at=events * 30 * DAY + 60 * ROWS))
    assert list_accepted(model, 0, CaptureMetadata(900 * DAY)) == ["place 0"]


def test_a_common_word_that_the_encoder_sees_is_not_bound_to_its_only_event(fit):
    collection = generate_named_collection(40, ["giraffe", "pizza"])
    model = fit(replace(collection, taken_at=np.arange(40) % 2 * 30 * DAY + 60 * np.arange(40)))
    assert not any(card.event_bound for card in model.labels)


@pytest.mark.parametrize("is_informative", [True, False])
def test_the_weight_of_events_is_learned(fit, is_informative):
    random, events = np.random.default_rng(0), ROWS // 10
    rates = np.where(events % 2, 0.4, 0.0) if is_informative else np.full(200, 0.2)
    given = np.hstack([THEMES, (random.random(200) < rates)[:, None]])
    collection = create_collection(FEATURES, [*PLACES, Label("tag", "Anna")], given)
    model = fit(replace(collection, taken_at=events * 30 * DAY + 60 * ROWS))
    with_events, without = (
        model.predict_scores(FEATURES, captures=captures)[:, model.get_column("tag", "Anna")]
        for captures in ([CaptureMetadata(event * 30 * DAY + 600 * event) for event in events], None)
    )
    ratios = with_events / without
    assert (ratios[events % 2 == 1].mean() > 1.3 * ratios[events % 2 == 0].mean()) == is_informative


def test_no_event_is_divided_by_a_validation_fold():
    events = infer_events(replace(TRIPS, taken_at=ROWS // 10 * DAY + 60 * ROWS)).ids
    assert events.tolist() == (ROWS // 10).tolist()
    split = split_rows(TrainingSet(VECTORS, [make_empty_targets(VECTORS), make_targets(THEMES)]), ROWS * 60.0, events)
    assert sorted(split.rows) == ROWS.tolist()
    for fold in split.folds:
        assert not set(events[fold.test_rows]) & set(events[fold.training_mask])
