"""Track ids of a user's labels, which may be unique within a scene or only within a class."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from data_modules.sources.log_rows import RowsByScan
from data_modules.sources.log_sheets import Rows

logger = logging.getLogger(__name__)

TRACK_ID_SCOPES = ("scene", "class")
_MAX_LABEL_GAP = 3  # labelled scans
_NOISE_M, _MAX_STEP_M = 2.0, 4.0  # the step is per scan: 40 m/s at 10 Hz


def infer_track_id_scope(files: Sequence[tuple[Rows, RowsByScan]]) -> str:
    """`class` if most ids that occur in two classes belong to two objects, and not to a relabelled one."""
    votes = [vote for rows, rows_by_scan in files for vote in _vote_on_shared_ids(rows, rows_by_scan)]
    if 2 * sum(votes) <= len(votes):
        if votes:
            logger.info(
                f"{len(votes):,} track ids occur in several classes, and are read as relabelled objects. "
                "`--track-id-scope class` overrides this."
            )
        return "scene"
    logger.info(
        f"{sum(votes):,} track ids name different objects in different classes, so ids become CATEGORY-ID. "
        "`--track-id-scope scene` overrides this."
    )
    return "class"


def _vote_on_shared_ids(rows: Rows, rows_by_scan: RowsByScan) -> Iterator[bool]:
    """For each id with several classes, whether most of its changes of class are discontinuous."""
    categories, track_ids = rows.values["category"].tolist(), rows.values["track_id"].tolist()
    observations_by_track = defaultdict(list)
    for rank, (scene, index) in enumerate(sorted(rows_by_scan)):
        for row in rows_by_scan[scene, index]:
            observations_by_track[scene, track_ids[row]].append((rank, index, categories[row], row))
    for observations in observations_by_track.values():
        # A class with one row may be a typing error, unless it has nothing to be compared with.
        counts = Counter(category for _, _, category, _ in observations)
        min_count = min(2, max(counts.values()))
        observations = sorted(item for item in observations if counts[item[2]] >= min_count)
        changes = []
        for (rank, index, category, row), (next_rank, next_index, next_category, next_row) in pairwise(
            observations
        ):
            if category != next_category:
                distance_m = np.linalg.norm(rows.values["box"][row, :2] - rows.values["box"][next_row, :2])
                is_near = distance_m < _NOISE_M + _MAX_STEP_M * (next_index - index)
                changes.append(not (0 < next_rank - rank <= _MAX_LABEL_GAP and is_near))
        if changes:
            yield 2 * sum(changes) >= len(changes)


def qualify_track_ids(rows: Rows) -> None:
    """Prefix each id with its class."""
    rows.values["track_id"] = np.char.add(np.char.add(rows.values["category"], "-"), rows.values["track_id"])
