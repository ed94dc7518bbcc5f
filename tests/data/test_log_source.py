import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pypcd4 import Encoding, PointCloud

from data_modules.errors import InputError
from data_modules.reid_module import ReIDDataModule
from data_modules.sources.logs import LogSource
from data_modules.sources.sensor_files import read_scan
from data_modules.store import check_disjoint, open_table
from reid_lightning.cli import run
from tests.reference.prepared import prepare_and_read

HEADER = "frame,x,y,z,length,width,height,yaw"
BOX = "10,5,0,4,2,2,1.5707963"  # faces +y
SCAN = np.array([[9.5, 6.5, 0.25, 0.5], [11.5, 5, 0, 1], [0, -3, 0, 0]], np.float32)
CROP = [[1.5, 0.5, 0.25, 0.5]]
FORMATS = ["bin", "pcd.bin", "npy", "ascii.pcd", "binary.pcd", "binary_compressed.pcd"]
FORMATS += ["ascii.ply", "binary_little_endian.ply", "binary_big_endian.ply"]


def write_scan(folder, name, points, kind="npy"):
    folder.mkdir(parents=True, exist_ok=True)
    encoding, _, suffix = kind.rpartition(".")
    path = folder / f"{name}.{kind if suffix == 'bin' else suffix}"
    if suffix == "bin":
        np.pad(points, ((0, 0), (0, int(encoding == "pcd")))).tofile(path)
    elif suffix == "npy":
        np.save(path, points)
    elif suffix == "pcd":
        PointCloud.from_xyzi_points(points).save(path, Encoding(encoding))
    else:
        header = f"ply\nformat {encoding} 1.0\ncomment made up\nelement vertex {len(points)}\n"
        header += "property float x\nproperty float y\nproperty float32 z\nproperty uchar red\n"
        header += (
            "property double Intensity\nelement face 0\nproperty list uchar int vertex_indices\nend_header\n"
        )
        rows = [(x, y, z, 7, intensity) for x, y, z, intensity in points.tolist()]
        order = ">" if "big" in encoding else "<"
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows).encode()
        body = np.array(rows, f"{order}f4,{order}f4,{order}f4,u1,{order}f8").tobytes()
        path.write_bytes(header.encode() + (text if encoding == "ascii" else body))
    return path


def write_log(root, boxes=None, points=SCAN, kind="npy"):
    for frame in ("0009", "0010"):
        write_scan(root / "scans", frame, points, kind)
    (root / "boxes.csv").write_text(boxes or f"{HEADER},track_id\n10,{BOX},a\n9,{BOX},a\n")
    return root


@pytest.fixture
def root(tmp_path):
    return write_log(tmp_path / "drive")


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_crop(tmp_path, kind):
    root = write_log(
        tmp_path / "drive", points=np.vstack([SCAN, np.full((1, 4), np.nan, np.float32)]), kind=kind
    )
    train = prepare_and_read("frames", root, tmp_path / "out")["train"]
    assert list(train.frame) == ["0009", "0010"] and list(train.timestamp_s) == [0, 0.1]
    assert set(train.scene) == {"drive"} and set(train.track_id) == {"a"}
    np.testing.assert_allclose(
        np.column_stack(train.loc[0, ["x", "y", "z", "intensity"]].tolist()), CROP, atol=1e-6
    )


@given(
    arrays(np.float32, st.tuples(st.integers(1, 9), st.just(4)), elements=st.floats(-99, 99, width=32)),
    st.sampled_from(FORMATS),
)
def test_scans_read_back(tmp_path_factory, points, kind):
    path = write_scan(tmp_path_factory.mktemp("scan"), "0", points, kind)
    np.testing.assert_allclose(read_scan(path, 5 if kind == "pcd.bin" else 4), points, atol=1e-6)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("kept", [0, 7, -16 - 21])
def test_a_cut_off_scan_is_named(tmp_path, kind, kept):
    root = write_log(tmp_path, kind=kind)
    path = max((root / "scans").iterdir())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=path.name):
        list(LogSource(root).frames(root.name))


@pytest.mark.parametrize("points", [np.zeros((4, 100)), np.zeros(12), np.array([[{}, {}, {}]]), SCAN + 5e6])
def test_arrays_that_are_no_scan(tmp_path, points):
    with pytest.raises(InputError, match=r"0009\.npy"):
        LogSource(write_log(tmp_path, points=points))


