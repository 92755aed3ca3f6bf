"""A GPT of pre-norm blocks, in two architectures.

                gpt2                        modern
positions       learned                     rotary
norms           LayerNorm                   RMSNorm, also of embeddings, queries and keys
feed-forward    GELU                        squared ReLU
head            the token embedding         a matrix of its own

Shapes: B sequences of T tokens, width C, H heads of width D, a vocabulary of V.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from core.errors import UserError

ROTARY_BASE = 10_000
RMS_EPSILON = 1e-6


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
    arch: str = "gpt2"

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"a width of {self.width} cannot be divided among {self.heads} heads", "Change one of them")
        if self.modern and self.width // self.heads % 2:
            raise UserError(
                f"rotary positions turn pairs of channels, and each head has {self.width // self.heads}",
                "Make --width a multiple of twice --heads",
            )

    @property
    def modern(self) -> bool:
        return self.arch == "modern"


def norm_layer(config: GPTConfig) -> nn.Module:
    return nn.RMSNorm(config.width, eps=RMS_EPSILON) if config.modern else nn.LayerNorm(config.width, bias=config.bias)


def normalise(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=RMS_EPSILON)


class KeyValueCache:
    """One block's keys and values for the tokens so far. It takes a prompt, and after that one token at a time."""

    def __init__(self) -> None:
        self._past: tuple[Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return self._past[0].size(2) if self._past else 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._past:
            k, v = torch.cat([self._past[0], k], dim=2), torch.cat([self._past[1], v], dim=2)
        self._past = k, v
        return k, v


def rotate(x: Tensor, start: int) -> Tensor:
    """Rotary positions for (..., T, D), from position `start`. Channels i and i + D/2 turn as a pair."""
    T, D = x.shape[-2:]
    frequencies = ROTARY_BASE ** (-torch.arange(0, D, 2, device=x.device) / D)
    angles = torch.arange(start, start + T, device=x.device)[:, None] * frequencies  # (T, D/2)
    angles = torch.cat([-angles, angles], dim=1)
    return (x * angles.cos() + x.roll(D // 2, dims=-1) * angles.sin()).type_as(x)


def attend(q: Tensor, k: Tensor, v: Tensor, *, softmax1: bool, dropout: float = 0.0) -> Tensor:
    """Fused causal attention over (B, H, T, D). With `softmax1` the weights are exp(x_i) / (1 + sum_j exp(x_j))."""
    masked = q.size(2) == k.size(2)  # otherwise the one query is the newest token, and sees every key
    if not softmax1:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=masked)
    # A zero key scores 0 against any query, which adds the 1 to the denominator, and its zero value adds nothing.
    # The queries move down a row too: the causal mask starts at the top left, and would hide each token's own key.
    q, k, v = (F.pad(rows, (0, 0, 1, 0)) for rows in (q, k, v))  # (B, H, 1 + T, D)
    return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=masked)[:, :, 1:]


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=config.bias)
        self.out = nn.Linear(config.width, config.width, bias=config.bias)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        B, T, C = x.shape
        q, k, v = (part.view(B, T, self.config.heads, -1).transpose(1, 2) for part in self.qkv(x).split(C, dim=2))
        if self.config.modern:  # normalised, so that no score can grow without bound
            q, k = (rotate(normalise(rows), start=len(cache) if cache else 0) for rows in (q, k))
        if cache is not None:
            k, v = cache.extend(k, v)
        dropout = self.config.dropout if self.training else 0.0
        y = attend(q, k, v, softmax1=self.config.softmax1, dropout=dropout)  # (B, H, T, D)
        output: Tensor = self.out(y.transpose(1, 2).reshape(B, T, C))
        return output


class FeedForward(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.width, config.feed_forward, bias=config.bias)
        self.activation = squared_relu if config.modern else nn.GELU("tanh" if config.tanh_gelu else "none")
        self.out = nn.Linear(config.feed_forward, config.width, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.out(self.activation(self.up(x)))
        return output


def squared_relu(x: Tensor) -> Tensor:
    x = F.relu(x)
    return x * x  # autocast would run `square` in float32


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attention_norm = norm_layer(config)
        self.attention = Attention(config)
        self.feed_forward_norm = norm_layer(config)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, cache: KeyValueCache | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cache))
        output: Tensor = x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        return output


class GPT(nn.Module):
    """Made under `torch.device("meta")` it takes no memory, and the Trainer gives each rank its part of the weights."""

    def __init__(self, config: GPTConfig, seed: int = 0) -> None:
        super().__init__()
        self.config, self.seed = config, seed
        padded_vocab_size = math.ceil(config.vocab_size / 64) * 64  # GPUs multiply aligned matrices much faster
        self.tokens = nn.Embedding(padded_vocab_size, config.width)
        self.positions = None if config.modern else nn.Embedding(config.context, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = norm_layer(config)
        self.head = nn.Linear(config.width, padded_vocab_size, bias=False) if config.modern else None
        if not self.tokens.weight.is_meta:
            self.load_state_dict(dict(self.initial_weights()))

    def initial_weights(self) -> Iterator[tuple[str, Tensor]]:
        """On the CPU, and one at a time, since all together may not fit."""
        generator = torch.Generator().manual_seed(self.seed)
        for name, parameter in self.named_parameters():
            weight = torch.zeros(parameter.shape)
            if name.endswith("norm.weight"):
                weight.fill_(1)
            elif name.endswith("out.weight"):  # 2 * layers of these add into the residual stream
                weight.normal_(std=0.02 / math.sqrt(2 * self.config.layers), generator=generator)
            elif name.endswith(("qkv.weight", "up.weight")) and self.config.modern:  # 0.02 is too small for narrow ones
                weight.normal_(std=0.5 / math.sqrt(self.config.width), generator=generator)
            elif name.endswith("weight"):
                weight.normal_(std=0.02, generator=generator)
            yield name, weight

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of predicting `targets` from `ids`, both (B, T)."""
        logits = self.logits(self.features(ids))  # (B, T, V)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def features(self, ids: Tensor, caches: Sequence[KeyValueCache] = ()) -> Tensor:
        """With a cache for each block, `ids` are the tokens that follow those in the caches."""
        start = len(caches[0]) if caches else 0
        x = self.tokens(ids)  # (B, T, C)
        x = self.dropout(x + self.positions.weight[start : start + ids.size(1)] if self.positions else normalise(x))
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index] if caches else None)
        output: Tensor = self.final_norm(x)
        return output

    def logits(self, features: Tensor) -> Tensor:
        """Padding ids are cut here, so they are never trained or sampled."""
        return F.linear(features, (self.head or self.tokens).weight)[..., : self.config.vocab_size]

    def count_parameters(self) -> int:
        """Without the vocabulary's padding."""
        padding = (self.tokens.num_embeddings - self.config.vocab_size) * self.config.width
        return sum(parameter.numel() for parameter in self.parameters()) - padding * (2 if self.head else 1)
