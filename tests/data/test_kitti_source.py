import io
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_modules.camera_crops import project_boxes
from data_modules.errors import InputError
from data_modules.frames import Camera
from data_modules.geometry import box_corners, transform_points
from data_modules.sources.kitti import KittiSource, read_detections
from data_modules.sources.kitti_files import Calibration, Label, read_calibration, read_labels
from tests.reference.prepared import prepare_and_read

CALIBRATION = """P2: 700 0 620 42 0 700 180 0 0 0 1 0
R_rect 1 0 0 0 1 0 0 0 1
Tr_velo_cam 0 -1 0 0 0 0 -1 0 1 0 0 0
Tr_imu_velo 1 0 0 -0.8 0 1 0 0 0 0 1 0
"""
# h, w, l, x, y, z, rotation_y: a car 10 m ahead that faces away, on ground 1.7 m below the sensor.
CAR = "1.5 1.6 4 0 1.7 10 -1.5707963"
TRUNCATED = "1.5 1.6 4 5.5 1.7 6 -1.5707963"
FALSE, ON_DONT_CARE = "1.5 1.6 4 6 1.7 20 0", "1.5 1.6 4 -12 1.7 20 0"
BEHIND, BESIDE, TOO_FAR = "1.5 1.6 4 0 1.7 -10 0", "1.5 1.6 4 -20 1.7 10 0", "1.5 1.6 4 0 1.7 70 0"
DETECTED = [CAR, TRUNCATED, FALSE, ON_DONT_CARE, BEHIND, BESIDE, TOO_FAR]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_kitti(root, scenes=("0000", "0001")):
    for scene in scenes:
        write(root / f"training/calib/{scene}.txt", CALIBRATION)
        lines = [f"0 Car 0 0 0 0 0 9 9 {CAR}", f"1 Car 1 0 0 0 0 9 9 {TRUNCATED}"]
        lines += ["-1 DontCare -1 -1 -10 100 170 300 260 -1000 -1000 -1000 -10 -1 -1 -1"]
        write(root / f"training/label_02/{scene}.txt", "".join(f"{f} {x}\n" for f in range(2) for x in lines))
        (root / f"training/velodyne/{scene}").mkdir(parents=True)
        for frame in range(2):
            scan = np.array([[11.5, 0.5, -0.45, 0.3], [10, 1.5, -1, 0], [10, 0, -1.9, 0]], np.float32)
            scan.tofile(root / f"training/velodyne/{scene}/{frame:06d}.bin")
    return root


@pytest.fixture
def root(tmp_path):
    return write_kitti(tmp_path / "kitti")


def comma_lines(boxes, kind=2, score=-1.0):
    return "".join(f"0,{kind},0,0,9,9,{score},{box.replace(' ', ',')},0\n" for box in boxes)


@pytest.mark.parametrize("other_spelling", [False, True])
def test_true_boxes(root, tmp_path, other_spelling):
    if other_spelling:
        text = CALIBRATION.replace("R_rect", "R0_rect:").replace("velo_cam", "velo_to_cam:")
        write(root / "training/calib/0000.txt", text.replace("\n", "  \r\n\r\n"))
    tables = prepare_and_read("kitti", root, tmp_path / "out")
    assert {split: set(table.scene) for split, table in tables.items()} == {
        "train": {"0000"},
        "val": {"0001"},
    }
    train = tables["train"]
    assert list(train.track_id) == ["0", "1"] * 2 and list(train.timestamp_s) == [0, 0, 0.1, 0.1]
    np.testing.assert_allclose(train.box[0], [10, 0, -0.95, 4, 1.6, 1.5, 0], atol=1e-6)
    crop = np.column_stack([train[name][0] for name in ("x", "y", "z", "intensity")])
    np.testing.assert_allclose(crop, [[1.5, 0.5, 0.5, 0.3]], atol=1e-6)
    assert len(train.x[1]) == 0 and train.image.isna().all()


@given(st.tuples(*[st.floats(0.5, 12)] * 3, *[st.floats(-40, 40)] * 3, st.floats(-3.2, 3.2)))
def test_corners_agree_with_kittis_own_formula(box):
    height, width, length, x, y, z, turn = box
    rect_from_lidar = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3], [0, 0, 0, 1]])
    ours = Calibration(rect_from_lidar, None, None, None).lidar_boxes([Label(0, 0, "car", (), box, 1)])
    rotation = np.array([[np.cos(turn), 0, np.sin(turn)], [0, 1, 0], [-np.sin(turn), 0, np.cos(turn)]])
    corners = [[a * length / 2, up, b * width / 2] for a in (1, -1) for b in (1, -1) for up in (-height, 0)]
    expected = np.array(corners) @ rotation.T + [x, y, z]
    np.testing.assert_allclose(transform_points(rect_from_lidar, box_corners(ours)[0]), expected, atol=1e-9)


