"""Training without serving, comparing and activating."""

import shutil

from playwright.sync_api import expect

from tests.support.server import run_tagloom
from tests.web.actions import (
    add_image,
    click_button,
    draw_photo,
    expect_thumbnail,
    get_ids,
    get_json,
    locate_tiles,
    post_json,
)


def test_a_slip_shows_in_the_comparison_and_activating_keeps_a_labels_list(page, drawn_model, tmp_path):
    with run_tagloom(shutil.copytree(drawn_model, tmp_path / "model")) as server:
        old_version = get_json(server, "/model")["version"]
        post_json(server, "/feedback", ids=get_ids(server, with_tag="sand"), accept=["snow"])
        for ground in "snow", "sand":
            add_image(server, f"new/{ground}", draw_photo([ground]))
        label_tab = page.context.new_page()
        label_tab.goto(f"{server.url}/#/label?name=snow&kind=tag&id_prefix=new/")
        expect(locate_tiles(label_tab)).to_have_attribute("title", "new/snow")

        page.goto(f"{server.url}/#/versions")
        click_button(page, "Train without serving")
        training = page.get_by_role("region", name="Training")
        expect(training).to_contain_text("stored, and not served", timeout=300_000)
        expect(
            page.get_by_role("list", name="Versions").get_by_role("listitem").filter(has_text="Answering")
        ).to_contain_text(old_version)
        training.get_by_role("link", name="Compare").click()
        new_version = get_json(server, "/train")["version"]
        moved = get_json(server, "/versions/compare", to=new_version)["labels"][0]
        section = page.locator("main section").first
        expect(section).to_contain_text(f"snow tag{moved['from_count']} → {moved['to_count']} pictures")
        expect_thumbnail(section.locator(".tile"))
        assert get_json(server, "/model")["version"] == old_version

        click_button(page, f"Activate {new_version}")
        expect(page.get_by_role("contentinfo")).to_contain_text(new_version)
        expect(label_tab.get_by_role("main")).to_contain_text("Another version is answering")
        expect(label_tab.get_by_role("button", name="Show more")).to_be_visible()
        expect(locate_tiles(label_tab)).to_have_attribute("title", "new/snow")
        click_button(label_tab, "Load its list")
        expect(locate_tiles(label_tab)).to_have_count(2)
