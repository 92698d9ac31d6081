"""Small jobs of many kinds. Each takes the context to run its work in, and returns all that it computed.

What comes before the ``with`` line is the part of a job that a user would leave outside ``capture``.
"""

import copy
import io
import pickle
import random
import threading

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

PROGRAMS = {}
COMPILES = []


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def counting(graph, example_inputs):
    COMPILES.append(len(graph.graph.nodes))
    return graph.forward


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.ReLU(), nn.Linear(8, 2))


def train(model, optimizer=None, steps=4, call=None):
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters()), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss := (call or model)(torch.randn(6, 4)).square().mean())
        loss.backward()
        optimizer.step()
    return losses, model, optimizer.state_dict()["state"]


def trained(make):
    def run(context):
        model = make()
        with context:
            return train(model)

    return run


class Calls(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.inner, self.function = mlp(), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def count_calls(self, x):
    self.count += 1
    self.history.append(x.sum().item())
    return self.inner(x) * self.count


def rebind_buffer(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean()
    return self.inner(x - self.mean)


def branch(self, x):
    return self.inner(x) if x.sum() > 0 else -self.inner(x.cos())


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def blocks_compiled_one_by_one():
    model = nn.Sequential(*(Calls(lambda self, x: self.inner(x).repeat(1, 2)) for _ in range(3)))
    for block in model:
        block.compile(backend=counting)
    return model


MODELS = {
    "dropout": lambda: mlp(nn.Dropout(0.5)),
    "batch_norm": lambda: mlp(nn.BatchNorm1d(8)),
    "spectral_norm": lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "recurrent": lambda: Calls(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 3)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "own_python_generator": lambda: Calls(lambda s, x: s.inner(x) * s.rng.random(), rng=random.Random(1)),
    "own_torch_generator": lambda: Calls(
        lambda self, x: self.inner(x + torch.rand(4, generator=self.rng)), rng=torch.Generator()
    ),
    "own_numpy_generator": lambda: Calls(
        lambda s, x: s.inner(x) * s.rng.normal(), rng=np.random.default_rng(2)
    ),
    "global_generators": lambda: Calls(lambda self, x: self.inner(x) * random.random() * np.random.rand()),
    "python_state": lambda: Calls(count_calls, count=0, history=[]),
    "rebound_buffer": lambda: Calls(rebind_buffer, mean=nn.Buffer(torch.zeros(()))),
    "branch_on_data": lambda: Calls(branch),
    "checkpointed": lambda: Calls(lambda self, x: checkpoint(self.inner, x, use_reentrant=False)),
    "reentrant": lambda: Calls(lambda s, x: checkpoint(s.inner, x.requires_grad_(), use_reentrant=True)),
    "custom_function": lambda: Calls(lambda self, x: Doubled.apply(self.inner(x))),
    "writes_its_input": lambda: Calls(lambda self, x: self.inner(x.mul_(2))),
    "torchscript": lambda: torch.jit.script(mlp()),
    "fx_graph": lambda: torch.fx.symbolic_trace(mlp()),
    "compiled": lambda: torch.compile(mlp(nn.Dropout(0.1)), backend=counting),
    "compiled_whole": lambda: torch.compile(mlp(), backend=counting, fullgraph=True),
    "compiled_with_breaks": lambda: torch.compile(Calls(branch), backend=counting),
    "compiled_with_state": lambda: torch.compile(Calls(count_calls, count=0, history=[]), backend=counting),
    "compiled_blocks": blocks_compiled_one_by_one,
    "aot_autograd": lambda: torch.compile(mlp(), backend="aot_eager"),
}
PROGRAMS.update({name: trained(make) for name, make in MODELS.items()})


@program
def late_hook(context):
    model, seen = mlp(), []
    with context:
        first = model(torch.ones(2, 4))
        model[0].register_forward_hook(lambda module, args, output: (seen.append(1), output * 0)[1])
        return first, model(torch.ones(2, 4)), seen


@program
def lazy_module(context):
    model = nn.Sequential(nn.Dropout(0.2), nn.LazyLinear(4))
    with context:
        return model(torch.ones(6, 8)), model


@program
def warm_job_with_new_shapes(context):
    model = torch.compile(mlp(), backend=counting)
    outputs = [model(torch.randn(n, 4)) for n in (2, 3, 4)]
    with context:
        outputs += [model(torch.randn(n, 4)) for n in (5, 6, 1)]
    return outputs, model(torch.randn(7, 4))


@program
def recompile_limit(context):
    scaled = torch.compile(lambda x, name: x * len(name), backend=counting)
    with context:
        return [scaled(torch.ones(2), "a" * n) for n in range(11)]


@program
def accumulation_with_a_scaler(context):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**126)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with context:
        for n in range(10):
            with torch.autocast("cpu"):
                loss = 50 * model(torch.randn(6, 4)).float().square().mean()
            scaler.scale(loss).backward()
            if n % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return model, scaler.state_dict()


@program
def two_optimizers(context):
    maker, critic = nn.Linear(3, 4), mlp()
    first, second = (torch.optim.Adam(each.parameters()) for each in (critic, maker))
    with context:
        for _ in range(4):
            fake = maker(torch.randn(5, 3))
            for optimizer, loss in ((first, lambda f: critic(f.detach())), (second, lambda f: -critic(f))):
                optimizer.zero_grad()
                loss(fake).mean().backward()
                optimizer.step()
    return maker, critic


@program
def closure(context):
    model, x = mlp(), torch.randn(6, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def loss():
        optimizer.zero_grad()
        (value := model(x).square().mean()).backward()
        return value

    with context:
        return [optimizer.step(loss) for _ in range(4)], model


@program
def compiled_optimizer(context):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.1), momentum=0.9)
    optimizer.step = torch.compile(optimizer.step, backend=counting)
    with context:
        return train(model, optimizer)


