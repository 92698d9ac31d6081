"""Drives Chromium and a real JupyterLab, for the tests, the benchmark and the README's screenshot."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import sync_playwright

NO_BROWSER = "no Chromium: install it, run `playwright install chromium`, or set WORKBENCH_TEST_BROWSER"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
_IS_IDLE = "![...document.querySelectorAll('.wb-app [aria-busy]')].some((each) => each.offsetParent)"
_TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class NoBrowserError(Exception):
    pass


@contextlib.contextmanager
def chromium():
    names = (os.environ.get("WORKBENCH_TEST_BROWSER"), "chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, filter(None, names))), playwright.chromium.executable_path)
        if not Path(path).exists():
            raise NoBrowserError(NO_BROWSER)
        with contextlib.closing(playwright.chromium.launch(executable_path=path, args=_QUIET)) as browser:
            yield browser


def watched_page(browser, origin="file://", **options):
    """A page that blocks requests to anywhere but `origin`, and lists them and its errors in `problems`."""
    page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}, **options})
    page.problems = []

    def refuse(route):
        page.problems.append(f"request: {route.request.url}")
        route.abort()

    page.route(lambda url: not url.startswith((origin, "data:", "blob:")), refuse)
    page.on("console", lambda m: m.type == "error" and page.problems.append(f"{m.text} {m.location['url']}"))
    page.on("pageerror", lambda error: page.problems.append(error.stack))
    return page


def settle(page):
    """Waits until everything visible has been drawn."""
    page.wait_for_selector(".wb-page:visible")
    for _ in range(2):
        page.evaluate(_TWO_FRAMES)
        page.wait_for_function(_IS_IDLE)


def go_to(app, tab):
    """Opens a tab of the workbench that `app` locates, and returns the visible part of its view."""
    app.get_by_role("tab", name=tab, exact=True).click()
    settle(app.page)
    return app.locator(".wb-body:visible > :visible")


def click_on(shape, x=0.5):
    """Hovers and then clicks, because plotly covers its bars with a layer that acts on the hovered point."""
    shape.scroll_into_view_if_needed()
    box, page = shape.bounding_box(), shape.page
    spot = box["x"] + x * box["width"], box["y"] + box["height"] / 2
    page.mouse.move(0, 0)
    page.wait_for_selector(".hoverlayer > g", state="detached")
    for attempt in range(10):  # A chart that is drawn again, as after a resize, forgets the hover.
        page.mouse.move(spot[0], spot[1] + attempt % 2)
        with contextlib.suppress(BrowserTimeout):
            page.wait_for_selector(".hoverlayer > g", timeout=3000)
            break
    page.mouse.click(*spot)


def bars(view):
    return view.locator(".wb-chart:visible").first.locator(".bars .point path")


@dataclass
class Lab:
    origin: str
    token: str
    folder: Path

    def open(self, page, name, cells=None):
        """Opens a notebook. If `cells` is given, it creates the notebook first."""
        if cells is not None:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            notebook = nbformat.v4.new_notebook(
                cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel
            )
            nbformat.write(notebook, self.folder / name)
        page.goto(f"{self.origin}/lab/workspaces/{secrets.token_hex(4)}/tree/{name}?token={self.token}")
        page.wait_for_selector(".jp-Notebook .jp-Cell", timeout=90_000)
        page.evaluate("jupyterapp.restored")
        page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.isReady", timeout=90_000)
        page.evaluate("jupyterapp.shell.collapseLeft()")

    def command(self, page, name, **arguments):
        page.evaluate(
            "async ([name, given]) => void (await jupyterapp.commands.execute(name, given))",
            [name, arguments],
        )

    def run(self, page, position):
        """Runs a cell, and returns its output."""
        cell = page.locator(".jp-Notebook .jp-Cell").nth(position)
        page.evaluate("(n) => (jupyterapp.shell.currentWidget.content.activeCellIndex = n)", position)
        self.command(page, "notebook:run-cell")
        return cell.locator(".jp-OutputArea")


@contextlib.contextmanager
def jupyterlab(folder, **environment):
    """Starts JupyterLab on the loopback address, without the user's settings or news and update checks."""
    home, token = folder / ".jupyter", secrets.token_hex(16)
    settings = home / "config" / "lab" / "user-settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    places = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
    options = {
        "ServerApp": {"ip": "127.0.0.1", "port": 0, "allow_root": True, "root_dir": folder},
        "IdentityProvider": {"token": token},
        "LabApp": {
            "open_browser": False,
            "expose_app_in_browser": True,
            "extension_manager": "readonly",
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        },
    }
    flags = [f"--{owner}.{name}={value}" for owner, own in options.items() for name, value in own.items()]
    environment = {**os.environ, **places, "IPYTHONDIR": str(home / "ipython"), **environment}
    with (home / "log.txt").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *flags], env=environment, stdout=log, stderr=log
        )
    try:
        for _ in range(900):
            with contextlib.suppress(OSError, ValueError):
                port = json.loads((home / "runtime" / f"jpserver-{server.pid}.json").read_text())["port"]
                break
            assert server.poll() is None, (home / "log.txt").read_text()
            time.sleep(0.1)
        yield Lab(f"http://127.0.0.1:{port}", token, folder)
    finally:
        server.terminate()
        server.wait(60)
