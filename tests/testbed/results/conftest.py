import shutil
from urllib.parse import unquote

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# The smallest text on the screen, in pixels: of the page, and of each figure at the size at which it is shown.
SMALLEST_TEXT = """() => Math.min(
  ...[...document.querySelectorAll("body *")].map((each) => parseFloat(getComputedStyle(each).fontSize)),
  ...[...document.images].map((image) => {
    const svg = atob(image.src.split(",")[1]);
    const sizes = [...svg.matchAll(/font(?:-size)?:[^;"]*?([\\d.]+)px/g)].map((found) => Number(found[1]));
    return sizes.length && (Math.min(...sizes) * image.width) / svg.match(/viewBox="0 0 ([\\d.]+)/)[1];
  }),
)"""


@pytest.fixture(scope="module")
def view():
    """Opens a folder's report in Chromium, offline and 400 px wide, and checks what must hold for every page."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser, problems = playwright.chromium.launch(executable_path=chromium, args=QUIET), []
        context = browser.new_context(offline=True, viewport={"width": 400, "height": 900})
        context.set_default_timeout(120_000)

        def open_report(folder):
            page, requests, address = context.new_page(), [], (folder / "report.html").as_uri()
            for event in ("console", "pageerror"):
                page.on(event, lambda problem: problems.append(str(problem)))
            page.on("request", lambda request: requests.append(request.url))
            page.goto(address)
            assert problems == []
            page.wait_for_selector("body.ready")
            assert [request for request in requests if not request.startswith("data:")] == [address]
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert page.evaluate(SMALLEST_TEXT) >= 10
            links = page.eval_on_selector_all("a:not(nav a)", "links => links.map(link => link.getAttribute('href'))")
            assert links and all((folder / unquote(link)).is_file() for link in links)
            assert problems == []
            return page

        yield open_report
        assert problems == []
