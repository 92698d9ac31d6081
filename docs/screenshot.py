"""Takes the README's picture for `make screenshot`: the demo in a real JupyterLab, after a click on a bar."""

from __future__ import annotations

import tempfile
from pathlib import Path

from tests.browser import driving

CELLS = [
    "%load_ext workbench\nimport torch\nfrom workbench.demo import SmallGPT\n\n"
    "model, (tokens, targets) = SmallGPT(), torch.randint(512, (2, 8, 128))",
    "%workbench --backends eager,inductor model(tokens, targets)",
]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        driving.chromium() as browser,
        driving.jupyterlab(Path(folder)) as lab,
    ):
        page = driving.watched_page(browser, lab.origin, viewport={"width": 1300, "height": 1400})
        page.set_default_timeout(600_000)
        lab.open(page, "demo.ipynb", CELLS)
        lab.run(page, 0)
        app = lab.run(page, 1).locator(".wb-app")
        app.get_by_text("over the whole step").first.wait_for()
        app.locator("header").get_by_text("incomplete").wait_for(state="detached")
        driving.settle(page)
        driving.click_on(driving.bars(app).nth(1))
        inspector = app.locator(".wb-inspector")
        inspector.wait_for()
        page.mouse.move(0, 0)
        driving.settle(page)
        cell, last = page.locator(".jp-Notebook .jp-Cell").nth(1).bounding_box(), inspector.bounding_box()
        clip = {**cell, "height": last["y"] + last["height"] + 8 - cell["y"]}
        page.screenshot(path=Path(__file__).with_name("workbench.png"), clip=clip)


if __name__ == "__main__":
    main()
