"""Each view shows what is stored, wherever the edit was made."""

import re

import pytest
from playwright.sync_api import expect

from tests.web.actions import (
    add_image,
    click_button,
    delete_image,
    draw_photo,
    expect_thumbnail,
    get_edit_count,
    get_ids,
    get_json,
    locate_tiles,
    post_json,
    wait_until_idle,
)


def add_images(server, prefix, count, drawn_tags=("sand",), **labels):
    for index in range(count):
        add_image(server, f"{prefix}/{index}", draw_photo(list(drawn_tags)), **labels)


def edit_selection(page, action, label):
    page.get_by_label("Label for the selection").fill(label)
    click_button(page, action)
    wait_until_idle(page)


def select_images(page, *ids):
    for id in ids:
        page.get_by_label(f"Select {id}").click()


def test_a_bulk_edit_skips_pictures_that_left_the_results_or_were_deleted(page, server):
    add_images(server, "hidden", 6)
    page.goto(f"{server.url}/#/library?id_prefix=hidden/&untagged=true")
    select_images(page, "hidden/0", "hidden/1", "hidden/2")
    edit_selection(page, "Add", "first")
    select_images(page, "hidden/3", "hidden/4", "hidden/5")
    delete_image(server, "hidden/5")
    expect(page.get_by_role("form", name="Selection")).to_contain_text("2 pictures selected")
    edit_selection(page, "Add", "second")
    assert get_ids(server, with_tag="second") == ["hidden/3", "hidden/4"]


def test_a_bulk_removal_reports_the_pictures_that_changed(page, server):
    add_images(server, "kinds", 3)
    post_json(server, "/feedback", ids=["kinds/0", "kinds/1"], accept=["dusk"], kind="concept")
    page.goto(f"{server.url}/#/library?id_prefix=kinds/")
    expect(locate_tiles(page).get_by_title("Concept")).to_have_text(["dusk", "dusk"])
    click_button(page, "Select all results")
    page.get_by_label("Kind of label").select_option("Tag")
    edit_selection(page, "Remove", "dusk")
    expect(page.locator("#toast")).to_have_text("Changed nothing")
    page.get_by_label("Kind of label").select_option("Any kind")
    edit_selection(page, "Remove", "dusk")
    expect(page.locator("#toast")).to_contain_text("Removed dusk on 2 images")


def test_select_all_after_find_similar_takes_the_confident_matches(page, server):
    add_images(server, "like", 1)
    results = get_json(server, "/similar", id="like/0", top_k=1000)["results"]
    confident_count = sum(result["confident"] for result in results)
    assert 0 < confident_count < len(results) / 2
    page.goto(f"{server.url}/#/library?like=like/0")
    click_button(page, "Select all results")
    expect(page.get_by_role("form", name="Selection")).to_contain_text(re.compile(f"^{confident_count} picture"))


@pytest.mark.parametrize("is_polling", [True, False])
def test_review_does_not_create_a_renamed_label_again(page, server, is_polling):
    prefix = f"renamed-{is_polling}"
    add_images(server, prefix, 3, ["grass", "tree"])
    question = get_json(server, "/review", id_prefix=prefix)["results"][0]
    page.goto(f"{server.url}/#/review?id_prefix={prefix}")
    shown_label = page.locator(".question h2 strong")
    expect(shown_label).to_have_text(question["label"])
    wait_until_idle(page)
    if not is_polling:
        state = get_json(server, "/state")
        page.route("**/state", lambda route: route.fulfill(json=state))
    edit = post_json(server, "/labels/rename", kind=question["kind"], **{"from": question["label"], "to": "other"})
    try:
        if not is_polling:
            page.keyboard.press("y")
            expect(page.locator("#toast")).to_contain_text("Nothing was saved")
        expect(shown_label.filter(has_text=question["label"])).to_have_count(0)
        assert get_edit_count(server) == edit["id"]
    finally:
        post_json(server, f"/history/{edit['id']}/undo")


def test_an_answer_that_the_toast_undoes_is_asked_again(page, server):
    add_images(server, "toast", 2, ["grass"], tags=["grass", "snow"])
    page.goto(f"{server.url}/#/audit?finding=wrong&label=snow&id_prefix=toast/")
    card = page.locator(".findings > li").first
    click_button(card, "Keep")
    expect(card).to_contain_text("Kept")
    click_button(page.locator("#toast"), "Undo")
    expect(card.get_by_role("button", name="Keep")).to_be_enabled()

    page.goto(f"{server.url}/#/review?id_prefix=toast/")
    question = page.locator(".question").text_content()
    page.keyboard.press("n")
    expect(page.get_by_role("main")).to_contain_text("1 answer saved")
    click_button(page.locator("#toast"), "Undo")
    expect(page.locator(".question")).to_have_text(question)
    expect(page.get_by_role("main")).not_to_contain_text("saved")


def test_an_answer_that_a_reload_interrupts_is_not_shown(page, server):
    add_images(server, "reload", 1, ["grass"], tags=["grass", "snow"])
    page.goto(f"{server.url}/#/audit?finding=wrong&label=snow&id_prefix=reload/")
    page.route("**/feedback", lambda route: None)
    with page.expect_request("**/feedback"):
        click_button(page, "Keep")
    page.reload()
    expect(page.get_by_role("button", name="Keep")).to_be_enabled()


def test_a_tag_and_a_concept_of_one_name_have_their_own_pages(page, server):
    add_images(server, "twins", 2, ["snow"])
    edit = post_json(server, "/feedback", id="twins/0", accept=["snow"], kind="concept")["edit"]
    page.goto(f"{server.url}/#/label?name=snow&kind=tag&id_prefix=twins/")
    expect(page.get_by_label("Select twins/1")).to_be_checked()
    page.goto(f"{server.url}/#/label?name=snow&kind=concept&id_prefix=twins/")
    expect(page.get_by_role("heading", name="No predictions to check")).to_be_visible()
    post_json(server, f"/history/{edit['id']}/undo")


def test_a_label_is_not_suggested_in_another_spelling(page, server):
    add_images(server, "spelling", 1, ["snow", "house"], tags=["SNOW"])
    page.goto(f"{server.url}/#/library?image=spelling/0")
    expect(page.get_by_role("button", name="Accept house")).to_be_visible()
    expect(page.get_by_role("button", name="Accept snow")).to_have_count(0)


def test_weakest_first_leads_with_labels_that_have_pictures(page, server):
    labels = get_json(server, "/labels")
    for label, count, quality in zip(labels["labels"], [2, 40, 30], [0.01, 0.3, 0.2], strict=False):
        label.update(library_count=count, average_precision=quality)
    labels["labels"] = labels["labels"][:3]
    page.route("**/labels?*", lambda route: route.fulfill(json=labels))
    page.goto(f"{server.url}/#/labels?sort=weakest")
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(["30", "40", "2"])


def test_a_thumbnail_loads_when_the_service_answers_again(page, server):
    page.route("**/thumbnails/*", lambda route: route.abort(), times=1)
    page.goto(f"{server.url}/#/library?id_prefix=images/0000")
    expect(page.locator("img[data-failed]")).to_have_count(1)
    expect_thumbnail(locate_tiles(page))
    expect(locate_tiles(page).locator("img")).to_be_visible()
