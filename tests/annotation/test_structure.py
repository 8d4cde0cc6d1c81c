"""Hierarchies, groups and operating points, on a model whose scores the test chooses."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from tagloom.annotation.options import validate_options
from tagloom.annotation.ranking import build_annotations
from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.labels import Label, parse_label
from tagloom.library import Term
from tagloom.library.label_rules import LabelMapping, LabelRule, LabelRules, TermChange
from tagloom.model import HeldOutPredictions, load_starter_model
from tests.annotation.test_ranking import annotate, make_card, make_features, make_model


def make_mapping(terms):
    return LabelMapping(LabelRules([LabelRule("tag", term_change=TermChange(terms), applied_at=1)]))


def annotate_with_terms(model, terms, scores, feedback=None, **options):
    vocabulary, features = ServedVocabulary(model, make_mapping(terms)), make_features(scores, model.labels)
    [annotation] = build_annotations(vocabulary, features, validate_options(**options), [feedback or {}])
    return {label.label: (label.score, label.accepted) for label in annotation.concepts + annotation.tags}


def test_a_branch_scores_at_least_its_descendants_though_no_image_has_it():
    model = make_model([make_card("Transport|Roads|freeway"), make_card("Transport|harbor", "concept")])
    result = annotate({"freeway": 0.25, "harbor": 0.75}, model=model, labels=["transport", "Roads"])
    assert result == {"transport": (0.75, True), "Roads": (0.25, False)}
    assert annotate({"harbor": 0.75}, {Label("tag", "harbor"): False}, model, labels="Transport") == {
        "Transport": (0.01, False)
    }


def test_a_parent_of_the_other_kind_a_flat_one_and_a_second_one_are_raised():
    cards = [make_card("Animals", "concept"), make_card("Pets"), make_card("Animals|Pets|dog"), make_card("friend")]
    terms = [Term(cards[2].label, other_parents=(("friend",),)), Term(cards[3].label)]
    assert set(annotate_with_terms(make_model(cards), terms, {"dog": 0.75}).values()) == {(0.75, True)}


GROUP_CARDS = [make_card(name) for name in ("pet", "pet|cat", "pet|dog", "pet|dog|pug", "fish")]
GROUP_TERMS = [
    Term(card.label, group="species" if card.name in {"cat", "dog", "fish"} else None) for card in GROUP_CARDS
]


@given(
    st.lists(st.floats(0, 1, width=32), min_size=5, max_size=5),
    st.sampled_from([0.0, 0.5, 1.0]),
    st.sampled_from([None, *(card.label for card in GROUP_CARDS)]),
    st.booleans(),
)
def test_a_group_accepts_one_label_sums_to_one_and_keeps_the_hierarchy(values, ensemble_weight, judged, verdict):
    model = make_model(GROUP_CARDS)
    model.weights.ensemble = SimpleNamespace(label_weights=np.full(5, ensemble_weight))
    scores = {card.name: value for card, value in zip(GROUP_CARDS, values, strict=True)}
    result = annotate_with_terms(model, GROUP_TERMS, scores, {judged: verdict} if judged else {})
    member_scores, member_verdicts = zip(*(result[name] for name in ("cat", "dog", "fish")), strict=True)
    assert sum(member_scores) <= 1
    assert sum(member_verdicts) <= 1
    for parent, child in ("pet", "cat"), ("pet", "dog"), ("dog", "pug"):
        assert all(above >= below for above, below in zip(result[parent], result[child], strict=True))
    assert judged is None or result[judged.name] == (verdict, verdict)


def test_rejecting_a_groups_best_label_gives_the_next_its_share():
    scores, model = {"cat": 0.95, "dog": 0.8}, make_model(GROUP_CARDS)
    assert not annotate_with_terms(model, GROUP_TERMS, scores)["dog"][1]
    assert annotate_with_terms(model, GROUP_TERMS, scores, {parse_label("pet|cat"): False})["dog"][1]


def test_two_labels_that_were_never_seen_together_do_not_exclude_each_other():
    excludes = {"train": ["water", "cat"], "water": ["train"], "cat": ["train"]}
    model = make_model([make_card(name, "concept", excludes=others) for name, others in excludes.items()])
    assert annotate({"train": 0.875, "water": 0.75}, model=model)["water"] == (0.75, True)


def test_a_starter_label_that_duplicates_a_library_label_is_left_out():
    cards = [make_card("beach"), make_card("Dogs"), make_card("tennis_court")]
    cards += [make_card("beach", "concept", learned=False)]
    cards += [make_card(name, learned=False) for name in ("dog", "tennis court", "cat")]
    model = make_model(cards, format_version=3)
    model.starter = load_starter_model().starter
    assert annotate({}, model=model, origin="starter").keys() == {"cat"}
    assert annotate({}, model=model, origin="library").keys() == {"beach", "Dogs", "tennis_court"}
    assert annotate({"dog": 0.75}, model=model, labels="dog") == {"dog": (0.75, True)}


@pytest.fixture
def measured_model():
    """`good` is calibrated, `random` ignores its scores, `rare` has three examples, and `named` none."""
    random, row_count = np.random.default_rng(0), 2_000
    scores = random.uniform(0, [1, 0.9, 0.001], (row_count, 3)).astype(np.float32)
    scores[:3, 2] = 0.6
    truth = random.uniform(size=scores.shape) < np.where([True, False, True], scores, 0.4)
    truth[:3, 2] = True
    model = make_model([*map(make_card, ("good", "random", "rare")), make_card("named", learned=False)])
    model.weights.ensemble = SimpleNamespace(label_weights=np.ones(3))
    listed = {"tag": np.ones(row_count, bool)}
    held_out = HeldOutPredictions(None, {"blend": scores}, csr_array(truth), listed, None, None, None, None)
    model.load_held_out = lambda: held_out
    return model


def test_min_precision_raises_each_threshold_to_where_held_out_precision_reaches_it(measured_model):
    vocabulary = ServedVocabulary(measured_model)
    good, random, rare, named = vocabulary.get_thresholds(0.9)
    assert good == pytest.approx(0.8, abs=0.05), "uniform scores from 0.8 up have a mean of 0.9"
    assert random == np.inf
    assert 0.8 < rare < 1, "three correct predictions at 0.6 do not show a precision of 0.9"
    assert named == np.float32(0.9)
    thresholds = np.array([vocabulary.get_thresholds(value) for value in np.linspace(0, 1, 21)])
    assert (thresholds[0] == 0.5).all()
    assert (thresholds[1:] >= thresholds[:-1]).all()

    scores = {"good": 0.875, "random": 0.875}
    for labels in (), ("good", "random"):
        result = annotate(scores, model=measured_model, min_precision=0.9, labels=labels)
        assert (result["good"], result["random"]) == ((0.875, True), (0.875, False))


def test_a_threshold_set_by_hand_replaces_the_trained_one(measured_model):
    terms = [Term(Label("tag", "good"), threshold=0.25), Term(Label("tag", "random"), threshold=0.95)]
    result = annotate_with_terms(measured_model, terms, {"good": 0.25, "random": 0.875})
    assert (result["good"][1], result["random"][1]) == (True, False)
    assert not annotate_with_terms(measured_model, terms, {"good": 0.25}, min_precision=0.9)["good"][1]
