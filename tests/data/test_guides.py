"""The examples of the README and of the pages on data, on tiny downloads in a folder with an awkward name."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from data_modules.simulator import SimulatorSource
from data_modules.store import open_table
from reid_lightning.cli import run
from tests.data.test_kitti_source import CAR, comma_lines, write, write_kitti
from tests.data.test_release_source import write_nuscenes_release
from tests.reference.nuscenes_writer import write_nuscenes
from tests.reference.waymo_writer import write_download

TOP = Path(__file__).parents[2]
BRIEFLY = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--wandb=false"]


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """What the pages have under /data."""
    top = tmp_path_factory.mktemp("downloads")
    source = SimulatorSource(1, 1, frames_per_scene=4, beams=32, crowding=0.3, cameras=False)
    write_nuscenes(top / "nuscenes", source, images=False)
    write_download(top / "waymo", train=1, cameras=False)
    write_kitti(top / "kitti")
    write_nuscenes_release(top)
    write(top / "bevfusion/results.json", (top / "nuscenes/detections.json").read_text())
    write(top / "pointrcnn/0000.txt", comma_lines([CAR]))
    (top / "centerpoint").mkdir()
    (top / "waymo/detections.bin").rename(top / "centerpoint/all.bin")
    return top


@pytest.fixture
def follow(downloads, tmp_path, monkeypatch):
    """Runs a page's examples in order, but for those that hold a word to skip. Gives the Python names."""
    (folder := tmp_path / "mon étude [1]").mkdir()
    monkeypatch.chdir(folder)
    for name in ("bevfusion/results.json", "pointrcnn", "centerpoint"):
        Path(Path(name).name).symlink_to(downloads / name)

    def reid(*words):
        extra = {"fit": BRIEFLY, "prepare": ["--workers=1"]}.get(words[0], [])
        run([*words, *extra])

    def follow_page(page, skip=(), **names):
        for language, code in re.findall(r"```(\w+)\n(.*?)```", (TOP / page).read_text(), re.DOTALL):
            code = re.sub(r"(?<![\w.])/data/", f"{downloads}/", code).replace(
                "max_epochs=100", "max_epochs=1"
            )
            if any(word in code for word in skip):
                continue
            if language == "python":
                exec(code, names)
            elif language == "yaml":
                Path("study.yaml").write_text(code)
                reid("fit", "--config=study.yaml", "--out=study", "--model.encoder.points=16")
            for line in code.replace("/shared/", "").replace("$SLURM_ARRAY_TASK_ID", "1").splitlines():
                if line.startswith("reid "):
                    reid(*shlex.split(line, comments=True)[1:])
        return names

    return follow_page


def test_the_readme_and_the_python_page(follow):
    scan = np.random.default_rng(0).random((200, 4))
    given = {"clouds": [scan[:9], scan[:50], scan], "scan": scan, "boxes": [[0, 0, 0, 4, 2, 2, 0]] * 2}
    assert follow("README.md", **given)["logits"].shape == (3, 2)
    assert len(pd.read_csv("tracks.csv")) == len(open_table("data/nuscenes/val"))
    Path("data/val").symlink_to("nuscenes/val")
    names = follow("docs/python.md", skip=("onnx", "export"), **given)  # test_export.py runs those
    assert names["positions"].shape == (2, 2)
    assert len(pd.read_csv("scores.csv")) == len(pd.read_csv("run/val_pairs.csv"))


def test_preparing(follow):
    follow("docs/preparing.md", skip=("inspect DATA",))
    assert all(Path(name, "predictions.parquet").is_file() for name in ("runs/waymo", "study", "results"))
    Path("data").rename("earlier")
    follow("docs/waymo.md")
    assert Path("eval2/metrics.json").is_file() and "score" in open_table("data/waymo-cp/val").columns


def test_sources(follow):
    follow("docs/sources.md")
    assert all(len(open_table(f"data/{name}/train")) for name in ("nuscenes", "kitti", "release"))
