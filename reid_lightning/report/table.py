"""A table of results, and its forms as text, CSV and LaTeX."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from data_modules.delimited import write_sheet
from data_modules.files import write_text
from reid_lightning.report.bootstrap import Estimate

Style = Literal["text", "percent", "decimal", "count"]
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # at the start of a row they would extend the \\ before
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "≥": r"$\geq$"}
)


@dataclass(frozen=True)
class Column:
    key: str  # its name in the CSV file
    label: str
    style: Style = "text"
    signed: bool = False

    def number(self, value: float) -> str:
        if self.style == "count":
            return f"{value:,.0f}"
        sign = "+" * self.signed
        return f"{100 * value:{sign}.1f}" if self.style == "percent" else f"{value:{sign}.3f}"

    def show(self, cell: Any) -> tuple[str, str]:
        """The cell as text, and its interval if it has one."""
        if cell is None or self.style == "text":
            return "" if cell is None else str(cell), ""
        if not isinstance(cell, Estimate):
            return self.number(cell), ""
        ends = cell.interval
        return self.number(cell.value), f"[{self.number(ends[0])}, {self.number(ends[1])}]" if ends else ""


@dataclass
class Table:
    """Rows hold text, numbers or Estimates by column key. A column that no row fills is dropped."""

    name: str
    caption: str
    columns: list[Column]
    rows: list[dict[str, Any]]

    def __post_init__(self) -> None:
        self.columns = [
            column
            for column in self.columns
            if any(row.get(column.key) not in (None, "") for row in self.rows)
        ]
        cells = (row.get(column.key) for row in self.rows for column in self.columns)
        if any(isinstance(cell, Estimate) and cell.resampled is not None for cell in cells):
            self.caption += " Brackets hold 95% intervals from resampling identities."

    def _csv_columns(self) -> Iterator[tuple[str, list[Any]]]:
        for column in self.columns:
            cells = [row.get(column.key) for row in self.rows]
            yield column.key, [cell.value if isinstance(cell, Estimate) else cell for cell in cells]
            intervals = [cell.interval if isinstance(cell, Estimate) else None for cell in cells]
            if any(intervals):
                for end, suffix in enumerate(("low", "high")):
                    yield f"{column.key}_{suffix}", [ends and round(ends[end], 6) for ends in intervals]

    def latex(self) -> str:
        def cell(column: Column, value: Any) -> str:
            text, interval = column.show(value)
            if column.style == "text" or not text:
                return _escape(text)
            return f"${text.replace(',', '{,}')}$" + (rf" {{\scriptsize ${interval}$}}" if interval else "")

        lines = [[_escape(column.label) for column in self.columns]]
        lines += [[cell(column, row.get(column.key)) for column in self.columns] for row in self.rows]
        header, *body = (" & ".join(line) + r" \\" for line in lines)
        alignment = "".join("l" if column.style == "text" else "r" for column in self.columns)
        start = [f"% {_escape(self.caption)} Needs booktabs.", rf"\begin{{tabular}}{{{alignment}}}"]
        return "\n".join(
            [*start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
        )

    @property
    def file_names(self) -> dict[str, str]:
        """By format. The CSV file keeps fractions; the LaTeX file is rounded like the page."""
        return {"CSV": f"{self.name}.csv", "LaTeX": f"{self.name}.tex"}

    def save(self, directory: Path) -> dict[str, Path]:
        """Write a table that has rows. Returns the paths by format."""
        paths = {kind: directory / name for kind, name in self.file_names.items()}
        names, columns = zip(*self._csv_columns(), strict=True)
        write_sheet(paths["CSV"], names, zip(*columns, strict=True))
        write_text(paths["LaTeX"], self.latex())
        return paths


def _escape(text: str) -> str:
    return printable(text).translate(_LATEX)


def printable(text: str) -> str:
    """One line, without the control characters that SVG and LaTeX refuse."""
    return "".join(char if char.isprintable() else " " for char in text)
