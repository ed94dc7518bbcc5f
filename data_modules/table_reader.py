"""Reading the known columns of Parquet shards, batch by batch, as NumPy arrays."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_modules.errors import InputError
from data_modules.ragged import Ragged
from data_modules.table import CLOUD_COLUMNS, COLUMN_TYPES, damaged, open_file
from data_modules.validation.columns import find_columns
from data_modules.validation.points import CropFault, clean_crops

_KNOWN = {*COLUMN_TYPES, *(name for names in CLOUD_COLUMNS.values() for name in names)}
TEXT_COLUMNS = ("scene", "category", "track_id")
_ALIASED = ("score", "category")  # a missing `track_id` is an error where it matters, so it needs no alias
_MAX_CATEGORY_COUNT = 100  # a column such as `name` with more values names objects or files, not classes
_ROWS_PER_BATCH, _VALUES_PER_BATCH = 2048, 2**21
MAX_POINTS_PER_CROP = 2**22
NULL_ID = -(2**63)  # stands for a null `observation_id`


class RowBatch:
    """Some rows of one file. A column that the file lacks reads as nulls."""

    def __init__(self, path: Path, batch: pa.RecordBatch, stored_names: dict[str, str]) -> None:
        self.path = path
        self.columns = {name: batch[stored_name] for name, stored_name in stored_names.items()}
        self.size = batch.num_rows
        self.ids = self.cast("observation_id", pa.int64(), "integers").fill_null(NULL_ID).to_numpy()

    def cast(self, name: str, to: pa.DataType, wanted: str) -> pa.Array:
        if name not in self.columns:
            return pa.nulls(self.size, to)
        column = self.columns[name]
        if name.endswith("_id") and pa.types.is_floating(column.type):
            values = column.to_numpy(zero_copy_only=False)
            if (np.spacing(np.abs(values)) > 1).any():
                raise InputError(
                    f"Column '{name}' of {self.path} holds ids too large for floats, which merge them. "
                    "Store text, or integers (in pandas, 'Int64' allows gaps)."
                )
        try:
            return column.cast(to)
        except pa.ArrowException:
            raise InputError(f"Column '{name}' of {self.path} holds {column.type}. Store {wanted}.") from None

    def lists(self, name: str, of: pa.DataType) -> Ragged:
        column = self.cast(name, pa.large_list(of), "a list of numbers in each row")
        counts = pc.list_value_length(column).fill_null(0).to_numpy()
        return Ragged.from_counts(column.flatten().to_numpy(zero_copy_only=False), counts)

    def cloud(self, names: tuple[str, ...]) -> tuple[Ragged, np.ndarray]:
        """The result of `clean_crops`. A row whose lists differ in length is empty, and has a fault."""
        axes = [self.lists(name, pa.float32()) for name in names]
        counts = axes[0].counts
        unequal = (axes[1].counts != counts) | (axes[2].counts != counts)
        if len(axes) > 3:
            unequal |= (axes[3].counts != counts) & (axes[3].counts > 0)
        counts = np.where(unequal, 0, counts)
        values = np.zeros((counts.sum(), 4), np.float32)
        for column, axis in zip(values.T, axes, strict=False):
            if np.array_equal(axis.counts, counts):
                column[:] = axis.values
            else:
                column[:] = np.nan
                column[np.repeat(axis.counts > 0, counts)] = axis.values[np.repeat(~unequal, axis.counts)]
        crops, statistics = clean_crops(Ragged.from_counts(values, counts))
        statistics["fault"][unequal] = CropFault.UNEQUAL_LENGTHS
        return crops, statistics

    def numbers(self, name: str) -> np.ndarray:
        expected = "seconds, as floats" if name == "timestamp_s" else "numbers"
        return self.cast(name, pa.float64(), expected).to_numpy(zero_copy_only=False)

    def boxes(self, name: str) -> np.ndarray:
        """(rows, 7): NaN where a row has no box, and infinite where it has a list of another length."""
        lists = self.lists(name, pa.float64())
        boxes, complete = np.full((self.size, 7), np.nan), lists.counts == 7
        boxes[lists.counts > 0] = np.inf
        boxes[complete] = lists.values[np.repeat(complete, lists.counts)].reshape(-1, 7)
        return boxes

    def images(self) -> tuple[Ragged, np.ndarray]:
        """The image files, and a (rows,) mask of the values left out because they are not JPEG or PNG."""
        column = self.cast("image", pa.large_binary(), "the bytes of a JPEG or PNG file").fill_null(b"")
        given = column.to_pylist()
        files = [file if file.startswith((b"\xff\xd8\xff", b"\x89PNG")) else b"" for file in given]
        images = Ragged.from_counts(np.frombuffer(b"".join(files), np.uint8), [len(file) for file in files])
        return images, images.counts != [len(file) for file in given]

    def names(self, name: str) -> pa.Array:
        """Text, null where it is empty. pandas keeps integers with gaps as floats, which print the same."""
        text = self.cast(name, pa.string(), "text or integers")
        missing = (
            ["", "nan"] if name in self.columns and pa.types.is_floating(self.columns[name].type) else [""]
        )
        return pc.if_else(pc.is_in(text, pa.array(missing)), None, text)


def _is_usable_alias(name: str, column: pa.ChunkedArray) -> bool:
    """Whether `column` can hold the `score` or `category` that `name` says."""
    try:
        values = column.cast(pa.float64() if name == "score" else pa.string()).drop_null()
    except pa.ArrowException:
        return False
    max_count = np.inf if name == "score" else np.clip(len(values) / 2, 10, _MAX_CATEGORY_COUNT)
    return 0 < len(values.unique()) <= max_count


def _resolve_columns(path: Path, file: pq.ParquetFile) -> dict[str, str]:
    """The stored name of each known column that the file has."""
    stored_names: dict[str, str] = {}
    for stored_name in file.schema_arrow.names:
        if (name := stored_name.strip().lower()) in stored_names:
            raise InputError(f"{path} has two columns named '{name}', letter case aside. Rename one.")
        if name in _KNOWN:
            stored_names[name] = stored_name
    for name in _ALIASED:
        candidates = find_columns(name, file.schema_arrow.names)
        if candidates == [stored_names.get(name)]:
            continue
        for candidate in candidates:
            try:
                column = file.read([candidate]).column(0)
            except (OSError, pa.ArrowException) as error:
                raise damaged(path, error) from None
            is_canonical = candidate == stored_names.get(name)
            if column.null_count < len(column) if is_canonical else _is_usable_alias(name, column):
                stored_names[name] = candidate
                break
    return stored_names


def survey_files(files: list[Path]) -> tuple[dict[Path, dict[str, str]], list[int], dict[str, Any]]:
    """For the files that have rows, `_resolve_columns` and the row counts; and how the table was made."""
    columns: dict[Path, dict[str, str]] = {}
    made_by: dict[str, Any] = {}
    row_counts = []
    for path in files:
        file, made = open_file(path)
        made_by = {**made, **made_by} | ({"simulated": True} if made.get("simulated") else {})
        if file.metadata.num_rows:
            row_counts.append(file.metadata.num_rows)
            columns[path] = _resolve_columns(path, file)
    known = set().union(*columns.values())
    needed = {"observation_id"} | (known & {*TEXT_COLUMNS})
    needed |= {"x", "y", "z"} if known & {"x", "y", "z"} else set()
    for path, found in columns.items():
        if missing := sorted(needed - found.keys()):
            raise InputError(f"{path} has no column {', '.join(missing)}. Add it; see docs/data-format.md.")
    return columns, row_counts, made_by


def _rows_per_batch(path: Path, file: pq.ParquetFile) -> int:
    """Fewer where crops are large, so that memory stays bounded. The footer tells, before any is read."""
    densest = 1
    for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            if chunk.path_in_schema.partition(".")[0].strip().lower() in _KNOWN:
                densest = max(densest, chunk.num_values // max(group.num_rows, 1))
    if densest > MAX_POINTS_PER_CROP:
        raise InputError(f"{path} has crops over the limit of {MAX_POINTS_PER_CROP:,} points. Thin them.")
    return max(1, min(_ROWS_PER_BATCH, _VALUES_PER_BATCH // densest))


def read_batches(columns: dict[Path, dict[str, str]]) -> Iterator[RowBatch]:
    for path, stored_names in columns.items():
        file, _ = open_file(path)
        try:
            for batch in file.iter_batches(_rows_per_batch(path, file), columns=list(stored_names.values())):
                yield RowBatch(path, batch, stored_names)
        except (OSError, pa.ArrowException) as error:
            raise damaged(path, error) from None
