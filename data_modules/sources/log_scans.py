"""Reads a user's scans with one layout and intensity scale, which a sample of the files decides."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.errors import InputError
from data_modules.sources.sensor_files import list_intensity_fields, read_bytes, read_scan, read_scan_fields
from data_modules.sources.splitting import listing
from data_modules.validation.scans import (
    BIN_DTYPES,
    MAX_INTENSITY_OUTLIER_FRACTION,
    BinLayout,
    check_coordinate_precision,
    find_intensity_scale_fault,
    infer_bin_layout,
)

logger = logging.getLogger(__name__)

_LAYOUT_OPTIONS = "`--bin-columns` and `--bin-dtype`"


class ScanReader:
    """See `LogSource` for the options, where None means "not given".

    Args:
        paths: All scans.
        sample_paths: A few of them, from which to infer the layout and the intensity field.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        sample_paths: Sequence[Path],
        *,
        bin_columns: int | None,
        bin_dtype: str | None,
        intensity: bool,
        intensity_field: str | None,
        intensity_max: float | None,
    ) -> None:
        if intensity_max is not None and not 0 < intensity_max < np.inf:
            raise InputError(f"`--intensity-max` must be > 0, got {intensity_max}.")
        if bin_columns is not None and bin_columns < 3:
            raise InputError(f"`--bin-columns` must be >= 3, since x, y and z come first; got {bin_columns}.")
        if bin_dtype not in (None, *BIN_DTYPES):
            raise InputError(f"`--bin-dtype` must be one of {', '.join(BIN_DTYPES)}, got {bin_dtype!r}.")
        bin_paths = [path for path in paths if _is_bin(path)]
        if not bin_paths and (bin_columns or bin_dtype):
            raise InputError(f"{_LAYOUT_OPTIONS} have no effect, since no scan is a .bin file. Omit them.")
        self._bin_columns, self._bin_dtype, self._intensity = bin_columns, bin_dtype, intensity
        self._intensity_max = intensity_max or 1.0
        self._inferred_layouts: dict[int, BinLayout] = {}  # by the column count that a file's suffix implies
        for count, path in {_get_default_column_count(path): path for path in bin_paths}.items():
            candidates = [p for p in sample_paths if _is_bin(p) and _get_default_column_count(p) == count]
            self._infer_layout(candidates or [path])

        fields_by_path = read_sample(sample_paths, self._read_fields)
        self._first_path, first_fields = next(iter(fields_by_path.items()))
        self._fields = list_intensity_fields(first_fields)  # the candidates
        if intensity_field is not None:
            self._fields = [intensity_field.lower()]
        self.has_intensity = intensity and bool(self._fields)
        if not self.has_intensity and (intensity_max is not None or intensity_field is not None):
            option = "--intensity-max" if intensity_field is None else "--intensity-field"
            if not intensity:
                raise InputError(f"`{option}` has no effect with `--no-intensity`. Omit one of them.")
            raise InputError(
                f"`{option}` has no effect, since {self._first_path} has no known intensity field (it has "
                f"{listing(first_fields, 12)}). Omit it, or select a field with `--intensity-field`."
            )
        self._field = self._select_field(list(fields_by_path.values())) if self.has_intensity else None
        # With one candidate, each file may use its own name for it.
        self._is_field_selected = intensity_field is not None or len(self._fields) > 1

    def describe(self) -> dict[str, Any]:
        """Manifest entries. Those that equal the defaults are None."""
        layouts = {count: self._get_layout_for(count) for count in self._inferred_layouts}
        column_counts = [
            layout.column_count for count, layout in layouts.items() if layout.column_count != count
        ]
        dtypes = {self._bin_dtype, *(layout.dtype for layout in layouts.values())} - {None, "float32"}
        return {
            "bin_columns": self._bin_columns or min(column_counts, default=None),
            "bin_dtype": min(map(str, dtypes), default=None),
            "intensity": f"divided by {self._intensity_max:g}" if self.has_intensity else None,
            "intensity_field": self._field
            if self._is_field_selected and self._field != "intensity"
            else None,
        }

    def read_points(self, path: Path) -> np.ndarray:
        """(N, 3), or (N, 4) with intensity from 0 to 1. float64 if the file's coordinates are."""
        layout = self._get_layout(path)
        try:
            points = read_scan(path, *layout, self._field if self._is_field_selected else None)
            return self._clean_points(path, points)
        except InputError as error:
            raise self._add_layout_hint(path, error) from None

    def check_layout(self, path: Path) -> None:
        """Reject a `.bin` file that the layout in use would misread."""
        if not _is_bin(path):
            return
        layout = self._get_layout(path)
        actual = infer_bin_layout(read_bytes(path), list(dict.fromkeys([layout.dtype, *BIN_DTYPES])))
        if actual is None or actual == layout:
            return
        small, large = sorted((actual.column_count, layout.column_count))
        if (
            self._bin_columns and actual.dtype == layout.dtype and large % small == 0
        ):  # x, y and z are still read
            logger.warning(f"{path} seems to have {actual}, but `--bin-columns` is {self._bin_columns}.")
            return
        is_given = self._bin_columns or self._bin_dtype
        remedy = f"Omit {_LAYOUT_OPTIONS}." if is_given else "Prepare scans of different layouts separately."
        raise InputError(f"{path} has {actual}, not {layout}. {remedy}")

    def _infer_layout(self, paths: Sequence[Path]) -> None:
        layouts = read_sample(paths, lambda path: infer_bin_layout(read_bytes(path)))
        if votes := Counter(filter(None, layouts.values())):
            layout, default = votes.most_common(1)[0][0], BinLayout(_get_default_column_count(paths[0]))
            self._inferred_layouts[default.column_count] = layout
            if layout != default and not (self._bin_columns or self._bin_dtype):
                logger.info(f"The .bin files are read as {layout}. {_LAYOUT_OPTIONS} override this.")

    def _get_layout(self, path: Path) -> BinLayout:
        return self._get_layout_for(_get_default_column_count(path))

    def _get_layout_for(self, default_column_count: int) -> BinLayout:
        layout = self._inferred_layouts.get(default_column_count, BinLayout(default_column_count))
        return BinLayout(self._bin_columns or layout.column_count, self._bin_dtype or layout.dtype)

    def _is_layout_assumed(self, path: Path) -> bool:
        is_inferred = _get_default_column_count(path) in self._inferred_layouts
        return _is_bin(path) and not is_inferred and self._bin_columns is None

    def _add_layout_hint(self, path: Path, error: InputError) -> InputError:
        if not self._is_layout_assumed(path):
            return error
        return InputError(f"{error} If it does not have {self._get_layout(path)}, set {_LAYOUT_OPTIONS}.")

    def _read_fields(self, path: Path) -> dict[str, np.ndarray]:
        if self._bin_columns or self._bin_dtype:
            self.check_layout(path)
        try:
            return read_scan_fields(path, *self._get_layout(path))
        except InputError as error:
            raise self._add_layout_hint(path, error) from None

    def _select_field(self, samples: Sequence[dict[str, np.ndarray]]) -> str:
        """The first candidate that varies and fits `intensity_max`."""
        faults = {}
        for name in self._fields:
            if parts := [fields[name][np.isfinite(fields["x"])] for fields in samples if name in fields]:
                values = np.concatenate(parts)
                is_constant = not (values != values[:1]).any()
                faults[name] = (
                    is_constant,
                    find_intensity_scale_fault(values, self._intensity_max, is_pooled=True),
                )
        if not faults:  # `read_scan` names the fields that exist
            return self._fields[0]
        name = min(faults, key=lambda name: (faults[name][0], faults[name][1] is not None))
        if fault := faults[name][1]:
            source = f"{self._first_path}, with the other sampled scans,"
            source = f"The field `{name}` of {source}" if len(faults) > 1 else source
            raise self._add_layout_hint(self._first_path, InputError(f"{source} has {fault}"))
        if len(faults) > 1:
            logger.info(f"Intensity is read from the field `{name}`. `--intensity-field` overrides this.")
        return name

    def _clean_points(self, path: Path, points: np.ndarray) -> np.ndarray:
        points = points[np.isfinite(points[:, :3]).all(axis=1)]  # organised clouds mark misses with NaN
        if not len(points):
            raise InputError(f"{path} holds no points. Remove it and its boxes.")
        check_coordinate_precision(points, path)
        if not self._intensity:
            # In a file too small for inference, only a signed fourth column can show a wrong layout.
            if self._is_layout_assumed(path) and (points[:, 3] < 0).mean() > MAX_INTENSITY_OUTLIER_FRACTION:
                raise InputError(f"The layout of {path} is unclear.")
            return points[:, :3]
        if (points.shape[1] == 4) != self.has_intensity:
            raise InputError(
                f"Only one of {path} and {self._first_path} has intensity. Use `--no-intensity`."
            )
        if self.has_intensity:
            intensities = points[:, 3].astype(np.float32)
            if fault := find_intensity_scale_fault(intensities, self._intensity_max):
                raise InputError(f"{path} has {fault}")
            points[:, 3] = np.clip(intensities / self._intensity_max, 0, 1)
            if (is_nan := np.isnan(intensities)).any():
                points = points[~is_nan]
        return points


def read_sample[T](paths: Sequence[Path], read: Callable[[Path], T]) -> dict[Path, T]:
    """`read` of each path that is readable, so that a damaged file fails only its own scene, later."""
    results, errors = {}, []
    for path in paths:
        try:
            results[path] = read(path)
        except InputError as error:
            errors.append(error)
    if not results:
        raise errors[0]
    return results


def _is_bin(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def _get_default_column_count(path: Path) -> int:
    return 5 if path.name.lower().endswith(".pcd.bin") else 4
