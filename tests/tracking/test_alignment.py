import re
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from benchmarks.heiv_scans import pose, steps
from data_modules.errors import InputError
from data_modules.geometry import crop_boxes
from data_modules.simulator import SimulatorSource
from data_modules.sources.kitti import KittiSource
from reid_lightning import Matcher, models
from reid_lightning.tracking import RigidMotion, Shape, ShapeMemory, Tracker, align_track, align_views
from tests.reference.heiv import setup
from tests.reference.toys import disturb_norms

SIZE_M = np.array([4.4, 1.8, 1.5])


def car(rng, count=600):
    """Fresh points with intensity, on a body with a cabin towards its rear."""
    points = rng.uniform(-0.5, 0.5, (count, 3))
    face = rng.integers(3, size=count)
    points[np.arange(count), face] = np.where(face == 2, 0.5, rng.choice([-0.5, 0.5], count))
    cabin = rng.random((count, 1)) < 0.3
    points = np.where(cabin, points * [2, 1.5, 0.6] + [-0.8, 0, 0.4], points * [4.4, 1.8, 0.8] - [0, 0, 0.3])
    return np.column_stack([points, rng.random(count)])


def drive(rng, count=6):
    """Crops of a turning car by disturbed boxes, those boxes, and the true ones."""
    true_boxes = np.array([[30 + 3 * k, 10 + k * k / 4, 0, *SIZE_M, 2.8 + 0.1 * k] for k in range(count)])
    boxes = true_boxes + rng.normal(0, [0.12, 0.12, 0.04, 0, 0, 0, 0.04], (count, 7))
    boxes[[0, 3], 6] += np.pi
    crops = []
    for box, true_box in zip(boxes, true_boxes, strict=True):
        points = car(rng)
        points[:, :3] = pose(true_box).apply(points[:, :3])
        crops += crop_boxes(points, box[None] * [1, 1, 1, 2, 2, 2, 1])
    return crops, boxes, true_boxes


def test_views_with_no_point_in_common_are_aligned():
    rng, truth = np.random.default_rng(0), RigidMotion.from_yaw(0.08, [0.25, -0.15, 0.06])
    source, target = car(rng), car(rng)[:, :3]
    found = align_views(source[source[:, 1] < 0.5], truth.apply(target[target[:, 0] < 1]), SIZE_M)
    assert (np.abs(found.motion.minus(truth, np.zeros(3))) < [1e-12, 1e-12, 0.015, 0.05, 0.03, 0.02]).all()
    assert found.region().contains(truth) and not found.region().contains(RigidMotion.from_yaw())


@pytest.mark.parametrize("fill", [0, np.nan])
def test_padding_leaves_an_alignment_unchanged(fill):
    clouds = car(np.random.default_rng(0)), car(np.random.default_rng(1))
    padded = [np.pad(cloud, ((0, 200), (0, 0)), constant_values=fill) for cloud in clouds]
    expected = align_views(*clouds, SIZE_M).motion.translation_m
    np.testing.assert_array_equal(align_views(*padded, SIZE_M).motion.translation_m, expected)


def test_a_flat_side_leaves_the_slide_along_it_uncertain_in_any_frame():
    rng = np.random.default_rng(0)
    walls = [rng.uniform([-2, 0.9, -0.7], [2, 0.9, 0.7], (80, 3)) for _ in range(2)]
    for yaw_rad, (along, across) in ((0, (0, 1)), (np.pi / 2, (1, 0))):
        (step,) = align_track(walls, [[5, 5, 0, *SIZE_M, yaw_rad]] * 2).steps
        widths_m = step.region(part="translation").half_widths
        assert widths_m[along] > 3 * widths_m[across]


