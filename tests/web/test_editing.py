"""Selection, bulk edits, undo, view state and timing, in Chromium against a real server."""

import re

from playwright.sync_api import expect

from tests.web.actions import (
    add_image,
    click_button,
    draw_photo,
    get_edit_count,
    get_ids,
    get_image,
    locate_tiles,
    submit_search,
)


def expect_selected(page, count):
    expect(page.get_by_role("form", name="Selection")).to_contain_text(re.compile(rf"^{count} pictures? selected"))


def test_images_are_selected_by_click_range_and_keyboard(page, server):
    page.goto(f"{server.url}/#/library?sort=id&id_prefix=images/")
    tiles = locate_tiles(page)
    page.get_by_label("Select images/0001.jpg").click()
    tiles.nth(6).click(modifiers=["Shift"])
    expect_selected(page, 6)
    tiles.nth(2).click()
    expect_selected(page, 5)
    page.keyboard.press("Escape")
    for key in "Space", "ArrowRight", "ArrowRight", "Shift+ArrowRight":
        page.keyboard.press(key)
    page.get_by_label("Label for the selection").fill("picked")
    page.keyboard.press("Enter")
    expect(tiles.filter(has_text="picked")).to_have_count(3)
    assert get_ids(server, with_tag="picked") == [f"images/000{index}.jpg" for index in (2, 4, 5)]


def test_a_bulk_edit_of_all_results_is_one_step_that_undo_reverses(page, server):
    page.goto(f"{server.url}/#/library?id_prefix=images/")
    click_button(page, "Select all results")
    expect_selected(page, 120)
    page.get_by_label("Label for the selection").fill("2024")
    edit_count = get_edit_count(server)
    click_button(page, "Add")
    expect(locate_tiles(page).filter(has_text="2024")).to_have_count(48)
    assert (len(get_ids(server, with_tag="2024")), get_edit_count(server)) == (120, edit_count + 1)

    click_button(page, "Remove")
    expect(locate_tiles(page).filter(has_text="2024")).to_have_count(0)
    assert get_image(server, "images/0100.jpg")["rejected"] == []
    click_button(page, "Undo")
    expect(locate_tiles(page).filter(has_text="2024")).to_have_count(48)

    page.get_by_role("link", name="Activity").click()
    entry = (
        page.get_by_role("list", name="History").get_by_role("listitem").filter(has_text=re.compile("Accepted 2024"))
    )
    click_button(entry, "Undo")
    expect(entry.get_by_role("button", name="Undone")).to_be_disabled()
    assert get_ids(server, with_tag="2024") == []


def test_a_label_is_renamed_merged_and_deleted(page, server):
    for index, tag in enumerate(["lighthuose", "lighthouse", "lighthouse", "lighthouses"]):
        add_image(server, f"rename/{index}", draw_photo(["sea"]), [tag])
    page.goto(f"{server.url}/#/labels?filter=lighth")
    click_button(page, "Rename lighthuose")
    page.get_by_label("New name").fill("lighthouse")
    page.keyboard.press("Enter")
    page.get_by_text(re.compile("suggested merge")).click()
    click_button(page, "Merge lighthouses into lighthouse")
    expect(page.locator("tbody tr")).to_have_text([re.compile("^lighthouse4")])
    click_button(page, "Delete lighthouse")
    click_button(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("heading", name="No such label")).to_be_visible()
    click_button(page, "Undo")
    expect(page.locator("tbody tr")).to_have_text([re.compile("^lighthouse4")])


def test_a_labels_predictions_are_accepted_and_rejected_as_one_edit(slow_page, server):
    page = slow_page
    for index in range(3):
        add_image(server, f"check/{index}", draw_photo(["snow"]))
    edit_count = get_edit_count(server)
    page.goto(f"{server.url}/#/label?name=snow&id_prefix=check/")
    page.get_by_label("Select check/1").click()
    click_button(page, "Enlarge check/1")
    click_button(page.get_by_role("dialog"), "Close")
    page.get_by_role("button", name="Accept 2, reject 1").evaluate("button => (button.click(), button.click())")
    expect(page.get_by_role("heading", name="No predictions to check")).to_be_visible()
    assert get_ids(server, id_prefix="check/", with_tag="snow") == ["check/0", "check/2"]
    assert (get_image(server, "check/1")["rejected"], get_edit_count(server)) == (["snow"], edit_count + 1)
    click_button(page, "Undo")
    expect(locate_tiles(page)).to_have_count(3)
    click_button(page, "Untick all")
    expect(page.get_by_role("group", name="Decision")).to_contain_text("0 of 3 ticked")


