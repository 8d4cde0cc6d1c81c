"""How an import keeps the library consistent with its sources."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tagloom.errors import SourceError, UsageError
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import ImportCounts
from tests.support.importing import import_source
from tests.support.uploads import get_ids, make_photo, run_command, save_photo, upload_image

ALL_IDS = {f"{seed}.jpg" for seed in range(20)}

on_both_databases = pytest.mark.parametrize("repository", ["sqlite", "postgres"], indirect=True)


def insert_segment(path, marker=b"\xff\xfe", data=b"edit"):
    """Edit a JPEG's metadata, and restore its modification time as keyword editors can."""
    status, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:2] + marker + (len(data) + 2).to_bytes(2) + data + content[2:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def get_options(library):
    return {Path(name).name: source.options for name, source in library.sources.get_sources().items()}


@on_both_databases
def test_second_import_encodes_only_new_photos(library, photos):
    assert import_source(library, photos, tags_from="text") == ImportCounts(encoded=20)
    for id in ("4.jpg", "5.jpg", "3.jpg"):
        library.add_feedback(id, ["kept"], [])
    (photos / "0.txt").write_text("relabelled")
    (photos / "moved").mkdir()
    for name in ("1.jpg", "5.jpg", "6.jpg"):
        (photos / name).rename(photos / "moved" / name)
    (photos / "2.jpg").unlink()
    (photos / "3.jpg").write_bytes(make_photo(30))
    insert_segment(photos / "4.jpg")
    insert_segment(photos / "moved" / "5.jpg")

    assert import_source(library, photos) == ImportCounts(encoded=1, reused=5, unchanged=13, removed=4)
    assert get_ids(library) == ALL_IDS - {"1.jpg", "2.jpg", "5.jpg", "6.jpg"} | {f"moved/{n}.jpg" for n in (1, 5, 6)}
    assert library.get_entry("0.jpg").tags == ["relabelled"]
    assert ["kept" in library.get_entry(id).tags for id in ("4.jpg", "moved/5.jpg", "3.jpg")] == [True, True, False]


@pytest.mark.parametrize("as_table", [False, True])
def test_capture_metadata_is_stored_and_rotation_encodes_again(library, photos, as_table):
    (table := photos / "labels.csv").write_text("path,tags\n0.jpg,a\n")
    source = table if as_table else photos
    import_source(library, source)
    library.add_feedback("0.jpg", ["kept"], [])
    exif = Image.Exif()
    exif[0x0112] = 6
    exif.get_ifd(0x8769)[0x9003] = "1970:01:02 00:00:00"
    exif.get_ifd(0x8825).update({1: "S", 2: (10.0, 30.0, 0.0), 3: "E", 4: (20.0, 0.0, 0.0)})
    insert_segment(photos / "0.jpg", b"\xff\xe1", exif.tobytes())

    assert import_source(library, source).encoded == 1
    entry = library.get_entry("0.jpg")
    assert (entry.capture.taken_at, entry.capture.latitude, entry.capture.longitude) == (86_400, -10.5, 20)
    assert (entry.capture.directory, entry.byte_count) == (str(photos), (photos / "0.jpg").stat().st_size)
    assert (entry.width, entry.height) == (192, 256)
    assert "kept" in entry.tags


@pytest.mark.parametrize("as_table", [False, True])
def test_unchanged_source_opens_no_image_and_writes_nothing(library, photos, monkeypatch, decoded_images, as_table):
    (photos / "damaged.jpg").write_bytes(make_photo(40)[:900])
    names = [*sorted(ALL_IDS), "damaged.jpg"]
    (table := photos / "labels.csv").write_text("path,tags\n" + "".join(f"{name},t\n" for name in names))
    source = table if as_table else photos
    import_source(library, source)
    revision, problems = library.get_revision(), []
    decoded_images.clear()
    monkeypatch.setattr(library, "identify", None)

    assert import_source(library, source, report=problems.append) == ImportCounts(unchanged=20, skipped=1)
    assert (decoded_images, library.get_revision()) == ([], revision)
    assert ["damaged.jpg" in problem for problem in problems] == [True]

    monkeypatch.delattr(library, "identify")
    (photos / "damaged.jpg").write_bytes(make_photo(40))
    assert import_source(library, source) == ImportCounts(encoded=1, unchanged=20)


def test_test_rows_are_not_imported(library, photos):
    (table := photos / "labels.csv").write_text("path,tags,split\n0.jpg,a,\n1.jpg,secret,test\n")
    import_source(library, table)
    assert get_ids(library) == {"0.jpg"}


def test_bad_files_are_reported_and_the_rest_is_stored(library, photos):
    (photos / "empty.jpg").touch()
    (photos / "truncated.jpg").write_bytes(make_photo(40)[:900])
    save_photo(photos / os.fsdecode(b"caf\xe9.jpg"), 41)
    problems = []
    assert import_source(library, photos, report=problems.append) == ImportCounts(encoded=21, skipped=2)
    assert {line.partition(":")[0] for line in problems} == {"empty.jpg", "truncated.jpg"}
    assert get_ids(library) == ALL_IDS | {"caf\\xe9.jpg"}


def test_unreadable_labels_keep_the_stored_ones_until_the_encoding_is_given(library, photos):
    import_source(library, photos, tags_from="text")
    tags, problems = library.get_entry("0.jpg").tags, []
    (photos / "0.txt").write_bytes("собака".encode("cp1251"))
    import_source(library, photos, report=problems.append)
    assert "--encoding" in problems[0]
    assert library.get_entry("0.jpg").tags == tags

    import_source(library, photos, encoding="cp1251")
    (photos / "1.txt").write_bytes("кошка".encode("cp1251"))
    import_source(library, photos)
    assert (library.get_entry("0.jpg").tags, library.get_entry("1.jpg").tags) == (["собака"], ["кошка"])


def test_losing_more_than_a_tenth_of_the_images_needs_prune(library, photos):
    import_source(library, photos)
    identity = library.add_feedback("0.jpg", ["mine"], []).identity
    for seed in range(3):
        (photos / f"{seed}.jpg").unlink()
    save_photo(photos / "new.jpg", 30)
    with pytest.raises(SourceError, match=r"3 of the 20 images.*--prune"):
        import_source(library, photos)
    assert get_ids(library) == ALL_IDS

    assert import_source(library, photos, prune=True).removed == 3
    assert library.count_images() == 18
    assert library.get_feedback(identity)


@pytest.mark.parametrize("cause", ["deleted sidecars", "other option", "mistyped filter", "unlabelled source"])
def test_losing_most_labels_needs_prune(library, photos, cause):
    import_source(library, photos, tags_from="text")
    overrides = {"other option": {"tags_from": "keywords"}, "mistyped filter": {"include": ["nothing"]}}.get(cause, {})
    source = photos
    if cause == "deleted sidecars":
        for seed in range(15):
            (photos / f"{seed}.txt").unlink()
    elif cause == "unlabelled source":
        source = photos.parent / "labels.csv"
        source.write_text("path,tags\n" + "".join(f"photos/{id},{'a' * (id == '1.jpg')}\n" for id in ALL_IDS))
    revision = library.get_revision()
    with pytest.raises(SourceError, match=r"20 labelled images.*--prune"):
        import_source(library, source, **overrides)
    assert library.get_revision() == revision

    import_source(library, source, prune=True, **overrides)
    assert sum(source.labeled_count for source in library.sources.get_sources().values()) <= 5


def test_second_source_adds_images_unless_an_id_collides(library, photos, tmp_path):
    import_source(library, photos)
    first = library.get_entry("0.jpg")
    save_photo(tmp_path / "more" / "0.jpg", 30)
    save_photo(tmp_path / "more" / "other.jpg", 31)
    with pytest.raises(SourceError, match=r"0\.jpg would collide.*--prefix"):
        import_source(library, tmp_path / "more")
    assert get_ids(library) == ALL_IDS

    import_source(library, tmp_path / "more", prefix="more/")
    assert import_source(library, tmp_path / "more") == ImportCounts(unchanged=2)
    assert get_ids(library) == ALL_IDS | {"more/0.jpg", "more/other.jpg"}
    assert library.get_entry("0.jpg") == first


@pytest.mark.parametrize("old_path", ["absent", "empty", "copy"])
def test_moved_source_keeps_its_options_and_ids(library, photos, tmp_path, old_path):
    import_source(library, photos, tags_from="text", prefix="a/", exclude=["tree"])
    save_photo(tmp_path / "second" / "other.jpg", 30)
    import_source(library, tmp_path / "second", tags_from="keywords", exclude=[])
    options, tags = get_options(library), library.get_entry("a/2.jpg").tags

    moved = photos.rename(tmp_path / "moved")
    if old_path == "empty":
        photos.mkdir()
    elif old_path == "copy":
        shutil.copytree(moved, photos)
    insert_segment(moved / "0.jpg")
    (moved / "1.jpg").unlink()
    assert import_source(library, moved) == ImportCounts(reused=19, removed=1)
    assert get_ids(library) == {f"a/{id}" for id in ALL_IDS - {"1.jpg"}} | {"other.jpg"}
    assert get_options(library) == {"moved": options["photos"], "second": options["second"]}
    assert library.get_entry("a/2.jpg").tags == tags != []


def test_new_source_is_not_mistaken_for_a_missing_one(library, photos, tmp_path):
    import_source(library, photos, prefix="a/")
    photos.rename(tmp_path / "unmounted")
    save_photo(tmp_path / "new" / "0.jpg", 30)
    assert import_source(library, tmp_path / "new") == ImportCounts(encoded=1)
    assert get_ids(library) == {f"a/{id}" for id in ALL_IDS} | {"0.jpg"}


def test_outer_directory_absorbs_a_source_inside_it(library, photos):
    for seed in range(3):
        save_photo(photos / "2024" / f"{seed}.jpg", 30 + seed)
    import_source(library, photos / "2024", tags_from="text")
    library.add_feedback("0.jpg", ["kept"], [])
    library.delete_image("2.jpg")

    assert import_source(library, photos) == ImportCounts(encoded=20, reused=2, deleted=1)
    assert get_ids(library) == ALL_IDS | {"2024/0.jpg", "2024/1.jpg"}
    assert get_options(library).keys() == {"photos"}
    assert "kept" in library.get_entry("2024/0.jpg").tags
    assert library.get_entry("2024/1.jpg").tags


def test_subdirectory_of_a_source_updates_that_source(library, photos):
    import_source(library, photos, tags_from="text")
    save_photo(photos / "2024" / "0.jpg", 30)
    assert import_source(library, photos / "2024") == ImportCounts(encoded=1, unchanged=20)
    assert get_ids(library) == ALL_IDS | {"2024/0.jpg"}
    with pytest.raises(UsageError, match="part of the source"):
        import_source(library, photos / "2024", tags_from="folders")


def test_source_that_moved_into_another_is_not_doubled(library, photos, tmp_path):
    import_source(library, photos, tags_from="text")
    save_photo(tmp_path / "phone" / "a.jpg", 30)
    import_source(library, tmp_path / "phone")
    (tmp_path / "phone").rename(photos / "phone")
    assert import_source(library, photos) == ImportCounts(reused=1, unchanged=20)
    assert get_ids(library) == ALL_IDS | {"phone/a.jpg"}
    assert get_options(library).keys() == {"photos"}


@pytest.mark.parametrize("directory", ["", "photos/"])
def test_table_of_the_same_files_relabels_them(library, photos, directory):
    import_source(library, photos, tags_from="text")
    table = (photos.parent if directory else photos) / "labels.csv"
    table.write_text("path,tags\n" + "".join(f"{directory}{n}.jpg,t{n % 2}\n" for n in range(20)))
    assert import_source(library, table) == ImportCounts(reused=20)
    assert library.count_images() == 20
    assert library.get_entry(f"{directory}3.jpg").tags == ["t1"]


@on_both_databases
def test_deletions_follow_the_photo_and_uploads_stay(library, photos):
    shutil.copy(photos / "5.jpg", photos / "copy.jpg")
    import_source(library, photos)
    for id in ("0.jpg", "1.jpg", "2.jpg", "5.jpg"):
        library.delete_image(id)
    insert_segment((photos / "1.jpg").rename(photos / "renamed.jpg"))
    (photos / "1.jpg").write_bytes(make_photo(31))
    insert_segment(photos / "2.jpg")
    (photos / "copy.jpg").rename(photos / "renamed copy.jpg")
    upload_image(library, "3.jpg", 30, "uploaded")

    counts = import_source(library, photos)
    assert (counts.encoded, counts.deleted, counts.skipped) == (1, 4, 1)
    assert get_ids(library) == ALL_IDS - {"0.jpg", "2.jpg", "5.jpg"} | {"renamed copy.jpg"}
    assert library.get_entry("3.jpg").tags == ["uploaded"]

    upload_image(library, "revived", 0)
    library.delete_image("3.jpg")
    import_source(library, photos)
    assert get_ids(library) & {"revived", "0.jpg", "3.jpg"} == {"revived", "0.jpg"}


def test_image_deleted_during_an_import_stays_deleted(library, photos):
    import_source(library, photos, tags_from="text")
    (photos / "0.txt").write_text("relabelled")

    def delete_image(stage, done, total):
        if stage == "Updating labels" and not done:
            library.delete_image("0.jpg")

    import_source(library, photos, progress=delete_image)
    assert get_ids(library) == ALL_IDS - {"0.jpg"}


def test_label_filter_is_stored(library, photos):
    for path in photos.glob("*.txt"):
        path.write_text(path.read_text() + ", to print")
    import_source(library, photos, tags_from="text", exclude=["to *"])
    (photos / "0.txt").write_text("to print")
    import_source(library, photos)
    assert library.get_entry("0.jpg").tags == []
    assert import_source(library, photos, exclude=[]) == ImportCounts(reused=20)
    assert library.get_entry("0.jpg").tags == ["to print"]


def test_label_removed_from_a_sidecar_becomes_a_rejection(drawn_model, photos, tmp_path):
    model = shutil.copytree(drawn_model, tmp_path / "trained")
    (photos / "0.jpg").rename(photos / "photo.jpg")
    assert run_command("write", photos / "photo.jpg", "--model", model) == 0
    (sidecar,) = photos.glob("*.xmp")
    ground = (photos / "0.txt").read_text().split(",")[0]
    with ModelRepository.open(model) as repository:
        import_source(repository.library, photos)
        assert repository.library.get_entry("photo.jpg").labels == ()

        text = sidecar.read_text()
        subject = text[text.index("<dc:subject") : text.index("</dc:subject>")]
        sidecar.write_text(
            text.replace(subject, subject.replace(f"<rdf:li>{ground}</rdf:li>", "<rdf:li>mine</rdf:li>"))
        )
        import_source(repository.library, photos)
        entry = repository.library.get_entry("photo.jpg")
    assert (entry.tags, entry.rejected) == (["mine"], [ground])


def test_format_1_library_gains_identities_and_metadata_without_encoding(tmp_path, decoded_images):
    sample = shutil.copytree(Path(__file__).parents[1] / "formats" / "1-sidecars", tmp_path / "sample")
    with ModelRepository.open(sample / "model") as repository:
        library = repository.library
        ids = get_ids(library)
        import_source(library, sample / "photos")
        assert (decoded_images, get_ids(library), len(library.sources.get_sources())) == ([], ids, 1)
        assert all(library.get_entry(id).width and library.get_entry(id).capture.directory for id in ids)

        insert_segment((sample / "photos" / min(ids)).rename(sample / "photos" / "renamed.jpg"))
        assert import_source(library, sample / "photos").encoded == 0


def test_sources_command_lists_and_removes(repository, library, photos, tmp_path, capsys):
    import_source(library, photos, tags_from="text", prefix="my photos/")
    save_photo(tmp_path / "gone" / "a.jpg", 30)
    import_source(library, tmp_path / "gone")
    shutil.rmtree(tmp_path / "gone")

    assert run_command("sources", "--model", repository.path) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{photos}  20 images, 20 labelled  --tags-from text  --prefix 'my photos/'",
        f"{tmp_path / 'gone'}  1 images, 1 labelled  --tags-from text  (missing)",
    ]
    assert run_command("sources", "--model", repository.path, "--remove", tmp_path / "unknown") == 1
    assert run_command("sources", "--model", repository.path, "--remove", tmp_path / "gone") == 0
    capsys.readouterr()
    run_command("sources", "--model", repository.path, "--json")
    assert json.loads(capsys.readouterr().out)["image_count"] == library.count_images() == 20
