import io
import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_modules.camera_crops import crop_images, encode_jpeg, project_boxes
from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings, extract_scene, match
from data_modules.frames import Boxes, Camera, Frame
from data_modules.geometry import invert, rigid, snapped_bev_iou, yaw_pose


def cars(*places, size=(4, 2, 2), yaw=0.0):
    return np.array([[x, y, 0, *size, yaw] for x, y in places], float).reshape(-1, 7)


def camera(yaw=0.0, image=None, distortion=None):
    forward = rigid(np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]), np.zeros(3))
    intrinsics = np.array([[500, 0, 400], [0, 500, 300], [0, 0, 1.0]])
    return Camera("c", 800, 600, intrinsics, forward @ invert(yaw_pose(np.zeros(3), yaw)), image, distortion)


def plain(rgb):
    return lambda: np.full((600, 800, 3), rgb, np.uint8)


FRAME = Frame(
    "f0",
    1.5,
    np.array([[10.5, 0.5, 0.2, 0.7], [10, 0, -0.99, 0.1], [12.5, 0, 5, 0.3], [-30, 0, 0, 0.2]], np.float32),
    Boxes(
        cars((10, 0), (20, 9), (0, 20)), ["car", "car", "sign"], ["a", "b", "s"], None, np.array([0.5, 1, 1])
    ),
    # A duplicate, the true positive, a false positive, a wrong class, one on an ignored box, a weak one.
    Boxes(
        cars((11.5, 0), (10.2, 0), (-30, 0), (20, 9), (0, 20), (50, 50)),
        ["car", "car", "car", "bus", "car", "car"],
        scores=np.array([0.9, 0.8, 0.7, 0.6, 0.5, 0.01]),
    ),
    ignored_categories=frozenset({"sign"}),
)


def extract(*frames, refine=None, **settings):
    return extract_scene("s", frames, ExtractionSettings(**settings), refine)


def test_true_and_false_positives_are_kept_and_the_rest_discarded():
    rows = extract(FRAME)
    assert rows["track_id"] == ["a", None]
    assert (rows["score"], rows["visibility"], rows["range_m"]) == ([0.8, 0.7], [0.5, None], [10.2, 30])
    np.testing.assert_allclose(rows["points"][0], [[0.3, 0.5, 0.2, 0.7], [-0.2, 0, -0.99, 0.1]], atol=1e-6)


def test_without_a_detector_true_boxes_are_cropped_even_if_empty():
    rows = extract(replace(FRAME, detections=None))
    assert rows["track_id"] == ["a", "b"]
    assert [len(crop) for crop in rows["points"]] == [2, 0]


@given(st.integers(0, 2**32 - 1))
def test_matching_has_the_largest_total_overlap(seed):
    rng = np.random.default_rng(seed)
    found, true = (Boxes(cars(*rng.uniform(0, 5, (4, 2))), list(rng.choice(["a", "b"], 4))) for _ in "12")
    overlap = snapped_bev_iou(found.boxes, true.boxes)
    best = max(
        sum(overlap[i, j] for i, j in enumerate(order) if found.categories[i] == true.categories[j])
        for order in itertools.permutations(range(4))
    )
    matches = match(found, true, ExtractionSettings(min_iou=0))
    targets = matches.target[matches.matched]
    assert len(set(targets)) == len(targets)
    assert overlap[matches.matched, targets].sum() == pytest.approx(best)


def test_the_overlap_rule_decides_for_boxes_side_by_side_on_a_diagonal():
    truth = Boxes(cars((0, 0), size=(6, 1.5, 2), yaw=0.7), ["car"], ["a"])
    frame = replace(FRAME, truth=truth, detections=Boxes(cars((3, 0), size=(6, 1.5, 2), yaw=0.7), ["car"]))
    assert [extract(frame, overlap=rule)["track_id"] for rule in ("snapped", "bev")] == [["a"], [None]]


def test_context_keeps_poor_detections_with_their_true_box_in_the_world():
    posed = replace(FRAME, world_from_ego=yaw_pose(np.array([100, 0, 0]), np.pi / 2))
    rows = extract(posed, context=True)
    assert rows["track_id"] == [None, "a", None]
    np.testing.assert_allclose(rows["true_box"][:2], [[100, 10, 0, 4, 2, 2, np.pi / 2]] * 2)
    assert rows["true_box"][2] is None
    np.testing.assert_allclose(rows["box"][1][:2], [100, 10.2])
    np.testing.assert_allclose(rows["context"][1][2], [2.3, 0, 5, 0.3], atol=1e-6)
    capped = extract(posed, context=True, context_points=2, max_points=1)
    assert (len(capped["context"][1]), len(capped["points"][1])) == (2, 1)


def test_unlabelled_frames_never_give_false_positives():
    unlabelled = replace(FRAME, key="f1", truth=None)
    rows = extract(unlabelled, shapes=True)
    assert "track_id" not in rows
    assert len(rows["box"]) == 5
    assert extract(FRAME, unlabelled)["frame"] == ["f0", "f0"]
    assert "track_id" not in extract(replace(FRAME, truth=replace(FRAME.truth, track_ids=None)))


