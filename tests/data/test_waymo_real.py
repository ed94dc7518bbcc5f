"""Real Waymo files. They hold no range images."""

import shutil
from collections import Counter

import numpy as np
import pytest

from data_modules.camera_crops import project_boxes
from data_modules.errors import InputError
from data_modules.sources.waymo import WaymoSource
from data_modules.sources.waymo.objects import ObjectsIndex
from data_modules.sources.waymo.records import CAMERAS
from data_modules.sources.waymo.v1 import read_cameras, read_frames, read_truth
from data_modules.sources.waymo.v2 import read_poses

FRAME = "waymo/v1/pvps_data_one_frame.tfrecord"


def test_boxes_project_onto_waymos_own_projected_labels(real_data):
    (frame,) = read_frames(real_data / FRAME)
    truth = read_truth(frame)
    assert len(truth) == 75
    cameras = {camera.name: camera for camera in read_cameras(real_data / FRAME, frame)}
    errors_px = []
    for group in frame.projected_lidar_labels:
        camera = cameras[CAMERAS[group.name]]
        assert camera.load_image().shape == (camera.height_px, 1920, 3)
        ours = dict(zip(truth.track_ids, project_boxes(camera, truth.boxes), strict=True))
        for label in group.labels:
            centre = np.array([label.box.center_x, label.box.center_y])
            half = np.array([label.box.length, label.box.width]) / 2
            theirs = np.concatenate([centre - half, centre + half])
            if theirs.min() > 1 and (theirs[2:] < [camera.width_px - 2, camera.height_px - 2]).all():
                errors_px.append(np.abs(ours[label.id.removesuffix(f"_{camera.name}")] - theirs).max())
    assert len(errors_px) == 44
    assert max(errors_px) < 0.2


def test_a_frame_stripped_of_its_range_images_is_refused(real_data, tmp_path):
    (tmp_path / "validation").mkdir()
    shutil.copy(real_data / FRAME, tmp_path / "validation")
    source = WaymoSource(tmp_path)
    with pytest.raises(InputError, match="no range image from the TOP laser"):
        next(source.frames(source.scenes()["val"][0]))


def test_the_vehicle_drives_along_its_own_x_axis(real_data):
    poses = read_poses(next(real_data.glob("waymo/v2/vehicle_pose/*.parquet")))
    assert len(poses) == 199
    np.testing.assert_allclose(np.diff(list(poses)), 100_000, rtol=0.02)
    matrices = np.array(list(poses.values()))
    assert matrices.dtype == np.float64
    forward, left, up = np.linalg.solve(matrices[:-1], matrices[1:])[:, :3, 3].T
    assert forward.sum() > 10 * (np.abs(left).sum() + np.abs(up).sum())


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("fake_ground_truths", {"vehicle": 325, "pedestrian": 500, "sign": 185}),
        ("fake_predictions", {"vehicle": 718, "pedestrian": 1133, "sign": 412}),
    ],
)
def test_objects_files_hold_what_the_official_parser_counts(real_data, name, counts):
    index = ObjectsIndex(real_data / f"waymo/objects/{name}.bin")
    frames = [item.boxes for segment in index.segments for item in index.read(segment).values()]
    assert Counter(category for boxes in frames for category in boxes.categories) == counts


def test_length_comes_before_width_in_a_detection_from_mmdetection3d(real_data):
    index = ObjectsIndex(real_data / "waymo/objects/mmdet3d_gt.bin")
    boxes = index.read("1071392229495085036_1844_790_1864_790")[1507315488219118].boxes
    np.testing.assert_allclose(boxes.boxes, [[69.677, 33.341, 0.771, 4.36, 2.01, 1.46, -1.481]], atol=1e-3)
    np.testing.assert_allclose(boxes.scores, [0.8])
