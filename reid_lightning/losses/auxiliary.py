"""The losses that Therien's thesis adds to the matching loss, and a contrastive one."""

import torch
import torch.nn.functional as F
from torch import Tensor

TRIPLET_MARGIN = 10.0
KL_MARGIN = 1.0
CONTRAST_SCALE = 8.0


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """0, with a gradient of 0, if no weight is positive."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-12)


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """(..., A, B) from (..., A, D) and (..., B, D), in at least float32."""
    with torch.autocast(a.device.type, enabled=False):
        a, b = (side.to(torch.promote_types(side.dtype, torch.float32)) for side in (a, b))
        return (a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT).clamp(min=0)


def triplet(vectors: Tensor, group: Tensor, positives: Tensor, weights: Tensor) -> Tensor:
    """For each pair, the mean hinge against every vector of another group; then their weighted sum.

    Args:
        vectors: (n, D).
        group: (n,), equal for the crops of one object.
        positives: (m, 2) indices of anchor and positive.
        weights: (m,), 0 for a pair that is not a positive.
    """
    anchor, positive = positives.T
    distances = (squared_distances(vectors, vectors) + 1e-12).sqrt()[anchor]
    hinges = F.relu(distances.gather(1, positive[:, None]) - distances + TRIPLET_MARGIN)
    others = group[anchor, None] != group
    return ((hinges * others).sum(1) / others.sum(1).clamp(min=1) * weights).sum()


def contrastive(tokens: Tensor, group: Tensor) -> Tensor:
    """Cross-entropy of finding, by cosine, each other crop of the same object among all the crops.

    Args:
        tokens: (n, L, D). Each of the L places is judged on its own.
        group: (n,), equal for the crops of one object.
    """
    unit = F.normalize(tokens.transpose(0, 1), dim=-1)
    itself = torch.eye(len(group), dtype=torch.bool, device=group.device)
    logs = ((unit @ unit.mT).float() * CONTRAST_SCALE).masked_fill(itself, -1e4).log_softmax(-1)
    return weighted_mean(-logs.mean(0), ((group[:, None] == group) & ~itself).float())


def kl(vectors: Tensor, pairs: Tensor, same: Tensor, weights: Tensor) -> Tensor:
    """Weighted sum that pulls the softmaxes of positives together and pushes those of negatives apart.

    The push stops at `KL_MARGIN`; without that the loss has no lower bound.
    """
    logs = vectors.float().log_softmax(1)
    first, second = logs[pairs[:, 0]], logs[pairs[:, 1]]
    divergence = (second.exp() * (second - first)).sum(1)
    return (torch.where(same > 0, divergence, F.relu(KL_MARGIN - divergence)) * weights).sum()


def chamfer(predicted_m: Tensor, target_m: Tensor) -> Tensor:
    """(B,) mean squared distance to the nearest point, summed over both directions, for (B, N, 3) clouds."""
    with torch.no_grad():
        distances = squared_distances(predicted_m, target_m)
    to_target = predicted_m - target_m.take_along_dim(distances.argmin(2)[..., None], 1)
    to_predicted = target_m - predicted_m.take_along_dim(distances.argmin(1)[..., None], 1)
    return to_target.square().sum(-1).mean(1) + to_predicted.square().sum(-1).mean(1)
