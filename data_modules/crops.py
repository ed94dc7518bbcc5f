"""Observations as fixed-size tensors: what an encoder asks for, and how crops are gathered for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_modules.errors import InputError
from data_modules.images import read_image
from data_modules.ragged import Ragged
from data_modules.store import Observations
from data_modules.validation.intensity import require_intensity

Resampling = Literal["replace", "distinct"]
MAX_POINTS, MAX_IMAGE_PX = 4096, 1024  # `fixed_fractions` and images grow with the square of these


@dataclass(frozen=True)
class Inputs:
    """What an encoder reads. A checkpoint stores it, so the preprocessing travels with the weights."""

    points: int = 0  # per crop; 0 for a model that reads none
    resampling: Resampling = "replace"
    intensity: bool = False
    image_px: int = 0  # side of the square image; 0 for a model that reads none
    training_points: int = 0  # per crop in training, if not `points`

    def __post_init__(self) -> None:
        for name, most in (
            ("points", MAX_POINTS),
            ("training_points", MAX_POINTS),
            ("image_px", MAX_IMAGE_PX),
        ):
            if not 0 <= (value := getattr(self, name)) <= most:
                raise InputError(f"The model's {name} is {value}. Give from 0 to {most}.")

    @property
    def needs_image(self) -> bool:
        return self.image_px > 0 and self.points == 0


class Crops(NamedTuple):
    """A batch of observations. No id, time, pose or box size is here, so no model can use them."""

    points: Tensor  # (B, N, 4) float32: box-frame x, y, z in metres, and intensity (0 if it is not used)
    counts: Tensor  # (B,) float32: points before resampling
    images: Tensor  # (B, 3, S, S) uint8 RGB
    has_image: Tensor  # (B,) bool

    def select(self, index: slice | Tensor) -> Self:
        return type(self)(*(field[index] for field in self))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(field.to(device) for field in self))


def _draw_indices(counts: np.ndarray, mode: Resampling, bits: np.ndarray) -> np.ndarray:
    """(B, size) indices for `counts` (B, 1), from random uint32 `bits` (B, size)."""
    size = bits.shape[1]
    if mode == "replace":
        index = bits * counts
        index >>= 32
        exact = np.flatnonzero(counts == size)
        index[exact] = np.argsort(bits[exact], axis=1)
        return index
    # One point from each of `kept` equal strata. The high bits shuffle them, and the low ones pick the point.
    slots, kept = np.arange(size), np.minimum(counts, size)
    order = np.sort((slots >= kept) << 62 | bits.astype(np.int64) << 24 | slots, axis=1) & (2**24 - 1)
    strata = np.take_along_axis(order, slots % kept, axis=1)
    low, high = strata * counts // kept, (strata + 1) * counts // kept
    return low + ((bits & 0xFFFF) * (high - low) >> 16)


def _random_bits(source: np.random.BitGenerator, rows: int, size: int) -> np.ndarray:
    return source.random_raw((rows, (size + 1) // 2)).view(np.uint32)[:, :size]


@cache
def fixed_fractions(size: int, mode: Resampling) -> np.ndarray:
    """(size + 2, size): where evaluation samples a cloud, as shares of its length.

    Row n serves clouds of n points, and the last row all larger ones.
    """
    counts = np.array([1, *range(1, size + 1), size * 2**16])[:, None]
    # Raw bits, since NumPy keeps those the same across its versions. The low ones pick each stratum's middle.
    bits = _random_bits(np.random.PCG64(0), 1, size) & 0xFFFF0000 | 0x8000
    index = _draw_indices(counts, mode, np.tile(bits, (len(counts), 1)))
    index[size] = np.arange(size)
    return (index + 0.5) / counts


def resample_indices(
    counts: np.ndarray, size: int, mode: Resampling, rng: np.random.Generator | None
) -> np.ndarray:
    """(B, size) point indices for clouds of `counts` points, each at least 1.

    "replace" is the paper's rule: uniform draws with replacement, but a cloud of exactly `size` points
    keeps them all. "distinct" takes min(count, size) distinct points in random order, then cycles.
    Without `rng` the indices depend on the count alone, so an encoding never depends on its batch.
    """
    if rng is None:
        return (fixed_fractions(size, mode)[np.minimum(counts, size + 1)] * counts[:, None]).astype(np.int64)
    return _draw_indices(counts[:, None], mode, _random_bits(rng.bit_generator, len(counts), size))


def gather_points(
    clouds: Ragged, rows: np.ndarray, size: int, mode: Resampling, rng: np.random.Generator | None
) -> np.ndarray:
    """(B, size, 4) resampled points. An empty crop gives zeros."""
    counts = clouds.counts[rows]
    if size == 0 or len(clouds.values) == 0:
        return np.zeros((len(rows), size, 4), np.float32)
    index = resample_indices(np.maximum(counts, 1), size, mode, rng)
    points = np.take(clouds.values, clouds.starts[rows, None] + index, axis=0, mode="clip")
    points[counts == 0] = 0
    return points


def make_crops(
    clouds: Ragged | None,
    rows: np.ndarray,
    images: Iterable[Image.Image | None],
    inputs: Inputs,
    rng: np.random.Generator | None = None,
) -> Crops:
    """Crops from `rows` of `clouds`, and one image or None per row (read only if `inputs` wants images)."""
    size = inputs.points if rng is None else inputs.training_points or inputs.points
    if clouds is None:
        points, counts = np.zeros((len(rows), size, 4), np.float32), np.zeros(len(rows))
    else:
        points, counts = gather_points(clouds, rows, size, inputs.resampling, rng), clouds.counts[rows]
    if not inputs.intensity:
        points[..., 3] = 0
    side_px = inputs.image_px
    pixels = np.zeros((len(rows), side_px, side_px, 3), np.uint8)
    has_image = np.zeros(len(rows), bool)
    for index, image in enumerate(images if side_px else ()):
        if image is not None:
            pixels[index] = np.asarray(image.resize((side_px, side_px), Image.Resampling.BILINEAR))
            has_image[index] = True
    return Crops(
        torch.from_numpy(points),
        torch.from_numpy(counts.astype(np.float32)),
        torch.from_numpy(pixels).permute(0, 3, 1, 2),
        torch.from_numpy(has_image),
    )


def gather_crops(
    table: Observations, rows: np.ndarray, inputs: Inputs, rng: np.random.Generator | None = None
) -> Crops:
    """Crops for table rows. `rng` makes the resampling random, for training."""
    clouds = table.points_with_intensity if inputs.intensity else table.clouds.get("points")
    return make_crops(clouds, rows, (read_image(table, row) for row in rows), inputs, rng)


def check_readable(table: Observations, rows: np.ndarray | Sequence[int], inputs: Inputs) -> None:
    """Refuse a table that lacks what the model reads."""
    if inputs.needs_image:
        table.require(["image"], "an image model")
        if (blind := np.asarray(rows, np.int64)[~table.has_image[rows]]).size:
            raise InputError(
                f"Observation {table.ids[blind[0]]} of {table.table} has no image, which this model needs. "
                "List only pairs with images, or use a fusion model."
            )
    elif not (inputs.image_px and "image" in table.columns):
        table.require("xyz", "a point model")
    if inputs.intensity:
        require_intensity(table.intensity_fault)
