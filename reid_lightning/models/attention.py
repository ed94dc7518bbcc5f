"""The paper's attention unit: two-head linear attention, then a small MLP."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reid_lightning.models.blocks import mlp

HEADS = 2
_EPSILON = 1e-6


class _Positive(torch.autograd.Function):
    """elu(x) + 1, by a route that avoids elu's slow expm1."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(slope := x.clamp(max=0).exp_())
        return x.relu().add_(slope)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        return upstream * context.saved_tensors[0]


_positive = _Positive.apply


def _standardised(x: Tensor, eps: float) -> Tensor:
    """Layer norm without its gain and bias, of rows whose mean is already 0."""
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square().div(x.shape[-1]).add(eps).rsqrt()
    return x * scale if x.requires_grad else x.mul_(scale)


def _centred(weight: Tensor) -> Tensor:
    """A linear map whose outputs have their mean removed, which is half of a following layer norm."""
    return weight - weight.mean(0)


class Attention(nn.Module):
    """Updates `base` tokens from a set of `source` tokens.

    Linear attention reduces the source to a summary whose size does not grow with the token count. The
    steps are separate methods, so that a caller can cache those that involve one side only.
    """

    def __init__(self, base: int, source: int, width: int, outputs: int, positions: bool = True) -> None:
        super().__init__()
        self.position = mlp(3, width, source) if positions else None
        self.query = nn.Linear(base, width, bias=False)
        self.key = nn.Linear(source, width, bias=False)
        self.value = nn.Linear(source, width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.message_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(base + width, 2 * width, bias=False)
        self.contract = nn.Linear(2 * width, outputs, bias=False)
        self.output_norm = nn.LayerNorm(outputs)

    def code(self, positions_m: Tensor) -> Tensor:
        """(..., L, source) position code, or a zero that broadcasts to it."""
        return torch.zeros_like(positions_m[..., :1]) if self.position is None else self.position(positions_m)

    def _expand_weights(self) -> tuple[Tensor, ...]:
        """The hidden layer's columns for the base, and those for the message."""
        return self.expand.weight.split([self.query.in_features, self.query.out_features], 1)

    def ask(self, base: Tensor, queried: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Queries (..., L, width), and the base's own share of the MLP's hidden layer (..., L, 2 width)."""
        on_base, on_message = self._expand_weights()
        own = F.linear(base, on_base, on_message @ self.message_norm.bias)
        return _positive(self.query(base if queried is None else queried)), own

    def summarise(
        self, keyed: Tensor, valued: Tensor, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """A source (..., L, source) as a summary (..., width, width) and key totals (..., heads, width).

        The output projection is merged into the summary, so it is paid once and not per query.
        """
        keys = _positive(self.key(keyed))
        if weights is not None:
            keys = keys * weights[..., None]
        parts = (x.chunk(HEADS, -1) for x in (keys, self.value(valued), _centred(self.merge.weight)))
        heads = [F.linear(key.mT @ value, merge) for key, value, merge in zip(*parts, strict=True)]
        of_head = torch.eye(HEADS, dtype=keys.dtype, device=keys.device)
        return torch.cat(heads, -2), keys.sum(-2, keepdim=True) * of_head.repeat_interleave(
            keys.shape[-1] // HEADS, 1
        )

    def answer(self, queries: Tensor, own: Tensor, summary: Tensor, totals: Tensor) -> Tensor:
        """(..., L, outputs) from the results of `ask` and `summarise`, whose leading axes broadcast."""
        shares = (totals @ queries.mT + _EPSILON).reciprocal().mT.contiguous()
        scaled = (queries.unflatten(-1, (HEADS, -1)) * shares[..., None]).flatten(-2)
        message = _standardised(scaled @ summary, self.message_norm.eps)
        hidden = F.linear(message, self._expand_weights()[1] * self.message_norm.weight).add_(own).relu_()
        output = _standardised(F.linear(hidden, _centred(self.contract.weight)), self.output_norm.eps)
        return torch.addcmul(self.output_norm.bias, output, self.output_norm.weight)

    def forward(self, base: Tensor, source: Tensor, source_positions_m: Tensor) -> Tensor:
        """Cross-attention. Positions enter the values only."""
        return self.answer(*self.ask(base), *self.summarise(source, source + self.code(source_positions_m)))
