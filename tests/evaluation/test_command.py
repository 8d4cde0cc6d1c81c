import csv
import json
import shutil
import stat
from collections import Counter

import lxml.html
import pytest
from PIL import Image

import tagloom
from tagloom.annotation.tagger import Tagger
from tagloom.cli import main
from tagloom.model import METHODS, load_starter_model
from tagloom.repository import ModelRepository
from tagloom_training.demo import draw_collection
from tagloom_training.pipeline import train


@pytest.fixture
def run_command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code or 0, *capsys.readouterr()

    return run


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_with_no_source_it_reports_the_stored_held_out_predictions(run_command, drawn_model):
    status, output, _ = run_command("evaluate", "--model", drawn_model, "--json")
    assert status == 0
    assert [(record["kind"], record["method"]) for record in parse_json_lines(output)] == [
        (kind, method) for kind in ("concept", "tag") for method in METHODS
    ]
    for record in parse_json_lines(output):
        low, high = record["intervals"]["mean_average_precision"]
        assert record["images"] == 120
        assert 0.4 < low <= record["mean_average_precision"] <= high
        assert record["intervals"]["accepted_precision"][0] < 1, "a finite sample never proves a precision of 1"
    assert "balloon" in run_command("evaluate", "--model", drawn_model, "--per-label")[1]


def test_only_test_rows_count_and_never_an_image_that_was_trained_on(run_command, drawn_model, drawn_table, tmp_path):
    rows = draw_collection(tmp_path, 30, seed=1).read_text().splitlines()
    trained = drawn_table.read_text().splitlines()[1:3]
    shutil.copy(drawn_table.parent / "images/0000.jpg", tmp_path / "renamed.jpg")
    Image.open(drawn_table.parent / "images/0001.jpg").save(tmp_path / "converted.png")
    copies = [
        name + row[row.index("\t") :] for name, row in zip(["renamed.jpg", "converted.png"], trained, strict=True)
    ]
    table = [
        f"{rows[0]}\tsplit",
        *(f"{row}\ttrain" for row in rows[1:11]),
        *(f"{row}\ttest" for row in rows[11:] + copies),
    ]
    (tmp_path / "split.tsv").write_text("\n".join(table))

    status, output, warnings = run_command("evaluate", tmp_path / "split.tsv", "--model", drawn_model, "--json")

    assert (status, {record["images"] for record in parse_json_lines(output)}) == (0, {20})
    assert "Left out 10 images in the training split, 2 images that the model was trained on.\n" in warnings


def test_the_training_table_itself_is_refused(run_command, drawn_model, drawn_table):
    status, output, warnings = run_command("evaluate", drawn_table, "--model", drawn_model)
    assert (status, output) == (1, "")
    assert "no labelled image that the model was not trained on" in warnings


def test_the_report_is_private_self_contained_and_shows_a_label_as_text(run_command, tmp_path):
    table, markup = draw_collection(tmp_path, 30), "<img src=x onerror=alert(1)>"
    text = table.read_text().replace("sea", markup)
    table.write_text(text.replace("grass", "snow", 2))  # Two mistakes, for the report to show.
    train(table, tmp_path / "model", features="color,edge")

    assert run_command("evaluate", "--model", tmp_path / "model", "--report", tmp_path / "report.html")[0] == 0

    report = tmp_path / "report.html"
    page = lxml.html.parse(report)
    assert stat.S_IMODE(report.stat().st_mode) == 0o600
    assert markup in page.xpath("//th/text()")
    assert page.xpath("//polyline")
    assert len(page.xpath("//svg[contains(@aria-label, 'latent')]/circle")) == 60
    assert page.xpath("//svg[@aria-label='Precision against coverage']/circle/title[.='min_precision 0.95']")
    assert {source[:16] for source in page.xpath("//@src | //@href")} == {"data:image/jpeg;"}


