"""The edges from centres to their neighbours, with those that resampling repeats computed once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_lightning.models.blocks import Dense
from reid_lightning.models.neighbours import gather
from reid_lightning.models.pooling import largest

_ROUND_LENGTH = 512  # oneDNN compiles a kernel for each new length


def _convolve(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    image, kernel = rows.contiguous()[None, :, None].permute(0, 3, 1, 2), weight.contiguous()[..., None, None]
    return torch.mkldnn_convolution(image, kernel, bias, (0, 0), (1, 1), (1, 1), 1)[0, :, :, 0].T


class _ConvolvedLinear(torch.autograd.Function):
    """`F.linear` as a 1 x 1 convolution. That goes to oneDNN, which is twice as fast as MKL on some CPUs."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return _convolve(rows, weight, bias).detach()  # not as a view, which could not be changed in place

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Any:
        rows, weight = context.saved_tensors
        return _convolve(upstream, weight.T, None), upstream.T @ rows, upstream.sum(0)


class _WeightedNorm(torch.autograd.Function):
    """Training batch norm of rows (E, C) that each stand for a share (E,) of the batch.

    Written out because autograd would pass over the rows twice as often.
    """

    @staticmethod
    def forward(context: Any, rows: Tensor, shares: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Any:
        mean = shares @ rows
        centred = rows - mean
        out = centred.square()
        variance = shares @ out
        inverse = torch.rsqrt(variance + eps)
        context.save_for_backward(centred, shares, gain, inverse)
        context.mark_non_differentiable(mean, variance)
        return torch.addcmul(bias, centred, gain * inverse, out=out), mean, variance

    @staticmethod
    def backward(context: Any, upstream: Tensor, *_: Any) -> Any:
        centred, shares, gain, inverse = context.saved_tensors
        scale, work = gain * inverse, upstream * centred
        of_bias, of_gain = upstream.sum(0), work.sum(0) * inverse
        torch.addcmul(-scale * of_bias, centred, -scale * inverse * of_gain, out=work)
        return work.mul_(shares[:, None]).addcmul_(upstream, scale), None, of_gain, of_bias, None


def _weighted_norm(norm: Any, rows: Tensor, counts: Tensor, total: int) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        rows, shares = rows.to(norm.weight.dtype), counts.to(norm.weight.dtype) / total
        out, mean, variance = _WeightedNorm.apply(rows, shares, norm.weight, norm.bias, norm.eps)
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * total / max(total - 1, 1), norm.momentum)
    norm.num_batches_tracked += 1
    return out


class Edges:
    """The edges of a batch as one flat list.

    Args:
        index: (B, S, k) the neighbours of each centre. The centres are the first S of N points.
        first: (B, N) each point's first occurrence, to fold repeats by. Folding makes sizes depend on the
            data, which would stall a GPU and which an exported graph cannot follow, so those go without.
    """

    def __init__(self, index: Tensor, first: Tensor) -> None:
        self._index, self._first = index, first[:, : index.shape[1]]
        self._counts: Tensor | None = None
        if index.device.type == "cpu" and not torch.compiler.is_exporting():
            centres, points = index.shape[1], first.shape[1]
            ones = torch.ones_like(self._first)
            repeats = torch.zeros_like(ones).scatter_add_(1, self._first, ones).flatten()
            kept = repeats.nonzero().squeeze(1)
            near = first.gather(1, index.flatten(1)).view(-1, index.shape[2])[kept]
            counts = near.new_zeros(len(kept), points).scatter_add_(
                1, near, repeats[kept, None].expand_as(near)
            )
            row, point = counts.nonzero().unbind(1)
            # Copies of the last edge, which count for nothing, round the length up.
            padding = -len(row) % _ROUND_LENGTH
            self._counts = F.pad(counts[row, point], (0, padding))
            row, point = (torch.cat([each, each[-1].expand(padding)]) for each in (row, point))
            self._centre = kept[row]
            self._point = self._centre // centres * points + point

    def linear(self, points: Tensor, on_offset: Tensor, on_centre: Tensor, bias: Tensor | None) -> Tensor:
        """(E, out): `on_offset @ (point - centre) + on_centre @ centre + bias`, for points (B, N, C).

        The map splits into one term per point and one per centre, so no product is taken per edge.
        """
        per_point = F.linear(points, on_offset)
        per_centre = F.linear(points[:, : self._index.shape[1]], on_centre - on_offset, bias)
        if self._counts is None:
            return (gather(per_point, self._index) + per_centre[:, :, None]).flatten(0, 2)
        edges = per_point.flatten(0, 1).index_select(0, self._point)
        return edges.add_(per_centre.flatten(0, 1).index_select(0, self._centre))

    def dense(self, layer: Dense, edges: Tensor) -> Tensor:
        """`layer(edges)`, with each edge counted as often as it occurs."""
        weight, bias = layer.affine()
        plain_float = edges.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if self._counts is None or not (plain_float and torch.backends.mkldnn.is_available()):
            return self.finish(layer, F.linear(edges, weight, bias))
        return self.finish(layer, _ConvolvedLinear.apply(edges, weight, bias))

    def finish(self, layer: Dense, edges: Tensor) -> Tensor:
        """`layer.finish`, with each edge counted as often as it occurs."""
        if self._counts is None or not layer.training:
            return layer.finish(edges)
        return _weighted_norm(layer.norm, edges, self._counts, self._index.numel())

    def largest(self, edges: Tensor) -> Tensor:
        """(B, S, C) the maximum over each centre's edges."""
        if self._counts is None:
            return largest(edges.unflatten(0, self._index.shape))
        if edges.requires_grad:  # this one is slower, but differentiates much faster
            starts = torch.searchsorted(self._centre, torch.arange(self._first.numel()))
            pooled = F.embedding_bag(torch.arange(len(edges)), edges, starts, mode="max")
        else:
            pooled = edges.new_full((self._first.numel(), edges.shape[1]), -torch.inf)
            pooled.scatter_reduce_(0, self._centre[:, None].expand_as(edges), edges, "amax")
        return gather(pooled.unflatten(0, self._first.shape), self._first)
