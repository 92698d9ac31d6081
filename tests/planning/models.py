"""Models with what makes checkpoints hard, and a training step whose peak comes from torch's own events."""

import re

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import allocated_peak_bytes


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout(0.2)

    def forward(self, x, mask):
        y = self.drop(self.norm(self.conv(x)).relu_()).tanh() * mask
        y += x
        return y.relu_()


class Net(nn.Module):
    """Has a mask that all blocks read, a skip connection around them, a tied weight and a second output."""

    def __init__(self, blocks=6):
        super().__init__()
        self.stem = nn.Conv2d(8, 8, 1)
        self.blocks = nn.ModuleList(Residual() for _ in range(blocks))

    def forward(self, images, *, threshold):
        mask = (images > threshold).float()
        x = skip = self.stem(images)
        for block in self.blocks:
            x = block(x, mask)
        return {"loss": self.stem(x + skip).square().mean(), "features": x}


def train(model, images):
    model.zero_grad()
    torch.manual_seed(1)

    def step():
        output = model(images, threshold=0.1)
        output["loss"].backward()
        return output

    peak_bytes = allocated_peak_bytes(step) + sum(t.nbytes for t in (images, *model.state_dict().values()))
    return peak_bytes, [p.grad for p in model.parameters()] + list(model.buffers())


def least_limit(model, args, kwargs=None):
    with pytest.raises(wb.WorkbenchError, match="smallest limit") as refusal:
        wb.plan_checkpoints(model, args, kwargs, memory_limit="1 KiB")
    return int(re.search(r"(\d+) bytes", str(refusal.value))[1])


def language_model(family):
    """Returns a small Hugging Face model in training mode, and its keyword arguments."""
    import transformers as hf

    torch.manual_seed(0)
    if family == "gpt2":
        config = hf.GPT2Config(n_layer=4, n_embd=64, n_head=4, vocab_size=99, bos_token_id=0, eos_token_id=0)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 99}
        config = hf.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    tokens = torch.randint(99, (8, 64))
    model = hf.AutoModelForCausalLM.from_config(config).train()
    model.loss_type = "ForCausalLM"  # Otherwise GPT-2 logs a warning, which is a graph break.
    return model, {"input_ids": tokens, "labels": tokens}


class Regions(list):
    """A backend that lists the number of checkpoints in each graph, and hands it to another or runs it."""

    def __init__(self, backend=None):
        self.compile = torch._dynamo.lookup_backend(backend) if backend else lambda gm, _: gm.forward

    def backend(self, gm, example_inputs):
        target = torch.ops.higher_order.tag_activation_checkpoint
        self.append(sum(node.target is target for node in gm.graph.nodes))
        return self.compile(gm, example_inputs)
