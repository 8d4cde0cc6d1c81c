"""Each view, in Chromium against a real server."""

import re
import shutil
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.sample_files import make_xmp
from tests.support.server import run_tagloom
from tests.web.actions import (
    add_image,
    choose_files,
    click_button,
    delete_image,
    draw_photo,
    expect_thumbnail,
    get_ids,
    get_image,
    get_json,
    locate_tiles,
    make_file,
    retry_assertions,
    submit_search,
    wait_until_idle,
)

VIEWS = (
    *("annotate", "library", "review", "audit", "duplicates", "labels", "activity", "teach", "write"),
    *("label?name=sea", "vocabulary", "precision", "versions", "compare"),
)
MIN_FONT_SIZE = """Math.min(...[...document.querySelectorAll("body *")]
    .filter((element) => element.checkVisibility())
    .map((element) => parseFloat(getComputedStyle(element).fontSize)))"""


def test_annotate_shows_every_chosen_photo_and_keeps_them_through_back(page, server):
    page.goto(server.url)
    files = [make_file(draw_photo(["sand"]), "chosen-1.jpg"), make_file(draw_photo(["snow"]), "chosen-2.tif", "WEBP")]
    choose_files(page, "Choose photos", files)
    best_tag = page.get_by_role("list", name="Tags").get_by_role("listitem").first
    expect(best_tag).to_have_text(re.compile(r"sand\d\d+%"))
    click_button(page, "chosen-2.tif")
    page.get_by_label("Method").select_option("mpmf")
    expect(best_tag).to_contain_text("snow")
    expect_thumbnail(page.locator(".subject"))

    best_tag.get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Library")
    page.go_back()
    expect(best_tag).to_contain_text("snow")
    click_button(page, "Add all 2 to library")
    expect(page.get_by_role("button", name="In the library")).to_be_disabled()
    ids = get_ids(server, id_contains="chosen-")
    assert [re.sub(r"~\w+", "", id) for id in ids] == ["uploads/chosen-1.jpg", "uploads/chosen-2.tif"]
    delete_image(server, ids[1])
    expect(page.get_by_role("button", name="Add to library")).to_be_enabled()
    click_button(page, "Add all 2 to library")
    expect(page.get_by_role("region", name="Uploads")).to_contain_text("Added 1 picture, 1 already in the library.")


def test_pointing_at_a_label_shows_its_region_and_examples(page, server):
    """The test model has no token vectors, so the region is added to its answer."""
    add_image(server, "portrait", draw_photo(["snow", "tree"]).crop((80, 0, 176, 192)))
    annotation = get_json(server, "/annotations/portrait", explain=True)
    best = annotation["tags"][0] | {"region": {"x": 0.5, "y": 0.25, "width": 0.25, "height": 0.5}}
    page.route("**/annotations/portrait?*explain=true", lambda route: route.fulfill(json=annotation | {"tags": [best]}))
    page.goto(f"{server.url}/#/library?image=portrait")
    page.get_by_role("list", name="Tags").get_by_role("listitem").hover()
    explanation = page.get_by_role("region", name="Explanation")
    expect(explanation).to_contain_text(f"Novelty {int(100 * annotation['novelty'] + 0.5)}%")
    expect(explanation.get_by_role("button")).to_have_count(3)
    assert [tile.get_attribute("title") for tile in explanation.get_by_role("button").all()] == best["examples"]

    def check_region():
        frame, region = (page.locator(name).bounding_box() for name in (".subject > .frame", ".region rect"))
        height = frame["height"]  # The image is half as wide as high, and centred.
        expected = {"x": frame["x"] + frame["width"] / 2, "y": frame["y"] + height / 4}
        assert region == pytest.approx(expected | {"width": height / 8, "height": height / 2}, abs=3)

    retry_assertions(check_region)
    page.get_by_role("list", name="Concepts").get_by_role("link").first.focus()
    expect(explanation).to_contain_text("no single region")
    expect(page.locator(".region")).to_have_count(0)


@pytest.mark.parametrize(
    "event", ["new DragEvent('drop', {dataTransfer})", "new ClipboardEvent('paste', {clipboardData})"]
)
def test_a_photo_dropped_or_pasted_on_another_view_is_annotated(page, server, event):
    page.goto(f"{server.url}/#/labels")
    expect(page.get_by_role("row").filter(has_text="balloon").first).to_contain_text("%")
    script = """bytes => {
        const dataTransfer = new DataTransfer(), clipboardData = dataTransfer;
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.jpg"));
        dispatchEvent(EVENT);
    }"""
    page.evaluate(script.replace("EVENT", event), list(make_file(draw_photo(["snow"]))["buffer"]))
    expect(page.get_by_role("list", name="Tags").get_by_role("listitem").first).to_contain_text("snow")


