import io
import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
from nuscenes import NuScenes
from nuscenes.eval.common.loaders import load_prediction
from nuscenes.eval.detection.data_classes import DetectionBox
from nuscenes.utils.data_classes import LidarPointCloud
from nuscenes.utils.geometry_utils import BoxVisibility, points_in_box, view_points
from PIL import Image
from pyquaternion import Quaternion

from data_modules.camera_crops import project_boxes
from data_modules.errors import InputError
from data_modules.frames import Boxes, Camera, Frame
from data_modules.geometry import crop_boxes, transform_points, yaw_pose
from data_modules.simulator import SimulatorSource
from data_modules.sources import nuscenes_index
from data_modules.sources.nuscenes import NuScenesSource
from data_modules.store import open_table
from reid_lightning.cli import run
from tests.reference.nuscenes_writer import token, write_nuscenes
from tests.reference.prepared import prepare_and_read

BUS = [20, 2, 1.5, 12, 2.5, 3, 0.6]
HIDDEN_CAR = [30, -8, 0.8, 4, 2, 1.6, 0]
STROLLER = [8, -5, 0.5, 1, 1, 1, 0]
BARRIER = [-8, 0, 0.5, 1, 2, 1, 0]
NOTHING = [-20, 9, 1, 4, 2, 2, 0]
BUS_POINTS = np.array([[5.5, 1, 1, 1.0], [-5.5, 0, -1, 0.2]])


class Drive:
    """A turning vehicle sees two points of a long, rotated bus. A car is hidden, and once unlabelled."""

    def scenes(self):
        return {"train": ["a", "b"], "val": ["c"]}

    def frames(self, scene):
        points = transform_points(yaw_pose(BUS[:3], BUS[6]), np.vstack([BUS_POINTS, [0, 4, 0, 0]]))
        camera_from_ego = np.array([[0, -1, 0, 0], [0, 0, -1, 1.5], [1, 0, 0, -1], [0, 0, 0, 1.0]])
        intrinsics = np.array([[200, 0, 160], [0, 200, 90], [0, 0, 1.0]])
        red = np.full((180, 320, 3), (200, 0, 0), np.uint8)
        for step in range(3):
            names = ["bus", "stroller", "barrier", "car"][: 3 if step == 1 else 4]
            boxes = np.array([BUS, STROLLER, BARRIER, HIDDEN_CAR])[: len(names)]
            found = np.array([BUS, STROLLER, NOTHING])
            yield Frame(
                str(step),
                step / 2,
                points,
                Boxes(boxes, names, names, visibility=np.full(len(names), 0.65)),
                Boxes(found, ["bus", "pedestrian", "car"], scores=np.array([0.9, 0.8, 0.3])),
                yaw_pose([600 + 5 * step, 1600 + ord(scene), 0], 2 + 0.2 * step),
                (Camera("front", 320, 180, intrinsics, camera_from_ego, lambda: red),),
            )


@pytest.fixture
def root(tmp_path):
    write_nuscenes(tmp_path / "nuscenes", Drive())
    return tmp_path / "nuscenes"


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_sizes_frames_intensity_and_classes(root, tmp_path):
    tables = prepare_and_read("nuscenes", root, tmp_path / "out")
    assert {split: sorted(set(table.scene)) for split, table in tables.items()} == {
        "train": ["scene-0061", "scene-0553"],
        "val": ["scene-0103"],
    }
    val = tables["val"]
    assert val.category.value_counts().to_dict() == {"bus": 3, "barrier": 3, "car": 2}
    assert val.timestamp_s.is_monotonic_increasing
    for bus in val[val.category == "bus"].itertuples():
        np.testing.assert_allclose(
            np.column_stack([bus.x, bus.y, bus.z, bus.intensity]), BUS_POINTS, atol=1e-4
        )
        np.testing.assert_allclose(bus.box[3:6], BUS[3:6])
        assert bus.visibility == pytest.approx(0.7)
        assert Image.open(io.BytesIO(bus.image)).getpixel((0, 0)) == pytest.approx((200, 0, 0), abs=4)
    cars = val[val.category == "car"]
    assert cars.track_id.nunique() == 1 and [len(x) for x in cars.x] == [0, 0]
    assert open_table(tmp_path / "out/val").simulated


