"""Specific sequences of commands and edits in several photo tools, which the state machine rarely generates."""

import shutil

import pytest

from tests.sidecars.album import read_tree
from tests.sidecars.photo_tools import (
    KEYWORD_FIELDS,
    SUBJECT,
    Metadata,
    get_leaf,
    read_view,
    save_from_darktable,
    save_from_immich,
)
from tests.support.sample_files import make_xmp

LABELS = ("Places|sea", "Paris, France")


def get_shown(album, tool):
    return set(read_view(album.image, tool)[0])


def import_into_darktable(album):
    """Let darktable read the photo and save its sidecar. Return its database entry."""
    save_from_darktable(album.image, *(entry := read_view(album.image, "darktable")))
    return entry


def remove_keyword(path, leaf):
    metadata = Metadata(path)
    for name in KEYWORD_FIELDS:
        metadata.set_keywords(name, [item for item in metadata.get_keywords(name) if get_leaf(item) != leaf])
    metadata.save()


def remove_in_immich(album, keyword):
    keywords = read_view(album.image, "immich")[0]
    keywords.remove(keyword)
    save_from_immich(album.image, keywords)


def copy_photo(album):
    shutil.copyfile(album.sidecar, album.directory / "b.jpg.xmp")
    return shutil.copyfile(album.image, album.directory / "b.jpg")


def write_twice(album, *labels, **options):
    album.write_labels(*labels, **options)
    tree = read_tree(album.directory)
    album.write_labels(*labels, **options)
    assert read_tree(album.directory) == tree


@pytest.fixture
def album_with_embedded_path(album):
    """Immich shows the image's `People|Ann`, because the user's sidecar has no hierarchical field."""
    album.embed_keywords("Ann", lr_hierarchicalSubject=["People|Ann"])
    album.sidecar.write_bytes(make_xmp(dc_subject=["mine"]))
    return album


# Labels that must not be learned


def test_a_parent_level_that_outlives_its_label_and_the_marker_is_not_learned(album):
    album.write_labels(*LABELS)
    import_into_darktable(album)
    remove_keyword(album.sidecar, "sea")
    album.drop_marker()
    assert "Places" in album.get_stored()
    assert album.get_learned() == {"old"}


def test_derived_keywords_that_move_into_the_image_are_not_learned(album):
    album.embed_keywords()
    album.write_labels(*LABELS, tool="lightroom")
    import_into_darktable(album)
    album.embed_keywords(*Metadata(album.sidecar).get_values(SUBJECT))
    assert album.get_learned() == set()


@pytest.mark.parametrize("remover", ["immich", "exiftool", "feedback", "undo and rename"])
def test_a_label_that_darktable_writes_back_is_not_learned(album, remover):
    album.write_labels(*LABELS, tool="digikam")
    entry = import_into_darktable(album)
    if remover == "immich":
        remove_in_immich(album, "Places|sea")
    elif remover == "exiftool":
        remove_keyword(album.sidecar, "sea")
    album.write_labels(rejected=["Places|sea"] if remover == "feedback" else [])
    if remover == "undo and rename":
        album.undo_labels()
        album.image = album.image.rename(album.directory / "b.jpg")
        album.sidecar = album.sidecar.rename(album.directory / "b.jpg.xmp")
        album.embed_keywords("old")
        album.read_keywords()
    assert "sea" not in Metadata(album.sidecar).get_all_leaves()
    save_from_darktable(album.image, *entry)
    assert album.get_learned() == {"old"}


@pytest.mark.parametrize("lost", ["marker", "TagsList"])
def test_a_label_removed_in_immich_is_not_learned_from_the_other_fields(album, lost):
    album.write_labels("sea", "sky", tool="digikam")
    remove_in_immich(album, "sea")
    assert album.get_removed() == {"sea"}
    if lost == "marker":
        album.drop_marker()
        assert album.get_learned(copy_photo(album)) == {"old"}
    else:
        save_from_immich(album.image, [])
    assert album.get_learned() == {"old"}


def test_removing_a_truncated_label_in_immich_removes_the_label(album):
    album.write_labels(*LABELS)
    import_into_darktable(album)
    album.write_labels(*LABELS, tool="digikam")
    remove_in_immich(album, "Paris")
    write_twice(album, *LABELS)
    assert (album.get_removed(), album.get_learned()) == ({"Paris, France"}, {"old"})


def test_an_uncertain_label_stays_uncertain_in_a_copy(album):
    album.write_labels("sea", "sky")
    remove_keyword(album.sidecar, "sky")
    album.drop_marker()
    album.write_labels("sun")
    assert album.get_learned(copy_photo(album)) == {"old"}


def test_undo_recognizes_a_copy_of_a_sidecar_that_it_has_just_deleted(album):
    album.write_labels("sea")
    album.drop_marker()
    Metadata(album.sidecar).save()  # With another toolkit name, nothing shows that tagloom created the file.
    copy = copy_photo(album)
    album.undo_labels()
    assert album.get_learned(copy) == {"old"}


# Keywords of the user's that must stay


def test_undo_of_the_tags_list_is_not_a_deletion_in_immich(album):
    album.sidecar.write_bytes(make_xmp(dc_subject=["mine"]))
    album.write_labels("sea", tool="digikam")
    remove_in_immich(album, "sea")
    album.undo_labels()
    assert album.get_learned() == {"mine"}


