"""A recompile's finding says who changes the value, and the edit that it advises removes the recompile."""

import pytest
import torch
from torch import nn, ones
from torch.optim import lr_scheduler

from tests.dynamo.helpers import captured, watched
from tests.models import finding, line_of
from workbench.diagnostics import guard_text, source_usage

SCALE = 1


def compiled(fn, **settings):
    return torch.compile(fn, backend="eager", **settings)


def place(fn, text):
    return f"test_who_changes.py:{line_of(fn, text)} in {fn.__name__}"


def rows(run):
    return (
        run.recompiles[["cause", "argument", "changed_by"]].fillna("").drop_duplicates().to_numpy().tolist()
    )


class Scaled(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return x * self.scale


def test_a_counter_is_traced_to_the_line_of_forward_that_increments_it():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.step = 0

        def reset(self):
            self.step = 0

        def forward(self, x):
            self.step += 1
            self.last = x * self.step
            return self.last

    run = captured(Counting(), (ones(2),), (ones(2),))
    assert rows(run) == [["python-value", "self.step", place(Counting.forward, "+= 1")]]
    assert "The compiled code changes it itself" in finding(run, "recompile").message


def test_an_attribute_is_traced_to_the_loop_that_sets_it_and_not_to_another_objects():
    def train(model, other):
        for scale in (1, 2):
            other.scale = 5
            model.scale = scale
            model(ones(2))

    with watched() as run:
        train(compiled(Scaled()), Scaled())
    assert rows(run) == [["python-value", "self.scale", place(train, "model.scale")]]


def test_an_attribute_is_traced_to_the_only_method_that_sets_it():
    class Annealed(Scaled):
        def set_epoch(self, epoch):
            self.scale = epoch

    model = compiled(Annealed())
    with watched() as run:
        for epoch in (1, 2):
            model.set_epoch(epoch)
            model(ones(2))
    assert rows(run) == [["python-value", "self.scale", place(Annealed.set_epoch, "= epoch")]]


def test_a_global_is_traced_to_the_loop_that_sets_it_and_cured_by_a_tensor(monkeypatch):
    def train(step):
        global SCALE
        for scale in (2, 3):
            SCALE = scale
            step(ones(2))

    monkeypatch.setitem(globals(), "SCALE", 1)
    with watched() as run:
        train(compiled(lambda x: x * SCALE))
    assert rows(run) == [["python-value", "SCALE", place(train, "SCALE = scale")]]
    assert finding(run, "recompile").fix.count("Hold `SCALE` in a tensor") == 1

    monkeypatch.setitem(globals(), "SCALE", ones(()))
    step = compiled(lambda x: x * SCALE)
    with watched() as run:
        for scale in (2, 3):
            SCALE.fill_(scale)
            step(ones(2))
    assert run.recompiles.empty


def test_layers_with_a_value_each_have_nobody_who_changes_it():
    class Layer(nn.Module):
        def __init__(self, position):
            super().__init__()
            self.position = position

        def move(self, position):
            self.position = position

        def forward(self, x, entries):
            return x + entries[self.position]

    class Cured(Layer):
        def forward(self, x, entry):
            return x + entry

    layers, entries = [compiled(Layer(position)) for position in range(2)], [ones(2), ones(2)]
    with watched() as run:
        for layer in layers:
            layer(ones(2), entries)
    assert rows(run) == [["python-value", "self.position", ""]]
    assert "different objects" in finding(run, "recompile").message
    assert "pass the entry itself" in finding(run, "recompile").fix

    layers = [compiled(Cured(position)) for position in range(2)]
    with watched() as run:
        for layer, entry in zip(layers, entries, strict=True):
            layer(ones(2), entry)
    assert run.recompiles.empty


def stepped(optimizer, change):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = ones(2) if parameter.grad is None else parameter.grad
    step = compiled(lambda: optimizer.step())
    with watched() as run:
        for number in range(2):
            step()
            change(number)
    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cycles", [True, False])
def test_a_scheduler_that_cycles_the_momentum_is_named_and_not_answered_with_a_tensor(cycles):
    optimizer = torch.optim.SGD([nn.Parameter(ones(2))], lr=torch.tensor(0.1), momentum=0.9)
    optimizer.state[optimizer.param_groups[0]["params"][0]]["momentum_buffer"] = ones(2)
    scheduler = lr_scheduler.CyclicLR(optimizer, 0.1, 0.5, cycle_momentum=cycles)
    run = stepped(optimizer, lambda _: scheduler.step())
    assert rows(run) == [["python-value", "self.param_groups[0]['momentum']", "CyclicLR"]] * cycles
    assert run.findings.fix.str.contains("cycle_momentum=False").any() == cycles


@pytest.mark.slow
def test_a_tensor_that_the_loop_replaces_with_a_number_is_cured_by_filling_it():
    def train(is_cured):
        optimizer = torch.optim.SGD([weight := nn.Parameter(ones(2))], lr=torch.tensor(0.1))
        weight.grad, step = ones(2), compiled(lambda: optimizer.step())
        with watched() as run:
            for _ in range(2):
                step()
                for group in optimizer.param_groups:
                    if is_cured:
                        group["lr"].fill_(0.05)
                    else:
                        group["lr"] = 0.05
        return run

    run = train(False)
    assert rows(run) == [["type", "self.param_groups[0]['lr']", place(train, '"] = 0.05')]]
    assert "fill_(value)" in finding(run, "recompile").fix
    assert train(True).recompiles.empty


@pytest.mark.slow
def test_a_gradient_that_is_sometimes_none_is_cured_by_zeros():
    def causes(set_to_none):
        optimizer = torch.optim.SGD([used := nn.Parameter(ones(2)), nn.Parameter(ones(2))])

        def next_batch(_):
            optimizer.zero_grad(set_to_none)
            used.grad = ones(2)

        return stepped(optimizer, next_batch).recompiles.cause.tolist()

    assert (causes(True), causes(False)) == (["missing-gradient"], [])


def test_a_cache_that_grows_is_cured_by_one_of_full_size():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = ones(2)

        def forward(self, x, position):
            self.cache = torch.cat([self.cache, x])
            return self.cache.sum()

    class Full(Growing):
        def forward(self, x, position):
            return self.cache.index_copy_(0, position, x).sum()

    calls = [(ones(1), torch.tensor([position])) for position in range(2)]
    run = captured(Growing(), *calls)
    assert rows(run) == [["shape", "self.cache", place(Growing.forward, "torch.cat")]]
    assert "grows with each call" in finding(run, "recompile").fix
    assert captured(Full(), *calls).recompiles.empty


def test_a_list_that_forward_appends_to_is_cured_by_returning_the_item():
    def keeps(x, history):
        history.append(x.sum())

    run = captured(keeps, (ones(2), history := []), (ones(2), history))
    assert rows(run) == [["length", "history", place(keeps, "append")]]
    assert "add it to `history` outside" in finding(run, "recompile").fix
    returns = compiled(lambda x: x.sum())
    with watched() as run:
        history.extend(returns(ones(2)) for _ in range(2))
    assert run.recompiles.empty


def test_an_attribute_that_the_first_call_creates_is_cured_by_setting_it_before():
    class Masked(nn.Module):
        def forward(self, x):
            if not hasattr(self, "mask"):
                self.mask = ones(2)
            return x * self.mask

    run = captured(model := Masked(), (ones(2),), (ones(2),))
    assert rows(run) == [["attribute", "self.mask", place(Masked.forward, "self.mask =")]]
    assert captured(model, (ones(2),), (ones(2),)).recompiles.empty


@pytest.mark.parametrize("is_late", [True, False])
def test_hooks_and_marks_are_cured_by_adding_them_before_the_first_call(is_late):
    model, x = nn.Sequential(nn.ReLU()), ones(2)
    model[0].register_forward_hook(lambda *_: None)
    steps = {
        compiled(model): lambda: model[0].register_forward_hook(lambda *_: None),
        compiled(lambda x: x * 2): lambda: torch._dynamo.mark_dynamic(x, 0),
    }
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False), watched() as run:
        for step, add in steps.items():
            if is_late:
                step(x)
            add()
            step(x)
    assert run.recompiles.cause.tolist() == ["hooks", "dynamic-marks"] * is_late


