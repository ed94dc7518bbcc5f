"""Putting tables, charts and pictures together as report.html."""

import base64
import io
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from data_modules.errors import InputError
from data_modules.outputs import OutputSet
from reid_lightning.report import bootstrap, charts, comparisons, results
from reid_lightning.report.examples import worst_errors
from reid_lightning.report.recognition import append_checksum, back_up_version_1_page, is_report_file
from reid_lightning.report.study import Run, Study, read_study, select_plotted_runs
from reid_lightning.report.table import Table

REPORT, TABLES = "report.html", "tables"
_TITLES = {
    "both": "Both crops have at least so many points",
    "either": "One crop has at least so many points",
    "range_m": "Range",
    "time_gap_s": "Time gap (same pairs only)",
    "visibility": "Visibility",
}


def _embed(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _embed_picture(picture: Image.Image, kind: str = "png") -> str:
    picture.save(file := io.BytesIO(), kind)
    return _embed(file.getvalue(), f"image/{kind}")


def _whiskers(table: Table, metric: str) -> list[list[float] | None]:
    """Each row's low end, value and high end, in percent of the span of all rows."""
    scores = [row.get(metric) for row in table.rows]
    marks = [(ends[0], each.value, ends[1]) if each and (ends := each.interval) else None for each in scores]
    every = [value for mark in marks if mark for value in mark]
    if len(every) < 6 or (span := max(every) - (start := min(every))) == 0:
        return []
    return [mark and [round(100 * (value - start) / span, 1) for value in mark] for mark in marks]


def _closer_look(run: Run) -> dict[str, Any]:
    cells = {(int(low), int(high)): group for (low, high), group in run.breakdown.get("grid", {}).items()}
    try:
        mistakes, fault = worst_errors(run.folder, run.lists[0]) if run.lists else [], ""
    except InputError as error:
        mistakes, fault = [], str(error)
    return {
        "run": run,
        "cells": cells,
        "buckets": sorted({count for pair in cells for count in pair}),
        "mistakes": mistakes,
        "fault": fault,
        "pictures": {path.stem: path.read_bytes() for path in sorted(run.folder.glob("*.png"))},
    }


def _contents(study: Study) -> dict[str, Any]:
    shown = dict(zip(select_plotted_runs(study), charts.COLOURS, strict=False))
    tables = [
        *(make(study) for make in (comparisons.ranking, comparisons.seeds, comparisons.unfinished)),
        *(make(study) for make in (comparisons.figures, comparisons.retrieval, comparisons.classes)),
        *comparisons.make_breakdown_tables(study),
    ]
    best_of_kind = {run.facts.get("kind"): run for run in reversed(study.runs)}
    return {
        "study": study,
        "metric": comparisons.metric_column(study.metric),
        "colours": {run.name: colour for run, colour in shown.items()},
        "tables": {table.name: table for table in tables},
        "views": {view: list(charts.by_view(shown, view, title)) for view, title in _TITLES.items()},
        "scaling": [*charts.scaling(study), *charts.costs(study, shown)],
        "decisions": list(charts.decisions(shown)),
        "training": list(charts.training(shown, study.metric)),
        "closer_looks": [_closer_look(run) for run in study.runs if run in best_of_kind.values()],
        "notes": list(dict.fromkeys(note for run in study.runs for note in run.facts.get("notes", []))),
    }


def _render_page(contents: dict[str, Any]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"embed": _embed, "embed_picture": _embed_picture, "whiskers": _whiskers}
    contents |= {"resamples": bootstrap.RESAMPLES, "min_pairs": results.MIN_PAIRS}
    return append_checksum(environment.get_template("page.html.jinja").render(contents).encode())


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write `report.html` and `tables/` into a run or sweep directory, or `out`. Returns the page's path.

    Raises `OutputConflictError`, and writes nothing, if that would overwrite a user's file.
    """
    contents, out = _contents(read_study(folder)), out or folder
    empty_tables = [table for table in contents["tables"].values() if not table.rows]
    obsolete_names = [f"{TABLES}/{name}" for table in empty_tables for name in table.file_names.values()]
    tables = {name: table for name, table in contents["tables"].items() if table.rows}
    outputs = OutputSet(out, "report", partial(is_report_file, contents["study"], out / REPORT))
    with outputs.stage_files(obsolete_names) as staging_directory:
        back_up_version_1_page(out / REPORT, staging_directory)
        files = {name: table.save(staging_directory / TABLES) for name, table in tables.items()}
        (staging_directory / REPORT).write_bytes(_render_page(contents | {"tables": tables, "files": files}))
    return out / REPORT