def test_a_sidecar_overrides_the_image_after_its_last_keyword_is_deleted_in_immich(album):
    album.sidecar.write_bytes(make_xmp(dc_subject=["mine"]))
    album.write_labels("sea", tool="digikam")
    remove_in_immich(album, "mine")
    assert album.get_learned() == set()


def test_undo_keeps_the_copies_in_a_sidecar_that_lost_its_marker(album):
    album.embed_keywords("old", properties="<xmp:Rating>2</xmp:Rating>")
    album.write_labels("sea")
    album.drop_marker()
    album.undo_labels()
    assert read_view(album.image, "digikam") == (["old"], {"xmp:Rating": "2"})


def test_a_hierarchical_field_that_undo_creates_lists_every_keyword(album):
    album.write_labels("sea")
    album.replace_item("sea", "sea", "typed")
    album.drop_marker()
    album.embed_keywords("old", "Ann", lr_hierarchicalSubject=["People|Ann"])
    album.undo_labels()
    assert get_shown(album, "darktable") == {"old", "typed", "People|Ann"}


@pytest.mark.parametrize("field", ["lr_hierarchicalSubject", "digiKam_TagsList"])
def test_a_sidecar_that_immich_does_not_read_does_not_affect_what_it_shows(album_with_embedded_path, field):
    album = album_with_embedded_path
    (album.directory / "a.xmp").write_bytes(make_xmp(dc_subject=["Ann"], **{field: ["other"]}))
    write_twice(album, "sea")
    assert get_shown(album, "immich") == {"People|Ann", "mine", "sea"}


def test_a_new_sidecar_keeps_the_extra_items_of_a_list_that_immich_edited(album_with_embedded_path):
    album = album_with_embedded_path
    album.sidecar.rename(album.directory / "a.xmp")
    album.write_labels("sea")
    save_from_immich(album.image, [*read_view(album.image, "immich")[0], "typed"])
    write_twice(album, "sea", tool="darktable")
    assert get_shown(album, "immich") == {"People|Ann", "mine", "sea", "typed"}


def test_a_list_that_immich_edited_keeps_a_keyword_that_another_sidecar_overrides(album):
    album.write_labels("sea")
    save_from_immich(album.image, ["old", "sea", "typed"])
    (album.directory / "a.xmp").write_bytes(make_xmp(dc_subject=["mine"]))
    write_twice(album, "sea")
    assert get_shown(album, "immich") == {"old", "sea", "typed", "mine"}


def test_a_deletion_in_immich_adopts_the_extra_items_of_the_list(album_with_embedded_path):
    album = album_with_embedded_path
    album.replace_item("mine", "mine", "wrong")
    album.write_labels("sea")
    remove_in_immich(album, "wrong")
    import_into_darktable(album)
    album.embed_keywords("Ann", "never shown", lr_hierarchicalSubject=["People|Ann"])
    write_twice(album, "sea")
    assert get_shown(album, "immich") == {"People|Ann", "mine", "sea"}


# A second `write` that must change nothing


@pytest.mark.usefixtures("exiftool")
def test_a_tags_list_that_tagloom_embedded_does_not_hide_the_images_path(album_with_embedded_path):
    write_twice(album_with_embedded_path, "sea", tool="digikam", embed=True)
    assert get_shown(album_with_embedded_path, "immich") == {"People|Ann", "mine", "sea"}


def test_a_deleted_copy_stays_deleted_when_another_sidecar_overrides_the_image(album):
    album.sidecar.write_bytes(make_xmp("<xmp:Rating>2</xmp:Rating>"))
    album.write_labels("sea")
    remove_keyword(album.sidecar, "old")
    (album.directory / "a.xmp").write_bytes(make_xmp(dc_subject=["mine"]))
    write_twice(album, "sea")
    assert get_shown(album, "immich") == {"mine", "sea"}


def test_a_label_that_moved_into_the_image_is_not_listed_again_for_immich(album):
    album.sidecar.write_bytes(make_xmp("<xmp:Rating>2</xmp:Rating>"))
    (album.directory / "a.xmp").write_bytes(make_xmp(dc_subject=["old"]))
    album.write_labels("sea", "sky", tool="digikam")
    remove_in_immich(album, "sky")
    album.embed_keywords("old", "sea", "sky")
    write_twice(album, "sea", "sky", tool="darktable")
    assert get_shown(album, "immich") == {"old", "sea"}


def test_a_missing_tags_list_has_the_same_meaning_at_every_read(album):
    album.embed_keywords("Ann", lr_hierarchicalSubject=["People|Ann"])
    album.write_labels("sea")
    save_from_immich(album.image, ["People|Ann"])
    album.write_labels("sea")
    save_from_immich(album.image, [])
    assert album.get_removed() == album.get_removed() == set()


@pytest.mark.parametrize("history", ["digikam", "another label removed in Immich", "removed in Immich"])
def test_a_label_that_is_retyped_into_the_flat_field_is_the_users(album, history):
    album.write_labels(*LABELS, tool="digikam" if history == "digikam" else "darktable")
    if history != "digikam":
        remove_in_immich(album, "Places|sea" if history == "removed in Immich" else "Paris, France")
    remove_keyword(album.sidecar, "sea")
    album.read_keywords()
    album.replace_item("old", "old", "sea")
    assert "sea" in album.get_learned()
    write_twice(album, *LABELS)
    album.undo_labels()
    assert "sea" in album.get_learned() & album.get_stored()
