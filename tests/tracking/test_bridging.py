"""A walker who stops while the detector misses them, in front of a pinhole camera."""

from dataclasses import replace

import numpy as np
import pytest

from data_modules.camera_crops import project_boxes
from data_modules.errors import InputError
from data_modules.frames import Camera
from data_modules.geometry import invert, rigid, transform_boxes, yaw_pose
from reid_lightning.tracking import CameraBridge, Tracker
from tests.reference.kcf import paste, texture

RNG = np.random.default_rng(0)
BACKGROUND, LOOKS = texture(RNG, 120, 320) // 4 + 96, [texture(RNG, 40, 20) for _ in range(2)]
AHEAD = rigid(np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]), np.zeros(3))
UPSIDE_DOWN = yaw_pose(np.zeros(3), np.pi) @ AHEAD
LENS = Camera(
    "front", 320, 120, np.array([[250, 0, 160], [0, 250, 60], [0, 0, 1]]), AHEAD, lambda: BACKGROUND
)
LAST_SEEN = 12


def walker(step):
    return np.array([10, -2 + 0.15 * min(step, LAST_SEEN + 2), 0, 0.8, 0.7, 1.8, np.pi / 2])


def walk(steps=30, mount=AHEAD, speed_mps=0, others=(), drawn_until=99, **options):
    """The walker's final error in metres, the tracker, and the steps at which the bridge measured them."""
    tracker, buffer, carried = Tracker(), np.empty_like(BACKGROUND), []
    bridge, camera = CameraBridge(tracker, **options), replace(LENS, camera_from_ego=mount)
    for step in range(steps):
        pose = yaw_pose(np.array([speed_mps * step / 10, 0, 0]), speed_mps * step / 400)
        boxes = transform_boxes(invert(pose), np.array([walker(step), *others]))
        buffer[:] = BACKGROUND  # reused, as camera drivers do
        for row, (left, top, right, bottom) in enumerate(project_boxes(camera, boxes)):
            if row or step <= drawn_until:
                buffer[:] = paste(buffer, LOOKS[row], (left, top, right - left, bottom - top))
        tracker.update(step / 10, boxes[int(step > LAST_SEEN) :], world_from_sensor=pose)
        if 0 in bridge.update([replace(camera, load_image=lambda: buffer)]):
            carried.append(step)
    return np.hypot(*(tracker.tracks().boxes[0] - boxes[0])[:2]), tracker, carried


@pytest.mark.parametrize(("mount", "speed_mps"), [(AHEAD, 0), (AHEAD, 1), (UPSIDE_DOWN, 0)])
def test_the_track_stops_with_the_walker_where_coasting_overshoots(mount, speed_mps):
    coasting_m, _, never = walk(mount=mount, speed_mps=speed_mps, max_gap_s=0.01)
    bridged_m, tracker, carried = walk(mount=mount, speed_mps=speed_mps)
    assert not never and coasting_m > 1.5
    assert carried == list(range(LAST_SEEN + 1, 30)) and bridged_m < 0.4
    assert tracker.tracks().unseen_s[0] == pytest.approx(1.7)  # a camera keeps no track alive


def test_gives_up_after_the_longest_gap():
    assert walk(max_gap_s=0.55)[2] == [13, 14, 15, 16, 17]


def test_measures_nothing_once_the_object_is_gone():
    assert walk(drawn_until=15)[2] == [13, 14, 15]


def test_does_not_follow_a_tracked_object_in_front():
    assert not walk(18, others=[[7, 0, 0, 2, 1, 1.6, np.pi / 2]])[2]


def test_two_cameras_measure_once_and_may_drop_out():
    tracker = Tracker()
    bridge, cameras = CameraBridge(tracker), [LENS, replace(LENS, name="twin")]
    for step in range(4):
        tracker.update(step / 10, [walker(0)])
        assert not bridge.update(cameras).size
    for step, (working, expected) in enumerate([(cameras, [0]), ([], []), (cameras, [])], start=4):
        tracker.update(step / 10, [])
        assert bridge.update(working).tolist() == expected


def test_refuses_bad_cameras():
    bridge = CameraBridge(Tracker())
    with pytest.raises(InputError, match="same name"):
        bridge.update([LENS, LENS])
    with pytest.raises(InputError, match="calibrated for 320 x 120 px, but its image has 160 x 60"):
        bridge.update([replace(LENS, load_image=lambda: BACKGROUND[::2, ::2])])
    with pytest.raises(InputError, match="max_gap_s is 0"):
        CameraBridge(Tracker(), max_gap_s=0)
