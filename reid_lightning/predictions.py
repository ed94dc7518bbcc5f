"""What an evaluation leaves in a run folder: every pair's logit, the breakdowns, and the worst errors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_modules.delimited import write_sheet
from data_modules.evaluation_set import EvaluationSet
from data_modules.files import atomic_path
from data_modules.negatives import density_bucket
from data_modules.pairs import MAIN_LIST, PairList, write_pairs
from data_modules.store import Observations
from data_modules.table import write_table
from reid_lightning import metrics, run_folder

Columns = dict[str, np.ndarray]
_WORST_PER_LABEL, _EXAMPLE_POINTS = 6, 512
_STEPS = {  # lower edges of the groups
    "range_m": np.arange(0, 101, 10),
    "time_gap_s": np.array([0, 0.5, 1, 2, 4, 8, 16]),
    "visibility": np.array([0, 0.4, 0.6, 0.8]),
}
_BREAKDOWN = ("list", "category", "view", "low", "high", "accuracy", "f1_positive", "f1_negative")


def _describe(table: Observations, pairs: PairList, logits: np.ndarray) -> Columns:
    a, b = pairs.rows.T
    times_s = table.numbers("timestamp_s")
    return {
        "a": table.ids[a],
        "b": table.ids[b],
        "same": pairs.same,
        "logit": logits,
        "identity": table.identity[a],
        "category": np.array(table.category_names, object)[table.category[a]],
        "false_positive": (table.identity[pairs.rows] < 0).any(1),
        "points_a": table.point_counts[a],
        "points_b": table.point_counts[b],
        "range_m": table.numbers("range_m")[pairs.rows].max(1),
        "visibility": table.numbers("visibility")[pairs.rows].min(1),
        "time_gap_s": np.where(pairs.same, np.abs(times_s[a] - times_s[b]), np.nan),
    }


def _groups(pairs: Columns) -> Iterator[tuple[str, Any, Any, np.ndarray]]:
    """Each view's groups as (view, low, high, mask). Buckets are named by their smallest point count."""
    yield "all", "", "", np.ones(len(pairs["same"]), bool)
    buckets = density_bucket(np.stack([pairs["points_a"], pairs["points_b"]]))
    sparser, denser = np.sort(2**buckets // 2, axis=0)
    for count in np.unique([sparser, denser]).tolist():
        yield "both", count, "", sparser >= count
        yield "either", count, "", denser >= count
    for low, high in np.unique(np.stack([sparser, denser], 1), axis=0).tolist():
        yield "grid", low, high, (sparser == low) & (denser == high)
    for view, edges in _STEPS.items():
        for low, high in zip(edges.tolist(), [*edges[1:].tolist(), np.inf], strict=True):
            yield view, low, high, (pairs[view] >= low) & (pairs[view] < high)


def _breakdown(pairs: Columns) -> Iterator[tuple[str, str, Any, Any, dict[str, float], np.ndarray]]:
    """(category, view, low, high, figures, labels) of each group that holds a pair; "" is all categories."""
    for category in ["", *np.unique(pairs["category"])]:
        of_category = (pairs["category"] == category) & (pairs["identity"] >= 0) | (category == "")
        for view, low, high, mask in _groups(pairs):
            if (mask := mask & of_category).any():
                same = pairs["same"][mask]
                yield category, view, low, high, metrics.decisions(pairs["logit"][mask], same), same


def _summarise(pairs: Columns) -> dict[str, float]:
    found = metrics.headline(pairs["logit"], pairs["same"])
    called, same, false = pairs["logit"] > 0, pairs["same"], pairs["false_positive"]
    if false.any():
        found["false_positive_rejection"] = float((~called[false]).mean())
        if same.any() and (real := ~same & ~false).any():
            found["accuracy_without_false_positives"] = (
                float(called[same].mean() + (~called[real]).mean()) / 2
            )
    return found


def _save_examples(path: Path, table: Observations, pairs: Columns) -> None:
    ids = []
    for label, sign in ((True, 1), (False, -1)):
        of_label = np.flatnonzero(pairs["same"] == label)
        by_error = of_label[np.argsort(sign * pairs["logit"][of_label], kind="stable")]
        once_each = np.sort(np.unique(pairs["identity"][by_error], return_index=True)[1])
        ids += [pairs[side][by_error[once_each[:_WORST_PER_LABEL]]] for side in "ab"]
    rows = np.searchsorted(table.ids, np.unique(np.concatenate(ids)))
    columns: dict[str, Any] = {"observation_id": table.ids[rows]}
    if clouds := table.clouds.get("points"):
        columns["points"] = [clouds[row][:: clouds.counts[row] // _EXAMPLE_POINTS + 1] for row in rows]
    if table.images is not None:
        columns["image"] = [table.images[row].tobytes() or None for row in rows]
    write_table(path, columns, {"simulated": table.simulated})


def save_predictions(
    folder: Path, evaluation: EvaluationSet, logits: dict[str, np.ndarray]
) -> dict[str, float]:
    """Write the evaluation's files, and return its flat metrics."""
    found: dict[str, float] = {}
    sheet, tables = [], []
    for name, pair_list in evaluation.lists.items():
        prefix = evaluation.get_metric_prefix(name)
        pairs = _describe(evaluation.table, pair_list, logits[name])
        tables.append(pa.table({"list": [prefix] * len(pair_list.same), **pairs}))
        found |= {f"{prefix}/{key}": value for key, value in _summarise(pairs).items()}
        for category, view, low, high, figures, same in _breakdown(pairs):
            sheet.append([prefix, category, view, low, high, *figures.values(), same.sum(), (~same).sum()])
            if category and view == "all":
                found[f"{prefix}/class/{category}/accuracy"] = figures["accuracy"]
            elif not category and view in ("both", "either"):
                found[f"{prefix}/density/{view}_{low}/accuracy"] = figures["accuracy"]
        if name == MAIN_LIST:
            _save_examples(folder / run_folder.EXAMPLES, evaluation.table, pairs)
    with atomic_path(folder / run_folder.PREDICTIONS) as partial:
        pq.write_table(pa.concat_tables(tables), partial, compression="zstd")
    write_sheet(folder / run_folder.BREAKDOWN, [*_BREAKDOWN, "positives", "negatives"], sheet)
    if evaluation.drawn:
        write_pairs(folder, evaluation.split, evaluation.lists, evaluation.table)
    return found
