"""Run and sweep folders with chosen logits, written by the product's own writers."""

import io
import json

import numpy as np
from PIL import Image

from data_modules.evaluation_set import EvaluationSet
from data_modules.files import write_json
from data_modules.pairs import MAIN_LIST, PairList
from data_modules.store import open_table
from data_modules.table import write_table
from reid_lightning import run_folder
from reid_lightning.predictions import save_predictions

ODD = "=<script>window.ran=1</script> $x^{$ & 50%_#~\\ 车"
VIEWS = 4


def write_data(path, identities=40, scene="street", categories=("car", ODD), seed=0):
    rng, count = np.random.default_rng(seed), identities * VIEWS
    Image.new("RGB", (24, 16), "teal").save(image := io.BytesIO(), "PNG")
    columns = {
        "observation_id": np.arange(count),
        "scene": [scene] * count,
        "track_id": [str(row // VIEWS) for row in range(count)],
        "category": [categories[row // VIEWS % len(categories)] for row in range(count)],
        "timestamp_s": rng.uniform(0, 20, count),
        "range_m": rng.uniform(2, 60, count),
        "points": [rng.uniform(0, 1, (points, 4)) for points in 2 ** rng.integers(1, 7, count)],
        "image": [image.getvalue() if row % 3 else None for row in range(count)],
    }
    write_table(path, columns, {"simulated": True})


def evaluation(path, seed=0):
    """Each observation is in one same and one different pair."""
    table = open_table(path)
    a = np.arange(len(table))
    twin = a // VIEWS * VIEWS + (a + 1) % VIEWS
    other = (a + 2 * VIEWS * np.random.default_rng(seed).integers(1, 9, len(a))) % len(a)
    rows = np.stack([np.tile(a, 2), np.concatenate([twin, other])], 1)
    return EvaluationSet("val", table, {MAIN_LIST: PairList(rows, np.arange(len(rows)) < len(a))})


def write_run(folder, pairs, skill, seed=0, simulated=False):
    same = pairs.lists[MAIN_LIST].same
    logits = np.where(same, skill, -skill) + np.random.default_rng(seed).normal(size=len(same))
    metrics = save_predictions(folder, pairs, {MAIN_LIST: logits.astype(np.float32)})
    facts = {"kind": "matcher", "simulated": simulated, "parameters": int(1000 * skill), "seconds": 3 + seed}
    run_folder.write_facts(folder, facts | {"notes": [ODD]})
    (folder / run_folder.HISTORY).write_text(f"epoch,step,train/loss\n1,5,2\n2,10,{1 / skill}\n")
    write_json(
        folder / run_folder.METRICS,
        metrics | {"val/recall_at_1": 0.25, "val/recall_at_5": 0.5, "val/map": 0.375},
    )
    return metrics


def write_sweep(folder, trials, metric="val/accuracy", goal="maximize", name="study"):
    """`trials` holds (name, parameters), and (name, parameters, state, error) for those not finished."""
    keys = ("name", "parameters", "state", "error")
    listed = [dict(zip(keys, (*trial, "finished", None), strict=False)) for trial in trials]
    for trial in listed:  # the runner shows a variant by its label
        variant = trial["parameters"].get("variant")
        trial["settings"] = {"variant": variant} if isinstance(variant, dict) else {}
        trial["parameters"] = trial["parameters"] | (
            {"variant": variant["label"]} if trial["settings"] else {}
        )
    sweep = {"format_version": 1, "name": name, "description": name, "trials": listed}
    folder.mkdir(exist_ok=True)
    (folder / "sweep.json").write_text(json.dumps(sweep | {"metric": {"name": metric, "goal": goal}}))
