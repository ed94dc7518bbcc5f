"""CSV files as people save them: any usual separator, any letter case, titles and empty rows."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.errors import InputError
from data_modules.files import atomic_path, read_text

MAX_FILE_BYTES, MAX_COLUMNS = 2**30, 1000
MISSING_CELLS = ("", "nan", "null", "none", "na", "n/a", "#n/a", "<na>", "nat")  # in lower case
_SEPARATORS = ",;\t| "
_MAX_TITLE_LINES = 50
_INTEGER = re.compile(r"([+-]?\d{1,19})(?:[.,]0{1,2})?")  # "12.000" may be twelve thousand
_EXPONENT = re.compile(r"[+-]?\d\.\d{1,30}[eE]\+?\d{1,2}")
_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "y": True, "t": True}
_TRUTH |= {"0": False, "0.0": False, "false": False, "no": False, "n": False, "f": False}


@dataclass(frozen=True)
class Sheet:
    """The cells of a CSV file by lower-case column name, and each row's line number."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    separator: str
    overlong_rows: tuple[int, ...] = ()  # indices of rows with more cells than the header

    def integers(self, name: str) -> np.ndarray:
        return self._convert(name, _integer, np.int64, "a whole number in full, without separators")

    def floats(self, name: str) -> np.ndarray:
        def finite(cell: str) -> float:
            if not math.isfinite(value := self._parse_float(cell)):
                raise ValueError
            return value

        return self._convert(name, finite, np.float64, "a finite number, such as 1234.5")

    def parse_floats(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The (R,) values, NaN where a cell is no number, and a mask of the cells that hold other text."""
        values, is_text = np.full(len(self.lines), np.nan), np.zeros(len(self.lines), bool)
        for row, cell in enumerate(self.columns[name]):
            try:
                values[row] = self._parse_float(cell)
            except ValueError:
                is_text[row] = cell.lower() not in MISSING_CELLS
        return values, is_text

    def _parse_float(self, cell: str) -> float:
        return float(cell if self.separator == "," else cell.replace(",", "."))

    def booleans(self, name: str) -> np.ndarray:
        return self._convert(name, lambda cell: _TRUTH[cell.lower()], np.bool_, "1 or 0")

    def _convert(self, name: str, parse: Callable[[str], Any], dtype: type, wanted: str) -> np.ndarray:
        values: np.ndarray = np.empty(len(self.lines), dtype)
        for row, cell in enumerate(self.columns[name]):
            try:
                values[row] = parse(cell)
            except (ValueError, KeyError, OverflowError):
                raise InputError(
                    f"{self.path}, line {self.lines[row]}: '{name}' is {cell[:40]!r}. Write {wanted}."
                ) from None
        return values


def _integer(cell: str) -> int:
    if match := _INTEGER.fullmatch(cell):
        return int(match[1])
    # Only if the last digit is written out: a spreadsheet rounds 1200000003 to 1.2E+09.
    if _EXPONENT.fullmatch(cell) and (value := Decimal(cell)).same_quantum(Decimal(1)):
        return int(value)
    raise ValueError


def _is_comment(cells: list[str]) -> bool:
    """Not every row that starts with # is one: #N/A and #12 are cells, and their rows must not vanish."""
    return cells[0].split()[:1] == ["#"] or (cells[0].startswith("#") and len(cells) == 1)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().removeprefix("# ").lower())  # NumPy writes "# a,b"


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line index, separator and names: the first line that holds every required column."""
    missing = list(required)
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            while cells and not cells[-1].strip():  # a spreadsheet may save thousands of empty columns
                cells.pop()
            if separator != " " and len(cells) > MAX_COLUMNS:  # a title may have many words
                raise InputError(
                    f"{path} is over the limit of {MAX_COLUMNS} columns. Remove the unused ones."
                )
            del cells[MAX_COLUMNS:]
            names = [_column_name(cell) for cell in cells]
            missing = min(missing, [name for name in required if name not in names], key=len)
            if not missing:
                return index, separator, names
    raise InputError(f"{path} has no column {', '.join(missing)}. It needs the header: {','.join(required)}")


def read_sheet(path: Path, required: Sequence[str], *, allow_overlong_rows: bool = False) -> Sheet:
    """Read every column of a CSV file whose header holds `required` (lower-case names).

    With `allow_overlong_rows`, the caller must handle `Sheet.overlong_rows`.
    """
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MB for a CSV file. Split it.")
    lines = io.StringIO(read_text(path)).readlines()
    try:
        start, separator, names = _find_header(path, lines, required)
        reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
        rows = [(start + 1 + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file ({error}). Save it as CSV.") from None
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named '{repeated[0]}'. Remove or rename one.")
    rows = [(line, cells) for line, cells in rows if any(cells) and not _is_comment(cells)]
    overlong_rows = tuple(row for row, (_, cells) in enumerate(rows) if any(cells[len(names) :]))
    if overlong_rows and not allow_overlong_rows:
        line = rows[overlong_rows[0]][0]
        raise InputError(f"{path}, line {line} has more cells than the header. Remove the extra ones.")
    for _, cells in rows:
        cells += [""] * (len(names) - len(cells))
    columns = {name: [cells[i] for _, cells in rows] for i, name in enumerate(names) if name}
    return Sheet(path, columns, [line for line, _ in rows], separator, overlong_rows)


def write_sheet(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file whole. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(inert, header))
        writer.writerows(map(inert, row) for row in rows)
