"""Felzenszwalb's 31-channel histograms of oriented gradients (TPAMI 2010)."""

import math

import numpy as np

from data_modules.compiling import compiled

CELL_PX = 4
_CLIP = np.float32(0.2)
_EPSILON = np.float32(1e-4 / (4 * CELL_PX**4))
# Tangents of the borders between the directions 0, 20, ... 80 degrees.
_TAN_10, _TAN_30, _TAN_50, _TAN_70 = (np.float32(math.tan(math.radians(a))) for a in (10, 30, 50, 70))


def fhog(grey: np.ndarray) -> np.ndarray:
    """(B, 31, H // 4, W // 4) float32 features of (B, H, W) grey levels in 0..1, at least 8 px a side.

    The channels are 18 signed directions, 9 unsigned ones and 4 gradient energies.
    """
    if grey.ndim != 3 or min(grey.shape[1:]) < 2 * CELL_PX:
        raise ValueError(f"FHOG needs (B, H, W) images of at least 8 px a side, not {grey.shape}.")
    features = np.zeros((len(grey), 31, grey.shape[1] // CELL_PX, grey.shape[2] // CELL_PX), np.float32)
    for image, out in zip(np.ascontiguousarray(grey, np.float32), features, strict=True):
        _vote(image, out)
        _normalise(out.reshape(31, -1), out.shape[2])
    return features


@compiled(error_model="numpy")
def _vote(grey: np.ndarray, out: np.ndarray) -> None:
    """Put the signed histograms into the first 18 channels."""
    height, width = grey.shape
    rows, columns = out.shape[1:]
    votes = np.zeros((rows + 2, columns + 2, 18), np.float32)  # a rim takes what falls off the map
    across, strength = np.empty(width, np.float32), np.empty(width, np.float32)
    direction = np.empty(width, np.uint32)
    half, one = np.float32(0.5), np.float32(1)
    for y in range(rows * CELL_PX):
        line, above, below = grey[y], grey[max(y - 1, 0)], grey[min(y + 1, height - 1)]
        for x in range(width - 2):
            across[x + 1] = half * (line[x + 2] - line[x])
        across[0], across[-1] = line[1] - line[0], line[-1] - line[-2]
        slope = half if 0 < y < height - 1 else one
        for x in range(width):  # no arctangent and no branch, so that it vectorises
            dx, dy = across[x], slope * (below[x] - above[x])
            strength[x] = math.sqrt(dx * dx + dy * dy) / np.float32(CELL_PX**2)
            run, rise = abs(dx), abs(dy)
            step = (rise > run * _TAN_10) + (rise > run * _TAN_30)
            step += (rise > run * _TAN_50) + (rise > run * _TAN_70)
            step = 9 - step if dx < 0 or (dx == 0 and dy < 0) else step
            direction[x] = 18 - step if dy < 0 and step > 0 else step
        upper, lower = votes[(y + 2) // CELL_PX], votes[(y + 2) // CELL_PX + 1]
        down = np.float32(((y + 2) % CELL_PX + 0.5) / CELL_PX)
        for x in range(columns * CELL_PX):
            cell, o = (x + 2) // CELL_PX, direction[x]
            right = strength[x] * (np.float32((x + 2) % CELL_PX) + half) / np.float32(CELL_PX)
            left = strength[x] - right
            upper[cell, o] += left * (one - down)
            upper[cell + 1, o] += right * (one - down)
            lower[cell, o] += left * down
            lower[cell + 1, o] += right * down
    for i in range(rows):
        for j in range(columns):
            gain = (8 / 7 if i == 0 or i == rows - 1 else 1) * (8 / 7 if j == 0 or j == columns - 1 else 1)
            for o in range(18):
                out[o, i, j] = np.float32(gain) * votes[i + 1, j + 1, o]


@compiled(error_model="numpy")
def _normalise(out: np.ndarray, columns: int) -> None:
    """Turn (31, cells), which starts with the signed histograms, into the features."""
    cells = out.shape[1]
    rows = cells // columns
    energy = np.zeros(cells, np.float32)
    for o in range(9):
        for c in range(cells):
            out[18 + o, c] = out[o, c] + out[o + 9, c]
            energy[c] += out[18 + o, c] * out[18 + o, c]
    blocks = np.empty(cells - columns - 1, np.float32)  # by their top left cell
    for c in range(len(blocks)):
        block = energy[c] + energy[c + 1] + energy[c + columns] + energy[c + columns + 1]
        blocks[c] = np.float32(1) / math.sqrt(block + _EPSILON)
    gains = np.empty((4, cells), np.float32)
    for k in range(4):
        for i in range(rows):
            first = min(max(i - k % 2, 0), rows - 2) * columns
            for j in range(columns):
                gains[k, i * columns + j] = blocks[first + min(max(j - k // 2, 0), columns - 2)]
    for o in range(27):
        channel, total = out[o], np.zeros(cells, np.float32)
        share = np.float32(0.2357 if o < 18 else 0)
        for k in range(4):
            gain, texture = gains[k], out[27 + k]
            for c in range(cells):
                clipped = min(channel[c] * gain[c], _CLIP)
                total[c] += clipped
                texture[c] += share * clipped
        for c in range(cells):
            channel[c] = np.float32(0.5) * total[c]