def test_uploads_keep_their_keywords_and_failures_survive_navigation(slow_page, server):
    page = slow_page
    page.goto(f"{server.url}/#/library")
    files = [make_file(draw_photo(["grass"]), "same.jpg", xmp=make_xmp(dc_subject=["picnic"])) for _ in range(2)]
    size = max(len(file["buffer"]) for file in files)
    files = [file | {"buffer": file["buffer"].ljust(size, b"\0")} for file in files]
    choose_files(page, "Add photos", [{"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Some text."}, *files])
    submit_search(page, "sea")
    report = page.get_by_role("region", name="Uploads")
    expect(report).to_contain_text(re.compile(r"Added 2 pictures\.notes\.txt: "))
    assert len(get_ids(server, with_tag="picnic")) == 2
    page.reload()
    expect(report).to_contain_text("notes.txt")


def test_a_reload_during_an_upload_names_the_files_that_it_dropped(page, server):
    page.goto(f"{server.url}/#/library")
    page.route("**/images", lambda route: None)
    choose_files(page, "Add photos", make_file(draw_photo(["grass"]), "dropped.jpg"))
    expect(page.get_by_role("progressbar", name="Upload progress")).to_be_visible()
    page.reload()
    expect(page.get_by_role("region", name="Uploads")).to_contain_text("dropped.jpg: A reload interrupted")


def test_an_image_is_found_corrected_and_deleted(page, server):
    id = "trip/one #1?.jpg"
    add_image(server, id, draw_photo(["sea", "balloon"]), ["regatta", "mistake"])
    page.goto(f"{server.url}/#/library")
    submit_search(page, "one #1")
    expect(locate_tiles(page)).to_have_count(1)
    locate_tiles(page).click()
    dialog = page.get_by_role("dialog")
    click_button(dialog, "Remove mistake")
    click_button(dialog, "Accept sea")
    click_button(dialog, "Reject balloon")
    expect(dialog.get_by_role("list", name="Rejected labels")).to_have_text("balloon")
    image = get_image(server, id)
    assert (image["tags"], image["rejected"]) == (["regatta", "sea"], ["balloon"])
    click_button(dialog, "Stop rejecting balloon")
    expect(dialog.get_by_role("button", name="Accept balloon")).to_be_visible()
    page.keyboard.press("Escape")
    expect(locate_tiles(page).locator(".labels")).to_have_text("regatta, sea")
    expect(locate_tiles(page).locator(".predictions")).to_contain_text("balloon")

    locate_tiles(page).click()
    click_button(dialog, "Delete")
    click_button(page.get_by_role("dialog", name="Delete this picture?"), "Delete")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("No label or id matches.* add siglip2 to --features"))
    expect(locate_tiles(page)).to_have_count(0)
    assert get_ids(server, id_prefix="trip/") == []


def test_the_library_is_browsed_by_directory_date_and_label_tree(page, server):
    for name, date in ("a", "2019:05:01"), ("b", "2019:05:31"), ("c", "2019:06:01"):
        image = draw_photo(["grass"])
        exif = image.getexif()
        exif.get_ifd(0x8769)[0x9003] = f"{date} 12:00:00"
        form = {"id": f"album/2019/{name}", "tag": "Animals|fox" if name == "a" else "field"}
        server.client.post(
            "/images", files={"file": make_file(image, exif=exif)["buffer"]}, data=form
        ).raise_for_status()
    page.goto(f"{server.url}/#/library")
    page.get_by_role("region", name="Directories").get_by_role("link", name="album").click()
    expect(locate_tiles(page)).to_have_count(3)
    dates = page.get_by_role("region", name="Dates")
    dates.locator("summary").filter(has_text="2019").click(position={"x": 4, "y": 10})
    dates.get_by_role("link", name="2019-05").click()
    expect(locate_tiles(page)).to_have_count(2)
    page.get_by_role("region", name="Labels").get_by_role("link", name="Animals").click()
    expect(locate_tiles(page)).to_have_count(1)
    click_button(page, "Remove filter: With Animals")
    expect(locate_tiles(page)).to_have_count(2)


def test_the_review_queue_is_worked_from_the_keyboard_and_survives_a_reload(page, server):
    for index in range(4):
        add_image(server, f"review/{index}", draw_photo(["grass", "tree"]))
    first, second, third = server.client.get("/review").json()["results"][:3]

    def expect_question(question):
        displayed_id = re.sub(r"~\w+", "", question["id"])  # An upload is shown without its checksum.
        expect(page.locator(".question")).to_contain_text(re.compile(f"{question['label']} apply.*{displayed_id}"))

    def has_label(question):
        return question["label"] in get_image(server, question["id"])[question["kind"] + "s"]

    page.goto(f"{server.url}/#/review")
    for question, key in (first, "y"), (second, "s"), (third, "b"):
        expect_question(question)
        page.keyboard.press(key)
    page.reload()
    expect_question(second)
    page.keyboard.press("b")
    expect(page.locator(".question")).to_contain_text("You answered yes")
    assert has_label(first)
    page.keyboard.press("n")
    expect_question(second)
    assert not has_label(first)
    assert not has_label(second)


