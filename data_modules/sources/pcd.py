"""PCD files. pypcd4 decodes the binary encodings, but rejects headers that PCL and ROS write."""

import io
import math
from pathlib import Path
from typing import BinaryIO

import numpy as np

_MAX_VALUES_PER_POINT = 1000  # pypcd4 allocates a name for each value
_SIZES_BY_TYPE = {"F": (4, 8), "U": (1, 2, 4, 8), "I": (1, 2, 4, 8)}
_ENCODINGS = ("ascii", "binary", "binary_compressed")
_PADDING = "_"


def read_pcd(path: Path) -> dict[str, np.ndarray]:
    """Each field's (N,) values by name; of a field with several values per point, the first.

    Raises:
        EOFError: The file is truncated, or its compressed data is corrupt.
        ValueError: The header or a line of text is invalid.
    """
    with path.open("rb") as file:
        header, body = _read_header(file), file.read()
    fields, point_count, encoding = _parse_header(header)
    if not point_count:
        return {name: np.empty(0) for name, *_ in fields}
    if encoding == "ascii":
        columns = _decode_text(body, fields, point_count)
    else:
        columns = _decode_binary(body, fields, point_count, encoding)
    return {name: values for name, values in columns.items() if name != _PADDING}


type _Field = tuple[str, int, str, int]  # name, size in bytes, type letter, count


def _read_header(file: BinaryIO) -> dict[str, list[str]]:
    header: dict[str, list[str]] = {}
    for line in file:
        if words := line.decode("utf-8-sig", "replace").split():
            header[words[0].upper()] = words[1:]
            if words[0].upper() == "DATA":
                return header
    if header and not header.keys() & {"#", "VERSION", "FIELDS", "COLUMNS"}:
        raise ValueError("it has no PCD header")
    raise EOFError("it ends within its header")


def _parse_header(header: dict[str, list[str]]) -> tuple[list[_Field], int, str]:
    """The fields, point count and encoding. Before version 0.7, most entries were optional."""
    names = header.get("FIELDS") or header.get("COLUMNS") or []
    sizes, types, counts = (
        header.get(key, [default] * len(names))
        for key, default in (("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1"))
    )
    if not names or not len(names) == len(sizes) == len(types) == len(counts):
        raise ValueError("FIELDS, SIZE, TYPE and COUNT must have one entry per field")
    fields = list(zip(names, map(int, sizes), map(str.upper, types), map(int, counts), strict=True))
    fields = [field for field in fields if field[3]]  # ROS writes padding with COUNT 0, which takes no bytes
    for name, size, kind, count in fields:
        if size not in _SIZES_BY_TYPE.get(kind, ()) or count < 0:
            raise ValueError(f"field {name} has the unsupported TYPE {kind}, SIZE {size} or COUNT {count}")
    if sum(field[3] for field in fields) > _MAX_VALUES_PER_POINT:
        raise ValueError(f"its points are over the limit of {_MAX_VALUES_PER_POINT} values")
    dimensions = header.get("POINTS") or [*header.get("WIDTH", ["-1"]), *header.get("HEIGHT", [])]
    point_count = math.prod(map(int, dimensions))
    if point_count < 0:
        raise ValueError("its header must give POINTS or WIDTH, >= 0")
    if (encoding := " ".join(header["DATA"]).lower()) not in _ENCODINGS:
        raise ValueError(f"DATA must be one of {', '.join(_ENCODINGS)}, got {encoding!r}")
    return fields, point_count, encoding


def _decode_text(body: bytes, fields: list[_Field], point_count: int) -> dict[str, np.ndarray]:
    lines = [line for line in body.splitlines() if line.strip()][:point_count]
    if len(lines) < point_count or len(lines[-1].split()) < len(lines[0].split()):
        raise EOFError(f"it ends before the last of its {point_count} points")
    values = np.loadtxt(lines, ndmin=2)
    if values.shape[1] != sum(field[3] for field in fields):  # PCL omits padding from text
        fields = [field for field in fields if field[0] != _PADDING]
    offsets = np.cumsum([0, *(field[3] for field in fields)])
    if values.shape[1] != offsets[-1]:
        raise ValueError(f"its lines have {values.shape[1]} values, and its header gives {offsets[-1]}")
    return {field[0]: values[:, offset] for field, offset in zip(fields, offsets[:-1], strict=True)}


def _decode_binary(
    body: bytes, fields: list[_Field], point_count: int, encoding: str
) -> dict[str, np.ndarray]:
    from pypcd4 import PointCloud  # slow to import, and only this format needs it

    expected_bytes = point_count * sum(size * count for _, size, _, count in fields)
    if encoding == "binary" and len(body) < expected_bytes:
        raise EOFError(f"it holds {len(body)} of {expected_bytes} bytes of points")
    if encoding != "binary" and int.from_bytes(body[4:8], "little") != expected_bytes:
        raise EOFError(f"its compressed data is not {expected_bytes} bytes of points")
    # Generated names, since real ones may repeat or hold characters at which pypcd4 stops parsing.
    names, sizes, types, counts = zip(*fields, strict=True)
    entries = {"FIELDS": [f"f{index}" for index in range(len(names))], "SIZE": sizes, "TYPE": types}
    entries |= {"COUNT": counts, "WIDTH": [point_count], "POINTS": [point_count], "DATA": [encoding]}
    header = "".join(f"{key} {' '.join(map(str, values))}\n" for key, values in entries.items())
    try:
        points = PointCloud.from_fileobj(io.BufferedReader(io.BytesIO(header.encode() + body))).pc_data
    except (TypeError, ValueError, RuntimeError):
        raise EOFError("its compressed data is incomplete or corrupt") from None
    offsets, columns = np.cumsum([0, *counts[:-1]]), points.dtype.names or ()
    return {name: points[columns[offset]] for name, offset in zip(names, offsets, strict=True)}
