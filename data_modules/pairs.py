"""Evaluation pair lists: read from CSV, or drawn once with a fixed seed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_modules.delimited import Sheet, read_sheet, write_sheet
from data_modules.errors import InputError
from data_modules.negatives import BUCKETS, Negatives, Pools, density_bucket
from data_modules.sampling import anchor_rows
from data_modules.store import Observations
from data_modules.validation.arrays import report_invalid

MAIN_LIST = ""  # the name of `<split>_pairs.csv`; `<split>_pairs_<name>.csv` is called <name>
POSITIVES_PER_IDENTITY = 10


@dataclass(frozen=True)
class PairList:
    rows: np.ndarray  # (M, 2) table rows
    same: np.ndarray  # (M,) bool


def find_pair_rows(sheet: Sheet, table: Observations) -> tuple[np.ndarray, np.ndarray]:
    """(M, 2) table rows for columns `a` and `b`, and a mask of the M sheet rows that name no skipped id."""
    ids = np.stack([sheet.integers("a"), sheet.integers("b")], axis=1)
    kept = ~np.isin(ids, table.skipped_ids).any(axis=1)
    problem = f"pairs name an invalid row of {table.table}"
    report_invalid(int((~kept).sum()), len(kept), sheet.path, problem, "Correct those rows.")
    rows = np.minimum(np.searchsorted(table.ids, ids), len(table) - 1)
    if (unknown := np.argwhere((table.ids[rows] != ids) & kept[:, None])).size:
        pair, side = unknown[0]
        raise InputError(
            f"{sheet.path}, line {sheet.lines[pair]}: {table.table} has no observation {ids[pair, side]}. "
            "Use the pair list that belongs to this table."
        )
    return rows[kept], kept


def same_identity(table: Observations, rows: np.ndarray) -> np.ndarray:
    first, second = table.identity[rows].T
    return (first == second) & (first >= 0)


def read_pairs(path: Path, table: Observations) -> PairList:
    sheet = read_sheet(path, ("a", "b", "same"))
    if not sheet.lines:
        raise InputError(f"{path} lists no pairs. Add some, or delete the file to have a list drawn.")
    rows, kept = find_pair_rows(sheet, table)
    pairs = PairList(rows, sheet.booleans("same")[kept])
    wrong = (pairs.same != same_identity(table, pairs.rows)) & (pairs.rows[:, 0] != pairs.rows[:, 1])
    if wrong.any():
        line = sheet.lines[np.flatnonzero(kept)[wrong.argmax()]]
        raise InputError(
            f"{path}, line {line}: 'same' contradicts the track ids of {table.table}. Correct one of them."
        )
    return pairs


def _file_name(split: str, name: str) -> str:
    return f"{split}_pairs{'_' if name else ''}{name}.csv"


def write_pairs(folder: Path, split: str, lists: dict[str, PairList], table: Observations) -> None:
    for name, pairs in lists.items():
        rows = np.column_stack([table.ids[pairs.rows], pairs.same]).tolist()
        write_sheet(folder / _file_name(split, name), ("a", "b", "same"), rows)


def find_pairs(root: Path, split: str) -> dict[str, Path]:
    """The pair lists that lie beside a split, by name."""
    names = {path: path.stem[len(f"{split}_pairs_") :] for path in sorted(root.iterdir())}
    return {
        name: path for path, name in names.items() if path.name.lower() == _file_name(split, name).lower()
    }


def _with_negatives(positives: np.ndarray, others: np.ndarray) -> PairList:
    rows = np.stack([positives[:, 0], positives[:, 1], positives[:, 0], others], axis=1).reshape(-1, 2)
    return PairList(rows, np.arange(len(rows)) % 2 == 0)


def draw_pairs(table: Observations, rows: np.ndarray, min_observations: int) -> dict[str, PairList]:
    """The paper's evaluation protocol over `rows`, and a `same_scene` list where scenes allow one.

    Each positive (a, a') is followed by a negative (a, z), where z has the class and density bucket of a'.
    """
    rng = np.random.default_rng(0)
    anchors = anchor_rows(table, rows, min_observations)
    times_s = table.numbers("timestamp_s")
    chosen = []
    for anchor in range(len(anchors)):
        track = anchors[anchor][np.argsort(times_s[anchors[anchor]], kind="stable")]
        total = len(track) * (len(track) - 1) // 2
        index = rng.choice(total, min(total, POSITIVES_PER_IDENTITY), replace=False)
        later = ((1 + np.sqrt(1 + 8 * index)) // 2).astype(np.int64)  # unranks the lower triangle
        chosen.append(np.stack([track[index - later * (later - 1) // 2], track[later]], axis=1))
    positives = np.concatenate(chosen)
    second = positives[:, 1]

    anchored = rows[np.isin(table.identity[rows], table.identity[second])]
    negatives = Negatives(table, np.union1d(anchored, rows[table.identity[rows] < 0]), min_false_positives=1)
    lists = {
        MAIN_LIST: _with_negatives(positives, negatives.draw(second, rng.random(len(second)) < 0.5, rng))
    }

    place = (table.scene * len(table.category_names) + table.category) * BUCKETS
    keys = np.unique(place + density_bucket(table.point_counts), return_inverse=True)[1]
    pools = Pools(table, anchored, keys[anchored], 0)
    kept = positives[pools.sizes[keys[second]] >= 2]
    if len(kept):
        lists["same_scene"] = _with_negatives(
            kept, pools.draw(keys[kept[:, 1]], table.identity[kept[:, 1]], rng)
        )
    return lists