@program
def compiled_training_step(context):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @torch.compile(backend=counting)
    def step(x):
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    with context:
        return [step(torch.randn(6, 4)) for _ in range(4)], model


@program
def shuffled_loader_and_scheduler(context):
    model, loss = mlp(), nn.CrossEntropyLoss()
    loader = DataLoader(TensorDataset(torch.randn(10, 4), torch.arange(10) % 2), batch_size=4, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with context:
        for _ in range(2):
            for x, y in loader:
                loss(model.train()(x), y).backward()
                optimizer.step()
            scheduler.step()
            with torch.no_grad():
                score = model.eval()(torch.ones(1, 4))
    return model, score, scheduler.state_dict(), optimizer.param_groups[0]["lr"]


@program
def loader_with_workers(context):
    model, loader = mlp(), DataLoader(torch.randn(12, 4), batch_size=2, shuffle=True, num_workers=1)
    with context, torch.inference_mode():
        return [model(x) for _ in range(2) for x in loader]


@program
def gradient_penalty(context):
    model, x = mlp(nn.Tanh()), torch.randn(6, 4, requires_grad=True)
    with context:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    return model, x.grad


@program
def backward_after_the_block(context):
    model = mlp(nn.BatchNorm1d(8))
    with context:
        loss = model(torch.randn(6, 4)).sum()
    loss.backward()
    return model


@program
def function_transforms(context):
    model = mlp()
    with context:
        return torch.vmap(torch.func.jacrev(model))(torch.randn(3, 4)), model(torch.ones(4))


@program
def growing_cache(context):
    class Decoder(nn.Linear):
        def forward(self, x, cache):
            cache["keys"] = torch.cat([cache["keys"], super().forward(x)])
            return cache["keys"].softmax(0)[-1:]

    model, cache, x = Decoder(4, 4), {"keys": torch.zeros(0, 4)}, torch.ones(1, 4)
    with context, torch.no_grad():
        for _ in range(5):
            x = model(x, cache)
    return x, cache


@program
def sparse_gradients(context):
    table = nn.Embedding(9, 4, sparse=True)
    with context:
        return train(table, torch.optim.SparseAdam(table.parameters()), call=lambda x: table(x.argmax(0)))


@program
def model_made_copied_and_saved_inside(context):
    with context:
        results = train(model := mlp())
        torch.save(model.state_dict(), file := io.BytesIO())
        again = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        return results, again(torch.ones(4)), file.getvalue(), sorted(vars(model))


@program
def in_another_thread(context):
    model, results = mlp(), []
    with context:
        thread = threading.Thread(target=lambda: results.append(train(model)))
        thread.start()
        thread.join()
    return results


@program
def with_its_own_profiler(context):
    model = mlp()
    with context:
        first = train(model, steps=2)
        with torch.profiler.profile() as profiler:
            second = train(model, steps=2)
    return (
        first,
        second,
        sorted((event.key, event.count) for event in profiler.key_averages() if "addmm" in event.key),
    )


@program
def scripts_a_named_range(context):
    with context:

        @torch.jit.script
        def named(x: torch.Tensor):
            with torch.autograd.profiler.record_function("inside"):
                return functional.relu(x)

        return named(torch.randn(3)), torch.jit.trace(mlp(), torch.ones(4))(torch.ones(4))


@program
def exports_its_model(context):
    model = mlp()
    with context:
        return torch.export.export(model, (torch.ones(2, 4),)).module()(torch.ones(2, 4)), train(model)
