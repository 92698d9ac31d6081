import copy
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import workbench as wb
from tests.exact_clock import Costed, use_exact_clock
from tests.models import allocated_peak_bytes
from workbench.errors import OptionError
from workbench.tuning import plain_loops, trial_host, tuner, worker
from workbench.tuning.choices import DEFAULT, CompilerChoice, Compilers

QUICK = {"trace": False, "memory": False}


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(tuner, "_LONGEST_CONFIRMATION_S", 0)
    monkeypatch.setattr(tuner, "_TRIAL_SHARE", 0)


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(trial_host, "Worker", None)


@pytest.fixture
def never_hopeless(monkeypatch):
    monkeypatch.setattr(tuner, "_HOPELESS", 1e9)
    monkeypatch.setattr(tuner, "_HOPELESS_FOR_MEMORY", 1e9)


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).relu().square()))


def tower(width=8, depth=4, dropout=0.0):
    return nn.Sequential(*(Block(width, dropout) for _ in range(depth)))


def ticking(fn):
    """An eager call takes 100 µs on the exact clock, and a compiled one what its backend says."""

    def tick():
        Costed.now_ns += 100_000

    def step(x):
        if not torch.compiler.is_compiling():
            tick()
        return fn(x)

    return step


def costing(time_us):
    return Costed(0, 0, time_us)


def optimize_of(run, **names):
    exec(wb.load(run.id).recipe, names)
    return names["optimize"]


def test_the_fastest_right_candidate_becomes_the_recipe_and_the_others_say_why_not(
    monkeypatch, in_this_process
):
    use_exact_clock(monkeypatch)

    def wrong(graph, inputs):
        return lambda *values: [2 * output for output in costing(1)(graph, inputs)(*values)]

    def failing(graph, inputs):
        raise ValueError("not today")

    def fast(graph, inputs):
        return costing(50)(graph, inputs)

    backends = {
        "slow": costing(80),
        "wrong": wrong,
        "fast": fast,
        "hopeless": costing(900),
        "failing": failing,
    }
    run = wb.tune(ticking(torch.sin), (x := torch.randn(3, 5),), backends=backends, **QUICK)
    rows = run.totals.set_index("backend")
    assert rows["status"].tolist() == ["ok", "ok", "mismatch", "ok", "skipped", "failed"]
    assert rows["ratio"].dropna().tolist() == pytest.approx([1, 0.8, 0.5])
    assert rows["dropped"].isna().tolist() == [False, False, False, True, False, False]
    assert rows.loc["slow", "dropped"] == "it is slower than fast"
    assert rows.loc["hopeless", "dropped"] == "a call took 900 µs, so it wasn't measured further"
    assert run.meta["tune"]["is_confirmed"] and "error" not in set(run.findings["severity"])
    comment = " ".join(run.recipe.replace("#", " ").split())
    for claim in ("2.00x as fast", "a step of 100 µs becomes 50.0 µs", "float32[3, 5]", torch.__version__):
        assert claim in comment
    torch.testing.assert_close(optimize_of(run, fast=fast)(torch.sin)(x), x.sin())


def test_if_nothing_is_faster_the_recipe_says_so(monkeypatch, in_this_process):
    use_exact_clock(monkeypatch)
    run = wb.tune(fn := ticking(torch.sin), (torch.randn(3),), backends={"same": costing(99)}, **QUICK)
    assert run.recipe.startswith("# Nothing beats the code as it stands") and optimize_of(run)(fn) is fn


def test_a_change_that_gains_nothing_on_one_block_is_never_compiled_whole(monkeypatch, in_this_process):
    use_exact_clock(monkeypatch)
    monkeypatch.setattr(tuner, "_WORTH_SCREENING_S", 0)
    first, slower, faster = Costed(20, 0, 1), Costed(21, 0, 1), Costed(10, 0, 1)
    backends = {"first": first, "slower": slower, "faster": faster}
    with torch.no_grad():
        run = wb.tune(ticking(tower()), (torch.randn(3, 8),), backends=backends, **QUICK)
    assert {blocks for blocks, _ in slower.compiled} == {1}
    assert "as long as first" in run.totals.set_index("backend").loc["slower", "dropped"]
    assert run.meta["tune"]["winner"] == "faster"


def test_a_function_that_steps_an_optimizer_gets_a_plan_for_its_model(in_this_process, never_hopeless):
    model, x = tower(16, 6), torch.randn(1024, 16)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(x)
    resident_bytes = x.nbytes + 3 * sum(p.nbytes for p in model.parameters())
    limit = int(0.6 * (resident_bytes + allocated_peak_bytes(lambda: step(x))))
    planned = optimize_of(wb.tune(step, (x,), memory_limit=limit, backends=(), **QUICK))(step)
    assert resident_bytes + allocated_peak_bytes(lambda: planned(x)) <= limit


