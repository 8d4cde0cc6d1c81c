"""Immich as a source: the connection, and what an import reads."""

import time
from datetime import UTC, datetime

import pytest

from tagloom.connectors.immich.client import READ_PERMISSIONS, ImmichError, connect_immich, normalize_immich_url
from tagloom.errors import SourceError, UsageError
from tagloom.features import FeatureExtractor
from tagloom.ingestion.encoding import encode_missing_features
from tagloom.repository import ModelRepository
from tagloom_training.pipeline import ImportCounts
from tests.support.immich import StandInImmich, run_immich
from tests.support.importing import import_source
from tests.support.uploads import get_ids, make_photo, run_command


@pytest.fixture
def library(tmp_path):
    with ModelRepository.open(tmp_path / "model", create=True) as repository:
        yield repository.library


def count_requests(server, text):
    return sum(text in f"{request.method} {request.path}" for request in server.requests)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("immich+https://Photos.Example/", "immich+https://photos.example"),
        ("immich+http://nas:2283/api", "immich+http://nas:2283"),
        ("immich+https://[::1]:8/immich/api/", "immich+https://[::1]:8/immich"),
    ],
)
def test_url_is_normalized(url, expected):
    assert normalize_immich_url(url) == expected


@pytest.mark.parametrize("rest", ["://me:secret@nas", "://nas?key=secret", "://", "://nas:secret", "x://nas"])
def test_invalid_url_is_refused_without_being_repeated(rest):
    with pytest.raises(UsageError, match=r"immich\+https://HOST") as error:
        normalize_immich_url(f"immich+http{rest}")
    assert "secret" not in str(error.value)


def test_import_reads_tags_dates_and_positions(server, user, asset_ids, library):
    user.add_tags({asset_ids[0]: ["Animals/dog", "Animals", "AC|DC"], asset_ids[9]: ["2006"]})
    user.update_asset(asset_ids[1], dateTimeOriginal="2021-06-01T12:00:00.000Z", latitude=51.5, longitude=0.1)

    assert import_source(library, server.url) == ImportCounts(encoded=10)
    assert get_ids(library) == set(asset_ids)
    assert {label.levels for label in library.get_entry(asset_ids[0]).labels} == {
        ("Animals", "dog"),
        ("Animals",),
        ("AC/DC",),
    }
    assert library.get_entry(asset_ids[9]).tags == ["2006"]
    capture = library.get_entry(asset_ids[1]).capture
    assert (capture.latitude, capture.longitude) == (51.5, pytest.approx(0.1))
    assert capture.taken_at == pytest.approx(datetime(2021, 6, 1, 12, tzinfo=UTC).timestamp(), abs=3_600)
    assert library.get_entry(asset_ids[2]).capture.taken_at is None, "a file's time is no capture time"


def test_later_import_reads_only_changes(server, user, asset_ids, library):
    import_source(library, server.url)
    server.requests.clear()
    assert import_source(library, server.url) == ImportCounts(unchanged=10)
    assert count_requests(server, "GET assets") == 0
    assert all(b"updatedAt" in request.body for request in server.requests if request.method == "POST")

    user.add_tags({asset_ids[3]: ["new"]})
    user.request("DELETE", "assets", {"ids": [asset_ids[4]]})
    (new_id,) = user.upload_photos({"new.jpg": make_photo(20)})
    assert import_source(library, server.url) == ImportCounts(encoded=1, reused=1, unchanged=8, removed=1)
    assert count_requests(server, "thumbnail") == 1
    assert get_ids(library) == {*asset_ids, new_id} - {asset_ids[4]}
    assert library.get_entry(asset_ids[3]).tags == ["new"]


def test_new_blocks_are_computed_from_the_previews(server, asset_ids, library):
    import_source(library, server.url)
    assert encode_missing_features(library, FeatureExtractor(["moments"])) == 10
    assert import_source(library, server.url, blocks=("moments",)) == ImportCounts(encoded=10)
    assert import_source(library, server.url, blocks=("moments",)) == ImportCounts(unchanged=10)
    assert count_requests(server, "thumbnail") == 20


def test_renamed_tag_is_followed(server, user, asset_ids, library):
    user.add_tags({asset_ids[0]: ["dgo"]})
    import_source(library, server.url)
    user.request("PUT", f"tags/{user.get_tag_id('dgo')}", {"name": "dog"})
    assert import_source(library, server.url) == ImportCounts(reused=1, unchanged=9)
    assert library.get_entry(asset_ids[0]).tags == ["dog"]


