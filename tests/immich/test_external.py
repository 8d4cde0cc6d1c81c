"""An external library: Immich writes the user's own sidecars, and the same files may be a directory source too."""

import shutil

import pytest

from tests.support.importing import import_source
from tests.support.sample_files import make_xmp
from tests.support.uploads import get_ids, get_tags, make_photo, run_command

TAGS_LIST = '<digiKam:TagsList xmlns:digiKam="http://www.digikam.org/ns/1.0/"><rdf:Seq>{}</rdf:Seq></digiKam:TagsList>'


def make_sidecar(*tags):
    return make_xmp("<xmp:Rating>3</xmp:Rating>" + TAGS_LIST.format("".join(f"<rdf:li>{tag}</rdf:li>" for tag in tags)))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def read_labels(repository, *sources):
    """Import `sources`, and return every label and rejection that they give."""
    for source in sources:
        import_source(repository.library, source)
    entries = repository.library.get_entries(repository.library.get_rows()).values()
    entries = [entry for entry in entries if not entry.id.startswith("images/")]
    assert entries
    return {tag for entry in entries for tag in entry.tags}, {tag for entry in entries for tag in entry.rejected}


@pytest.fixture
def album(tmp_path):
    """Three photos, each with a sidecar that has the tag `mine`."""
    (directory := tmp_path / "external" / "2024").mkdir(parents=True)
    for seed in range(3):
        (directory / f"{seed}.jpg").write_bytes(make_photo(seed))
        (directory / f"{seed}.jpg.xmp").write_bytes(make_sidecar("mine"))
    return directory


def test_asset_whose_sidecar_agrees_is_tagged_and_undone(backend, user, album, run):
    ids = backend.scan_library(album.parent).values()
    assert run("write") == 0
    assert all(len(user.get_labels(id)) > 1 for id in ids)
    assert run("undo") == 0
    assert [user.get_tags(id) for id in ids] == [{"mine"}] * 3
    assert all(
        b"mine" in text and b"Rating" in text for name, text in read_files(album).items() if name.suffix == ".xmp"
    )


CHANGES_AFTER_IMPORT = {
    "keyword added": lambda album: (album / "0.jpg.xmp").write_bytes(make_sidecar("mine", "later")),
    "keyword removed": lambda album: (album / "0.jpg.xmp").write_bytes(make_sidecar()),
    "sidecar created": lambda album: (album / "3.jpg.xmp").write_bytes(make_xmp(dc_subject=["later"])),
    "short sidecar created": lambda album: (album / "3.xmp").write_bytes(make_xmp()),
}


@pytest.mark.parametrize("change", CHANGES_AFTER_IMPORT)
def test_sidecar_that_immich_has_not_read_is_never_overwritten(backend, user, album, run, capsys, change):
    (album / "3.jpg").write_bytes(make_photo(3))
    backend.scan_library(album.parent)
    CHANGES_AFTER_IMPORT[change](album)
    before = read_files(album)
    assert run("write") == 1
    assert "Sidecar Metadata job" in capsys.readouterr().err
    untouched = ("0", "3") if change.startswith("keyword") else ("3",)
    after = read_files(album)
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in before if name.name.startswith(untouched))


def test_undo_waits_until_immich_has_read_a_later_keyword(backend, user, album, run):
    id = backend.scan_library(album.parent)[album / "0.jpg"]
    run("write")
    (album / "0.jpg.xmp").write_bytes(text := make_sidecar(*user.get_tags(id), "later"))
    assert run("undo") == 1
    assert (album / "0.jpg.xmp").read_bytes() == text
    backend.refresh_sidecars()
    assert run("undo") == 0
    assert user.get_tags(id) == {"mine", "later"}


def test_no_sidecar_is_created_or_shared(backend, user, album, run, capsys):
    for seed in range(3):
        (album / f"{seed}.jpg.xmp").unlink()
    shutil.copy(album / "1.jpg", album / "0.jpeg")
    (album / "0.xmp").write_bytes(make_sidecar("mine"))
    backend.scan_library(album.parent)
    before = read_files(album)
    assert run("write") == 1
    assert "tagloom write DIRECTORY --for immich" in capsys.readouterr().err
    assert read_files(album) == before


