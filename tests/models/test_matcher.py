import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from data_modules.crops import gather_points
from data_modules.errors import InputError
from data_modules.ragged import Ragged
from reid_lightning import Encodings, Matcher, checkpoint, models
from tests.reference.paper import Plain, stored_tensors
from tests.reference.toys import disturb_norms


def clouds(counts, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.random((count, 4), np.float32) for count in counts]


def small_image_encoder():
    return models.ImageEncoder("test_resnet", pretrained=False, image_px=32)


def make(name, seed=0):
    torch.manual_seed(seed)
    encoder, head = {
        "paper": (models.PointTransformer, models.RTMM),
        "channel_wise": (
            lambda: models.PointTransformer(points=32),
            lambda d: models.RTMM(d, pooling="channel_wise"),
        ),
        "fast": (lambda: models.FastEncoder(members=3), models.CommitteeHead),
        "image": (small_image_encoder, models.RTMM),
        "fusion": (
            lambda: models.FusionEncoder(models.FastEncoder(), small_image_encoder()),
            models.FusionHead,
        ),
    }[name]
    encoder = encoder()
    return Matcher(disturb_norms(models.Network(encoder, head(encoder.dim))))


@pytest.fixture(scope="module", params=["paper", "channel_wise", "fast"])
def matcher(request):
    return make(request.param)


def test_cached_chunked_scores_equal_the_plain_head_pair_by_pair():
    matcher, counts = make("paper"), [1, 2, 3, 17, 128, 129, 700, *range(5, 100, 9)]
    raw = clouds(counts)
    packed = Ragged.from_counts(np.concatenate(raw), counts)
    xyz = torch.from_numpy(gather_points(packed, np.arange(len(raw)), 128, "replace", None))[..., :3]
    plain, pairs = (
        Plain(stored_tensors(matcher.network)),
        torch.cartesian_prod(torch.arange(18), torch.arange(11)),
    )
    with torch.no_grad():
        features, (a, b) = plain.point_transformer(xyz), pairs.T
        expected = plain.rtmm(features[a], xyz[a], features[b], xyz[b]).numpy()
    encodings = matcher.encode(raw)
    assert expected.std() > 0.01
    np.testing.assert_allclose(matcher.score(encodings, encodings[:11]).ravel(), expected, atol=1e-4)
    np.testing.assert_allclose(matcher.score_pairs(encodings, encodings, pairs.numpy()), expected, atol=1e-4)


def test_scores_are_symmetric_and_independent_of_the_batch(matcher):
    raw = clouds([1, 5, 40, 128, 300, 9])
    together = matcher.encode(raw)
    apart = Encodings.join(matcher.encode([cloud]) for cloud in raw)
    logits = matcher.score(together, together)
    np.testing.assert_allclose(logits, logits.T, atol=1e-5)
    np.testing.assert_allclose(matcher.score(apart[::-1], apart)[::-1], logits, atol=1e-4)


def test_encodings_are_indexed_joined_and_kept(matcher):
    encodings = matcher.encode(clouds([4, 50, 200, 9]))
    logits = matcher.score(encodings, encodings)
    mixed = (
        matcher.encode([]) + encodings[-1] + encodings[[2, 0]] + encodings[np.arange(4) == 1] + encodings[[]]
    )
    np.testing.assert_allclose(
        matcher.score(pickle.loads(pickle.dumps(mixed)), encodings), logits[[3, 2, 0, 1]], atol=1e-5
    )
    assert matcher.score(encodings, matcher.encode([])).shape == (4, 0)


def test_an_empty_crop_is_evidence_of_nothing(matcher):
    encodings = matcher.encode(clouds([0, 30]))
    assert (matcher.score(encodings, encodings) != 0).tolist() == [[False, False], [False, True]]


def test_a_frame_is_cropped_into_the_box_frame(matcher):
    crop = clouds([60])[0] * np.float32([3, 1, 1, 1]) - np.float32([1.5, 0.5, 0.5, 0])
    scan = np.column_stack([10 - crop[:, 1], 5 + crop[:, 0], 1 + crop[:, 2], crop[:, 3]])
    found = matcher.encode_frame(np.vstack([scan, [[0, 0, 0, 0]]]), [[10, 5, 1, 3.1, 1.1, 1.1, np.pi / 2]])
    others = matcher.encode(clouds([20, 90]))
    np.testing.assert_allclose(
        matcher.score(found, others), matcher.score(matcher.encode([crop]), others), atol=1e-3
    )
    assert len(matcher.encode_frame(scan, [])) == 0


