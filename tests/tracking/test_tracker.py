import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

from data_modules.errors import InputError
from data_modules.geometry import invert, transform_boxes, wrap_angle, yaw_pose
from reid_lightning.tracking import Tracker, TrackerSettings
from reid_lightning.tracking.motion import FREE, TRACK, Motion
from tests.reference.tracking import WALKER, Names, Oracle, boxes_at, passing_traffic

NOTHING = np.empty((0, 7))


def street(time_s):
    """In the world: two rows of unevenly parked cars, a car each way, and two walkers."""
    parked = [(9 * i + 2.5 * np.sin(3 * i), side) for i in range(10) for side in (-7, 9)]
    return np.concatenate(
        [
            boxes_at(parked),
            boxes_at([20 + 9 * time_s, 0]),
            boxes_at([90 - 11 * time_s, 4], np.pi),
            boxes_at([[30 + 1.3 * time_s, -11], [50, 13]], size=WALKER),
        ]
    )


def drive(time_s):
    """Speeding up from 6 m/s, on a bend."""
    times_s = np.linspace(0, time_s, 200)
    place = time_s * np.mean((6 + 0.5 * times_s) * np.exp(0.01j * times_s**2))
    return yaw_pose(np.array([place.real, place.imag, 0]), 0.01 * time_s**2)


@pytest.mark.parametrize("step_s", [0.1, 0.5, 1.0])
@pytest.mark.parametrize("given_as", ["world", "poses", "sensor"])
def test_true_boxes_keep_their_identities_however_the_sensor_moves(given_as, step_s):
    rng, tracker = np.random.default_rng(0), Tracker(moving_sensor=given_as == "sensor")
    seen = []
    for time_s in np.cumsum([0, *rng.uniform(0.6, 1.4, int(5 / step_s)) * step_s]):
        order, pose = rng.permutation(24), drive(time_s)
        boxes = street(time_s)[order]
        boxes[:, 6] += np.pi * (rng.random(24) < 0.05)
        boxes = boxes if given_as == "world" else transform_boxes(invert(pose), boxes)
        ids = tracker.update(time_s, boxes, world_from_sensor=pose if given_as == "poses" else None)
        seen.append(ids[np.argsort(order)])
    assert (np.array(seen) == seen[0]).all()
    tracks = tracker.tracks()
    np.testing.assert_allclose(tracks.boxes[ids, :6], boxes[:, :6], atol=0.2)
    speeds = np.linalg.norm(tracks.velocities_mps[seen[0]], axis=1)
    np.testing.assert_allclose(speeds, [0] * 20 + [9, 11, 1.3, 0], atol=0.5)
    if given_as == "sensor":
        np.testing.assert_allclose(tracker.world_from_sensor, pose, atol=0.4)


@pytest.mark.parametrize("moving_sensor", [False, True])
@pytest.mark.parametrize(("size", "speed"), [((4, 2, 1.5), 8), ((4, 2, 1.5), 25), (WALKER, 1.5), (WALKER, 4)])
@pytest.mark.parametrize("step_s", [0.1, 0.5])
def test_separate_objects_are_followed_even_without_a_heading(size, speed, step_s, moving_sensor):
    tracker, courses = Tracker(moving_sensor=moving_sensor), np.exp(1j * np.arange(6))
    for number in range(12):
        places = courses * (60 + speed * step_s * number)
        yaw = np.angle(courses) * (speed > 10)
        ids = tracker.update(
            number * step_s, boxes_at(np.column_stack([places.real, places.imag]), yaw, size)
        )
        assert ids.tolist() == list(range(6))


@pytest.mark.parametrize(("speed", "gap_s", "kept"), [(0, 9.5, True), (0, 10.5, False), (8, 4, True)])
@pytest.mark.parametrize("empty_frames", [False, True])
def test_a_gap_keeps_the_identity_until_the_limit(speed, gap_s, kept, empty_frames):
    tracker = Tracker()
    for time_s in np.arange(-6, 1) / 2:
        tracker.update(time_s, boxes_at([speed * time_s, 0]))
    for time_s in np.arange(0.25, gap_s, 0.25) if empty_frames else ():
        assert tracker.update(time_s, []).shape == (0,)
        assert tracker.tracks().unseen_s.tolist() == ([time_s] if time_s <= 10 else [])
    assert tracker.update(gap_s, boxes_at([speed * gap_s, 0])) == [0 if kept else 1]