def test_intensity_scales(tmp_path):
    def intensities(points, **options):
        return next(LogSource(write_log(tmp_path, points=points), **options).frames(tmp_path.name)).points[
            :, 3:
        ]

    loud = SCAN * [1, 1, 1, 255]
    with pytest.raises(InputError, match=r"0 to 255, not 0 to 1\..*--intensity-max"):
        intensities(loud)
    with pytest.raises(InputError, match="0 to 1, not 0 to 255"):
        intensities(SCAN, intensity_max=255)
    assert intensities(loud, intensity_max=255).ravel().tolist() == [0.5, 1, 0]
    assert intensities(np.vstack([*[SCAN] * 50, loud[1:2]])).max() == 1
    assert intensities(loud, intensity=False).size == intensities(SCAN[:, :3]).size == 0
    write_scan(tmp_path / "scans", "0010", SCAN)
    with pytest.raises(InputError, match="Only one of"):
        list(LogSource(tmp_path).frames(tmp_path.name))


@pytest.mark.parametrize("columns", [3, 5, 6])
@pytest.mark.parametrize("intensity", [True, False])
def test_bin_files_of_another_width_are_not_misread(tmp_path, columns, intensity):
    points = np.pad(np.tile(SCAN, (4, 1)), ((0, 0), (0, 2)))[:, :columns]
    root = write_log(tmp_path, points=points, kind="bin")
    with pytest.raises(InputError, match="--bin-columns"):
        LogSource(root, intensity=intensity)
    frame = next(LogSource(root, bin_columns=columns, intensity=intensity).frames(root.name))
    np.testing.assert_array_equal(frame.points, points[:, : 3 + intensity])


@pytest.mark.parametrize(
    "poses",
    [
        "frame,x,y,z,yaw,timestamp_s\n9,100,0,1,1.5707963,7.5\n10,0,0,0,0,8\n",
        "Frame;X;Y;Z;QX;QY;QZ;QW;Timestamp_s\n0010.npy;0;0;0;0;0;0;1;8\n9.0;100;0;1;0;0;0,70711;0,70711;7,5\n",
    ],
)
def test_poses(root, tmp_path, poses):
    (root / "poses.csv").write_text(poses)
    train = prepare_and_read("frames", root, tmp_path / "out")["train"]
    np.testing.assert_allclose(np.abs(train.box[0]), [95, 10, 1, 4, 2, 2, np.pi], atol=1e-5)
    assert list(train.timestamp_s) == [7.5, 8] and len(train.x[0]) == 1
    (root / "poses.csv").write_text("\n".join(poses.splitlines()[:2]))
    assert [frame.key for frame in LogSource(root).frames("drive")] in (["0009"], ["0010"])


def test_boxes_without_ids_are_not_false_positives(tmp_path):
    root = write_log(tmp_path / "drive", f"{HEADER},score,track_id\n9,{BOX},0.7,\n10,{BOX},0.6,-1\n")
    train = prepare_and_read("frames", root, tmp_path / "out")["train"]
    assert "track_id" not in train and list(train.score) == pytest.approx([0.7, 0.6])


def test_ids_that_pandas_wrote_as_floats_are_the_same_ids(tmp_path):
    source = LogSource(write_log(tmp_path, f"{HEADER},track_id\n9,{BOX},7\n10,{BOX},7.0\n"))
    assert [frame.truth.track_ids for frame in source.frames(tmp_path.name)] == [["7"], ["7"]]