def test_map_coordinates_keep_their_precision():
    matcher, scan = make("fast"), clouds([300])[0].astype(float)
    box, origin = np.array([[0.5, 0.5, 0.5, 2, 2, 2, 0.3]]), np.array([5e5, 5.4e6, 0, 0])
    near, far = (
        matcher.encode_frame(scan, box),
        matcher.encode_frame(scan + origin, box + np.r_[origin, 0, 0, 0]),
    )
    others = matcher.encode(clouds([20, 90]))
    np.testing.assert_allclose(matcher.score(far, others), matcher.score(near, others), atol=1e-5)


def test_the_ends_of_trams_and_hidden_objects_are_accepted():
    matcher, end = make("fast"), clouds([30])[0] + [15, 0, 0, 0]
    assert len(matcher.encode([end])) == 1
    boxes = [[0, 0, 0, 35, 3, 3, 0]] * 12
    assert (
        len(matcher.encode_frame(end, boxes))
        == len(matcher.encode_frame(end + np.eye(4)[1] * 150, boxes))
        == 12
    )


def test_generators_and_tensors_are_read_as_arrays():
    matcher, raw = make("fast"), clouds([5, 40])
    plain, other = (
        matcher.encode(raw),
        matcher.encode(torch.tensor(cloud, requires_grad=True) for cloud in raw),
    )
    np.testing.assert_array_equal(matcher.score(other, plain), matcher.score(plain, plain))


def test_a_million_points_are_sampled_from_end_to_end():
    matcher, (cloud,) = make("fast"), clouds([10**6])
    changed = np.vstack([cloud[:-10_000], cloud[-10_000:] * [3, 1, 1, 1]])
    encodings = matcher.encode([cloud, changed, cloud[:1]])
    logits = matcher.score(encodings, encodings[2])
    assert np.isfinite(logits).all() and abs(logits[0] - logits[1]) > 1e-5


def test_top_k_equals_sorting_all_scores():
    matcher = make("fast")
    queries, gallery = matcher.encode(clouds([9] * 3)), matcher.encode(clouds([6] * 4200, seed=1))
    logits, positions = matcher.top_k(queries, gallery, 5)
    every = matcher.score(queries, gallery)
    np.testing.assert_allclose(logits, -np.sort(-every)[:, :5], atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(every, positions, 1), logits, atol=1e-5)


def test_intensity_is_demanded_or_ignored_as_in_training():
    cloud = clouds([30])[0]
    with pytest.raises(InputError, match="trained with intensity"):
        make("fast").encode([cloud[:, :3]])
    paper = make("paper")
    encodings = paper.encode([cloud[:, :3], cloud * [1, 1, 1, 255]])
    assert np.ptp(paper.score(encodings, encodings)) < 1e-5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.encode([np.zeros((4, 30))]), r"shape \(4, 30\)"),
        (lambda m: m.encode(np.zeros((30, 4))), "Cloud 0 has the shape"),
        (lambda m: m.encode([np.zeros((2, 4)), clouds([9])[0] * [np.nan, 1, 1, 1]]), "Cloud 1 has NaN"),
        (lambda m: m.encode([clouds([9])[0] * [1, 1, 1, 255]]), "divide by 255"),
        (lambda m: m.encode(clouds([9, 9]), point_counts=[9]), r"shape \(2,\)"),
        (lambda m: m.encode(clouds([9, 9]), point_counts=[9, 10]), r"point_counts\[1\].*0 to 9"),
        (lambda m: m.encode(clouds([9]), point_counts=[0.5]), "integer"),
        (lambda m: m.encode([clouds([9])[0] * [1000, 1000, 1000, 1]]), "in metres"),
        (lambda m: m.encode_frame(np.zeros((9, 4)), [[0, 0, 0, 1, 0, 1, 0]]), "sizes above 0"),
        (lambda m: m.encode([clouds([9])[0] + [25, 9, 0, 0]]), "box frame"),
        (lambda m: m.encode_frame(np.zeros((9, 4)), [[0, 0, 0, 4, 2, 2, 90]]), "not degrees"),
        (lambda m: m.encode_frame(np.zeros((9, 4)), [[0, 0, 0, 450, 180, 150, 0]]), "in metres"),
        (lambda m: m.encode_frame(clouds([9])[0] * [9e3, 9e3, 9e3, 1], [[5, 5, 0, 4, 2, 2, 0]]), "in metres"),
        (lambda m: m.encode_frame(clouds([9])[0], [[5e5, 5e6, 0, 4, 2, 2, 0]]), "in one frame"),
        (lambda m: m.score_pairs(*[m.encode(clouds([9, 9]))] * 2, np.eye(2) > 0), "argwhere"),
        (lambda m: m.score_pairs(*[m.encode(clouds([9, 9]))] * 2, np.eye(2).nonzero()), "argwhere"),
        (lambda m: m.score_pairs(*[m.encode(clouds([9, 9]))] * 2, [[0.9, 1.5]]), "integers"),
        (lambda m: m.top_k(m.encode([]), [], 1), "not encodings"),
        (lambda m: Encodings.join(clouds([9])), "no encodings"),
        *[
            (lambda m, name=name: m.load("m.ckpt", name), "Choose from: cpu")
            for name in ("cdua", "meta", "hpu")
        ],
        (lambda m: m.score(m.encode([]), make("fast", seed=1).encode([])), "not encodings of this model"),
    ],
)
def test_bad_arrays_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(make("fast"))


