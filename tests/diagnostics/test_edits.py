"""The edit that a finding shows is applied to the source, and must remove the cause."""

import itertools
import linecache
import runpy
import textwrap

import pytest
import torch

from tests.dynamo.helpers import watched
from tests.models import finding

HEADER = "import logging, time, torch\nlog = logging.getLogger('edits')\n"


def patched(source, fix):
    """Applies the diff as a reader would: it finds the old lines, whatever their indentation."""
    lines = source.split("\n")
    for hunk in fix.partition("\n")[2].split("\n  ...\n"):
        old, new = ([line[2:] for line in hunk.split("\n") if line[0] != sign] for sign in "+-")
        (start,) = (
            n
            for n in range(len(lines))
            if [line.strip() for line in lines[n : n + len(old)]] == [line.strip() for line in old]
        )
        indentation = lines[start].removesuffix(old[0])
        lines[start : start + len(old)] = [indentation + line for line in new]
    return "\n".join(lines)


@pytest.fixture
def script(tmp_path):
    paths = (tmp_path / f"script{n}.py" for n in itertools.count())

    def run(source):
        (path := next(paths)).write_text(source)
        linecache.checkcache()
        with watched() as tables:
            names = runpy.run_path(str(path))
        return tables, names["result"]

    return run


def compiled(body, before=""):
    function = textwrap.indent(body, "    ")
    call = "result = torch.compile(f, backend='eager')(torch.arange(4.0) - 1)"
    return f"{HEADER}{before}def f(x):\n{function}\n{call}\n"


@pytest.mark.parametrize(
    ("cause", "body"),
    [
        ("item", "é = 'é'; pass\nreturn len('éé') * (x + 1).sum().item() * x.max().item() * x"),
        ("item", "scale = float(x.sum() / 2)\nreturn x * scale"),
        ("item", "if x.sum().item() > 0:\n    x = x + 1\nreturn x"),
        ("branch", "return x + 1 if x.sum() > 0 else x - 1"),
        ("branch", "if not x.sum() > 0:\n    y = x + 1\nelse:\n    y = x - 1\nreturn y"),
        ("branch", "y = x + 0\nif x.sum() > 0:\n    y *= 2 + 1\nreturn y"),
        ("branch", "if x.sum() > 0:\n    return x + 1\nreturn x - 1"),
        ("branch", "if x.isnan().any() or x.isinf().any():\n    raise ValueError\nreturn x * 2"),
        ("data-shape", "return x[x > 0].sum()"),
        ("data-shape", "return 1 / x[x > 0].mean()"),
        ("print", "print(\n    x + 1,\n)\nreturn x * 2"),
        ("logging", "for _ in range(2):\n    log.debug('here')\nreturn x * 2"),
        ("explicit", "x = x + 1\ntorch._dynamo.graph_break()\nreturn x * 2"),
        ("explicit", "if x.dim():\n    torch._dynamo.graph_break()\nreturn x * 2"),
    ],
)
def test_the_edit_of_a_break_removes_it_and_keeps_the_result(script, cause, body):
    before, expected = script(source := compiled(body))
    assert set(before.breaks.cause) == {cause}
    fix = finding(before, "graph-break").fix
    assert "untried" in fix

    after, result = script(patched(source, fix))
    assert (len(after.breaks), len(after.graphs)) == (0, 1)
    torch.testing.assert_close(result, expected)


def test_a_disabled_function_loses_its_decorator(script):
    source = compiled("return g(x.sin())", "@torch.compiler.disable\ndef g(x):\n    return x.cos()\n")
    after, _ = script(patched(source, finding(script(source)[0], "graph-break").fix))
    assert (len(after.breaks), len(after.graphs)) == (0, 1)


def test_a_call_that_cant_be_traced_becomes_a_parameter(script):
    source = compiled("return x * (time.process_time() >= 0)")
    edited = patched(source, finding(script(source)[0], "graph-break").fix)
    after, _ = script(edited.replace(" - 1)", " - 1, time.process_time())"))
    assert (len(after.breaks), len(after.graphs)) == (0, 1)


@pytest.mark.parametrize(
    "body",
    [
        "n = x.sum().item()\nreturn x + 1 if n > 0 else x",
        "return x[: x.argmax().item()] * 2",
        "while x.sum() > 0:\n    x = x - 1\nreturn x",
        "if x.dim() == 0:\n    x = x + 2\nelif x.sum() > 0:\n    x = x + 1\nreturn x",
        "mask = x > 0\nreturn x.repeat(4, 1)[mask].mean()",
        "if x.sum():\n    x = x + 1\nreturn x",
        "if x.sum() > 0:\n    x = x[:2]\nreturn x * 2",
        "if x.std() > 0:\n    x = x / x.std()\nreturn x",
        "k = x.argmax().item()\nn = k + 1\nreturn torch.zeros(n) + 1",
        "y = x + 1; print(y)\nreturn y * 2",
    ],
)
def test_no_edit_is_shown_that_would_only_move_the_break_or_spoil_the_code(script, body):
    assert "\n" not in finding(script(compiled(body))[0], "graph-break").fix


