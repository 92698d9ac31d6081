import re
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.models import Tower, distorting, profile
from tests.stored import stored_run
from tests.traces import imported, kernel, launch, span, step
from workbench.analysis.conclusions import conclusions
from workbench.views import terminal

SUBGRAPHS = [
    {"subgraph": name, "label": label, "measured_as": first, "calls": 1, "backward_calls": 0}
    for name, label, first in [("s0", "stem", "s0"), ("s1", "h.0", "s1"), ("s2", "h.1", "s1")]
]
EAGER_US = {"s0": 2000, "s1": 4000, "s2": 4000}
UNJUDGED = {"status": "skipped", "ratio": None, "verdict": None, "check": None}
SKIPPED, UNTIMED = {**UNJUDGED, "median_us": None}, {**UNJUDGED, "step_us": None, "parts_us": None}


def judged(backend, ratio, verdict):
    spread = 0 if verdict == "baseline" else 0.2 if verdict == "unclear" else 0.05
    check = "reference" if backend == "eager" else "elementwise"
    ratios = {"ratio": ratio, "ratio_low": ratio - spread, "ratio_high": ratio + spread}
    return {"backend": backend, "status": "ok", "verdict": verdict, "check": check, **ratios}


@pytest.fixture
def said(store):
    """Eager takes 10 ms. `whole` changes rows of `totals` by backend, and `parts` those of `timings`."""

    def sentences(rivals, whole=None, parts=None, meta=None, basis="step", **tables):
        backends = [judged("eager", 1, "baseline"), *(judged(name, *how) for name, how in rivals.items())]
        totals = [
            {
                **row,
                "basis": basis,
                "parts_us": 1e4 * row["ratio"],
                "compile_s": 0 if row["ratio"] == 1 else 2,
            }
            | {"step_us": None if basis == "parts" else 1e4 * row["ratio"]}
            | (whole or {}).get(row["backend"], {})
            for row in backends
        ]
        timings = [
            {**row, "subgraph": name, "phase": "forward", "median_us": time_us * row["ratio"]}
            | (parts or {}).get((row["backend"], name), {})
            for name, time_us in EAGER_US.items()
            for row in backends
        ]
        graphs = [{"graph": "g0"}]
        run = stored_run(
            store, meta, graphs=graphs, subgraphs=SUBGRAPHS, totals=totals, timings=timings, **tables
        )
        return {found.topic: found.text for found in conclusions(run)}

    return sentences


def test_the_fastest_backend_is_recommended_with_its_gain_and_equal_blocks_count_together(said):
    text = said({"quick": (0.8, "faster"), "inductor": (0.5, "faster")})
    assert "10.0 ms under eager; the 2 subgraphs like h.0 take 80%" in text["Time"]
    assert text["Backend"].startswith("Use inductor: it is 2.00× as fast as eager")
    assert "saves 5.00 ms a step, which repays 2.00 s of compiling after 400 steps" in text["Backend"]
    assert text["Results"] == "The results of quick and inductor agree with eager's."
    assert "torch.compile" in text["Next"]


@pytest.mark.parametrize("how", [(0.9, "unclear"), (0.99, "same"), (1.5, "slower")])
def test_a_backend_that_is_not_clearly_faster_is_not_recommended(said, how):
    text = said({"new": how})
    assert text["Backend"].startswith("Stay with eager: new") and "new" not in text["Next"]


def test_a_backend_that_is_wrong_in_one_subgraph_is_not_recommended_though_its_whole_step_passes(said):
    text = said(
        {"bad": (0.2, "faster"), "good": (0.8, "faster")}, parts={("bad", "s2"): {"status": "mismatch"}}
    )
    assert text["Backend"].startswith("Use good")
    assert text["Results"].startswith("bad gives wrong results in s2 (h.1); the results of good agree")
    assert "run.write_repro('s2', 'bad'," in text["Next"]


@pytest.mark.parametrize("check", ["unchecked", "partial"])
def test_an_unchecked_backend_is_named_only_with_that_said_and_only_if_no_checked_one_is_faster(said, check):
    parts = {("risky", "s2"): {"check": check}}
    text = said({"risky": (0.2, "faster")}, parts=parts)
    assert re.match(r"Consider risky: .*, but its results .*checked\.$", text["Backend"])
    assert "agree" not in text["Results"] and text["Next"].startswith("Check the results of risky")
    assert said({"risky": (0.2, "faster"), "good": (0.8, "faster")}, parts=parts)["Backend"].startswith(
        "Use good"
    )


def test_figures_from_the_parts_are_called_an_estimate(said):
    text = said({"new": (0.5, "faster")}, basis="parts")
    assert all("an estimate from the parts" in text[topic] for topic in ("Time", "Backend"))
    assert "end_to_end=True" in text["Next"]


def test_without_a_baseline_there_is_no_recommendation(said):
    text = said({"new": (0.5, "faster")}, whole={"eager": {**UNTIMED, "status": "oom"}})
    assert "eager ran out of memory, while new ran the step" in text["Backend"]


