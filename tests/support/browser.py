"""Headless Chromium, for the tests of the dashboard and the report."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# Tests use this as the name of a run, a class or a column. A page that fails to escape it sets `window.hacked`.
NAME = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"
DISABLED_FEATURES = [
    # Each of these starts a further renderer process for every new page, which doubles the page's CPU time.
    "InitialWebUI",
    "PreloadTopChromeWebUI",
    "SpareRendererForSitePerProcess",
    "WebUIOmniboxAimPopup",
    "WebUIOmniboxPopup",
    "WebUIReloadButton",
    # These make each navigation costlier.
    "BackForwardCache",
    "RenderDocument",
    # Playwright disables these itself, but Chromium reads only the last --disable-features flag.
    "AvoidCorsURLLoaderRestartOnRedirect",
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "DestroyProfileOnBrowserClose",
    "DialMediaRouteProvider",
    "HttpsFirstBalancedModeAutoEnable",
    "HttpsUpgrades",
    "LensOverlay",
    "MediaRouter",
    "NetworkTimeServiceQuerying",
    "OptimizationHints",
    "PaintHolding",
    "ThirdPartyStoragePartitioning",
    "Translate",
]
# These flags keep Chromium off the GPU, and stop it from making network requests of its own.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--disable-features={','.join(DISABLED_FEATURES)}",
]


@pytest.fixture(scope="module")
def chromium():
    """One browser for all tests of a module.

    The fixture cannot last for the session: Playwright runs an event loop in the main thread, which would
    disturb the tests of other modules.
    """
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if not (browser := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser, args=FLAGS)


@pytest.fixture
def page(chromium):
    """A new browser page, which lists the URLs that it requests in `page.requested`.

    The test fails afterwards if the page had a script error, or ran the script in `NAME`.
    """
    page = chromium.new_page()
    page.problems, page.requested = [], []
    page.on("pageerror", lambda error: page.problems.append(error))
    page.on(
        "console",
        lambda message: (
            message.type == "error"
            and "Failed to load" not in message.text
            and page.problems.append(message.text)
        ),
    )
    page.on("request", lambda request: page.requested.append(request.url))
    expect.set_options(timeout=30_000)
    yield page
    hacked = page.evaluate("window.hacked")
    page.close()
    assert not page.problems and hacked is None


def figure(scope, name):
    """Locates the value that is shown beside the label `name`, within a page or a part of one."""
    return scope.locator(f"dt:text-is('{name}') + dd").first


def report_data(page):
    """The JSON data that is embedded in a report's page."""
    return page.evaluate("JSON.parse(document.getElementById('run').text)")


def fits_the_width(page, width):
    """Resizes the window to `width` pixels, and tells whether the page and its tables fit without scrolling
    sideways.
    """
    page.set_viewport_size({"width": width, "height": 900})
    page.wait_for_timeout(150)
    boxes = "[document.documentElement, ...document.querySelectorAll('.listing, .confusion')]"
    return page.evaluate(f"{boxes}.every(box => box.scrollWidth <= box.clientWidth + 1)")
