"""Bulk feedback, renames, merges and deletions of labels, history and undo."""

import random

import pytest

from tagloom.errors import ConflictError, NotFoundError, TooLargeError, UsageError
from tagloom.labels import Label, parse_label
from tagloom.library import FeedbackGroup, ImageFilter, edits
from tagloom.library.vocabulary import rebuild_derived_tables
from tests.support.uploads import SYNTHETIC_KEYS, get_tags, make_record, make_tags, store_records


def import_tags(library, **tags_by_id):
    store_records(library, *(make_record(id, *tags.split(), source=1) for id, tags in tags_by_id.items()))


def get_full_names(library):
    entries = library.get_entries(library.get_rows()).values()
    return {entry.id: " ".join(label.full_name for label in entry.labels) for entry in entries}


def map_name(library, version, name, **options):
    mapped = library.get_label_mapping(version).apply(parse_label(name), **options)
    return mapped and mapped.full_name


def test_bulk_feedback_is_one_atomic_undoable_edit(library, monkeypatch):
    import_tags(library, a="dog sea", b="cat sea", c="sea")
    before = get_tags(library)
    with pytest.raises(NotFoundError, match="unknown"):
        library.apply_feedback(["a", "unknown"], accept=["sky"])
    monkeypatch.setattr(edits, "MAX_FEEDBACK_PAIRS", 4)
    with pytest.raises(TooLargeError, match="limit of 4"):
        library.apply_feedback("abc", accept=["sky", "sun"])
    assert (get_tags(library), library.get_history().total) == (before, 0)

    edit = library.apply_feedback(["a", "b"], accept=["sky"], reject=["SEA"])
    assert get_tags(library) == {"a": ["dog", "sky"], "b": ["cat", "sky"], "c": ["sea"]}
    assert (edit.image_count, edit.details["accept"], edit.details["reject"]) == (2, ["sky"], ["sea"])
    assert library.get_history().edits == [edit]
    assert library.undo_edit(edit.id).undone
    assert (get_tags(library), library.get_feedback("a")) == (before, {})
    with pytest.raises(ConflictError):
        library.undo_edit(edit.id)
    for unknown in 0, 2, 2**70:
        with pytest.raises(NotFoundError):
            library.undo_edit(unknown)


def test_remove_does_not_reject_and_clear_restores_the_source(library):
    import_tags(library, a="dog", b="dog", c="")
    library.add_feedback("b", ["sky"], ["dog"])
    library.apply_feedback("abc", remove=["dog"])
    assert get_tags(library) == {"a": [], "b": ["sky"], "c": []}
    assert [library.get_entry(id).rejected for id in "abc"] == [[], ["dog"], []]
    import_tags(library, a="dog sea", c="dog")
    assert get_tags(library) == {"a": ["sea"], "b": ["sky"], "c": ["dog"]}

    library.apply_feedback("ab", clear=["Dog"])
    assert get_tags(library) == {"a": ["dog", "sea"], "b": ["dog", "sky"], "c": ["dog"]}
    library.apply_feedback("b", clear_all=True, accept=["sun"])
    assert library.get_entry("b").tags == ["dog", "sun"]


def test_bar_in_feedback_separates_levels(library):
    import_tags(library, a="Fuchs", b="Men|Shoes")
    assert library.add_feedback("a", ["Tiere|Fuchs"], []).labels == (Label("tag", "Fuchs", ("Tiere", "Fuchs")),)
    assert library.count_images(ImageFilter(with_tags=["Tiere"])) == 1
    assert library.add_feedback("b", [], ["Women|Shoes"]).tags == ["Men|Shoes"]


def test_history_is_paged_newest_first(library):
    import_tags(library, a="")
    ids = [library.apply_feedback("a", accept=[name]).id for name in "xyz"]
    first = library.get_history(limit=2)
    second = library.get_history(limit=2, after=first.next)
    assert [edit.id for edit in first.edits + second.edits] == ids[::-1]
    assert (second.next, second.total) == (None, 3)


def test_rename_holds_for_sources_uploads_feedback_and_training(library):
    import_tags(library, a="dgo", b="Dgo sea", c="sea")
    library.add_feedback("c", [], ["dgo"])
    revision = library.get_revision()
    edit = library.rename_label("dgo", "dog")
    assert (edit.action, edit.image_count, library.get_changes(revision).changed.size) == ("rename", 3, 3)
    import_tags(library, a="dgo sky", d="DGO")
    store_records(library, make_record("upload", "dgo"))
    assert library.count_images(ImageFilter(with_tags=["dog"])) == 4
    assert library.get_feedback("c") == {Label("tag", "dog"): False}
    assert [label.name for label in library.read_collection(SYNTHETIC_KEYS).labels] == ["dog", "sea", "sky"]

    library.add_feedback("a", [], ["dog"])
    library.undo_edit(edit.id)
    assert {id for id, tags in get_tags(library).items() if "dgo" in map(str.lower, tags)} == {"b", "d", "upload"}
    assert library.count_images(ImageFilter(with_tags=["dog"])) == 0


