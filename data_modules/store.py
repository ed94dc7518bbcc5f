"""An observation table as memory maps, which workers and ranks share through the page cache."""

import logging
import shutil
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from data_modules.errors import InputError
from data_modules.files import LOCK_NAME, cache_dir, digest, read_json, writing_to
from data_modules.manifest import MANIFEST_NAME, require_finished
from data_modules.ragged import Ragged
from data_modules.table import CLOUD_COLUMNS, splits, table_files
from data_modules.unpacking import unpack
from data_modules.validation.crops import MIN_VOTING_POINT_COUNT

logger = logging.getLogger(__name__)

_CACHE_LAYOUT = 3  # increment when `unpack` changes its files or its rules


class Observations:
    """A validated table. Rows are in order of `observation_id`, whatever the file's order.

    Attributes:
        ids: (N,) observation ids, ascending.
        identity: (N,) index into `track_ids`, or -1 for a false positive.
        scene, category: (N,) indices into `scene_names` and `category_names`; -1 without the column.
        clouds: "points", "context" and "shape" where present, each of (total, 4) float32.
        images: Encoded image files as uint8, or None without the column.
        columns: The table's known columns. `intensity` counts only if some value is above 0.
        intensity_fault: Why a model cannot read this table's intensity, for `require_intensity`, or None.
        aliases: For each column stored under an alias, such as `conf`, the name that it is read as.
        skipped_ids: Ids of the invalid rows that were left out.
        warnings: Counts of the invalid values that were skipped or read as unknown.
    """

    def __init__(self, table: Path, folder: Path) -> None:
        self.table, self._folder = table, folder
        facts = read_json(folder / "facts.json")
        self.columns: set[str] = set(facts["columns"])
        self.made_by: dict[str, Any] = facts["made_by"]
        self.scene_names: list[str] = facts["scene_names"]
        self.category_names: list[str] = facts["category_names"]
        self.track_ids: list[str] = facts["track_ids"]
        self.intensity_fault: str | None = facts["intensity_fault"]
        self.skipped_ids: list[int] = facts["skipped_ids"]
        self.warnings: list[str] = facts["warnings"]
        self.aliases: dict[str, str] = facts["aliases"]
        self._arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
        self.ids, self.identity = self._arrays["observation_id"], self._arrays["identity"]
        self.scene, self.category = self._arrays["scene"], self._arrays["category"]
        self.clouds = {
            name: self._block(name, np.dtype((np.float32, 4)))
            for name, axes in CLOUD_COLUMNS.items()
            if axes[0] in self.columns
        }
        self.images = self._block("image", np.dtype(np.uint8)) if "image" in self.columns else None

    def _block(self, name: str, dtype: np.dtype) -> Ragged:
        path = self._folder / f"{name}.bin"
        values = np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
        return Ragged(values, self._arrays[f"{name}_starts"], self._arrays[f"{name}_counts"])

    def __reduce__(self) -> tuple:
        return Observations, (self.table, self._folder)  # a spawned worker maps the files again

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def simulated(self) -> bool:
        return bool(self.made_by.get("simulated"))

    @cached_property
    def point_counts(self) -> np.ndarray:
        return self.clouds["points"].counts if "points" in self.clouds else np.zeros(len(self), np.int64)

    @cached_property
    def points_with_intensity(self) -> Ragged | None:
        """`clouds["points"]` for a model that reads intensity: a crop that has none is empty."""
        points = self.clouds.get("points")
        return None if points is None else points.clear_items(self._arrays["intensity_missing"])

    @cached_property
    def drive(self) -> np.ndarray:
        """(N,) as `scene`, but equal for the scenes that `reid prepare` found to be parts of one drive."""
        first = {part: drive[0] for drive in self.made_by.get("drives") or () for part in drive}
        return np.unique([first.get(name, name) for name in self.scene_names], return_inverse=True)[1][
            self.scene
        ]

    @cached_property
    def has_image(self) -> np.ndarray:
        return np.zeros(len(self), bool) if self.images is None else self.images.counts > 0

    @cached_property
    def is_false(self) -> np.ndarray:
        """Which rows are false positives. A poor detection has no identity either, but has a true box."""
        return ("track_id" in self.columns) & (self.identity < 0) & np.isnan(self.numbers("true_box")[:, 0])

    def numbers(self, column: str) -> np.ndarray:
        """A column of numbers (N,) such as `timestamp_s`, or of boxes (N, 7). NaN where unknown."""
        shape = (len(self), 7) if column.endswith("box") else (len(self),)
        return self._arrays.get(column, np.broadcast_to(np.nan, shape))

    def require(self, columns: Iterable[str], purpose: str) -> None:
        if missing := [name for name in columns if name not in self.columns]:
            raise InputError(
                f"{self.table} has no column {', '.join(missing)}, which {purpose} needs. "
                "Add it; see docs/data-format.md."
            )


