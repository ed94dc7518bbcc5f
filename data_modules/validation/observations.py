"""The checks on a whole observation table, applied to its per-row values and crop statistics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from data_modules.errors import InputError
from data_modules.validation.arrays import MAJORITY_FRACTION, check_invalid_count
from data_modules.validation.boxes import INVALID_BOX_PROBLEM, INVALID_BOX_REMEDY, find_valid_boxes
from data_modules.validation.crops import (
    MAX_FAULTY_CROP_FRACTION,
    check_intensity_range,
    check_point_validity,
)
from data_modules.validation.intensity import describe_missing_intensity, find_intensity_fault
from data_modules.validation.timestamps import find_valid_timestamps

_MIN_SUBSET_ROW_COUNT = 5


@dataclass
class TableValidator:
    """Checks the whole table and then each shard and scene, so that no faulty one hides among the others.

    A systematic fault raises `InputError`. Isolated invalid values are counted in `warnings`.

    Attributes:
        source: The table's path.
        subsets: Row indices of each shard and scene, by description.
        describe_row: Describes a row index to the user.
    """

    source: str
    subsets: Mapping[str, np.ndarray]
    describe_row: Callable[[int], str]
    warnings: list[str] = field(default_factory=list)

    def iterate_subsets(self) -> Iterator[tuple[str, np.ndarray | slice, float]]:
        """The whole table and then its subsets: description, rows, and tolerated fraction of faulty crops."""
        yield self.source, slice(None), MAX_FAULTY_CROP_FRACTION
        for source, rows in self.subsets.items():
            if len(rows) >= _MIN_SUBSET_ROW_COUNT:
                yield source, rows, MAJORITY_FRACTION

    def check_rows(self, invalid: np.ndarray, problem: str, remedy: str, consequence: str) -> None:
        """Count the rows in the (N,) mask `invalid`. See `check_invalid_count` for `problem` and `remedy`."""
        if invalid.any():
            summaries = [
                check_invalid_count(invalid[rows].sum(), len(invalid[rows]), source, problem, remedy)
                for source, rows, _ in self.iterate_subsets()
            ]
            first = self.describe_row(int(invalid.argmax()))
            self.warnings.append(f"{summaries[0]}, and {consequence}. {first} is the first.")

    def clean_boxes(self, boxes: np.ndarray, column: str) -> None:
        """Set the invalid rows of (N, 7) `boxes` to NaN, which means unknown."""
        invalid = ~find_valid_boxes(boxes) & ~np.isnan(boxes).all(1)
        problem = f"values of '{column}' {INVALID_BOX_PROBLEM}"
        self.check_rows(invalid, problem, INVALID_BOX_REMEDY, "are read as unknown")
        boxes[invalid] = np.nan

    def clean_timestamps(self, timestamps_s: np.ndarray) -> None:
        """Set the invalid ones of (N,) `timestamps_s` to NaN, which means unknown."""
        masks = [find_valid_timestamps(timestamps_s[rows], name) for name, rows, _ in self.iterate_subsets()]
        valid = masks[0]
        timestamps_s[~valid] = np.nan
        if valid.any() and not valid.all():  # no error however many, since training reads no timestamp
            self.warnings.append(
                f"{self.source}: {(~valid).sum():,} of {len(valid):,} values of 'timestamp_s' are null, NaN "
                "or out of range, and are read as unknown."
            )

    def check_crops(self, statistics: np.ndarray) -> None:
        """Check the points and the intensity range of (N,) `CROP_STATISTICS`."""
        indices = np.arange(len(statistics))
        for source, rows, max_fraction in self.iterate_subsets():

            def describe_crop(index: int, rows: np.ndarray = indices[rows]) -> str:
                return self.describe_row(rows[index])

            warnings = check_point_validity(statistics[rows], source, describe_crop, max_fraction)
            warnings += check_intensity_range(statistics[rows], source, max_fraction)
            if source == self.source:
                self.warnings += warnings
        if len(statistics) >= _MIN_SUBSET_ROW_COUNT:
            is_empty = (statistics["point_count"] == 0) & (statistics["padding_count"] > 0)
            problem = "crops hold only zeros, NaN or other padding"
            summary = f"{self.source}: {is_empty.sum():,} of {len(is_empty):,} {problem}"
            if is_empty.mean() > MAJORITY_FRACTION:  # fewer may be hidden objects, whose boxes are empty
                raise InputError(f"{summary}. Store the measured points.")
            self.warnings += [f"{summary}, and are read as empty."] if is_empty.any() else []

    def find_intensity_fault(self, statistics: np.ndarray, has_column: bool) -> str | None:
        """As `intensity.find_intensity_fault`, naming the first faulty subset if the others have none."""
        if not statistics["point_count"].any():
            return None
        if not has_column:
            return f"{self.source} has no column intensity"
        if not statistics["high"][:, 3].any() and not statistics["intensity_missing"].any():
            return f"intensity is constant (0) in {self.source}"
        faults = [
            find_intensity_fault(statistics[rows], source, max_fraction)
            for source, rows, max_fraction in self.iterate_subsets()
        ]
        subset_faults = list(filter(None, faults[1:]))
        if subset_faults and len(subset_faults) < len(faults) - 1:
            return subset_faults[0]
        if not any(faults):
            self.warnings += describe_missing_intensity(statistics, self.source)
        return next(filter(None, faults), None)
