"""Plain versions of FHOG and of kernel regression on shifts, and made-up videos with known boxes."""

import itertools
import math

import numpy as np
from scipy import ndimage


def plain_fhog(grey, cell=4):
    """(31, rows, columns) features of one image, a pixel and a cell at a time."""
    rows, columns = grey.shape[0] // cell, grey.shape[1] // cell
    dy, dx = np.gradient(grey.astype(float))
    signed = np.zeros((18, rows, columns))
    for y, x in itertools.product(range(rows * cell), range(columns * cell)):
        direction = round(math.degrees(math.atan2(dy[y, x], dx[y, x])) / 20) % 18
        down = np.maximum(1 - np.abs((y + 0.5) / cell - 0.5 - np.arange(rows)), 0)
        across = np.maximum(1 - np.abs((x + 0.5) / cell - 0.5 - np.arange(columns)), 0)
        signed[direction] += np.outer(down, across) * math.hypot(dx[y, x], dy[y, x]) / cell**2
    signed[:, [0, -1]] *= 8 / 7
    signed[:, :, [0, -1]] *= 8 / 7
    both = np.concatenate([signed, signed[:9] + signed[9:]])
    energy = (both[18:] ** 2).sum(0)
    features = np.zeros((31, rows, columns))
    for i, j in itertools.product(range(rows), range(columns)):
        for k, (left, top) in enumerate(itertools.product((j, j - 1), (i, i - 1))):
            top, left = np.clip(top, 0, rows - 2), np.clip(left, 0, columns - 2)
            norm = math.sqrt(energy[top : top + 2, left : left + 2].sum() + 1e-4 / (4 * cell**4))
            clipped = np.minimum(both[:, i, j] / norm, 0.2)
            features[:27, i, j] += 0.5 * clipped
            features[27 + k, i, j] = 0.2357 * clipped[:18].sum()
    return features


def dense_regression(x, z, kernel, label_sigma, regularisation):
    """The (M, N) dual weights from all shifts of x (C, M, N), and the prediction for each shift of z."""
    rows, columns = x.shape[1:]
    shifts = list(itertools.product(range(rows), range(columns)))
    samples, probes = ([np.roll(each, (-i, -j), (1, 2)) for i, j in shifts] for each in (x, z))
    squares = np.array([min(i, rows - i) ** 2 + min(j, columns - j) ** 2 for i, j in shifts])
    gram = np.array([[kernel(a, b) for b in samples] for a in samples])
    weights = np.linalg.solve(
        gram + regularisation * np.eye(len(shifts)), np.exp(-squares / (2 * label_sigma**2))
    )
    predictions = np.array([[kernel(a, b) for b in samples] for a in probes]) @ weights
    return weights.reshape(rows, columns), predictions.reshape(rows, columns)


def texture(rng, height, width):
    """(height, width, 3) uint8 blotches, fine and coarse."""
    layers = sum(
        size * ndimage.gaussian_filter(rng.normal(size=(height, width, 3)), (size, size, 0.7))
        for size in (1, 2.5, 6)
    )
    return (128 + 45 * layers / layers.std()).clip(0, 255).astype(np.uint8)


def paste(background, target, box):
    """A copy of `background` with `target` stretched over a box whose edges need not be whole pixels."""
    x, y, width, height = box
    down = (np.arange(background.shape[0]) + 0.5 - y) / height
    across = (np.arange(background.shape[1]) + 0.5 - x) / width
    rows, columns = (np.flatnonzero((share >= 0) & (share < 1)) for share in (down, across))
    at = np.meshgrid(down[rows] * len(target) - 0.5, across[columns] * target.shape[1] - 0.5, indexing="ij")
    image = background.copy()
    for c in range(3):
        image[rows[:, None], columns, c] = ndimage.map_coordinates(
            target[..., c], at, order=1, mode="nearest"
        )
    return image
