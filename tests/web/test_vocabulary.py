"""Importing and exporting a vocabulary, a label's fields, and choosing a precision."""

import re

import pytest
from playwright.sync_api import expect

from tests.web.actions import choose_files, click_button, get_json

TABLE = "label,id,synonyms\nGround|snow,g1,powder\nGround|sand,g2,\n"


def make_table_file(text):
    return {"name": "terms.csv", "mimeType": "text/csv", "buffer": text.encode()}


def test_a_vocabulary_is_refused_imported_exported_and_undone(page, server):
    page.goto(f"{server.url}/#/vocabulary")
    choose_files(page, "Choose a file", make_table_file(TABLE + "Ground|sea,g1,\n"))
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"terms\.csv: .*row 4"))
    page.get_by_label("Closed").check()
    choose_files(page, "Choose a file", make_table_file(TABLE))
    current = page.get_by_role("region", name="Current vocabulary")
    expect(current).to_contain_text("It is closed")
    expect(current).to_contain_text(f"{get_json(server, '/labels')['term_count']} terms")
    expect(page.get_by_role("alert")).to_have_count(0)
    with page.expect_download() as download:
        click_button(page, "Table")
    assert download.value.path().read_bytes() == server.client.get("/vocabulary").content
    page.get_by_role("link", name="Activity").click()
    click_button(page.locator(".history > li").first, "Undo")
    page.go_back()
    expect(current).to_contain_text("0 terms")


def test_a_running_import_shows_its_progress(page, server):
    status = {"state": "running", "completed": 1500, "total": 30_000, "message": None, "warnings": [], "edit": None}
    state = get_json(server, "/state") | {"vocabulary": status}
    page.route("**/state", lambda route: route.fulfill(json=state))
    page.goto(f"{server.url}/#/vocabulary")
    expect(page.get_by_role("region", name="Import")).to_contain_text("1,500 of 30,000")
    status.update(state="failed", message="The disk is full.")
    expect(page.get_by_role("alert")).to_have_text("The disk is full.")


def test_a_labels_threshold_and_fields_are_edited(page, server):
    page.goto(f"{server.url}/#/label?name=house&kind=tag")
    page.get_by_text("Threshold and fields").click()
    click_button(page, "Edit fields")
    page.get_by_label("Synonyms").fill("cabin\nhut, small\n")
    page.get_by_label("Threshold, from").fill("0.85")
    click_button(page, "Save")
    expect(page.get_by_role("main")).to_contain_text("accepted from 85%, set by hand")
    assert sorted(get_json(server, "/labels/house")["synonyms"]) == ["cabin", "hut, small"]
    click_button(page.locator("#toast"), "Undo")
    expect(page.get_by_role("main")).not_to_contain_text("set by hand")

    page.get_by_role("table", name="Thresholds").get_by_role("button").last.click()
    expect(page.get_by_role("main")).to_contain_text("set by hand")
    [curve] = get_json(server, "/precision", label="house", kind="tag")["curves"]
    expected = max(point["threshold"] or 0 for point in curve["points"])
    assert get_json(server, "/labels/house")["threshold"] == pytest.approx(expected)
    click_button(page.locator("#toast"), "Undo")
    expect(page.get_by_role("main")).not_to_contain_text("set by hand")


def test_precision_is_shown_against_coverage(page, server):
    points = next(curve for curve in get_json(server, "/precision")["curves"] if curve["kind"] == "tag")["points"]
    page.goto(f"{server.url}/#/precision")
    section = page.get_by_role("region", name="Tags")
    expect(section.locator("circle")).to_have_count(sum(point["precision"] is not None for point in points))
    coverages = [f"{int(100 * point['coverage'] + 0.5)}%" for point in points]
    expect(section.locator("tbody td:nth-child(3)")).to_have_text(coverages)
    section.get_by_role("link").last.click()
    expect(page.get_by_label("Minimum precision")).to_have_value(str(points[-1]["min_precision"]))
