"""Builds Hugging Face architectures from their configs, with tiny sizes and random weights."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf

VOCABULARY, BATCH, LENGTH, NEW_TOKENS = 96, 2, 8, 4
# Each config gets those of these settings that it has.
_TINY = {
    name: value
    for names, value in (
        ("vocab_size", VOCABULARY),
        ("hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size", 32),
        ("intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size", 48),
        ("moe_intermediate_size shared_expert_intermediate_size", 16),
        ("num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers", 1),
        ("num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads", 4),
        ("num_key_value_heads num_experts_per_tok", 2),
        ("head_dim d_kv state_size", 8),
        ("num_experts num_local_experts n_routed_experts", 4),
        ("max_position_embeddings n_positions", 64),
        ("image_size", 32),
        ("patch_size", 8),
        ("pad_token_id", 0),
        ("bos_token_id decoder_start_token_id", 1),
        ("eos_token_id", 2),
    )
    for name in names.split()
}


@dataclass(frozen=True)
class Architecture:
    family: str
    head: str
    """The end of the name of the `AutoModelFor` class that builds it."""
    settings: dict[str, Any] = field(default_factory=dict)
    signal: tuple[str, tuple[int, ...]] | None = None
    """The name and shape of one image or sound, if the model doesn't read tokens."""

    @property
    def generates(self) -> bool:
        return self.head in ("CausalLM", "Seq2SeqLM", "SpeechSeq2Seq")


def _of(family: str, head: str, names: str, signal: Any = None, **settings: Any) -> dict[str, Architecture]:
    return {name: Architecture(family, head, settings, signal) for name in names.split()}


_IMAGE, _SOUND = ("pixel_values", (3, 32, 32)), ("input_values", (400,))
_WAVE = {
    "conv_dim": (16, 16),
    "conv_stride": (4, 4),
    "conv_kernel": (8, 8),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ARCHITECTURES = {
    **_of("decoder", "CausalLM", "gpt2 llama mistral qwen3 gemma2 phi3 gpt_neox opt bloom falcon"),
    **_of("decoder", "CausalLM", "gptj", rotary_dim=4),
    **_of("encoder", "MaskedLM", "bert roberta distilbert albert deberta-v2 modernbert"),
    **_of("encoder", "MaskedLM", "longformer", attention_window=4),
    **_of("experts", "CausalLM", "mixtral qwen2_moe olmoe granitemoe gpt_oss"),
    **_of(
        "experts",
        "CausalLM",
        "deepseek_v3",
        **_LATENT,
        num_key_value_heads=4,
        first_k_dense_replace=0,
        n_group=2,
        topk_group=1,
    ),
    **_of(
        "experts",
        "Seq2SeqLM",
        "switch_transformers",
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
    **_of("state-space", "CausalLM", "mamba falcon_mamba"),
    **_of("state-space", "CausalLM", "mamba2", num_heads=8, n_groups=1, chunk_size=4),
    **_of("state-space", "CausalLM", "rwkv", num_hidden_layers=2, attention_hidden_size=32),
    **_of(
        "state-space",
        "CausalLM",
        "jamba",
        num_hidden_layers=2,
        attn_layer_period=2,
        attn_layer_offset=1,
        use_mamba_kernels=False,
    ),
    **_of("encoder-decoder", "Seq2SeqLM", "t5 bart pegasus m2m_100"),
    **_of("encoder-decoder", "Seq2SeqLM", "marian", decoder_vocab_size=VOCABULARY),
    **_of("vision", "ImageClassification", "vit beit dinov2", _IMAGE),
    **_of("vision", "ImageClassification", "resnet", _IMAGE, hidden_sizes=[16, 32], depths=[1, 1]),
    **_of(
        "vision",
        "ImageClassification",
        "convnext",
        _IMAGE,
        hidden_sizes=[16, 32],
        depths=[1, 1],
        num_stages=2,
    ),
    **_of(
        "vision",
        "ImageClassification",
        "swin",
        _IMAGE,
        embed_dim=16,
        depths=[2],
        num_heads=[2],
        window_size=2,
    ),
    **_of("audio", "CTC", "wav2vec2 hubert wavlm", _SOUND, **_WAVE),
    **_of(
        "audio",
        "AudioClassification",
        "audio-spectrogram-transformer",
        ("input_values", (24, 16)),
        max_length=24,
        num_mel_bins=16,
    ),
    **_of(
        "audio",
        "SpeechSeq2Seq",
        "whisper",
        ("input_features", (8, 32)),
        num_mel_bins=8,
        max_source_positions=16,
        begin_suppress_tokens=None,
    ),
    **_of(
        "audio",
        "SpeechSeq2Seq",
        "speech_to_text",
        ("input_features", (24, 8)),
        input_feat_per_channel=8,
        conv_channels=16,
    ),
}
_JOBS = ("gpt2", "bert", "vit", "resnet")
"""These also train on batches of several sizes, which makes them recompile."""
CASES = [
    f"{name}:{mode}"
    for name, architecture in ARCHITECTURES.items()
    for mode in (("train", "generate") if architecture.generates else ("train",))
] + [f"{name}:job" for name in _JOBS]


@dataclass(frozen=True)
class Case:
    model: Any
    inputs: dict[str, Any]
    mode: str

    @property
    def is_training(self) -> bool:
        return self.mode != "generate"

    def step(self, forward: Callable[..., Any] | None = None) -> None:
        """Trains on one batch or, in a job, on three. Or it generates a few tokens.

        `forward`, such as ``torch.compile(case.model.forward)``, stands in for the model's own.
        """
        if self.is_training:
            for copies in (3, 7, 13) if self.mode == "job" else (1,):
                batch = {name: torch.cat([value] * copies) for name, value in self.inputs.items()}
                (forward or self.model)(**batch).loss.backward()
            return
        if forward is not None:
            self.model.forward = forward
        try:
            self.model.generate(
                **self.inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False
            )
        finally:
            vars(self.model).pop("forward", None)


def model_class(name: str) -> Any:
    """Imports the architecture's module."""
    mapping = getattr(hf, f"AutoModelFor{ARCHITECTURES[name].head}")._model_mapping  # noqa: SLF001
    found = mapping[hf.CONFIG_MAPPING[name]]
    return found[0] if isinstance(found, tuple | list) else found


def build(case: str) -> Case:
    """Builds one of `CASES`, such as "llama:generate". Every call gives the same weights and inputs."""
    name, mode = case.split(":")
    architecture, config_class = ARCHITECTURES[name], hf.CONFIG_MAPPING[name]
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        known = config_class().to_dict()
        tiny = {setting: value for setting, value in _TINY.items() if setting in known}
        if architecture.head == "Seq2SeqLM":
            tiny["decoder_start_token_id"] = 1
        model = model_class(name)(config_class(**tiny | architecture.settings)).train(mode != "generate")
    tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    if architecture.signal is None:
        mask = torch.ones_like(tokens)
        mask[1, slice(2) if architecture.head == "CausalLM" else slice(-2, None)] = 0
        inputs = {"input_ids": tokens, "attention_mask": mask}
    else:
        inputs = {architecture.signal[0]: torch.randn(BATCH, *architecture.signal[1])}
    if mode != "generate":
        inputs["labels"] = torch.arange(BATCH) if "Classification" in architecture.head else tokens.clone()
    return Case(model, inputs, mode)
