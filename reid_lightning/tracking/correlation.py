"""Kernel ridge regression on all cyclic shifts of a patch (Henriques et al., TPAMI 2015).

Feature maps are (..., C, M, N) and spectra (..., C, M, N // 2 + 1). Leading axes broadcast.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import fft

Kernel = Literal["gaussian", "polynomial", "linear"]
_PEAK_WIDTH = 2.5  # label sigmas on each side of a peak that are not sidelobe


@dataclass(frozen=True)
class Correlator:
    """Trains and applies correlation filters on maps of one shape (M, N)."""

    shape: tuple[int, int]
    kernel: Kernel
    sigma: float  # of the Gaussian kernel
    degree: int  # of the polynomial kernel
    label_sigma_cells: float
    regularisation: float

    @cached_property
    def window(self) -> np.ndarray:
        """(M, N) symmetric Hann weights."""
        return np.outer(*map(np.hanning, self.shape)).astype(np.float32)

    @cached_property
    def _label_spectrum(self) -> np.ndarray:
        down, right = (_signed(np.arange(size), size) for size in self.shape)
        return fft.rfft2(np.exp(-(down[:, None] ** 2 + right**2) / (2 * self.label_sigma_cells**2))).real

    def _energy(self, spectra: np.ndarray) -> np.ndarray:
        """(..., 1, 1) squared norms by Parseval. Most columns of a half spectrum stand for two."""
        parts = spectra.view(spectra.real.dtype)
        by_part = np.einsum("...cij,...cij->...j", parts, parts).astype(np.float64)
        copies = np.where(2 * np.arange(spectra.shape[-1]) % self.shape[1], 2.0, 1.0).repeat(2)
        return (by_part * copies).sum(-1)[..., None, None] / (self.shape[0] * self.shape[1])

    def kernel_map(self, templates: np.ndarray, spectra: np.ndarray) -> np.ndarray:
        """(..., M, N) the kernel between each template and every shift of the new patch."""
        # In double precision from here on: the filter divides by values as small as the regularisation.
        products = fft.irfft2((templates.conj() * spectra).sum(-3).astype(np.complex128), self.shape)
        size = templates.shape[-3] * self.shape[0] * self.shape[1]
        if self.kernel == "linear":
            return products / size
        if self.kernel == "polynomial":
            return (products / size + 1) ** self.degree
        distances = np.maximum(self._energy(templates) + self._energy(spectra) - 2 * products, 0)
        return np.exp(distances / (-(self.sigma**2) * size))

    def train(self, templates: np.ndarray) -> np.ndarray:
        """(..., M, N // 2 + 1) the spectra of the dual weights, which are real."""
        own = fft.rfft2(self.kernel_map(templates, templates)).real
        return self._label_spectrum / (own + self.regularisation)

    def respond(self, weights: np.ndarray, templates: np.ndarray, spectra: np.ndarray) -> np.ndarray:
        """(..., M, N) responses. A peak at (i, j) means that the target moved i cells down and j right."""
        return fft.irfft2(weights * fft.rfft2(self.kernel_map(templates, spectra)), self.shape)

    def peak_to_sidelobe(self, responses: np.ndarray) -> np.ndarray:
        """(B,) how many standard deviations each peak of (B, M, N) stands above the rest of its map."""
        reach = max(_PEAK_WIDTH * self.label_sigma_cells, 1)
        far_rows, far_columns = (
            np.abs(_signed(np.arange(size) - at[:, None], size)) > min(reach, size // 4)
            for size, at in zip(self.shape, _highest(responses), strict=True)
        )
        sidelobe = far_rows[:, :, None] | far_columns[:, None]
        above = responses.max((1, 2)) - responses.mean((1, 2), where=sidelobe)
        return above / (responses.std((1, 2), where=sidelobe) + 1e-6)  # a flat map gives 0


def peak_shifts(responses: np.ndarray, subcell: bool = True) -> np.ndarray:
    """(B, 2) cells down and right to the peaks of (B, M, N), refined by a parabola along each axis."""
    each, (rows, columns) = np.arange(len(responses)), responses.shape[1:]
    i, j = _highest(responses)
    shifts = np.stack([_signed(i, rows), _signed(j, columns)], axis=1).astype(np.float64)
    if subcell:
        before = np.stack([responses[each, i - 1, j], responses[each, i, j - 1]], axis=1)
        after = np.stack([responses[each, (i + 1) % rows, j], responses[each, i, (j + 1) % columns]], axis=1)
        bend = 2 * (2 * responses[each, i, j, None] - before - after)
        shifts += np.divide(after - before, bend, out=np.zeros_like(shifts), where=bend > 0)
    return shifts


def _highest(responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.divmod(responses.reshape(len(responses), -1).argmax(1), responses.shape[2])


def _signed(index: np.ndarray, size: int) -> np.ndarray:
    """Cyclic indices as shifts: those from half the size on are negative."""
    return (index + size // 2) % size - size // 2
