"""The vocabulary over HTTP, through `tagloom.Client` and on the command line."""

import json
import shutil
import threading
from types import SimpleNamespace

import pytest

import tagloom
from tagloom.api import vocabulary_import
from tagloom.cli import main
from tagloom.curation.vocabulary import ImportPlan
from tagloom.errors import ConflictError, NotFoundError
from tests.support.http import get_detail, make_jpeg
from tests.support.server import run_tagloom

TABLE = b"label,id,synonyms,group\nWater|ocean,w1,sea,ground\nLand|grass,l1,lawn,ground\nunicorn,u1,,\n"
IMAGE_ID = "images/0000.jpg"


@pytest.fixture(scope="module")
def server(drawn_model, tmp_path_factory):
    with run_tagloom(shutil.copytree(drawn_model, tmp_path_factory.mktemp("vocabulary") / "model")) as running:
        yield running
        assert "unexpected error" not in running.read_log()


@pytest.fixture
def http(server):
    yield server.client
    for edit in server.client.get("/history").json()["results"]:
        assert edit["undone"] or server.client.post(f"/history/{edit['id']}/undo").is_success


def test_a_closed_vocabulary_holds_on_every_route(http):
    response = http.put("/vocabulary?closed=true", content=TABLE)
    assert (response.status_code, response.json()["state"]) == (200, "done")
    assert response.json()["edit"]["summary"].startswith("Imported a closed vocabulary of 3 terms (3 added")
    annotation = http.post("/annotate", content=make_jpeg(1)).json()
    labels = {label["id"]: label["path"] for label in annotation["concepts"] + annotation["tags"]}
    assert labels == {"w1": ["Water", "ocean"], "l1": ["Land", "grass"], "u1": ["unicorn"]}

    assert "'ocaen'" in get_detail(http.post("/feedback", json={"id": IMAGE_ID, "accept": ["ocaen"]}), 422)
    assert "'ocaen'" in get_detail(http.post("/images", files={"file": make_jpeg(2)}, data={"tag": "ocaen"}), 422)
    assert "ocean" in http.post("/feedback", json={"id": IMAGE_ID, "accept": ["sea"]}).json()["tags"]
    totals = {http.get("/images", params={"with_tag": name}).json()["total"] for name in ("sea", "ocean", "Water")}
    assert len(totals) == 1
    assert totals != {0}
    for query in {"tag": "sea"}, {"text": "sea"}:
        assert "ocean" in http.get("/similar", params=query).json()["results"][0]["tags"]
    assert {question["label"] for question in http.get("/review").json()["results"]} <= {"ocean", "grass", "unicorn"}
    assert {finding["label"] for finding in http.get("/audit").json()["results"]} <= {"ocean", "grass"}
    assert all(http.get(path).is_success for path in ("/labels/suggestions", "/write/preview"))

    catalog = http.get("/labels?untrained=true").json()
    assert (catalog["closed"], catalog["term_count"]) == (True, 3)
    assert [label["in_vocabulary"] for label in catalog["labels"] if label["name"] == "tree"] == [False]


def test_a_bad_file_changes_nothing_and_exports_follow_accept(http):
    http.put("/vocabulary?closed=true", files={"file": TABLE})
    table = http.get("/vocabulary")
    assert "row 5" in get_detail(http.put("/vocabulary", content=TABLE + b"again,u1,,\n"), 422)
    assert http.get("/vocabulary").text == table.text
    assert table.text.splitlines()[:2] == [
        "\ufefflabel,id,synonyms,description,group,kind,threshold",
        '"Water|ocean","w1","sea",,"ground","tag",',
    ]
    for media_type in "text/turtle", "application/rdf+xml":
        export = http.get("/vocabulary", headers={"Accept": media_type})
        assert export.headers["content-type"].startswith(media_type)
        details = http.put("/vocabulary", content=export.content).json()["edit"]["details"]
        assert [details[name] for name in ("terms", "added", "renamed", "closed")] == [3, 0, 0, True]


def test_the_client_sets_a_threshold_and_reads_the_operating_points(server, http):
    with tagloom.Client(server.url) as client:
        best = client.annotate(make_jpeg(1)).tags[0]
        client.update_label(best.label, {"threshold": 1.0, "id": "x"})
        assert client.annotate(make_jpeg(1)).tags[0] == best.model_copy(update={"accepted": False, "id": "x"})
        assert client.get_label(best.label.upper()).has_manual_threshold
        client.update_label(best.label, {"threshold": None})
        assert client.annotate(make_jpeg(1)).tags[0].accepted
        with pytest.raises(NotFoundError):
            client.update_label("absent", {"threshold": 0.5})

        for curve in client.get_precision():
            recalls = [point.recall for point in curve.points]
            assert recalls == sorted(recalls, reverse=True)
            assert curve.points[0].precision > 0.8
        [curve] = client.get_precision(best.label)
        assert curve.points[0].threshold == client.get_label(best.label).threshold


def test_a_concept_needs_no_kind_and_is_rejected_once(http):
    image = http.post("/feedback", json={"id": IMAGE_ID, "reject": ["night"]}).json()
    assert (image["rejected"], image["rejected_concepts"]) == ([], ["night"])
    groups = [{"ids": [IMAGE_ID], "accept": ["new"]}, {"ids": ["images/0001.jpg"], "reject": ["new"]}]
    edit = http.post("/feedback", json={"groups": groups}).json()["edit"]
    assert edit["summary"] == "Accepted new on 1 image; rejected new on 1 image"


def test_a_background_import_reports_progress_and_excludes_another(monkeypatch):
    has_started, may_finish = threading.Event(), threading.Event()

    def apply_import(library, plan, progress):
        progress("Reading the terms", 1, 2)
        has_started.set()
        may_finish.wait()
        raise ConflictError("The disk is full.")

    monkeypatch.setattr(vocabulary_import, "apply_import", apply_import)
    importer, plan = vocabulary_import.VocabularyImporter(), ImportPlan([], False, None, ["a", "b"], [])
    tagger = SimpleNamespace(repository=SimpleNamespace(library=None))
    _, result = importer.start_import(tagger, lambda: plan)
    try:
        has_started.wait()
        assert (importer.status.state, importer.status.completed, importer.status.total) == ("running", 1, 2)
        with pytest.raises(ConflictError, match="already"):
            importer.start_import(tagger, lambda: plan)
    finally:
        may_finish.set()
    assert result.exception()
    assert (importer.status.state, importer.status.message) == ("failed", "The disk is full.")
    importer.close()


def test_the_command_line_imports_edits_and_exports(drawn_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(drawn_model, tmp_path / "model")
    (tmp_path / "terms.csv").write_bytes(TABLE)

    def run_labels(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["labels", *arguments, "--model", str(model)])
        assert not exit_info.value.code
        return capsys.readouterr()

    result = run_labels("import", "terms.csv", "--closed", "--json")
    assert json.loads(result.out)["details"]["closed"]
    assert "outside the vocabulary" in result.err
    run_labels("set", "lawn", "--threshold", "0.9", "--synonym", "meadow", "--group", "")
    run_labels("export", "export.csv")
    assert '"Land|grass","l1","meadow",,,"tag",0.9' in (tmp_path / "export.csv").read_text()
    assert "0.900" in run_labels("precision", "meadow").out