def test_detections(tmp_path):
    root = write_log(tmp_path / "drive", f"{HEADER},Track ID,Class\n9,{BOX},a,Car\n")
    found = tmp_path / "found.csv"
    found.write_text(f"{HEADER},category,score\n9,{BOX},car,3\n9,0,-3,0,1,1,1,0,car,0\n10,{BOX},car,3\n")
    train = prepare_and_read("frames", root, tmp_path / "out", "--detections", found)["train"]
    assert list(train.track_id.fillna("false")) == ["a", "false"] and train.score[1] == 0.5
    found.write_text(f"{HEADER},category\n9,{BOX},vehicle\n")
    with pytest.raises(InputError, match="class names"):
        LogSource(root, found)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (f"11,{BOX},b", "no scan, such as '11'"),
        (f",{BOX},b", "no scan, such as ''"),
        ("9,20,5,0,4,2,2,0,a", "twice in one frame"),
        (f"9,{BOX},", "no `track_id`"),
        ("9,10,5,0,4,2,2,90,b", "degrees"),
        ("9,10,5,0,4,0,2,0,b", "height <= 0"),
        ("9,10000,5000,0,4000,2000,2000,0,b", "Write metres"),
        ("9,10,5,,4,2,2,0,b", "finite number"),
        ("9,10,5,ten,4,2,2,0,b", "such as 'ten'"),
        (f"9,{BOX},b,7", "more cells"),
    ],
)
def test_mostly_invalid_file_is_rejected_with_a_line_number(tmp_path, row, message):
    with pytest.raises(InputError, match=message) as error:
        LogSource(write_log(tmp_path, f"{HEADER},track_id\n9,{BOX},a\n{row}\n{row}\n"))
    assert re.search("line [23]", str(error.value))


def test_microseconds_are_refused(tmp_path):
    with pytest.raises(InputError, match="Give seconds"):
        LogSource(write_log(tmp_path, f"{HEADER},timestamp_s\n9,{BOX},1532402927000000\n"))


def test_scenes_with_their_own_files_or_a_shared_one(tmp_path, caplog):
    root = tmp_path / "logs"
    for number in range(5):
        write_log(root / f"{number:02d}")
    (root / "05").symlink_to(write_log(tmp_path / "elsewhere"))
    assert LogSource(root).scenes() == {"train": ["01", "02", "03", "04"], "val": ["00", "05"]}
    with pytest.raises(InputError, match="Unknown scene"):
        LogSource(root, val_scenes="07")
    (root / "boxes.csv").write_text(f"{HEADER},track_id\n9,{BOX},a\n")
    with pytest.raises(InputError, match="needs a column scene"):
        LogSource(root)
    (root / "boxes.csv").write_text(f"{HEADER},track_id,scene\n9,{BOX},a,1\n9,{BOX},a,02\n")
    assert LogSource(root).scenes() == {"train": ["01"], "val": ["02"]}
    assert "4 scenes have no boxes" in caplog.text


def test_changed_boxes_do_not_resume_an_old_folder(root, tmp_path):
    prepare_and_read("frames", root, tmp_path / "out")
    write_log(root, f"{HEADER},track_id\n9,{BOX},b\n")
    with pytest.raises(InputError):
        prepare_and_read("frames", root, tmp_path / "out")


def test_a_folder_resumes_once_a_cut_off_scan_is_copied_again(root, tmp_path):
    scan = root / "scans/0010.npy"
    whole = scan.read_bytes()
    scan.write_bytes(whole[:-5])
    with pytest.raises(InputError, match="run the command again"):
        prepare_and_read("frames", root, tmp_path / "out")
    scan.write_bytes(whole)
    assert len(prepare_and_read("frames", root, tmp_path / "out")["train"]) == 2


def test_a_pcd_header_cannot_claim_endless_fields(tmp_path):
    path = write_scan(tmp_path, "0", SCAN, "binary.pcd")
    path.write_bytes(path.read_bytes().replace(b"COUNT 1", b"COUNT 99999"))
    with pytest.raises(InputError, match="over the limit"):
        read_scan(path, 4)


def test_times_under_another_name_are_not_dropped_in_silence(tmp_path, caplog):
    LogSource(write_log(tmp_path, f"{HEADER},track_id,time_of_week\n9,{BOX},a,17.5\n"))
    assert "`time_of_week` is not read" in caplog.text


