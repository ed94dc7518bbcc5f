"""The paper's symmetric matching head, and the one-sided STNet heads that it is compared with."""

import torch
from torch import Tensor, nn

from reid_lightning.models.attention import Attention
from reid_lightning.models.blocks import classifier
from reid_lightning.models.interface import Features, Head, State
from reid_lightning.models.neighbours import gather, nearest
from reid_lightning.models.pooling import Pooling, PoolingKind
from reid_lightning.models.registry import register


class _CrossAttentionHead(Head):
    """Two cross-attention blocks, pooling and a classifier."""

    def __init__(self, dim: int, groups: int, pooling: PoolingKind, positions: bool) -> None:
        super().__init__()
        self.first, self.second = (Attention(dim, dim, dim, dim, positions) for _ in range(2))
        self.pool = Pooling(dim, pooling)
        self.classifier = classifier(self.pool.outputs, groups)

    def prepare(self, features: Features) -> State:
        tokens, positions_m, weights = features
        queries, own = self.first.ask(tokens)
        summary, totals = self.first.summarise(tokens, tokens + self.first.code(positions_m), weights)
        per_token = {"tokens": tokens, "weights": weights, "queries": queries, "own": own}
        return State(
            per_token | {"code": self.second.code(positions_m)}, {"summary": summary, "totals": totals}
        )

    def _first_block(self, a: State, b: State) -> Tensor:
        return a["tokens"] + self.first.answer(a["queries"], a["own"], b["summary"], b["totals"])

    def _second_block(self, tokens: Tensor, source: Tensor, of: State) -> Tensor:
        summary = self.second.summarise(source, source + of["code"], of["weights"])
        return tokens + self.second.answer(*self.second.ask(tokens), *summary)


@register
class RTMM(_CrossAttentionHead):
    """The real-time matching module: both sides attend to each other twice, then are pooled together.

    Args:
        groups: Groups of the classifier's norms.
        pooling: How the tokens of both sides become one vector.
        positions: Whether token positions enter the values. Image tokens have none.
    """

    def __init__(
        self, dim: int, groups: int = 8, pooling: PoolingKind = "max_mean", positions: bool = True
    ) -> None:
        super().__init__(dim, groups, pooling, positions)

    def forward(self, a: State, b: State) -> Tensor:
        a1, b1 = self._first_block(a, b), self._first_block(b, a)
        tokens = torch.cat([self._second_block(a1, b1, b), self._second_block(b1, a1, a)], -2)
        weights = torch.cat([side["weights"].expand(*tokens.shape[:-2], -1) for side in (a, b)], -1)
        return self.classifier(self.pool(tokens, weights)).squeeze(-1)


class _LocalBlock(nn.Module):
    """Each token attends to its nearest neighbours in feature space."""

    def __init__(self, dim: int, neighbours: int = 48) -> None:
        super().__init__()
        self.neighbours, self.attention = neighbours, Attention(dim, dim, dim, dim)

    def forward(self, tokens: Tensor, positions_m: Tensor) -> Tensor:
        attention, flat = self.attention, tokens.flatten(0, -3)
        placed = (tokens + attention.code(positions_m)).flatten(0, -3)
        near = gather(placed, nearest(flat, flat, self.neighbours))
        asked = attention.ask(flat[:, :, None], placed[:, :, None])
        return tokens + attention.answer(*asked, *attention.summarise(near, near)).view_as(tokens)


@register
class STNetHead(_CrossAttentionHead):
    """Only the first observation is updated and pooled, so (a, b) and (b, a) differ.

    Args:
        local: Add STNet's own local block after each cross-attention block, as the original does.
        groups: Groups of the classifier's norms.
    """

    def __init__(self, dim: int, local: bool = False, groups: int = 8) -> None:
        super().__init__(dim, groups, "max_mean", positions=True)
        self.local = nn.ModuleList(_LocalBlock(dim) for _ in range(2 * local))
        self.weighs_tokens = not local  # repeats take up places among the neighbours

    def prepare(self, features: Features) -> State:
        state = super().prepare(features)
        return State(state.per_token | {"positions_m": features.positions_m}, state.per_crop)

    def forward(self, a: State, b: State) -> Tensor:
        def refine(tokens: Tensor, block: int) -> Tensor:
            return self.local[block](tokens, a["positions_m"]) if self.local else tokens

        tokens = refine(self._second_block(refine(self._first_block(a, b), 0), b["tokens"], b), 1)
        return self.classifier(self.pool(tokens, a["weights"])).squeeze(-1)