def test_tracking_classes_and_our_own_counts(root, tmp_path):
    edit(
        root / "v1.0-mini/sample_annotation.json", lambda rows: [row.update(num_lidar_pts=0) for row in rows]
    )
    val = prepare_and_read("nuscenes", root, tmp_path / "a", "--min-points", 2)["val"]
    assert list(val.category) == ["bus"] * 3
    val = prepare_and_read("nuscenes", root, tmp_path / "b", "--classes", "tracking")["val"]
    assert set(val.category) == {"bus", "car"}


def test_a_detection_on_an_unofficial_class_is_not_false(root, tmp_path):
    val = prepare_and_read("nuscenes", root, tmp_path / "out", "--detections", root / "detections.json")[
        "val"
    ]
    assert list(val.category) == ["bus", "car"] * 3
    assert list(val.track_id.isna()) == [False, True] * 3
    assert [len(x) for x in val.x] == [2, 0] * 3


def test_simulated_scenes_agree_with_the_devkit(tmp_path):
    root = tmp_path / "nuscenes"
    write_nuscenes(
        root, SimulatorSource(train_scenes=1, val_scenes=1, frames_per_scene=2, beams=32, crowding=0.5)
    )
    devkit = NuScenes("v1.0-mini", str(root), verbose=False)
    assert len(load_prediction(str(root / "detections.json"), 500, DetectionBox)[0].sample_tokens) == 4
    points = rectangles = 0
    for frame in NuScenesSource(root).frames("scene-0103"):
        data = devkit.get("sample", frame.key)["data"]
        path, boxes, _ = devkit.get_sample_data(data["LIDAR_TOP"])
        scan = LidarPointCloud.from_file(path).points[:3]
        counts = [points_in_box(box, scan).sum() for box in boxes]
        np.testing.assert_allclose(
            [len(c) for c in crop_boxes(frame.points, frame.truth.boxes)], counts, atol=1
        )
        points += sum(counts)
        for camera in frame.cameras:
            ours = dict(zip(frame.truth.track_ids, project_boxes(camera, frame.truth.boxes), strict=True))
            _, boxes, intrinsics = devkit.get_sample_data(data[camera.name], BoxVisibility.ALL)
            for box in boxes:
                pixels = view_points(box.corners(), intrinsics, normalize=True)[:2]
                instance = devkit.get("sample_annotation", box.token)["instance_token"]
                np.testing.assert_allclose(
                    ours[instance], [*pixels.min(axis=1), *pixels.max(axis=1)], atol=0.01
                )
                rectangles += 1
    assert points > 100 and rectangles > 3
    tables = prepare_and_read("nuscenes", root, tmp_path / "out", "--detections", root / "detections.json")
    assert all(table.track_id.notna().any() and table.image.notna().any() for table in tables.values())


def test_points_need_no_cameras_maps_or_lidarseg_files(root, tmp_path):
    shutil.rmtree(root / "samples/CAM_FRONT")
    shutil.rmtree(root / "maps")
    (root / "v1.0-mini/lidarseg.json").write_text("[]")
    val = prepare_and_read("nuscenes", root, tmp_path / "out")["val"]
    assert len(val) == 8 and val.image.isna().all()


@pytest.mark.parametrize("channel", ["LIDAR_TOP", "CAM_FRONT"])
@pytest.mark.parametrize("damage", [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[:-30])])
def test_a_damaged_file_is_named(root, tmp_path, channel, damage):
    path = min((root / "samples" / channel).iterdir())
    damage(path)
    with pytest.raises(InputError, match=path.name):
        prepare_and_read("nuscenes", root, tmp_path / "out")


def test_scenes_that_were_not_downloaded_are_named(root, caplog):
    for step in "012":
        (root / f"samples/LIDAR_TOP/{token(token('scene-0553', step), 'LIDAR_TOP', True)}.pcd.bin").unlink()
    assert NuScenesSource(root).scenes() == {"train": ["scene-0061"], "val": ["scene-0103"]}
    assert "scene-0553" in caplog.text


def test_detections_for_one_split_and_their_missing_and_extra_samples(root, caplog):
    path = root / "detections.json"
    results = json.loads(path.read_text())["results"]
    kept = {token("scene-0103", step): results[token("scene-0103", step)] for step in "01"}
    path.write_text(json.dumps({"results": {**kept, "elsewhere": []}}))
    source = NuScenesSource(root, path)
    assert source.scenes() == {"val": ["scene-0103"]}
    assert [len(frame.detections) for frame in source.frames("scene-0103")] == [3, 3, 0]
    for words in ("2 of the 2 train scenes", token("scene-0103", "2"), "elsewhere"):
        assert words in caplog.text


