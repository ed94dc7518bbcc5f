import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from data_modules import geometry

seeds = st.integers(0, 2**32 - 1)


def random_boxes(rng, count, spread_m=4.0):
    centres = rng.uniform(-1, 1, (count, 3)) * [spread_m, spread_m, 1]
    return np.hstack([centres, rng.uniform(0.3, 6, (count, 3)), rng.uniform(-7, 7, (count, 1))])


@given(seeds, st.sampled_from([3.0, 300.0]))
def test_crops_equal_the_devkits(seed, spread_m):
    reference = pytest.importorskip("tests.reference.cropping", exc_type=ImportError)
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, 30, spread_m)
    boxes[0, 3] = 400  # longer than the grid
    points = np.hstack(
        [boxes[rng.integers(30, size=900), :3] + rng.normal(0, 1.5, (900, 3)), rng.random((900, 1))]
    )
    points = points.astype(np.float32)
    expected = reference.crop_with_devkit(points, reference.devkit_boxes(boxes))
    for crop, wanted in zip(geometry.crop_boxes(points, boxes), expected, strict=True):
        np.testing.assert_allclose(crop, wanted, atol=1e-4)


def test_the_box_frame_points_forward_and_faces_are_outside():
    north = [[10, 0, 1, 4, 2, 2, np.pi / 2]]
    (crop,) = geometry.crop_boxes(np.array([[9.5, 1.5, 1.5], [10, 0, 2], [11.5, 0, 1]]), north)
    np.testing.assert_allclose(crop, [[1.5, 0.5, 0.5]], atol=1e-6)


def test_cropping_survives_empty_and_wild_input():
    box = [0, 0, 0, 2, 2, 2, 0]
    points = np.array(
        [[np.nan, 0, 0], [0, 0, np.nan], [np.inf, 0, 0], [1e30, 0, 0], [128, 0, 0], [0.5, 0, 0]]
    )
    crops = geometry.crop_boxes(points, [box, [np.nan] * 7, [1e300, *box[1:]], *[box] * 9])
    assert [len(crop) for crop in crops] == [1, 0, 0] + [1] * 9
    assert geometry.crop_boxes(points, []) == []
    assert geometry.crop_boxes(np.empty((0, 4)), [box])[0].shape == (0, 4)
    with pytest.raises(ValueError, match=r"\(K, 7\)"):
        geometry.crop_boxes(points, [box[:6]])


def test_world_coordinates_keep_their_precision():
    (crop,) = geometry.crop_boxes(np.array([[5e6 + 0.123, 0, 0]]), [[5e6, 0, 0, 1, 1, 1, 0]])
    assert crop[0, 0] == pytest.approx(0.123, abs=1e-6)


def test_a_cylinder_has_any_height_and_ct3ds_radius():
    radius = 1.2 * 2.5
    points = np.array([[0, 0.99 * radius, 50], [0.72 * radius, 0.72 * radius, 0], [1.01 * radius, 0, 0]])
    (crop,) = geometry.crop_cylinders(points, [[0, 0, 0, 4, 3, 1, 0]])
    np.testing.assert_allclose(crop, points[:1], rtol=1e-6)


@given(seeds)
def test_rotated_overlaps_equal_shapelys(seed):
    shapely = pytest.importorskip("shapely")
    rng = np.random.default_rng(seed)
    a = random_boxes(rng, 5)
    b = np.vstack([random_boxes(rng, 4), a[:1], a[1:2] + np.array([0, 0, 0, 0, 0, 0, np.pi])])

    def footprint(box):
        flat = shapely.box(-box[3] / 2, -box[4] / 2, box[3] / 2, box[4] / 2)
        return shapely.affinity.translate(shapely.affinity.rotate(flat, box[6], use_radians=True), *box[:2])

    bev, volume = geometry.bev_iou(a, b), geometry.iou_3d(a, b)
    for (i, j), value in np.ndenumerate(bev):
        p, q = a[i], b[j]
        area = footprint(p).intersection(footprint(q), grid_size=1e-9).area
        height = max(0, min(p[2] + p[5] / 2, q[2] + q[5] / 2) - max(p[2] - p[5] / 2, q[2] - q[5] / 2))
        assert value == pytest.approx(area / (p[3] * p[4] + q[3] * q[4] - area), abs=1e-6)
        shared = area * height
        assert volume[i, j] == pytest.approx(shared / (p[3:6].prod() + q[3:6].prod() - shared), abs=1e-6)


def test_the_snapped_overlap_ignores_height_and_small_turns():
    car = [[0, 0, 0, 4, 2, 1, 0]]
    others = [
        [0, 0, 9, 4, 2, 1, 0.7],
        [0, 0, 0, 4, 2, 1, -0.9],
        [2, 0, 0, 4, 2, 1, np.pi],
        [4, 0, 0, 4, 2, 1, 0],
    ]
    np.testing.assert_allclose(geometry.snapped_bev_iou(car, others), [[1, 1 / 3, 1 / 3, 0]])


@pytest.mark.parametrize("overlap", [geometry.snapped_bev_iou, geometry.bev_iou, geometry.iou_3d])
def test_overlaps_of_nothing(overlap):
    assert overlap([], np.ones((2, 7))).shape == (0, 2)
    assert overlap(np.zeros((1, 7)), np.zeros((1, 7))) == 0


@given(seeds)
def test_boxes_move_with_their_corners(seed):
    rng = np.random.default_rng(seed)
    boxes, pose = random_boxes(rng, 3), geometry.yaw_pose(rng.normal(0, 50, 3), rng.uniform(-4, 4))
    moved = geometry.box_corners(geometry.transform_boxes(pose, boxes))
    np.testing.assert_allclose(moved, geometry.transform_points(pose, geometry.box_corners(boxes)), atol=1e-9)
    edges = np.linalg.norm(np.diff(moved[0, geometry.BOX_EDGES], axis=1), axis=-1)
    np.testing.assert_allclose(np.sort(edges.ravel()), np.sort(np.repeat(boxes[0, 3:6], 4)))
    tilted = geometry.rigid(Rotation.from_rotvec(rng.normal(size=3)).as_matrix(), rng.normal(size=3))
    np.testing.assert_allclose(geometry.invert(tilted), np.linalg.inv(tilted), atol=1e-9)
