"""Each fault is put into a source's frames, as a user's mistake would be, and must then be reported."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings, extract_scene
from data_modules.inspection import check_splits, check_table, counts, find_tables
from data_modules.simulator import SimulatorSource, smoke_data
from data_modules.store import open_table
from data_modules.table import write_table
from reid_lightning.cli import run


@pytest.fixture(scope="module")
def drives():
    source = SimulatorSource(frames_per_scene=6, cameras=False)
    return [list(source.frames(scene)) for scene in source.scenes()["train"][:2]]


def tabulate(path, frames, scene="s", without=(), **replaced):
    columns = extract_scene(scene, frames, ExtractionSettings())
    columns["observation_id"] = range(len(columns["box"]))
    columns |= {name: [value] * len(columns["box"]) for name, value in replaced.items()}
    write_table(path, {name: values for name, values in columns.items() if name not in without}, {})
    return open_table(path)


def with_boxes(frames, change):
    return [replace(f, detections=None, truth=replace(f.truth, boxes=change(f.truth.boxes))) for f in frames]


def faults(table):
    return " ".join(finding.message for finding in check_table(table) if finding.fault)


@pytest.mark.parametrize("without", [(), ("box",)])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b[:, [0, 1, 2, 4, 3, 5, 6]], "swapped"),
        (lambda b: b + np.eye(7)[6] * np.pi / 2, "90 degrees"),
        (lambda b: b + np.eye(7)[2] * b[:, 5:6] / 2, "too high"),
        (lambda b: b + np.eye(7)[0] * 500, "hold no point"),
    ],
)
def test_wrong_boxes_are_caught(drives, tmp_path, change, message, without):
    assert message in faults(tabulate(tmp_path / "t.parquet", with_boxes(drives[0], change), without=without))


def test_boxes_with_z_at_the_bottom_fail_extraction_and_inspection(drives, tmp_path, monkeypatch):
    frames = with_boxes(drives[0], lambda b: b - np.eye(7)[2] * b[:, 5:6] / 2)
    with pytest.raises(InputError, match="box bottom"):
        tabulate(tmp_path / "t.parquet", frames)
    monkeypatch.setattr("data_modules.extraction.check_box_origin", lambda *_: None)  # a user's own script
    assert "bottom centre" in faults(tabulate(tmp_path / "t.parquet", frames))


def test_constant_intensity_gets_a_warning(drives, tmp_path):
    frames = [replace(f, points=np.where([1, 1, 1, 0], f.points, np.float32(0.5))) for f in drives[0]]
    (finding,) = check_table(tabulate(tmp_path / "t.parquet", frames))
    assert "constant (0.5)" in finding.message and not finding.fault


@pytest.mark.parametrize("error_rad", [0, 0.5])
def test_vehicles_that_lie_askew_are_pointed_out(drives, tmp_path, error_rad):
    table = tabulate(tmp_path / "t.parquet", with_boxes(drives[0], lambda b: b + np.eye(7)[6] * error_rad))
    assert any("askew" in finding.message for finding in check_table(table)) == bool(error_rad)


def test_feet_are_caught(drives, tmp_path):
    frames = with_boxes(drives[0], lambda boxes: boxes * np.r_[[3.28] * 6, 1])
    frames = [replace(f, points=f.points * np.float32([3.28, 3.28, 3.28, 1])) for f in frames]
    assert "Give metres" in faults(tabulate(tmp_path / "t.parquet", frames))


def test_yaw_in_degrees_is_caught(drives, tmp_path):
    assert "in radians" in faults(tabulate(tmp_path / "t.parquet", drives[0], box=[0, 0, 0, 4, 2, 2, 170]))


def test_detections_of_another_scene_are_caught(drives, tmp_path):
    frames = [replace(a, detections=b.detections) for a, b in zip(*drives, strict=True)]
    assert "another split" in faults(tabulate(tmp_path / "t.parquet", frames))


def test_a_cut_off_image_is_caught(drives, tmp_path):
    assert "damaged" in faults(tabulate(tmp_path / "t.parquet", drives[0], image=b"\xff\xd8\xff\xe0"))


def test_one_track_id_for_many_objects_gets_a_warning(drives, tmp_path):
    findings = check_table(tabulate(tmp_path / "t.parquet", drives[0], track_id="1"))
    assert any("twice at one time" in finding.message and not finding.fault for finding in findings)


def test_right_boxes_and_wide_barriers_raise_no_alarm(drives, tmp_path):
    for index, frames in enumerate([*drives, with_boxes(drives[0], np.copy)]):
        assert check_table(tabulate(tmp_path / f"{index}.parquet", frames)) == []
    barriers = tabulate(tmp_path / "b.parquet", drives[0], category="barrier", box=[0, 0, 0, 0.5, 2.5, 1, 0])
    assert check_table(barriers) == []


@pytest.mark.parametrize(
    ("scene", "message"), [("s", "scene 's' is in both"), ("t", "different scene names")]
)
def test_a_drive_in_two_splits_fails_the_command(drives, tmp_path, scene, message, monkeypatch):
    monkeypatch.setattr("reid_lightning.commands.inspect.draw", lambda *_: [])
    tabulate(tmp_path / "data/train.parquet", drives[0])
    tabulate(tmp_path / "data/val.parquet", drives[0][3:], scene)
    (tmp_path / "data/val_pairs.csv").write_text("a,b,same\n0,987654,1\n")
    with pytest.raises(InputError, match=rf"(?s)2 fault.*987654.*{message}"):
        run(["inspect", str(tmp_path / "data"), "--out", str(tmp_path / "out")])


def test_counts_equal_those_of_pandas():
    rows = pq.read_table(smoke_data() / "train").to_pandas().query("category == 'car'")
    seen = rows[rows.x.map(len) >= 2].groupby(["scene", "track_id"]).size()
    found = counts(open_table(smoke_data() / "train"))["car"]
    assert (found["observations"], found["anchors"]) == (len(rows), (seen >= 3).sum())
    assert found["false positives"] == (rows.track_id.isna() & rows.true_box.isna()).sum()


def test_the_command_draws_beside_the_user_and_never_into_the_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(smoke_data(), tmp_path / "data")
    before = sorted(data.rglob("*"))
    run(["inspect", "data/val"])
    printed = capsys.readouterr().out
    assert "(simulated)" in printed and "No fault found" in printed and "warning" not in printed
    for name in ("val_statistics.png", "val_crops.png"):
        assert np.asarray(Image.open(tmp_path / "inspect-val" / name)).std() > 10
    with pytest.raises(InputError, match="outside"):
        run(["inspect", "data", "--out", "data/pictures"])
    assert sorted(data.rglob("*")) == before
    next((data / "val").iterdir()).unlink()
    for path in ("data", "data/val"):
        with pytest.raises(InputError, match="unfinished"):
            run(["inspect", path])


@pytest.mark.parametrize("more", [{}, {"x": [[0.0]], "y": [[0.0]], "z": [[0.0]], "category": [r"$\oops$"]}])
def test_a_bare_table_is_drawn(tmp_path, more, capsys):
    pq.write_table(pa.table({"observation_id": [1], **more}), tmp_path / "t.parquet")
    run(["inspect", str(tmp_path / "t.parquet"), "--out", str(tmp_path)])
    assert "cannot train" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["kitti-reid", "lyft-reid"])
def test_real_tables_raise_no_alarm(real_data, name):
    tables = {split: open_table(path) for split, path in find_tables(real_data / name).items()}
    assert [*check_splits(tables), *(f for table in tables.values() for f in check_table(table))] == []
