"""The training-free image baseline, on crops that are shifted copies of one texture an identity."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from data_modules import open_table, write_table
from data_modules.camera_crops import encode_jpeg
from data_modules.errors import InputError
from reid_lightning.report.study import read_study
from reid_lightning.tracking import kcf_baseline, kcf_similarity
from tests.reference.kcf import paste, texture


def write_split(path, seed, scene):
    rng = np.random.default_rng(seed)
    looks = [texture(rng, 48, 48) for _ in range(8)]
    images = [encode_jpeg(look[i : i + 40, 2 * i : 2 * i + 40]) for look in looks for i in range(4)]
    columns = {"observation_id": range(33), "image": [*images, None], "category": ["car"] * 33}
    labels = {"scene": [scene] * 33, "track_id": [f"{seed}-{row // 4}" for row in range(33)]}
    write_table(path, columns | labels, {"simulated": True})


@pytest.fixture
def root(tmp_path):
    write_split(tmp_path / "data/train.parquet", 0, "north")
    write_split(tmp_path / "data/val.parquet", 1, "south")
    return tmp_path / "data"


def test_similarity_is_symmetric_and_ranks_shifted_views_first(root):
    table, rows = open_table(root / "val.parquet"), np.argwhere(np.ones((32, 32)))
    scores = kcf_similarity(table, rows).reshape(32, 32)
    np.testing.assert_allclose(scores, scores.T, atol=1e-5)
    np.testing.assert_allclose(scores.diagonal(), 0, atol=0.01)
    assert roc_auc_score(rows[:, 0] // 4 == rows[:, 1] // 4, scores.ravel()) > 0.98
    assert kcf_similarity(table, np.array([[30, 3]])) == pytest.approx(scores[30, 3], abs=1e-5)
    with pytest.raises(InputError, match=r"Observation 32 .* has no image"):
        kcf_similarity(table, np.array([[0, 32]]))


def test_writes_a_run_folder_and_never_overwrites_it(root, tmp_path):
    metrics = kcf_baseline(root, out := tmp_path / "run")
    pairs = pq.read_table(out / "predictions.parquet", filters=[("list", "=", "val")]).to_pandas()
    assert metrics["val/accuracy"] == ((pairs.logit > 0) == pairs.same).mean() > 0.9
    assert metrics["val/auroc"] == pytest.approx(roc_auc_score(pairs.same, pairs.logit))
    (run,) = read_study(out).runs
    assert run.simulated == "simulated" and run.score.value == pytest.approx(metrics["val/accuracy"])
    with pytest.raises(InputError, match="holds other files"):
        kcf_baseline(root, out)
    assert json.loads((out / "metrics.json").read_text()) == metrics


def test_the_threshold_comes_from_the_training_split_alone(root, tmp_path):
    kcf_baseline(root, tmp_path / "first")
    write_split(root / "val.parquet", 2, "north")
    with pytest.raises(InputError, match="Scene 'north' is in both"):
        kcf_baseline(root, tmp_path / "second")
    assert not (tmp_path / "second").exists()
    kcf_baseline(root, tmp_path / "second", allow_shared_scenes=True)
    assert (tmp_path / "first/config.yaml").read_text() == (tmp_path / "second/config.yaml").read_text()


def test_the_manual_runs(root, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/kcf.md").read_text(encoding="utf-8")
    page = page.replace("data/nuscenes", root.name).replace("rate_hz=10", "rate_hz=10, frames_per_scene=5")
    one, many, bridging, baseline = re.findall(r"(?s)```python\n(.*?)```", page)
    rng, box, moved = np.random.default_rng(0), np.array([70.0, 50, 30, 40]), np.array([73.0, 48, 30, 40])
    scene = texture(rng, 150, 200) // 3 + 85, texture(rng, 40, 40)
    names = {"rgb_image": paste(*scene, box), "next_rgb_image": paste(*scene, moved)}
    names |= dict(zip(("x", "y", "width", "height"), box, strict=True), boxes=[box], new_boxes=[box])
    exec(one + many, names)
    np.testing.assert_allclose([names["box"], *names["batch"].boxes], [moved, moved, box], atol=1)
    monkeypatch.chdir(tmp_path)
    exec(bridging + baseline, names)
    assert names["tracker"].tracks().hits.max() == 5 and names["metrics"]["val/accuracy"] > 0.9
