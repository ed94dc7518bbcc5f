"""The paper's model against its plain equations, each baseline at its best batch size."""

import numpy as np
import torch

from benchmarks.crops import sample_clouds
from benchmarks.timing import best_seconds, show_ratio
from data_modules.crops import gather_points
from data_modules.ragged import Ragged
from reid_lightning import Matcher
from reid_lightning.models import RTMM, Network, PointTransformer
from tests.reference.paper import Plain, stored_tensors
from tests.reference.toys import crops_of, disturb_norms


def resampled(clouds, device="cpu"):
    packed = Ragged.from_counts(np.concatenate(clouds), [len(cloud) for cloud in clouds])
    return torch.from_numpy(gather_points(packed, np.arange(len(clouds)), 128, "replace", None)[..., :3]).to(
        device
    )


def plain_logits(plain, features, xyz, pairs, batch):
    return torch.cat(
        [
            plain.rtmm(features[a], xyz[a], features[b], xyz[b])
            for a, b in (part.T for part in pairs.split(batch))
        ]
    )


@torch.inference_mode()
def plain_head_seconds(network, xyz):
    """Seconds for all pairs of the two halves of `xyz`, and their logits."""
    plain, half = Plain(stored_tensors(network)), len(xyz) // 2
    features = torch.cat([plain.point_transformer(part) for part in xyz.split(4)])
    pairs = torch.cartesian_prod(torch.arange(half), half + torch.arange(half))
    trial = {
        size: best_seconds(lambda n=size: plain_logits(plain, features, xyz, pairs[:256], n), 2)
        for size in (4, 8, 16, 32, 64, 128)
    }
    best, logits = min(trial, key=trial.get), []
    seconds = best_seconds(lambda: logits.append(plain_logits(plain, features, xyz, pairs, best)), 1)
    return min(seconds, trial[best] * len(pairs) / 256), logits[0].view(half, half).numpy()


def matching(network, clouds, name, target):
    baseline_s, expected = plain_head_seconds(network, resampled(clouds))
    matcher, half = Matcher(network), len(clouds) // 2
    a, b = matcher.encode(clouds[:half]), matcher.encode(clouds[half:])
    error = np.abs(matcher.score(a, b) - expected).max()
    assert error < 1e-4, error
    label = f"RTMM, {half} x {half} {name} (logits within {error:.0e})"
    show_ratio(label, best_seconds(lambda: matcher.score(a, b)), baseline_s, "the plain head", target)


def encoding(network, clouds, name):
    plain, matcher, xyz = Plain(stored_tensors(network)), Matcher(network), resampled(clouds)
    with torch.inference_mode():
        baseline_s = min(
            best_seconds(lambda n=size: [plain.point_transformer(part) for part in xyz.split(n)], 2)
            for size in (1, 2, 4, 8, 16)
        )
    ours_s = best_seconds(lambda: matcher.encode(clouds))
    show_ratio(
        f"Point-Transformer, encoding {len(clouds)} {name} crops", ours_s, baseline_s, "the plain one", 2
    )


def plain_step(network, xyz):
    plain, half = Plain(stored_tensors(network), training=True), len(xyz) // 2
    features = plain.point_transformer(xyz)
    plain.rtmm(features[:half], xyz[:half], features[half:], xyz[half:]).sum().backward()


def our_step(network, xyz):
    state, (first, second) = (
        network.train().encode(crops_of(xyz)),
        torch.arange(len(xyz), device=xyz.device).chunk(2),
    )
    network.head(state.take(first), state.take(second)).sum().backward()


def plain_training_seconds(network, xyz):
    """Forward and backward over all of `xyz`, as pairs."""
    return min(
        best_seconds(lambda n=size: [plain_step(network, part) for part in xyz.split(2 * n)], 1)
        for size in (2, 8, 32)
    )


def training(network, clouds, name):
    xyz = resampled(clouds)
    baseline_s = plain_training_seconds(network, xyz)
    ours_s = min(
        best_seconds(lambda n=size: [our_step(network, part) for part in xyz.split(2 * n)], 1)
        for size in (2, 8, 32)
    )
    show_ratio(
        f"Point-Transformer, training on {len(clouds) // 2} {name} pairs",
        ours_s,
        baseline_s,
        "the plain one",
        2,
    )


def paper_network():
    torch.manual_seed(0)
    return disturb_norms(Network(PointTransformer(), RTMM(64))).eval()


def main():
    torch.set_num_threads(1)
    network, (clouds, name) = paper_network(), sample_clouds(128)
    matching(network, clouds, f"{name} crops", 3.5)
    distinct = np.random.default_rng(0).uniform(0, 1, (128, 128, 4)).astype(np.float32)
    matching(network, list(distinct), "crops of 128 distinct points", 2)
    encoding(network, clouds[:64], name)
    training(network, clouds[:64], name)


if __name__ == "__main__":
    main()
