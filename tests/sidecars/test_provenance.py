"""Whose keyword is it: what training learns, what counts as removed, and what `undo` takes out."""

import os
import re
import shutil
import time

import pytest
from PIL import Image

from tagloom.connectors.files.keywords import PhotoKeywords, iter_written_labels, read_upload_keywords
from tagloom.connectors.files.provenance import ProvenanceIndex, transfer_records
from tagloom.images import compute_photo_identity, find_photos
from tagloom.repository import ModelRepository
from tests.sidecars.album import join_levels, read_tree, undo_directory
from tests.support.sample_files import make_image, make_xmp


def wait_for_clock_tick():
    """File times advance in steps of up to 10 ms."""
    time.sleep(0.02)


def test_undo_restores_the_directory_and_remembers_the_labels(album):
    before = read_tree(album.directory), album.image.stat().st_mtime_ns
    album.write_labels("sea", "Places|Rome", "OLD")
    assert album.get_stored() == {"old", "sea", "Places|Rome"}
    assert album.get_learned() == {"old"}
    assert album.write_labels("sea", "Places|Rome", "OLD").edits == []
    album.undo_labels()
    assert (read_tree(album.directory), album.image.stat().st_mtime_ns) == before
    ((_, withdrawn),) = iter_written_labels(album.repository.library.provenance)
    assert join_levels(withdrawn) == {"sea", "Places|Rome"}


def test_no_sidecar_is_created_without_a_new_label(album):
    assert album.write_labels().edits == album.write_labels("old").edits == []
    assert album.list_names() == ["a.jpg"]


@pytest.mark.parametrize("marker", ["kept", "dropped"])
def test_edits_to_the_image_and_to_the_sidecar_both_hold(album, marker):
    album.embed_keywords("old", "wrong", "stale")
    album.write_labels("sea", "Places|Rome")
    album.replace_item("wrong", "right")
    album.embed_keywords("old", "wrong", "fresh")
    if marker == "dropped":
        album.sidecar.write_bytes(make_xmp(dc_subject=["old", "right", "stale", "sea", "Rome"]))
    assert album.get_learned() == {"old", "right", "fresh"}
    album.write_labels("sea", "wrong")
    assert album.get_stored() - {"Rome", "Places|Rome"} == {"old", "right", "fresh", "sea"}
    album.undo_labels()
    assert album.get_stored() == album.get_learned() == {"old", "right", "fresh"}


def test_a_sidecar_of_the_user_overrides_the_image_and_keeps_its_bytes(album):
    album.sidecar.write_bytes(original := make_xmp(dc_subject=["Sea", "Shoes"], lr_hierarchicalSubject=["Women|Shoes"]))
    album.write_labels("sea", "old", "Men|Shoes", "sky")
    assert album.get_stored() == {"Sea", "Women|Shoes", "Men|Shoes", "sky"}
    assert album.get_learned() == {"Sea", "Women|Shoes"}
    album.undo_labels()
    assert album.sidecar.read_bytes() == original


@pytest.mark.parametrize("marker", ["kept", "dropped"])
def test_a_removed_label_is_withheld_until_it_is_reset(album, marker):
    album.write_labels("sea", "sky")
    album.replace_item("sea")
    if marker == "dropped":
        album.drop_marker()
    assert album.get_removed() == {"sea"}
    assert join_levels(album.write_labels("sea", "sky").withheld) == {"sea"}
    album.undo_labels()
    album.write_labels("sea", "sky")
    assert album.get_stored() == {"old", "sky"}
    album.write_labels("sea", "sky", reset=True)
    assert (album.get_stored(), album.get_removed(), album.get_learned()) == ({"old", "sky", "sea"}, set(), {"old"})


@pytest.mark.parametrize("observer", ["train", "write"])
def test_a_removed_label_that_the_user_adds_again_is_theirs(album, observer):
    album.write_labels("sea", "sky")
    album.replace_item("sea")
    album.get_removed() if observer == "train" else album.write_labels("sea", "sky")
    album.replace_item("sky", "sky", "sea")
    assert (album.get_learned(), album.get_removed()) == ({"old", "sea"}, set())
    album.undo_labels()
    assert album.get_stored() == {"old", "sea"}


def test_a_sidecar_restored_from_before_a_removal_still_holds_a_label(album):
    album.write_labels("sea", "sky")
    backup = album.sidecar.read_bytes()
    album.replace_item("sea")
    assert album.get_removed() == {"sea"}
    album.sidecar.write_bytes(backup)
    assert album.get_learned() == {"old"}


