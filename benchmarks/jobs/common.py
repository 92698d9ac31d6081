"""The model and the data of the jobs. Each job compiles its model if it gets the argument ``compiled``."""

from __future__ import annotations

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, BATCH, LENGTH, VOCABULARY = 210, 2, 64, 1000
IS_COMPILED = "compiled" in sys.argv


def gpt2() -> GPT2LMHeadModel:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=VOCABULARY, n_positions=256, n_embd=256, n_layer=2, n_head=4)
    return GPT2LMHeadModel(config)


def examples() -> list[dict[str, torch.Tensor]]:
    return [
        dict.fromkeys(("input_ids", "labels"), row)
        for row in torch.randint(VOCABULARY, (STEPS * BATCH, LENGTH))
    ]


def train(model: torch.nn.Module) -> None:
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    model = torch.compile(model) if IS_COMPILED else model
    for batch in torch.utils.data.DataLoader(examples(), BATCH):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
