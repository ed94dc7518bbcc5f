"""Validating a Parquet table while streaming it into flat files that can be memory-mapped."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from data_modules.errors import InputError
from data_modules.ragged import Ragged
from data_modules.table import CLOUD_COLUMNS, table_files
from data_modules.table_reader import NULL_ID, TEXT_COLUMNS, RowBatch, read_batches, survey_files
from data_modules.validation.crops import check_centred, get_corners
from data_modules.validation.observations import TableValidator

_NUMBERS = ("timestamp_s", "score", "range_m", "visibility")
_BOXES = ("box", "true_box")
_NO_TRACK = {"-1", "-1.0", "nan", "none", "null", "<na>"}  # as detectors and `astype(str)` spell null


def _codes(chunks: list[pa.Array], rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """For each of `rows`, the index into their sorted distinct names, or -1 for null."""
    column = pa.chunked_array(chunks, pa.string()).take(rows)
    names = column.unique().drop_null().sort()
    return pc.index_in(column, names).fill_null(-1).to_numpy().astype(np.int64), names.to_pylist()


def _identities(scene: np.ndarray, track: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Identity codes (-1: false positive), numbered by first row so that track names play no part."""
    real = np.flatnonzero(track >= 0)
    key = scene[real] * (track.max() + 1) + track[real]
    _, first, inverse = np.unique(key, return_index=True, return_inverse=True)
    identity = np.full(len(track), -1)
    identity[real] = np.argsort(np.argsort(first))[inverse]
    return identity, real[np.sort(first)]


def _stream_rows(
    batches: Iterator[RowBatch], columns: set[str], folder: Path, progress: tqdm
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], dict[str, list[pa.Array]]]:
    """Write the clouds and images into `folder`.

    Returns:
        In file order: the arrays to store, what each cloud's and the images' checks need, and the texts.
    """
    blocks = {name: axes for name, axes in CLOUD_COLUMNS.items() if axes[0] in columns}
    blocks = {name: axes if axes[-1] in columns else axes[:3] for name, axes in blocks.items()}
    blocks |= {"image": ()} if "image" in columns else {}
    parts: dict[str, list] = defaultdict(list)
    statistics: dict[str, list] = defaultdict(list)
    texts: dict[str, list] = defaultdict(list)
    with ExitStack() as stack:
        outputs = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in blocks}
        for rows in batches:
            parts["observation_id"].append(rows.ids)
            for name, axes in blocks.items():
                block, block_statistics = rows.images() if name == "image" else rows.cloud(axes)
                outputs[name].write(block.values.data)
                parts[f"{name}_counts"].append(block.counts)
                statistics[name].append(block_statistics)
            for name in columns.intersection(_NUMBERS):
                parts[name].append(rows.numbers(name))
            for name in columns.intersection(_BOXES):
                parts[name].append(rows.boxes(name))
            for name in TEXT_COLUMNS:
                texts[name].append(rows.names(name))
            progress.update(rows.size)
    arrays = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    for name in blocks:
        arrays[f"{name}_starts"] = np.cumsum(arrays[f"{name}_counts"]) - arrays[f"{name}_counts"]
    return arrays, {name: np.concatenate(statistics.pop(name)) for name in blocks}, texts


def _make_validator(
    table: Path, row_counts: dict[Path, int], ids: np.ndarray, scene_texts: list[pa.Array]
) -> TableValidator:
    indices, paths = np.arange(len(ids)), list(row_counts)
    shards = Ragged.from_counts(indices, list(row_counts.values()))
    subsets = {str(path): shards[i] for i, path in enumerate(paths)} if len(paths) > 1 else {}
    scene_codes, scene_names = _codes(scene_texts, indices)
    if len(scene_names) > 1:
        scenes = Ragged.group(indices, scene_codes + 1)
        subsets |= {f"scene '{name}' of {table}": scenes[i] for i, name in enumerate(scene_names, 1)}

    def describe_row(row: int) -> str:
        shard = np.searchsorted(shards.starts, row, side="right") - 1
        name = f"Row {row - shards.starts[shard]}" if ids[row] == NULL_ID else f"Observation {ids[row]}"
        return f"{name} of {paths[shard]}"

    return TableValidator(str(table), subsets, describe_row)


