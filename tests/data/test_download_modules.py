"""From a download to a trained and evaluated model, with no `reid prepare` between."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from lightning import Trainer

from data_modules import NuScenesDataModule, WaymoDataModule
from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings
from data_modules.simulator import SimulatorSource
from data_modules.sources.waymo import WaymoSource
from reid_lightning import Matcher
from reid_lightning.cli import run
from reid_lightning.models import FastEncoder, SymmetricMLP
from reid_lightning.tasks import MatchingTask
from tests.reference.prepared import prepare_and_read
from tests.reference.waymo_writer import write_download

BRIEFLY = ["--trainer.max_epochs=3", "--trainer.accelerator=cpu", "--wandb=false"]

# Each rank builds the DataModule and leaves the rest to Lightning. Every scene that is read leaves a line.
TWO_RANKS = """
import os, sys
from pathlib import Path
from lightning import Trainer
from data_modules import WaymoDataModule
from data_modules.sources.waymo import WaymoSource
from reid_lightning.models import FastEncoder, SymmetricMLP
from reid_lightning.tasks import MatchingTask

root, out = map(Path, sys.argv[1:])
frames = WaymoSource.frames

def logged(source, scene):
    with (out / "read.txt").open("a") as file:
        print(scene, file=file)
    return frames(source, scene)

WaymoSource.frames = logged
data = WaymoDataModule(root, batch_size=8, prepared_in=out / "prepared", prepare_workers=2)
trainer = Trainer(accelerator="cpu", devices=2, max_steps=3, logger=False, enable_checkpointing=False)
trainer.fit(MatchingTask(FastEncoder(), SymmetricMLP), data)
(out / f"rank{trainer.global_rank}.txt").write_text(f"{trainer.global_step} {data.folder()}")
"""


@pytest.fixture(scope="module")
def nuscenes(tmp_path_factory):
    pytest.importorskip("nuscenes", reason="the nuScenes devkit is not installed")
    from tests.reference.nuscenes_writer import write_nuscenes

    root = tmp_path_factory.mktemp("download") / "nuscenes"
    write_nuscenes(root, SimulatorSource(2, 1, frames_per_scene=4, beams=32, crowding=0.5))
    return root


@pytest.fixture(scope="module")
def waymo(tmp_path_factory):
    root = tmp_path_factory.mktemp("download") / "waymo"
    write_download(root)
    return root


def write_yaml(path, data_module, **settings):
    data = {"class_path": data_module, "init_args": {"prepare_workers": 1, **settings}}
    path.write_text(yaml.safe_dump({"base": "fast", "data": data}))
    return str(path)


def listed_rows(run_folder, prepared):
    """The prepared rows that a run's main pair list names."""
    pairs = pd.read_csv(run_folder / "val_pairs.csv")
    return pd.read_parquet(prepared / "val").set_index("observation_id").loc[sorted({*pairs.a, *pairs.b})]


