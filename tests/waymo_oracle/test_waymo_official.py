"""Our reader on files that the official package wrote, against what that package computes from them."""

import pickle

import numpy as np
import pytest

from data_modules.geometry import crop_boxes, transform_points
from data_modules.sources.waymo import WaymoSource, protos
from data_modules.sources.waymo.fine_classes import FINE_CLASSES
from tests.reference.waymo_messages import fill_objects
from tests.reference.waymo_scene import make_scene
from tests.waymo_oracle.launch import PYTHON, run_official

pytestmark = pytest.mark.skipif(not PYTHON, reason="needs the official Waymo package: run `make test-waymo`")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    run_official("write", folder)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return pickle.loads((folder / "expected.pickle").read_bytes())


@pytest.fixture(scope="module", params=["v1", "v2"])
def pairs(request, folder, expected):
    """Each of our frames, beside the official results for it."""
    source = WaymoSource(folder / request.param, fine_classes=True)
    scenes = source.scenes()["train"] + source.scenes()["val"]
    return [pair for scene in scenes for pair in zip(source.frames(scene), expected[scene], strict=True)]


def test_points_agree_one_by_one(pairs):
    assert len(pairs) == 6
    for frame, official in pairs:
        assert frame.key == str(official["timestamp_us"])
        error_m = np.abs(frame.points[:, :3] - official["points"])
        # The official code holds TOP's world coordinates, of 15 km here, in float32. REAR's points come last.
        assert error_m.max() < 0.01
        assert error_m[-200:].max() < 1e-4
        np.testing.assert_allclose(frame.points[:, 3], np.tanh(official["intensity"]), atol=1e-6)


def test_boxes_hold_the_same_number_of_points(pairs):
    for frame, official in pairs:
        counts = map(len, crop_boxes(frame.points, frame.truth.boxes))
        assert dict(zip(frame.truth.track_ids, counts, strict=True)) == official["counts"]
        assert sum(official["counts"].values()) > 1000


def test_cameras_agree_with_the_official_camera_model(pairs):
    cv2 = pytest.importorskip("cv2")
    for frame, official in pairs:
        assert [camera.name for camera in frame.cameras] == list(official["pixels"])
        for camera in frame.cameras:
            pixels = official["pixels"][camera.name]
            size = [camera.width_px, camera.height_px]
            seen = (pixels[:, 2] > 0) & ((pixels[:, :2] > 0) & (pixels[:, :2] < size)).all(axis=1)
            assert seen.sum() > 5
            points = transform_points(camera.camera_from_ego, official["points"][::50][seen].astype(float))
            ours, _ = cv2.projectPoints(
                points, np.zeros(3), np.zeros(3), camera.intrinsics, camera.distortion
            )
            np.testing.assert_allclose(ours[:, 0], pixels[seen, :2], atol=0.01)


def test_segmentation_labels_vote(pairs, expected):
    for frame, _ in pairs:
        assert frame.truth.categories[:5] == ["car", "car", "car", "truck", "motorcycle"]
    for number, name in FINE_CLASSES.items():
        official = expected["segmentation_classes"][number]
        assert official.replace("MOTORCYCLIST", "MOTORCYCLE") == f"TYPE_{name.upper()}"


def test_objects_that_we_write_are_the_official_bytes(folder):
    official = (folder / "detections.bin").read_bytes()
    ours = fill_objects(protos.Objects(), [make_scene(0, 4)])
    # The two environments' NumPy can round a sine differently, so near values are made equal first.
    for mine, theirs in zip(ours.objects, protos.Objects.FromString(official).objects, strict=False):
        for field, value in theirs.object.box.ListFields():
            assert getattr(mine.object.box, field.name) == pytest.approx(value, abs=1e-12)
            setattr(mine.object.box, field.name, value)
    assert ours.ByteSize() > 1000
    assert official.startswith(ours.SerializeToString())


def test_official_objects_are_read(folder):
    source = WaymoSource(folder / "v2", folder / "detections.bin")
    for frame in source.frames(source.scenes()["train"][0]):
        offsets = frame.detections.boxes[:9] - frame.truth.boxes[:9]
        np.testing.assert_allclose(offsets, np.tile([0.1, 0, 0, 0, 0, 0, 0], (9, 1)), atol=1e-9)
