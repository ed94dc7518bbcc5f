"""A detector's scores as probabilities, whichever scale it writes them on."""

import argparse
import logging
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from data_modules.errors import InputError, unknown_name

logger = logging.getLogger(__name__)

Scale = Literal["as given", "sigmoid", "percent"]  # prepared tables store these values
SCALES_BY_OPTION: dict[str, Scale] = {"probability": "as given", "percent": "percent", "logit": "sigmoid"}
_DESCRIPTIONS = {"as given": "probabilities", "percent": "percentages", "sigmoid": "logits"}
_MAX_LOGIT = 30
_ROUNDING_TOLERANCE = 0.01
_MISSING_SCORE = -1  # KITTI's placeholder, which may fill many rows
_MAX_OUTLIER_SHARE = 0.02
_MIN_COUNT_FOR_OUTLIERS = 5
_MAX_LOGIT_SHARE_IN_UNIT_RANGE = 0.75  # PointRCNN, PV-RCNN and VirConv have 8% to 24%


def add_score_scale_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--score-scale`, whose value is the `option` of `score_scale`."""
    parser.add_argument(
        "--score-scale", choices=list(SCALES_BY_OPTION), help="of the detector's scores (default: inferred)"
    )


def score_scale(scores: ArrayLike, option: str | None = None) -> Scale:
    """Infer and log the scale of all of one detector's scores. NaN and a few outliers have no influence.

    Args:
        scores: (N,) as the detector wrote them.
        option: The value of `--score-scale`, which overrides the inference.
    """
    if option is not None and option not in SCALES_BY_OPTION:
        raise unknown_name("score scale", option, SCALES_BY_OPTION)
    values = np.asarray(scores, float).ravel()
    scale = SCALES_BY_OPTION[option] if option else _infer_scale(values[np.isfinite(values)])
    maximum = 100 if scale == "percent" else 1
    clipped_count = 0 if scale == "sigmoid" else np.count_nonzero((values < 0) | (values > maximum))
    if option is None and (scale != "as given" or clipped_count):
        logger.info(f"The scores are read as {_DESCRIPTIONS[scale]}. `--score-scale` overrides this.")
    if clipped_count:
        logger.warning(f"Clipped {clipped_count:,} of {len(values):,} scores to the range 0 to {maximum}.")
    return scale


def _infer_scale(values: np.ndarray) -> Scale:
    if 2 * np.count_nonzero(values == _MISSING_SCORE) < len(values):
        values = values[values != _MISSING_SCORE]
    if not len(values):
        return "as given"
    outlier_count = max(int(len(values) >= _MIN_COUNT_FOR_OUTLIERS), int(_MAX_OUTLIER_SHARE * len(values)))
    in_unit_range = np.abs(values - 0.5) <= 0.5 + _ROUNDING_TOLERANCE
    if np.count_nonzero(~in_unit_range) <= outlier_count:
        return "as given"
    low, high = np.sort(values)[[outlier_count, -1 - outlier_count]]
    is_signed = low < -_ROUNDING_TOLERANCE
    if not is_signed and high > 100 * (1 + _ROUNDING_TOLERANCE):
        raise InputError(
            f"The detection scores run up to {high:g}. Give probabilities, percentages or logits."
        )
    if in_unit_range.mean() > _MAX_LOGIT_SHARE_IN_UNIT_RANGE:
        raise InputError(
            f"The scale of the scores is ambiguous: {in_unit_range.mean():.0%} are from 0 to 1, and the rest "
            f"reach from {values.min():g} to {values.max():g}. Use one scale, or set `--score-scale`."
        )
    return "sigmoid" if is_signed or high <= _MAX_LOGIT else "percent"


def clip_probabilities(scores: np.ndarray) -> np.ndarray:
    """For one frame, which shows no scale: accept rounding errors, -1 and NaN, but no logits."""
    is_outside = (np.abs(scores - 0.5) > 0.5 + _ROUNDING_TOLERANCE) & (scores != _MISSING_SCORE)
    if is_outside.any():
        raise InputError(
            f"`scores` must be from 0 to 1, got {scores[is_outside][0]:g}. "
            "`scipy.special.expit` converts logits."
        )
    return probabilities(scores, "as given")


def probabilities(scores: np.ndarray, scale: Scale) -> np.ndarray:
    """(N,) from 0 to 1. Outliers are clipped, and NaN stays NaN."""
    return expit(scores) if scale == "sigmoid" else np.clip(scores / (100 if scale == "percent" else 1), 0, 1)
