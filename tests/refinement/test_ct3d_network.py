import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data_modules.errors import InputError
from data_modules.geometry import box_corners, invert, transform_points, yaw_pose
from reid_lightning.models import CT3D, box_coding
from reid_lightning.models.ct3d import keypoint_offsets
from reid_lightning.models.pooling import QueryAttention
from tests.reference.ct3d import decoder_weights, random_boxes

DECODERS = ("standard", "channel_wise", "extended")
OFFSETS = ("cartesian", "spherical", "compressed")
seeds = st.integers(0, 2**16)


def scene(seed, count=5, points=12):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, count)
    cloud = rng.normal(size=(count, points, 4))
    cloud[..., :3] += boxes[:, None, :3]
    return torch.from_numpy(cloud), torch.from_numpy(boxes)


def small(**settings):
    torch.manual_seed(0)
    return CT3D(**{"points": 12, "dim": 16, "layers": 1} | settings).double().eval()


def outputs(network, points, boxes):
    return torch.column_stack(network(points, boxes)).detach()


@pytest.mark.parametrize(("decoder", "offsets"), list(zip(DECODERS, OFFSETS, strict=True)))
def test_outputs_ignore_point_order_pose_and_the_rest_of_the_batch(decoder, offsets):
    network, (points, boxes) = small(decoder=decoder, offsets=offsets), scene(0)
    expected = outputs(network, points, boxes)
    close = {"atol": 1e-7, "rtol": 0}
    torch.testing.assert_close(outputs(network, points[:, torch.randperm(12)], boxes), expected, **close)
    torch.testing.assert_close(outputs(network, points[2:3], boxes[2:3]), expected[2:3], **close)
    pose = yaw_pose(np.array([30.0, -7, 2]), 0.8)
    moved, moved_boxes = (torch.from_numpy(transform_points(pose, part.numpy())) for part in (points, boxes))
    moved_boxes[:, 6] += 0.8
    torch.testing.assert_close(outputs(network, moved, moved_boxes), expected, **close)
    assert (outputs(network, moved, boxes) - expected).abs().max() > 1e-4


@pytest.mark.parametrize("intensity", [False, True])
def test_intensity_is_read_only_when_asked_for(intensity):
    network, (points, boxes) = small(intensity=intensity), scene(1)
    brighter = points + torch.tensor([0, 0, 0, 0.5])
    assert torch.equal(outputs(network, points, boxes), outputs(network, brighter, boxes)) != intensity


def test_offsets_match_a_plain_loop():
    points, boxes = scene(2, count=1, points=3)
    box = boxes[0].numpy()
    into_box = invert(yaw_pose(box[:3], box[6]))
    keypoints = transform_points(into_box, np.vstack([box_corners(box[None])[0], box[:3]]))
    found = {kind: keypoint_offsets(points[..., :3], boxes, kind)[0].numpy() for kind in OFFSETS}
    for i, point in enumerate(transform_points(into_box, points[0, :, :3].numpy())):
        for j, keypoint in enumerate(keypoints):
            x, y, z = offset = point - keypoint
            rho = math.hypot(x, y, z)
            spherical = [rho / math.hypot(*box[3:6]), math.atan(y / (x + 1e-5)), math.acos(z / (rho + 1e-5))]
            assert found["cartesian"][i, 3 * j : 3 * j + 3] == pytest.approx(offset)
            assert found["spherical"][i, j::9] == pytest.approx(spherical)
            compressed = np.sign(offset) * np.log1p(np.abs(offset) / 0.1) / 2
            assert found["compressed"][i, 3 * j : 3 * j + 3] == pytest.approx(compressed)


def test_an_untrained_network_nearly_returns_its_proposals():
    torch.manual_seed(0)
    points, boxes = (part.float() for part in scene(3))
    refined = box_coding.decode(CT3D().eval()(points, boxes).codes, boxes)
    assert 0 < (refined - boxes).abs().max() < 0.05


def test_the_parameter_counts_are_the_releases():
    network = CT3D()

    def count(*modules):
        return sum(parameter.numel() for module in modules for parameter in module.parameters())

    assert count(network.embedding) == 22_656
    assert count(network.encoder) == 1_581_312
    assert count(network.box, network.confidence) == 199_432
    # One vector stands for the release's self-attention over a zero token, and for the norm after it.
    assert count(network) == 2_529_225 - 263_168 - 512 + 256


