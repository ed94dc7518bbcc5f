"""Training pairs. An epoch visits each anchor identity once; a whole batch is drawn at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from data_modules.errors import InputError
from data_modules.negatives import Negatives, density_bucket
from data_modules.ragged import Ragged
from data_modules.store import Observations


@dataclass(frozen=True)
class Draw:
    """The observations and pairs of one step, for all ranks together."""

    rows: np.ndarray  # (n,) table rows
    pairs: np.ndarray  # (M, 2) indices into `rows`
    weights: np.ndarray  # (M,) each pair's share of the loss; they sum to 1
    anchored: int = 0  # in-batch: the leading rows that are views of anchors


def anchor_rows(table: Observations, rows: np.ndarray, min_observations: int) -> Ragged:
    """The rows of each identity that has at least `min_observations` among `rows`."""
    real = rows[table.identity[rows] >= 0]
    tracks = Ragged.group(real, table.identity[real])
    enough = tracks.counts >= min_observations
    if not enough.any():
        raise InputError(
            f"No identity of {table.table} has {min_observations} usable observations. Check track_id and "
            "the filters --data.min_observations, --data.min_points and --data.require_image."
        )
    return Ragged(tracks.values, tracks.starts[enough], tracks.counts[enough])


class PairSampler(ABC):
    views = 0  # crops per anchor, where a batch pairs up its own crops

    def __init__(
        self, table: Observations, rows: np.ndarray, min_observations: int, match_density: bool
    ) -> None:
        self.table = table
        self.anchors = anchor_rows(table, rows, min_observations)
        self.negatives = Negatives(table, rows, match_density)

    def notes(self) -> list[str]:
        return self.negatives.notes(self.table.category[self.anchors.values[self.anchors.starts]])

    def _views(self, anchors: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """(anchors, count) uniform rows of each anchor, distinct as far as it has enough."""
        sizes = self.anchors.counts[anchors]
        chosen = np.empty((len(anchors), count), np.int64)
        for view in range(count):
            index = rng.integers(np.maximum(sizes - view, 1))
            for taken in np.sort(chosen[:, :view], axis=1).T:
                index += index >= taken
            chosen[:, view] = np.where(view < sizes, index, chosen[np.arange(len(anchors)), view % sizes])
        return self.anchors.values[self.anchors.starts[anchors, None] + chosen]

    @abstractmethod
    def draw(self, anchors: np.ndarray, rng: np.random.Generator) -> Draw:
        """One batch for `anchors`, which index `self.anchors`."""


class ListedPairs(PairSampler):
    """One pair per anchor: half positives, a quarter other identities, a quarter false positives.

    With `match_density` this is Algorithm 1: a negative's second crop has the density distribution of the
    anchor's own crops, so the point count does not give the label away. Pair i is rows 2i and 2i + 1.
    """

    def draw(self, anchors: np.ndarray, rng: np.random.Generator) -> Draw:
        count = len(anchors)
        rows = self._views(anchors, 2, rng)
        negative = np.flatnonzero(rng.random(count) < 0.5)
        like = self.anchors.draw(anchors[negative], rng)
        rows[negative, 1] = self.negatives.draw(like, rng.random(len(negative)) < 0.5, rng)
        return Draw(rows.ravel(), np.arange(2 * count).reshape(-1, 2), np.full(count, 1 / count))


class InBatchPairs(PairSampler):
    """Several views of each anchor, then false positives. Crops of one class meet each other as negatives.

    Weights make the expected loss resemble Algorithm 1's: positives and negatives count equally, and a
    crop's negatives have the density distribution of its positives.
    """

    FALSE_POSITIVES_PER_ANCHOR = 0.5
    _BUCKET_DECAY = 3.0  # a neighbouring bucket stands in only when the wanted one is absent or nearly so

    def __init__(
        self, table: Observations, rows: np.ndarray, min_observations: int, views: int, negatives: int | None
    ) -> None:
        super().__init__(table, rows, min_observations, match_density=True)
        self.views, self.negatives_per_crop = views, negatives

    def draw(self, anchors: np.ndarray, rng: np.random.Generator) -> Draw:
        views = self._views(anchors, self.views, rng)
        extras = int(np.ceil(len(anchors) * self.FALSE_POSITIVES_PER_ANCHOR))
        like = views[:extras, 0]
        # An anchor that is alone in its class gets a negative drawn for it, as a listed pair would.
        category = self.table.category[views[:, 0]]
        alone = views[np.bincount(category)[category] == 1, 0]
        like = like[self.negatives.available[self.table.category[like], 1]]
        wanted = np.concatenate([like, alone])
        drawn = self.negatives.draw(wanted, np.arange(len(wanted)) < len(like), rng)
        rows = np.concatenate([views.ravel(), drawn])

        first, second = np.triu_indices(self.views, 1)
        base = self.views * np.arange(len(anchors))[:, None]
        positives = np.stack([base + first, base + second], -1).reshape(-1, 2)
        negatives, weights = self._weighted_negatives(rows, views.size, rng)
        weights = np.concatenate([np.full(len(positives), 1 / len(positives)), weights / weights.sum()]) / 2
        return Draw(rows, np.concatenate([positives, negatives]), weights, views.size)

    def _weighted_negatives(
        self, rows: np.ndarray, anchored: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Negative pairs for the first `anchored` rows, and their weights."""
        identity, category = self.table.identity[rows], self.table.category[rows]
        differs = identity[:anchored, None] != identity
        allowed = differs & (category[:anchored, None] == category)
        allowed = np.where(allowed.any(1, keepdims=True), allowed, differs)

        buckets, bucket = np.unique(density_bucket(self.table.point_counts[rows]), return_inverse=True)
        nearness = np.exp(-self._BUCKET_DECAY * np.abs(buckets[bucket, None] - buckets)).astype(np.float32)
        own = np.eye(len(buckets), dtype=np.float32)[bucket[:anchored]].reshape(-1, self.views, len(buckets))
        wanted = (own.sum(1, keepdims=True) - own).reshape(anchored, -1)  # buckets of each crop's positives
        weights = np.zeros(allowed.shape, np.float32)
        for kind in filter(np.any, (identity >= 0, identity < 0)):  # both kinds count equally
            mask = (allowed & kind).astype(np.float32)
            weights += mask * ((wanted / np.maximum(mask @ nearness, 1e-30)) @ nearness.T)
        weights /= weights.sum(1, keepdims=True)

        if self.negatives_per_crop is None:
            weights[:, :anchored] = np.triu(weights[:, :anchored] + weights[:, :anchored].T)  # each pair once
            return np.argwhere(weights), weights[weights > 0].astype(np.float64)
        # Systematic sampling keeps the expected loss, for heads that cannot afford every pair.
        ticks = (np.arange(self.negatives_per_crop) + rng.random((anchored, 1))) / self.negatives_per_crop
        cumulative = np.cumsum(weights, axis=1, dtype=np.float64)
        offsets = np.arange(anchored)[:, None]
        cells = np.searchsorted((cumulative / cumulative[:, -1:] + offsets).ravel(), ticks + offsets, "right")
        cells, repeats = np.unique(cells, return_counts=True)
        return np.stack(np.divmod(cells, len(rows)), -1), repeats.astype(np.float64)
