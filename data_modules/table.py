"""The observation table on disk: its columns, its version, finding it and writing it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_modules.errors import InputError
from data_modules.files import atomic_path

FORMAT_VERSION = 1
METADATA_KEY = b"reid_lightning"

# Point clouds that a row may hold, and the columns that store each.
CLOUD_COLUMNS = {
    "points": ("x", "y", "z", "intensity"),
    "context": ("context_x", "context_y", "context_z", "context_intensity"),  # surroundings, box frame
    "shape": ("shape_x", "shape_y", "shape_z"),  # the identity's dense shape, on one of its rows
}
COLUMN_TYPES: dict[str, pa.DataType] = {
    "observation_id": pa.int64(),
    "scene": pa.string(),
    "category": pa.string(),
    "track_id": pa.string(),
    "frame": pa.string(),
    "timestamp_s": pa.float64(),
    "box": pa.list_(pa.float64()),
    "true_box": pa.list_(pa.float64()),
    "score": pa.float32(),
    "range_m": pa.float32(),
    "visibility": pa.float32(),
    "image": pa.binary(),
}
_PARQUET_MAGIC = b"PAR1"
_ROWS_PER_GROUP = 2048  # bounds the memory of a reader that streams


def write_table(path: Path, columns: Mapping[str, Sequence[Any] | np.ndarray], made_by: Mapping) -> None:
    """Write observations as one Parquet file, whole or not at all.

    Args:
        path: The file, such as `data/train.parquet` or the shard `data/train/scene-1.parquet`.
        columns: One value per observation for any of `COLUMN_TYPES`, None where it is missing. The keys
            of `CLOUD_COLUMNS` take an (N, 3) or (N, 4) array per observation.
        made_by: How the table was made, as JSON. `simulated: true` labels every result from it.
    """
    arrays: dict[str, pa.Array] = {}
    for name, values in columns.items():
        if name in CLOUD_COLUMNS:
            arrays |= _cloud_arrays(CLOUD_COLUMNS[name], list(values))
        else:
            arrays[name] = pa.array(list(values), COLUMN_TYPES[name])
    metadata = json.dumps({"format_version": FORMAT_VERSION, **made_by}, sort_keys=True)
    table = pa.table(arrays, metadata={METADATA_KEY: metadata})
    with atomic_path(path) as partial:
        pq.write_table(
            table,
            partial,
            compression="zstd",
            use_dictionary=["scene", "category", "track_id", "frame"],
            row_group_size=_ROWS_PER_GROUP,
            write_page_checksum=True,
        )


def _cloud_arrays(names: Sequence[str], clouds: list[np.ndarray | None]) -> dict[str, pa.Array]:
    present = [cloud for cloud in clouds if cloud is not None]
    flat = np.concatenate(present, dtype=np.float32) if present else np.empty((0, 3), np.float32)
    offsets = pa.array(np.cumsum([0] + [0 if cloud is None else len(cloud) for cloud in clouds]), pa.int32())
    missing = pa.array([cloud is None for cloud in clouds], pa.bool_())
    return {
        name: pa.ListArray.from_arrays(offsets, np.ascontiguousarray(values), mask=missing)
        for name, values in zip(names, flat.T, strict=False)
    }


def splits(root: Path) -> dict[str, Path]:
    """The splits of a data folder: each `<split>.parquet`, and each `<split>/` that holds shards."""
    if not root.is_dir():
        raise InputError(f"There is no data folder {root}. Give the folder that holds train.parquet.")
    found: dict[str, Path] = {}
    for path in sorted(root.iterdir()):
        if _is_table(path) or (path.is_dir() and any(map(_is_table, path.iterdir()))):
            name = path.stem if path.suffix.lower() == ".parquet" else path.name
            if name in found:
                raise InputError(f"Both {found[name]} and {path} hold the split '{name}'. Remove one.")
            found[name] = path
    return found


def find_split(root: Path, split: str) -> Path:
    found = splits(root)
    if split not in found:
        others = f"Its splits are: {', '.join(found)}." if found else "Make one with `reid prepare`."
        raise InputError(f"{root} holds neither {split}.parquet nor a folder {split}/ of shards. {others}")
    return found[split]


def _is_table(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and not path.name.startswith((".", "_")) and path.is_file()


def table_files(table: Path) -> list[Path]:
    """The Parquet files of a table, which is one file or a folder of shards."""
    files = sorted(filter(_is_table, table.iterdir())) if table.is_dir() else [table]
    if table.is_dir() and (partition := next(table.glob("*=*/*.parquet"), None)):
        raise InputError(
            f"{table} is partitioned into directories such as {partition.parent.name}/, which are not read. "
            "Write the table without partitioning."
        )
    if not files or not files[0].exists():
        raise InputError(f"There is no table at {table}. Give a Parquet file or a folder of Parquet shards.")
    return files


def damaged(path: Path, error: Exception) -> InputError:
    if isinstance(error, PermissionError):
        return InputError(f"You may not read {path}. Check its permissions.")
    reason = str(error).strip().splitlines()[0][:100]
    if isinstance(error, pa.ArrowNotImplementedError):
        return InputError(f"{path} uses an unsupported Parquet feature ({reason}). Write it with pyarrow.")
    with suppress(OSError), path.open("rb") as file:
        if not _PARQUET_MAGIC.startswith(file.read(len(_PARQUET_MAGIC))):
            return InputError(f"{path} is not a Parquet file. Give a table; see docs/data-format.md.")
    return InputError(f"{path} is cut off or damaged ({reason}). Copy or prepare it again.")


def open_file(path: Path) -> tuple[pq.ParquetFile, dict[str, Any]]:
    """Open one Parquet file, and say how it was made."""
    try:
        file = pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False)
        made_by = dict(json.loads((file.schema_arrow.metadata or {}).get(METADATA_KEY, b"{}")))
        version = int(made_by.get("format_version", 1))
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise damaged(path, error) from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has the newer table format {version}. Upgrade reid-lightning.")
    return file, made_by
