"""Nearest neighbours and repeated points."""

import torch
from torch import Tensor


@torch.no_grad()
def nearest(centres: Tensor, points: Tensor, k: int) -> Tensor:
    """(B, S, k) indices of each centre's nearest points, in no order. Inputs are (B, S, C) and (B, N, C)."""
    with torch.autocast(centres.device.type, enabled=False):
        exact = torch.promote_types(points.dtype, torch.float32)
        centres, points = centres.to(exact), points.to(exact)
        if points.shape[-1] == 3:
            # Differences round alike in every batch, so near ties never flip. A matrix product may not.
            distances = centres.new_zeros(*centres.shape[:2], points.shape[1])
            for centre, point in zip(centres.unbind(-1), points.mT.contiguous().unbind(1), strict=True):
                distances += (centre[:, :, None] - point[:, None]).square_()
        else:
            distances = torch.baddbmm(points.square().sum(-1)[:, None], centres, points.mT, alpha=-2)
    return distances.topk(min(k, points.shape[1]), largest=False, sorted=False).indices


def gather(values: Tensor, index: Tensor) -> Tensor:
    """Rows of `values` (B, N, C) at `index` (B, ...), as (B, ..., C)."""
    offsets = torch.arange(values.shape[0], device=values.device) * values.shape[1]
    rows = (index.flatten(1) + offsets[:, None]).flatten()
    return values.flatten(0, 1).index_select(0, rows).view(*index.shape, values.shape[-1])


def first_occurrences(points: Tensor) -> Tensor:
    """(B, N) for each of the points (B, N, C), the index of the first one that equals it."""
    equal = torch.ones(*points.shape[:2], points.shape[1], dtype=torch.bool, device=points.device)
    for channel in points.mT.contiguous().unbind(1):
        equal &= channel[:, :, None] == channel[:, None]
    return equal.to(torch.uint8).argmax(-1)
