"""The 2D trackers, on videos whose boxes are known."""

import numpy as np
import pytest
from PIL import Image

from benchmarks.kcf import read_sequence, starter
from benchmarks.kcf_protocol import score
from data_modules.errors import InputError
from reid_lightning.tracking import DCF, KCF, MOSSE, KCFBatch, KCFSettings
from tests.reference.kcf import paste, texture

RNG = np.random.default_rng(0)
BACKGROUND, TARGET, OTHER = texture(RNG, 150, 200) // 3 + 85, texture(RNG, 40, 40), texture(RNG, 150, 200)
BOX = np.array([70.0, 50, 30, 40])


def frame(box=BOX):
    return paste(BACKGROUND, TARGET, box)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (KCF, {}),
        (KCF, {"kernel": "polynomial"}),
        (KCF, {"features": "raw"}),
        (KCF, {"features": "raw", "kernel": "polynomial", "colour_weight": 1}),
        (KCF, {"colour_weight": 2}),
        (DCF, {}),
        (MOSSE, {}),
    ],
)
def test_follows_a_moving_target(kind, settings):
    tracker = kind(frame(), tuple(BOX), **settings)
    for step in range(1, 15):
        box = BOX + step * np.array([2.6, -1.3, 0, 0])
        np.testing.assert_allclose(tracker.update(frame(box)), box, atol=1.5)
        assert not tracker.lost


def test_the_subcell_peak_is_nearer_than_whole_cells():
    moved = BOX + np.array([4.4, 6.2, 0, 0])  # a cell is 3.125 by 4.17 px
    fine, coarse = (KCF(frame(), BOX, subcell=each).update(frame(moved)) for each in (True, False))
    assert np.abs(fine - moved).max() < 0.3 * 3.125 < np.abs(coarse - moved).max()


@pytest.mark.parametrize("growth", [1.02, 0.98])
def test_follows_a_zoom(growth):
    tracker, fixed = KCF(frame(), BOX), KCF(frame(), BOX, scale_step=1)
    for step in range(1, 20):
        zoom, middle = growth**step, np.array([85, 70])
        size, image = (
            zoom * BOX[2:],
            paste(BACKGROUND, frame(), (*middle * (1 - zoom), 200 * zoom, 150 * zoom)),
        )
        found, unscaled = tracker.update(image), fixed.update(image)
    np.testing.assert_allclose(found[2:], size, rtol=0.1)
    assert unscaled[2:] == (30, 40)


@pytest.mark.parametrize("subcell", [False, True])
@pytest.mark.parametrize("box", [BOX, (-10, -15, 30, 40), (185, 130, 30, 40), (0, 0, 200, 150)])
def test_a_still_scene_causes_no_drift_even_at_the_border(box, subcell):
    tracker = KCF(OTHER, box, subcell=subcell)
    for _ in range(5):
        np.testing.assert_allclose(tracker.update(OTHER), box, atol=0.2 if subcell else 1e-9)


def test_rate_0_freezes_the_model_and_rate_1_starts_afresh():
    second = paste(BACKGROUND, TARGET // 4 * 3 + OTHER[:40, :40] // 4, BOX + np.array([3, 2, 0, 0]))
    third = frame(BOX + np.array([6, 3, 0, 0]))
    frozen, forgetful = KCF(frame(), BOX, learning_rate=0), KCF(frame(), BOX, learning_rate=1)
    box = frozen.update(second)
    assert forgetful.update(second) == box
    assert frozen.update(third) == KCF(frame(), BOX).update(third, expected=box)
    assert forgetful.update(third) == KCF(second, box).update(third) != frozen.update(third)


def test_a_lost_target_holds_its_box_and_learns_nothing():
    undisturbed = KCF(frame(), BOX)
    undisturbed.update(frame())
    noise = np.random.default_rng(1).integers(256, size=(40, 30, 3), dtype=np.uint8)
    for image in (paste(BACKGROUND, noise, BOX), OTHER, np.zeros_like(OTHER)):
        tracker = KCF(frame(), BOX, learning_rate=0.5, min_psr=20)
        assert tracker.update(image) == tuple(BOX)
        assert tracker.lost and tracker.psr < undisturbed.psr / 3
        tracker.update(frame())
        assert not tracker.lost and tracker.psr == undisturbed.psr


@pytest.mark.parametrize("kind", [KCF, DCF, MOSSE])
def test_a_featureless_target_is_lost_at_once(kind):
    flat = np.full((50, 60), 90, np.uint8)
    tracker = kind(flat, (20, 20, 10, 10))
    assert tracker.update(flat) == (20, 20, 10, 10) and tracker.lost


def test_a_jump_is_found_by_the_wider_search_or_from_an_expected_box():
    box = BOX + np.array([38, 35, 0, 0])
    narrow, jumped = KCF(frame(), BOX, recover=False), np.roll(frame(), (35, 38), (0, 1))
    assert narrow.update(jumped) == tuple(BOX) and narrow.lost
    np.testing.assert_allclose(narrow.update(jumped, box + np.array([4, 4, 0, 0])), box, atol=1.5)
    np.testing.assert_allclose(KCF(frame(), BOX).update(jumped), box, atol=1.5)


def test_a_target_does_not_depend_on_its_batch():
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 100, (19, 2)), rng.uniform(8, 50, (19, 2))])
    batch, singles = KCFBatch(OTHER, boxes[:4]), [KCF(OTHER, box) for box in boxes]
    batch.add(OTHER, boxes[4:])
    for step in range(1, 4):
        image = np.roll(OTHER, (step, 2 * step), (0, 1))
        image[:70, :70] = 0
        np.testing.assert_allclose(batch.update(image), [each.update(image) for each in singles], atol=1e-3)
        assert batch.lost.tolist() == [each.lost for each in singles] and 0 < batch.lost.sum() < len(batch)
        batch.keep(np.arange(len(batch)) != 2)
        del singles[2]
    batch.keep([])
    assert batch.update(OTHER).shape == (0, 4)