def test_a_second_pass_refines_the_result_of_the_first():
    once, twice, (points, boxes) = small(), small(passes=2), scene(4)
    has_points = torch.arange(5) > 0
    expected = boxes
    for _ in range(2):
        expected = box_coding.decode(once(points, expected).codes, expected)
    codes, confidence = twice.predict(points, has_points, boxes)
    torch.testing.assert_close(box_coding.decode(codes, boxes)[1:], expected[1:])
    assert torch.equal(confidence[1:], once(points, boxes).logits.sigmoid()[1:])
    assert not codes[0].any() and confidence[0] == 0


@given(seeds)
def test_decoding_undoes_encoding_but_for_a_half_turn(seed):
    boxes, proposals = torch.from_numpy(random_boxes(np.random.default_rng(seed), 12)).split(6)
    codes = box_coding.encode(boxes, proposals)
    decoded = box_coding.decode(codes, proposals)
    torch.testing.assert_close(decoded[:, :6], boxes[:, :6])
    assert (decoded[:, 6] - boxes[:, 6]).sin().abs().max() < 1e-9
    assert codes[:, 6].abs().max() <= math.pi / 2
    assert box_coding.corners(boxes).numpy() == pytest.approx(box_corners(boxes.numpy()))


def test_a_shift_is_coded_in_the_proposals_frame():
    proposal = torch.tensor([5, 2, 0, 4, 3, 2, math.pi / 2])
    truth = torch.tensor([5, 3, 0.5, 8, 3, 1, math.pi / 2 + 0.1])
    expected = [1 / 5, 0, 0.25, math.log(2), 0, -math.log(2), 0.1]
    assert box_coding.encode(truth, proposal).tolist() == pytest.approx(expected, abs=1e-6)


def attention(kind):
    torch.manual_seed(0)
    layer = QueryAttention(12, 3, kind).double().requires_grad_(False)
    return layer, torch.randn(12).double(), torch.randn(7, 12).double()  # 7 points, 4 channels a head


@pytest.mark.parametrize("kind", DECODERS)
def test_decoders_match_a_plain_loop(kind):
    layer, query, tokens = attention(kind)
    found = layer(query, tokens[None])[0].numpy()
    queries = np.zeros(12) if layer.query is None else layer.query(query).numpy()
    mix, bias = (None, 0) if layer.mix is None else (layer.mix.weight[0].numpy(), layer.mix.bias.item())
    for head in np.split(np.arange(12), 3):
        keys, values = layer.key(tokens).numpy()[:, head], layer.value(tokens).numpy()[:, head]
        shares = decoder_weights(kind, queries[head], keys)
        # The release's order: each channel's pooled values first, and then their mix.
        expected = shares @ values if mix is None else mix @ (shares @ values) + bias
        assert found[head] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("kind", DECODERS)
def test_point_weights_sum_to_the_channel_mix(kind):
    layer, query, tokens = attention(kind)
    layer.value.weight.zero_()
    layer.value.bias.fill_(1)
    total = 1 if layer.mix is None else (layer.mix.weight.sum() + layer.mix.bias).item()
    assert layer(query, tokens).numpy() == pytest.approx(total)


@pytest.mark.parametrize("kind", ["standard", "extended"])
def test_a_zero_query_averages_the_values(kind):
    layer, query, tokens = attention(kind)
    layer.query.weight.zero_()
    layer.query.bias.zero_()
    mean = layer.value(tokens).mean(0)
    expected = mean if layer.mix is None else layer.mix.weight.sum() * mean + layer.mix.bias
    torch.testing.assert_close(layer(query, tokens), expected)


def test_extended_is_channel_wise_when_every_affinity_is_one():
    (extended, query, tokens), channel_wise = attention("extended"), attention("channel_wise")[0]
    # Each head's first key channel is 1 at every point, and the query reads that channel alone.
    extended.key.weight[::4], extended.key.bias[::4] = 0, 1
    extended.query.weight.zero_()
    extended.query.bias.copy_(torch.arange(12) % 4 == 0)
    channel_wise.load_state_dict(extended.state_dict(), strict=False)
    torch.testing.assert_close(extended(query, tokens), channel_wise(query, tokens))


@pytest.mark.parametrize(
    "settings",
    [
        {"dim": 30},
        {"heads": 0},
        {"points": 0},
        {"passes": 0},
        {"layers": -1},
        {"dropout": 1},
        {"decoder": "max"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError):
        CT3D(**settings)
