"""Algorithm 1 pair by pair, over one file per observation, which is how the paper's authors store theirs."""

from collections import defaultdict

import numpy as np
import torch
from torch.utils.data import Dataset


class PerItemPairs(Dataset):
    """Item i is one pair for anchor i. Everything but the points is indexed in memory beforehand."""

    def __init__(self, table, folder, points=128):
        self.points, self.rng = points, np.random.default_rng(0)
        self.paths, self.places = {}, {}
        tracks, pools = defaultdict(list), defaultdict(lambda: defaultdict(list))
        for row in np.flatnonzero(table.point_counts >= 2).tolist():
            identity = int(table.identity[row])
            name = identity if identity >= 0 else f"FP_{row}"
            path = folder / str(name) / str(row) / "pts_xyz.bin"
            path.parent.mkdir(parents=True)
            table.clouds["points"][row][:, :3].copy().tofile(path)
            self.paths[row] = str(path)
            self.places[row] = int(table.category[row]), int(table.point_counts[row]).bit_length()
            tracks[name].append(row)
            pools[(*self.places[row], identity < 0)][name].append(row)
        self.anchors = [(name, rows) for name, rows in tracks.items() if len(rows) >= 3]
        self.pools = {key: list(pool.items()) for key, pool in pools.items() if len(pool) >= 2}

    def __len__(self):
        return len(self.anchors)

    def _any(self, items):
        return items[self.rng.integers(len(items))]

    def _negative(self, anchor, rows):
        category, bucket = self.places[self._any(rows)]
        false = self.rng.random() < 0.5
        keys = (
            (category, lower, kind)
            for kind in (false, not false)
            for lower in (*range(bucket, 0, -1), *range(bucket + 1, 21))
        )
        pool = self.pools[next(key for key in keys if key in self.pools)]
        while (other := self._any(pool))[0] == anchor:
            pass
        return self._any(other[1])

    def _load(self, row):
        cloud = np.fromfile(self.paths[row], np.float32).reshape(-1, 3)
        return torch.from_numpy(cloud.take(self.rng.integers(len(cloud), size=self.points), axis=0))

    def __getitem__(self, item):
        anchor, rows = self.anchors[item]
        first, same = self._any(rows), self.rng.random() < 0.5
        while (second := self._any(rows) if same else self._negative(anchor, rows)) == first:
            pass
        return self._load(first), self._load(second), same
