"""More information never makes an answer worse, whichever way it arrives."""

import numpy as np
import pytest

from tagloom.labels import Label
from tests.support.collections import create_collection, generate_named_collection, select_rows
from tests.support.trials import measure_growth, measure_starter_retention, predict_zero_shot

NAMES = ["bicycle", "giraffe", "lighthouse", "pizza", "tractor", "umbrella", "violin", "waterfall"]
WHOLE = generate_named_collection(640, NAMES)
TRAINING, TEST = select_rows(WHOLE, slice(240)), select_rows(WHOLE, slice(240, None))
TRUTH = TRAINING.present.toarray()


def test_accuracy_never_falls_as_examples_arrive_and_the_routes_agree():
    table, feedback = (np.array([*measure_growth(TRAINING, TEST, (0, 1, 5), route)]) for route in ("table", "feedback"))
    assert np.diff(table, axis=0).min() > -0.01
    assert table[-1, 1] > table[0, 1] + 0.05
    np.testing.assert_allclose(table, feedback, atol=1e-4)


@pytest.mark.parametrize("tagged_count", [1, 6])
def test_the_first_keywords_leave_the_starters_tags(tagged_count):
    assert measure_starter_retention(select_rows(WHOLE, slice(60)), tagged_count) >= 0.9


def test_a_library_of_one_tagged_photo_keeps_the_names_recall(fit):
    model = fit(select_rows(WHOLE, slice(1)))
    is_subject = TEST.present.toarray()[:, 0] > 0
    before = predict_zero_shot(TEST.features, NAMES[:1])[:, 0] >= 0.5
    after = model.predict_scores(TEST.features)[:, 0] >= model.labels[0].threshold
    assert after[is_subject].mean() >= before[is_subject].mean() - 0.05
    assert after[~is_subject].mean() < 0.01


@pytest.mark.parametrize(
    ("mode", "tagged_count", "starter_kinds", "fallback_kinds"),
    [
        ("auto", 8, {"concept", "tag"}, set()),
        ("auto", 130, {"concept", "tag"}, {"tag"}),
        ("all", 120, {"concept", "tag"}, set()),
        ("none", 8, set(), set()),
        ("concepts", 8, {"concept"}, set()),
    ],
)
def test_the_starter_mode_selects_the_starter_labels(fit, mode, tagged_count, starter_kinds, fallback_kinds):
    given = TRUTH * (np.arange(240) < tagged_count)[:, None]
    model = fit(select_rows(create_collection(TRAINING.features, TRAINING.labels, given), slice(130)), starter=mode)
    assert {card.kind for card in model.labels if card.origin == "starter"} == starter_kinds
    assert model.starter_fallback_kinds == fallback_kinds
    assert [card.name for card in model.labels if card.origin == "library"] == NAMES
    assert len({card.label.key for card in model.labels}) == len(model.labels)


def test_rejections_of_a_starter_label_are_learned_and_it_stays_a_starter_label(fit):
    rejected = TRUTH * (np.arange(240) < 40)[:, None] * (np.arange(8) == 0)
    model = fit(create_collection(TRAINING.features, TRAINING.labels, 0 * TRUTH, None, rejected))
    column, is_similar = model.get_column("tag", NAMES[0]), TEST.present.toarray()[:, 0] > 0
    before = predict_zero_shot(TEST.features, NAMES[:1])[is_similar, 0]
    assert model.predict_scores(TEST.features)[is_similar, column].mean() < before.mean() - 0.25
    assert model.labels[column].origin == "starter"
    assert model.is_starter


@pytest.mark.parametrize(("route", "min_recall"), [("table", 0.5), ("feedback", 0.9)])
def test_a_keyword_taught_by_five_examples_is_not_buried_by_the_photos_that_lack_it(fit, route, min_recall):
    """In a table, the other photos of the subject also count as evidence against the keyword."""
    examples = TRUTH[:, :1] * (np.arange(240) < 5 * len(NAMES))[:, None]
    listed = np.hstack([examples * (route == "table"), TRUTH[:, 1:], TRUTH[:, :1]])
    accepted = np.hstack([examples * (route == "feedback"), 0 * TRUTH])
    model = fit(create_collection(TRAINING.features, [*TRAINING.labels, Label("tag", "zebra")], listed, accepted))
    column, is_subject = model.get_column("tag", NAMES[0]), TEST.present.toarray()[:, 0] > 0
    is_accepted = model.predict_scores(TEST.features)[:, column] >= model.labels[column].threshold
    assert is_accepted[is_subject].mean() >= min_recall
    assert is_accepted[~is_subject].mean() < 0.02


@pytest.mark.parametrize("route", ["table", "feedback"])
def test_a_one_off_keyword_among_many_annotated_photos_stays_low(fit, route):
    one_off = np.eye(240)[:, :1]
    listed, accepted = (np.hstack([TRUTH, one_off * (route == name)]) for name in ("table", "feedback"))
    accepted[:, :-1] = 0
    model = fit(create_collection(TRAINING.features, [*TRAINING.labels, Label("tag", "belgium")], listed, accepted))
    column, is_subject = model.get_column("tag", "belgium"), TEST.present.toarray()[:, 0] > 0
    assert model.predict_scores(TEST.features)[is_subject, column].max() < model.labels[column].threshold


def test_a_few_examples_with_one_concept_each_exclude_nothing(fit):
    concepts = [Label("concept", name) for name in NAMES]
    model = fit(create_collection(TRAINING.features, concepts, TRUTH * (np.arange(240) < 16)[:, None]))
    assert not any(card.excludes for card in model.labels)


def test_every_label_has_a_precision_interval_that_narrows_with_evidence(fit):
    thin, full = (
        fit(create_collection(TRAINING.features, TRAINING.labels, TRUTH * (np.arange(240) < count)[:, None]))
        for count in (8, 240)
    )
    for few, many in zip(thin.labels[:8], full.labels[:8], strict=True):
        for card in few, many:
            assert card.precision_interval[0] <= card.expected_precision <= card.precision_interval[1]
        assert np.ptp(many.precision_interval) < np.ptp(few.precision_interval)
