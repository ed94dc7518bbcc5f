"""ROC and calibration curves from logits."""

import numpy as np
from scipy.special import expit

_ROC_POINTS, _BINS = 200, 10


def roc(logit: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates from (0, 0) to (1, 1), thinned to a few hundred thresholds."""
    distinct = np.unique(logit)[::-1]
    thresholds = distinct[np.unique(np.linspace(0, len(distinct) - 1, _ROC_POINTS).round().astype(int))]
    false, true = (1 - np.sort(logit[mask]).searchsorted(thresholds) / mask.sum() for mask in (~same, same))
    return np.append(0, false), np.append(0, true)


def calibration(logit: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean predicted probability and the share of same pairs, in bins of equal size."""
    bins = np.array_split(np.argsort(logit, kind="stable"), min(_BINS, len(logit)))
    return np.array([expit(logit[rows]).mean() for rows in bins]), np.array(
        [same[rows].mean() for rows in bins]
    )
