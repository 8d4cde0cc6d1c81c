"""Terms in the library: synonyms, editions, closed vocabularies, groups, and undo."""

import pytest

from tagloom.curation.vocabulary import apply_import, plan_import
from tagloom.errors import ConflictError, UsageError
from tagloom.labels import Label, parse_label
from tagloom.library import ImageFilter
from tests.support.uploads import SYNTHETIC_KEYS, make_record, store_records

FIRST_EDITION = "label,id,synonyms,kind\nTransport|harbor,1,marina,concept\nNature|forest,2,woods,concept\n"


def import_table(library, text, closed=None):
    return apply_import(library, plan_import(library, None, text.encode(), closed=closed)).edit


def import_tags(library, **tags_by_id):
    store_records(library, *(make_record(id, *tags.split(), source=1) for id, tags in tags_by_id.items()))


def get_names(library):
    entries = library.get_entries(library.get_rows()).values()
    return {entry.id: " ".join(label.full_name for label in entry.labels) for entry in entries}


def find_ids(library, name):
    return "".join(sorted(library.get_ids(library.get_rows(ImageFilter(with_tags=[name]))).values()))


@pytest.fixture
def local_library(local_repository):
    return local_repository.library


def test_synonyms_map_to_their_term_everywhere_until_the_import_is_undone(library):
    import_tags(library, a="Marina sky", b="harbor", c="")
    before = get_names(library)
    edit = import_table(library, FIRST_EDITION)
    assert (edit.image_count, edit.details["other_label_examples"]) == (2, ["sky"])
    assert library.get_history().total == 1

    import_tags(library, d="woods")
    store_records(library, make_record("e", "Marina"))
    assert library.add_feedback("c", ["marina"], ["woods"]).concepts == ["harbor"]
    assert library.get_entry("c").rejected == ["forest"]
    assert [find_ids(library, name) for name in ("marina", "Transport", "woods")] == ["abce", "abce", "d"]
    assert [label.name for label in library.read_collection(SYNTHETIC_KEYS).labels] == ["forest", "harbor", "sky"]

    library.undo_edit(edit.id)
    assert get_names(library).items() >= {"a": before["a"], "b": before["b"], "d": "woods"}.items()
    assert not library.get_terms()


def test_a_new_edition_renames_by_id_and_may_swap_names(library):
    import_tags(library, a="marina", b="forest", c="")
    first = import_table(library, FIRST_EDITION)
    library.add_feedback("c", ["harbor"], [])
    library.record_training("version", library.read_collection(SYNTHETIC_KEYS))
    before = get_names(library)

    second = import_table(library, "label,id,synonyms\nSea|forest,1,marina\nharbor,2,\nnew,3,\n")
    assert [second.details[name] for name in ("added", "renamed", "removed")] == [1, 2, 0]
    assert get_names(library) == {"a": "Sea|forest", "b": "harbor", "c": "Sea|forest"}
    trained = parse_label("Transport|harbor", "concept")
    assert library.get_label_mapping("version").apply(trained) == parse_label("Sea|forest", "concept")
    assert library.add_feedback("b", ["harbor"], []).concepts == ["harbor"]

    with pytest.raises(ConflictError, match=f"later edit {second.id}"):
        library.undo_edit(first.id)
    library.undo_edit(second.id)
    assert get_names(library) == before


def test_an_edition_without_ids_moves_a_term_by_its_name(local_library):
    import_tags(local_library, a="")
    import_table(local_library, "label\nOld|dog\n")
    local_library.add_feedback("a", ["dog"], [])
    import_table(local_library, "label\nNew|dog\n")
    assert get_names(local_library) == {"a": "New|dog"}


def test_a_closed_vocabulary_refuses_new_labels_and_keeps_those_of_sources(local_library):
    library = local_library
    import_tags(library, a="sky marina")
    import_table(library, FIRST_EDITION, closed=True)
    import_tags(library, b="cloud")
    assert [label.name for label in library.get_other_labels()] == ["cloud", "sky"]
    for operation in "accept", "reject":
        with pytest.raises(UsageError, match=r"closed.*'harbr'"):
            library.apply_feedback("a", **{operation: ["harbr"]})
    with pytest.raises(UsageError, match="closed"):
        library.apply_feedback("b", accept=["sky"])
    with pytest.raises(UsageError, match="closed"):
        library.check_labels([Label("tag", "woods"), Label("tag", "sky")])
    assert library.add_feedback("a", ["woods"], ["sky"]).tags == []

    assert import_table(library, FIRST_EDITION).details["closed"]
    library.set_closed(False)
    assert library.add_feedback("a", ["harbr"], []).tags == ["harbr"]