def test_a_track_gives_the_true_motion_and_a_sharp_shape_despite_flipped_boxes():
    rng = np.random.default_rng(1)
    crops, boxes, true_boxes = drive(rng)
    found = align_track(crops, boxes)
    for step, before, after in zip(found.steps, true_boxes, true_boxes[1:], strict=False):
        error = step.motion.minus(pose(after) @ pose(before).inverse(), before[:3])
        assert abs(error[2]) < 0.02 and np.linalg.norm(error[3:]) < 0.05
    np.testing.assert_array_equal(found.shape[:, 3], np.concatenate(crops)[:, 3])
    surface = car(rng, 40_000)[:, :3]
    offset = align_views(found.shape, surface, SIZE_M).motion
    assert np.linalg.norm(offset.translation_m) < 0.12
    assert KDTree(surface).query(offset.apply(found.shape[:, :3]))[0].mean() < 0.025


def test_the_shape_lies_in_the_mean_box_frame_and_forgets_old_views():
    points, shape = car(np.random.default_rng(0), 200), Shape(views=3)
    for shift_m in (0.1, 0.0, -0.04):
        shape.add(points + np.array([0, shift_m, 0, 0]), [0, 0, 0, *SIZE_M, 0])
    np.testing.assert_allclose(shape.points - np.tile(points, (3, 1)), [[0, 0.02, 0, 0]] * 600, atol=0.005)
    shape.add(points[:50], [0, 0, 0, *SIZE_M, 0])
    assert [len(view) for view in shape.views] == [200, 200, 50]


def test_a_track_falls_back_on_its_boxes_where_points_say_nothing():
    rng = np.random.default_rng(0)
    clouds = [[], car(rng), car(rng, 2), np.outer(np.arange(9), [0.2, 0, 0, 0]), np.zeros((5, 4))]
    found = align_track(clouds, [[k, 0, 0, *SIZE_M, 0] for k in range(5)])
    assert len(found.shape) == 610  # points at exactly the origin are padding
    for step in found.steps:
        assert step.matches is None and step.region().half_widths[1] > 0.5
        np.testing.assert_allclose(step.motion.translation_m, [1, 0, 0])


def test_flat_repeated_and_exactly_equal_views_give_finite_results():
    rng = np.random.default_rng(0)
    for trial in range(200):
        views = rng.normal(size=(2, rng.integers(25), 3)) * rng.choice([0, 0.1, 1], (2, 1, 3)) + rng.normal(
            size=3
        )
        views = views.round(rng.choice([0, 1, 5]))[[0, trial % 2]]
        (step,) = align_track(views, [BOX] * 2).steps
        assert np.isfinite([*step.motion.translation_m, *step.region().half_widths]).all()


def judge(scenes, stride):
    """The aligned steps' mean error over that of the boxes, and how often their regions cover."""
    covered, errors_m = [], []
    for frames in scenes:
        for crops, boxes, true_boxes in steps(list(frames), stride):
            (step,) = align_track(crops, boxes).steps
            truth = pose(true_boxes[1]) @ pose(true_boxes[0]).inverse()
            covered.append(step.region().contains(truth))
            guesses_m = np.array([boxes[1, :3], step.motion.apply(boxes[0, :3])])
            errors_m.append(np.linalg.norm(guesses_m - truth.apply(boxes[0, :3]), axis=1))
    boxes_m, aligned_m = np.mean(errors_m, 0)
    return aligned_m / boxes_m, np.mean(covered)


def test_on_simulated_scans_it_beats_the_boxes_and_its_regions_cover():
    source = SimulatorSource(cameras=False, frames_per_scene=6)
    ratio, coverage = judge(map(source.frames, source.scenes()["val"][:2]), 1)
    assert ratio < 0.7 and 0.9 < coverage < 0.99


def test_on_real_scans_it_beats_a_real_detector(real_data):
    root = real_data / "kitti-tracking"
    assert judge([islice(KittiSource(root, root / "detections").frames("0000"), 90, 130)], 5)[0] < 0.9


@pytest.fixture(scope="module")
def matcher():
    torch.manual_seed(0)
    encoder = models.FastEncoder()
    return Matcher(disturb_norms(models.Network(encoder, models.SymmetricMLP(encoder.dim))))