def test_the_guides_examples_run_and_agree(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/own-data.md").read_text()
    monkeypatch.chdir(tmp_path)
    for language, code in re.findall(r"```(python|bash)\n(.*?)```", guide, re.DOTALL):
        exec(code, {}) if language == "python" else run(shlex.split(code)[1:])
    prepared, written = open_table(Path("data/logs/val")), open_table(Path("data/crops/val.parquet"))
    assert list(written.point_counts) == [200] * 30 and written.scene_names == ["tuesday"]
    np.testing.assert_allclose(prepared.clouds["points"].values, written.clouds["points"].values, atol=1e-5)
    check_disjoint(open_table(Path("data/crops/train.parquet")), written)


def write_parts(root, parts, timed=False):
    """Each part has two frames, and one car that drives on with the frame's number."""
    for name, (first, track) in parts.items():
        rows = [
            f"{n},{10 + n / 10},5,0,4,2,2,0,{track},{n / 10 if timed else ''}" for n in (first, first + 1)
        ]
        for number in (first, first + 1):
            write_scan(root / name / "lidar", f"{number:04d}", SCAN)
        (root / name / "boxes.csv").write_text("\n".join([f"{HEADER},track_id,timestamp_s", *rows]))
    return root


@pytest.mark.parametrize("timed", [False, True])
def test_the_parts_of_a_drive_stay_in_one_split(tmp_path, timed):
    root = write_parts(tmp_path, {"a": (0, 1), "b": (0, 1), "c": (2, 2), "d": (4, 2)}, timed)
    assert LogSource(root).scenes() == {"train": ["a", "b"], "val": ["c", "d"]}
    assert LogSource(root, val_scenes="a").scenes()["val"] == ["a"]  # its id and place recur, but not in turn
    with pytest.raises(InputError, match="c, d are parts of one drive"):
        LogSource(root, val_scenes="d")


def test_boxes_that_go_with_no_scans_are_named(tmp_path):
    (write_parts(tmp_path, {"a": (0, 1)}) / "a/lidar").rename(tmp_path / "a/roof")
    with pytest.raises(InputError, match=r"No scans go with .*a/boxes\.csv"):
        LogSource(tmp_path)


def test_a_stray_array_does_not_make_the_scene_unclear(root):
    write_scan(root / "calib", "extrinsics", np.eye(4))
    assert LogSource(root, root / "boxes.csv").scenes() == {"train": ["drive"]}


@pytest.mark.parametrize(
    ("written", "read"),
    [((0.25, 1), (0.25, 1)), ((25, 90), (0.25, 0.9)), ((0, 20), (0.5, 1)), ((-50, 0), (0, 0.5))],
)
def test_scores_become_probabilities(tmp_path, written, read):
    root = write_log(tmp_path, "{0},score\n9,{1},{2}\n10,{1},{3}".format(HEADER, BOX, *written))
    source = LogSource(root)
    found = [frame.detections.scores[0] for frame in source.frames(root.name)]
    assert found == pytest.approx(read, abs=1e-6)


def test_drives_long_apart_stay_apart_though_their_ids_and_places_recur(tmp_path):
    root = write_parts(tmp_path, {"a": (0, 1), "b": (20, 1)})
    assert LogSource(root).scenes() == {"train": ["a"], "val": ["b"]}


def test_folds_do_not_part_an_object_that_two_parts_show(tmp_path):
    for part, frames, tracks in ("a", range(4), range(6)), ("b", range(4, 8), range(1, 9)):
        for frame in frames:
            write_scan(tmp_path / "logs" / part, str(frame), np.vstack([SCAN, SCAN * 0.99]))
        rows = [f"{frame},{BOX},{track}" for frame in frames for track in tracks]
        (tmp_path / "logs" / part / "boxes.csv").write_text("\n".join([f"{HEADER},track_id", *rows]))
    prepare_and_read("frames", tmp_path / "logs", tmp_path / "data")
    with pytest.raises(InputError, match="allow_shared_scenes"):
        ReIDDataModule(tmp_path / "data").setup()
    (data := ReIDDataModule(tmp_path / "data", fold=0, allow_shared_scenes=True)).setup()
    table = data.evaluation.table
    held_out, trained = (
        {table.track_ids[code] for code in table.identity[rows]}
        for rows in (data.evaluation.rows.ravel(), data.get_training_set().sampler.anchors.values)
    )
    assert held_out == set("012") and trained == set("345678")


def test_sheets_lie_beside_the_scans_or_one_folder_up_but_never_outside(tmp_path):
    root = write_parts(tmp_path / "logs", {"a": (0, 1), "b": (0, 1)})
    (root / "a/boxes.csv").rename(root / "a/lidar/boxes.csv")
    assert LogSource(root).scenes() == {"train": ["a"], "val": ["b"]}
    with pytest.raises(InputError, match="has no boxes"):
        LogSource(root / "b/lidar")


def test_a_gentle_bend_in_degrees_is_refused(root):
    (root / "poses.csv").write_text("frame,x,y,z,yaw\n9,0,0,0,15\n10,1,0,0,17")
    with pytest.raises(InputError, match="degrees"):
        LogSource(root)
