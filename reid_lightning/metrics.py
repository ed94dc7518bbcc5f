"""Figures from logits. A pair is called "same" when its logit is above 0."""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torchmetrics.functional import classification

_RECALL_AT = (1, 2, 4, 5, 8)


def decisions(logits: np.ndarray, same: np.ndarray) -> dict[str, float]:
    """Accuracy, and F1 with "same" and then "different" as the target."""
    called, truth = torch.from_numpy(logits > 0).long(), torch.from_numpy(same).long()
    hits, false_alarms, rejections, misses, _ = classification.binary_stat_scores(called, truth).tolist()
    errors = false_alarms + misses
    return {
        "accuracy": (hits + rejections) / len(same),
        "f1_positive": 2 * hits / max(2 * hits + errors, 1),
        "f1_negative": 2 * rejections / max(2 * rejections + errors, 1),
    }


def headline(logits: np.ndarray, same: np.ndarray) -> dict[str, float]:
    """`decisions`, the expected calibration error over 15 bins and, if both labels occur, AUROC."""
    probabilities, truth = torch.from_numpy(expit(logits.astype(np.float64))), torch.from_numpy(same).long()
    found = decisions(logits, same)
    found["calibration_error"] = float(
        classification.binary_calibration_error(probabilities, truth, n_bins=15)
    )
    if 0 < same.sum() < len(same):
        found["auroc"] = float(classification.binary_auroc(probabilities, truth))
    return found


def ranking(logits: np.ndarray, identity: np.ndarray) -> dict[str, float]:
    """Each observation queries all the others: Recall@K (rank-K), mAP and MAP@R.

    Args:
        logits: (N, N).
        identity: (N,), each of which occurs at least twice.
    """
    scores = np.where(np.eye(len(logits), dtype=bool), -np.inf, logits)
    relevant = identity[:, None] == identity
    order = np.lexsort((relevant, -scores), axis=1)[:, :-1]  # ties count against the model
    hits = np.take_along_axis(relevant, order, 1)
    places, matches = np.arange(1, len(logits)), hits.sum(1)
    precision = hits * hits.cumsum(1) / places
    found = {f"recall_at_{k}": float(hits[:, :k].any(1).mean()) for k in _RECALL_AT}
    found["map"] = float((precision.sum(1) / matches).mean())
    found["map_at_r"] = float(((precision * (places <= matches[:, None])).sum(1) / matches).mean())
    return found


def fit_logistic(scores: np.ndarray, same: np.ndarray) -> tuple[float, float]:
    """Platt scaling: the scale and shift that make `scores` the log odds of `same`."""
    centre, spread = float(scores.mean()), float(scores.std()) + 1e-9
    design = np.stack([(scores.astype(np.float64) - centre) / spread, np.ones(len(scores))], 1)
    target = np.where(same, (same.sum() + 1) / (same.sum() + 2), 1 / ((~same).sum() + 2))  # keeps it finite

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ weights
        return np.mean(np.logaddexp(0, logits) - target * logits), (expit(logits) - target) @ design / len(
            same
        )

    scale, shift = minimize(loss, np.zeros(2), jac=True).x
    return float(scale / spread), float(shift - scale * centre / spread)