def test_poses_and_images(root, tmp_path):
    # Facing north, the vehicle moves 1e-5 degrees that way: 1.113 m.
    write(
        root / "training/oxts/0000.txt",
        "".join(f"{49 + 1e-5 * i} 8.4 110 0 0 {np.pi / 2} 0 0\n" for i in (0, 1)),
    )
    image = np.zeros((370, 1224, 3), np.uint8)
    image[190:330, 556:694, 1] = 255  # the car, shifted by the colour camera's baseline
    (root / "training/image_02/0000").mkdir(parents=True)
    for frame in range(2):
        Image.fromarray(image).save(root / f"training/image_02/0000/{frame:06d}.png")
    train = prepare_and_read("kitti", root, tmp_path / "out")["train"]
    np.testing.assert_allclose(train.box[0], [0, 10.8, -0.95, 4, 1.6, 1.5, np.pi / 2], atol=1e-3)
    np.testing.assert_allclose(train.box[2][:2], [0, 10.8 + 1.113], atol=1e-3)
    assert np.asarray(Image.open(io.BytesIO(train.image[0])))[..., 1].mean() > 243
    write(root / "training/oxts/0000.txt", "49 8.4 110 0 0 0\n")
    with pytest.raises(InputError, match="too few"):
        list(KittiSource(root).frames("0000"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pointrcnn_Car_val/0000.txt", comma_lines(DETECTED)),
        ("data/0000.txt", "".join(f"0 -1 Car 0 0 0 0 0 9 9 {box} -1\n" for box in DETECTED)),
        ("0000/000000.txt", "".join(f"Car 0 0 0 0 0 9 9 {box} -1\n" for box in DETECTED)),
        ("virconv/0000.txt", "".join(f"0 Car -1 -1 0 0 0 9 9 {box} -1\n" for box in DETECTED)),
    ],
    ids=["comma", "tracking", "object", "virconv"],
)
def test_only_detections_where_labels_would_be_are_false(root, tmp_path, caplog, name, text):
    write(tmp_path / "found" / name, text)
    write(tmp_path / "found/pointrcnn_Car_test/0000.txt", comma_lines([FALSE]))
    tables = prepare_and_read("kitti", root, tmp_path / "out", "--detections", tmp_path / "found")
    assert list(tables) == ["train"] and "1 of the 1 val scenes" in caplog.text
    train = tables["train"]
    assert list(train.track_id.fillna("false")) == ["0", "1", "false"]
    np.testing.assert_allclose(train.box[2][:2], [20, -6])
    np.testing.assert_allclose(train.score, 1 / (1 + np.e), rtol=1e-6)


def test_probabilities_are_kept(root, tmp_path):
    source = KittiSource(root, write(tmp_path / "0000.txt", comma_lines([CAR], score=0.25).replace(",", ";")))
    assert [list(frame.detections.scores) for frame in source.frames("0000")] == [[0.25], []]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0020.txt": comma_lines([CAR])}, "no detections for any scene"),
        ({"0000.txt": comma_lines([FALSE])}, "No detection .* overlaps"),
        ({"0000.txt": comma_lines([CAR.replace("1.7", "0.95")] * 10)}, "0.5 of their height above"),
        ({"0000.txt": ""}, "there are none"),
        ({"0000.txt": comma_lines([CAR], kind=7)}, "class 7"),
        ({"0000.txt": comma_lines([CAR]) + "1,2,3\n" * 2}, "line 2 is neither"),
        ({"0000.txt": comma_lines([CAR], score="nan")}, "line 1 has something other"),
        ({"0000.txt": comma_lines(["-1 -1 -1 0 0 0 0"])}, "no 3D box"),
        ({"a/0000.txt": comma_lines([CAR]), "b/0000.txt": comma_lines([CAR])}, "one detector"),
    ],
)
def test_bad_detections(root, tmp_path, files, message):
    for name, text in files.items():
        write(tmp_path / "found" / name, text)
    with pytest.raises(InputError, match=message):
        KittiSource(root, tmp_path / "found")


@pytest.mark.parametrize(
    "invalid_line",
    [
        "0 7 Car 0 0 0 0 0 9 9 0 0 0 1 1 1 0",
        "0 7 Car 0 0 0 0 0 9 9 1 1 1 nan 1 1 0",
        f"-1 7 Car 0 0 0 0 0 9 9 {CAR}",
        "0 7 Car 0 0",
    ],
)
def test_one_invalid_label_or_detection_is_skipped_and_logged_once(root, tmp_path, caplog, invalid_line):
    valid_lines = "".join(f"{index % 2} {index} Car 0 0 0 0 0 9 9 {CAR}\n" for index in range(20))
    write(root / "training/label_02/0000.txt", valid_lines + invalid_line)
    detections = write(tmp_path / "0000.txt", valid_lines + invalid_line)
    frames = list(KittiSource(root, detections).frames("0000"))
    assert [(len(frame.truth), len(frame.detections)) for frame in frames] == [(10, 10)] * 2
    assert caplog.text.count("1 of 21 lines") == caplog.text.count("line 21") == 2