@pytest.mark.parametrize("event", ["replaced", "deleted", "other model", "library restored", "name reused"])
def test_a_label_that_disappears_without_evidence_is_written_again(album, event, tmp_path):
    album.sidecar.write_bytes(make_xmp(dc_subject=["mine"]))
    album.write_labels("sea")
    store = album.repository.library.provenance
    records = store.read_records()
    match event:
        case "replaced":
            album.sidecar.write_bytes(make_xmp(dc_subject=["typed"]))
        case "deleted":
            album.sidecar.unlink()
        case "other model":
            album.undo_labels(tmp_path / "default-model")
        case "library restored":
            album.undo_labels()
            store.save_records(records)
        case "name reused":
            album.replace_item("sea")
            album.write_labels("sea")
            album.embed_keywords(seed=1)
    assert album.get_removed() == set()
    assert not album.write_labels("sea").withheld
    assert "sea" in album.get_stored()


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_label_moved_into_the_image_is_neither_learned_nor_removed(album, is_renamed):
    album.write_labels("sea")
    album.embed_keywords("old", "sea", "fresh")
    album.sidecar.unlink()
    if is_renamed:
        album.image = album.image.rename(album.directory / "b.jpg")
    assert album.get_learned() == {"old", "fresh"}
    (result,) = album.undo_labels()
    assert result.notes == ["left in place, because there is no proof that tagloom wrote them: sea"]
    assert album.get_learned() == {"old", "fresh"}


def test_a_copy_of_an_image_with_an_embedded_label_does_not_teach_it(album):
    album.write_labels("sea")
    album.embed_keywords("old", "sea")
    assert album.get_learned(shutil.copy(album.image, album.directory / "copy.jpg")) == {"old"}
    content, store = album.image.read_bytes(), album.repository.library.provenance
    assert join_levels(read_upload_keywords(content, compute_photo_identity(content), store)) == {"old"}
    assert [join_levels(labels) for _, labels in iter_written_labels(store)] == [{"sea"}, {"sea"}]


@pytest.mark.parametrize("is_tagged_first", [True, False])
@pytest.mark.parametrize("is_deleted", [True, False])
def test_a_copy_that_the_user_tagged_keeps_its_keyword(album, is_tagged_first, is_deleted):
    copy, sidecar = shutil.copy(album.image, album.directory / "copy.jpg"), album.directory / "copy.jpg.xmp"
    if is_tagged_first:
        sidecar.write_bytes(make_xmp(dc_subject=["red"]))
    wait_for_clock_tick()
    album.write_labels("red")
    if not is_tagged_first:
        sidecar.write_bytes(make_xmp(dc_subject=["red"]))
    if is_deleted:
        album.image.unlink()
        album.sidecar.unlink()
    assert album.get_learned(copy) == {"red"}
    album.undo_labels()
    assert sidecar.read_bytes() == make_xmp(dc_subject=["red"])


def test_a_different_photo_under_a_written_name_keeps_its_keyword(album):
    album.write_labels("red")
    album.embed_keywords(seed=1)
    album.sidecar.write_bytes(make_xmp(dc_subject=["red"]))
    assert album.get_learned() == {"red"}
    album.undo_labels()
    assert album.get_stored() == {"red"}


def test_a_sidecar_left_by_another_photo_gets_this_photos_labels_and_keywords(album):
    album.write_labels("sea", "red")
    album.embed_keywords("red", seed=1)
    assert album.get_learned() == {"red"}
    album.write_labels("sky", rejected=["sea", "red"])
    assert (album.get_stored(), album.get_learned()) == ({"red", "sky"}, {"red"})


def test_two_pngs_that_share_their_first_chunk_have_separate_records(album):
    first, second = album.directory / "b.png", album.directory / "c.png"
    image = make_image(400, 400, grain=20)
    image.save(first)
    album.write_labels("red", image=first)
    image.paste(Image.new("RGB", (400, 10)), (0, 390))
    image.save(second)
    assert first.read_bytes()[:70_000] == second.read_bytes()[:70_000]
    first.unlink()
    (album.directory / "c.png.xmp").write_bytes(make_xmp(dc_subject=["red"]))
    album.undo_labels()
    assert album.get_stored("c.png.xmp") == album.get_learned(second) == {"red"}