@pytest.mark.parametrize("drop", [0, 0.5])
def test_detections_by_bottom_centre_are_raised(tmp_path, caplog, drop):
    def lower(document):
        for box in (box for boxes in document["results"].values() for box in boxes):
            box["translation"][2] -= drop * box["size"][2]

    drive = Drive()
    drive.scenes = lambda: {"train": list("abcd")}
    write_nuscenes(tmp_path, drive, images=False)
    edit(tmp_path / "detections.json", lower)
    frame = next(NuScenesSource(tmp_path, tmp_path / "detections.json").frames("scene-0061"))
    np.testing.assert_allclose(frame.detections.boxes[0], BUS)
    assert ("bottom centre" in caplog.text) == bool(drop)


def each_box(**fields):
    return lambda document: [box.update(fields) for boxes in document["results"].values() for box in boxes]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.update(results={"other": []}), "no detections for any scene"),
        (lambda document: document.pop("results"), "results format"),
        (each_box(translation=[20, 2, 1.5]), "coordinate frame"),
        (each_box(detection_name="Vehicle"), "class names"),
        (each_box(size=[0, 1, 1]), "bad box"),
        (each_box(rotation=[0.3]), "bad box"),
        (each_box(detection_score=float("nan")), "score outside"),
    ],
)
def test_bad_detections(root, change, message):
    edit(root / "detections.json", change)
    with pytest.raises(InputError, match=message):
        NuScenesSource(root, root / "detections.json")


def test_tables_are_loaded_once_and_not_carried_to_workers(root, monkeypatch):
    loads, load = [], nuscenes_index.KeyframeTables
    monkeypatch.setattr(nuscenes_index, "KeyframeTables", lambda *args: loads.append(args) or load(*args))
    first = NuScenesSource(root, root / "detections.json")
    sent = pickle.dumps(NuScenesSource(root, root / "detections.json"))
    assert len(list(pickle.loads(sent).frames("scene-0061"))) == 3
    assert len(loads) == 1 and token("scene-0061", "0").encode() not in sent
    edit(root / "v1.0-mini/sample_annotation.json", list.pop)
    assert NuScenesSource(root, root / "detections.json").describe() != first.describe()


def test_versions(root, tmp_path):
    names = write_nuscenes(root, Drive(), version="v1.0-trainval")
    assert NuScenesSource(root).scenes() == {"train": [names["a"], names["b"]], "val": [names["c"]]}
    assert NuScenesSource(root, version="v1.0-mini", val_scenes="scene-0061").scenes()["val"] == [
        "scene-0061"
    ]
    with pytest.raises(InputError, match=r"Did you mean 'v1\.0-mini'"):
        NuScenesSource(root, version="v1.0-min")
    with pytest.raises(InputError, match="top folder"):
        NuScenesSource(tmp_path)
    with pytest.raises(InputError, match="--lidar"):
        NuScenesSource(root, lidar="LIDAR_REAR")
    edit(root / "v1.0-trainval/instance.json", list.pop)
    with pytest.raises(InputError, match="Unpack the metadata again"):
        NuScenesSource(root)


def test_unlabelled_tables_need_detections(root, tmp_path):
    (root / "v1.0-mini/sample_annotation.json").write_text("[]")
    with pytest.raises(InputError, match="no annotations"):
        NuScenesSource(root)
    val = prepare_and_read("nuscenes", root, tmp_path / "out", "--detections", root / "detections.json")[
        "val"
    ]
    assert len(val) == 9 and "track_id" not in val


