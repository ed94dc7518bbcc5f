"""HOTA (Luiten et al., 2021), IDF1 (Ristani et al., 2016), and CLEAR's MOTA and identity switches."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

_LEVELS = np.arange(1, 20) / 20  # HOTA averages over these thresholds of similarity
_ROUNDING = 1e-12


class Overlaps(NamedTuple):
    """One frame. Ids are integers or text, and unique within the frame."""

    true_ids: np.ndarray  # (G,)
    track_ids: np.ndarray  # (N,)
    similarity: np.ndarray  # (G, N) from 0 to 1, such as IoU


@dataclass(frozen=True)
class TrackScores:
    """Counts, which add up over scenes."""

    true_boxes: int = 0
    tracked_boxes: int = 0
    matches: int = 0
    switches: int = 0
    identity_matches: int = 0
    level_matches: np.ndarray = field(default_factory=lambda: np.zeros(len(_LEVELS)))
    level_association: np.ndarray = field(default_factory=lambda: np.zeros(len(_LEVELS)))

    def __add__(self, other: "TrackScores") -> "TrackScores":
        return TrackScores(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def summary(self) -> dict[str, float]:
        """`hota`, `idf1` and `mota` as fractions, and the count of `switches`."""
        boxes = self.true_boxes + self.tracked_boxes
        errors = boxes - 2 * self.matches + self.switches
        return {
            "hota": float(np.sqrt(self.level_association / np.maximum(boxes - self.level_matches, 1)).mean()),
            "idf1": 2 * self.identity_matches / max(boxes, 1),
            "mota": 1 - errors / max(self.true_boxes, 1),
            "switches": self.switches,
        }


def score_tracks(frames: Iterable[Overlaps], threshold: float = 0.5) -> TrackScores:
    """Score one scene's frames, in time order. IDF1 and CLEAR match at a similarity of `threshold`."""
    frames = list(frames)
    true_ids, true_counts = _numbered([frame.true_ids for frame in frames])
    track_ids, track_counts = _numbered([frame.track_ids for frame in frames])
    frames = [
        Overlaps(true, tracked, frame.similarity)
        for true, tracked, frame in zip(true_ids, track_ids, frames, strict=True)
        if frame.similarity.size
    ]
    totals = int(true_counts.sum()), int(track_counts.sum())
    if not frames:
        return TrackScores(*totals)
    meetings = _Meetings(frames, len(track_counts))
    together = meetings.total(meetings.similarity >= threshold - _ROUNDING)
    identity_matches = _best_assignment(meetings.true, meetings.tracked, together)
    clear = _clear(frames, len(true_counts), threshold)
    return TrackScores(*totals, *clear, identity_matches, *_hota(frames, meetings, true_counts, track_counts))


class _Meetings:
    """The P pairs of an object and a track that ever overlap. A long drive is too much for a matrix."""

    def __init__(self, frames: list[Overlaps], tracks: int) -> None:
        self.cells = [np.nonzero(frame.similarity) for frame in frames]
        placed = list(zip(frames, self.cells, strict=True))
        self.similarity = np.concatenate([frame.similarity[cells] for frame, cells in placed])  # (C,)
        keys = [frame.true_ids[rows] * tracks + frame.track_ids[columns] for frame, (rows, columns) in placed]
        distinct, self.pair = np.unique(np.concatenate(keys), return_inverse=True)  # (C,) below P
        self.true, self.tracked = np.divmod(distinct, tracks)  # (P,)

    def total(self, values: np.ndarray) -> np.ndarray:
        """(P,) sums of a value for each of the C cells."""
        return np.bincount(self.pair, values, len(self.true))


def _best_assignment(rows: np.ndarray, columns: np.ndarray, gains: np.ndarray) -> int:
    """The largest sum of whole-numbered gains that uses each row and column at most once."""
    if not len(gains):
        return 0
    spare = np.arange(rows.max() + 1)  # a column for each row, where it stays unmatched
    places = np.append(rows, spare), np.append(columns, columns.max() + 1 + spare)
    graph = csr_matrix((np.append(gains, 0 * spare) + 1, places))  # a zero would be no edge
    return round(graph[min_weight_full_bipartite_matching(graph, maximize=True)].sum()) - len(spare)


def _numbered(ids: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Each frame's ids counted from 0, and how often each occurs."""
    flat = np.concatenate([part for part in ids if len(part)] or [np.empty(0)])
    _, numbers, counts = np.unique(flat, return_inverse=True, return_counts=True)
    return np.split(numbers, np.cumsum([len(part) for part in ids], dtype=int))[:-1], counts


def _clear(frames: list[Overlaps], identities: int, threshold: float) -> tuple[int, int]:
    """Matches and switches. A match of the previous frame is kept for as long as it overlaps enough."""
    latest, latest_frame = np.full(identities, -1), np.full(identities, -2)
    matches = switches = 0
    for number, (true, tracked, similarity) in enumerate(frames):
        goes_on = (latest[true, None] == tracked) & (latest_frame[true, None] == number - 1)
        allowed = similarity >= threshold - _ROUNDING
        rows, columns = linear_sum_assignment(allowed * (similarity + len(true) * goes_on), maximize=True)
        true, tracked = true[rows[allowed[rows, columns]]], tracked[columns[allowed[rows, columns]]]
        matches += len(true)
        switches += int(((latest[true] >= 0) & (latest[true] != tracked)).sum())
        latest[true], latest_frame[true] = tracked, number
    return matches, switches


def _hota(
    frames: list[Overlaps], meetings: _Meetings, true_counts: np.ndarray, track_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """At each level, the number of matches and the sum of their association scores."""
    rivals = [
        frame.similarity.sum(1)[rows] + frame.similarity.sum(0)[columns]
        for frame, (rows, columns) in zip(frames, meetings.cells, strict=True)
    ]
    similarity = meetings.similarity
    shared = meetings.total(similarity / np.maximum(np.concatenate(rivals) - similarity, _ROUNDING))
    boxes = true_counts[meetings.true] + track_counts[meetings.tracked]
    merits = (shared / (boxes - shared))[meetings.pair] * similarity
    matched = []
    for frame, cells, of_frame in zip(
        frames, meetings.cells, np.split(merits, np.cumsum(list(map(len, rivals)))[:-1]), strict=True
    ):
        gains, chosen = np.zeros(frame.similarity.shape), np.zeros(frame.similarity.shape, bool)
        gains[cells] = of_frame
        chosen[linear_sum_assignment(gains, maximize=True)] = True
        matched.append(chosen[cells])
    kept = np.concatenate(matched) * similarity
    counts = np.stack([meetings.total(kept >= level - _ROUNDING) for level in _LEVELS])
    return counts.sum(1), (counts**2 / (boxes - counts)).sum(1)