def _check_path(table: Path) -> None:
    """A split may be a file or a folder, and `reid prepare` writes folders: name the one that is there."""
    if (table.resolve().parent / MANIFEST_NAME).is_file() and table.is_dir():
        require_finished(table.resolve().parent)
    elif table.is_dir():
        found = splits(table)
        if found and ({"train", "val"} <= found.keys() or (table / MANIFEST_NAME).is_file()):
            choices = " or ".join(map(str, found.values()))
            raise InputError(f"{table} is a data folder. Give one of its splits: {choices}.")
    elif not table.exists() and table.parent.is_dir() and (meant := splits(table.parent).get(table.stem)):
        raise InputError(f"There is no table at {table}. Did you mean {meant}?")


def open_table(table: Path | str) -> Observations:
    """Open a Parquet file or a folder of shards. The first call validates it and fills the cache."""
    table = Path(table)
    _check_path(table)
    stats = [(path.name, path.stat()) for path in table_files(table)]
    home = cache_dir() / "tables" / digest(str(table.resolve()))
    folder = home / digest(
        [_CACHE_LAYOUT, [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]]
    )
    home.mkdir(parents=True, exist_ok=True)
    with writing_to(home), FileLock(home / LOCK_NAME):
        if not folder.exists():
            for stale in filter(Path.is_dir, home.iterdir()):  # open maps outlive their files
                shutil.rmtree(stale, ignore_errors=True)
            partial = home / "partial"
            partial.mkdir()
            try:
                unpack(table, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        observations = Observations(table, folder)
    for alias, name in observations.aliases.items():
        logger.info(
            "%s: reading column '%s' as '%s'. A column '%s' would override it.", table, alias, name, name
        )
    for message in observations.warnings:
        logger.warning(message)
    return observations


def _named_identities(table: Observations) -> set[tuple[str, str]]:
    codes, rows = np.unique(table.identity, return_index=True)
    return {
        (table.scene_names[table.scene[row]], table.track_ids[code])
        for code, row in zip(codes, rows, strict=True)
        if code >= 0
    }


def _shared_crops(a: Observations, b: Observations, most: float) -> int:
    """Dense crops in both tables, by their first, middle and last point.

    Only crops of equal size can match. About `most` crops are read, those of the rarest sizes first.
    """
    sizes = np.intersect1d(a.point_counts, b.point_counts)
    sizes = sizes[sizes >= MIN_VOTING_POINT_COUNT]
    if not sizes.size:
        return 0
    crops = np.bincount(np.concatenate([a.point_counts, b.point_counts]))[sizes]
    rarest = np.argsort(crops, kind="stable")
    sizes = sizes[rarest[np.cumsum(crops[rarest]) - crops[rarest] < most]]

    def fingerprints(table: Observations) -> np.ndarray:
        cloud, rows = table.clouds["points"], np.isin(table.point_counts, sizes)
        picks = cloud.starts[rows, None] + (cloud.counts[rows, None] - 1) * [0, 1, 2] // 2
        picked = np.ascontiguousarray(cloud.values[picks, :3]).reshape(-1, 9)
        return picked[picked.any(1)].view("V36").ravel()

    return len(np.intersect1d(fingerprints(a), fingerprints(b)))


def check_disjoint(
    train: Observations, val: Observations, allow_shared_scenes: bool = False, most_crops: float = 50_000
) -> None:
    """Refuse an identity or a crop in both tables and, unless allowed, a scene in both."""
    scenes = sorted(set(train.scene_names) & set(val.scene_names))
    both = f"in both {train.table} and {val.table}"
    if scenes and (shared := sorted(_named_identities(train) & _named_identities(val))):
        raise InputError(
            f"Track '{shared[0][1]}' of scene '{shared[0][0]}' is {both} ({len(shared)} identities are), "
            "which inflates every figure. Split by scene."
        )
    if scenes and not allow_shared_scenes:
        raise InputError(
            f"Scene '{scenes[0]}' is {both}, which inflates the figures. "
            "Split by scene, or accept that with --data.allow_shared_scenes=true."
        )
    if count := _shared_crops(train, val, most_crops):
        raise InputError(
            f"At least {count} crops are {both}, under different scene names or track ids, which inflates "
            "every figure. Keep each drive in one split."
        )