def test_a_size_of_one_and_a_tied_size_are_not_answered_with_dynamic():
    assert rows(captured(lambda x: x * 2, (ones(4),), (ones(1),))) == [["size-one", "x", ""]]
    layer = nn.Linear(4, 2)
    run = captured(lambda x: layer(x), (ones(4, 4),), (ones(5, 4),), dynamic=True)
    assert rows(run) == [["equal-sizes", "x", ""]]
    assert captured(lambda x: layer(x), (ones(3, 4),), (ones(5, 4),), dynamic=True).recompiles.empty


def test_other_keywords_are_cured_by_passing_the_same_ones():
    def recompiles(first):
        step = compiled(lambda x, **options: x * len(options))
        with watched() as run:
            step(ones(2), **first)
            step(ones(2), scale=1, shift=0)
        return run

    assert "Pass the same arguments" in finding(recompiles({"scale": 1}), "recompile").fix
    assert recompiles({"scale": 1, "shift": 0}).recompiles.empty


def test_a_branch_on_a_number_is_cured_by_a_tensor_and_where():
    run = captured(lambda x, step: x + 1 if step % 2 else x - 1, *[(ones(2), step) for step in (2, 3)])
    assert "branches on `step`" in finding(run, "recompile").fix
    calls = [(ones(2), torch.tensor(step)) for step in (2, 3)]
    assert captured(lambda x, step: torch.where(step % 2 > 0, x + 1, x - 1), *calls).recompiles.empty


