import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import run_tagloom
from tests.web.actions import TIMEOUT_SECONDS

expect.set_options(timeout=1000 * TIMEOUT_SECONDS)

_GECKODRIVER_DIRECTORY = Path(__file__).resolve().parents[2] / ".tools" / "geckodriver" / "bin"


@pytest.fixture(scope="package")
def browser(require):
    chromium = shutil.which("chromium")
    require(chromium, "chromium is not on PATH")
    with sync_playwright() as playwright:
        instance = playwright.chromium.launch(executable_path=chromium)
        yield instance
        instance.close()


@pytest.fixture(scope="package")
def server(drawn_model, tmp_path_factory):
    with run_tagloom(shutil.copytree(drawn_model, tmp_path_factory.mktemp("web") / "model")) as instance:
        yield instance


@pytest.fixture
def page(browser):
    """Fails its test on an uncaught error, a content security policy violation, or an alert."""
    errors = []
    with browser.new_context(viewport={"width": 1200, "height": 800}, reduced_motion="reduce") as context:
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: (dialog.type == "alert" and errors.append(dialog.message), dialog.accept()))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
    assert errors == []


@pytest.fixture(scope="package")
def firefox_page(require):
    from tests.web.firefox import open_firefox

    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    geckodriver = shutil.which("geckodriver", path=_GECKODRIVER_DIRECTORY) or shutil.which("geckodriver")
    require(firefox and geckodriver, "Firefox or geckodriver is not installed: see .ci/run")
    with open_firefox(firefox, geckodriver) as page:
        yield page


@pytest.fixture(params=["chromium", "firefox"])
def portable_page(request):
    """A page in each browser. It has only the methods of `FirefoxPage`."""
    page = request.getfixturevalue("page" if request.param == "chromium" else "firefox_page")
    yield page
    page.goto("about:blank")


@pytest.fixture
def slow_page(page):
    """A page on a link that adds 200 ms to every request."""
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    conditions = {"offline": False, "latency": 200, "downloadThroughput": -1, "uploadThroughput": -1}
    session.send("Network.emulateNetworkConditions", conditions)
    return page
