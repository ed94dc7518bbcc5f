"""The one interface through which any encoder fits any head."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from data_modules.crops import Crops, Inputs


class Features(NamedTuple):
    """What an encoder makes of B observations: L tokens each. A global embedding is one token."""

    tokens: Tensor  # (B, L, D)
    positions_m: Tensor  # (B, L, 3) in the box frame; zeros where tokens have no place
    weights: Tensor  # (B, L) how often each token counts. One of weight 0 must repeat another

    @classmethod
    def of(cls, tokens: Tensor, positions_m: Tensor | None = None) -> Self:
        if positions_m is None:
            positions_m = tokens.new_zeros(*tokens.shape[:2], 3)
        return cls(tokens, positions_m, tokens.new_ones(tokens.shape[:2]))


@dataclass(frozen=True)
class State:
    """All that a head can work out about observations before it knows their partners."""

    per_token: dict[str, Tensor]  # each (B, L, ...)
    per_crop: dict[str, Tensor]  # each (B, ...)

    def __getitem__(self, name: str) -> Tensor:
        return self.per_token[name] if name in self.per_token else self.per_crop[name]

    def take(self, index: Tensor, length: int | None = None) -> "State":
        """The observations at `index`, whose shape replaces B, cut to their first `length` tokens."""

        def rows(value: Tensor) -> Tensor:
            return value.index_select(0, index.flatten()).unflatten(0, index.shape)

        return State(
            {name: rows(value[:, :length]) for name, value in self.per_token.items()},
            {name: rows(value) for name, value in self.per_crop.items()},
        )

    @staticmethod
    def join(states: "list[State]") -> "State":
        return State(
            {name: torch.cat([state[name] for state in states]) for name in states[0].per_token},
            {name: torch.cat([state[name] for state in states]) for name in states[0].per_crop},
        )


class Encoder(nn.Module):
    """Turns crops into features. In evaluation mode, a crop's features depend on that crop alone."""

    inputs: Inputs
    dim: int  # D, the width of a token
    pointwise = False  # token i belongs to input point i, and repeated points give equal tokens
    crops_per_chunk = 16  # per core at inference: as many as keep the work in the cache

    def forward(self, crops: Crops) -> Features:
        raise NotImplementedError


class Head(nn.Module):
    """Compares two observations. Its constructor's first argument is the encoder's `dim`."""

    weighs_tokens = True  # a token of weight n acts as n copies of it, so repeats can be folded

    def prepare(self, features: Features) -> State:
        """The work that is done once per observation."""
        raise NotImplementedError

    def forward(self, a: State, b: State) -> Tensor:
        """Logits, higher for more alike. Leading axes broadcast: (M,) with (M,), or (A, 1) with (1, B)."""
        raise NotImplementedError

    def votes(self, a: State, b: State) -> Tensor:
        """(..., K) the logits that training judges, each on its own. An ensemble has one per member."""
        return self(a, b)[..., None]