def test_fusion_answers_from_whatever_both_sides_have():
    matcher, rng = make("fusion"), np.random.default_rng(0)
    raw, images = clouds([30, 50]), list(rng.integers(256, size=(2, 20, 30, 3), dtype=np.uint8))
    both, points, pictures = matcher.encode(raw, images), matcher.encode(raw), matcher.encode(images=images)
    by_points, by_images = matcher.score(both, points), matcher.score(pictures, both)
    np.testing.assert_allclose(matcher.score(both, both), by_points + by_images, atol=1e-5)
    np.testing.assert_allclose(matcher.score(points, points), by_points, atol=1e-5)
    assert by_points.all() and by_images.all() and not matcher.score(points, pictures).any()


def test_an_image_model_refuses_a_missing_image():
    with pytest.raises(InputError, match="images only"):
        make("image").encode(images=[np.zeros((8, 8, 3), np.uint8), None])


def encoder_settings(stored):
    return stored["reid_lightning"]["network"]["arguments"]["encoder"]["arguments"]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored, folder: stored.update(extra=Payload(folder / "ran")), "more than tensors"),
        (
            lambda stored, _: stored["reid_lightning"]["network"].update({"class": "os.system"}),
            "not registered",
        ),
        (lambda stored, _: stored["reid_lightning"].update(format_version=99), "Upgrade"),
        (lambda stored, _: stored["reid_lightning"].update(kind="refiner"), "holds a refiner"),
        (lambda stored, _: stored.pop("reid_lightning"), "not one of our checkpoints"),
        (lambda stored, _: stored["state_dict"].popitem(), "absent there"),
        (lambda stored, _: stored.update(state_dict=[1]), "no weights"),
        (lambda stored, _: stored["state_dict"]["network.calibration"].fill_(np.nan), "NaN in calibration"),
        (lambda stored, _: stored["reid_lightning"]["inputs"].update(points=10**6), "0 to 4096"),
        (lambda stored, _: encoder_settings(stored).update(width=4000), "far larger"),
        (lambda stored, _: encoder_settings(stored).update(width=1, depth=5000), "far larger"),
        (lambda stored, _: encoder_settings(stored).update(depth=10**12), "over the limit"),
        (
            lambda stored, _: encoder_settings(stored).update(dim=stored["reid_lightning"]["network"]),
            "cannot be built",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused_and_runs_nothing(change, message, tmp_path):
    checkpoint.save_network(tmp_path / "m.ckpt", make("fast").network)
    stored = torch.load(tmp_path / "m.ckpt")
    change(stored, tmp_path)
    torch.save(stored, tmp_path / "m.ckpt")
    with pytest.raises(InputError, match=message):
        Matcher.load(tmp_path / "m.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_flipped_bit_and_a_file_that_inflates_are_refused(tmp_path):
    network, path = make("fast").network, tmp_path / "m.ckpt"
    checkpoint.save_network(path, network)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(next(network.parameters()).detach().numpy().tobytes()) + 3] ^= 64
    path.write_bytes(flipped)
    with pytest.raises(InputError, match="damaged"):
        Matcher.load(path)
    path.write_bytes(whole)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/more", bytes(20 * len(whole)))
    with pytest.raises(InputError, match="damaged"):
        Matcher.load(path)


def test_the_matcher_loads_no_heavy_package(tmp_path):
    checkpoint.save_network(tmp_path / "m.ckpt", make("fast").network)
    code = (
        "import sys; from reid_lightning import Matcher; Matcher.load(sys.argv[1]);"
        "print({'wandb', 'nuscenes', 'matplotlib', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.ckpt"], text=True) == "set()\n"