def _validate_values(
    validator: TableValidator, arrays: dict[str, np.ndarray], statistics: dict[str, np.ndarray]
) -> None:
    """Check crops, images, boxes and timestamps. Isolated invalid values of `arrays` become NaN."""
    for name in _BOXES:
        if name in arrays:
            validator.clean_boxes(arrays[name], name)
    if "timestamp_s" in arrays:
        validator.clean_timestamps(arrays["timestamp_s"])
    for name, values in statistics.items():
        if name == "image":
            remedy = "Store the bytes of the encoded file."
            validator.check_rows(values, "images are not JPEG or PNG", remedy, "are read as absent")
        else:
            validator.check_crops(values)
    if "points" in statistics:
        for source, rows, _ in validator.iterate_subsets():
            boxes = arrays["box"][rows] if "box" in arrays else None
            points = statistics["points"][rows]
            check_centred(get_corners(points), source, points["point_count"], boxes)


def unpack(table: Path, folder: Path) -> None:
    """Write `table` into `folder` as `store.Observations` reads it, with rows in order of their ids."""
    stored_names, row_counts, made_by = survey_files(table_files(table))
    if not row_counts:
        raise InputError(f"{table} has no rows. Prepare it again from scenes that hold objects.")
    columns = set().union(*stored_names.values())
    with tqdm(desc=f"Reading {table.name}", total=sum(row_counts), unit="row", delay=2) as progress:
        arrays, statistics, texts = _stream_rows(read_batches(stored_names), columns, folder, progress)
    ids = arrays["observation_id"]
    validator = _make_validator(table, dict(zip(stored_names, row_counts, strict=True)), ids, texts["scene"])
    _validate_values(validator, arrays, statistics)

    intensity_fault = None
    if "points" in statistics:
        arrays["intensity_missing"] = statistics["points"]["intensity_missing"]
        intensity_fault = validator.find_intensity_fault(statistics["points"], "intensity" in columns)
    if "points" not in statistics or not statistics["points"]["high"][:, 3].any():
        columns.discard("intensity")

    is_null = {"observation_id": ids == NULL_ID} | {
        name: pa.chunked_array(texts[name]).is_null().to_numpy() & (name in columns)
        for name in ("scene", "category")
    }
    skipped = is_null["observation_id"] | is_null["scene"] | is_null["category"]
    lacking = " or ".join(name for name, mask in is_null.items() if mask.any())
    validator.check_rows(skipped, f"rows have no {lacking}", "Give one in every row.", "are skipped")
    skipped_ids, order = ids[skipped].tolist(), np.argsort(ids, kind="stable")
    order = order[~skipped[order]]
    arrays = {name: array[order] for name, array in arrays.items()}
    ids = arrays["observation_id"]
    if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
        raise InputError(f"{table} has observation_id {repeated[0]} twice. Make the ids unique in the split.")

    names = {}
    for name in TEXT_COLUMNS:
        arrays[name], names[name] = _codes(texts[name], order)
    if spelt := [name for name in names["track_id"] if name.lower() in _NO_TRACK]:
        raise InputError(
            f"{table} has the track_id '{spelt[0]}', which would join unrelated objects. Write null instead."
        )
    arrays["identity"], first_rows = _identities(arrays["scene"], arrays["track_id"])
    track_ids = [names["track_id"][code] for code in arrays.pop("track_id")[first_rows]]
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    facts = {
        "columns": sorted(columns),
        "made_by": made_by,
        "scene_names": names["scene"],
        "category_names": names["category"],
        "track_ids": track_ids,
        "intensity_fault": intensity_fault,
        "skipped_ids": skipped_ids,
        "warnings": validator.warnings,
        "aliases": {
            stored_name: name
            for names_in_file in stored_names.values()
            for name, stored_name in names_in_file.items()
            if stored_name.strip().lower() != name
        },
    }
    (folder / "facts.json").write_text(json.dumps(facts), encoding="utf-8")
