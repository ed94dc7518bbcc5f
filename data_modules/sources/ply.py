"""The vertices of a PLY file. The usual library for this, plyfile, is under the GPL."""

from pathlib import Path
from typing import Any

import numpy as np

_BYTE_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
# NumPy reads PLY's other names, such as `uint8`, as PLY means them.
_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES |= {"float": "f4", "double": "f8"}


def read_ply(path: Path) -> np.ndarray:
    """A structured array with a field per vertex property.

    Raises:
        EOFError: The file is truncated.
        ValueError: It is malformed.
    """
    header, found, rest = path.read_bytes().partition(b"\nend_header")
    body = rest.partition(b"\n")[2]
    lines = [line.split() for line in header.decode("latin-1").splitlines()]
    if lines and lines[0] != ["ply"]:
        raise ValueError("it has no PLY header")
    if not found:
        raise EOFError("it ends within its header")
    encoding, elements, fields = "", [], []
    for words in lines:
        match words:
            case ["format", name, _]:
                encoding = name
            case ["element", name, count]:
                elements.append((name, int(count)))
            case ["property", *kind, name] if len(elements) == 1:
                fields.append((name, _TYPES.get(" ".join(kind), " ".join(kind))))
    if encoding not in _BYTE_ORDERS or not elements or elements[0][0] != "vertex" or elements[0][1] < 0:
        raise ValueError("its header must give a format, and then the vertices")
    dtype, size = np.dtype(fields).newbyteorder(_BYTE_ORDERS[encoding]), elements[0][1]
    if encoding == "ascii" and size:
        rows = body.splitlines()[:size]
        if len(rows) < size or len(rows[-1].split()) < len(rows[0].split()):
            raise EOFError(f"it ends before the last of its {size} points")
        vertices = np.loadtxt(rows, dtype, ndmin=1)
    else:
        vertices = np.frombuffer(body, dtype, min(size, len(body) // max(dtype.itemsize, 1)))
    if len(vertices) != size:
        raise EOFError(f"it holds {len(vertices)} of {size} points")
    return vertices