def test_the_record_follows_a_rename_after_the_marker_was_dropped(album):
    album.sidecar.write_bytes(make_xmp(dc_subject=["mine"]))
    album.write_labels("sea")
    album.drop_marker()
    album.image = album.image.rename(album.directory / "b.jpg")
    album.sidecar.rename(album.directory / "b.jpg.xmp")
    assert album.get_learned() == {"mine"}
    album.undo_labels()
    assert album.get_stored("b.jpg.xmp") == {"mine"}


def test_one_of_several_labels_typed_into_a_replaced_sidecar_is_kept(album):
    album.write_labels("sea", "sky")
    album.sidecar.write_bytes(make_xmp(dc_subject=["sea"]))
    album.undo_labels()
    assert (album.get_stored(), album.get_removed()) == ({"sea"}, set())


def test_a_path_that_the_user_adds_is_not_the_flat_label(album):
    album.write_labels("dog")
    album.sidecar.write_bytes(
        album.sidecar.read_bytes().replace(
            b"</dc:subject>",
            b'</dc:subject><lr:hierarchicalSubject xmlns:lr="http://ns.adobe.com/lightroom/1.0/">'
            b"<rdf:Bag><rdf:li>Pets|dog</rdf:li></rdf:Bag></lr:hierarchicalSubject>",
        )
    )
    album.undo_labels()
    assert album.get_stored() == album.get_learned() == {"old", "Pets|dog"}


def test_a_parent_level_that_the_user_types_is_theirs(album):
    album.write_labels("Places|Rome")
    album.replace_item("old", "old", "Places")
    assert album.get_learned() == {"old", "Places"}
    album.undo_labels()
    assert album.get_stored() == {"old", "Places"}


def test_the_marker_alone_is_enough_for_another_library(album):
    album.write_labels("sea")
    keywords = PhotoKeywords.read(*find_photos(album.image), ProvenanceIndex())
    assert join_levels(keywords.get_user_keywords()) == {"old"}


def test_a_rejection_takes_back_only_a_written_label(album):
    album.write_labels("sea", "sky")
    album.write_labels("sky", rejected=["sea", "old"])
    assert album.get_stored() == {"old", "sky"}
    album.write_labels("sea")
    assert album.get_stored() == {"old", "sky", "sea"}


def test_a_tag_that_immich_removes_from_the_tags_list_is_removed(album):
    album.embed_keywords("old", "mine")
    album.write_labels("sea", "sky", tool="digikam")
    album.replace_item("sea", field="digiKam:TagsList")
    assert album.get_removed() == {"sea"}
    album.replace_item("mine", field="digiKam:TagsList")
    assert album.get_learned() == {"old"}
    album.write_labels("sea", "sky", tool="digikam")
    assert album.get_fields()[2] == ["old", "sky"]
    album.undo_labels()
    assert (album.get_fields()[2], album.get_learned()) == (["old"], {"old"})


def test_an_immich_edit_counts_in_a_sidecar_that_tagloom_never_wrote(album):
    album.sidecar.write_bytes(make_xmp(dc_subject=["Ann", "Bob", "flat"], digiKam_TagsList=["People/Ann", "Bob"]))
    assert album.get_learned() == {"People|Ann", "Bob", "flat"}
    album.replace_item("Bob", field="digiKam:TagsList")
    assert album.get_learned() == album.get_learned() == {"People|Ann", "flat"}
    for label in ("sea", "sky"):
        album.write_labels(label)
        assert album.get_learned() == {"People|Ann", "flat"}
    album.undo_labels()
    assert album.get_learned() == {"People|Ann", "flat"}


def test_labels_that_immich_overwrites_unread_are_written_again(album):
    album.write_labels("sea", tool="digikam")
    album.replace_item("sea", "typed", field="digiKam:TagsList")
    assert (album.get_removed(), album.get_learned()) == (set(), {"old", "typed"})
    album.write_labels("sea", tool="digikam")
    assert album.get_fields()[2] == ["old", "typed", "sea"]


def save_from_catalog(album, *keywords):
    """Overwrite the keywords as digiKam and Lightroom do: in one description, which keeps the marker."""
    marker = re.search("(?s)<tagloom:.*</tagloom:\\w+>", album.sidecar.read_text(encoding="utf-8"))[0]
    packet = make_xmp(marker, dc_subject=keywords).replace(b"<x:xmpmeta", b'<x:xmpmeta x:xmptk="Adobe XMP Core 7.0"')
    album.sidecar.write_bytes(packet.replace(b'rdf:about=""', b'rdf:about="" xmlns:tagloom="urn:tagloom:xmp:1/"'))