def test_takes_pillow_images_and_views_and_leaves_its_input_alone():
    image, boxes = frame(BOX + np.array([3, 0, 0, 0])), BOX[None].copy()
    expected = KCFBatch(frame(), boxes).update(image)
    for same in (Image.fromarray(image), image[..., ::-1].copy()[..., ::-1]):
        np.testing.assert_array_equal(KCFBatch(frame(), boxes).update(same), expected)
    assert image.flags.writeable and (boxes == BOX).all()


@pytest.mark.parametrize(
    ("image", "box", "settings", "message"),
    [
        (OTHER, (10, 10, 0, 20), {}, "less than a pixel"),
        (OTHER, (10, 10, 20, -5), {}, "less than a pixel"),
        (OTHER, (200, 10, 20, 20), {}, "outside the image of 200 x 150"),
        (OTHER, (10, -20, 20, 20), {}, "outside the image"),
        (OTHER, (0, 0, 1e9, 20), {}, "far larger"),
        (OTHER, (np.nan, 10, 20, 20), {}, "not finite"),
        (OTHER, (10, 10, 20), {}, "x, y, width, height"),
        (OTHER, "box", {}, "not rows of numbers"),
        (OTHER / 255, BOX, {}, "uint8"),
        (OTHER.transpose(2, 0, 1), BOX, {}, r"\(H, W, 3\)"),
        (None, BOX, {}, r"\(H, W, 3\)"),
        (OTHER, BOX, {"kernel": "gauss"}, "Did you mean 'gaussian'"),
        (OTHER, BOX, {"features": "sift"}, "hog, raw"),
        (OTHER, BOX, {"learningrate": 1}, "Did you mean 'learning_rate'"),
        (OTHER, BOX, {"learning_rate": 2}, "learning_rate is 2"),
        (OTHER, BOX, {"patch_px": 30}, "multiple of 4"),
        (OTHER, BOX, {"sigma": np.nan}, "sigma is nan"),
    ],
)
def test_refuses_degenerate_input(image, box, settings, message):
    with pytest.raises(InputError, match=message):
        KCF(image, box, **settings)


def test_a_refused_update_changes_nothing():
    batch = KCFBatch(frame(), [BOX], KCFSettings(learning_rate=1))
    with pytest.raises(InputError, match="100 x 150 px, but the first had 200 x 150"):
        batch.update(OTHER[:, :100])
    with pytest.raises(InputError, match="2 expected boxes for 1 targets"):
        batch.update(OTHER, [BOX, BOX])
    with pytest.raises(InputError, match="outside the image"):
        batch.add(OTHER, [BOX, (500, 0, 9, 9)])
    np.testing.assert_allclose(batch.update(frame()), [BOX], atol=1e-3)


# The bars are the best of OpenCV's KCF, with or without its loss test, in `make bench-kcf`.
@pytest.mark.parametrize(("name", "whole", "windows"), [("Crossing", 0.99, 0.84), ("DragonBaby", 0.24, 0.08)])
def test_beats_opencv_on_real_video(real_data, name, whole, windows):
    found = score(starter(KCF), *read_sequence(real_data / "otb" / name))
    assert found["nudged_20px"] > whole and found["windows_5px"] > windows
