"""The settings of a correlation filter, and the features and the correlator that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy import fft

from data_modules.errors import InputError, unknown_name
from reid_lightning.tracking.correlation import Correlator, Kernel
from reid_lightning.tracking.fhog import CELL_PX, fhog
from reid_lightning.tracking.kcf_patches import resample, scaled

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class _Defaults(NamedTuple):
    cell_px: int
    sigma: float
    degree: int
    learning_rate: float
    min_psr: float


_BY_FEATURES = {"hog": _Defaults(CELL_PX, 0.5, 9, 0.02, 7), "raw": _Defaults(1, 0.2, 7, 0.075, 4)}


@dataclass(frozen=True)
class KCFSettings:
    """How targets are described, found and learnt. None stands for the usual value for the features.

    Args:
        kernel: "gaussian", "polynomial" or "linear".
        features: "hog" is FHOG on cells of 4 px, and "raw" the grey levels.
        colour_weight: Above 0, adds each cell's mean red, green and blue, times this weight.
        patch_px: Every patch is resampled to a square of this side, so that all targets share a batch.
        context: The patch's size as a multiple of the target's. It bounds the motion between two frames.
        sigma: The width of the Gaussian kernel.
        degree: The degree of the polynomial kernel.
        regularisation: The ridge penalty.
        label_sigma: The width of the wanted peak, as a share of the target's size.
        learning_rate: The newest frame's share of the model, from 0 to 1.
        subcell: Locate the peak between cells.
        scale_step: Also try boxes this much larger and smaller. 1 keeps the size, and is twice as fast.
        min_psr: A target is lost while its peak-to-sidelobe ratio is below this. 0 turns the test off.
        recover: Before calling a target lost, search a region about twice as wide.
    """

    kernel: Kernel = "gaussian"
    features: Literal["hog", "raw"] = "hog"
    colour_weight: float = 0.0
    patch_px: int = 96
    context: float = 2.5
    sigma: float | None = None
    degree: int | None = None
    regularisation: float = 1e-4
    label_sigma: float = 0.1
    learning_rate: float | None = None
    subcell: bool = True
    scale_step: float = 1.05
    min_psr: float | None = None
    recover: bool = True

    def __post_init__(self) -> None:
        if self.kernel not in get_args(Kernel):
            raise unknown_name("kernel", str(self.kernel), get_args(Kernel))
        if self.features not in _BY_FEATURES:
            raise unknown_name("kind of features", str(self.features), _BY_FEATURES)
        for name, valid, wanted in (
            ("colour_weight", 0 <= self.colour_weight <= 100, "0 to 100"),
            ("patch_px", self.patch_px in range(16, 513, CELL_PX), "a multiple of 4 from 16 to 512"),
            ("context", 1 <= self.context <= 10, "1 to 10"),
            ("sigma", self.sigma is None or 0 < self.sigma < math.inf, "a number above 0"),
            ("degree", self.degree in (None, *range(1, 21)), "a whole number from 1 to 20"),
            ("regularisation", 0 < self.regularisation < math.inf, "a number above 0"),
            ("label_sigma", 0 < self.label_sigma <= 1, "a share above 0 and up to 1"),
            ("learning_rate", 0 <= self.rate <= 1, "0 to 1"),
            ("scale_step", 1 <= self.scale_step <= 2, "1 to 2"),
            ("min_psr", self.lost_below >= 0, "at least 0"),
        ):
            if not valid:
                raise InputError(f"{name} is {getattr(self, name)}. Give {wanted}.")

    @property
    def rate(self) -> float:
        return _BY_FEATURES[self.features].learning_rate if self.learning_rate is None else self.learning_rate

    @property
    def lost_below(self) -> float:
        return _BY_FEATURES[self.features].min_psr if self.min_psr is None else self.min_psr

    @property
    def cells(self) -> int:
        """Cells along each side of a patch."""
        return int(self.patch_px) // _BY_FEATURES[self.features].cell_px

    @cached_property
    def correlator(self) -> Correlator:
        usual = _BY_FEATURES[self.features]
        return Correlator(
            (self.cells, self.cells),
            self.kernel,
            self.sigma or usual.sigma,
            self.degree or usual.degree,
            self.label_sigma * self.cells / self.context,
            self.regularisation,
        )

    def spectra(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """(..., C, M, M // 2 + 1) spectra of the windowed features around (..., 4) boxes of an RGB image."""
        patches = resample(image, scaled(boxes, self.context).reshape(-1, 4), int(self.patch_px))
        grey = np.einsum("c,bcij->bij", _LUMA, patches)
        level = grey.mean((1, 2))[:, None, None, None]
        maps = fhog(grey) if self.features == "hog" else grey[:, None] - level
        if self.colour_weight:
            cell_px = _BY_FEATURES[self.features].cell_px
            means = np.eye(self.cells, dtype=np.float32).repeat(cell_px, 1) / cell_px
            colours = means @ patches @ means.T
            maps = np.concatenate([maps, np.float32(self.colour_weight) * (colours - level)], axis=1)
        maps *= self.correlator.window
        spectra = fft.rfft2(maps)
        return spectra.reshape(boxes.shape[:-1] + spectra.shape[1:])
