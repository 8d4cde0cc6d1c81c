"""An S3 bucket as a source, on a real server."""

import shutil

import pytest
from botocore.client import BaseClient

from tagloom.errors import SourceError, UsageError
from tagloom.ingestion.sync_state import read_sync_state
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import ImportCounts
from tests.support.importing import import_source
from tests.support.sample_files import make_xmp
from tests.support.uploads import get_ids, get_tags, make_photo, run_command, save_photo

URL = "s3://album/2024"


@pytest.fixture
def downloads(monkeypatch):
    """The keys that were downloaded. Any request that would change the bucket fails the test."""
    keys, call = [], BaseClient._make_api_call

    def record_call(client, operation, parameters):
        assert operation in {"ListObjectsV2", "GetObject"}
        keys.extend([parameters["Key"]] if operation == "GetObject" else [])
        return call(client, operation, parameters)

    monkeypatch.setattr(BaseClient, "_make_api_call", record_call)
    return keys


@pytest.fixture
def tree(bucket, photos):
    """The directory that `URL` serves, with the files of `photos`."""
    save_photo(bucket / "2024-other" / "outside.jpg", 50)
    return shutil.copytree(photos, bucket / "2024")


def test_bucket_gives_what_the_same_directory_gives(repository, tree, tmp_path, downloads):
    (tree / "0.jpg.xmp").write_bytes(make_xmp(lr_hierarchicalSubject=["Animals|dog"]))
    (tree / "1.xmp").write_bytes(
        make_xmp(
            "<tiff:Orientation xmlns:tiff='http://ns.adobe.com/tiff/1.0/'>6</tiff:Orientation>", dc_subject=["été"]
        )
    )
    save_photo(tree / "a b+c%" / "été #1.jpg", 30)
    for name in ("@eaDir/a.jpg", "private/a.jpg", "exports/a.jpg"):
        save_photo(tree / name, 31)
    (tree / "private" / ".nomedia").touch()
    (tree / "empty.jpg").touch()
    with ModelRepository.open(tmp_path / "local", create=True) as local:
        for tags_from in ("keywords", "text", "folders"):
            counts = [
                import_source(library, source, tags_from=tags_from, ignore=["exports"], prune=True)
                for library, source in [(repository.library, URL), (local.library, tree)]
            ]
            assert [(item.encoded, item.skipped) for item in counts] == [(21 * (tags_from == "keywords"), 1)] * 2
            assert get_tags(repository.library) == get_tags(local.library)
            assert any(get_tags(local.library).values())
        remote_images, local_images = repository.library.sources.get_images(), local.library.sources.get_images()
    assert [image.fingerprint for image in remote_images.values()] == [
        local_images[id].fingerprint for id in remote_images
    ]
    assert repository.library.get_entry("a b+c%/été #1.jpg").capture.directory == f"{URL}/a b+c%"


def test_only_changed_photos_are_downloaded_and_each_once(library, tree, downloads):
    (tree / "damaged.jpg").write_bytes(make_photo(40)[:900])
    assert import_source(library, URL) == ImportCounts(encoded=20, skipped=1)
    assert len(downloads) == len(set(downloads)) == 21
    library.add_feedback("1.jpg", ["mine"], [])
    library.delete_image("5.jpg")
    import_source(library, URL)
    downloads.clear()
    assert import_source(library, f"{URL}/") == ImportCounts(unchanged=19, skipped=1, deleted=1)
    assert downloads == []

    (tree / "0.jpg.xmp").write_bytes(make_xmp(dc_subject=["new"]))
    (tree / "1.jpg").rename(tree / "moved.jpg")
    save_photo(tree / "new.jpg", 30)
    counts = import_source(library, URL)
    assert (counts.encoded, counts.reused, counts.removed) == (1, 2, 1)
    assert sorted(downloads) == [f"2024/{name}" for name in ("0.jpg", "0.jpg.xmp", "moved.jpg", "new.jpg")]
    assert (library.get_entry("0.jpg").tags, library.get_entry("moved.jpg").tags) == (["new"], ["mine"])

    (tree / "0.jpg.xmp").write_text("not XML")
    problems = []
    import_source(library, URL, report=problems.append)
    assert library.get_entry("0.jpg").tags == ["new"]
    assert any(problem.startswith("0.jpg: its sidecar") for problem in problems)


def test_moved_directory_is_no_loss_but_a_deleted_one_is(library, tree):
    import_source(library, URL, tags_from="text")
    (tree / "inner").mkdir()
    for path in list(tree.glob("*.*")):
        path.rename(tree / "inner" / path.name)
    assert import_source(library, URL) == ImportCounts(reused=20, removed=20)
    for seed in range(5):
        (tree / "inner" / f"{seed}.jpg").unlink()
    with pytest.raises(SourceError, match="5 of the 20 images"):
        import_source(library, URL)


def test_object_that_changes_after_the_listing_waits(library, tree):
    def delete_object(stage, done, total):
        if stage == "Encoding images":
            (tree / "9.jpg").unlink(missing_ok=True)

    assert import_source(library, URL, progress=delete_object) == ImportCounts(encoded=19, waiting=1)


def test_sync_reads_a_bucket_and_nothing_writes_to_it(drawn_model, tree, tmp_path, downloads, capsys):
    model = shutil.copytree(drawn_model, tmp_path / "trained")
    assert run_command("write", tree, "--model", model) == 0
    assert list(tree.glob("*.xmp"))
    for sources in ([URL], []):
        assert run_command("sync", *sources, "--model", model, "--write", "--min-changes", 999) == 0
    with ModelRepository.open(model) as repository:
        assert [source.image_count for source in read_sync_state(repository).sources] == [120, 20]
        assert not any(repository.library.get_entry(f"{seed}.jpg").labels for seed in range(20)), "tagloom's own labels"
    assert run_command("write", URL, "--model", model) == 2
    assert "read-only" in capsys.readouterr().err


def test_unreadable_bucket_is_named_and_loses_nothing(library, tree, monkeypatch):
    import_source(library, URL)
    for url, message in [
        ("s3://absent", "NoSuchBucket"),
        ("s3://album/2023", "holds no object"),
        ("s3://a b", "Invalid"),
    ]:
        with pytest.raises(SourceError, match=message):
            import_source(library, url)
    with pytest.raises(UsageError, match="no credentials"):
        import_source(library, "s3://key:secret@album")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(SourceError, match="cannot be read"):
        import_source(library, URL)
    assert len(get_ids(library)) == 20