def test_unlisted_assets_are_kept_until_a_full_listing(stand_in, server, asset_ids, library, monkeypatch):
    stand_in.backdate_assets()
    import_source(library, server.url)
    del stand_in.assets[asset_ids[0]]
    server.requests.clear()
    assert import_source(library, server.url) == ImportCounts(unchanged=10)
    assert count_requests(server, "search") == 1

    monkeypatch.setattr("tagloom.connectors.immich.source._FULL_LISTING_INTERVAL_SECONDS", 0)
    assert import_source(library, server.url) == ImportCounts(unchanged=9, removed=1)


def test_partner_offline_and_unprocessed_assets(stand_in, server, asset_ids, library):
    partner, unprocessed, offline = (stand_in.assets[id] for id in asset_ids[:3])
    partner.owner_id, unprocessed.has_preview = "partner", False
    stand_in.backdate_assets()
    assert import_source(library, server.url) == ImportCounts(encoded=8, waiting=1)

    unprocessed.has_preview = offline.is_offline = offline.is_trashed = True
    offline.updated_at = datetime.now(UTC)
    assert import_source(library, server.url) == ImportCounts(encoded=1, unchanged=8)
    assert get_ids(library) == set(asset_ids[1:])


def test_outage_during_import_loses_nothing(server, asset_ids, library, monkeypatch):
    monkeypatch.setattr("tagloom.ingestion.encoding.EncodingPool.batch_size", 3)
    server.intercept = lambda request: (502, b"") if count_requests(server, "thumbnail") > 4 else None
    with pytest.raises(ImmichError, match="unavailable: status 502"):
        import_source(library, server.url)
    server.intercept = lambda request: None
    assert import_source(library, server.url) == ImportCounts(encoded=6, unchanged=4)


def test_timeout_is_retried_and_then_reported(server, user, monkeypatch):
    monkeypatch.setattr("tagloom.connectors.immich.client._TIMEOUT_SECONDS", 0.1)
    server.intercept = lambda request: time.sleep(0.3)
    with pytest.raises(ImmichError, match=r"timeout after 0\.1 seconds"), connect_immich(server.url, READ_PERMISSIONS):
        pass
    assert len(server.requests) == 2


def test_key_problems_are_named_before_any_work(server, user, tmp_path, monkeypatch, capsys):
    for key, status, expected in [
        ("", 2, "Set IMMICH_API_KEY"),
        ("invalid-key", 1, "refuses the key in IMMICH_API_KEY"),
        (user.create_key("asset.read", "user.read"), 1, "lacks these permissions: asset.view, tag.read"),
    ]:
        monkeypatch.setenv("IMMICH_API_KEY", key)
        assert run_command("train", server.url, "--out", tmp_path / "new") == status
        message = capsys.readouterr().err
        assert expected in message
        assert not key or key not in message
    assert {request.path for request in server.requests} == {"api-keys/me"}
    assert not (tmp_path / "new").exists()


def test_key_goes_to_no_other_host(server, user, monkeypatch):
    with run_immich(StandInImmich()) as other:
        monkeypatch.setenv("HTTP_PROXY", other.address)
        monkeypatch.setenv("NO_PROXY", "")
        server.intercept = lambda request: (302, f"{other.address}/api/{request.path}".encode())
        with pytest.raises(ImmichError, match="redirect"), connect_immich(server.url, READ_PERMISSIONS):
            pass
    assert not other.requests


def test_other_application_is_not_mistaken_for_immich(server, user):
    server.intercept = lambda request: (200, b"<html>Sign in</html>")
    with pytest.raises(ImmichError, match="Check the address"), connect_immich(server.url, READ_PERMISSIONS):
        pass


def test_server_may_move_but_a_second_one_is_refused(backend, server, asset_ids, library, monkeypatch):
    import_source(library, server.url, prefix="immich/")
    with run_immich(backend) as moved:
        assert import_source(library, moved.url) == ImportCounts(unchanged=10)
    assert list(library.sources.get_sources()) == [moved.url]

    with run_immich(second := StandInImmich()) as other:
        monkeypatch.setenv("IMMICH_API_KEY", second.admin_key)
        with pytest.raises(SourceError, match="one Immich source"):
            import_source(library, other.url)
    assert get_ids(library) == {f"immich/{id}" for id in asset_ids}