def test_file_that_is_not_visible_is_refused(stand_in, user, album, run, capsys):
    ids = stand_in.scan_library(album.parent).values()
    album.rename(album.with_name("elsewhere"))
    assert run("write") == 1
    assert "is not visible here" in capsys.readouterr().err
    assert [user.get_tags(id) for id in ids] == [{"mine"}] * 3


def test_read_only_library_is_reported_and_causes_no_rejections(stand_in, server, user, album, repository, run, capsys):
    stand_in.scan_library(album.parent)
    stand_in.is_library_read_only = True
    assert run("write") == 1
    output = capsys.readouterr()
    assert (output.out, "read-only" in output.err) == ("", True)
    assert read_labels(repository, server.url) == ({"mine"}, set())


def test_moved_directory_keeps_proof_and_feedback(backend, server, user, album, repository, run):
    old_ids = backend.scan_library(album.parent)
    import_source(repository.library, server.url)
    run("write")
    removed_tag = min(user.get_labels(old_ids[album / "1.jpg"]) - {"mine"})
    user.remove_tag(old_ids[album / "1.jpg"], removed_tag)
    import_source(repository.library, server.url)
    repository.library.add_feedback(old_ids[album / "0.jpg"], ["favourite"], [])
    moved = album.rename(album.with_name("moved"))
    ids = backend.scan_library(album.parent)

    assert import_source(repository.library, server.url).encoded == 0
    assert read_labels(repository) == ({"mine", "favourite"}, {removed_tag})
    assert get_ids(repository.library) & {*old_ids.values(), *ids.values()} == set(ids.values())
    assert "favourite" in get_tags(repository.library)[ids[moved / "0.jpg"]]
    assert run("undo") == 0
    assert [user.get_tags(id) for id in ids.values()] == [{"mine"}] * 3


def test_undo_reports_an_offline_asset_and_retries_it(backend, user, album, run, tmp_path, capsys):
    id = backend.scan_library(album.parent)[album / "0.jpg"]
    run("write")
    (album / "0.jpg").rename(tmp_path / "away.jpg")
    backend.scan_library(album.parent)
    assert run("undo") == 1
    assert f"0.jpg ({id}): it is offline" in capsys.readouterr().err
    (tmp_path / "away.jpg").rename(album / "0.jpg")
    backend.scan_library(album.parent)
    assert run("undo") == 0
    assert user.get_tags(id) == {"mine"}


@pytest.mark.parametrize(
    "steps",
    [
        "write-files refresh undo-files",
        "write-files refresh import undo-files refresh",
        "write-immich write-files undo-files refresh undo-immich",
        "write-immich import write-files undo-immich import undo-files refresh",
        "write-files refresh write-immich import undo-immich undo-files import refresh",
    ],
)
def test_neither_route_teaches_or_rejects_the_labels_of_the_other(backend, server, user, album, repository, steps):
    ids = backend.scan_library(album.parent).values()
    for step in steps.split():
        command, _, route = step.partition("-")
        if command == "refresh":
            backend.refresh_sidecars()
        elif command == "import":
            assert read_labels(repository, server.url, album) == ({"mine"}, set())
        else:
            options = ["--for", "immich"] if step == "write-files" else []
            assert (
                run_command(command, album if route == "files" else server.url, "--model", repository.path, *options)
                == 0
            )
    assert read_labels(repository, server.url, album) == ({"mine"}, set())
    if steps.endswith(("refresh", "undo-immich")):
        assert [user.get_tags(id) for id in ids] == [{"mine"}] * 3


def test_labels_in_a_renamed_sidecar_are_not_learned_through_immich(backend, server, user, album, repository):
    assert run_command("write", album, "--model", repository.path, "--for", "immich") == 0
    for suffix in (".jpg", ".jpg.xmp"):
        (album / f"0{suffix}").rename(album / f"renamed{suffix}")
    assert len(user.get_tags(backend.scan_library(album.parent)[album / "renamed.jpg"])) > 1
    assert read_labels(repository, server.url) == ({"mine"}, set())