def test_terms_with_one_name_stay_apart(local_library):
    library = local_library
    import_tags(library, a="Apple", b="Fruit|Apple", c="")
    import_table(library, "label\nApple\nFruit|Apple\nMen|Shoes\nWomen|Shoes\n")
    assert [library.get_entry(id).tags for id in "ab"] == [["Apple"], ["Fruit|Apple"]]
    with pytest.raises(UsageError, match=r"ambiguous.*Men\|Shoes"):
        library.add_feedback("c", ["shoes"], [])
    library.add_feedback("c", ["women|shoes"], [])
    library.rename_label("Fruit|Apple", "Fruit|Pear")
    assert get_names(library) == {"a": "Apple", "b": "Fruit|Pear", "c": "Women|Shoes"}


def test_a_second_parent_and_a_parents_synonym_find_an_image(local_library):
    import_tags(local_library, a="dog")
    import_table(local_library, "label,broader,synonyms\nanimal,,beast\nhome|pet\ndog,animal; pet\n")
    assert [find_ids(local_library, name) for name in ("animal", "beast", "pet", "home")] == ["a"] * 4
    local_library.update_label("animal", {"synonyms": []})
    assert find_ids(local_library, "beast") == ""


def test_accepting_a_member_of_a_group_replaces_the_other(local_library):
    library = local_library
    import_tags(library, a="day sky")
    import_table(library, "label,group\nday,time\nnight,Time\n")
    with pytest.raises(UsageError, match="allows one label"):
        library.apply_feedback("a", accept=["day", "night"])
    edit = library.apply_feedback("a", accept=["night"])
    assert get_names(library) == {"a": "night sky"}
    library.undo_edit(edit.id)
    assert get_names(library) == {"a": "day sky"}


def test_a_term_follows_renames_merges_and_deletions_with_its_synonyms(local_library):
    library = local_library
    import_tags(library, a="marina", b="harbor", c="woods")
    import_table(library, FIRST_EDITION)
    before, terms = get_names(library), list(library.get_terms())
    edits = [library.rename_label("harbor", "port"), library.rename_label("Transport", "Sea")]
    assert get_names(library) == before | {"a": "Sea|port", "b": "Sea|port"}
    assert library.get_terms().find_term(Label("tag", "marina")).id == "1"

    edits.append(library.rename_label("forest", "marina"))
    assert [(term.id, term.synonyms) for term in library.get_terms()] == [("1", ("marina", "woods"))]
    edits.append(library.delete_label("port"))
    assert (get_names(library), len(library.get_terms())) == (dict.fromkeys("abc", ""), 0)
    for edit in reversed(edits):
        library.undo_edit(edit.id)
    assert (get_names(library), list(library.get_terms())) == (before, terms)


def test_an_update_makes_a_term_and_survives_an_edition_that_does_not_state_it(library):
    import_tags(library, a="dog", b="hound", c="sky")
    library.apply_feedback("a", accept=["sky"], kind="concept")
    library.update_label("dog", {"synonyms": ["hound"], "threshold": 0.9}, new_name="Pets|dog")
    library.update_label("sky", {"threshold": 0.2})
    assert get_names(library) == {"a": "sky Pets|dog", "b": "Pets|dog", "c": "sky"}
    assert library.get_entry("c").tags == ["sky"], "a threshold on the concept must not take in the tag"
    with pytest.raises(UsageError, match="names two terms"):
        library.update_label("sky", {"synonyms": ["hound"]})

    edit = library.update_label("hound", {"kind": "concept"})
    assert library.get_entry("b").concepts == ["dog"]
    library.undo_edit(edit.id)
    import_table(library, "Pets\n\tdog\n")
    assert library.get_terms().find_term(Label("tag", "dog")).threshold == 0.9
    assert library.get_entry("b").tags == ["hound"]