def test_merge_keeps_the_verdict_on_the_surviving_name_and_undo_separates(library):
    import_tags(library, typo="dgo", both="dgo dog", corrected="dgo", denied="dgo")
    library.add_feedback("corrected", ["dog"], ["dgo"])
    library.add_feedback("denied", [], ["dog"])
    before = library.get_page()
    edit = library.rename_label("dgo", "DOG")
    assert edit.action == "merge"
    assert get_tags(library) == {"typo": ["dog"], "both": ["dog"], "corrected": ["dog"], "denied": []}
    library.undo_edit(edit.id)
    assert library.get_page() == before


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("dog", "hound", {"a": "Animals|Pets|hound", "b": "Animals|Pets|hound"}),
        ("dog", "Dog", {"a": "Animals|Pets|Dog", "b": "Animals|Pets|Dog"}),
        ("Animals|Pets|dog", "dog", {"a": "dog", "b": "dog"}),
        ("animals", "Tiere", {"a": "Tiere|Pets|dog", "b": "Tiere|Pets|dog"}),
        ("Pets", "Home", {"a": "Animals|Home|dog", "b": "Animals|Home|dog"}),
        ("Men|Shoes", "Men|Boots", {"c": "Men|Boots"}),
        ("Men", "Women", {"c": "Women|Shoes"}),
    ],
)
def test_rename_in_a_hierarchy(local_repository, old, new, expected):
    library = local_repository.library
    import_tags(library, a="Animals|Pets|dog", b="dog", c="Men|Shoes", d="Women|Shoes")
    before = get_full_names(library)
    edit = library.rename_label(old, new)
    assert get_full_names(library) == before | expected
    library.undo_edit(edit.id)
    assert get_full_names(library) == before


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Fruit|Apple", "Fruit|Pear", {"a": "Fruit|Pear", "c": "Fruit|Pear|Gala"}),
        ("Apple", "Brand", {"b": "Brand|iPhone"}),
        ("Fruit|Apple", "Fruit|iPhone", {"a": "Fruit|iPhone", "c": "Fruit|iPhone|Gala"}),
    ],
)
def test_rename_changes_one_branch(local_repository, old, new, expected):
    library = local_repository.library
    import_tags(library, a="Fruit|Apple", b="Apple|iPhone", c="Fruit|Apple|Gala")
    before = get_full_names(library)
    edit = library.rename_label(old, new)
    assert get_full_names(library) == before | expected
    store_records(library, make_record("upload", "Pear|Tree"))
    library.undo_edit(edit.id)
    assert get_full_names(library) == before | {"upload": "Pear|Tree"}


def test_undo_that_would_merge_two_labels_is_refused_naming_the_later_edit(library):
    import_tags(library, a="left", b="right")
    ids = [library.rename_label(*names).id for names in [("left", "x"), ("right", "left"), ("x", "right")]]
    for edit_id in ids[:2]:
        with pytest.raises(ConflictError, match=f"later edit {edit_id + 1}"):
            library.undo_edit(edit_id)
    assert [edit.undoable for edit in library.get_history().edits] == [True, False, False]
    for edit_id in reversed(ids):
        library.undo_edit(edit_id)
    assert get_tags(library) == {"a": ["left"], "b": ["right"]}

    rename, reuse = library.rename_label("left", "port"), library.apply_feedback("b", accept=["left"])
    with pytest.raises(ConflictError, match=f"later edit {reuse.id}"):
        library.undo_edit(rename.id)


def test_name_without_a_kind_is_the_existing_label(local_repository):
    library = local_repository.library
    import_tags(library, a="sea", b="")
    library.apply_feedback("a", accept=["night"], kind="concept")
    entry = library.add_feedback("b", ["Night", "sea", "new"], [])
    assert (entry.concepts, entry.tags) == (["night"], ["new", "sea"])
    assert library.rename_label("night", "dark").kind == "concept"
    assert library.add_feedback("b", ["dark"], [], "tag").tags == ["dark", "new", "sea"]
    assert library.delete_label("dark").kind == "concept"


def test_feedback_counts_the_images_that_it_changes(library):
    import_tags(library, a="dog", b="sea", c="dog")
    assert library.apply_feedback("abc", remove=["cat"]).image_count == 0
    edit = library.apply_feedback("abc", remove=["dog"])
    assert (edit.image_count, edit.details["ids"]) == (2, ["a", "c"])
    assert library.apply_feedback("b", accept=["SEA"]).image_count == 1
    assert library.apply_feedback("ab", accept=["sea"]).details["ids"] == ["a"]