def test_a_recipe_keeps_to_a_memory_limit_by_torchs_own_events(in_this_process, never_hopeless):
    model, x = tower(16, 6), torch.randn(1024, 16)
    before, resident_bytes = (
        copy.deepcopy(model.state_dict()),
        sum(t.nbytes for t in (x, *model.parameters())),
    )

    def peak_bytes(fn):
        return resident_bytes + allocated_peak_bytes(lambda: fn(x).sum().backward())

    limit = int(0.6 * peak_bytes(copy.deepcopy(model)))
    run = wb.tune(model, (x,), loss=torch.sum, memory_limit=limit, backends=(), **QUICK)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters()) and "forward" not in vars(model[0])
    assert peak_bytes(optimize_of(run)(model)) <= limit


def test_a_limit_that_nothing_meets_is_an_error_with_the_figures(in_this_process, never_hopeless):
    model, x = tower(16, 2), torch.randn(1024, 16)
    with pytest.raises(OptionError, match=r"limit of 1000 B: .* alone take 80.\d KiB"):
        wb.tune(model, (x,), memory_limit=1000, backends=())
    with pytest.raises(OptionError, match=r"limit of 100 KiB. The lowest peak is [\d.,]+ [KM]iB"):
        wb.tune(model, (x,), memory_limit="100KiB", backends=(), **QUICK)
    stored = wb.load(wb.runs()["id"][0])
    assert "limit-not-met" in set(stored.findings["code"]) and stored.totals["dropped"].notna().all()
    assert stored.recipe is None


def test_the_error_of_autocast_is_measured_even_if_it_draws_other_masks(in_this_process, never_hopeless):
    model = tower(32, 1)

    def step(x):
        torch.rand(int(torch.is_autocast_enabled("cpu")) if torch.get_num_threads() else 0)
        return nn.functional.dropout(model(x), 0.5)

    x = torch.randn(256, 32)
    with torch.no_grad():
        run = wb.tune(step, (x,), max_error=1e-6, backends=(), **QUICK)
        error = (torch.autocast("cpu")(model)(x) - model(x)).norm() / model(x).norm()
    row = run.totals.iloc[1]
    assert row["check"] == "statistical" and row["relative_error"] == pytest.approx(error.item(), rel=0.01)
    assert "above max_error=1e-06" in row["dropped"]


def test_a_method_of_a_module_that_cannot_be_copied_is_compiled(in_this_process, never_hopeless):
    model, backend = Block(8), costing(0)
    model.lock = threading.Lock()
    run = wb.tune(model.forward, (torch.randn(3, 8),), backends={"mine": backend}, **QUICK)
    assert set(run.totals["status"]) == {"ok"} and backend.compiled


def test_a_model_that_is_reached_through_a_helper_or_an_object_is_never_half_changed(
    in_this_process, never_hopeless
):
    model = nn.Conv2d(4, 4, 3).eval()
    holder = {"model": model}

    def flattened(x):
        return model(x).view(-1)  # This fails with channels-last.

    def step_with(helper):
        return lambda x: model.training or helper(x)

    for helper, error in ((flattened, "view size"), (lambda x: holder["model"](x), "in another way")):
        run = wb.tune(step_with(helper), (torch.randn(2, 4, 8, 8),), backends=(), backward=False, **QUICK)
        assert error in run.totals["error"][1]


def test_a_candidate_whose_results_cannot_be_checked_never_wins(monkeypatch, in_this_process):
    use_exact_clock(monkeypatch)
    batches = (torch.full((3,), float(n)) for n in range(10**6))
    step = ticking(torch.sin)
    run = wb.tune(lambda: step(next(batches)), backends={"fast": costing(1)}, **QUICK)
    assert run.meta["tune"]["winner"] == "as it stands" and "state-changed" in set(run.findings["code"])


@pytest.mark.slow
def test_the_worker_gets_a_scripts_classes_as_they_are_compiled(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch, workbench as wb\n"
        "from torch.nn import functional as F\n"
        "class Block(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return F.relu(x)\n"
        "model = torch.nn.Sequential(Block(), Block())\n"
        "model[0].compile(backend='eager')\n"
        "step = torch.compile(lambda x: model(x), backend='eager')\n"
        "for fn in (model, step):\n"
        "    wb.tune(fn, (torch.ones(2),), backends=['aot_eager'], budget_s=60, trace=False)\n"
    )
    subprocess.run([sys.executable, script], check=True, capture_output=True, timeout=300)
    for run in map(wb.load, wb.runs()["id"]):
        assert run.totals["compile_s"][0] > 0 and "no-worker" not in set(run.findings["code"])
        assert "failed" not in set(run.totals["status"])


def test_a_spent_budget_skips_the_candidates(in_this_process):
    run = wb.tune(tower().eval(), (torch.randn(3, 8),), budget_s=0, **QUICK)
    assert set(run.totals["status"][1:]) == {"skipped"} and "budget-spent" in set(run.findings["code"])
    assert "all under torch.no_grad()" in " ".join(run.recipe.replace("#", " ").split())


