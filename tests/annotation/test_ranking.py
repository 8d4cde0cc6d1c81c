"""The ranking rules, on a model whose scores the test chooses."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tagloom.annotation.options import AnnotationOptions, validate_options
from tagloom.annotation.ranking import build_annotation, build_annotations
from tagloom.annotation.vocabulary import ServedVocabulary
from tagloom.errors import UsageError
from tagloom.labels import Label, parse_label
from tagloom.library.label_rules import LabelMapping, LabelRule, LabelRules
from tagloom.model import LabelCard


def make_card(name, kind="tag", threshold=0.5, **fields):
    label = parse_label(name, kind)
    return LabelCard(kind=kind, name=label.name, path=label.path, threshold=threshold, **fields)


CARDS = [
    make_card("day", "concept", excludes=["night"]),
    make_card("night", "concept", excludes=["day"]),
    make_card("Animals", threshold=0.8),
    make_card("Animals|Pets"),
    make_card("Animals|Pets|dog", count=9),
    make_card("dogs", count=2, related=["dog", "sea"]),
    make_card("sea", threshold=0),
    make_card("landscape", "concept", learned=False),
    make_card("pier", learned=False),
]


def make_model(cards=CARDS, fallback_kinds=(), format_version=2):
    """A model that returns the block `scores` as its scores."""
    columns = {(card.kind, card.name): column for column, card in enumerate(cards)}
    return SimpleNamespace(
        labels=cards,
        trained_label_count=sum(card.learned for card in cards),
        version="test",
        blocks=("scores",),
        encoder=None,
        starter=None,
        weights=SimpleNamespace(ensemble=None),
        load_held_out=lambda: None,
        is_starter=False,
        manifest=SimpleNamespace(format_version=format_version),
        starter_fallback_kinds=frozenset(fallback_kinds),
        get_column=lambda kind, name: columns.get((kind, name)),
        predict_scores=lambda features, *_: features["scores"],
    )


def make_features(scores, cards=CARDS):
    return {"scores": np.array([[scores.get(card.name, 0.01) for card in cards]], dtype=np.float32)}


def annotate(scores, feedback=None, model=None, **options):
    """Each listed label with its score and whether it is accepted."""
    model = model or make_model()
    annotation = build_annotation(model, make_features(scores, model.labels), validate_options(**options), feedback)
    return {label.label: (label.score, label.accepted) for label in annotation.concepts + annotation.tags}


@pytest.mark.parametrize("kind", ["concept", "tag"])
@pytest.mark.parametrize("labels", [(), ("DAY",)])
def test_a_rejected_concept_is_rejected_with_and_without_requested_labels(kind, labels):
    assert annotate({"day": 0.97}, {Label(kind, "day"): False}, labels=labels)["day"] == (0, False)


def test_feedback_on_a_concept_holds_when_a_tag_has_the_same_name():
    concept, feedback = make_card("day", "concept"), {Label("concept", "day"): False}
    assert annotate({"day": 0.75}, feedback, make_model([concept, make_card("day")]), labels="day") == {
        "day": (0, False)
    }

    model = make_model([concept, make_card("day", learned=False)])
    annotation = build_annotation(model, make_features({"day": 0.75}, model.labels), None, {Label("tag", "day"): False})
    assert [label.score for label in annotation.concepts + annotation.tags] == [0, 0]


def test_a_rejected_label_is_not_accepted_even_at_threshold_zero():
    assert annotate({}, {Label("tag", "sea"): False})["sea"] == (0, False)


@pytest.mark.parametrize("labels", [(), ("day", "night")])
def test_only_the_best_exclusive_concept_is_accepted_unless_feedback_decides(labels):
    scores, day, night = {"day": 1.0, "night": 0.6}, Label("concept", "day"), Label("concept", "night")

    def get_accepted(feedback):
        result = annotate(scores, feedback, labels=labels)
        return {name for name in ("day", "night") if result[name][1]}

    assert get_accepted({}) == {"day"}
    assert get_accepted({night: True}) == get_accepted({day: False}) == {"night"}
    assert get_accepted({day: True, night: True}) == {"day", "night"}


def test_feedback_on_a_new_label_is_served_without_an_encoder():
    feedback = {parse_label("Tiere|Fuchs"): True, Label("tag", "wolf"): False}
    assert annotate({}, feedback)["Fuchs"] == (1, True)
    assert annotate({}, feedback, tags="fuchs").keys().isdisjoint({"Fuchs", "wolf"})
    assert annotate({}, feedback, labels=["Tiere", "tiere|fuchs", "Wolf"]) == {
        "Tiere": (1, True),
        "tiere|fuchs": (1, True),
        "Wolf": (0, False),
    }
    with pytest.raises(UsageError, match="'bear'"):
        annotate({}, feedback, labels=["Fuchs", "bear"])


def test_no_child_outscores_its_parent_except_in_a_format_1_version():
    result = annotate({"dog": 0.75, "Pets": 0.25})
    assert result["Animals"] == result["Pets"] == result["dog"] == (0.75, True)
    assert annotate({"dog": 0.75, "Pets": 0.25}, model=make_model(format_version=1))["Pets"] == (0.25, False)


def test_feedback_propagates_through_the_hierarchy():
    result = annotate({}, {parse_label("Animals|Pets|cat"): True})
    assert result["cat"] == result["Pets"] == result["Animals"] == (1, True)
    result = annotate({"dog": 0.75, "Animals": 0.9}, {Label("tag", "pets"): False})
    assert (result["dog"], result["Pets"], result["Animals"]) == ((0, False), (0, False), (0.9, True))
    assert annotate({}, {Label("tag", "Pets"): False, Label("tag", "dog"): True})["dog"] == (1, True)


def test_a_concept_does_not_exclude_its_own_parent():
    cards = [make_card("land", "concept", excludes=["farm"]), make_card("land|farm", "concept", excludes=["land"])]
    assert annotate({"farm": 0.75}, model=make_model(cards)) == {"land": (0.75, True), "farm": (0.75, True)}


def test_fallback_starter_tags_appear_only_where_no_library_label_is_accepted():
    model = make_model([card for card in CARDS if card.name != "sea"], fallback_kinds={"tag"})
    scores = {"pier": 0.75, "landscape": 0.75}
    assert annotate(scores, model=model)["pier"] == (0.75, True)

    scores["dog"] = 0.75
    assert "pier" not in annotate(scores, model=model)
    assert annotate(scores, model=model)["landscape"] == (0.75, True)
    assert annotate(scores, model=model, labels="pier")["pier"] == (0.75, True)
    assert annotate(scores, {Label("tag", "pier"): True}, model=model)["pier"] == (1, True)
    assert annotate(scores)["pier"] == (0.75, True)


def test_each_label_has_its_origin():
    annotation = build_annotation(make_model(), make_features({}), None, {Label("tag", "new"): True})
    origins = {label.label: label.origin for label in annotation.tags}
    assert (origins["sea"], origins["new"], origins["pier"]) == ("library", "library", "starter")


def test_merged_labels_take_the_best_score_and_deleted_ones_vanish():
    changes = [("tag", "dogs", CARDS[4].path), ("tag", "sea", ()), ("concept", "night", ("Nacht",))]
    rules = [LabelRule(kind, frozenset({(old,)}), (old,), new, applied_at=1) for kind, old, new in changes]
    vocabulary = ServedVocabulary(make_model(), LabelMapping(LabelRules(rules)))
    features = make_features({"dogs": 0.75, "day": 0.6, "night": 0.9})

    [annotation] = build_annotations(vocabulary, features, AnnotationOptions(), [{}])

    assert [(label.label, label.accepted) for label in annotation.concepts[:2]] == [("Nacht", True), ("day", False)]
    assert {label.label: label.score for label in annotation.tags} == {
        "Animals": 0.75,
        "Pets": 0.75,
        "dog": 0.75,
        "pier": 0.01,
    }
    assert vocabulary.cards[vocabulary.get_column("tag", "dog")].count == 11
    assert vocabulary.get_model_columns("tag", "Pets", descendants=True) == [3, 4, 5]
    assert vocabulary.card_indexes.tolist() == [0, 1, 2, 3, 4, 4, -1, 5, 6]


@given(
    st.lists(st.lists(st.floats(0, 1, width=32), min_size=len(CARDS), max_size=len(CARDS)), min_size=1, max_size=4),
    st.dictionaries(st.sampled_from([card.label for card in CARDS]), st.booleans(), max_size=3),
    st.integers(1, 10),
)
def test_a_batch_equals_its_single_images_and_feedback_always_holds(rows, feedback, top_k):
    model, scores, options = make_model(fallback_kinds={"tag"}), np.array(rows, np.float32), AnnotationOptions(top_k)
    feedbacks = [feedback, *[{}] * (len(rows) - 1)]

    batch = build_annotations(ServedVocabulary(model), {"scores": scores}, options, feedbacks)

    assert batch == [
        build_annotation(model, {"scores": row[None]}, options, row_feedback)
        for row, row_feedback in zip(scores, feedbacks, strict=True)
    ]
    verdicts = {label.name: is_accepted for label, is_accepted in feedback.items()}
    for labels in batch[0].concepts, batch[0].tags:
        assert len(labels) <= top_k
        assert labels == sorted(labels, key=lambda label: -label.score)
        assert all(label.accepted == verdicts[label.label] for label in labels if label.label in verdicts)


@pytest.mark.parametrize("options", [{"top_k": 0}, {"min_score": 2}, {"method": "magic"}, {"label": "dog"}])
def test_an_invalid_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        validate_options(**options)