def test_groups_of_feedback_are_one_edit_and_a_final_edit_cannot_be_undone(library):
    import_tags(library, a="", b="dog")
    with pytest.raises(UsageError, match="two groups"):
        library.apply_feedback_groups([FeedbackGroup("ab", accept=["dog"]), FeedbackGroup("b", reject=["dog"])])
    edit = library.apply_feedback_groups([FeedbackGroup("a", accept=["dog"]), FeedbackGroup("b", reject=["dog"])])
    assert (get_tags(library), edit.image_count) == ({"a": ["dog"], "b": []}, 2)
    library.undo_edit(edit.id)
    assert get_tags(library) == {"a": [], "b": ["dog"]}
    with pytest.raises(ConflictError, match="final"):
        library.undo_edit(library.apply_feedback("a", accept=["dog"], final_summary="Kept a").id)


def test_rename_refuses_unknown_and_unchanged_names(library):
    import_tags(library, a="dog")
    with pytest.raises(NotFoundError, match="cat"):
        library.rename_label("cat", "dog")
    with pytest.raises(NotFoundError, match="concept"):
        library.delete_label("dog", "concept")
    with pytest.raises(UsageError, match="already has the name"):
        library.rename_label("DOG", "dog")
    assert library.get_history().total == 0


def test_deleted_label_stays_out_of_sources_until_a_user_gives_it_again(library):
    import_tags(library, a="junk sea", b="junk|child")
    edit = library.delete_label("JUNK")
    import_tags(library, c="junk")
    assert get_tags(library) == {"a": ["sea"], "b": ["child"], "c": []}
    library.add_feedback("b", ["junk"], [])
    assert get_tags(library) == {"a": ["sea"], "b": ["child", "junk"], "c": []}
    library.undo_edit(edit.id)
    assert get_tags(library) == {"a": ["junk", "sea"], "b": ["child", "junk"], "c": ["junk"]}


def test_mapping_follows_the_vocabulary_on_which_a_version_was_trained(library):
    import_tags(library, a="left", b="right")
    library.record_training("before", library.read_collection(SYNTHETIC_KEYS))
    assert not library.get_label_mapping("before")
    for old, new in [("left", "temporary"), ("right", "left"), ("temporary", "right")]:
        last_rename = library.rename_label(old, new)
    library.delete_label("starter word", known=make_tags(["starter word"]))
    library.record_training("after", library.read_collection(SYNTHETIC_KEYS))

    assert get_tags(library) == {"a": ["right"], "b": ["left"]}
    assert library.get_label_mapping("before") is library.get_label_mapping("before")
    assert [map_name(library, "before", name) for name in ("left", "right", "sea")] == ["right", "left", "sea"]
    assert [map_name(library, "after", name) for name in ("left", "right")] == ["left", "right"]
    assert map_name(library, "after", "starter word", from_starter=True) is None
    library.undo_edit(last_rename.id)
    assert map_name(library, "after", "right") == map_name(library, "before", "left") == "temporary"


def apply_random_edit(library, rng, ids, names):
    name, other = rng.sample(names, 2)
    match rng.choice(["accept", "reject", "remove", "clear", "accept", "rename", "delete"]):
        case "rename":
            return library.rename_label(name, other)
        case "delete":
            return library.delete_label(name)
        case operation:
            return library.apply_feedback(rng.sample(ids, 2), **{operation: [name]})


def get_label_state(library):
    """Return the folded labels and verdicts, since the displayed spelling depends on insertion order."""
    return {
        entry.id: ({label.key for label in entry.labels}, {label.key: value for label, value in entry.feedback.items()})
        for entry in library.get_entries(library.get_rows()).values()
    }


@pytest.mark.parametrize("seed", range(2))
def test_random_edits_keep_derived_tables_consistent_and_undo_in_any_order(library, seed):
    rng, ids, names = random.Random(seed), list("abcde"), ["x", "X", "y", "p|x", "q|x", "p", "p|y"]
    store_records(
        library, *(make_record(id, *rng.sample(names, 2), identity=id.replace("e", "a"), source=1) for id in ids)
    )
    initial_state, edit_ids = get_label_state(library), []
    for _ in range(25):
        previous_state, revision = get_label_state(library), library.get_revision()
        try:
            edit = apply_random_edit(library, rng, ids, names)
        except NotFoundError, UsageError:
            continue
        state = get_label_state(library)
        modified = {id for id in ids if list(map(len, state[id])) != list(map(len, previous_state[id]))}
        assert modified <= set(library.get_ids(library.get_changes(revision).changed).values())
        with library.database.write() as connection:
            rebuild_derived_tables(connection)
        assert get_label_state(library) == state
        if rng.random() < 0.3:
            library.undo_edit(edit.id)
            assert get_label_state(library) == previous_state
        else:
            edit_ids.append(edit.id)
    while undoable_ids := [edit.id for edit in library.get_history().edits if edit.undoable]:
        library.undo_edit(edit_ids.pop(edit_ids.index(rng.choice(undoable_ids))))
    assert not edit_ids
    assert get_label_state(library) == initial_state
