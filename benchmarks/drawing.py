"""Times the drawn graph of a 32-layer Llama in a report: opening, folding, panning and zooming.

    python -m benchmarks.drawing

Each time is on the page's own clock, from the input event until its frame has been painted. The model is
narrow, because the drawing depends on the number of nodes and not on their sizes. It keeps its KV cache, so
every layer has outputs of its own.
"""

from __future__ import annotations

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import workbench as wb
from tests.browser import driving

LAYERS, LOADS, MOVES = 32, 3, 40
_TIMED = """async ([selector, type, options]) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const picture = () => document.querySelector(".wb-drawing-stage svg > g");
  const state = () => picture()?.childElementCount && picture().outerHTML;
  const target = [...document.querySelectorAll(selector)].find((each) =>
    each.textContent.startsWith(options.text ?? ""));
  if (!target) throw new Error(`nothing matches ${selector}`);
  const box = target.getBoundingClientRect(), before = state();
  const where = {bubbles: true, clientX: box.x + box.width / 2, clientY: box.y + box.height / 2};
  await frame();
  const start = performance.now();
  target.dispatchEvent(new (type === "wheel" ? WheelEvent : MouseEvent)(type, {...where, ...options}));
  do await frame(); while (!picture()?.childElementCount);
  const time_ms = performance.now() - start;
  if (state() === before) throw new Error(`nothing was redrawn after a ${type} on ${selector}`);
  return time_ms;
}"""


def profiled(store: Path) -> wb.Run:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 500}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=LAYERS, num_key_value_heads=2, **sizes))
    return wb.profile(model, (torch.randint(500, (2, 16)),), end_to_end=False, store=store)


def one_visit(browser: Any, address: str, times_ms: dict[str, list[float]]) -> None:
    page = driving.watched_page(browser)
    page.goto(address)
    driving.settle(page)

    def timed(title: str, selector: str, kind: str = "click", **options: Any) -> None:
        times_ms[title].append(page.evaluate(_TIMED, [selector, kind, options]))

    timed("open the Graphs tab", "[role=tab]", text="Graphs")
    driving.settle(page)
    (stage := page.locator(".wb-drawing-stage")).focus()
    for name in (f"×{LAYERS}", "layers.0", "self_attn"):
        timed("unfold or fold a group", f"[role=treeitem][aria-label$='{name}'] .wb-drawn-toggle")
    for name in ("self_attn", "layers.0"):
        timed("unfold or fold a group", f"[role=treeitem][aria-label$='{name}'] .wb-drawn-toggle")
    timed("unfold all", ".wb-drawing button", text="Unfold all")
    timed("fold a group, with all unfolded", "[aria-label='layers.0'] .wb-drawn-toggle")
    stage.focus()
    for _ in range(MOVES):
        timed("pan, with all unfolded", ".wb-drawing-stage", "wheel", deltaY=120)
    for delta in [50] * 10 + [-50] * 10:
        timed("zoom, with all unfolded", ".wb-drawing-stage", "wheel", deltaY=delta, ctrlKey=True)
    assert page.problems == []
    page.context.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as name, driving.chromium() as browser:
        run = profiled(Path(name))
        print(f"{len(run.nodes):,} nodes and {len(run.edges):,} edges")
        address = run.to_html(Path(name) / "report.html").as_uri()
        times_ms: dict[str, list[float]] = defaultdict(list)
        for _ in range(LOADS):
            one_visit(browser, address, times_ms)
        for title, each in times_ms.items():
            print(f"{title}: median {statistics.median(each):.0f} ms, worst {max(each):.0f} ms")


if __name__ == "__main__":
    main()
