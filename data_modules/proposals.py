"""Detected boxes with the points around them, as batches for a box refiner."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from data_modules.batches import Shard
from data_modules.crops import gather_points
from data_modules.geometry import CYLINDER_SCALE, iou_3d
from data_modules.ragged import Ragged
from data_modules.store import Observations

BLOCK = 256  # proposals refined at once
# The standard error of the poorest fresh proposals: along and across as shares of the side, up in metres,
# the three log sizes, and yaw in radians for a box 1 m long.
_ERROR = np.array([0.075, 0.09, 0.09, 0.09, 0.075, 0.06, 0.225])


class Proposals(NamedTuple):
    """One rank's b proposals. Each has its own frame, in which it lies at or near the origin."""

    points: Tensor  # (b, N, 4) x, y, z in metres, and intensity
    has_points: Tensor  # (b,) bool
    boxes: Tensor  # (b, 7)
    truth: Tensor  # (b, 7) the proposal itself where there is no true box
    own: Tensor  # (b,) training: places among the step's n proposals; evaluation: table rows
    real: Tensor  # (b,) bool: not padding
    iou: Tensor  # (n,) of every rank's proposals with their true boxes; 0 where there is none


def paired_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (K,) 3D IoUs of two (K, 7) lists of boxes, row by row."""
    parts = [iou_3d(a[i : i + 16], b[i : i + 16]).diagonal() for i in range(0, len(a), 16)]
    return np.concatenate([np.empty(0), *parts])


def in_box_frames(boxes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Each of (K, 7) `boxes` in the box frame of its row of `frames`."""
    shift = boxes[:, :3] - frames[:, :3]
    turned = (shift[:, 0] + 1j * shift[:, 1]) * np.exp(-1j * frames[:, 6])
    return np.column_stack([turned.real, turned.imag, shift[:, 2], boxes[:, 3:6], boxes[:, 6] - frames[:, 6]])