def test_an_interrupt_returns_the_best_so_far(monkeypatch, in_this_process):
    use_exact_clock(monkeypatch)
    backends = {"fast": costing(50), "stop": lambda graph, inputs: os.kill(os.getpid(), signal.SIGINT)}
    run = wb.tune(ticking(torch.sin), (torch.randn(3),), backends=backends, **QUICK)
    assert (run.meta["status"], run.meta["tune"]["winner"]) == ("incomplete", "fast")
    assert "before it could confirm" in run.recipe and "unconfirmed" in set(run.findings["code"])


def test_a_function_that_cannot_be_pickled_is_tuned_here():
    lock = threading.Lock()
    run = wb.tune(lambda x: x.sin() if lock else x, (torch.randn(3),), backends=(), **QUICK)
    assert "can't be pickled" in run.findings.query("code == 'no-worker'")["message"].item()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": "speed"}, "Unknown goal"),
        ({"memory_limit": "lots"}, "memory_limit must be"),
        ({"max_error": -1}, "max_error must be"),
        ({"budget_s": None}, "budget_s must be"),
        ({"split": "graph"}, "tune takes no split"),
        ({"backends": {"a": wb.variant(autocast=True)}}, "chooses the settings itself"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        wb.tune(torch.sin, (torch.ones(1),), **options)


@pytest.mark.slow
def test_the_search_survives_a_crash_and_a_hang_and_leaves_no_process(monkeypatch, never_hopeless):
    monkeypatch.setattr(worker, "_LOOK_S", 1.0)
    monkeypatch.setattr(worker, "_MOST_IDLE_LOOKS", 5)
    torch._dynamo.register_backend(lambda graph, inputs: graph.forward, name="registered_here")
    monkeypatch.setitem(backends := {}, "crash", lambda graph, inputs: os._exit(3))
    backends |= {"hang": lambda graph, inputs: time.sleep(600), "fine": "registered_here"}
    children = set(psutil.Process().children())
    run = wb.tune(Block(8), (torch.randn(3, 8),), backends=backends)
    rows = run.totals.set_index("backend")
    assert rows["status"].tolist() == ["ok", "failed", "failed", "ok"] and run.findings.empty
    assert "exit status 3" in rows.loc["crash", "error"] and "it hung" in rows.loc["hang", "error"]
    assert "as it stands" in set(run.events["backend"]) & set(run.memory["backend"])
    assert set(psutil.Process().children()) <= children


@pytest.mark.slow
def test_a_compile_that_never_ends_is_stopped_within_the_budget(never_hopeless):
    def endless(graph, inputs):
        while True:
            pass

    run = wb.tune(torch.sin, (torch.randn(3),), backends={"endless": endless}, budget_s=30, **QUICK)
    assert "budget_s" in run.totals["error"][1] and run.meta["status"] == "complete"


@pytest.mark.slow
def test_on_the_cpu_each_finalist_is_confirmed_in_a_process_of_its_own(tmp_path, monkeypatch, never_hopeless):
    monkeypatch.setattr(plain_loops, "_MOST_DEPARTURE", 1e9)
    model, folder = Block(64), str(tmp_path)

    def step(x):
        if not torch.compiler.is_compiling():
            Path(folder, f"process {os.getpid()}").touch()
        return model(x)

    taken, replace_times = [], plain_loops.replace_times
    monkeypatch.setattr(
        plain_loops, "replace_times", lambda *both: taken.append(both[1]) or replace_times(*both)
    )
    compiler = CompilerChoice(DEFAULT, "backend='eager'")
    monkeypatch.setattr(tuner.Tuner, "_compilers", lambda self: Compilers([compiler]))
    run = wb.tune(step, (torch.randn(2048, 64),), **QUICK)
    rows, (rounds,) = run.totals.set_index("backend"), taken
    assert len(list(tmp_path.glob("process *"))) == 5  # This one, the worker, and the baseline's three.
    assert rounds.times_us.keys() >= {"as it stands", DEFAULT}
    for label, times in rounds.times_us.items():
        assert rows.loc[label, "step_us"] == statistics.median(times["step"])


@pytest.mark.slow
def test_a_copy_that_gives_other_results_is_not_used(monkeypatch):
    monkeypatch.setattr(torch, "a_users_scale", 2.0, raising=False)
    run = wb.tune(lambda x: x * getattr(torch, "a_users_scale", 1.0), (torch.ones(3),), backends=(), **QUICK)
    assert "other results" in run.findings.query("code == 'no-worker'")["message"].item()


@pytest.mark.cuda
def test_a_training_step_is_tuned_on_a_gpu():
    model, x = tower(256).cuda(), torch.randn(4096, 256, device="cuda")
    run = wb.tune(model, (x,), max_error=0.05, budget_s=120)
    assert run.meta["tune"]["is_confirmed"] and "no-worker" not in set(run.findings["code"])
    assert run.totals.set_index("backend").loc["torch.compile", "status"] == "ok"
    expected = model(x)
    assert (optimize_of(run)(model)(x) - expected).norm() <= 0.05 * expected.norm()
