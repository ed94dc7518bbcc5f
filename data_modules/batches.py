"""Whole batches as dataset items. Each depends on the seed, the epoch and its number alone."""

from collections.abc import Callable
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from data_modules.crops import Crops, Inputs, gather_crops, gather_points
from data_modules.evaluation_set import EvaluationSet
from data_modules.pairs import same_identity
from data_modules.sampling import PairSampler
from data_modules.store import Observations


class Shard(NamedTuple):
    """One rank's equal part of a step."""

    rank: int = 0
    world_size: int = 1

    def get_indices(self, total: int) -> tuple[np.ndarray, np.ndarray]:
        """This rank's indices below `total`, and which of them are real and not padding."""
        size = -(-total // self.world_size)
        index = np.arange(self.rank * size, (self.rank + 1) * size)
        return index % total, index < total


class Batch(NamedTuple):
    """One rank's part of a training step over n crops."""

    crops: Crops  # this rank's b crops
    own: Tensor  # (b,) their indices among the n
    identity: Tensor  # (n,) -1 for a false positive
    category: Tensor  # (n,)
    group: Tensor  # (n,) below n; equal for the crops of one object
    anchored: int  # in-batch: the leading crops that are views of anchors, each anchor's adjacent
    used: Tensor  # (u,) indices of the crops that this rank's pairs involve
    pairs: Tensor  # (m, 2) indices into `used`
    same: Tensor  # (m,) float32
    weights: Tensor  # (m,) the mean over ranks of each rank's weighted sum is the step's loss
    shapes_m: Tensor  # (b, S, 3) dense shapes of the own crops' identities; S is 0 unless asked for
    has_shape: Tensor  # (b,) float32
    seed: int
    views: int  # in-batch: crops per anchor
    # Takes the batch, on its device, and the share of training that is done.
    augment: "Callable[[Batch, float], Batch] | None"


class TrainingBatches(Dataset):
    """Item `epoch * len(self) + i` is batch i of that epoch. An epoch's batches are nearly equal in size."""

    def __init__(
        self,
        sampler: PairSampler,
        inputs: Inputs,
        batch_size: int,
        seed: int,
        shard: Shard,
        shape_points: int = 0,
        augment: Callable[[Batch, float], Batch] | None = None,
    ) -> None:
        self.sampler, self.inputs, self.batch_size = sampler, inputs, batch_size
        self.seed, self.shard, self.shape_points = seed, shard, shape_points
        self.augment, table = augment, sampler.table
        self._shape_row = np.full(len(table.track_ids) + 1, -1)  # the last entry serves false positives
        if shape_points:
            rows = np.flatnonzero((table.clouds["shape"].counts > 0) & (table.identity >= 0))
            self._shape_row[table.identity[rows]] = rows
        self._order = (-1, np.empty(0, np.int64))

    def __len__(self) -> int:
        return -(-len(self.sampler.anchors) // self.batch_size)

    def _anchors(self, epoch: int, number: int) -> np.ndarray:
        total = len(self.sampler.anchors)
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.seed, 0, epoch]).permutation(total)
        return self._order[1][number * total // len(self) : (number + 1) * total // len(self)]

    def __getitem__(self, step: int) -> Batch:
        table, rng = self.sampler.table, np.random.default_rng([self.seed, 1, step])
        draw = self.sampler.draw(self._anchors(*divmod(step, len(self))), rng)
        seed = int(rng.integers(2**62))
        own, _ = self.shard.get_indices(len(draw.rows))
        mine, real = self.shard.get_indices(len(draw.pairs))
        is_used = np.bincount(draw.pairs[mine].ravel(), minlength=len(draw.rows)) > 0
        identity = table.identity[draw.rows]
        objects = np.where(identity >= 0, identity, -1 - draw.rows)

        rng = np.random.default_rng([seed, self.shard.rank])
        shape_rows = self._shape_row[identity[own]]
        shapes = np.zeros((len(own), 0, 4), np.float32)
        if self.shape_points:
            shapes = gather_points(table.clouds["shape"], shape_rows, self.shape_points, "replace", rng)
        return Batch(
            crops=gather_crops(table, draw.rows[own], self.inputs, rng),
            own=torch.from_numpy(own),
            identity=torch.from_numpy(identity),
            category=torch.from_numpy(table.category[draw.rows]),
            group=torch.from_numpy(np.unique(objects, return_inverse=True)[1]),
            anchored=draw.anchored,
            used=torch.from_numpy(np.flatnonzero(is_used)),
            pairs=torch.from_numpy((np.cumsum(is_used) - 1)[draw.pairs[mine]]),
            same=torch.from_numpy(same_identity(table, draw.rows[draw.pairs[mine]])).float(),
            weights=torch.from_numpy(draw.weights[mine] * real * self.shard.world_size).float(),
            shapes_m=torch.from_numpy(shapes[..., :3]),
            has_shape=torch.from_numpy(shape_rows >= 0).float(),
            seed=seed,
            views=self.sampler.views,
            augment=self.augment,
        )


class Block(NamedTuple):
    """Some listed pairs, with each of their observations once."""

    crops: Crops
    pairs: Tensor  # (m, 2) indices into `crops`
    slots: Tensor  # (m,) the pairs' indices in the whole list


class PairBlocks(Dataset):
    """Listed pairs, (M, 2) table rows, in blocks of bounded memory that do not depend on the rank count."""

    def __init__(
        self, table: Observations, rows: np.ndarray, inputs: Inputs, size: int | None = None
    ) -> None:
        self.table, self.rows, self.inputs = table, rows, inputs
        # An identity's pairs are adjacent, so that they share crops. Identities are shuffled, so that the
        # first blocks are a sample of the whole list.
        identity_order = np.random.default_rng(0).permutation(len(table.track_ids) + 1)
        self._order = np.lexsort((rows[:, 0], identity_order[table.identity[rows[:, 0]]]))
        self._size = size or max(
            16, min(2**17 // max(inputs.points, 32), 2**24 // max(inputs.image_px**2, 1))
        )

    def __len__(self) -> int:
        return -(-len(self.rows) // self._size)

    def __getitem__(self, index: int) -> Block:
        """Past the end, blocks are empty, so that every rank can take equally many."""
        slots = self._order[index * self._size : (index + 1) * self._size]
        rows, pairs = np.unique(self.rows[slots].ravel(), return_inverse=True)
        crops = gather_crops(self.table, rows, self.inputs)
        return Block(crops, torch.from_numpy(pairs.reshape(-1, 2)), torch.from_numpy(slots))


class EvaluationBatch(NamedTuple):
    """A block of m pairs, with their labels."""

    block: Block
    ids: Tensor  # (m, 2) observation ids
    same: Tensor  # (m,) bool
    list_counts: Tensor  # (m, L) how often each of the L lists names the pair
    list_prefixes: tuple[str, ...]  # of each list's metrics, such as "val" and "val/same_scene"
    inputs: tuple  # the fields of the `Inputs` that the crops were gathered for


class EvaluationBatches(Dataset):
    """Every distinct pair of an evaluation's lists."""

    # Validation then has over ten batches, so that `limit_val_batches=0.1` selects one.
    _PAIRS_PER_BATCH = 192

    def __init__(self, evaluation: EvaluationSet, inputs: Inputs) -> None:
        self.evaluation, self.inputs = evaluation, inputs
        self._blocks = PairBlocks(evaluation.table, evaluation.rows, inputs, self._PAIRS_PER_BATCH)
        pair_count = len(evaluation.rows)
        slots_by_list = evaluation.by_list(np.arange(pair_count))
        self._list_counts = np.stack(
            [np.bincount(s, minlength=pair_count) for s in slots_by_list.values()], 1
        )
        self._same = np.zeros(pair_count, bool)
        for name, slots in slots_by_list.items():
            self._same[slots] = evaluation.lists[name].same

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, index: int) -> EvaluationBatch:
        block, evaluation = self._blocks[index], self.evaluation
        slots = block.slots.numpy()
        return EvaluationBatch(
            block,
            ids=torch.from_numpy(evaluation.table.ids[evaluation.rows[slots]]),
            same=torch.from_numpy(self._same[slots]),
            list_counts=torch.from_numpy(self._list_counts[slots]),
            list_prefixes=tuple(map(evaluation.get_metric_prefix, evaluation.lists)),
            inputs=astuple(self.inputs),
        )
