import itertools

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from data_modules.camera_crops import project_boxes
from data_modules.errors import InputError
from data_modules.geometry import bev_iou, crop_boxes, transform_boxes, transform_points, wrap_angle
from data_modules.images import read_image
from data_modules.simulator import SimulatorSource, simulate, smoke_data
from data_modules.simulator.parts import BALL, SHARP, Material, Model
from data_modules.simulator.raycast import GROUND, Rays, Stage
from data_modules.simulator.sensors import Lidar, cameras
from data_modules.simulator.street import Snapshot
from data_modules.store import check_disjoint, open_table
from reid_lightning.cli import run

SCENE = "sim0-train-0000"


def staged(*solids):
    """Each solid is (x, y, yaw, size, rounding), red, and centred at the sensor's height of 2 m."""
    parts, boxes = [], []
    for x, y, yaw, size, rounding in solids:
        (model := Model()).add(Material(0.5, (1, 0, 0)), (0, 0, 2), size, rounding)
        parts.append(model.finish()[0])
        boxes.append([x, y, 2, *size, yaw])
    count = np.arange(len(solids))
    snapshot = Snapshot(
        np.eye(4), count, [], np.array(boxes, float), 0.0 * count, np.concatenate(parts), count
    )
    return snapshot, Stage(snapshot, 2.0)


def test_rays_meet_a_ball_and_the_ground_where_geometry_says():
    _, stage = staged((-10, 0, 0.4, (2, 2, 2), BALL))  # astride the seam of the turn
    azimuths, slopes = np.linspace(-np.pi, np.pi, 720, endpoint=False), np.linspace(-0.15, 0.15, 41)
    hits = stage.cast(Rays(azimuths, np.ones(720), slopes), np.ones((720, 41), np.float32))
    stretch = np.hypot(1, slopes)
    closest = -10 * np.cos(azimuths)[:, None] / stretch
    inside = np.where(closest > 0, closest**2 - 99, -1)
    ball = inside > 0
    np.testing.assert_array_equal(hits.part == 0, ball)
    np.testing.assert_allclose(
        (hits.distance_m * stretch)[ball], closest[ball] - inside[ball] ** 0.5, rtol=1e-5
    )
    np.testing.assert_allclose(hits.facing[ball], inside[ball] ** 0.5, atol=1e-4)
    assert (hits.part[360, 0], hits.distance_m[360, 0]) == (GROUND, pytest.approx(2 / 0.15))


def test_a_wall_hides_half_of_what_is_behind_it():
    snapshot, stage = staged((20, 0, 0, (1, 4, 1), SHARP), (10, 2, 0, (0.1, 4, 3), SHARP))
    rng = np.random.default_rng(0)
    scan = Lidar(64, rng).scan(snapshot, stage, rng)
    np.testing.assert_allclose(scan.visibility, [0.5, 1], atol=0.03)


def test_pictures_agree_with_the_cameras_calibration():
    snapshot, stage = staged((-3, 9, 0.5, (4, 2, 1), SHARP))
    left = cameras(snapshot, stage, 2.0, np.random.default_rng(0))[1]
    rows, columns = np.nonzero(left.load_image()[..., 1] == 0)
    drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(drawn, project_boxes(left, snapshot.boxes)[0], atol=1)


@pytest.fixture(scope="module")
def drive():
    return list(SimulatorSource(frames_per_scene=12, crowding=2, cameras=False).frames(SCENE))


def test_poses_hold_parked_cars_still_while_the_ego_vehicle_drives_and_turns(drive):
    first, last = drive[0], drive[4]
    assert np.linalg.norm(first.world_from_ego[:2, 3] - last.world_from_ego[:2, 3]) > 2
    assert not np.allclose(first.world_from_ego[:2, :2], drive[-1].world_from_ego[:2, :2], atol=0.005)
    a, b = (
        dict(zip(f.truth.track_ids, transform_boxes(f.world_from_ego, f.truth.boxes), strict=True))
        for f in (first, last)
    )
    steps = {name: b[name][:2] - a[name][:2] for name in a.keys() & b.keys() if name.startswith("car")}
    moving = [name for name, step in steps.items() if np.linalg.norm(step) > 1e-6]
    assert 3 <= len(moving) <= len(steps) - 3
    assert all(abs(wrap_angle(np.arctan2(*steps[name][::-1]) - a[name][6])) < 0.3 for name in moving)


