"""Recognises a report's files by their content, where the output directory records no checksum."""

import base64
import csv
import hashlib
import io
import re
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from reid_lightning.report.comparisons import make_breakdown_tables
from reid_lightning.report.study import Study

_VERSION_1_PAGE = re.compile(
    rb'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta name="viewport" [^\n]*\n'
    rb"<title>[^<]*: re-identification report</title>\n.*</html>",
    re.DOTALL,
)


def append_checksum(page: bytes) -> bytes:
    """`page` with a last line that reveals later edits, even to a copy."""
    return page + b"\n<!-- sha256 %s -->\n" % hashlib.sha256(page).hexdigest().encode()


def is_report_file(study: Study, page_path: Path, path: Path) -> bool:
    """Whether `path` is the generated page `page_path`, or an unmodified table that was written with it."""
    if not page_path.is_file():
        return False
    page = page_path.read_bytes()
    if path != page_path:
        expected = _extract_download(page, path.name) or _regenerate_table(study, page, path.name)
        return path.read_bytes() == expected
    body, separator, _ = page.rpartition(b"\n<!-- sha256 ")
    return append_checksum(body) == page if separator else bool(_VERSION_1_PAGE.fullmatch(page))


def back_up_version_1_page(page_path: Path, directory: Path) -> None:
    """Copy a version 1 page into `directory`. It has no checksum, so it may hold a user's edits."""
    if page_path.is_file() and _VERSION_1_PAGE.fullmatch(page := page_path.read_bytes()):
        (directory / f"report-backup-{hashlib.sha256(page).hexdigest()[:8]}.html").write_bytes(page)


def _extract_download(page: bytes, file_name: str) -> bytes | None:
    link_start = re.escape(f'<a download="{file_name}" href="data:text/plain;base64,'.encode())
    found = re.search(link_start + rb'((?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?)"', page)
    return base64.b64decode(found[1]) if found else None


def _regenerate_table(study: Study, page: bytes, file_name: str) -> bytes | None:
    """A page omits the breakdown tables that have no chart, so those are computed from its ranked runs."""
    ranking = (_extract_download(page, "ranking.csv") or b"").decode(errors="replace")
    names = [row.get("trial") or "" for row in csv.DictReader(io.StringIO(ranking))]
    runs_by_name = {run.name: run for run in study.runs}
    runs = [runs_by_name[name] for name in names if name in runs_by_name]
    if len(names) == len(study.runs) == 1:  # a single run is named after its directory, which may have moved
        runs = [replace(study.runs[0], name=names[0])]
    for table in make_breakdown_tables(replace(study, runs=runs)):
        if table.rows and file_name in table.file_names.values():
            with TemporaryDirectory() as directory:
                table.save(Path(directory))
                return Path(directory, file_name).read_bytes()
    return None
