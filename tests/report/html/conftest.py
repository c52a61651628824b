import shutil

import pytest

from tiif_ray.report.html.builder import save_report
from tiif_ray.results import Results

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop while it is open, so it must not outlive its module."""
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH: install Debian's chromium to test the page")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def open_url(browser):
    """Open a URL in a new offline profile. A script error or a network request fails the test."""
    contexts, problems = [], []

    def open_page(url, width=1360):
        context = browser.new_context(viewport={"width": width, "height": 900}, offline=True)
        contexts.append(context)
        context.on("weberror", lambda failure: problems.append(failure.error.stack))
        context.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        context.on("request", lambda r: r.url.startswith(("http", "ws")) and problems.append(r.url))
        page = context.new_page()
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture
def open_report(open_url, tmp_path):
    def build_and_open(*suites, width=1360):
        save_report(Results(suites), str(tmp_path / "report.html"))
        return open_url((tmp_path / "report.html").as_uri(), width)

    return build_and_open
