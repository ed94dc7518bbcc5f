"""The views that tracks remember, and what they say about a detection."""

from typing import TYPE_CHECKING

import numpy as np

from reid_lightning.tracking.settings import TrackerSettings

if TYPE_CHECKING:
    from reid_lightning.matcher import Encodings, Matcher


class Memory:
    """Each track's newest view, and earlier ones `view_spacing_s` apart, in order of track and time."""

    def __init__(self, matcher: "Matcher", settings: TrackerSettings) -> None:
        self._matcher, self._settings = matcher, settings
        self._encodings = matcher.encode([], [])
        self._ids, self._times_s = np.empty(0, np.int64), np.empty(0)

    def views(self, track: int) -> "Encodings":
        """One track's views, oldest first."""
        return self._encodings[self._ids == track]

    def add(self, ids: np.ndarray, encodings: "Encodings", time_s: float, alive: np.ndarray) -> None:
        """Remember a view for each of `ids`, and forget all tracks but those `alive`."""
        ids = np.concatenate([self._ids, ids])
        times_s = np.concatenate([self._times_s, np.full(len(encodings), time_s)])
        order = np.argsort(ids, kind="stable")
        order = order[np.isin(ids[order], alive)]
        crowded = np.zeros(len(order), bool)
        between = ids[order[:-2]] == ids[order[2:]]
        crowded[1:-1] = between & (np.diff(times_s[order])[:-1] < self._settings.view_spacing_s)
        order = order[~crowded]
        newer = np.searchsorted(ids[order], ids[order], "right") - np.arange(len(order)) - 1
        order = order[newer < self._settings.views]
        self._encodings = (self._encodings + encodings)[order]  # first, since it rejects another model's
        self._ids, self._times_s = ids[order], times_s[order]

    def evidence(self, ids: np.ndarray, encodings: "Encodings", columns: np.ndarray) -> np.ndarray:
        """(P,) evidence that track `ids[i]` is `encodings[columns[i]]`."""
        s, starts = self._settings, np.searchsorted(self._ids, ids)
        counts = np.searchsorted(self._ids, ids, "right") - starts
        pair, view = np.nonzero(np.arange(counts.max(initial=0)) < counts[:, None])
        pairs = np.column_stack([starts[pair] + view, columns[pair]])
        logits = self._matcher.score_pairs(self._encodings, encodings, pairs)
        ages_s = self._times_s[(starts + counts - 1)[pair]] - self._times_s[pairs[:, 0]]
        weights = (logits != 0) / (1 + ages_s / s.view_fading_s)  # an empty crop gives 0, and says nothing
        total = np.bincount(pair, weights * (logits - s.appearance_offset), len(ids))
        weight = np.bincount(pair, weights, len(ids))
        mean = total / np.maximum(weight + s.view_doubt, 1e-9)
        return np.clip(s.appearance_weight * mean, -s.appearance_limit, s.appearance_limit)
