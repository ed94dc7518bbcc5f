import json

import numpy as np
import pytest
import torch

from data_modules.errors import InputError
from reid_lightning import Matcher
from reid_lightning.cli import run
from reid_lightning.models import (
    DGCNN,
    RTMM,
    ConcatHead,
    ImageEncoder,
    Network,
    PointNet,
    PointTransformer,
    STNetHead,
)
from reid_lightning.models.edges import _ConvolvedLinear
from reid_lightning.models.released import import_weights
from tests.reference.paper import Plain, stored_tensors
from tests.reference.toys import crops_of, disturb_norms

# Counts, first feature, mean absolute feature and logit, as measured on the authors' own model definitions.
PUBLISHED = {
    "pointnet": (PointNet, RTMM, 4_398_474, 0.09030228, 0.44886498, 0.32821451),
    "dgcnn": (DGCNN, lambda d: RTMM(d, 16), 2_212_801, -0.58005735, 0.42613223, -0.05826288),
    "point_transformer": (PointTransformer, RTMM, 579_425, 1.79378567, 0.62602710, 0.65903434),
    "2m": (lambda: PointTransformer(2), RTMM, 1_924_993, 1.83111402, 0.53909889, -0.06705428),
    "7m": (lambda: PointTransformer(4), lambda d: RTMM(d, 16), 7_667_457, 0.07144126, 0.33579607, 0.69857989),
    "concat": (PointTransformer, lambda d: ConcatHead(d, 128), 587_105, 1.79378567, 0.62602710, -0.30229875),
    "stnet_style": (PointTransformer, STNetHead, 579_425, 1.79378567, 0.62602710, 0.27910627),
    "stnet": (PointTransformer, lambda d: STNetHead(d, True), 670_689, 1.79378567, 0.62602710, 0.43292381),
}
RELEASED = ["point_transformer", "pointnet", "dgcnn"]


def build(name):
    torch.manual_seed(0)
    encoder = PUBLISHED[name][0]()
    return Network(encoder, PUBLISHED[name][1](encoder.dim))


def wave_cloud(t):
    j = torch.arange(128, dtype=torch.float64)
    waves = [(1, 0.7, 0.013, 1), (2, 1.1, 0.029, 2), (0.8, 1.9, 0.041, 3)]
    return crops_of(torch.stack([a * torch.sin(b * j + c * j**2 + d * t) for a, b, c, d in waves], 1)[None])


def plain_logits(name, tensors, a, b, training=False):
    plain = Plain(tensors, training)
    features = getattr(plain, name)(torch.cat([a, b]))
    return plain.rtmm(features[: len(a)], a, features[len(a) :], b, 16 if name == "dgcnn" else 8)


@pytest.mark.parametrize("name", PUBLISHED)
def test_counts_and_reference_values(name):
    network = build(name).double().eval()
    for module in network.modules():
        if isinstance(module, torch.nn.Linear):
            o, i = (torch.arange(size, dtype=torch.float64) for size in module.weight.shape)
            o = o[:, None]
            module.weight.data = torch.sin(1 + 0.91 * o + 1.73 * i + 0.37 * o * i) / len(i) ** 0.5
            if module.bias is not None:
                module.bias.data = 0.1 * torch.cos(o[:, 0])
    tokens, logit = network.encoder(wave_cloud(1)).tokens, network(wave_cloud(1), wave_cloud(2))
    logit.backward()
    assert sum(p.numel() for p in network.parameters() if p.grad is not None) == PUBLISHED[name][2]
    assert all(p.grad is not None for p in network.parameters())
    found = tokens[0, 0, 0].item(), tokens.abs().mean().item(), logit.item()
    assert found == pytest.approx(PUBLISHED[name][3:], abs=2e-8)


