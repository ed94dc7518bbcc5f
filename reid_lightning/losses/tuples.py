"""Metric losses over tuples, and HDML's hardness-aware augmentation (Zheng et al., CVPR 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

TRIPLET_MARGIN = 1.0


def distance(a: Tensor, b: Tensor) -> Tensor:
    """Euclidean, with a finite gradient at 0."""
    return ((a - b).square().sum(-1) + 1e-12).sqrt()


def pull_negatives(anchors: Tensor, positives: Tensor, negatives: Tensor, hardness: Tensor | float) -> Tensor:
    """Move negatives (N, K, D) toward their anchors (N, D), but no nearer than the positives (N, D).

    A `hardness` factor of 1 moves nothing, and 0 moves each as near as the positive.
    """
    anchors, near = anchors[:, None], distance(anchors, positives)[:, None]
    far = distance(anchors, negatives)
    share = torch.where(far > near, hardness + (1 - hardness) * near / far, 1.0)
    return anchors + share[..., None] * (negatives - anchors)


def triplet(anchors: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """Mean hinge on squared distances, for anchors and positives (N, D) and negatives (N, K, D)."""
    near, far = (anchors - positives).square().sum(-1), (anchors[:, None] - negatives).square().sum(-1)
    return F.relu(near[:, None] - far + TRIPLET_MARGIN).mean()


def n_pair(anchors: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
    """The softmax loss of each positive among its negatives, on Euclidean distances. Shapes as `triplet`."""
    distances = distance(anchors[:, None], torch.cat([positives[:, None], negatives], 1))
    return -(-distances).log_softmax(1)[:, 0].mean()


def loss_factor(scale: Tensor, loss: Tensor) -> Tensor:
    """exp(-scale / loss), which gives both the hardness factor and the real tuples' weight."""
    return torch.exp(-scale / loss.clamp(min=1e-20))