def test_a_run_that_is_being_measured_says_what_is_known_so_far(said):
    rivals, meta = {"new": (0.5, "faster")}, {"status": "incomplete"}
    whole = {"new": UNTIMED, "eager": {"parts_us": None}}
    text = said(rivals, whole, {(backend, "s0"): SKIPPED for backend in ("eager", "new")}, meta)
    assert re.search(r"10.0 ms under eager.*8.00 ms.*2 of 3 subgraphs timed so far", text["Time"])
    assert text["Backend"].startswith(
        "So far, on 2 of 3 subgraphs and as an estimate from the parts, new is 2.00×"
    )
    assert text["Results"].endswith("on 2 of 3 subgraphs so far.")
    text = said(
        rivals, whole, {(backend, name): SKIPPED for backend in ("eager", "new") for name in EAGER_US}, meta
    )
    assert text["Time"] == "A step takes 10.0 ms under eager."
    assert text["Backend"] == "The first verdict on new is still to come." and "Results" not in text


def test_eagers_step_time_is_used_even_while_its_row_is_skipped(said):
    parts = {(backend, name): SKIPPED for backend in ("eager", "new") for name in EAGER_US}
    whole = {"new": UNTIMED, "eager": {**UNTIMED, "step_us": 7000}}
    text = said({"new": (0.5, "faster")}, whole, parts, {"status": "incomplete"})
    assert text["Time"] == "A step takes 7.00 ms under eager."


@pytest.mark.parametrize(
    ("cost_us", "expected"),
    [(3000, "Shorten the wait for data (3.00 ms per step): add"), (1000, "Run the step under new")],
)
def test_the_next_step_is_whichever_saves_more(said, cost_us, expected):
    finding = {
        "code": "data-loading",
        "severity": "warning",
        "message": "Slow.",
        "fix": "Add workers.",
        "cost_us": cost_us,
    }
    assert said({"new": (0.8, "faster")}, findings=[finding])["Next"].startswith(expected)


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("eager", r"Use new: in replay.* about 5.00 ms \(25%\) of a real step"),
        ("new", "Stay with new, which the job uses"),
        ("slow", r"Use new: .* about 6.67 ms \(33%\)"),
        ("absent", "The gain for the real step is unknown"),
    ],
)
def test_a_job_is_compared_with_its_own_backend(said, own, expected):
    times = {"data_us": 10_000, "forward_us": 10_000, "backward_us": 0, "optimizer_us": 0, "compile_us": 0}
    observed = [{"step": 1, "wall_us": 20_000, "other_us": 0, "profiled": False, **times}]
    text = said(
        {"new": (0.5, "faster"), "slow": (1.5, "slower")}, meta={"job": {"backend": own}}, observed=observed
    )
    assert text["Time"].startswith("A real step takes 20.0 ms, with 50% in loading data and 50% in forward")
    assert re.match(expected, text["Backend"])


def test_the_peak_is_told_by_what_is_alive_at_it(said):
    events = [
        (0, 256, "parameters"),
        (1, 512, "temporaries"),
        (1, -512, "temporaries"),
        (2, 768, "activations"),
    ]
    memory = [
        {"backend": "eager", "source": "measured", "device": "cpu", "allocation": number, "size_bytes": size}
        | {"category": category, "allocated_bytes": level}
        for (number, size, category), level in zip(events, (256, 768, 256, 1024), strict=True)
    ]
    text = said({"new": (0.5, "faster")}, whole={"new": {"peak_bytes": 512}}, memory=memory)
    assert text["Memory"] == (
        "The peak is 1.00 KiB under eager, of which 75% is activations and 25% parameters; "
        "it is 512 B under new."
    )


def test_a_trace_names_the_kernel_that_takes_most_of_the_gpus_time(tmp_path):
    events = [step(1, 0, 100), span("aten::mm", 0, 90), launch(1, 1), launch(3, 2)]
    run = imported(tmp_path, [*events, kernel("gemm", 10, 30, 1), kernel("add", 50, 10, 2)])
    assert conclusions(run)[0].text == (
        "A step takes 100 µs, with the GPU busy for 40% of the time; "
        "gemm takes the most, 75% of the GPU's work."
    )


def test_a_step_has_the_gpus_time_too_if_the_host_runs_ahead(tmp_path):
    host = [step(1, 0, 100), launch(1, 1), step(2, 100, 100), launch(101, 2)]
    run = imported(tmp_path, [*host, kernel("gemm", 2, 148, 1), kernel("gemm", 150, 150, 2)])
    for text in (conclusions(run)[0].text, run.meta["headline"]):
        assert text.startswith("A step takes 150 µs on the GPU and 100 µs on the host")


def test_a_really_wrong_backend_is_told_in_the_terminal_and_in_the_static_summary():
    run = profile(
        Tower(1), torch.randn(2, 4), backends={"eager": None, "off": distorting(lambda out: out + 1)}
    )
    for text in (terminal.summary_text(run), run._repr_html_()):
        assert 0 < text.index("Stay with eager: off gives wrong results.") < text.index("Verdict")


@pytest.mark.parametrize(
    "manifest", sorted((Path(__file__).parents[1] / "record").glob("format_*/*/manifest.json"))
)
def test_stored_runs_of_every_format_have_single_sentences_with_evidence(manifest):
    found = conclusions(wb.Run(manifest.parent))
    assert 1 < len(found) <= 5
    for sentence in found:
        assert (
            sentence.evidence
            and sentence.text.endswith(".")
            and not re.search(r"\. [A-Z]|None|nan", sentence.text)
        )
