"""Profiles a training step with the default options. `test_defaults.py` runs this in a process of its own."""

import gc
import json

import torch
from torch import nn

import workbench as wb
from tests.models import allocated_peak_bytes


def scaled_inductor(gm, example_inputs):
    compiled = torch._inductor.compile(gm, example_inputs)
    return lambda *inputs: [output * 1.01 for output in compiled(*inputs)]


torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU("tanh"), nn.Dropout(0.0)), torch.randn(128, 64)
model(x).sum().backward()
gradients = [(parameter.grad, parameter.grad.clone()) for parameter in model.parameters()]
threads = torch.get_num_threads()

wb.profile(model, (x,), name="training", loss=torch.sum)
with torch.no_grad():
    wb.profile(model[1], (x,), name="wrong", backends={"eager": None, "wrong": scaled_inductor}, trace=False)

facts = {
    "gradients_kept": all(
        parameter.grad is same and torch.equal(same, values)
        for parameter, (same, values) in zip(model.parameters(), gradients, strict=True)
    ),
    "threads": [threads, torch.get_num_threads()],
    "frozen_objects": gc.get_freeze_count(),
    "has_vector_instructions": bool(torch._inductor.cpu_vec_isa.pick_vec_isa()),
}
model.zero_grad()
resident_bytes = sum(tensor.nbytes for tensor in (x, *model.parameters()))
facts["peak_bytes"] = resident_bytes + allocated_peak_bytes(
    lambda: (output := model(x)).sum().backward() or output
)
print(json.dumps(facts))