def run_process(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "module", "detections", "option", "flags"),
    [
        ("nuscenes", NuScenesDataModule, "detections.json", {"classes": "tracking"}, ["--classes=tracking"]),
        ("waymo", WaymoDataModule, "detections.bin", {"signs": True}, ["--signs"]),
    ],
)
def test_python_trains_on_what_reid_prepare_writes(
    name, module, detections, option, flags, request, tmp_path
):
    root = request.getfixturevalue(name)
    settings = {"detections": str(root / detections), "extraction": ExtractionSettings(max_points=99)}
    data = module(str(root), **settings, **option, batch_size=8, prepared_in=tmp_path, prepare_workers=1)
    task = MatchingTask(FastEncoder(), SymmetricMLP)
    trainer = Trainer(accelerator="cpu", max_steps=3, logger=False, enable_checkpointing=False)
    trainer.fit(task, data)
    trainer.test(task, data)
    assert trainer.global_step == 3 and "val/accuracy" in task.save_results(tmp_path / "results")

    flags = [*flags, "--detections", root / detections, "--max-points=99"]
    prepare_and_read(name, root, tmp_path / "command", *flags)
    expected, found = (
        {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.parquet")}
        for folder in (tmp_path / "command", data.folder())
    )
    assert len(found) == 3 and found == expected


def test_nuscenes_from_yaml_to_a_matcher(nuscenes, tmp_path, monkeypatch):
    monkeypatch.chdir(nuscenes.parent)
    config = write_yaml(
        tmp_path / "study.yaml",
        "NuScenesDataModule",
        root="nuscenes",
        detections="nuscenes/detections.json",
        extraction={"min_score": 0.1},
        prepared_in=str(tmp_path / "prepared"),
    )
    run(["fit", "--config", config, "--out", str(tmp_path / "run"), *BRIEFLY])
    (prepared,) = (tmp_path / "prepared").iterdir()
    rows = listed_rows(tmp_path / "run", prepared)
    assert set(rows.scene) == {"scene-0103"} and rows.score.min() > 0.1 and rows.track_id.isna().any()
    saved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["data"]["init_args"]
    assert saved["sampler"] == "in_batch", "the preset's own data settings must survive the change of class"
    assert json.loads((tmp_path / "run/run.json").read_text())["simulated"]
    Matcher.load(tmp_path / "run/last.ckpt")

    monkeypatch.chdir(tmp_path)
    run(["fit", "--config", "run/config.yaml", "--out", "again"])
    assert list((tmp_path / "prepared").iterdir()) == [prepared]
    assert (tmp_path / "again/metrics.json").read_text() == (tmp_path / "run/metrics.json").read_text()


def test_waymo_eval_1_needs_an_image_and_eval_2_does_not(waymo, tmp_path):
    data = ["--data=WaymoDataModule", f"--data.root={waymo}", f"--data.prepared_in={tmp_path / 'prepared'}"]
    data += ["--data.prepare_workers=1"]
    run(["fit", "--config=fast", *data, f"--out={tmp_path / 'eval1'}", *BRIEFLY])
    checkpoint = str(tmp_path / "eval1/last.ckpt")
    run(["test", checkpoint, *data, "--data.require_image=false", f"--out={tmp_path / 'eval2'}"])
    (prepared,) = (tmp_path / "prepared").iterdir()

    table = pd.read_parquet(prepared / "val")
    table = table[table.x.map(len) >= 2]
    expected = {"eval1": table[table.image.notna()], "eval2": table}
    assert len(expected["eval1"]) < len(expected["eval2"])
    for name, rows in expected.items():
        anchored = rows.groupby("track_id").filter(lambda track: len(track) >= 3)
        assert list(listed_rows(tmp_path / name, prepared).index) == list(anchored.observation_id)
        assert "val/accuracy" in json.loads((tmp_path / name / "metrics.json").read_text())


def test_two_ranks_under_a_trainer_read_each_scene_once(waymo, tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    run_process(tmp_path / "train.py", waymo, tmp_path, cwd=tmp_path)
    (prepared,) = (tmp_path / "prepared").iterdir()
    scenes = sorted(path.stem for path in waymo.glob("*/lidar/*"))
    assert sorted((tmp_path / "read.txt").read_text().split()) == scenes
    assert {(tmp_path / f"rank{rank}.txt").read_text() for rank in (0, 1)} == {f"3 {prepared}"}


def test_two_ranks_of_reid_fit_prepare_once(nuscenes, tmp_path):
    config = write_yaml(tmp_path / "a.yaml", "NuScenesDataModule", root=str(nuscenes), prepared_in="prepared")
    command = ["-m", "reid_lightning", "fit", "--config", config, "--out=run", "--trainer.devices=2"]
    output = run_process(*command, *BRIEFLY, cwd=tmp_path)
    assert output.count("Preparing:   0%") == 1 and len(list((tmp_path / "prepared").iterdir())) == 1
    assert "val/accuracy" in json.loads((tmp_path / "run/metrics.json").read_text())


def prepared_rows(module, root, **settings):
    return pd.read_parquet(module(root, prepare_workers=1, **settings).folder() / "train")


def test_a_download_that_grows_is_prepared_afresh(waymo, tmp_path, monkeypatch):
    root = tmp_path / "waymo"
    shutil.copytree(waymo, root, ignore=shutil.ignore_patterns("1001_*", "camera_*"))
    assert prepared_rows(WaymoDataModule, root).scene.nunique() == 1
    shutil.copytree(waymo, root, ignore=shutil.ignore_patterns("camera_*"), dirs_exist_ok=True)
    rows = prepared_rows(WaymoDataModule, root)
    assert rows.scene.nunique() == 2 and rows.image.isna().all()
    shutil.copytree(waymo, root, dirs_exist_ok=True)
    assert prepared_rows(WaymoDataModule, root).image.notna().any()
    monkeypatch.delattr(WaymoSource, "frames")
    assert prepared_rows(WaymoDataModule, root).image.notna().any()


def test_nuscenes_images_that_arrive_later_are_used(nuscenes, tmp_path):
    root = shutil.copytree(nuscenes, tmp_path / "nuscenes", ignore=shutil.ignore_patterns("CAM_*"))
    assert prepared_rows(NuScenesDataModule, root).image.isna().all()
    shutil.copytree(nuscenes, root, dirs_exist_ok=True)
    assert prepared_rows(NuScenesDataModule, root).image.notna().any()


def test_a_damaged_scene_is_named_and_can_be_left_out(waymo, tmp_path):
    root = shutil.copytree(waymo, tmp_path / "waymo")
    first, second = sorted(root.glob("training/lidar/*"))
    second.write_bytes(second.read_bytes()[:999])
    with pytest.raises(InputError, match=second.name):
        prepared_rows(WaymoDataModule, root)
    assert set(prepared_rows(WaymoDataModule, root, exclude_scenes=[second.stem]).scene) == {first.stem}


def test_quoted_segment_names_choose_the_scenes(waymo, tmp_path):
    data = ["--data=WaymoDataModule", f"--data.root={waymo}", "--data.prepare_workers=1"]
    scenes = "--data.scenes=['1000_20_000_40_000', '1002_20_000_40_000']"
    run(["fit", "--config=fast", *data, scenes, f"--out={tmp_path / 'run'}", *BRIEFLY])
    trained_on = json.loads((tmp_path / "run/run.json").read_text())["trained_on"]
    assert set(pd.read_parquet(trained_on).scene) == {"1000_20_000_40_000"}
    run(["fit", "--config", str(tmp_path / "run/config.yaml")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data=WaymoDataModule"], "top folder as --data.root"),
        (["--data=WaymoDataModule", "--data.root=absent"], "no folder absent"),
        (["--data=NuScenesDataModule", "--data.root=."], "no folder of nuScenes tables"),
        (["--data=WaymoDataModule", "--data.root=.", "--data.extraction.min_iou=2"], "min_iou is 2"),
        (["--data=WaymoDataModule", "--data.scenes=[1000_20_000_40_000]"], "Put each name in quotes"),
    ],
)
def test_bad_settings_get_a_message_and_make_no_folder(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        run(["fit", "--config=fast", *arguments, "--data.prepared_in=prepared", "--out=run"])
    assert not list(tmp_path.iterdir())