def test_a_label_that_a_catalog_overwrites_counts_as_removed_only_the_second_time(album):
    album.write_labels("sea")
    save_from_catalog(album, "old")
    assert album.get_removed() == album.get_removed() == set()
    assert album.write_labels("sea").edits
    save_from_catalog(album, "old")
    assert album.get_removed() == {"sea"}


def test_a_label_that_a_catalog_has_kept_once_counts_as_removed_when_it_goes(album):
    album.write_labels("sea")
    save_from_catalog(album, "old", "sea")
    assert album.get_removed() == set()
    save_from_catalog(album, "old")
    assert album.get_removed() == {"sea"}


def test_a_later_label_that_a_catalog_never_read_is_not_removed(album):
    album.write_labels("sea", "sky")
    album.write_labels("sun")
    save_from_catalog(album, "old", "sky")
    assert album.get_removed() == {"sea"}


def test_undo_finds_the_library_that_wrote(album):
    album.sidecar.write_bytes(make_xmp(dc_subject=["mine"]))
    album.write_labels("sea")
    undo_directory(album.directory, None)
    album.replace_item("mine", "mine", "sea")
    assert album.get_learned() == {"mine", "sea"}


def test_undo_works_after_the_model_directory_has_gone(album, tmp_path):
    album.write_labels("sea", "sky")
    album.replace_item("sea")
    (tmp_path / "other").mkdir()
    album.sidecar.write_bytes(album.sidecar.read_bytes().replace(b"/model</", b"/other</"))
    undo_directory(album.directory, None)
    assert (album.list_names(), list((tmp_path / "other").iterdir())) == (["a.jpg"], [])


@pytest.mark.parametrize("is_renamed", [False, True], ids=["before the rename", "before the record"])
def test_the_next_run_recovers_from_a_kill(album, is_renamed, monkeypatch, tmp_path):
    def copy_state(descriptor):
        if os.path.isdir(descriptor) == is_renamed and not (tmp_path / "killed").exists():  # noqa: PTH112
            shutil.copytree(album.directory, tmp_path / "killed")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_state)
        album.write_labels("sea")
    shutil.rmtree(album.directory)
    (tmp_path / "killed").rename(album.directory)
    with ModelRepository.open(tmp_path / "unrecorded", create=True) as album.repository:
        assert album.get_learned() == {"old"}
        album.write_labels("sea")
        album.drop_marker()
        assert album.list_names() == ["a.jpg", "a.jpg.xmp"]
        assert (album.get_stored(), album.get_learned()) == ({"old", "sea"}, {"old"})


@pytest.mark.parametrize("is_written_between", [False, True])
def test_a_removal_follows_a_photo_that_is_saved_again_in_place(album, is_written_between):
    album.write_labels("sea", "sky")
    album.replace_item("sea")
    assert album.get_removed() == {"sea"}
    identity = compute_photo_identity(album.image)
    make_image(32, 32).save(album.image, quality=60, xmp=make_xmp(dc_subject=["old"]))
    if is_written_between:
        album.write_labels("sea", "sky")
    transfer_records(album.repository.library.provenance, identity, compute_photo_identity(album.image), album.image)
    album.write_labels("sea", "sky")
    assert (album.get_stored(), album.get_removed(), album.get_learned()) == ({"old", "sky"}, {"sea"}, {"old"})


def test_a_label_with_a_companion_tag_is_neither_learned_nor_removed(album):
    tags = ["mine", "sea", "tagloom/sea", "Places/Rome", "tagloom/Places/Rome"]
    album.sidecar.write_bytes(content := make_xmp(digiKam_TagsList=tags))
    assert album.get_learned() == {"mine"}
    assert not album.write_labels("sea", "Places|Rome").edits
    album.undo_labels()
    assert album.sidecar.read_bytes() == content


def test_an_undone_label_that_immich_writes_back_is_not_learned(album):
    album.write_labels("sea", tool="immich")
    album.undo_labels()
    album.sidecar.write_bytes(make_xmp(digiKam_TagsList=["old", "sea", "typed"]))
    assert album.get_learned() == {"old", "typed"}


def test_a_record_keeps_a_path_that_is_not_utf8(album):
    album.image = album.image.rename(album.directory / os.fsdecode(b"caf\xe9.jpg"))
    album.write_labels("sea")
    assert [path for path, _ in iter_written_labels(album.repository.library.provenance)] == [str(album.image)]
