"""The models of the checks. They use plain torch, so nothing has to be installed or downloaded."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout.p, is_causal=True)
        x = x + self.dropout(self.projection(attended.transpose(1, 2).flatten(2)))
        result: Tensor = x + self.dropout(self.mlp(self.mlp_norm(x)))
        return result


class Gpt(nn.Module):
    """GPT-2's architecture. It returns the loss of predicting each next token."""

    def __init__(self, *, layers: int, width: int, vocabulary: int, length: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.blocks = nn.Sequential(*(GptBlock(width, max(width // 64, 2), dropout) for _ in range(layers)))
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.dropout(self.tokens(tokens[:, :-1]) + self.positions.weight)
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def gpt_with_tokens(device: torch.device, dropout: float) -> tuple[Gpt, Tensor]:
    """On a GPU, this has four layers of the smallest GPT-2's width."""
    layers, width, vocabulary, batch, length = (
        (4, 768, 8192, 16, 512) if device.type == "cuda" else (2, 32, 64, 8, 16)
    )
    model = Gpt(layers=layers, width=width, vocabulary=vocabulary, length=length, dropout=dropout)
    return model.to(device), torch.randint(vocabulary, (batch, length + 1), device=device)


class ResidualBlock(nn.Module):
    """It begins with the ReLU of the block before it, so as a subgraph it writes to its input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu_()
        result: Tensor = x + self.branch(x)
        return result


class ResNet(nn.Module):
    def __init__(self, *, blocks: int, channels: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, channels, 7, 2, 3, bias=False), nn.BatchNorm2d(channels))
        self.blocks = nn.Sequential(*(ResidualBlock(channels) for _ in range(blocks)))
        self.head = nn.Linear(channels, 10)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.stem(images)).relu().mean((2, 3)))
        return logits


class Mlp(nn.Module):
    """It returns a loss."""

    def __init__(self, *, layers: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.square().mean()
