"""Builds small models of six families with random weights, and the arguments of a training step for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

FAMILIES = ("gpt2", "llama", "bert", "vit", "t5", "resnet")


def build(family: str) -> tuple[Any, dict[str, Any]]:
    tokens = torch.randint(4000, (4, 128))
    text = {"input_ids": tokens, "labels": tokens}
    images = {"pixel_values": torch.randn(4, 3, 160, 160), "labels": torch.randint(2, (4,))}
    encoder = {
        "hidden_size": 256,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
    }
    if family == "gpt2":
        model = hf.GPT2LMHeadModel(
            hf.GPT2Config(n_layer=6, n_embd=256, n_head=4, vocab_size=4000, bos_token_id=0, eos_token_id=0)
        )
    elif family == "llama":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=4000, num_key_value_heads=2, **encoder))
    elif family == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=4000, **encoder))
        text["attention_mask"] = (torch.arange(128) < torch.tensor([[128], [100], [90], [64]])).long()
    elif family == "t5":
        sizes = {"d_model": 256, "d_ff": 1024, "num_layers": 3, "num_heads": 4, "vocab_size": 4000}
        model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes))
    elif family == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(image_size=160, **encoder))
    else:
        model = hf.ResNetForImageClassification(hf.ResNetConfig())
    return model.train(), images if family in ("vit", "resnet") else text


def checkpoint_every_block(model: Any) -> None:
    if model.supports_gradient_checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        return
    for stage in model.resnet.encoder.stages:
        for block in stage.layers:
            block.forward = lambda x, run=block.forward: torch.utils.checkpoint.checkpoint(
                run, x, use_reentrant=False
            )


def measured_peak_bytes(model: Any, inputs: dict[str, Any]) -> int:
    def step() -> None:
        output = model(**inputs)
        output.loss.backward()

    model.zero_grad()
    return peak_bytes_of(step, [*model.parameters(), *model.buffers(), *inputs.values()])


def peak_bytes_of(step: Callable[[], object], held: list[torch.Tensor]) -> int:
    """Adds the peak of the profiler's allocation events to the `held` tensors, which exist beforehand."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    existing = {t.data_ptr(): t.nbytes for t in held}
    return int(sizes.cumsum(0).max()) + sum(existing.values())