@pytest.mark.parametrize(
    ("backbone", "count"),
    [("deit_tiny_distilled_patch16_224", 5_896_577), ("deit_tiny_patch16_224", 5_896_193)],
)
def test_image_model_counts(backbone, count):
    network = Network(ImageEncoder(backbone, pretrained=False), RTMM(64, 16, positions=False))
    assert sum(p.numel() for p in network.parameters()) == count


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.parametrize("distinct", [128, 20, 1])
def test_training_gives_the_plain_equations_logits_gradients_and_statistics(name, distinct):
    ours, theirs = (disturb_norms(build(name)).double() for _ in range(2))
    xyz = torch.randn(4, 128, 3, dtype=torch.float64)
    if distinct < 128:
        xyz[1:] = xyz[1:, torch.randint(distinct, (128,))]
    state = ours.encode(crops_of(xyz))
    logits = ours.head(state.take(torch.tensor([0, 1])), state.take(torch.tensor([2, 3])))
    expected = plain_logits(name, stored_tensors(theirs), xyz[:2], xyz[2:], training=True)
    torch.testing.assert_close(logits, expected)
    logits.square().sum().backward()
    expected.square().sum().backward()
    for (key, mine), plain in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, plain.grad, rtol=1e-6, atol=1e-7, msg=key)
    for (key, mine), plain in zip(ours.named_buffers(), theirs.buffers(), strict=True):
        if "running" in key:
            torch.testing.assert_close(mine, plain, msg=key)


@pytest.mark.parametrize("encoder", [PointTransformer, PointNet, DGCNN])
@pytest.mark.parametrize("head", [RTMM, ConcatHead, STNetHead, lambda dim: STNetHead(dim, True)])
@pytest.mark.parametrize("points", [5, 161])
def test_any_encoder_fits_any_head_at_any_size(encoder, head, points):
    matcher = Matcher(Network(encoder(points=points), head(64)))
    encodings = matcher.encode([np.random.default_rng(n).normal(size=(n, 3)) for n in (3, 300)])
    logits = matcher.score(encodings, encodings)
    assert np.isfinite(logits).all() and len(np.unique(logits)) >= 3


@pytest.mark.parametrize("name", RELEASED)
@pytest.mark.parametrize("trained_on", ["nuscenes", "waymo"])
def test_converted_weights_answer_in_our_frame(name, trained_on, tmp_path):
    stored = {key: value.detach() for key, value in stored_tensors(disturb_norms(build(name))).items()}
    torch.save({"state_dict": stored, "meta": {"epoch": 500}}, tmp_path / "w.pth")
    out = tmp_path / "w.ckpt"
    run(
        [
            "convert-checkpoint",
            f"{tmp_path}/w.pth",
            "--config",
            name,
            "--trained-on",
            trained_on,
            f"--out={out}",
        ]
    )
    ours = torch.randn(4, 128, 3) * torch.tensor([2, 1, 0.5])
    theirs = (
        torch.stack([ours[..., 1], -ours[..., 0], ours[..., 2]], -1) if trained_on == "nuscenes" else ours
    )
    matcher = Matcher.load(out)
    logits = matcher.score(matcher.encode(list(ours[:2].numpy())), matcher.encode(list(ours[2:].numpy())))
    np.testing.assert_allclose(
        logits.diagonal(), plain_logits(name, stored, theirs[:2], theirs[2:]), atol=1e-4
    )


@pytest.mark.parametrize("name", RELEASED)
def test_every_released_tensor_has_its_place(name, real_data, tmp_path):
    listing = real_data.parent / "methods" / "checkpoint-tensors.json"
    if not listing.exists():
        pytest.skip("the list of released tensors is not beside the real data")
    stored = {key: torch.randn(shape) for key, shape in json.loads(listing.read_text())[name].items()}
    network = build(name)
    import_weights(network, stored, False, tmp_path)
    for key, tensor in stored_tensors(network).items():
        assert "tracked" in key or torch.equal(tensor.flatten(), stored[key].flatten())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop("cross_stage2.merge.weight"), "no tensor cross_stage2.merge.weight"),
        (lambda stored: stored.update({"match_head.1.weight": torch.zeros(128, 1)}), r"is \[128, 1\], not"),
        (lambda stored: stored.update({"local_stage1.merge.weight": torch.zeros(1)}), "no place"),
        (lambda stored: stored.update({1: 2}), "no named weights"),
    ],
)
def test_a_wrong_tensor_is_an_error(change, message, tmp_path):
    stored = stored_tensors(build("point_transformer"))
    change(stored)
    with pytest.raises(InputError, match=message):
        import_weights(build("point_transformer"), stored, True, tmp_path)


def test_the_convolved_edge_layer_has_the_values_and_gradients_of_a_linear_one():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((1024, 32), (48, 32), (48,))]
    upstream = torch.randn(1024, 48)
    ours, plain = (layer(*inputs).relu_() for layer in (_ConvolvedLinear.apply, torch.nn.functional.linear))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(out, inputs, upstream) for out in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