@pytest.mark.parametrize(
    ("line", "use"),
    [
        ("return x * self.dim + 1", "arithmetic"),
        ("module.dim += 1", "arithmetic"),
        ("y = cache[self.dim - 1]", "index"),
        ("elif self.dim > 3 and x:", "condition"),
        ("y = x.sum(self.dim) * self.dim", None),
        ("y = x * dim", None),
        ("y = f(", None),
    ],
)
def test_the_advice_follows_from_what_the_line_does_and_not_from_the_name(line, use):
    assert source_usage.use_of("self.dim", line) == use


@pytest.mark.parametrize(
    ("text", "cause", "subject"),
    [
        ("len(kwargs) != 1", "length", "kwargs"),
        ("list(dict.keys(batch))[0] == 'a'", "length", "batch"),
        ("not ___dict_contains('a', self.seen)", "length", "self.seen"),
        ("set.__contains__(names, 'a')", "length", "names"),
        ("not ___dict_contains('cache', self.__dict__)", "attribute", "self.cache"),
        ("(type(s) is float and __math_isnan(s))", "python-value", "s"),
        ("x.stride()[0] != x.size()[1]", "strides", "x"),
        ("something is present now but was absent before", "other", None),
    ],
)
def test_guards_as_torch_writes_them(text, cause, subject):
    guard = guard_text.read(f"0/0: {text}")
    assert (guard.cause, guard.subject) == (cause, subject)


@pytest.mark.slow
def test_generate_recompiles_for_its_cache_until_that_is_static():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=16, **sizes)).eval()

    def generated(**settings):
        with watched() as run:
            model.generate(torch.full((1, 5), 7), max_new_tokens=4, min_new_tokens=4, **settings)
        return run

    run = generated()
    assert run.recompiles.cause.tolist() == ["size-one", "shape"]
    assert run.recompiles.changed_by[1].startswith("cache_utils.py:")
    assert run.findings.fix.str.contains('cache_implementation="static"').sum() == 1
    assert len((cured := generated(cache_implementation="static")).recompiles) == 1
    assert finding(cured, "recompile").fix.endswith("is normal.")