def test_waymo_eval_filters():
    frames = [replace(FRAME, cameras=(camera(image=plain(9)),)), replace(FRAME, key="unseen")]
    assert extract(*frames, min_points=2)["frame"] == ["f0", "unseen"]
    assert extract(*frames, min_points=2, require_image=True)["frame"] == ["f0"]
    assert "image" not in extract(*frames, images=False)


def test_a_dense_shape_pools_true_boxes_and_mirrors_them_on_one_row():
    later = replace(FRAME, points=np.array([[9, -0.25, 0.5, 0]], np.float32))
    first, *others = extract(FRAME, later, shapes=True)["shape"]
    assert others == [None] * 3
    expected = [[-1, -0.25, 0.5], [-1, 0.25, 0.5], [0.5, -0.5, 0.2], [0.5, 0.5, 0.2]]  # no road point
    np.testing.assert_allclose(sorted(first.tolist()), expected, atol=1e-6)


def test_boxes_are_refined_before_they_are_matched():
    def refine(points, boxes):
        return cars((20, 9))

    lone = replace(FRAME, detections=Boxes(cars((-30, 0)), ["car"]))
    assert extract(lone, refine=refine)["track_id"] == ["b"]
    with pytest.raises(InputError, match="--detections"):
        extract(replace(FRAME, detections=None), refine=refine)


@pytest.mark.parametrize("invalid_box", [[0, 9, 0, 4, 2, 0, 0], [np.nan, 0, 0, 4, 2, 2, 0]])
def test_an_isolated_invalid_box_is_skipped_and_counted(invalid_box, caplog):
    truth, detections = FRAME.truth, FRAME.detections
    frame = replace(
        FRAME,
        truth=Boxes(
            np.vstack([invalid_box, truth.boxes]),
            ["car", *truth.categories],
            ["x", *truth.track_ids],
            visibility=np.r_[0, truth.visibility],
        ),
        detections=Boxes(
            np.vstack([invalid_box, detections.boxes]),
            ["car", *detections.categories],
            scores=np.r_[1, detections.scores],
        ),
    )
    np.testing.assert_equal(extract(frame), extract(FRAME))
    assert "1 of 4 true boxes" in caplog.text and "1 of 7 detected boxes" in caplog.text


def test_mostly_invalid_boxes_name_their_frame():
    with pytest.raises(InputError, match="Frame f0"):
        extract(replace(FRAME, detections=Boxes(cars((np.nan, 0)), ["car"])))


@pytest.mark.parametrize(
    "bad",
    [{"overlap": "x"}, {"max_points": 0}, {"min_score": np.nan}, {"require_image": True, "images": False}],
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        ExtractionSettings(**bad)


def test_projection_clips_at_the_near_plane():
    ahead, straddling, behind = project_boxes(camera(), cars((12, 0), (1, -3), (-9, 0)))
    np.testing.assert_allclose(ahead, [350, 250, 450, 350])
    # Its rear corners, if projected, would land on the left of the picture.
    np.testing.assert_allclose(straddling, [400 + 500 * 2 / 3, 0, 800, 600])
    assert behind[0] == behind[2]


def test_distortion_equals_opencvs_and_does_not_fold_back():
    cv2 = pytest.importorskip("cv2")
    lens = camera(distortion=np.array([0.04, -0.33, 0.002, -0.001, 0.01]))
    corners = np.array(list(itertools.product((2, 4), (-1, 1), (8, 12))), float)
    pixels = cv2.projectPoints(corners, np.zeros(3), np.zeros(3), lens.intrinsics, lens.distortion)[0][:, 0]
    seen, aside = project_boxes(lens, cars((10, -3), (30, -42)))
    np.testing.assert_allclose(seen, [*pixels.min(axis=0), *pixels.max(axis=0)])
    assert aside[2] - aside[0] < 30 and aside[0] > 700


def test_the_camera_with_the_largest_view_wins_and_only_it_is_loaded():
    cameras = [camera(0.7, image=None), camera(0.0, plain((200, 0, 0)))]
    far, near, unseen = crop_images(cameras, cars((12, 0), (4, -0.5), (-12, 0)))
    image = Image.open(io.BytesIO(far))
    assert (image.format, image.size, unseen) == ("JPEG", (100, 100), None)
    np.testing.assert_allclose(image.getpixel((50, 50)), (200, 0, 0), atol=3)
    assert max(Image.open(io.BytesIO(near)).size) == 224


def test_real_crops_average_under_15_kb_even_at_full_size(real_data):
    pictures = [np.asarray(Image.open(path)) for path in sorted((real_data / "nuscenes").rglob("*.jpg"))]
    crops = [encode_jpeg(rgb[350:700, x : x + 400]) for rgb in pictures for x in range(0, 1600, 400)]
    assert crops and np.mean([len(crop) for crop in crops]) < 15_000