@given(st.integers(0, 2**16), st.booleans())
def test_no_track_appears_twice_in_a_frame_or_changes_class(seed, moving_sensor):
    rng, tracker, classes = np.random.default_rng(seed), Tracker(moving_sensor=moving_sensor), {}
    for time_s in np.cumsum(10 ** rng.uniform(-4, 1.5, 8)):
        count = rng.integers(7)
        boxes = boxes_at(
            rng.integers(3, size=(count, 2)), rng.normal(size=count), 10 ** rng.uniform(-1, 1, 3)
        )
        names = rng.choice(["a", "b"], count).tolist()
        ids = tracker.update(time_s, boxes, names, scores=rng.random(count))
        assert len(set(ids)) == count and np.isfinite(tracker.tracks().boxes).all()
        assert [classes.setdefault(i, name) for i, name in zip(ids, names, strict=True)] == names


def test_a_step_is_the_exact_solution_for_white_acceleration():
    """Van Loan's matrix exponential gives the reference."""
    settings, step_s = TrackerSettings(mode_changes_hz=1e-12), 0.7
    tracks = Motion(settings).start(boxes_at([1, 2], 0.3), np.ones(1), np.zeros(0, TRACK))
    before = tracks["covariance"][0, FREE].copy()
    Motion(settings).predict(tracks, step_s)
    rate = np.eye(5, k=3)
    push = settings.free_acceleration * settings.vehicle_acceleration_mps2
    noise = np.diag([settings.drift_m] * 2 + [2 * settings.vehicle_turn_rad, push, push]) ** 2
    solved = expm(step_s * np.block([[-rate, noise], [0 * rate, rate.T]]))
    step = solved[5:, 5:].T
    expected = step @ before @ step.T + step @ solved[:5, 5:]
    np.testing.assert_allclose(tracks["covariance"][0, FREE], expected, atol=1e-6)


def meeting(tracker, names=None):
    """Two walkers stand close, vanish for 4 s, and have nearly changed places. Returns their last ids."""
    for time_s, places in (0, [0, 1]), (0.5, [0, 1]), (4.5, [0.6, 0.4]):
        boxes = boxes_at([[x, 0] for x in places], size=WALKER)
        ids = tracker.update(time_s, boxes, encodings=names and Names(names))
    return ids.tolist()


def test_appearance_decides_what_motion_leaves_open():
    assert meeting(Tracker()) == [1, 0]
    assert meeting(Tracker(Oracle()), ["ann", "bob"]) == [0, 1]
    assert meeting(Tracker(Oracle()), [None, None]) == [1, 0]


def test_appearance_neither_overrules_clear_motion_nor_opens_the_gate():
    matcher = Oracle(logit=1000)
    tracker, boxes = Tracker(matcher), boxes_at([[0, 0], [0, 30]])
    for number in range(5):
        tracker.update(number / 10, boxes, encodings=Names("ab"))
    asked = matcher.asked
    assert tracker.update(0.5, boxes, encodings=Names("ba")).tolist() == [0, 1]
    assert matcher.asked == asked
    assert tracker.update(0.6, boxes_at([0, 15]), encodings=Names("a")).tolist() == [2]


def test_a_track_remembers_its_newest_view_and_spaced_earlier_ones():
    tracker = Tracker(Oracle(), settings=TrackerSettings(views=4, view_spacing_s=0.45))
    for number in range(23):
        tracker.update(number / 10, boxes_at([[0, 0], [0, 30]]), encodings=Names([number, -number]))
    assert tracker.memory.views(0) == [10, 15, 20, 22] and tracker.memory.views(1) == [-10, -15, -20, -22]


@pytest.mark.parametrize("moving_sensor", [False, True])
def test_state_does_not_grow(moving_sensor):
    tracker, sizes = Tracker(Oracle(), moving_sensor=moving_sensor, settings=TrackerSettings(max_gap_s=1)), []
    for time_s, boxes in passing_traffic(361):
        tracker.update(time_s, boxes, encodings=Names([None] * 8))
        sizes.append(len(pickle.dumps(tracker)))
    assert tracker.tracks().ids.max() > 80 and sizes[360] < 1.05 * sizes[90]


def test_another_sensor_steers_an_undetected_track():
    tracker, pose = Tracker(), yaw_pose(np.array([100, 50, 0]), 1.0)
    for number in range(5):
        tracker.update(number / 2, boxes_at([5 * number, 0]), world_from_sensor=pose)
    tracker.update(4, NOTHING, world_from_sensor=pose)
    tracker.measure([0], [[0, 3]], [np.diag([1e8, 1e-4])])
    tracks = tracker.tracks()
    assert tracks.boxes[0, :2] == pytest.approx([40, 3], abs=0.5) and tracks.unseen_s == [2]
    assert 0 < wrap_angle(tracks.boxes[0, 6]) < 0.5
    for ids, scale, message in (
        ([1], 1, "not alive"),
        ([0], np.nan, "NaN"),
        ([0], -1, "positive"),
        ([], 1, "0 ids"),
    ):
        with pytest.raises(InputError, match=message):
            tracker.measure(ids, [[0, 0]], [scale * np.eye(2)])
    np.testing.assert_array_equal(tracker.tracks().boxes, tracks.boxes)


