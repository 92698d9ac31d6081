"""Compares the size and load time of a 300,000-event report with a plotly page of one bar, and times zooms.

    python -m benchmarks.report

The trace is a small GPT's training, recorded here until it is long enough, so no two events are alike.
Each load is in a new browser context, and the pages take turns.
"""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
import torch

import workbench as wb
from tests.browser import driving
from workbench.demo import SmallGPT

EVENTS, LOADS = 300_000, 7
# Measures, on the page's own clock, from the start of navigation to the frame after the element appears.
_WATCH = """window.drawn = new Promise((done) => {
  const tell = () => setTimeout(() => done(performance.now()));
  const look = () => requestAnimationFrame(document.querySelector(%r) ? tell : look);
  look();
})"""
_ZOOM = """async (deltaY) => {
  const canvas = document.querySelector(".wb-track canvas"), box = canvas.getBoundingClientRect();
  const stage = document.querySelector(".wb-stage"), before = stage.dataset.window, start = performance.now();
  const where = {clientX: box.x + box.width / 2, clientY: box.y + 40};
  canvas.dispatchEvent(new WheelEvent("wheel", {deltaY, ctrlKey: true, ...where}));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  canvas.getContext("2d").getImageData(0, 0, 1, 1);  // This waits until the pixels are drawn.
  if (stage.dataset.window === before) throw new Error("nothing was redrawn");
  return performance.now() - start;
}"""


def recorded(folder: Path) -> wb.Run:
    model, batch = SmallGPT(), torch.randint(512, (2, 1, 16))
    optimizer = torch.optim.AdamW(model.parameters())

    def record(steps: int) -> wb.Run:
        with torch.profiler.profile() as profiler:
            for _ in range(steps):
                optimizer.zero_grad()
                model(*batch).backward()
                optimizer.step()
        profiler.export_chrome_trace(str(folder / "trace.json"))
        return wb.import_trace(folder / "trace.json", store=folder / "store")

    record(1)  # This first step creates the optimizer's state, so its events aren't counted.
    return record(EVENTS // len(record(1).events) + 1)


def load_ms(browser: Any, address: str, selector: str) -> float:
    page = browser.new_page()
    page.add_init_script(_WATCH % selector)
    page.goto(address)
    time_ms: float = page.evaluate("drawn")
    page.context.close()
    return time_ms


def zooms_ms(browser: Any, address: str, search: str) -> list[float]:
    page = browser.new_page()
    page.goto(address)
    page.get_by_label("Search events").fill(search)
    driving.settle(page)
    times_ms = [page.evaluate(_ZOOM, delta) for delta in [-50] * 20 + [50] * 20]
    page.context.close()
    return times_ms


def main() -> None:
    with tempfile.TemporaryDirectory() as name, driving.chromium() as browser:
        run = recorded(folder := Path(name))
        report, peer = run.to_html(folder / "report.html"), folder / "bar.html"
        go.Figure(go.Bar(y=[1])).write_html(peer)
        sizes = ", ".join(f"{path.name} {path.stat().st_size / 1e6:.1f} MB" for path in (report, peer))
        print(f"{len(run.events):,} events; {sizes}")
        pages = {
            "one bar": (peer.as_uri(), ".bars .point"),
            "summary with its chart": (report.as_uri(), ".bars .point"),
            "timeline": (f"{report.as_uri()}#trace", ".wb-stage[data-window]"),
        }
        rounds = [{title: load_ms(browser, *page) for title, page in pages.items()} for _ in range(LOADS)]
        for title in pages:
            ratios = [times[title] / times["one bar"] for times in rounds]
            median_ms = statistics.median(times[title] for times in rounds)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{title}: {median_ms:.0f} ms, ratio {statistics.median(ratios):.2f} ({spread})")
        for search in ("", "aten"):
            times_ms = zooms_ms(browser, pages["timeline"][0], search)
            median_ms, worst_ms = statistics.median(times_ms), max(times_ms)
            print(f"zoom, searching {search!r}: median {median_ms:.0f} ms, worst {worst_ms:.0f} ms")


if __name__ == "__main__":
    main()
