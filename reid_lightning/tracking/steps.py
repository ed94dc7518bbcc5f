"""A tracked frame, as results files and animations take it."""

from dataclasses import dataclass

import numpy as np

from reid_lightning.tracking.tracker import Tracker


@dataclass(frozen=True)
class Step:
    """The N detections of one frame with their tracks, in the frame that their boxes came in."""

    scene: str
    key: str
    timestamp_s: float
    ids: np.ndarray  # (N,) unique over all scenes of a run
    categories: list[str]
    boxes: np.ndarray  # (N, 7) as detected
    velocities_mps: np.ndarray  # (N, 2) over the ground
    scores: np.ndarray  # (N,) the track's mean score so far, lowered while it is short
    world_from_ego: np.ndarray  # (4, 4) as given or estimated

    @staticmethod
    def of(
        scene: str,
        key: str,
        timestamp_s: float,
        boxes: np.ndarray,
        ids: np.ndarray,
        tracker: Tracker,
        first_id: int,
    ) -> "Step":
        """From a tracker that has just given `ids` to `boxes`. Its ids are counted on from `first_id`."""
        tracks = tracker.tracks()
        rows = np.searchsorted(tracks.ids, ids)
        return Step(
            scene,
            key,
            timestamp_s,
            ids + first_id,
            [str(tracks.categories[row]) for row in rows],
            boxes,
            tracks.velocities_mps[rows],
            tracks.scores[rows] * tracks.hits[rows] / (tracks.hits[rows] + 0.5),
            tracker.world_from_sensor,
        )
