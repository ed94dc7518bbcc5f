"""A table with the pair lists that it is judged on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from data_modules.pairs import MAIN_LIST, PairList
from data_modules.ragged import Ragged
from data_modules.store import Observations

_QUICK_PAIRS = 2048
_RETRIEVAL_VIEWS = 4


@dataclass(frozen=True)
class EvaluationSet:
    split: str
    table: Observations
    lists: dict[str, PairList]
    drawn: bool = False  # the lists were drawn, not read, so a run saves them

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.concatenate([pairs.rows for pairs in self.lists.values()])
        keys, inverse = np.unique(rows[:, 0] * len(self.table) + rows[:, 1], return_inverse=True)
        return np.stack(np.divmod(keys, len(self.table)), axis=1), inverse

    @property
    def rows(self) -> np.ndarray:
        """(U, 2) every pair of every list, once."""
        return self._distinct[0]

    def by_list(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Spread one value for each of `rows` over the lists."""
        ends = np.cumsum([len(pairs.same) for pairs in self.lists.values()])
        return dict(zip(self.lists, np.split(values[self._distinct[1]], ends[:-1]), strict=True))

    def get_metric_prefix(self, list_name: str) -> str:
        return f"{self.split}/{list_name}".rstrip("/")

    def select_pairs(self, mask: np.ndarray) -> "EvaluationSet":
        """The pairs that a (U,) mask over `rows` selects. A list with none is left out."""
        lists = {
            name: PairList(self.lists[name].rows[kept], self.lists[name].same[kept])
            for name, kept in self.by_list(mask).items()
            if kept.any()
        }
        return replace(self, lists=lists)

    def sample(self, pairs: int) -> "EvaluationSet":
        """A fixed sample of at most so many pairs of each list, with the list's share of positives."""
        lists = {}
        for name, each in self.lists.items():
            shuffled = np.random.default_rng(0).permutation(len(each.same))
            by_label, size = (
                shuffled[np.argsort(each.same[shuffled], kind="stable")],
                min(pairs, len(shuffled)),
            )
            chosen = np.sort(by_label[(2 * np.arange(size) + 1) * len(shuffled) // (2 * size)])
            lists[name] = PairList(each.rows[chosen], each.same[chosen])
        return replace(self, lists=lists)

    def quick(self) -> "EvaluationSet":
        """Part of the main list, for validation during training."""
        return replace(self, lists={MAIN_LIST: self.lists[MAIN_LIST]}).sample(_QUICK_PAIRS)

    def gallery(self, identities: int) -> np.ndarray:
        """Rows to rank: up to four listed crops, spread in time, of a fixed sample of identities."""
        pairs = self.lists[MAIN_LIST]
        rows = np.unique(pairs.rows[pairs.same])
        rows = rows[self.table.identity[rows] >= 0]
        rows = rows[np.argsort(self.table.numbers("timestamp_s")[rows], kind="stable")]
        tracks = Ragged.group(rows, self.table.identity[rows])
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(tracks.counts >= 2))[:identities]
        spread = np.linspace(0, 1, _RETRIEVAL_VIEWS) * (tracks.counts[chosen, None] - 1)
        return np.unique(tracks.values[tracks.starts[chosen, None] + spread.round().astype(np.int64)])
