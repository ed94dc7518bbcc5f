"""Scans and camera images on disk. An error says whether a file is damaged, or of an unsupported form."""

from pathlib import Path

import numpy as np
from PIL import Image

from data_modules.errors import InputError, unknown_name
from data_modules.sources.pcd import read_pcd
from data_modules.sources.ply import read_ply
from data_modules.validation.arrays import report_invalid
from data_modules.validation.scans import BinLayout, infer_bin_layout

SCAN_SUFFIXES = (".bin", ".npy", ".pcd", ".ply")
# In order of preference. Ouster's `reflectivity` is calibrated, and its `intensity` is a photon count.
_INTENSITY_FIELDS = ("reflectivity", "intensity", "scalar_intensity", "reflectance", "i", "3")
_MAX_ARRAY_COLUMNS = 16


def _unreadable(path: Path, error: Exception, remedy: str = "Copy or download it again.") -> InputError:
    reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:120]
    if isinstance(error, OSError) and error.errno:  # the operating system's refusal, not a decoder's
        is_missing = isinstance(error, FileNotFoundError)
        remedy = (
            "Check that the data set is complete." if is_missing else "Check the path and its permissions."
        )
    return InputError(f"Cannot read {path} ({reason or 'it is cut off'}). {remedy}")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def read_float_rows(path: Path, columns: int, dtype: str = "float32") -> np.ndarray:
    """The (N, columns) rows of a headerless little-endian file."""
    layout = BinLayout(columns, dtype)
    try:
        if (size := path.stat().st_size) % layout.point_bytes == 0:
            return np.fromfile(path, np.dtype(dtype).newbyteorder("<")).reshape(-1, columns)
    except OSError as error:
        raise _unreadable(path, error) from None
    inferred = infer_bin_layout(read_bytes(path)) if columns > 1 else layout
    if inferred not in (None, layout):
        raise InputError(f"{path} has {inferred}, not {layout}. Give scans of one layout.")
    size_note = f"its {size} bytes are no multiple of {layout.point_bytes}"
    if inferred is None:
        raise InputError(f"{path} is cut off, or does not have {layout}: {size_note}.")
    raise InputError(f"{path} is cut off: {size_note}. Copy or download it again.")


def read_sweep(path: Path, columns: int) -> np.ndarray:
    """The (N, 4) x, y, z and raw intensity of a public data set's scan, which is never empty."""
    points = read_float_rows(path, columns)[:, :4]
    if not len(points):
        raise InputError(f"{path} is empty. Download it again.")
    if np.isfinite(points).all():
        return points
    is_finite = np.isfinite(points).all(axis=1)
    report_invalid(int((~is_finite).sum()), len(points), path, "points are not finite", "Download it again.")
    return points[is_finite]


def read_scan(
    path: Path, bin_columns: int, bin_dtype: str = "float32", intensity_field: str | None = None
) -> np.ndarray:
    """The (N, 3) or (N, 4) x, y, z and raw intensity of a file with one of `SCAN_SUFFIXES`.

    `intensity_field` is a key of `read_scan_fields`. By default it is the first of `list_intensity_fields`.
    """
    fields = read_scan_fields(path, bin_columns, bin_dtype)
    if intensity_field is not None and intensity_field not in fields:
        raise InputError(f"{path}: {unknown_name('intensity field', intensity_field, fields)}")
    names = ["x", "y", "z", *([intensity_field] if intensity_field else list_intensity_fields(fields)[:1])]
    dtype = np.result_type(*(fields[axis] for axis in "xyz"), np.float32)  # shows the coordinates' precision
    return np.stack([fields[name] for name in names], axis=1, dtype=dtype)


def list_intensity_fields(fields: dict[str, np.ndarray]) -> list[str]:
    names = [name for name in _INTENSITY_FIELDS if name in fields]
    # PCL's point types, as raw bytes, pad x, y and z with a constant, and take 8 floats or more.
    if "7" in fields and len(np.unique(fields.get("3", ()))) == 1:
        names.append("4")
    return names


def read_scan_fields(path: Path, bin_columns: int, bin_dtype: str) -> dict[str, np.ndarray]:
    """Each field's (N,) values by lower-case name. Unnamed columns are x, y, z, "3", "4" and so on."""
    suffix = path.suffix.lower()
    if suffix == ".bin":
        return _split_fields(path, read_float_rows(path, bin_columns, bin_dtype))
    try:
        content = read_pcd(path) if suffix == ".pcd" else {".npy": _read_npy, ".ply": read_ply}[suffix](path)
    except (EOFError, OSError) as error:
        raise _unreadable(path, error) from None
    except Exception as error:  # on an invalid header, NumPy raises almost anything
        raise _unreadable(path, error, f"Export it as a valid {suffix} file.") from None
    return _split_fields(path, content)


def _split_fields(path: Path, content: np.ndarray | dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if isinstance(content, dict):
        fields = content
    elif content.dtype.names:
        fields = {name: content[name].ravel() for name in content.dtype.names}
    else:
        is_organised = content.ndim == 3 and 3 <= content.shape[2] <= _MAX_ARRAY_COLUMNS
        rows = content.reshape(-1, content.shape[2]) if is_organised else content
        if rows.ndim != 2 or not 3 <= rows.shape[1] <= max(len(rows), _MAX_ARRAY_COLUMNS):
            raise InputError(f"{path} has the shape {content.shape}. Save (N, 3) or (N, 4) numbers.")
        fields = dict(zip([*"xyz", *map(str, range(3, rows.shape[1]))], rows.T, strict=True))
    point_count = min(map(len, fields.values()), default=0)
    fields = {
        name.lower(): values
        for name, values in fields.items()
        if values.dtype.kind in "fiu" and len(values) == point_count
    }
    if not {"x", "y", "z"} <= fields.keys():
        raise InputError(f"{path} has the numeric fields {list(fields)!s:.200}. Save it with x, y and z.")
    return fields


def _read_npy(path: Path) -> np.ndarray:
    # Mapping checks the header's size against the file's, and never unpickles.
    try:
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except ValueError as error:
        if str(error).startswith(("EOF", "mmap length")):
            raise EOFError("it is cut off") from None
        raise


def read_image(path: Path) -> np.ndarray:
    """An image file as (H, W, 3) uint8 RGB."""
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("RGB"))
    except (OSError, SyntaxError) as error:
        raise _unreadable(path, error) from None


def image_size_px(path: Path) -> tuple[int, int]:
    """Width and height, from the header alone."""
    try:
        with Image.open(path) as image:
            return image.size
    except OSError as error:
        raise _unreadable(path, error) from None
