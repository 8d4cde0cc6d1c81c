"""Firefox through geckodriver, behind the few methods of Playwright's `Page` that the cross-browser tests call.

Playwright needs its own patched Firefox: its BiDi mode sends commands that no released Firefox has.
"""

from contextlib import contextmanager

from selenium import webdriver
from selenium.common import ElementClickInterceptedException, StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tests.web.actions import TIMEOUT_SECONDS

_OFFLINE_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
}
_KEYS = {"Enter": Keys.ENTER, "Escape": Keys.ESCAPE, "Space": Keys.SPACE, "ArrowRight": Keys.ARROW_RIGHT}


class FirefoxPage:
    """A selector is XPath if it starts with `//` or `(`, and otherwise CSS, as in Playwright."""

    def __init__(self, driver):
        self._driver = driver

    def goto(self, url):
        self._driver.get(url)

    def reload(self):
        self._driver.refresh()

    def evaluate(self, expression):
        return self._driver.execute_script(f"return ({expression})")

    def click(self, selector):
        self._apply_action(selector, lambda element: element.click())

    def fill(self, selector, text):
        self._apply_action(selector, lambda element: element.send_keys(Keys.CONTROL, "a"))
        self._apply_action(selector, lambda element: element.send_keys(text))

    def press(self, selector, key):
        self._apply_action(selector, lambda element: element.send_keys(_KEYS.get(key, key)))

    def set_input_files(self, selector, path):
        self._apply_action(selector, lambda element: element.send_keys(str(path)))

    def _apply_action(self, selector, action):
        """Call `action` as soon as the element exists, is enabled and is not covered."""

        def try_action(driver):
            element = driver.find_element(By.XPATH if selector.startswith(("//", "(")) else By.CSS_SELECTOR, selector)
            if not element.is_enabled() or element.get_dom_attribute("aria-disabled"):
                return False
            driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
            action(element)
            return True

        retried_errors = ElementClickInterceptedException, StaleElementReferenceException
        WebDriverWait(self._driver, TIMEOUT_SECONDS, 0.05, retried_errors).until(try_action, selector)


@contextmanager
def open_firefox(firefox_path, geckodriver_path):
    """Both paths are given, so Selenium never runs its manager, which downloads browsers."""
    options = webdriver.FirefoxOptions()
    options.binary_location = firefox_path
    options.add_argument("-headless")
    for name, value in _OFFLINE_PREFERENCES.items():
        options.set_preference(name, value)
    with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver_path)) as driver:
        driver.set_window_size(1200, 900)
        yield FirefoxPage(driver)
