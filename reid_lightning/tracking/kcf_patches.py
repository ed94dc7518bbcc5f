"""Checking images and 2D boxes, and resampling what lies around the boxes to one size.

A 2D box is `(x, y, width, height)` in pixels, from its top left corner. Pixel i spans i to i + 1.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from data_modules.compiling import compiled
from data_modules.errors import InputError

_MAX_IMAGES_WIDE = 2


def as_rgb(image: ArrayLike) -> np.ndarray:
    """An RGB or grey image as read-only, contiguous (H, W, 3) uint8."""
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        pixels = np.stack([pixels] * 3, axis=2)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InputError(f"The image has the shape {np.shape(image)}. Give (H, W, 3) RGB or (H, W) grey.")
    if pixels.dtype != np.uint8:
        raise InputError(f"The image holds {pixels.dtype}. Give uint8 values from 0 to 255.")
    pixels = np.ascontiguousarray(pixels).view()
    pixels.flags.writeable = False  # numba would compile once for each kind
    return pixels


def _faults(boxes: np.ndarray, image: np.ndarray) -> dict[str, np.ndarray]:
    height, width = image.shape[:2]
    corner, size, limit = boxes[:, :2], boxes[:, 2:], np.array([width, height])
    return {
        "is not finite": ~np.isfinite(boxes),
        "is less than a pixel wide or high": size < 1,
        f"lies outside the image of {width} x {height} px": (corner >= limit) | (corner <= -size),
        f"is far larger than the image of {width} x {height} px": size > _MAX_IMAGES_WIDE * limit,
    }


def trackable(boxes: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Which of (B, 4) boxes `as_boxes` accepts."""
    return ~np.hstack(list(_faults(boxes, image).values())).any(1)


def as_boxes(boxes: ArrayLike, image: np.ndarray) -> np.ndarray:
    """A (B, 4) float64 copy of boxes, each of which shows some of the image."""
    remedy = "Give each box as (x, y, width, height) in pixels, from its top left corner."
    try:
        checked = np.array(boxes, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"The boxes are not rows of numbers. {remedy}") from None
    if checked.shape == (0,):
        return checked.reshape(0, 4)
    if checked.ndim != 2 or checked.shape[1] != 4:
        raise InputError(f"The boxes have the shape {checked.shape}, not (B, 4). {remedy}")
    for fault, bad in _faults(checked, image).items():
        if bad.any():
            shown = ", ".join(f"{value:g}" for value in checked[bad.any(1).argmax()])
            raise InputError(f"The box ({shown}) {fault}. {remedy}")
    return checked


def centres(boxes: np.ndarray) -> np.ndarray:
    """The (..., 2) x and y of the middles of (..., 4) boxes."""
    return boxes[..., :2] + boxes[..., 2:] / 2


def scaled(boxes: np.ndarray, factors: np.ndarray | float) -> np.ndarray:
    """(..., 4) boxes grown about their centres by factors that broadcast with (..., 1)."""
    sizes = boxes[..., 2:] * factors
    return np.concatenate([boxes[..., :2] + (boxes[..., 2:] - sizes) / 2, sizes], axis=-1)


def resample(image: np.ndarray, boxes: np.ndarray, side_px: int) -> np.ndarray:
    """(B, 3, side, side) float32 in 0..1: each box of an `as_rgb` image, antialiased. The border repeats."""
    patches = np.empty((len(boxes), 3, side_px, side_px), np.float32)
    height, width = image.shape[:2]
    for (x, y, box_width, box_height), patch in zip(boxes.tolist(), patches, strict=True):
        down, across = _taps(y, box_height, side_px, height), _taps(x, box_width, side_px, width)
        _filter(image.reshape(height, -1), *down, *across, patch)
    return patches


@compiled(error_model="numpy")
def _taps(start: float, length: float, count: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The (count, taps) pixels and weights of a triangle filter that widens when it shrinks the image."""
    step = length / count
    reach = max(step, 1.0)
    taps = math.ceil(2 * reach)
    pixels, weights = np.empty((count, taps), np.uint32), np.empty((count, taps), np.float32)
    for i in range(count):
        middle = start + (i + 0.5) * step - 0.5
        first, total = math.floor(middle - reach) + 1, 0.0
        for k in range(taps):
            pixels[i, k] = min(max(first + k, 0), limit - 1)
            weights[i, k] = max(reach - abs(first + k - middle), 0.0)
            total += weights[i, k]
        for k in range(taps):
            weights[i, k] /= total
    return pixels, weights


@compiled(fastmath={"contract"})
def _filter(
    image: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    patch: np.ndarray,
) -> None:
    left, right = 3 * columns[0, 0], 3 * columns[-1, -1] + 3
    whole_line = np.empty(image.shape[1], np.float32)
    line, by_pixel = whole_line[left:right], whole_line.reshape(-1, 3)
    for i in range(len(rows)):
        line[:] = 0
        for k in range(rows.shape[1]):
            source, weight = image[rows[i, k]][left:right], row_weights[i, k] / np.float32(255)
            for x in range(len(line)):
                line[x] += weight * np.float32(source[x])
        for j in range(len(columns)):
            red = green = blue = np.float32(0)
            for k in range(columns.shape[1]):
                column, weight = columns[j, k], column_weights[j, k]
                red += weight * by_pixel[column, 0]
                green += weight * by_pixel[column, 1]
                blue += weight * by_pixel[column, 2]
            patch[0, i, j], patch[1, i, j], patch[2, i, j] = red, green, blue
