import csv
import errno
import io
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tagloom.cli import main
from tagloom.model import METHODS
from tagloom.repository import ModelRepository
from tests.support.http import make_jpeg
from tests.support.server import run_tagloom
from tests.support.uploads import run_command


@pytest.fixture
def annotate(model_directory, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_annotate(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["annotate", "--model", str(model_directory), *arguments])
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_annotate


def test_json_lines_match_the_service_and_a_bad_file_does_not_stop_the_run(annotate, model_directory, tmp_path):
    photo = make_jpeg(50)
    for name, content in ("a.jpg", photo), ("b.jpg", photo[:900]), (os.fsdecode(b"caf\xe9.jpg"), photo):
        (tmp_path / name).write_bytes(content)
    status, output, warnings = annotate(".", "missing.jpg", "--json", "--top-k=2", "--tag=sea", "--method=mpmf")
    valid, truncated, accented, missing = map(json.loads, output.splitlines())
    with run_tagloom(model_directory) as server:
        parameters = {"top_k": 2, "tag": "sea", "method": "mpmf"}
        expected = server.client.post("/annotate", params=parameters, content=photo).json()
    assert valid == {"path": "a.jpg", **expected}
    assert accented == {"path": r"caf\xe9.jpg", **expected}
    assert truncated.keys() == missing.keys() == {"path", "error"}
    assert status == 1
    assert "missing.jpg" in warnings
    assert warnings.endswith("Annotated 2 of 4 images; 2 unreadable.\n")


def test_library_feedback_applies_and_stays_text(annotate, model_directory, drawn_table, tmp_path):
    shutil.copy(drawn_table.parent / "images/0000.jpg", tmp_path / "+cmd.jpg")
    with ModelRepository.open(model_directory) as repository:
        repository.library.add_feedback("images/0000.jpg", ["=1+1", "[/bold] \x1b[2J", "é;@A1"], [])

    status, output, _ = annotate("+cmd.jpg", "--csv")
    rows = list(csv.DictReader(io.StringIO(output.removeprefix("\N{BYTE ORDER MARK}"))))
    assert status == 0
    assert {(row["path"], row["origin"]) for row in rows} == {("'+cmd.jpg", "library")}
    assert {"'=1+1", "é;@A1"} <= {row["label"] for row in rows if row["accepted"] == "True"}
    assert r"[/bold] \x1b[2J 1.00" in annotate("+cmd.jpg")[1]


def test_an_unreadable_subdirectory_is_reported_with_exit_status_1(annotate, tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir()
    (tmp_path / "a.jpg").write_bytes(make_jpeg(50))
    scan_directory = os.scandir

    def deny_locked_directory(path):  # Permission bits do not bind root, who runs the tests in CI.
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_locked_directory)
    status, output, warnings = annotate(".")
    assert (status, output.splitlines()[0]) == (1, "a.jpg")
    assert re.search("locked: .*Permission denied", warnings)


def test_files_that_are_not_images_are_counted_by_reason(annotate, tmp_path):
    (tmp_path / "a.jpg").write_bytes(make_jpeg(50))
    (tmp_path / "clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    status, _, warnings = annotate(".")
    assert status == 0
    assert warnings.splitlines()[-2:] == ["Annotated 1 of 1 images.", "Left out 1 (video): clip.mp4"]


@pytest.mark.parametrize("option", [["--json", "--csv"], ["--top-k=0"], ["--method=magic"], ["--min-score=2"]])
def test_invalid_usage_exits_with_2(annotate, option):
    status, output, message = annotate("a.jpg", *option)
    assert (status, output) == (2, "")
    assert message


def test_a_directory_with_no_images_and_a_missing_model_exit_with_1(annotate):
    for arguments, cause in (["."], "no images"), (["a.jpg", "--model=absent"], "absent"):
        status, _, message = annotate(*arguments)
        assert status == 1
        assert cause in message


def test_help_lists_every_command_and_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "tagloom", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"serve", "train", "annotate", "evaluate", "audit", "write", "undo"} <= set(result.stdout.split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "PIL", "fastapi", "rich", "sqlalchemy", "pydantic"}


def test_an_unknown_method_is_refused_with_the_list_of_methods(drawn_model, drawn_table, capsys):
    assert run_command("annotate", drawn_table.parent, "--model", drawn_model, "--method", "svm") == 2
    assert ", ".join(METHODS) in capsys.readouterr().err
