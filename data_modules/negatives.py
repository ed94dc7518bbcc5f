"""Density-matched negatives: the core of Algorithm 1 of Therien et al. (WACV 2024)."""

from functools import cached_property

import numpy as np

from data_modules.errors import InputError
from data_modules.ragged import Ragged
from data_modules.store import Observations

BUCKETS = 21


def density_bucket(counts: np.ndarray) -> np.ndarray:
    """0 for an empty crop, and b + 1 for a count in [2^b, 2^(b+1))."""
    return np.minimum(np.frexp(counts)[1], BUCKETS - 1).astype(np.int64)


class Pools:
    """Rows grouped by a key, then by object. A draw is uniform over objects, then over the object's rows."""

    def __init__(self, table: Observations, rows: np.ndarray, keys: np.ndarray, size: int) -> None:
        self._identity = table.identity
        identity = table.identity[rows]
        objects = np.where(identity >= 0, identity, len(table) + rows)  # each false positive is its own
        cells, cell_of_row = np.unique(keys * 2 * len(table) + objects, return_inverse=True)
        self._rows_of_cell = Ragged.group(rows, cell_of_row)
        self._cells_of_key = Ragged.group(np.arange(len(cells)), cells // (2 * len(table)), size)
        self.sizes = self._cells_of_key.counts

    def draw(self, keys: np.ndarray, avoid: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A row from each pool of `keys`, not of the identity `avoid`. Each pool must hold another object."""
        rows = np.empty(len(keys), np.int64)
        todo = np.arange(len(keys))
        while todo.size:
            rows[todo] = self._rows_of_cell.draw(self._cells_of_key.draw(keys[todo], rng), rng)
            todo = todo[self._identity[rows[todo]] == avoid[todo]]
        return rows


def _stand_in_buckets(qualifies: np.ndarray) -> np.ndarray:
    """Along the last axis: the nearest qualifying bucket at or below, else the lowest; -1 with none."""
    below = np.maximum.accumulate(np.where(qualifies, np.arange(BUCKETS), -1), axis=-1)
    lowest = np.where(qualifies.any(-1), qualifies.argmax(-1), -1)
    return np.where(below >= 0, below, lowest[..., None])


class Negatives:
    """Draws another object of an anchor's class from a wanted density bucket.

    A class that cannot supply the wanted kind (true or false positive) supplies the other kind; one that
    can supply neither borrows from all classes.
    """

    def __init__(
        self, table: Observations, rows: np.ndarray, match_density: bool = True, min_false_positives: int = 2
    ) -> None:
        self._table, self._rows = table, rows
        self._bucket = density_bucket(table.point_counts) * match_density
        shape = (len(table.category_names), 2, BUCKETS)
        is_false = (table.identity[rows] < 0).astype(np.int64)
        keys = np.ravel_multi_index((table.category[rows], is_false, self._bucket[rows]), shape)
        self._pools = Pools(table, rows, keys, int(np.prod(shape)))
        needed = np.array([2, min_false_positives])[:, None]
        self._stand_in = _stand_in_buckets(self._pools.sizes.reshape(shape) >= needed)
        self.available = self._stand_in[:, :, 0] >= 0  # (classes, 2): true positives, false positives
        identity = table.identity[rows]
        if len(np.unique(identity[identity >= 0])) + is_false.sum() < 2:
            raise InputError(
                f"{table.table} has only one usable object, so no pair differs. Add more tracks."
            )

    @cached_property
    def _any_class(self) -> tuple[Pools, np.ndarray]:
        """Pools over all classes, and the pool that serves each bucket."""
        pools = Pools(self._table, self._rows, self._bucket[self._rows], BUCKETS)
        if pools.sizes.max() < 2:
            pools = Pools(self._table, self._rows, np.zeros_like(self._rows), BUCKETS)
        return pools, _stand_in_buckets(pools.sizes >= 2)

    def draw(self, like: np.ndarray, want_false: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each row of `like`, a row of its class and bucket but of another identity."""
        category, bucket, avoid = self._table.category[like], self._bucket[like], self._table.identity[like]
        kind = want_false.astype(np.int64)
        kind = np.where(self.available[category, kind], kind, 1 - kind)
        found = self.available[category, kind]
        keys = (category * 2 + kind) * BUCKETS + self._stand_in[category, kind, bucket]
        rows = np.empty(len(like), np.int64)
        rows[found] = self._pools.draw(keys[found], avoid[found], rng)
        if not found.all():
            pools, stand_in = self._any_class
            rows[~found] = pools.draw(stand_in[bucket[~found]], avoid[~found], rng)
        return rows

    def notes(self, categories: np.ndarray) -> list[str]:
        """What is done for those of `categories` that cannot supply both kinds of negative."""
        cases = {
            (True, False): "Too few false positives in {}: all negatives are other identities.",
            (False, True): "Too few comparable identities in {}: all negatives are false positives.",
            (False, False): "Too few comparable identities in {}: negatives come from all classes.",
        }
        notes = []
        for case, note in cases.items():
            codes = [code for code in np.unique(categories) if tuple(self.available[code]) == case]
            if codes:
                notes.append(note.format(", ".join(self._table.category_names[code] for code in codes)))
        return notes
