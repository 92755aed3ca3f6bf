"""A GPT: pre-norm blocks, learned positions, and a head tied to the token embedding.

Shapes: B sequences of T tokens, width C, H heads of width D, a vocabulary of V.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from core.errors import UserError


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    vocab_size: int
    context: int
    width: int
    heads: int
    layers: int
    feed_forward: int
    dropout: float = 0.0
    bias: bool = False
    tanh_gelu: bool = False  # the approximation that GPT-2 was trained with
    softmax1: bool = False  # attention may attend to nothing

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"a width of {self.width} cannot be divided among {self.heads} heads", "Change one of them")


def attend(q: Tensor, k: Tensor, v: Tensor, *, softmax1: bool, dropout: float = 0.0) -> Tensor:
    """Fused causal attention over (B, H, T, D). With `softmax1` the weights are exp(x_i) / (1 + sum_j exp(x_j))."""
    if not softmax1:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    # A zero key scores 0 against any query, which adds the 1 to the denominator, and its zero value adds nothing.
    # The queries move down a row too: the causal mask starts at the top left, and would hide each token's own key.
    q, k, v = (F.pad(rows, (0, 0, 1, 0)) for rows in (q, k, v))  # (B, H, 1 + T, D)
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)[:, :, 1:]


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=config.bias)
        self.out = nn.Linear(config.width, config.width, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        q, k, v = (part.view(B, T, self.config.heads, -1).transpose(1, 2) for part in self.qkv(x).split(C, dim=2))
        dropout = self.config.dropout if self.training else 0.0
        y = attend(q, k, v, softmax1=self.config.softmax1, dropout=dropout)  # (B, H, T, D)
        output: Tensor = self.out(y.transpose(1, 2).reshape(B, T, C))
        return output


class FeedForward(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.feed_forward, bias=config.bias)
        self.gelu = nn.GELU("tanh" if config.tanh_gelu else "none")
        self.out = nn.Linear(config.feed_forward, config.width, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.out(self.gelu(self.up(x)))
        return output


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, bias=config.bias)
        self.attention = Attention(config)
        self.feed_forward_norm = nn.LayerNorm(config.width, bias=config.bias)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        output: Tensor = x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        return output


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, seed: int = 0) -> None:
        super().__init__()
        self.config = config
        padded_vocab_size = math.ceil(config.vocab_size / 64) * 64  # GPUs multiply aligned matrices much faster
        self.tokens = nn.Embedding(padded_vocab_size, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = nn.LayerNorm(config.width, bias=config.bias)
        self._initialise(torch.Generator().manual_seed(seed))

    def _initialise(self, generator: torch.Generator) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.endswith("out.weight"):  # 2 * layers of these add into the residual stream
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * self.config.layers), generator=generator)
            elif parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02, generator=generator)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of predicting `targets` from `ids`, both (B, T)."""
        logits = self.logits(self.features(ids))  # (B, T, V)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def features(self, ids: Tensor) -> Tensor:
        x = self.dropout(self.tokens(ids) + self.positions.weight[: ids.size(1)])  # (B, T, C)
        for block in self.blocks:
            x = block(x)
        output: Tensor = self.final_norm(x)
        return output

    def logits(self, features: Tensor) -> Tensor:
        """Padding ids are cut here, so they are never trained or sampled."""
        return F.linear(features, self.tokens.weight)[..., : self.config.vocab_size]

    def count_parameters(self) -> int:
        """Without the vocabulary's padding."""
        padding = self.tokens.weight[self.config.vocab_size :]
        return sum(parameter.numel() for parameter in self.parameters()) - padding.numel()
