"""Detections in Waymo's `Objects` format.

A file holds a whole split, and may reach gigabytes. It is indexed once without being parsed, and each segment
then parses its own bytes alone.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from data_modules.compiling import compiled
from data_modules.errors import InputError
from data_modules.frames import Boxes
from data_modules.sources.waymo import protos
from data_modules.sources.waymo.records import CATEGORIES
from data_modules.validation.arrays import report_invalid
from data_modules.validation.boxes import MAX_BOX_SIZE_M, find_valid_boxes

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_OBJECT_TAG, _ZONE_TAG, _CONTEXT_TAG = (number << 3 | _SIZED for number in (1, 2, 4))


@dataclass(frozen=True)
class Detections:
    boxes: Boxes
    in_no_label_zone: np.ndarray  # (K,) bool, as the file says


NO_DETECTIONS = Detections(Boxes(np.empty((0, 7)), [], scores=np.empty(0)), np.empty(0, np.bool_))


@compiled()
def _varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    value = 0
    for index in range(min(10, end - at)):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise ValueError("a number is cut off")


@compiled()
def _field(data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at `at`, and where its value starts and ends."""
    tag, at = _varint(data, at, end)
    wire_type, size = tag & 7, -1
    if wire_type == _SIZED:
        size, at = _varint(data, at, end)
    elif wire_type == _VARINT:
        size = _varint(data, at, end)[1] - at
    elif wire_type in (_FIXED32, _FIXED64):
        size = 4 if wire_type == _FIXED32 else 8
    if not 0 <= size <= end - at:
        raise ValueError("a field is cut off or malformed")
    return tag, at, at + size


@compiled()
def _runs(data: np.ndarray) -> np.ndarray:
    """(R, 4): the start and end of each run of one segment's objects, and those of the segment's name."""
    runs = [0][:0]  # empty, but with a type that numba can see
    at = 0
    while at < len(data):
        tag, inner, end = _field(data, at, len(data))
        if tag == _OBJECT_TAG:
            name_start = name_end = 0
            while inner < end:
                tag, start, inner = _field(data, inner, end)
                if tag == _CONTEXT_TAG:
                    name_start, name_end = start, inner
            if name_start == name_end:
                raise ValueError("an object has no context_name")
            if runs and np.array_equal(data[name_start:name_end], data[runs[-2] : runs[-1]]):
                runs[-3] = end
            else:
                runs.extend([at, end, name_start, name_end])
        elif tag != _ZONE_TAG:
            raise ValueError("it holds another kind of message")
        at = end
    return np.array(runs).reshape(-1, 4)


def _not_objects(path: Path, reason: object) -> InputError:
    return InputError(
        f"{path} is not a Waymo Objects file of 3D boxes ({reason}). Export the detections again."
    )


class ObjectsIndex:
    """Where each segment's detections lie, in one `Objects` file or a folder of `.bin` files."""

    def __init__(self, path: Path) -> None:
        files = [path]
        if path.is_dir():
            files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".bin")
        if not files or not files[0].is_file():
            raise InputError(
                f"There are no detections at {path}. Give an Objects file or a folder of .bin files."
            )
        self.segments: dict[str, tuple[Path, np.ndarray]] = {}  # the file, and (R, 2) byte ranges in it
        content = hashlib.sha256()
        for file in files:
            if not file.stat().st_size:
                raise _not_objects(file, "it is empty")
            data = np.asarray(np.memmap(file, mode="r"))
            try:
                runs = _runs(data)
            except ValueError as error:
                raise _not_objects(file, error) from None
            content.update(data.data)
            members = defaultdict(list)
            for index, (start, end) in enumerate(runs[:, 2:]):
                members[data[start:end].tobytes().decode(errors="replace")].append(index)
            for name, indices in members.items():
                if name in self.segments:
                    raise InputError(
                        f"Both {self.segments[name][0]} and {file} have detections for {name}. Give only one."
                    )
                self.segments[name] = (file, runs[indices, :2])
        self.sha256 = content.hexdigest()

    def read(self, segment: str) -> dict[int, Detections]:
        """A segment's detections by timestamp in microseconds."""
        path, ranges = self.segments[segment]
        data = np.asarray(np.memmap(path, mode="r"))
        try:
            objects = protos.Objects.FromString(
                b"".join(data[start:end].data for start, end in ranges)
            ).objects
        except DecodeError as error:
            raise _not_objects(path, error) from None
        box_of = attrgetter(*protos.BOX_FIELDS)
        boxes = np.array([box_of(item.object.box) for item in objects])
        scores = np.array([item.score for item in objects])
        types = np.array([item.object.type for item in objects])
        flags = np.array([item.overlap_with_nlz for item in objects])
        is_valid = find_valid_boxes(boxes) & np.isfinite(scores) & np.isin(types, (1, 2, 3, 4))
        report_invalid(
            int((~is_valid).sum()),
            len(objects),
            path,
            f"objects of {segment} have a number that is not finite, a size <= 0 or > {MAX_BOX_SIZE_M:g} m, "
            "or a type other than 1 vehicle, 2 pedestrian, 3 sign and 4 cyclist",
            "Export the detections as 3D boxes in metres.",
        )
        rows_by_timestamp = defaultdict(list)
        for row in np.flatnonzero(is_valid).tolist():
            rows_by_timestamp[objects[row].frame_timestamp_micros].append(row)
        return {
            timestamp_us: Detections(
                Boxes(
                    boxes[rows], [CATEGORIES[number] for number in types[rows].tolist()], scores=scores[rows]
                ),
                flags[rows],
            )
            for timestamp_us, rows in rows_by_timestamp.items()
        }
