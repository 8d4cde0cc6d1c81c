from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import date

import pytest

from tagloom import client as client_module
from tagloom.client import Client, FileError, ImageUpload
from tagloom.errors import BusyError, ConflictError, NotAnImageError, NotFoundError, ServiceError, UsageError
from tests.support.http import API_KEY, begin_upload, get_metric, make_jpeg, wait_until


@pytest.fixture
def typed_client(server, monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE_SIZE", 25)
    monkeypatch.setattr(client_module, "MAX_BATCH_FILES", 2)
    with Client(server.url) as opened:
        yield opened


def test_results_equal_those_of_http_across_pages(typed_client, client, photo):
    assert (
        typed_client.annotate(photo, top_k=2).model_dump(mode="json")
        == client.post("/annotate?top_k=2", content=photo).json()
    )
    ids = [image.id for image in typed_client.iter_images(id_prefix="images/")]
    assert ids == client.get("/ids", params={"id_prefix": "images/"}).json()["ids"]
    assert sorted(result.id for result in typed_client.iter_annotations({"top_k": 1}, id_prefix="images/")) == ids
    assert len(list(typed_client.iter_findings())) == client.get("/audit").json()["total"] > 25
    assert list(typed_client.iter_images(taken_after=date(2100, 1, 1))) == []
    assert typed_client.search_images(image=photo, with_tag=["snow"])[0].tags.count("snow") == 1
    assert typed_client.get_model().version == typed_client.get_state().model
    assert len(typed_client.list_questions(3)) == 3


def test_images_are_uploaded_edited_and_deleted_in_bulk(typed_client, tmp_path):
    (path := tmp_path / "é.jpg").write_bytes(make_jpeg(61))
    ids = ["client/../a?#", "client/b\u2028", "client/c"]
    uploads = [ImageUpload(path, ids[0], "first"), tmp_path / "absent.jpg", b"text"]
    results = typed_client.add_images([*uploads, *(ImageUpload(make_jpeg(id), id) for id in ids[1:])])
    assert [None if isinstance(result, FileError) else result.id for result in results] == [
        ids[0],
        None,
        None,
        *ids[1:],
    ]
    assert [result.filename for result in typed_client.annotate_all([path, tmp_path / "absent.jpg"])] == [
        "é.jpg",
        "absent.jpg",
    ]
    assert [result.id for result in typed_client.iter_annotations(id_prefix="client/")] == ids

    edit = typed_client.give_feedback(ids, accept="kites", remove="first")
    typed_client.give_feedback(ids[0], accept="kite")
    assert ("kite", "kites") in [(item.old_name, item.new_name) for item in typed_client.suggest_merges()]
    assert typed_client.rename_label("kite", "kites").action == "merge"
    assert typed_client.get_image(ids[0]).tags == ["kites"]
    assert edit in typed_client.iter_history()
    assert typed_client.undo_edit(edit.id).undone
    assert [image.id for image in typed_client.iter_images(with_tag="first", id_prefix="client/")] == [ids[0]]
    with pytest.raises(ConflictError):
        typed_client.undo_edit(edit.id)
    typed_client.undo_edit(next(iter(typed_client.iter_history())).id)

    for id in ids:
        assert typed_client.get_thumbnail(id).startswith(b"\xff\xd8")
        typed_client.delete_image(id)
    assert list(typed_client.iter_images(id_prefix="client/")) == []


def test_errors_have_the_type_and_message_that_the_service_raised(typed_client, strict_server):
    with pytest.raises(NotFoundError, match="nobody"):
        typed_client.get_image("nobody")
    with pytest.raises(NotAnImageError):
        typed_client.annotate(b"Dear diary,\n" * 20)
    with pytest.raises(UsageError, match="with_tags"):
        list(typed_client.iter_images(with_tags="sea"))
    with Client(strict_server.url, "incorrect") as unauthorized, pytest.raises(ServiceError, match="API key"):
        unauthorized.get_model()


def test_a_request_is_retried_while_the_service_is_full(strict_server, photo):
    def count_refusals():
        return get_metric(strict_server, "tagloom_requests_total", route="/annotate", status="503")

    with Client(strict_server.url, API_KEY) as retrying, ThreadPoolExecutor() as pool:
        with ExitStack() as uploads:
            for _ in range(2):
                uploads.enter_context(closing(begin_upload(strict_server, 1000)))
            wait_until(lambda: get_metric(strict_server, "tagloom_queue_depth", queue="images") == 2)
            with Client(strict_server.url, API_KEY, retry_seconds=0) as not_retrying, pytest.raises(BusyError):
                not_retrying.annotate(photo)
            refusal_count = count_refusals()
            annotation = pool.submit(retrying.annotate, photo)
            wait_until(lambda: count_refusals() > refusal_count)
        assert annotation.result().tags


def test_the_vocabulary_is_imported_edited_and_exported(typed_client, photo):
    assert typed_client.import_vocabulary(b"label,id,synonyms\nWeather|snow,w1,Schnee\n").state == "done"
    try:
        typed_client.update_label("snow", {"description": "frozen"})
        assert (typed_client.get_label("snow").description, typed_client.get_label("snow").id) == ("frozen", "w1")
        assert "frozen" in typed_client.export_vocabulary("turtle")
        assert "snow" in typed_client.search_images(text="schnee")[0].tags
        typed_client.set_vocabulary_closed(True)
        assert {label.label for label in typed_client.annotate(photo, origin="library").tags} <= {"Weather", "snow"}
        assert {question.label for question in typed_client.list_questions()} <= {"Weather", "snow"}
    finally:
        typed_client.delete_vocabulary()
    assert typed_client.get_precision("snow")[0].points
    assert typed_client.preview_write(label="sea").labels[0].label == "sea"