@pytest.mark.parametrize(
    ("cause", "dynamic", "values", "call"),
    [
        ("shape", False, "[torch.ones(4, n) for n in (2, 3, 5)]", "g(v, 1).sum()"),
        ("equal-sizes", True, "[torch.ones(3, 3), torch.ones(3, 4)]", "g(x=v, rate=1)"),
        ("dtype", None, "[torch.ones(2), torch.ones(2).double()]", "g(v + 1, 1)"),
        ("strides", None, "[torch.ones(2, 3), torch.ones(3, 2).t().detach()]", "g(v, 1)"),
        ("requires-grad", None, "[torch.ones(2), torch.ones(2, requires_grad=True)]", "g(v, 1)"),
        ("python-value", False, "[0.5, 0.25]", "torch.sum(g(torch.ones(2), v / 2))"),
        ("dtype", None, "[torch.ones(2).long(), torch.ones(2) / 2]", "g(v, 1)"),
        ("view", True, "[torch.ones(s).view(-1) for s in ((2, 3), (2, 3, 4), (7,))]", "g(v, 1)"),
    ],
)
def test_the_edit_of_a_call_stops_its_recompiles(script, cause, dynamic, values, call):
    source = (
        f"{HEADER}def f(x, rate):\n    return x * rate\n"
        f"g = torch.compile(f, backend='eager', dynamic={dynamic})\n"
        f"for v in {values}:\n    result = {call}\n"
    )
    before, expected = script(source)
    assert set(before.recompiles.cause) == {cause}
    after, result = script(patched(source, finding(before, "recompile").fix))
    assert (result.tolist(), result.requires_grad) == (expected.tolist(), expected.requires_grad)
    assert after.recompiles.empty and len(after.graphs) == 1


COUNTER = """
class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 2

    def forward(self, x):
        self.steps += 1
        return x * self.steps

model = torch.compile(Counting(), backend='eager')
result = sum(model(torch.ones(2)) for _ in range(2))
"""
SCHEDULED = """
result = torch.nn.Parameter(torch.ones(2))
result.grad = torch.ones(2)
optimizer = torch.optim.{}
schedule = torch.optim.lr_scheduler.{}
update = torch.compile(lambda: optimizer.step(), backend='eager', dynamic=False)
for _ in range(2):
    update()
    schedule.step()
"""
GENERATES = """
import transformers as hf
sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).eval()
result = model.generate(torch.ones(1, 3, dtype=torch.long), min_new_tokens=3, max_new_tokens=3)
"""


@pytest.mark.parametrize(
    ("source", "argument"),
    [
        (COUNTER, "steps"),
        (SCHEDULED.format("Adagrad([result], lr=0.5)", "ExponentialLR(optimizer, 0.5)"), "lr"),
        (
            SCHEDULED.format("Adam([result], torch.tensor(0.1))", "OneCycleLR(optimizer, 1, 9)"),
            "betas",
        ),
        pytest.param(GENERATES, "keys", marks=pytest.mark.slow),
    ],
    ids=["counter", "rate", "momentum", "cache"],
)
def test_the_edit_of_the_setup_stops_the_recompiles_for_that_value(script, source, argument):
    before, _ = script(source := HEADER + source)
    assert before.recompiles.argument.str.contains(argument).any()
    (fix,) = (fix for fix in before.findings.fix if "\n" in fix)
    after, _ = script(patched(source, fix))
    assert not after.recompiles.argument.str.contains(argument).any()


def test_a_number_that_an_operator_takes_as_its_argument_is_not_made_a_tensor(script):
    source = (
        f"{HEADER}def f(x, axis):\n    return x.sum(axis)\ng = torch.compile(f, backend='eager')\n"
        "for n in range(2):\n    result = g(torch.ones(2, 3), n)\n"
    )
    assert "\n" not in finding(script(source)[0], "recompile").fix


def test_the_recompile_after_an_optimizer_has_made_its_state_is_called_normal(script):
    source = HEADER + SCHEDULED.format("SGD([result], 0.1, 0.9)", "ConstantLR(optimizer, 1)")
    tables, _ = script(source)
    assert tables.recompiles.cause.tolist() == ["length"]
    assert finding(tables, "recompile").fix.endswith("one recompile after that is normal.")
