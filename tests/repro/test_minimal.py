import pytest
import torch
from torch.nn import functional

import workbench as wb
from tests.bisection import faulty
from tests.models import profile
from tests.repro.elsewhere import endings_of

DIFFERS = "The results differ from eager's"


def step(x):
    y = torch.tanh(x.abs().sqrt())
    return y * 3 + x.cos()


def with_dropout(x):
    return functional.dropout(x.cos(), 0.5)


def searched(backend, fn=step, x=None, **options):
    x = torch.randn(16, 8, requires_grad=True) if x is None else x
    return profile(fn, x, backends={"mine": backend}, end_to_end=False, **options)


def test_scripts_of_just_the_faulty_nodes_fail_without_the_workbench_and_pass_with_a_sound_backend(tmp_path):
    cases = [
        (searched(faulty.slightly_wrong_tanh), DIFFERS),
        (searched(faulty.wrong_tanh_gradient, dynamic=True), DIFFERS),
        (searched(faulty.wrong_fused_multiply_add), DIFFERS),
        (searched(faulty.unscaled_dropout, with_dropout), DIFFERS),
        (searched(faulty.refuses_tanh), "no lowering for tanh"),
        (searched(faulty.fails_in_tanhs_backward), "no kernel for the gradient"),
    ]
    scripts = [
        wb.load(run.id).write_repro("g0.s0", "mine", tmp_path / f"{number}.py", minimal=True)
        for number, (run, _) in enumerate(cases)
    ]
    own = profile(torch.compile(step, backend=faulty.wrong_tanh), torch.randn(4), backends=("eager",))
    scripts.append(own.write_repro("g0.s0", "your backend wrong_tanh", tmp_path / "own.py", minimal=True))
    outlier = searched(faulty.wrong_for_large_values, x=torch.tensor([1.0] * 99 + [1e6]))
    scripts.append(outlier.write_repro("g0.s0", "mine", tmp_path / "real.py", minimal=True, inputs=True))
    assert not any(".cos()" in text or "x.abs()" in text for text in (s.read_text() for s in scripts))
    sound = [script.with_name(f"sound_{script.name}") for script in scripts[:4]]
    for script, copy in zip(scripts, sound, strict=False):
        copy.write_text(script.read_text().replace("subgraph, backend=", "subgraph, backend='eager' or "))
    expected = [text for _, text in cases] + [DIFFERS] * 2 + ["passed"] * len(sound)
    for text, ending in zip(expected, endings_of(*scripts, *sound), strict=True):
        assert text in ending


def test_asking_for_a_fault_that_wasnt_found_says_which_were(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"found some in 'g0\.s0' under 'mine'"):
        searched(faulty.wrong_tanh).write_repro("g0.s0", "other", tmp_path / "a.py", minimal=True)
    with pytest.raises(wb.WorkbenchError, match="Leave out minimal=True"):
        searched("eager").write_repro("g0.s0", "mine", tmp_path / "a.py", minimal=True)