def test_a_detectors_tensors_serve_as_they_are():
    tracker, boxes = Tracker(), torch.tensor(boxes_at([[0, 0], [0, 9]]))
    for time_s in torch.arange(3) / 10:
        ids = tracker.update(time_s, boxes, torch.tensor([4, 7]), scores=torch.ones(2))
    assert ids.tolist() == [0, 1] and tracker.tracks().categories == [4, 7]


def test_a_checkpoints_path_is_no_matcher():
    with pytest.raises(InputError, match=r"Matcher\.load"):
        Tracker("run/last.ckpt")


def test_extreme_settings_do_not_overflow():
    settings = TrackerSettings(match_bonus=1000, views=10**12)
    assert meeting(Tracker(Oracle(), moving_sensor=True, settings=settings), ["ann", "bob"]) == [0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timestamp_s": 0}, "does not follow"),
        ({"timestamp_s": np.nan}, "does not follow"),
        ({"timestamp_s": np.datetime64(1, "s")}, "Give seconds"),
        ({"boxes": boxes_at([[0, 0]] * 2, size=(4000, 2000, 1500))}, "in metres"),
        ({"boxes": boxes_at([0, 0], yaw=90)}, "in radians"),
        ({"boxes": boxes_at([[1e38, 0]] * 2)}, "from the origin"),
        ({"boxes": boxes_at([[0, 0]] * 3), "categories": "car"}, "3 boxes and 1 categories"),
        ({"categories": np.array([np.nan])}, "category is nan"),
        ({"scores": ["high"]}, "not an array"),
        ({"world_from_sensor": np.eye(4)}, "all or none"),
        ({"boxes": NOTHING, "world_from_sensor": np.diag([1, -1, 1, 1])}, "not a rigid"),
        ({"boxes": np.ones((1, 6))}, "has the shape"),
        ({"boxes": "car"}, "not an array"),
        ({"boxes": boxes_at([[np.nan, 0]] * 2)}, "finite values"),
        ({"boxes": boxes_at([[0, 0]] * 2, size=(4, 0, 1))}, "sizes above 0"),
        ({"categories": ["a", "b"]}, "1 boxes and 2 categories"),
        ({"scores": [7.5]}, "from 0 to 1"),
        ({"encodings": Names("a")}, "or neither"),
        ({"boxes": NOTHING, "world_from_sensor": np.diag([2, 2, 2, 1])}, "not a rigid"),
    ],
)
def test_a_bad_frame_is_refused_and_changes_nothing(change, message):
    tracker = Tracker()
    tracker.update(0, boxes_at([0, 0]))
    before = pickle.dumps(tracker)
    with pytest.raises(InputError, match=message):
        tracker.update(**{"timestamp_s": 1, "boxes": boxes_at([0, 0])} | change)
    assert pickle.dumps(tracker) == before


def test_motion_alone_needs_no_torch():
    code = "import sys, reid_lightning.tracking.tables; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("step_s", [0.1, 0.5])
def test_a_car_that_waits_pulls_away_turns_and_brakes_is_one_track(step_s):
    times_s = np.arange(0, 30, 0.1)
    speeds_mps = np.interp(times_s, [15, 18, 25, 27], [0, 9, 9, 0])
    yaws_rad = np.interp(times_s, [20, 23], [0, np.pi / 2])
    places, tracker = np.cumsum(0.1 * speeds_mps * np.exp(1j * yaws_rad)), Tracker()
    for i in range(0, len(times_s), round(10 * step_s)):
        assert tracker.update(times_s[i], boxes_at([places[i].real, places[i].imag], yaws_rad[i])) == [0]


@pytest.mark.parametrize(("start", "step"), [(1_700_000_000 * 10**9, 10**8), (1.7e12, 100), (0, 100)])
def test_times_in_a_finer_unit_are_refused(start, step):
    tracker = Tracker()
    with pytest.raises(InputError, match="seconds"):
        for number in range(11):
            tracker.update(start + number * step, boxes_at([10, 0]))


def test_long_pauses_are_fine_once_the_clock_has_shown_seconds():
    tracker = Tracker()
    ids = [tracker.update(time_s, boxes_at([10, 0]))[0] for time_s in (0, 0.1, *range(60, 1200, 60))]
    assert ids == [0, *range(20)]


def test_a_slow_start_does_not_lock_the_tracker():
    tracker = Tracker()
    for time_s in range(0, 600, 30):
        tracker.update(time_s, [])
    for time_s in range(600, 900, 30):
        tracker.update(time_s, boxes_at([10, 0]))
    with pytest.raises(InputError, match="seconds"):
        tracker.update(900, boxes_at([10, 0]))
    assert tracker.update(900.1, boxes_at([10, 0])) == tracker.update(900.2, boxes_at([10, 0]))