def test_invalid_lines_are_counted_over_all_per_frame_files(tmp_path):
    paths = [write(tmp_path / f"{frame:06d}.txt", f"Car 0 0 0 0 0 9 9 {CAR} 1") for frame in range(20)]
    write(paths[3], "Car 0 0 0 0 0 9 9 0 0 0 1 1 1 0 1")
    assert [label.frame for label in read_detections(paths)] == [0, 1, 2, *range(4, 20)]


def test_published_virconv_detections(real_data):
    path = real_data / "kitti-detectors/virconv/0000.txt"
    expected = np.loadtxt(path, usecols=[0, *range(9, 17)])
    labels = read_detections([path])
    np.testing.assert_array_equal([[label.frame, *label.box, label.score] for label in labels], expected)
    assert {(label.category, label.track_id) for label in labels} == {("car", -1)}


def test_partial_downloads(tmp_path, caplog):
    root = write_kitti(tmp_path, ["0000", "0001", "0002"])
    assert KittiSource(root).scenes() == {"train": ["0000", "0002"], "val": ["0001"]}
    assert KittiSource(root, val_scenes="0000").scenes() == {"train": ["0001", "0002"], "val": ["0000"]}
    shutil.rmtree(root / "training/velodyne/0001")
    assert KittiSource(root).scenes() == {"train": ["0000"], "val": ["0002"]}
    assert "left out: 0001" in caplog.text
    shutil.rmtree(root / "training/velodyne/0002")
    (root / "training/velodyne/0000/000001.bin").unlink()
    assert KittiSource(root / "training").scenes() == {"train": ["0000"]}
    assert "labelled frames: 1." in caplog.text
    with pytest.raises(InputError, match="holds training/"):
        KittiSource(root / "training/calib")


@pytest.mark.parametrize("content", [b"", b"\0" * 20, b"\xff" * 16])
def test_a_damaged_scan_is_named(root, tmp_path, content):
    (root / "training/velodyne/0001/000001.bin").write_bytes(content)
    with pytest.raises(InputError, match=r"0001/000001\.bin"):
        prepare_and_read("kitti", root, tmp_path / "out")


def test_an_empty_label_file_is_refused(root, tmp_path):
    (root / "training/label_02/0001.txt").write_text("")
    with pytest.raises(InputError, match=r"0001\.txt is empty"):
        prepare_and_read("kitti", root, tmp_path / "out")


def test_labels_without_ids_are_rejected(root):
    write(root / "training/label_02/0001.txt", f"0 Car 0 0 0 0 0 9 9 {CAR}")
    with pytest.raises(InputError, match="without a track id"):
        KittiSource(root)


def test_one_nan_point_is_skipped(root, caplog):
    with (root / "training/velodyne/0000/000000.bin").open("ab") as file:
        file.write(np.full(4, np.nan, np.float32).tobytes())
    assert len(next(KittiSource(root).frames("0000")).points) == 3 and "1 of 4 points" in caplog.text


def test_real_boxes_project_onto_the_labelled_rectangles(real_data):
    folder = real_data / "kitti-tracking/training"
    calibration = read_calibration(folder / "calib/0000.txt")
    cars = [label for label in read_labels(folder / "label_02/0000.txt") if label.category in ("car", "van")]
    camera = Camera("", 1242, 375, calibration.intrinsics, calibration.camera_from_lidar, None)
    errors_px = project_boxes(camera, calibration.lidar_boxes(cars)) - [label.rectangle_px for label in cars]
    assert np.median(np.abs(errors_px)) < 0.5


def test_the_real_sequence(real_data, tmp_path):
    root = real_data / "kitti-tracking"
    lines = [line.split() for line in (root / "training/label_02/0000.txt").read_text().splitlines()]
    labelled = {(f"{int(words[0]):06d}", words[1]) for words in lines if words[2] != "DontCare"}
    true = prepare_and_read("kitti", root, tmp_path / "true")["train"]
    assert set(zip(true.frame, true.track_id, strict=True)) == labelled
    assert set(true.category) == {"car", "van", "cyclist", "pedestrian"}
    assert true.x.map(len).median() > 100

    options = ("--detections", root / "detections", "--overlap", "3d", "--min-iou", 0.5)
    found = prepare_and_read("kitti", root, tmp_path / "found", *options)["train"]
    matched, false = found[found.track_id.notna()], found[found.track_id.isna()]
    assert (matched.category == "car").sum() > 0.85 * (true.category == "car").sum()
    assert set(matched.category) == {"car", "cyclist", "pedestrian"}
    assert false.score.median() < matched.score.median()
    assert all(abs(box[1]) < box[0] for box in false.box)