def test_the_tracker_matches_against_shapes_of_spaced_views_and_forgets_them(matcher):
    rng, usual, shaped = np.random.default_rng(0), Tracker(matcher), Tracker(matcher)
    shaped.memory = memory = ShapeMemory(matcher, shaped.settings, share=0.25)
    boxes = np.array([[0, y_m, 0, *SIZE_M, 0] for y_m in (0, 20, 40)])
    for frame in range(5):
        crops = [car(rng, 100 + frame), car(rng, 30) * [0.5, 0.5, 1, 1], np.empty((0, 4))]
        order = np.roll([0, 1, 2], frame)
        clouds = [crops[k] for k in order]
        for tracker in (usual, shaped):
            tracker.update(
                frame * shaped.settings.view_spacing_s / 2, boxes[order], encodings=matcher.encode(clouds)
            )
        memory.add_clouds(clouds, boxes[order])
    assert [len(view) for view in memory.shapes[0].views] == [100, 102, 104] and set(memory.shapes) == {0, 1}

    alone = Tracker(matcher)  # has seen each shape as its only view
    alone.update(0, boxes, encodings=matcher.encode([memory.shapes[0].points, memory.shapes[1].points, []]))
    asked = np.arange(3), matcher.encode([car(rng)]), np.zeros(3, int)
    views, shapes = usual.memory.evidence(*asked), alone.memory.evidence(*asked)
    assert np.abs(views - shapes)[:2].min() > 1e-4
    np.testing.assert_allclose(memory.evidence(*asked), 0.75 * views + 0.25 * shapes, atol=1e-6)

    with pytest.raises(InputError, match="had 3 boxes, not 1"):
        memory.add_clouds(crops[:1], boxes[:1])
    shaped.update(1000, boxes[:1], encodings=matcher.encode(crops[:1]))
    assert not memory.shapes


def test_a_track_with_no_shape_yet_has_no_opinion(matcher):
    memory, empty = ShapeMemory(matcher, Tracker().settings), matcher.encode([np.empty((0, 4))])
    first = np.array([0])
    memory.add(first, empty, 0, first)
    memory.add_clouds([np.empty((0, 4))], [BOX])
    assert memory.evidence(first, empty, first) == [0]


def test_the_manual_runs(matcher):
    rng = np.random.default_rng(0)
    (crops, boxes, _), matches = drive(rng), setup("LiDAR scene").draw(rng)
    frames = [(k / 2, boxes[k : k + 1], crops[k : k + 1]) for k in range(len(crops))]
    names = {"before": matches.source_m, "after": matches.target_m, "matcher": matcher}
    names |= {"crops": crops, "boxes": boxes, "frames": frames}
    page = Path(__file__).parents[2] / "docs" / "alignment.md"
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)), names)
    assert names["travel_m"] == pytest.approx([3, 0.25, 0], abs=0.1) and len(names["points"])


CAR, BOX = car(np.random.default_rng(0), 50), [0, 0, 0, *SIZE_M, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: align_views(CAR[:2], CAR, SIZE_M), "Too few source points"),
        (lambda: align_views(CAR, CAR * [1, 0, 0, 1], SIZE_M), "target points are collinear"),
        (lambda: align_views(CAR + 100, CAR, SIZE_M), "box frame"),
        (lambda: align_views(CAR, CAR, [4, 0, 1]), "above 0"),
        (lambda: align_track([], []), "no views"),
        (lambda: align_track([CAR, CAR], [BOX]), "one box for each view"),
        (lambda: align_track([CAR], [np.zeros(7)]), "above 0"),
        (
            lambda: align_track([CAR, CAR * [1, np.nan, 1, 1]], [BOX] * 2),
            "view 1 points hold a NaN",
        ),
        (lambda: align_track([CAR, CAR[:, :3]], [BOX] * 2), "intensity"),
        (lambda: Shape(0), "at least 1"),
    ],
)
def test_degenerate_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
