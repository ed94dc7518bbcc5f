import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr

from data_modules import refinement_module
from data_modules.errors import InputError
from data_modules.geometry import invert, transform_points, yaw_pose
from data_modules.proposals import paired_iou
from reid_lightning import checkpoint
from reid_lightning.cli import run
from reid_lightning.models import CT3D, box_coding
from reid_lightning.refiner import BoxRefiner
from reid_lightning.training import runs
from reid_lightning.training.settings import FitSettings
from tests.reference.ct3d import cuboid_rows
from tests.reference.prepared import prepare_and_read
from tests.reference.toys import toy_folder, write_rows

SMALL = ("--config=ct3d", "--model.dim=32", "--model.points=32", "--data.batch_size=32", "--wandb=false")


def reid(*arguments):
    run([str(argument) for argument in arguments])


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def scan_of(row):
    """A row's points in the frame of its box."""
    local = np.column_stack([row[name] for name in ("x", "y", "z", "intensity")])
    return transform_points(yaw_pose(np.array(row["box"][:3]), row["box"][6]), local)


@pytest.fixture(scope="module", autouse=True)
def drawn():
    """Drawing takes longer than these runs, so only one test lets it happen."""
    from reid_lightning import refinement_picture

    draw = refinement_picture.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refinement_picture, "draw", lambda *_: None)
        yield lambda monkeypatch: monkeypatch.setattr(refinement_picture, "draw", draw)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("cuboids")
    write_rows(root / "train.parquet", cuboid_rows("seen", 640))
    write_rows(root / "val.parquet", cuboid_rows("unseen", 100, seed=1))
    return root


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    schedule = "--trainer.max_epochs=15", "--trainer.check_val_every_n_epoch=15"
    reid("fit", *SMALL, *schedule, "--model.confidence_weight=1", "--data.root", data, "--out", out)
    return out


@pytest.mark.parametrize("preset", ["ct3d", "ct3d_full"])
def test_a_preset_overfits_a_tiny_batch_and_survives_saving(preset, tmp_path):
    for split in ("train", "val"):
        write_rows(tmp_path / f"data/{split}.parquet", cuboid_rows(split, 2, points=8, error=0.7))
    options = [f"--config={preset}", f"--data.root={tmp_path}/data", f"--out={tmp_path}/run", "--wandb=false"]
    options += ["--data.jitter=0", "--data.scale=0", "--data.mirror=false", "--data.training_points=8"]
    settings = FitSettings([*options, "--trainer.max_epochs=120", "--trainer.check_val_every_n_epoch=120"])
    runs.fit(settings)
    network, batch = settings.model.network.eval(), settings.datamodule.val_dataloader().dataset[0].proposals
    with torch.no_grad():
        refined = box_coding.decode(network(batch.points, batch.boxes).codes, batch.boxes)
        error_ratio = (1 - paired_iou(refined.numpy(), batch.truth.numpy())).mean() / (1 - batch.iou).mean()
        assert error_ratio < 0.4
        loaded = BoxRefiner.load(tmp_path / "run/last.ckpt").network
        torch.testing.assert_close(loaded.predict(*batch[:3]), network.predict(*batch[:3]), atol=0, rtol=0)


def test_training_improves_unseen_boxes_and_confidence_follows_iou(trained):
    rows, truth = pd.read_parquet(trained / "refinement.parquet"), cuboid_rows("unseen", 100, seed=1)
    before = paired_iou(*(np.array([row[name] for row in truth]) for name in ("box", "true_box")))
    assert rows.iou_before.to_numpy() == pytest.approx(before, abs=1e-4)
    assert metrics(trained)["val/iou_gain"] == pytest.approx(rows.iou_after.mean() - before.mean(), abs=1e-4)
    assert metrics(trained)["val/iou_gain"] > 0.05
    assert spearmanr(rows.confidence, before).statistic > 0.5


def test_reid_test_repeats_the_runs_figures_and_draws_them(trained, data, tmp_path, drawn, monkeypatch):
    drawn(monkeypatch)
    reid("test", trained / "last.ckpt", "--data.root", data, "--out", tmp_path)
    assert metrics(tmp_path) == metrics(trained)
    assert (tmp_path / "refinement.png").read_bytes().startswith(b"\x89PNG")


def test_fine_tuning_starts_from_the_checkpoint(trained, data, tmp_path):
    start = "--init-from", trained / "last.ckpt", "--model.lr=0", "--trainer.max_steps=1"
    reid("fit", *SMALL, *start, "--data.root", data, "--out", tmp_path / "same")
    assert metrics(tmp_path / "same") == metrics(trained)
    with pytest.raises(InputError, match="does not fit the model"):
        reid("fit", "--config=ct3d", *start, "--data.root", data, "--out", tmp_path / "wider")