def stored_boxes(table: Observations, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The detections and their true boxes (NaN if none), both (K, 7) in the frames of the stored context."""
    boxes = table.numbers("box")[rows]
    return in_box_frames(boxes, boxes), in_box_frames(table.numbers("true_box")[rows], boxes)


def find_boxed_rows(table: Observations) -> np.ndarray:
    """The rows with a detected box. An invalid box is read as unknown."""
    return np.flatnonzero(~np.isnan(table.numbers("box")[:, 0]))


def sample_cylinders(
    clouds: Ragged, rows: np.ndarray, boxes: np.ndarray, size: int, rng: np.random.Generator | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """(K, size, 4) points of each cloud that lie in its box's cylinder, and (K,) whether there were any.

    Points are distinct while they last, then repeat in turn. Without `rng` they are spread evenly over the
    cloud, since any fixed uneven choice would favour the same beams in every box.
    """
    wanted = size if rng is None else 2 * size  # training moves boxes, so some points fall outside
    drawn = gather_points(clouds, rows, wanted, "distinct", rng)
    radius_m = CYLINDER_SCALE / 2 * np.hypot(boxes[:, 3:4], boxes[:, 4:5])
    inside = (drawn[..., 0] - boxes[:, :1]) ** 2 + (drawn[..., 1] - boxes[:, 1:2]) ** 2 <= radius_m**2
    inside &= clouds.counts[rows, None] > 0
    counts = inside.sum(axis=1)
    each = np.arange(len(rows))[:, None]
    chosen = np.argsort(~inside, axis=1, kind="stable")[each, np.arange(size) % counts[:, None].clip(1)]
    return drawn[each, chosen], counts > 0


def disturb(truth: np.ndarray, spread: float, rng: np.random.Generator) -> np.ndarray:
    """Fresh proposals for (K, 7) true boxes, from nearly exact ones to poor ones."""
    error = rng.normal(0, _ERROR, truth.shape) * rng.uniform(0, spread, (len(truth), 1))
    shift = (error[:, 0] * truth[:, 3] + 1j * error[:, 1] * truth[:, 4]) * np.exp(1j * truth[:, 6])
    centres = truth[:, :3] + np.column_stack([shift.real, shift.imag, error[:, 2]])
    yaws_rad = truth[:, 6] + error[:, 6] / truth[:, 3].clip(1) ** 0.75
    return np.column_stack([centres, truth[:, 3:6] * np.exp(error[:, 3:6]), yaws_rad])


def _proposals(
    points: np.ndarray,
    has_points: np.ndarray,
    boxes: np.ndarray,
    truth: np.ndarray,
    own: np.ndarray,
    real: np.ndarray,
    iou: np.ndarray,
) -> Proposals:
    arrays = points, has_points, boxes, np.where(np.isnan(truth), boxes, truth), own, real, iou
    return Proposals(*(torch.from_numpy(a.astype(np.float32) if a.dtype == float else a) for a in arrays))


def _overlaps(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return paired_iou(boxes, np.nan_to_num(truth))  # a box of no size overlaps nothing


class ProposalBatches(Dataset):
    """Item `epoch * len(self) + i` is batch i of that epoch. Every rank draws it all and keeps its share."""

    def __init__(
        self,
        table: Observations,
        rows: np.ndarray,
        points: int,
        batch_size: int,
        seed: int,
        shard: Shard,
        jitter: float,
        spread: float,
        scale: float,
        mirror: bool,
    ) -> None:
        self.table, self.rows, self.points, self.batch_size = table, rows, points, batch_size
        self.seed, self.shard = seed, shard
        self.jitter, self.spread, self.scale, self.mirror = jitter, spread, scale, mirror
        self._order = (-1, rows)

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batch_size)

    def __getitem__(self, step: int) -> Proposals:
        epoch, number = divmod(step, len(self))
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.seed, 0, epoch]).permutation(self.rows)
        total, rng = len(self.rows), np.random.default_rng([self.seed, 1, step])
        rows = self._order[1][number * total // len(self) : (number + 1) * total // len(self)]
        boxes, truth = stored_boxes(self.table, rows)
        fresh = (rng.random(len(rows)) < self.jitter) & ~np.isnan(truth[:, 0])
        boxes[fresh] = disturb(truth[fresh], self.spread, rng)
        points, has_points = sample_cylinders(self.table.clouds["context"], rows, boxes, self.points, rng)
        iou = _overlaps(boxes, truth)

        zoom = np.exp(rng.uniform(-self.scale, self.scale, (len(rows), 1)))
        side = np.where(self.mirror & (rng.random((len(rows), 1)) < 0.5), -1, 1)
        factors = np.hstack([zoom, zoom * side, zoom, zoom, zoom, zoom, side])
        points[..., :3] *= factors[:, None, :3].astype(np.float32)
        own, real = self.shard.get_indices(len(rows))
        boxes, truth = (boxes * factors)[own], (truth * factors)[own]
        return _proposals(points[own], has_points[own], boxes, truth, own, real, iou)


class ProposalBlock(NamedTuple):
    """Some of a table's b detections, to evaluate on."""

    proposals: Proposals
    ids: Tensor  # (b,) observation ids
    has_truth: Tensor  # (b,) bool
    table_boxes: np.ndarray  # (b, 7) float64, the detections in the table's frame
    split: str


class ProposalBlocks(Dataset):
    """A table's detections as they are, in blocks that do not depend on the rank count."""

    def __init__(self, split: str, table: Observations, points: int) -> None:
        self.split, self.table, self.points = split, table, points
        self._rows = find_boxed_rows(table)

    def __len__(self) -> int:
        return -(-len(self._rows) // BLOCK)

    def __getitem__(self, index: int) -> ProposalBlock:
        """Past the end, blocks are empty, so that every rank can take equally many."""
        rows = self._rows[index * BLOCK : (index + 1) * BLOCK]
        boxes, truth = stored_boxes(self.table, rows)
        points, has_points = sample_cylinders(self.table.clouds["context"], rows, boxes, self.points)
        real = np.ones(len(rows), bool)
        return ProposalBlock(
            _proposals(points, has_points, boxes, truth, rows, real, _overlaps(boxes, truth)),
            ids=torch.from_numpy(self.table.ids[rows]),
            has_truth=torch.from_numpy(~np.isnan(truth[:, 0])),
            table_boxes=self.table.numbers("box")[rows].astype(np.float64),
            split=self.split,
        )
