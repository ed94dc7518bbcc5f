"""`reid score`."""

import math
from pathlib import Path

from data_modules.delimited import read_sheet, write_sheet
from data_modules.errors import InputError
from data_modules.outputs import OutputSet
from reid_lightning.commands import Parser

_HEADER = ("a", "b", "logit", "probability")


def main(argv: list[str]) -> None:
    parser = Parser("score", "Score listed pairs of a table's observations.")
    parser.add_argument("checkpoint", type=Path, help="such as RUN/last.ckpt")
    parser.add_argument("table", type=Path, help="a Parquet file, or a folder of shards")
    parser.add_argument(
        "--pairs", type=Path, required=True, help="a CSV file with observation ids as a and b"
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="the CSV file to write: a,b,logit,probability"
    )
    parser.add_argument("--device", default="cpu", help="such as cuda")
    options = parser.parse_args(argv)
    if options.out.is_dir():
        raise InputError(f"--out must be a file, but {options.out} is a directory.")
    if options.out.exists() and options.pairs.exists() and options.out.samefile(options.pairs):
        raise InputError(f"--out and --pairs are the same file, {options.out}. Choose another --out.")
    outputs = OutputSet(options.out.parent, f"score-{options.out.name}", _is_score_file)
    outputs.require_replaceable([options.out.name])
    sheet = read_sheet(options.pairs, ("a", "b"))

    from scipy.special import expit  # a mistake above need not wait for these

    from data_modules.pairs import find_pair_rows
    from data_modules.store import open_table
    from reid_lightning.matcher import Matcher

    table = open_table(options.table)
    rows, _ = find_pair_rows(sheet, table)
    logits = Matcher.load(options.checkpoint, options.device).score_rows(table, rows).astype(float)
    columns = *table.ids[rows].T.tolist(), logits.round(6).tolist(), expit(logits).round(8).tolist()
    with outputs.stage_files() as staging_directory:
        write_sheet(staging_directory / options.out.name, _HEADER, zip(*columns, strict=True))
    print(f"Scored {len(rows):,} pairs{' of simulated data' if table.simulated else ''} into {options.out}.")


def _is_score_file(path: Path) -> bool:
    """Whether the file is empty, as `mktemp` creates it, or has exactly the format that `main` writes."""
    with path.open("rb") as file:
        return file.readline(100) in (b"", f"{','.join(_HEADER)}\n".encode()) and all(
            map(_is_score_row, file)
        )


def _is_score_row(line: bytes) -> bool:
    try:
        a, b, logit, probability = map(bytes.decode, line.split(b","))
        formatted = f"{int(a)},{int(b)},{round(float(logit), 6)},{round(float(probability), 8)}\n"
    except ValueError:
        return False
    expected_probability = (1 + math.tanh(float(logit) / 2)) / 2
    return line == formatted.encode() and abs(float(probability) - expected_probability) < 1e-6