def test_without_a_data_folder_it_trains_on_simulated_streets(tmp_path, monkeypatch, capsys):
    for name in ("train_scenes", "val_scenes", "frames_per_scene"):
        monkeypatch.setitem(refinement_module._SIMULATION, name, 1)
    reid("fit", *SMALL, "--trainer.max_epochs=1", "--out", tmp_path)
    assert "Results on simulated data" in capsys.readouterr().out
    assert 0.5 < metrics(tmp_path)["val/iou_before"] < 0.9


def test_a_table_without_context_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match=r"reid prepare.*--context"):
        reid("fit", *SMALL, "--data.root", toy_folder(tmp_path / "data"), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_refiner_gives_on_a_scan_what_was_measured_on_the_table(trained):
    refiner, measured = (
        BoxRefiner.load(trained / "last.ckpt"),
        pd.read_parquet(trained / "refinement.parquet"),
    )
    for row in cuboid_rows("unseen", 3, seed=1):
        boxes, confidence = refiner.refine(scan_of(row), [row["box"]])
        expected = measured.iloc[row["observation_id"]]
        # The two draw different points, since cropping a scan may reorder them.
        assert paired_iou(boxes, np.array([row["true_box"]])) == pytest.approx(expected.iou_after, abs=0.03)
        assert confidence == pytest.approx(expected.confidence, abs=0.05)


def test_boxes_without_points_stay_and_bad_input_is_refused():
    refiner, box = BoxRefiner(CT3D(points=8, dim=16, layers=1)), [[1, 2, 0, 4, 2, 1.5, 0.3]]
    for scan in ([], [[40, 0, 0, 0.5], [np.nan, 2, 0, 0.5]]):
        boxes, confidence = refiner.refine(scan, box)
        assert boxes == pytest.approx(np.array(box)) and confidence == 0
    assert refiner([[0, 0, 0, 0]], []).shape == (0, 7)
    with pytest.raises(InputError, match="intensity"):
        refiner([[1, 2, 0]], box)
    for point, wrong_box, remedy in (
        ([1, 2, 0, 0.5], [1, 2, 0, 0, 2, 1.5, 0], "sizes above 0"),
        ([1, 2, 0, 200], [1, 2, 0, 4, 2, 1.5, 0], "divide by 255"),
        ([1, 2, 0, 0.5], [1, 2, 0, 4, 2, 1.5, 90], "radians"),
        ([1000, 2000, 0, 0.5], [1000, 2000, 0, 4000, 2000, 1500, 0], "in metres"),
        ([1, 2, 0, 0.5], [4e5, 5e6, 0, 4, 2, 1.5, 0], "in one frame"),
    ):
        with pytest.raises(InputError, match=remedy):
            refiner([point], [wrong_box])


def test_prepare_crops_the_refined_boxes_and_never_mixes_refiners(trained, tmp_path, monkeypatch):
    rows, logs = cuboid_rows("drive", 8, seed=2), tmp_path / "logs"
    (logs / "drive").mkdir(parents=True)
    for frame, row in enumerate(rows):
        np.save(logs / f"drive/{frame}.npy", scan_of(row))
    for name, path in (("true_box", logs / "boxes.csv"), ("box", tmp_path / "detections.csv")):
        sheet = pd.DataFrame(
            [row[name] for row in rows], columns=[*"xyz", "length", "width", "height", "yaw"]
        )
        labels = {"track_id": range(len(rows))} if name == "true_box" else {}
        sheet.assign(scene="drive", category="car", **labels).to_csv(path, index_label="frame")

    def prepare(*options):
        return prepare_and_read("frames", logs, tmp_path / "out", *options)["train"]

    warnings = []
    monkeypatch.setattr("reid_lightning.commands.prepare.logger.warning", warnings.append)
    detections = "--detections", tmp_path / "detections.csv"
    found = prepare(*detections, "--refiner", trained / "last.ckpt")
    truth, before = (np.array([row[name] for row in rows]) for name in ("true_box", "box"))
    assert paired_iou(np.stack(found.box), truth).mean() > paired_iou(before, truth).mean() + 0.05
    for row, crop in zip(rows, found.itertuples(), strict=True):
        local = transform_points(invert(yaw_pose(crop.box[:3], crop.box[6])), scan_of(row))[:, :3]
        inside = local[(np.abs(local) <= crop.box[3:6] / 2).all(axis=1)]
        assert sorted(crop.x) == pytest.approx(sorted(inside[:, 0]), abs=1e-4)

    other = BoxRefiner.load(trained / "last.ckpt")
    assert pickle.loads(pickle.dumps(other)).describe() == other.describe()  # as worker processes get it
    other.network.box[-1].bias.data += 0.1
    checkpoint.save_network(tmp_path / "other.ckpt", other.network, "refiner", simulated=True)
    with pytest.raises(InputError, match="refiner"):
        prepare(*detections, "--refiner", tmp_path / "other.ckpt")
    assert len(warnings) == 1 and "trained on simulated data" in warnings[0]  # the second refiner alone
    with pytest.raises(InputError, match="Add --detections"):
        prepare("--refiner", trained / "last.ckpt")
