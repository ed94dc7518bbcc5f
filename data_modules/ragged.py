"""Arrays of varying length, kept in one block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Item i is `values[starts[i] : starts[i] + counts[i]]`. A missing item has count 0."""

    values: np.ndarray  # (total, ...)
    starts: np.ndarray  # (N,) int64
    counts: np.ndarray  # (N,) int64

    @classmethod
    def from_counts(cls, values: np.ndarray, counts: np.ndarray | Sequence[int]) -> Self:
        counts = np.asarray(counts, np.int64)
        return cls(values, np.cumsum(counts) - counts, counts)

    @classmethod
    def group(cls, values: np.ndarray, keys: np.ndarray, size: int = 0) -> Self:
        """Item k holds the `values` whose key is k, in their given order. There are at least `size` items."""
        return cls.from_counts(values[np.argsort(keys, kind="stable")], np.bincount(keys, minlength=size))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, item: int | np.integer) -> np.ndarray:
        return self.values[self.starts[item] : self.starts[item] + self.counts[item]]

    def clear_items(self, mask: np.ndarray) -> Self:
        """A view of the same values in which the items of the (N,) `mask` are empty."""
        return type(self)(self.values, self.starts, np.where(mask, 0, self.counts)) if mask.any() else self

    def draw(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One uniform value from each of `items`, none of which may be empty."""
        return self.values[self.starts[items] + rng.integers(self.counts[items])]
