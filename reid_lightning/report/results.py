"""Reading the results that a run folder holds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_modules.delimited import read_sheet
from data_modules.table import damaged, open_file
from reid_lightning import run_folder

Columns = dict[str, np.ndarray]
MIN_PAIRS = 50  # with fewer, chance moves an accuracy by over ten points


@dataclass(frozen=True)
class Group:
    """The accuracy on some of the pairs."""

    accuracy: float
    pairs: int

    @property
    def is_large(self) -> bool:
        return self.pairs >= MIN_PAIRS


Breakdown = dict[str, dict[tuple[float, float], Group]]  # by view, then by (low, high)


def large_groups(breakdown: Breakdown, view: str) -> dict[tuple[float, float], Group]:
    """The groups worth a point on a curve, in order."""
    return {ends: group for ends, group in sorted(breakdown.get(view, {}).items()) if group.is_large}


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with open_file(path)[0] as file:
            return file.read(columns)
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, error) from None


def pair_lists(folder: Path) -> list[str]:
    """The names of the evaluated lists, the main one first. A refiner has none."""
    path = folder / run_folder.PREDICTIONS
    return sorted(read_table(path, ["list"])["list"].unique().to_pylist()) if path.is_file() else []


def read_pairs(folder: Path, pair_list: str) -> Columns:
    """One list's predictions, a value per pair in each column."""
    table = read_table(folder / run_folder.PREDICTIONS)
    table = table.filter(pc.field("list") == pair_list)
    return {name: table[name].to_numpy() for name in table.column_names if name != "list"}


def read_breakdown(folder: Path, pair_list: str) -> Breakdown:
    """One list's groups over all categories. A group with no upper end has an infinite `high`."""
    names = ("list", "category", "view", "low", "high", "accuracy", "positives", "negatives")
    sheet = read_sheet(folder / run_folder.BREAKDOWN, names)
    accuracy, pairs = sheet.floats("accuracy"), sheet.integers("positives") + sheet.integers("negatives")
    found: Breakdown = {}
    cells = zip(*(sheet.columns[name] for name in names[:5]), strict=True)
    for row, (of_list, category, view, low, high) in enumerate(cells):
        if of_list == pair_list and not category and low:
            group = Group(float(accuracy[row]), int(pairs[row]))
            found.setdefault(view, {})[float(low), float(high or "inf")] = group
    return found


def read_history(folder: Path) -> Columns:
    """A value per epoch in each column, NaN where none was logged. `reid test` leaves no history."""
    if not (path := folder / run_folder.HISTORY).is_file():
        return {}
    columns = read_sheet(path, ["step"]).columns
    return {name: np.array([cell or "nan" for cell in cells], float) for name, cells in columns.items()}
