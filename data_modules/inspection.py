"""Counts of an observation table, and checks for mistakes that raise no error but ruin a study."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_modules.errors import InputError
from data_modules.images import read_image
from data_modules.manifest import MANIFEST_NAME
from data_modules.store import Observations, check_disjoint
from data_modules.table import splits
from data_modules.validation.boxes import check_yaw_unit
from data_modules.validation.crops import MIN_VOTING_POINT_COUNT

_BOXY = re.compile(r"(?<![a-z])(car|van|truck|lorry|bus|trailer|tram|vehicle)s?(?![a-z])")
_VEHICLE = re.compile(f"{_BOXY.pattern}|cycl|bike")
_UNDER_3_M = re.compile(r"cars?|pedestrians?|person|people")
_MIN_EVIDENCE = 10
_SAMPLE = 500


@dataclass(frozen=True)
class Finding:
    """A fault makes results wrong. Anything else is a warning: unusual, but possibly meant."""

    message: str
    fault: bool = True


def find_tables(data: Path) -> dict[str, Path]:
    """The tables to inspect, by name: the splits of a data folder, or one file or folder of shards."""
    if not data.exists():
        raise InputError(f"There is nothing at {data}. Give a data folder or a Parquet table.")
    if data.is_file():
        return {data.stem: data}
    found = splits(data)
    if not found:
        raise InputError(
            f"{data} holds no Parquet table. Give the folder that holds train.parquet or train/."
        )
    usual = found.keys() & {"train", "val", "test"} or any(path.is_dir() for path in found.values())
    shards = (data.resolve().parent / MANIFEST_NAME).exists() or len(found) > 1
    return {data.resolve().name: data} if shards and not usual else found


def is_real(table: Observations) -> np.ndarray:
    """(N,) whether a row shows an identity. In an unlabelled table every row is taken to."""
    return (table.identity >= 0) | ("track_id" not in table.columns)


def by_category(table: Observations) -> dict[str, np.ndarray]:
    """An (N,) mask for each category."""
    masks = {name: table.category == code for code, name in enumerate(table.category_names)}
    return masks or {"(no category)": np.ones(len(table), bool)}


def counts(table: Observations) -> dict[str, dict[str, int]]:
    """Counts for each category. An anchor is an identity with three observations of two or more points."""
    false = table.is_false
    usable = table.point_counts >= 2 if "points" in table.clouds else table.has_image

    def count(rows: np.ndarray) -> dict[str, int]:
        known = rows & (table.identity >= 0)
        return {
            "observations": int(rows.sum()),
            "identities": len(np.unique(table.identity[known])),
            "anchors": int((np.bincount(table.identity[known & usable]) >= 3).sum()),
            "false positives": int((rows & false).sum()),
            "with image": int((rows & table.has_image).sum()),
            "median points": int(np.median(table.point_counts[rows])),
        }

    return {name: count(rows) for name, rows in by_category(table).items()}


def spread(rows: np.ndarray, limit: int) -> np.ndarray:
    """At most `limit` of `rows`, evenly spaced."""
    return rows[np.linspace(0, len(rows) - 1, min(limit, len(rows))).astype(int)]


def check_table(table: Observations) -> list[Finding]:
    checks = (_units, _orientation, _slant, _height, _detections, _empty_crops, _identities, _images)
    return [finding for check in (*checks, _check_intensity) for finding in check(table)]


def check_splits(tables: dict[str, Observations]) -> Iterator[Finding]:
    """Scenes, identities or crops that two splits share."""
    for a, b in itertools.combinations(tables, 2):
        try:
            check_disjoint(tables[a], tables[b], most_crops=np.inf)
        except InputError as error:
            yield Finding(str(error))


def _bounds(table: Observations, rows: np.ndarray, road_m: float = 0) -> np.ndarray:
    """(2, n, 3) lowest and highest coordinates of a sample of the dense crops among `rows`.

    The lowest `road_m` of each crop is left out, since the road fills a box whichever way it is turned.
    """
    sample = spread(np.flatnonzero(rows & (table.point_counts >= MIN_VOTING_POINT_COUNT)), _SAMPLE)
    crops = [table.clouds["points"][row][:, :3] for row in sample]
    crops = [crop[crop[:, 2] >= crop[:, 2].min() + road_m] for crop in crops]
    bounds = [(crop.min(axis=0), crop.max(axis=0)) for crop in crops if len(crop)]
    return np.reshape(bounds, (-1, 2, 3)).swapaxes(0, 1)


def _units(table: Observations) -> Iterator[Finding]:
    """Finer units than feet never get this far, since their crops span over 100 m."""
    for name, rows in by_category(table).items():
        if _UNDER_3_M.fullmatch(name.lower()):
            low, high = _bounds(table, rows & is_real(table))
            if len(low) >= _MIN_EVIDENCE and (height_m := np.median(high[:, 2] - low[:, 2])) > 3:
                yield Finding(f"Crops of {name!r} are {height_m:.1f} m high. Give metres, with z up.")


def _orientation(table: Observations) -> Iterator[Finding]:
    boxes, real = table.numbers("box"), is_real(table)
    boxed = np.isfinite(boxes).all(axis=1)
    for name, rows in by_category(table).items():
        vehicle = bool(_VEHICLE.search(name.lower()))
        if (rows & real & boxed).any():
            length_m, width_m = np.median(boxes[rows & real & boxed, 3:5], axis=0)
            # Barriers and signs really are wider than long, but they are thin.
            if width_m > 1.2 * length_m and (vehicle or (width_m > 3 and length_m > 1.2)):
                yield Finding(
                    f"Length and width look swapped: boxes of {name!r} are {length_m:.1f} m long and "
                    f"{width_m:.1f} m wide. Give the size along the heading first."
                )
                continue
        low, high = _bounds(table, rows & real & vehicle, road_m=0.2)
        if len(low) >= _MIN_EVIDENCE:
            # Offsets from the centre, not extents: a car seen from behind is short, but lies well back.
            along_m, across_m = 2 * np.median(np.maximum(high, -low)[:, :2], axis=0)
            if along_m < 1.2 * across_m:
                yield Finding(
                    f"Length and width look swapped, or yaw is 90 degrees off: crops of {name!r} span "
                    f"{along_m:.1f} m along x and {across_m:.1f} m along y. +x must point forward."
                )
    try:
        check_yaw_unit(boxes[boxed, 6])
    except InputError as error:
        yield Finding(str(error))


def _slant_rad(crop: np.ndarray) -> float:
    """How far from the axes the rectangle lies whose sides fit a crop best, seen from above."""
    angles_rad = np.radians(np.arange(-45, 45, 5))
    above_road = spread(crop[crop[:, 2] >= min(crop[:, 2].min() + 0.3, crop[:, 2].max())], 128)
    turned = (above_road[:, :1] + 1j * above_road[:, 1:2]) * np.exp(-1j * angles_rad)
    sides = np.stack([turned.real, turned.imag])
    gaps_m = np.abs(sides - np.quantile(sides, [0.02, 0.98], axis=1, keepdims=True))
    return abs(angles_rad[gaps_m.min((0, 1)).mean(0).argmin()])


def _slant(table: Observations) -> Iterator[Finding]:
    """With right headings, 3% of real cars at most seem to lie askew."""
    boxy = [code for code, name in enumerate(table.category_names) if _BOXY.search(name.lower())]
    rows = np.flatnonzero(np.isin(table.category, boxy) & is_real(table) & (table.point_counts >= 100))
    askew = [_slant_rad(table.clouds["points"][row]) > np.radians(17) for row in spread(rows, 200)]
    if len(askew) >= _MIN_EVIDENCE and (share := np.mean(askew)) > 0.15:
        yield Finding(
            f"{share:.0%} of the vehicles lie askew in their boxes: see the crops from the top. Check that "
            "yaw turns anticlockwise from +x.",
            fault=False,
        )


def _height(table: Observations) -> Iterator[Finding]:
    low, high = _bounds(table, is_real(table))
    if len(low) < _MIN_EVIDENCE:
        return
    bottom_m, top_m = np.median(low[:, 2]), np.median(high[:, 2])
    span = f"crops span z = {bottom_m:.2f} to {top_m:.2f} m, and should be centred on 0"
    if -bottom_m < 0.3 * top_m:
        yield Finding(f"Boxes look placed by their bottom centre: {span}. Add half the height to each z.")
    elif top_m < 0.3 * -bottom_m:
        yield Finding(f"Boxes look too high: {span}. Subtract half the height from each z.")


def _detections(table: Observations) -> Iterator[Finding]:
    """Weak detections are mostly false with any detector, so judge by the surest tenth."""
    false, scores = table.is_false, table.numbers("score")
    scored = np.isfinite(scores)
    remedy = "The detections may be from another split or scene, or in another coordinate frame."
    if not scored.any():
        if len(table) >= _MIN_EVIDENCE and false.mean() > 0.95:
            yield Finding(f"{false.mean():.0%} of the observations match no true box. {remedy}")
        return
    surest = scores >= np.quantile(scores[scored], 0.9)
    if surest.sum() >= _MIN_EVIDENCE and (share := false[surest].mean()) > 0.5:
        yield Finding(f"{share:.0%} of the surest detections match no true box. {remedy}")
    elif table.scene_names:
        total, wrong = (np.bincount(table.scene[surest], weights) for weights in (None, false[surest]))
        if suspects := [table.scene_names[i] for i in np.flatnonzero((total >= 20) & (wrong > 0.7 * total))]:
            yield Finding(
                f"In {len(suspects)} scene(s), such as {suspects[0]!r}, most sure detections match no true "
                f"box. {remedy}",
                fault=False,
            )


def _empty_crops(table: Observations) -> Iterator[Finding]:
    points = table.point_counts[is_real(table)]
    if "points" in table.clouds and len(points) >= _MIN_EVIDENCE and (share := (points == 0).mean()) > 0.5:
        yield Finding(
            f"{share:.0%} of the objects' crops hold no point. Check that boxes and scans share a frame.",
            fault=bool(share > 0.85),
        )


def _identities(table: Observations) -> Iterator[Finding]:
    if missing := [name for name in ("track_id", "scene", "category") if name not in table.columns]:
        yield Finding(f"Without {', '.join(missing)}, this table cannot train or evaluate a model.", False)
        return
    if not any(row["anchors"] for row in counts(table).values()):
        yield Finding("No identity has three usable observations, which training needs.", False)
    known = table.identity >= 0
    times_s = table.numbers("timestamp_s")[known]
    order = np.lexsort((times_s, table.identity[known]))
    identity, same = table.identity[known][order], np.diff(table.identity[known][order]) == 0
    for odd, what in (
        (np.diff(times_s[order]) == 0, "is seen twice at one time"),
        (np.diff(table.category[known][order]) != 0, "changes its category"),
    ):
        if len(tracks := np.unique(identity[1:][same & odd])):
            yield Finding(
                f"Track {table.track_ids[tracks[0]]!r} {what} ({len(tracks)} identities do). "
                "Check that a track_id names one object in its scene.",
                fault=False,
            )


def _check_intensity(table: Observations) -> Iterator[Finding]:
    if table.intensity_fault and "intensity" in table.columns:
        yield Finding(f"Only a model without intensity can use this table: {table.intensity_fault}.", False)


def _images(table: Observations) -> Iterator[Finding]:
    try:
        for row in spread(np.flatnonzero(table.has_image), _SAMPLE):
            read_image(table, row)
    except InputError as error:
        yield Finding(str(error))
