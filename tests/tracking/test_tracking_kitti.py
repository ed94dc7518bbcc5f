import shutil

import pytest

from data_modules.errors import InputError
from data_modules.sources.kitti_files import read_labels
from reid_lightning.cli import run
from tests.data.test_kitti_source import write, write_kitti

# VirConv's layout: a frame number and an object line, with a logit.
LINES = "".join(f"{frame} Car -1 -1 0 0 0 9 9 1.5 1.6 4 0 1.7 10 -1.4 {frame + 2.5}\n" for frame in range(2))


@pytest.fixture
def track(tmp_path, monkeypatch):
    calibration = write_kitti(tmp_path / "kitti") / "training/calib/0001.txt"
    for name in "0002", "0003":
        shutil.copyfile(calibration, calibration.with_stem(name))
    write(tmp_path / "detections/0001.txt", LINES)
    monkeypatch.chdir(tmp_path)
    return lambda *options: run(["track", "kitti", "kitti", "--detections=detections", "--out=out", *options])


def test_a_sequence_without_detections_gets_an_empty_file(track, tmp_path):
    write(tmp_path / "detections/0002.txt", "")
    track("--metrics=out/metrics.json")
    assert [label.track_id for label in read_labels(tmp_path / "out/0001.txt")] == [0, 0]
    assert (tmp_path / "out/0002.txt").read_text() == (tmp_path / "out/0003.txt").read_text() == ""
    assert "car/hota" in (tmp_path / "out/metrics.json").read_text()


def test_a_sequence_without_calibration_is_an_error(track, tmp_path):
    write(tmp_path / "detections/0007.txt", LINES)
    with pytest.raises(InputError, match=r"no calibration.*0007.*--scenes"):
        track()
    track("--scenes", "0001")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["0001.txt"]


def test_the_advised_rerun_without_metrics_works(track, tmp_path):
    shutil.rmtree(tmp_path / "kitti/training/label_02")
    with pytest.raises(InputError, match="leave out --metrics"):
        track("--metrics=metrics.json", "--animation=tracks.gif")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["detections", "kitti"]
    track("--animation=tracks.gif")
    assert len(read_labels(tmp_path / "out/0001.txt")) == 2
