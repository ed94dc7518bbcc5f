"""Short real runs of `fast_small`."""

import json

import pyarrow.parquet as pq

from data_modules.simulator import simulate
from reid_lightning import cli


def fit(data, out, steps):
    options = [
        "--config=fast_small",
        "--wandb=false",
        "--trainer.max_epochs=-1",
        "--data.gallery_identities=0",
    ]
    cli.run(["fit", *options, f"--trainer.max_steps={steps}", f"--data.root={data}", f"--out={out}"])
    return json.loads((out / "metrics.json").read_text())


def test_accuracy_on_simulated_data_rises_with_the_point_count(tmp_path):
    fit(
        simulate(tmp_path / "data", workers=1, train_scenes=8, val_scenes=6, cameras=False),
        tmp_path / "run",
        250,
    )
    pairs = pq.read_table(tmp_path / "run" / "predictions.parquet").to_pandas()
    pairs = pairs[(pairs["list"] == "val") & ~pairs.false_positive]
    sparser, right = pairs[["points_a", "points_b"]].min(axis=1), (pairs.logit > 0) == pairs.same
    by_density = [right[sparser.between(*limits)].mean() for limits in ((0, 7), (8, 63), (64, 10**6))]
    assert 0.5 < by_density[0] < by_density[1] < by_density[2]
    assert by_density[2] > by_density[0] + 0.08


def test_it_learns_real_lidar_in_seconds(real_data, tmp_path):
    assert fit(real_data / "kitti-reid", tmp_path, 400)["val/accuracy"] > 0.7
