"""95% intervals by resampling identities, since the pairs of one object succeed and fail together."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from reid_lightning.report.results import Columns

RESAMPLES = 1000
MIN_IDENTITIES = 5  # resampling fewer says nothing
_CHUNK = 50


@dataclass(frozen=True, eq=False)
class Estimate:
    """A figure, with its value on each resample if there are any. Equal `pairs` mean equal resamples."""

    value: float
    resampled: np.ndarray | None = None
    pairs: str = ""

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.resampled is None:
            return None
        low, high = np.quantile(self.resampled[np.isfinite(self.resampled)], [0.025, 0.975])
        return float(low), float(high)

    def minus(self, other: "Estimate") -> "Estimate | None":
        """The paired difference, which exists only on the same pairs."""
        if self.resampled is None or other.resampled is None or self.pairs != other.pairs:
            return None
        return Estimate(self.value - other.value, self.resampled - other.resampled, self.pairs)


def mean(estimates: Sequence[Estimate]) -> Estimate:
    value, pairs = float(np.mean([each.value for each in estimates])), estimates[0].pairs
    resampled = [each.resampled for each in estimates if each.resampled is not None and each.pairs == pairs]
    return (
        Estimate(value, np.mean(resampled, 0), pairs) if len(resampled) == len(estimates) else Estimate(value)
    )


@lru_cache(maxsize=1)
def draws(identities: int) -> np.ndarray:
    """(RESAMPLES, identities) how often each resample holds each identity."""
    rng, counts = np.random.default_rng(0), np.empty((RESAMPLES, identities), np.uint8)
    for row in counts:
        row[:] = np.bincount(rng.integers(identities, size=identities), minlength=identities)
    return counts


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each value, the share of `others` below it. A tie counts half."""
    others = np.sort(others)
    return (others.searchsorted(values, "left") + others.searchsorted(values, "right")) / max(
        2 * len(others), 1
    )


class Bootstrap:
    """Estimates from one run's pairs. A pair belongs to the identity of its first observation."""

    def __init__(self, pairs: Columns) -> None:
        self._pairs = pairs
        order = np.lexsort((pairs["b"], pairs["a"]))
        key = np.stack([pairs[name][order].astype(np.int64) for name in ("a", "b", "same", "identity")])
        self.fingerprint = hashlib.sha256(key.tobytes()).hexdigest()
        alone = -1 - np.unique(pairs["a"], return_inverse=True)[1]  # a false positive is its own identity
        owners, self._owner = np.unique(
            np.where(pairs["identity"] < 0, alone, pairs["identity"]), return_inverse=True
        )
        self.identities = len(owners)

    def _ratios(self, terms: dict[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, Estimate]:
        """sum(top) / sum(bottom) for each (top, bottom) of per-pair values, unless bottom is all zero."""
        parts = [part for term in terms.values() for part in term]
        sums = np.stack([np.bincount(self._owner, part, self.identities) for part in parts], 1)
        counts, narrow = draws(self.identities), sums.astype(np.float32)
        drawn = np.concatenate([counts[i : i + _CHUNK] @ narrow for i in range(0, RESAMPLES, _CHUNK)])
        with np.errstate(invalid="ignore"):  # a resample may miss a small class
            resampled = drawn[:, ::2] / drawn[:, 1::2]
        found = {}
        for name, top, bottom, each in zip(terms, sums.T[::2], sums.T[1::2], resampled.T, strict=True):
            if bottom.any():
                enough = np.count_nonzero(bottom) >= MIN_IDENTITIES
                found[name] = Estimate(
                    float(top.sum() / bottom.sum()), each if enough else None, self.fingerprint
                )
        return found

    def estimates(self) -> dict[str, Estimate]:
        """By the names that metrics.json gives them after the list's name."""
        pairs = self._pairs
        same, logit = pairs["same"], pairs["logit"]
        right = (logit > 0) == same
        subsets = {"accuracy": np.ones_like(same), "false_positive_rejection": pairs["false_positive"]}
        for name in sorted(set(pairs["category"])):
            subsets[f"class/{name}/accuracy"] = (pairs["category"] == name) & (pairs["identity"] >= 0)
        terms = {name: (right & mask, mask) for name, mask in subsets.items()}
        for name, target in (("f1_positive", same), ("f1_negative", ~same)):
            terms[name] = (2 * (right & target), 2 * (right & target) + ~right)
        placed = np.empty(len(same))
        placed[same] = _share_below(logit[same], logit[~same])
        placed[~same] = 1 - _share_below(logit[~same], logit[same])
        found = self._ratios(terms | {"above": (placed * same, same), "below": (placed * ~same, ~same)})
        above, below = found.pop("above", None), found.pop("below", None)
        if above and below and above.resampled is not None and below.resampled is not None:
            # First-order in DeLong's placements, which spares a pass over all pairs for each resample.
            found["auroc"] = Estimate(
                above.value, above.resampled + below.resampled - above.value, above.pairs
            )
        return found
