"""Ways to reduce a set of tokens to one vector, among them CT3D's decoders (Sheng et al., ICCV 2021)."""

from typing import Literal

import torch
from torch import Tensor, nn

PoolingKind = Literal["max_mean", "max", "mean", "channel_wise"]
DecoderKind = Literal["standard", "channel_wise", "extended"]


class QueryAttention(nn.Module):
    """One learned query reads a set of tokens. Every softmax runs over the tokens.

    "standard" weighs tokens by query . key. "channel_wise" takes a softmax per key channel and mixes the
    channels with a learned vector. "extended", CT3D proper, first multiplies each key by query . key.
    """

    def __init__(self, dim: int, heads: int = 4, kind: DecoderKind = "extended") -> None:
        super().__init__()
        self.heads, self.kind = heads, kind
        self.key, self.value = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.query = None if kind == "channel_wise" else nn.Linear(dim, dim)
        self.mix = None if kind == "standard" else nn.Linear(dim // heads, 1)

    def forward(self, query: Tensor, tokens: Tensor, weights: Tensor | None = None) -> Tensor:
        """(..., D) from a query (D,), tokens (..., N, D), and how often each counts (..., N)."""
        keys = self.key(tokens).unflatten(-1, (self.heads, -1))
        logits = keys
        if self.query is not None:
            affinity = (keys * self.query(query).view(self.heads, -1)).sum(-1, keepdim=True)
            logits = affinity if self.mix is None else affinity * keys
        logits = logits * keys.shape[-1] ** -0.5
        if weights is not None:
            logits = logits + weights.log()[..., None, None]
        shares = logits.softmax(-3)
        if self.mix is not None:
            shares = shares @ self.mix.weight.T
        pooled = (shares * self.value(tokens).unflatten(-1, (self.heads, -1))).sum(-3).flatten(-2)
        return pooled if self.mix is None else pooled + self.mix.bias


class Pooling(nn.Module):
    """Pools tokens (..., L, dim) with weights (..., L) to (..., outputs)."""

    def __init__(self, dim: int, kind: PoolingKind) -> None:
        super().__init__()
        self.kind = kind
        self.outputs = 2 * dim if kind == "max_mean" else dim
        if kind == "channel_wise":
            self.attention = QueryAttention(dim)
            self.query = nn.Parameter(torch.randn(dim))
            assert self.attention.mix is not None
            nn.init.constant_(self.attention.mix.weight, self.attention.heads / dim)  # start as an average

    def forward(self, tokens: Tensor, weights: Tensor) -> Tensor:
        if self.kind == "channel_wise":
            return self.attention(self.query, tokens, weights)
        parts = []
        if self.kind != "mean":
            parts.append(largest(tokens))
        if self.kind != "max":
            parts.append(((weights / weights.sum(-1, keepdim=True))[..., None, :] @ tokens).squeeze(-2))
        return torch.cat(parts, -1)


def largest(tokens: Tensor) -> Tensor:
    """The maximum over axis -2. On a CPU, `max_pool2d` differentiates much faster than `amax`."""
    if not tokens.requires_grad:
        return tokens.amax(-2)
    image = tokens.reshape(-1, 1, *tokens.shape[-2:]).permute(0, 3, 1, 2)
    return torch.max_pool2d(image, (1, tokens.shape[-2])).view(*tokens.shape[:-2], -1)
