"""Recorders cut a drive into parts. An object seen across a cut must not end up in both splits."""

import logging
from collections.abc import Collection, Mapping
from itertools import permutations
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from data_modules.errors import InputError
from data_modules.sources.splitting import listing, split_scenes

logger = logging.getLogger(__name__)

_MOST_STEPS = 3  # a cut may lose a frame or two
_NOISE_M, _FASTEST_MPS = 2.0, 40.0


class Ends(NamedTuple):
    """The first and the last labelled frame of a scene."""

    clock: tuple[float, float]  # the logs' own times, or else the numbers in the files' names
    duration_s: float
    steps: int
    places_m: tuple[dict[str, np.ndarray], dict[str, np.ndarray]]  # (2,) by track id


def _continues(earlier: Ends, later: Ends) -> bool:
    """Whether the clock runs on, and the ids on both sides of the cut lie where they could have gone."""
    span, gap = earlier.clock[1] - earlier.clock[0], later.clock[0] - earlier.clock[1]
    if not 0 < gap <= _MOST_STEPS * span / max(earlier.steps, 1):
        return False
    before, after = earlier.places_m[1], later.places_m[0]
    shifts_m = [np.linalg.norm(before[name] - after[name]) for name in before.keys() & after.keys()]
    reach_m = _NOISE_M + _FASTEST_MPS * earlier.duration_s * gap / span
    return bool(shifts_m and np.median(shifts_m) < reach_m)


def find_drives(ends: Mapping[str, Ends]) -> list[list[str]]:
    """The groups of two or more scenes that continue each other."""
    drives = DisjointSet(ends)
    for earlier, later in permutations(ends, 2):
        if _continues(ends[earlier], ends[later]):
            drives.merge(earlier, later)
    return sorted(sorted(drive) for drive in drives.subsets() if len(drive) > 1)


def split_drives(
    scenes: Collection[str], drives: list[list[str]], val_scenes: str | None
) -> dict[str, list[str]]:
    """As `split_scenes`, with the parts of each of `drives` kept together."""
    first = {scene: scene for scene in scenes} | {part: drive[0] for drive in drives for part in drive}
    if val_scenes is None:
        chosen = split_scenes(set(first.values()), None).get("val", ())
        val = {scene for scene in scenes if first[scene] in chosen}
        for drive in drives:
            logger.info(f"{listing(drive)} are parts of one drive, so they stay in one split.")
        return split_scenes(scenes, None, {"train": set(scenes) - val, "val": val})
    splits = split_scenes(scenes, val_scenes)
    for drive in drives:
        if 0 < len(set(drive).intersection(splits.get("val", ()))) < len(drive):
            raise InputError(
                f"{listing(drive)} are parts of one drive, and share objects. Name all of them or none in "
                "--val-scenes."
            )
    return splits