def test_prepare_does_not_import_the_devkit(root, tmp_path):
    script = "import sys; sys.modules['nuscenes'] = None; from reid_lightning.cli import main; main()"
    arguments = ["prepare", "nuscenes", root, "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(open_table(tmp_path / "out/val")) == 8


@pytest.mark.parametrize("module", ["nuscenes.eval.tracking.evaluate", "motmetrics"])
def test_amota_without_the_devkit_fails_before_tracking(root, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr("reid_lightning.tracking.datasets.track_source")
    options = [f"--detections={root / 'detections.json'}", f"--out={tmp_path / 'tracks.json'}", "--amota"]
    with pytest.raises(InputError) as error:
        run(["track", "nuscenes", str(root), *options])
    assert str(error.value).endswith(
        "pip install 'reid-lightning[nuscenes]' && "
        f"pip install --no-deps nuscenes-devkit=={version('nuscenes-devkit')}"
    )


INVALID_BOX_FIELDS = [
    {"size": [0.0, 1.8, 1.0]},
    {"size": [2, -4, 1]},
    {"size": None},
    {"translation": [float("nan"), 0, 0]},
    {"translation": [1, None, 0]},
    {"rotation": [0, 0, 0, 0]},
    {"rotation": [0.3]},
]


@pytest.mark.parametrize("fields", INVALID_BOX_FIELDS)
def test_one_invalid_annotation_is_skipped_and_counted(root, caplog, fields):
    path = root / "v1.0-mini/sample_annotation.json"
    rows = json.loads(path.read_text())
    path.write_text(json.dumps(rows[:5] + rows[6:]))
    expected = NuScenesSource(root).describe()  # includes a hash of every keyframe
    rows[5] |= fields
    path.write_text(json.dumps(rows))
    for _ in range(2):  # the second source reads the cached index
        caplog.clear()
        assert NuScenesSource(root).describe() == expected
        assert f"a bad box in 1 of 33 rows (the first in sample {rows[5]['sample_token']})" in caplog.text


def test_systematically_invalid_annotations_are_rejected(root):
    edit(
        root / "v1.0-mini/sample_annotation.json", lambda rows: [r.update(size=[0, 1, 1]) for r in rows[::3]]
    )
    with pytest.raises(InputError, match="a bad box in 11 of 33 rows"):
        NuScenesSource(root)


@pytest.mark.parametrize(
    "fields",
    [*INVALID_BOX_FIELDS, *({"detection_score": score} for score in (1.01, -0.2, float("nan"), None))],
)
def test_one_invalid_detection_is_skipped_and_counted(root, caplog, fields):
    path, sample_token = root / "detections.json", token("scene-0103", "1")
    edit(path, lambda document: document["results"][sample_token][1].update(fields))
    frames = list(NuScenesSource(root, path).frames("scene-0103"))
    assert [len(frame.detections) for frame in frames] == [3, 2, 3]
    assert list(frames[1].detections.categories) == ["bus", "car"]
    np.testing.assert_allclose(frames[1].detections.scores, [0.9, 0.3])
    np.testing.assert_allclose(frames[1].detections.boxes, [BUS, NOTHING], atol=1e-6)
    assert f"in 1 of 27 rows (the first in sample {sample_token})" in caplog.text


@pytest.mark.parametrize(("tables", "scans"), [("v1.01-train", "lidar"), ("train_data", "train_lidar")])
def test_real_lyft_tables(real_data, tmp_path, tables, scans):
    shutil.copytree(real_data / "lyft-tables/v1.01-train", tmp_path / tables, copy_function=shutil.copyfile)
    (tmp_path / scans).mkdir()
    for number in range(3):
        np.ones((4, 5), np.float32).tofile(
            tmp_path / scans / f"host-a101_lidar{number}_1240710385903083166.bin"
        )
    train = prepare_and_read("nuscenes", tmp_path, tmp_path / "out")["train"]
    assert len(train) == 4 and set(train.category) == {"car"}
    np.testing.assert_allclose(train.box[0][:6], [429.092, 2702.056, -17.147, 4.495, 2.046, 1.849], atol=1e-3)
    assert not open_table(tmp_path / "out/train").simulated


def upright_in_world(world_from_lidar, boxes):
    """The world boxes that MMDetection3D turned into these LiDAR-frame boxes, dropping their tilt."""
    rotation = world_from_lidar[:3, :3]
    heading = np.linalg.solve(rotation[:2, :2].T, [np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
    return np.column_stack(
        [transform_points(world_from_lidar, boxes[:, :6]), np.arctan2(heading[1], heading[0])]
    )


def orthonormal(matrix):
    matrix = np.array(matrix)
    left, _, right = np.linalg.svd(matrix[:3, :3])
    matrix[:3, :3] = left @ right
    return matrix


class OneScene:
    def __init__(self, frames):
        self.frames = lambda scene: frames

    def scenes(self):
        return {"train": ["real"]}


def test_the_real_keyframe_gives_the_published_counts_and_rectangles(real_data, tmp_path):
    folder = real_data / "nuscenes"
    document = json.loads((folder / "keyframe_info.json").read_text())
    info, classes = document["data_list"][0], list(document["metainfo"]["categories"])
    world_from_lidar = orthonormal(np.array(info["ego2global"]) @ info["lidar_points"]["lidar2ego"])
    scan = np.fromfile(next(folder.glob("samples/LIDAR_TOP/*")), np.float32).reshape(-1, 5)[:, :4] / [
        1,
        1,
        1,
        255,
    ]
    cameras = [
        Camera(
            name,
            1600,
            900,
            np.array(image["cam2img"]),
            orthonormal(image["lidar2cam"]) @ np.linalg.inv(world_from_lidar),
            lambda path=folder / "samples" / name / image["img_path"]: np.asarray(Image.open(path)),
        )
        for name, image in info["images"].items()
    ]
    labels = info["instances"]
    boxes = upright_in_world(world_from_lidar, np.array([label["bbox_3d"] for label in labels]))
    names = [[*classes, "stroller"][label["bbox_label"]] for label in labels]
    truth = Boxes(boxes, names, list(map(str, range(len(labels)))))
    frame = Frame("real", 0, transform_points(world_from_lidar, scan), truth, cameras=tuple(cameras))
    write_nuscenes(tmp_path / "nuscenes", OneScene([replace(frame, world_from_ego=np.eye(4))]))

    (read,) = NuScenesSource(tmp_path / "nuscenes").frames("scene-0061")
    counts = np.array([len(crop) for crop in crop_boxes(read.points, read.truth.boxes)])[::-1]
    published = np.array([label["num_lidar_pts"] for label in labels])
    assert len(counts) == 69 and list(counts) == list(published)
    errors_px = []
    for camera in read.cameras:
        ours = project_boxes(camera, read.truth.boxes)
        for label in info["cam_instances"][camera.name]:
            # At the border, the published rectangle spans the clipped outline, while we clip the rectangle.
            if min(label["bbox"]) > 0 and label["bbox"][2] < 1600 and label["bbox"][3] < 900:
                errors_px.append(np.abs(ours - label["bbox"]).max(axis=1).min())
    assert len(errors_px) > 70 and max(errors_px) < 0.1
    table = prepare_and_read("nuscenes", tmp_path / "nuscenes", tmp_path / "out")["train"]
    assert table.image.notna().all()


def test_real_detections_match_the_real_mini_val_boxes_once_raised(real_data, tmp_path, caplog):
    frames, tokens = [], {}
    for info in json.loads((real_data / "nuscenes/mini_val_infos.json").read_text())["infos"]:
        world_from_lidar = np.eye(4)
        for step in ("ego2global", "lidar2ego"):
            matrix = Quaternion(info[f"{step}_rotation"]).transformation_matrix
            matrix[:3, 3] = info[f"{step}_translation"]
            world_from_lidar = world_from_lidar @ matrix
        boxes = np.array(info["gt_boxes"])[:, [0, 1, 2, 4, 3, 5, 6]]
        boxes[:, 6] = -boxes[:, 6] - np.pi / 2  # this older file keeps width first, and turns clockwise
        cars = upright_in_world(world_from_lidar, boxes)[np.array(info["gt_names"]) == "car"]
        truth = Boxes(cars, ["car"] * len(cars), [f"{info['token']}-{i}" for i in range(len(cars))])
        frames.append(Frame(info["token"], len(frames), np.zeros((1, 4)), truth, world_from_ego=np.eye(4)))
        tokens[info["token"]] = token("scene-0061", info["token"])
    write_nuscenes(tmp_path / "nuscenes", OneScene(frames))
    results = json.loads((real_data / "nuscenes/mini_val_detections.json").read_text())["results"]
    (tmp_path / "real.json").write_text(
        json.dumps({"results": {tokens[key]: results[key] for key in results}})
    )
    options = (
        "--detections",
        tmp_path / "real.json",
        "--overlap",
        "3d",
        "--min-iou",
        0.5,
        "--min-score",
        0.7,
    )
    table = prepare_and_read("nuscenes", tmp_path / "nuscenes", tmp_path / "out", *options)["train"]
    sure = [
        b
        for boxes in results.values()
        for b in boxes
        if b["detection_name"] == "car" and b["detection_score"] > 0.7
    ]
    assert table.track_id.notna().sum() > 0.8 * len(sure) > 50
    assert "bottom centre" in caplog.text
