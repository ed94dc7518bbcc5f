import numpy as np
import pytest
import timm
import torch

from data_modules.crops import Crops
from data_modules.errors import InputError
from reid_lightning import Matcher, checkpoint
from reid_lightning.models import RTMM, FastEncoder, FusionEncoder, ImageEncoder, Network
from tests.reference.toys import toy_rows, write_rows
from tests.reference.training import RANDOM_FUSION, fit, history, observations


@pytest.fixture
def downloads(monkeypatch):
    """The backbones whose weights were asked for. They get random ones."""
    asked, create = [], timm.create_model

    def without_download(name, pretrained, **options):
        asked.extend([name] * pretrained)
        return create(name, False, **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    return asked


def image_crops(side_px):
    images = torch.randint(256, (2, 3, side_px, side_px), generator=torch.Generator().manual_seed(0))
    return Crops(torch.zeros(2, 0, 4), torch.zeros(2), images.byte(), torch.ones(2, dtype=torch.bool))


@pytest.mark.parametrize(
    ("backbone", "side_px", "tokens"),
    [
        ("vit_small_patch14_dinov2.lvd142m", 28, 5),
        ("deit_tiny_distilled_patch16_224", 32, 6),
        ("resnet18.a1_in1k", 64, 4),
        ("test_convnext", 64, 4),
        ("test_efficientnet", 64, 4),
        ("mobilenetv3_small_050", 64, 4),
        ("test_vit3", 32, 5),  # pools by attention
        ("swin_tiny_patch4_window7_224", 64, 4),  # channels last
    ],
)
def test_a_backbone_by_name_gives_tokens_and_a_gradient_for_all_that_trains(backbone, side_px, tokens):
    encoder = ImageEncoder(backbone, False, side_px)
    features = encoder(image_crops(side_px))
    assert features.tokens.shape == (2, tokens, encoder.dim)
    features.tokens.sum().backward()
    assert all((value.grad is not None) == value.requires_grad for value in encoder.parameters())


def test_loading_downloads_nothing_and_keeps_the_pixel_normalisation(downloads, tmp_path):
    network = Network(ImageEncoder("test_vit", True, 32), RTMM(64, positions=False)).eval()
    network.encoder.pixel_mean.fill_(7)
    checkpoint.save_network(tmp_path / "a.ckpt", network)
    loaded, seen = Matcher.load(tmp_path / "a.ckpt").network.encoder, []
    assert downloads == ["test_vit"]
    loaded.backbone.patch_embed.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    loaded(image_crops(32))
    spread = 255 * torch.tensor(timm.get_pretrained_cfg("test_vit").std)[:, None, None]
    torch.testing.assert_close(seen[0], (image_crops(32).images - 7.0) / spread)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ImageEncoder("no_such_net", False), "timm has no model"),
        (lambda: ImageEncoder("hf-hub:someone/net", False), "timm has no model"),
        (lambda: ImageEncoder("resnet18.no_such_tag", False), "timm has no model"),
        (lambda: ImageEncoder("test_vit", False, 8), "16 or more"),
        (lambda: FusionEncoder(FastEncoder(), FastEncoder()), "an image encoder"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.fixture(scope="module")
def patchy(tmp_path_factory):
    """A data folder in which some crops lack the image, and others the points."""
    root = tmp_path_factory.mktemp("patchy")
    for seed, split in enumerate(("train", "val")):
        rows = toy_rows(24, seed=seed, scene=split, images=True)
        for row in rows[3::7]:
            row["image"] = None
        for row in rows[5::7]:
            row |= {name: [] for name in ("x", "y", "z", "intensity")}
        write_rows(root / f"{split}.parquet", rows)
    return root


def test_fusion_learns_from_and_answers_with_whatever_both_sides_have(patchy, tmp_path):
    fit("fusion", patchy, tmp_path, *RANDOM_FUSION, "--trainer.max_epochs=50", "--data.batch_size=24")
    assert history(tmp_path)[-1]["train/loss"] < 0.5
    matcher, (clouds, images) = (
        Matcher.load(tmp_path / "last.ckpt"),
        observations(patchy / "val.parquet", 120),
    )
    whole = [i for i in range(120) if i % 7 not in (3, 5)]
    clouds, images, identity = [clouds[i] for i in whole], [images[i] for i in whole], np.array(whole) // 5
    both, points, image = (
        matcher.encode(clouds, images),
        matcher.encode(clouds),
        matcher.encode(images=images),
    )
    same = identity[:, None] == identity
    for alone in (points, image):
        logits = matcher.score(alone, alone)
        assert (logits[same] > np.median(logits[~same])).mean() > 0.9
        np.testing.assert_allclose(matcher.score(both, alone), logits, atol=1e-4)
        np.testing.assert_allclose(matcher.score(alone, both), logits, atol=1e-4)
    summed = matcher.score(points, points) + matcher.score(image, image)
    np.testing.assert_allclose(matcher.score(both, both), summed, atol=1e-4)
    assert not matcher.score(points, image).any()


def test_an_image_model_trains_on_the_crops_that_have_one(patchy, tmp_path, downloads):
    options = "--model.encoder.backbone=test_resnet", "--trainer.max_epochs=1"
    fit("resnet18", patchy, tmp_path / "first", *options)
    fit("resnet18", patchy, tmp_path / "first", *options)
    fit("resnet18", patchy, tmp_path / "tuned", *options, f"--init-from={tmp_path / 'first/last.ckpt'}")
    assert downloads == ["test_resnet"]  # neither resuming nor fine-tuning needs the download