def test_accepted_precision_and_recall_are_those_of_the_served_answers(run_command, drawn_model, tmp_path):
    model_directory = shutil.copytree(drawn_model, tmp_path / "model")
    table = draw_collection(tmp_path, 40, seed=2)
    table.write_text(table.read_text().replace("grass", "snow", 5))
    tagger = tagloom.load(model_directory)
    with tagger.repository as repository:
        repository.library.rename_label("sea", "ocean")
        accepted, expected = set(), set()
        for row in csv.DictReader(table.read_text().splitlines(), delimiter="\t"):
            tags = tagger.annotate(tmp_path / row["path"], top_k=100).tags
            accepted |= {(row["path"], tag.label) for tag in tags if tag.accepted}
            expected |= {(row["path"], name) for name in row["tags"].replace("sea", "ocean").split(",")}

    _, output, _ = run_command("evaluate", table, "--model", model_directory, "--json")

    record = next(record for record in parse_json_lines(output) if record["kind"] == "tag")
    assert record["accepted_precision"] == round(len(accepted & expected) / len(accepted), 4) < 1
    assert record["accepted_recall"] == round(len(accepted & expected) / len(expected), 4) < 1
    ocean = next(label for label in record["labels"] if label["label"] == "ocean")
    assert ocean["accepted"] == sum(name == "ocean" for _, name in accepted)
    table_lines = run_command("evaluate", table, "--model", model_directory)[1].splitlines()
    assert table_lines[4].startswith("accepted: precision")


def test_the_run_ends_with_what_it_left_out_by_reason(run_command, drawn_model, tmp_path):
    table = draw_collection(tmp_path, 12, seed=3)
    rows = table.read_text().splitlines()
    rows[1], rows[2] = "images/0000.jpg\t\t", "images/0001.jpg\tunicorn\t"
    table.write_text("\n".join(rows))
    damaged = tmp_path / "images/0002.jpg"
    damaged.write_bytes(damaged.read_bytes()[:900])

    status, _, warnings = run_command("evaluate", table, "--model", drawn_model)

    assert status == 1
    assert warnings.splitlines()[-2:] == [
        "Left out 1 image without labels, 1 image that could not be read.",
        "Left out the labels that the model has not learned (1): unicorn",
    ]


def test_the_starter_is_measured_beside_a_model_that_has_an_encoder(run_command, tmp_path):
    train(draw_collection(tmp_path / "training", 16), tmp_path / "model")
    table = draw_collection(tmp_path / "test", 6, seed=4)
    rows = list(csv.DictReader(table.read_text().splitlines(), delimiter="\t"))

    _, output, _ = run_command("evaluate", table, "--model", tmp_path / "model", "--json")

    default, other, *_ = (record for record in parse_json_lines(output) if record["kind"] == "tag")
    assert other["starter"] is None
    with ModelRepository.open(tmp_path / "model") as repository:
        starter = Tagger(repository, load_starter_model())
        names = [label["label"] for label in default["labels"]]
        annotations = [starter.annotate(table.parent / row["path"], labels=names, top_k=100) for row in rows]
    expected = Counter(tag.label for annotation in annotations for tag in annotation.tags if tag.accepted)
    assert expected.total() > 0
    assert {
        label["label"]: label["accepted"] for label in default["starter"]["labels"] if label["accepted"]
    } == expected

    _, output, _ = run_command("evaluate", "--model", tmp_path / "model", "--report", tmp_path / "report.html")
    assert output.splitlines()[3].split()[:2] == ["blend", "starter"]
    assert "starter's precision" in lxml.html.parse(tmp_path / "report.html").xpath("//th/text()")


def test_a_table_in_a_legacy_encoding_needs_the_encoding_option(run_command, drawn_model, tmp_path):
    table = draw_collection(tmp_path, 6, seed=5)
    table.write_bytes(table.read_text().replace("tags\tconcepts", "tags\tconcepts\tdétail").encode("cp1252"))
    status, _, warnings = run_command("evaluate", table, "--model", drawn_model)
    assert status == 1
    assert "--encoding" in warnings
    assert run_command("evaluate", table, "--model", drawn_model, "--encoding", "cp1252")[0] == 0
