"""Collections as users bring them: tiny, lopsided, full of near-duplicates, or labelled by feedback alone."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tagloom.annotation.options import AnnotationOptions
from tagloom.annotation.ranking import build_annotation
from tagloom.arrays import normalize_rows
from tagloom.errors import SourceError
from tagloom.labels import Label
from tagloom.model import METHODS
from tagloom_training.evaluation import format_held_out_summary
from tagloom_training.fitting import splits
from tagloom_training.fitting.cards import find_exclusive_sets
from tagloom_training.methods import TrainingSet, graph, kernel_ridge
from tagloom_training.metrics import compute_average_precisions
from tests.methods.problems import make_clusters, make_empty_targets, make_targets
from tests.support.collections import create_collection, generate_collection, select_features, select_rows

BASE = generate_collection(400, 1)
VECTORS, SUBJECTS = make_clusters(400, size=137, clusters=8, noise=0.09, dtype=np.float32)
CLUSTERS = replace(BASE, features={"color": VECTORS[:, :64], "edge": VECTORS[:, 64:]})


def make_tags(*names):
    return [Label("tag", name) for name in names]


@settings(max_examples=25)
@given(
    st.integers(1, 14),
    st.integers(0, 2),
    st.integers(0, 3),
    st.sampled_from([0.1, 0.5, 1]),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_tiny_collection_gives_probabilities_or_a_reason(fit, count, concepts, width, density, identical, seed):
    random = np.random.default_rng(seed)
    labels = [Label("concept", f"c{k}") for k in range(concepts)] + make_tags(*"xyz"[:width])
    listed, verdicts = random.random((count, len(labels))) < density, random.random((count, len(labels)))
    images = select_rows(BASE, np.zeros(count, int) if identical else np.arange(count))
    collection = create_collection(images.features, labels, listed, verdicts < 0.08, verdicts > 0.92)
    if not collection.present.nnz:
        with pytest.raises(SourceError, match="No image has a label"):
            fit(collection)
        return
    model = fit(collection)
    assert {card.label for card in model.labels} == {labels[k] for k in collection.present.indices}
    for method in METHODS:
        scores = model.predict_scores(select_rows(BASE, slice(20)).features, method)
        assert ((scores >= 0) & (scores <= 1)).all()
        build_annotation(model, select_features(BASE.features, [0]), AnnotationOptions(method=method, tags=("x",)))


def test_ten_images_are_enough(fit):
    rows = np.flatnonzero(SUBJECTS[:, :2].any(axis=1))
    collection = create_collection(CLUSTERS.features, make_tags("cat", "dog"), SUBJECTS[:, :2])
    model = fit(select_rows(collection, rows[:10]))
    for method in METHODS:
        scores = model.predict_scores(select_rows(collection, rows[10:]).features, method)
        assert ((scores >= 0.5) == SUBJECTS[rows[10:], :2]).mean() > 0.9


def test_an_image_unlike_any_in_training_gets_no_accepted_label(fit):
    vectors = make_clusters(400, size=137, clusters=8, noise=0.04, dtype=np.float32)[0]
    images, known = (
        replace(BASE, features={"color": vectors[:, :64], "edge": vectors[:, 64:]}),
        SUBJECTS[:, :2].any(axis=1),
    )
    model = fit(
        select_rows(
            create_collection(images.features, make_tags("cat", "dog"), SUBJECTS[:, :2]), np.flatnonzero(known)[:50]
        )
    )
    accepted = (model.predict_scores(images.features) >= [card.threshold for card in model.labels]).any(axis=1)
    assert accepted[known].mean() > 0.95
    assert accepted[~known].mean() < 0.1


def test_meaningless_tags_on_a_few_images_do_not_look_learnable(fit):
    figures = [
        fit(
            create_collection(
                select_rows(BASE, slice(start, start + 12)).features, make_tags("a", "b"), np.eye(2)[np.arange(12) % 2]
            )
        ).manifest.held_out["tag"]
        for start in range(0, 96, 12)
    ]
    for method in METHODS:
        assert (
            np.mean([metrics[method].mean_average_precision for metrics in figures]) < 0.7
        )  # Chance is 0.6, with a standard error of 0.04.


@pytest.mark.parametrize("how", ["feedback", "the only tag"])
def test_five_examples_find_the_rest_of_a_subject(fit, how):
    examples = np.zeros((400, 3))
    examples[np.flatnonzero(SUBJECTS[:, 0])[:5], 2] = 1
    halves = np.stack([SUBJECTS[:, :4].any(axis=1), SUBJECTS[:, 4:].any(axis=1), np.zeros(400)], axis=1)
    listed, accepted = (halves, examples) if how == "feedback" else (examples, None)
    model = fit(
        select_rows(create_collection(CLUSTERS.features, make_tags("a", "b", "Rex"), listed, accepted), slice(200))
    )
    card = model.labels[column := model.get_column("tag", "rex")]
    is_accepted = model.predict_scores(CLUSTERS.features)[:, column] >= card.threshold
    assert (is_accepted != SUBJECTS[:, 0]).mean() <= 0.02
    assert "Rex (5)" in format_held_out_summary(model)


def test_rejections_teach_that_a_look_alike_lacks_the_label(fit):
    rows = np.arange(400)
    listed = np.stack([SUBJECTS[:, 0], SUBJECTS[:, 2]], axis=1) * (rows < 40)[:, None]
    rejected = np.stack([SUBJECTS[:, 1] * (rows < 80), np.zeros(400)], axis=1)
    look_alikes = replace(
        CLUSTERS,
        features={
            n: b + 4 * SUBJECTS[:, :2].sum(axis=1, keepdims=True) * b[SUBJECTS[:, 5] > 0].mean(axis=0)
            for n, b in CLUSTERS.features.items()
        },
    )
    new = select_rows(look_alikes, (rows >= 200) & (SUBJECTS[:, 1] > 0)).features
    before, after = (
        fit(select_rows(create_collection(look_alikes.features, make_tags("a", "b"), listed, None, cells), slice(200)))
        .predict_scores(new)[:, 0]
        .mean()
        for cells in (None, rejected)
    )
    assert after < 0.4 < before


def test_of_concepts_that_exclude_each_other_at_most_one_is_accepted(fit):
    pair = select_rows(
        create_collection(CLUSTERS.features, [Label("concept", "day"), Label("concept", "night")], SUBJECTS[:, :2]),
        SUBJECTS[:, :2].any(axis=1),
    )
    model = fit(select_rows(pair, slice(40)))
    assert [card.excludes for card in model.labels] == [["night"], ["day"]]
    answer = build_annotation(model, select_features(pair.features, [0]), feedback={Label("concept", "night"): True})
    assert [scored.accepted for scored in answer.concepts] == [True, False]
    assert answer.concepts[1].label == "day"


def test_only_a_set_that_covers_nearly_every_image_is_exclusive():
    rows = np.arange(420)
    classes, seasons = np.eye(21)[rows % 21], np.eye(4)[rows % 4]
    never_together = np.column_stack([rows < 100, rows >= 300])
    one_off, frequent = rows[:, None] == 0, rows[:, None] % 5 > 0
    sets = find_exclusive_sets(make_targets(np.hstack([classes, seasons, never_together, one_off, frequent])))
    assert sorted(sorted(members.tolist()) for members in sets) == [list(range(21)), [21, 22, 23, 24]]
    assert find_exclusive_sets(make_targets(np.hstack([never_together, frequent]))) == []


@pytest.mark.parametrize("max_rows", [6000, 100])
@pytest.mark.parametrize("noise", [0.02, 0.1], ids=["near-duplicates", "bursts"])
def test_near_duplicates_and_bursts_do_not_straddle_a_split(monkeypatch, max_rows, noise):
    monkeypatch.setattr(splits, "_MAX_ROWS", max_rows)
    random, shot = np.random.default_rng(0), np.arange(600) // 3
    scenes = normalize_rows(random.standard_normal((200, 50)))
    vectors = normalize_rows(scenes[shot] + noise * 0.8 * random.standard_normal((600, 50)))
    taken_at = shot * 3600.0 + np.arange(600) % 3 if noise > 0.05 else np.full(600, np.nan)
    split = splits.split_rows(
        TrainingSet(vectors, [make_empty_targets(vectors), make_targets(np.ones((600, 1)))]), taken_at, np.full(600, -1)
    )
    assert len(split.rows) == min(max_rows, 600)
    for fold in split.folds:
        assert fold.training_mask.sum() > 300
        assert not set(shot[fold.test_rows]) & set(shot[fold.training_mask])


def test_a_collection_past_every_cap_is_learned_as_well(fit, monkeypatch):
    whole = generate_collection(1500, 30)
    seen, new = select_rows(whole, slice(1100)), select_rows(whole, slice(1100, None))
    exact = fit(seen)
    for module, name in (splits, "_MAX_ROWS"), (graph, "MAX_LANDMARKS"), (kernel_ridge, "MAX_ANCHORS"):
        monkeypatch.setattr(module, name, 250)
    capped = fit(seen, previous=exact)
    assert len(capped.weights.ensemble.base_models.landmarks.points) == 250
    for method in METHODS:
        quality = [
            compute_average_precisions(model.predict_scores(new.features, method), new.present).mean()
            for model in (capped, exact)
        ]
        assert quality[0] > quality[1] - 0.03


def test_one_photo_with_thousands_of_keywords_does_not_enlarge_the_ensemble(fit):
    listed = np.zeros((45, 3002))
    listed[:, :2], listed[0] = np.eye(2)[np.arange(45) % 2], 1
    model = fit(
        create_collection(select_features(CLUSTERS.features, slice(45)), make_tags(*map(str, range(3002))), listed)
    )
    assert (model.weights.ensemble.label_count, len(model.labels)) == (2, 3002)


def test_a_vocabulary_past_the_limit_is_refused(fit):
    labels = make_tags(*map(str, range(50_001)))
    with pytest.raises(SourceError, match=r"50,001 distinct labels.*50,000"):
        fit(create_collection(select_features(CLUSTERS.features, slice(2)), labels, np.ones((2, 50_001))))


def test_confirming_every_example_of_a_tag_keeps_it_in_the_ensemble(fit):
    listed = SUBJECTS[:40]
    confirmed = listed * (np.arange(8) == 0)
    model = fit(
        create_collection(select_features(CLUSTERS.features, slice(40)), make_tags(*"abcdefgh"), listed, confirmed)
    )
    assert model.labels[model.get_column("tag", "a")].precision == 1