def test_true_boxes_hold_their_objects_and_cars_do_not_collide(drive):
    for frame in drive[::4]:
        boxes = frame.truth.boxes[np.array(frame.truth.categories) == "car"]
        assert np.triu(bev_iou(boxes, boxes), 1).max() < 0.02
        raised = frame.points[frame.points[:, 2] > 0.15]
        tight, loose = (
            sum(map(len, crop_boxes(raised, boxes + m * np.eye(7)[3:6].sum(0)))) for m in (0, 0.3)
        )
        assert tight > 0.97 * loose > 1000


def test_a_scene_depends_on_its_name_alone(drive):
    other = SimulatorSource(train_scenes=1, frames_per_scene=12, crowding=2, detector=False)
    again = next(other.frames(SCENE))
    np.testing.assert_array_equal(again.points, drive[0].points)
    assert again.detections is None
    assert len(next(other.frames("sim1-train-0000")).points) != len(again.points)


@pytest.mark.parametrize("beams", [32, 64])
def test_the_lidar_has_its_beams(beams):
    frame = next(SimulatorSource(beams=beams, frames_per_scene=1).frames(SCENE))
    x, y, z = transform_points(frame.cameras[0].camera_from_ego, frame.points)[:, :3].T
    slopes = np.sort(y / np.hypot(x, z))
    assert (np.diff(slopes) > 1e-3).sum() + 1 == beams


def test_identity_shows_in_colour_and_more_in_dense_crops_than_in_sparse(tmp_path):
    table = open_table(simulate(tmp_path, train_scenes=5, val_scenes=0, workers=1) / "train")
    is_car = (table.category == table.category_names.index("car")) & (table.identity >= 0)

    def auroc(low, high, describe):
        rows = np.flatnonzero(is_car & (table.point_counts >= low) & (table.point_counts < high))
        features = np.array([describe(row) for row in rows])
        a, b = np.array(list(itertools.combinations(range(len(rows)), 2))).T
        distance = (np.abs(features[a] - features[b]) / features.std(axis=0)).sum(axis=1)
        same = table.identity[rows[a]] == table.identity[rows[b]]
        return mannwhitneyu(distance[~same], distance[same]).statistic / same.sum() / (~same).sum()

    def outline(row):
        points = table.clouds["points"][row]
        return [*np.abs(points[:, :3]).max(axis=0), np.median(points[:, 3])]

    def colour(row):
        middle = np.asarray(read_image(table, row).resize((12, 12)))[5:9, 2:10]
        return np.median(middle, axis=(0, 1))

    assert auroc(128, 10**6, outline) > max(auroc(2, 16, outline) + 0.1, 0.8)
    assert auroc(128, 10**6, colour) > 0.8


def test_the_smoke_set_has_everything():
    train, val = (open_table(smoke_data() / split) for split in ("train", "val"))
    check_disjoint(train, val)
    for table in (train, val):
        assert table.simulated and table.has_image.all() and len(table.track_ids) >= 24
        assert (table.identity < 0).any() and "true_box" in table.columns
        assert table.clouds["context"].counts.max() == 256
        assert (table.clouds["shape"].counts > 0).sum() > 0.9 * len(table.track_ids)


def test_the_command_passes_its_options_on(tmp_path, capsys):
    options = "--train-scenes 1 --val-scenes 0 --frames-per-scene 2 --rate-hz 10 --no-detector --no-images"
    run(["simulate", "--out", str(tmp_path), *options.split()])
    assert "simulated observations" in capsys.readouterr().out
    table = open_table(tmp_path / "train")
    assert set(table.numbers("timestamp_s")) == {0, 0.1}
    assert table.identity.min() == 0 and table.images is None


@pytest.mark.parametrize("bad", [{"beams": 16}, {"crowding": float("nan")}, {"frames_per_scene": 9999}])
def test_bad_options_are_refused(bad):
    with pytest.raises(InputError):
        SimulatorSource(**bad)
