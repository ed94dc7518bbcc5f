"""Heads that reduce each observation to one vector before they compare."""

import torch
from torch import Tensor, nn

from data_modules.errors import InputError
from reid_lightning.models.blocks import classifier, mlp
from reid_lightning.models.interface import Features, Head, State
from reid_lightning.models.pooling import Pooling
from reid_lightning.models.registry import register


@register
class SymmetricMLP(Head):
    """A small MLP on (|a - b|, a * b, a + b) of two embeddings. Several tokens are averaged first.

    Args:
        hidden: Width of the hidden layer.
    """

    def __init__(self, dim: int, hidden: int = 64) -> None:
        super().__init__()
        self.pool = Pooling(dim, "mean")
        self.of_sum = nn.Linear(dim, hidden)
        self.of_difference = nn.Linear(dim, hidden, bias=False)
        self.of_product = nn.Linear(dim, hidden, bias=False)
        self.output = mlp(hidden, hidden // 2, 1)

    def prepare(self, features: Features) -> State:
        vector = self.pool(features.tokens, features.weights)
        return State({}, {"vector": vector, "term": self.of_sum(vector)})

    def _logits(self, a: State, b: State) -> Tensor:
        hidden = self.of_difference((a["vector"] - b["vector"]).abs()).add_(a["term"] + b["term"])
        return self.output(hidden.add_(self.of_product(a["vector"] * b["vector"])).relu_()).squeeze(-1)

    def forward(self, a: State, b: State) -> Tensor:
        return self._logits(a, b)


@register
class CommitteeHead(SymmetricMLP):
    """Compares each token with its counterpart, and averages the logits, as an ensemble.

    Args:
        hidden: Width of the hidden layer.
        temperature: Divides the logit when matching. A model is surer of its training identities than it
            should be of new ones.
        margin: Is then subtracted, for use where objects are more alike than those of the training data.
    """

    weighs_tokens = False  # a token's place matters

    def __init__(self, dim: int, hidden: int = 64, temperature: float = 1.0, margin: float = 0.0) -> None:
        super().__init__(dim, hidden)
        if not temperature > 0:
            raise InputError(f"The temperature is {temperature}. Give a value above 0.")
        self.temperature, self.margin = temperature, margin

    def prepare(self, features: Features) -> State:
        return State({}, {"vector": features.tokens, "term": self.of_sum(features.tokens)})

    def votes(self, a: State, b: State) -> Tensor:
        return self._logits(a, b)

    def forward(self, a: State, b: State) -> Tensor:
        return self._logits(a, b).mean(-1) / self.temperature - self.margin


@register
class ConcatHead(Head):
    """The paper's simplest baseline: pool each side, join the two, classify. (a, b) and (b, a) differ.

    Args:
        over_channels: To pool over channels, as the authors' code does, give the number of points. That ties
            the head to the point count and order. By default it takes maximum and mean over the points.
    """

    def __init__(self, dim: int, over_channels: int | None = None) -> None:
        super().__init__()
        self.weighs_tokens = over_channels is None
        self.pool = Pooling(dim, "max_mean")
        self.classifier = classifier(2 * (over_channels or self.pool.outputs), 32)

    def prepare(self, features: Features) -> State:
        tokens, _, weights = features
        return State({}, {"vector": self.pool(tokens, weights) if self.weighs_tokens else tokens.amax(-1)})

    def forward(self, a: State, b: State) -> Tensor:
        return self.classifier(torch.cat(torch.broadcast_tensors(a["vector"], b["vector"]), -1)).squeeze(-1)


@register
class MetricHead(Head):
    """Projects each observation to an embedding and scores a pair by minus the distance, for metric losses.

    The network's calibration turns that into a logit.

    Args:
        embedding: Size of the embedding.
        radius: Put embeddings on a sphere of this radius, or null to leave their length free.
    """

    def __init__(self, dim: int, embedding: int = 64, radius: float | None = None) -> None:
        super().__init__()
        if radius is not None and not radius > 0:
            raise InputError(f"The radius is {radius}. Give a value above 0, or null.")
        self.radius = radius
        self.pool = Pooling(dim, "mean")
        self.norm, self.linear = nn.BatchNorm1d(dim), nn.Linear(dim, embedding)

    def project(self, normed: Tensor) -> Tensor:
        free = self.linear(normed)
        return free if self.radius is None else self.radius * nn.functional.normalize(free, dim=-1)

    def prepare(self, features: Features) -> State:
        pooled = self.pool(features.tokens, features.weights)
        return State({}, {"vector": self.project(self.norm(pooled))})

    def forward(self, a: State, b: State) -> Tensor:
        return -torch.linalg.vector_norm(a["vector"] - b["vector"], dim=-1)