def test_keeping_a_duplicate_carries_the_labels_over(page, server):
    image = draw_photo(["grass", "house"])
    add_image(server, "copies/large", image)
    add_image(server, "copies/small", image.resize((128, 96)), ["cottage"])
    page.goto(f"{server.url}/#/duplicates?id_prefix=copies/")
    copies = page.locator(".copies li")
    expect(copies).to_have_text([re.compile("Best copy.*256 × 192.*No labels"), re.compile("128 × 96.*cottage")])  # noqa: RUF001
    click_button(page, "Keep copies/large")
    click_button(page.get_by_role("dialog"), "Keep only this")
    expect(page.get_by_role("heading", name="No duplicates")).to_be_visible()
    assert get_ids(server, id_prefix="copies/") == get_ids(server, with_tag="cottage") == ["copies/large"]
    page.get_by_role("link", name="Activity").click()
    entry = page.locator(".history > li").first
    expect(entry.get_by_role("button")).to_have_attribute("title", "copies/large")  # Its picture, and no Undo.


def test_a_label_whose_name_is_special_in_a_url_has_a_page(page, server):
    names = "suggestions", "..", "a/b?c#d"
    add_image(server, "special", draw_photo(["sea"]), names)
    for name in names:
        page.goto(f"{server.url}/#/label?name={quote(name, safe='')}")
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{name} tag")


def test_html_in_an_id_or_a_tag_is_shown_as_text(page, server):
    id, tag = '"><img src=x onerror=alert(1)>', "<script>alert(2)</script><b>bold</b>"
    add_image(server, id, draw_photo(["snow", "tree"]), [tag])
    page.goto(f"{server.url}/#/library")
    submit_search(page, tag)
    expect(locate_tiles(page).locator(".labels")).to_have_text([tag])
    locate_tiles(page).click()
    expect(page.get_by_role("dialog").get_by_role("heading", level=2)).to_have_text(id)
    expect(page.get_by_role("list", name="Your labels")).to_have_text(tag)
    expect(page.locator("body b, body script, img[src=x]")).to_have_count(0)


def test_every_view_fits_a_phone_and_loads_nothing_from_another_host(page, server):
    id = "phone/" + "long" * 40
    add_image(server, id, draw_photo(["sea"]), ["W" * 200])
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.set_viewport_size({"width": 340, "height": 700})
    for view in (*VIEWS, f"library?image={id}"):
        page.goto(f"{server.url}/#/{view}")
        expect(page.get_by_role("heading", level=1)).to_be_attached()
        wait_until_idle(page)
        expect(page.get_by_role("alert")).to_have_count(0)
        overflow = "[...document.querySelectorAll('html, nav, .table')].map(e => e.scrollWidth - e.clientWidth)"
        assert set(page.evaluate(overflow)) == {0}, view
        assert page.evaluate(MIN_FONT_SIZE) >= 11, view
        if view == "review":
            skip, bar = (page.locator(selector).bounding_box() for selector in ("[aria-keyshortcuts=s]", "nav"))
            assert skip["y"] + skip["height"] <= bar["y"]
    accept, reject = (page.get_by_role("button", name=name).first.bounding_box() for name in ("Accept", "Reject"))
    assert min(accept["width"], accept["height"]) >= 44
    assert reject["x"] - accept["x"] - accept["width"] >= 8
    page.get_by_label("New label").press_sequentially("harbour\n")
    expect(page.get_by_role("button", name="Undo")).to_be_visible()
    close, toast = (page.locator(selector).bounding_box() for selector in ("[aria-label=Close]", "#toast"))
    assert toast["x"] + toast["width"] <= close["x"]
    assert {url.removeprefix("blob:").startswith(server.url) for url in urls} == {True}


def test_the_page_asks_for_the_key_and_reports_an_unreachable_service(page, drawn_model, tmp_path):
    api_key = "a-long-enough-secret-key"
    with run_tagloom(shutil.copytree(drawn_model, tmp_path / "model"), env={"TAGLOOM_API_KEY": api_key}) as server:
        page.goto(f"{server.url}/#/library")
        key_input = page.get_by_role("textbox", name="API key")
        key_input.fill("wrong")
        key_input.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not accepted")
        key_input.fill(api_key)
        key_input.press("Enter")
        expect_thumbnail(locate_tiles(page))
        page.reload()
        expect_thumbnail(locate_tiles(page))
    page.get_by_role("link", name="Audit").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
