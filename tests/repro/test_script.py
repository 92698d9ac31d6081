import ast
import gc
import runpy
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Checkpointed, Tower, needs_thunder, profile, raising

WITHOUT_WORKBENCH = """
import runpy, sys
sys.modules["workbench"] = None
for script in sys.argv[1:]:
    runpy.run_path(script, run_name="__main__")
"""


def run_elsewhere(*scripts):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_WORKBENCH, *scripts], capture_output=True, text=True, cwd="/"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_autocast(x, weight):
    with torch.autocast("cpu"):
        y = x @ weight
        with torch.no_grad():
            scale = y.abs().max()
    y[0] = 0
    return y / scale


def by_batch(x):
    return x.cos().reshape(x.shape[0] * 2, -1)


def cases():
    leaf = torch.randn(4, 4, requires_grad=True)
    return {
        "plain": (Tower(), [torch.randn(3, 4)], {}),
        "strided": (
            lambda a, b: a.sin() + b,
            [torch.randn(4, 12)[:, 1::3], torch.randn(1, 4).expand(4, 4)],
            {},
        ),
        "autocast": (in_autocast, [torch.randn(4, 4), leaf], {}),
        "dynamic": (by_batch, [torch.randn(3, 4)], {"dynamic": True}),
        "checkpointed": (Checkpointed(), [torch.randn(4, 16)], {"split": "checkpoint"}),
        "indices": (nn.Sequential(nn.Embedding(5, 3), nn.Dropout()), [torch.tensor([0, 4, 2])], {}),
        "in_place": (nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), [leaf], {"split": "module"}),
    }


def write_scripts(folder, backend, names):
    scripts = {}
    for name in names:
        fn, args, options = cases()[name]
        stored = wb.load(profile(fn, *args, backends=(backend,), budget_s=0, **options).id)
        subgraph = "g0.s1" if name in ("plain", "in_place") else "g0.s0"
        scripts[name] = stored.write_repro(subgraph, backend, folder / f"{name}.py")
    return scripts


def test_scripts_of_every_kind_run_where_workbench_cannot_be_imported(tmp_path):
    scripts = write_scripts(tmp_path, "aot_eager", cases())
    assert run_elsewhere(*scripts.values()).count("relative error: outputs 0") == len(scripts)

    texts = {name: script.read_text() for name, script in scripts.items()}
    assert "blocks_0_linear_weight" in texts["plain"]
    assert "with torch.autocast('cpu'" in texts["autocast"]
    assert "dynamic=True" in texts["dynamic"]
    assert "use_reentrant=False" in texts["checkpointed"]
    inputs = runpy.run_path(scripts["strided"])["make_inputs"]()
    assert [(tensor.stride(), tensor.storage_offset()) for tensor in inputs] == [((12, 3), 1), ((0, 1), 0)]


def test_a_script_for_inductor_has_the_autocast_from_around_the_call(tmp_path):
    with torch.autocast("cpu"):
        run = profile(nn.Linear(4, 4), torch.randn(2, 4), backends=("inductor",), budget_s=0)
    script = run.write_repro("g0.s0", "inductor", tmp_path / "repro.py")
    assert "gradients" in run_elsewhere(script)
    names = runpy.run_path(script)
    assert names["step"](names["subgraph"], names["make_inputs"]())[0][0].dtype == torch.bfloat16


@needs_thunder
def test_scripts_for_thunder_include_their_own_loader(tmp_path):
    scripts = [
        *write_scripts(
            tmp_path / "jit", "thunder-no-compile", ["plain", "checkpointed", "autocast"]
        ).values(),
        *write_scripts(tmp_path / "fx", "thunderfx", ["plain", "strided", "dynamic"]).values(),
    ]
    assert run_elsewhere(*scripts).count("relative error") == len(scripts)


def negating(gm):
    return lambda *inputs: [-output for output in gm(*inputs)]


def test_a_script_reproduces_a_wrong_backend_and_fails(tmp_path):
    run = profile(torch.sin, torch.ones(3), backends={"wrong": negating})
    script = run.write_repro("g0.s0", "wrong", tmp_path / "repro.py")
    assert "forward: mismatch" in script.read_text()
    with pytest.raises(SystemExit, match="differ from eager's"):
        runpy.run_path(script, run_name="__main__")


def test_real_inputs_go_in_a_file_beside_it_while_they_are_available(tmp_path):
    x = torch.arange(12.0).view(3, 4)[:, 1::2]
    run = profile(lambda x: x.mul_(2), x, backends=("eager",))
    expected = x.clone()
    x.zero_()

    script = run.write_repro("g0.s0", "eager", tmp_path / "my repro.py", inputs=True)
    (loaded,) = runpy.run_path(script)["make_inputs"]()
    assert (loaded.tolist(), loaded.stride()) == (expected.tolist(), (4, 2))
    with pytest.raises(wb.WorkbenchError, match="a stored run has no tensor values"):
        wb.load(run.id).write_repro("g0.s0", "eager", tmp_path / "late.py", inputs=True)
    assert not (tmp_path / "late.py").exists()


def test_a_run_keeps_no_model_alive_and_says_when_its_weights_are_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.session.live_state._COPIED_BYTES", 0)
    model = Tower()
    run, weight = profile(model, torch.randn(3, 4)), weakref.ref(model.stem.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None
    with pytest.raises(wb.WorkbenchError, match="no longer available"):
        run.write_repro("g0.s0", "eager", tmp_path / "repro.py", inputs=True)


def test_the_store_holds_no_tensor_values():
    run = profile(torch.sin, torch.full((1,), 1234.5), backends=("eager",))
    assert not [path for path in run.path.rglob("*.txt") if "1234" in path.read_text()]


def test_the_users_text_stays_text_in_a_script(tmp_path):
    text = '"""\nraise SystemExit(\'名\') #'
    backends = {text: "aot_eager"}
    run = profile(torch.sin, torch.ones(2), name=text, split=lambda node: text, backends=backends)
    tree = ast.parse(run.write_repro("g0.s0", text, tmp_path / "repro.py").read_text())
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(tree))


def test_what_cannot_be_written_out_is_refused_with_the_cause(tmp_path):
    local = torch.compiler.allow_in_graph(lambda x: x + 1)
    run = profile(lambda x: local(x), torch.ones(2), backends=("eager",))
    with pytest.raises(wb.WorkbenchError, match="a script can't import"):
        run.write_repro("g0.s0", "eager", tmp_path / "repro.py")
    run = profile(torch.sin, torch.ones(2), backends={"closure": raising(ValueError())})
    with pytest.raises(wb.WorkbenchError, match="can't import the backend 'closure'"):
        run.write_repro("g0.s0", "closure", tmp_path / "repro.py")