def test_back_and_reload_restore_the_view(slow_page, server):
    page, tiles = slow_page, locate_tiles(slow_page)
    page.goto(f"{server.url}/#/library")
    page.get_by_label("Order").select_option("id")
    page.get_by_role("searchbox").fill("unsubmitted")
    page.get_by_role("button", name="Show more").click()
    tiles.nth(70).click()
    expect(page.get_by_role("dialog")).to_be_visible()
    scroll_top = page.evaluate("scrollY")
    assert scroll_top > 1000

    def expect_restored():
        expect(tiles).to_have_count(96)
        page.wait_for_function("top => scrollY === top", arg=scroll_top)
        expect(page.get_by_label("Order")).to_have_value("id")
        expect(page.get_by_role("searchbox")).to_have_value("unsubmitted")

    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect_restored()
    page.get_by_role("link", name="Labels", exact=True).dispatch_event("click")
    expect(page.get_by_role("table")).to_be_visible()
    page.go_back()
    expect_restored()
    page.reload()
    expect_restored()


def test_a_double_click_or_a_held_key_answers_one_item(slow_page, server):
    page = slow_page
    for index in range(3):
        add_image(server, f"audit/{index}", draw_photo(["grass"]), ["grass", "snow"])
    edit_count = get_edit_count(server)
    page.goto(f"{server.url}/#/audit?finding=wrong&label=snow&id_prefix=audit/")
    findings = page.locator(".findings li")
    findings.first.get_by_role("button", name="Reject").dblclick(delay=150)
    expect(findings.first.get_by_role("button", name="Undo")).to_be_enabled()
    expect(page.get_by_role("main")).to_contain_text("2 findings")
    expect(findings).to_have_count(3)
    assert get_edit_count(server) == edit_count + 1
    click_button(findings.first, "Undo")
    expect(page.get_by_role("main")).to_contain_text("3 findings")

    page.goto(f"{server.url}/#/review")
    page.get_by_role("button", name="Yes").focus()
    for _ in range(8):
        page.keyboard.down("Enter")
        page.wait_for_timeout(100)
    page.keyboard.up("Enter")
    expect(page.get_by_role("main")).to_contain_text("1 answer saved")
    page.get_by_role("button", name="No").dblclick(delay=150)
    expect(page.get_by_role("main")).to_contain_text("2 answers saved")
    assert get_edit_count(server) == edit_count + 3


def test_labels_typed_in_quick_succession_are_saved_whole(slow_page, server):
    add_image(server, "typing", draw_photo(["sand"]))
    slow_page.goto(f"{server.url}/#/library?image=typing")
    slow_page.get_by_label("New label").press_sequentially("mare\nstallion\nSummer, 2024\n", delay=40)
    expect(slow_page.get_by_role("list", name="Your labels").get_by_role("listitem")).to_have_count(3)
    assert get_image(server, "typing")["tags"] == ["mare", "stallion", "Summer, 2024"]


def test_a_label_taught_during_a_training_is_learned_and_typing_continues(page, server):
    other_tab = page.context.new_page()
    other_tab.goto(f"{server.url}/#/labels")
    page.goto(f"{server.url}/#/teach")
    submit_search(page, "balloon")
    expect(locate_tiles(page).nth(4)).to_contain_text("balloon")
    page.wait_for_url(re.compile("text=balloon"))
    for index in range(5):
        locate_tiles(page).filter(has_text="balloon").nth(index).click()
    edit_count = get_edit_count(server)
    page.get_by_label("Name of the label").fill("  ")
    click_button(page, "Teach")
    page.get_by_label("Name of the label").fill("zorp")
    assert get_edit_count(server) == edit_count

    server.client.post("/train", params={"force": True}).raise_for_status()
    click_button(page, "Teach")
    training = page.get_by_role("region", name="Training")
    expect(training).to_contain_text("Another training follows")
    expect(other_tab.get_by_role("progressbar")).to_be_visible()
    page.get_by_role("searchbox").fill("half a")
    page.route("**/state", lambda route: route.abort(), times=1)
    expect(page.get_by_role("region", name="Connection")).to_be_visible()
    expect(training).not_to_contain_text("not replaced")

    expect(training).to_contain_text("Training finished", timeout=300_000)
    page.keyboard.type(" sentence")
    expect(page.get_by_role("searchbox")).to_have_value("half a sentence")
    expect(page.get_by_role("contentinfo")).to_contain_text(server.client.get("/model").json()["version"])
    assert any(card["name"] == "zorp" and card["trained"] for card in server.client.get("/labels").json()["labels"])
    expect(other_tab.get_by_role("row").filter(has_text="zorp")).not_to_contain_text("Not trained")
