"""`reid inspect`: check a data folder or table, print its counts, and draw it."""

from pathlib import Path

from PIL import Image, UnidentifiedImageError

from data_modules.errors import InputError
from data_modules.inspection import Finding, check_splits, check_table, counts, find_tables
from data_modules.inspection_pictures import draw
from data_modules.manifest import require_finished
from data_modules.outputs import OutputSet
from data_modules.pairs import find_pairs, read_pairs
from data_modules.store import Observations, open_table
from reid_lightning.commands import Parser

_VERSION_1_PLOT_WIDTHS_PX = {"statistics": (1300,), "crops": (670, 1210, 1750)}


def main(argv: list[str]) -> None:
    parser = Parser("inspect", "Check a data folder or table, print its counts, and draw it.")
    parser.add_argument("data", type=Path, metavar="DATA", help="a data folder, or one table")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the pictures (default: inspect-NAME)")
    args = parser.parse_args(argv)
    data = args.data.resolve()
    out = args.out or Path(f"inspect-{data.stem}")
    if out.resolve().is_relative_to(data):
        raise InputError(f"The pictures would go into the data folder, at {out}. Give an --out outside it.")
    require_finished(args.data)
    paths = find_tables(args.data)

    tables: dict[str, Observations] = {}
    findings: list[Finding] = []
    for name, path in paths.items():
        try:
            tables[name] = table = open_table(path)
        except InputError as error:
            findings.append(Finding(str(error)))
            continue
        _print_counts(name, table)
        for pairs in find_pairs(path.parent, name).values():
            try:
                read_pairs(pairs, table)
            except InputError as error:
                findings.append(Finding(str(error)))
        print("Pictures:", *_write_plots(table, name, out), end="\n\n")
        findings += [Finding(f"{name}: {found.message}", found.fault) for found in check_table(table)]
    findings += check_splits(tables)

    for finding in findings:
        if not finding.fault:
            print(f"warning: {finding.message}")
    if faults := [finding.message for finding in findings if finding.fault]:
        raise InputError("\n- ".join([f"{args.data} has {len(faults)} fault(s):", *faults]))
    print("No fault found.")


def _write_plots(table: Observations, name: str, output_directory: Path) -> list[Path]:
    with OutputSet(output_directory, "inspect", _is_version_1_plot).stage_files() as staging_directory:
        return [output_directory / path.name for path in draw(table, name, staging_directory)]


def _is_version_1_plot(path: Path) -> bool:
    """Version 1 recorded no checksums. An image editor replaces the `Software` tag that Matplotlib writes."""
    try:
        with Image.open(path) as image:
            widths_px = _VERSION_1_PLOT_WIDTHS_PX.get(path.stem.rpartition("_")[2], ())
            return image.info.get("Software", "").startswith("Matplotlib") and image.width in widths_px
    except UnidentifiedImageError:
        return False


def _print_counts(name: str, table: Observations) -> None:
    label = " (simulated)" * table.simulated
    sizes = f"{len(table):,} observations, {len(table.track_ids):,} identities"
    print(f"{name}{label}: {sizes}, {len(table.scene_names)} scene(s)")
    rows = counts(table)
    width = max(map(len, ["category", *rows]))
    print("category".ljust(width), *next(iter(rows.values())), sep="  ")
    for category, row in rows.items():
        print(category.ljust(width), *(f"{value:>{len(title)},}" for title, value in row.items()), sep="  ")
