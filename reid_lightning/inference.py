"""Running a network over many crops and pairs, in chunks that stay in the cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from data_modules.batches import Block
from data_modules.crops import Crops
from data_modules.errors import InputError
from reid_lightning.models.interface import State
from reid_lightning.models.network import Network

_CPU_TOKENS = 4096  # per chunk of pairs, and per side
_GPU_FACTOR = 64


def check_device(device: str | torch.device) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError):  # torch asserts that it was built for CUDA
        found = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise InputError(f"There is no device '{device}' here. Choose from: {', '.join(found)}.") from None


def _scale(device: torch.device) -> int:
    return torch.get_num_threads() if device.type == "cpu" else _GPU_FACTOR


def encode(network: Network, crops: Crops) -> State:
    """The state of at least one crop, on the network's device."""
    device, dtype = network.calibration.device, network.calibration.dtype
    crops = crops._replace(points=crops.points.to(dtype), counts=crops.counts.to(dtype))
    size = network.encoder.crops_per_chunk * _scale(device)
    starts = range(0, len(crops.counts), size)
    return State.join(
        [network.encode(crops.select(slice(start, start + size)).to(device)) for start in starts]
    )


def _lengths(state: State) -> Tensor:
    """(B,) on the host: how many leading tokens of each observation count."""
    if "weights" not in state.per_token:
        return torch.ones(len(state["known"]), dtype=torch.int64)
    counts = (state["weights"] > 0).cpu()
    return (counts * torch.arange(1, counts.shape[1] + 1)).amax(1)


def _runs(lengths: Tensor, tokens: int, most: int) -> Iterator[tuple[Tensor, int]]:
    """Groups of at most `most` similar lengths that hold about `tokens` in all, each with its longest."""
    lengths, order = lengths.sort(descending=True, stable=True)
    start = 0
    while start < len(order):
        longest = int(lengths[start])
        size = max(1, min(most, tokens // longest))
        yield order[start : start + size], longest
        start += size


def score_grid(network: Network, a: State, b: State) -> Tensor:
    """(A, B) logits for all pairs."""
    device = network.calibration.device
    lengths_a, lengths_b = _lengths(a), _lengths(b)
    logits = torch.empty(len(lengths_a), len(lengths_b), dtype=torch.float32, device=device)
    tokens = _CPU_TOKENS * _scale(device)
    side = max(1, int((tokens / max(lengths_a.float().mean(), lengths_b.float().mean())) ** 0.5))
    for rows, length_a in _runs(lengths_a, tokens, side):
        rows = rows.to(device)[:, None]
        left = a.take(rows, length_a)
        most = tokens // (len(rows) * length_a)
        for columns, length_b in _runs(lengths_b, tokens // len(rows), most):
            columns = columns.to(device)[None]
            logits[rows, columns] = network.compare(left, b.take(columns, length_b)).float()
    return logits


def score_pairs(network: Network, a: State, b: State, pairs: Tensor) -> Tensor:
    """(M,) logits for pairs (M, 2) of an index into `a` and one into `b`."""
    device, pairs = network.calibration.device, pairs.cpu()
    lengths = torch.stack([_lengths(a)[pairs[:, 0]], _lengths(b)[pairs[:, 1]]], 1)
    logits = torch.empty(len(pairs), dtype=torch.float32, device=device)
    for chosen, _ in _runs(lengths.amax(1), _CPU_TOKENS * _scale(device), len(pairs)):
        length_a, length_b = lengths[chosen].amax(0).tolist()
        first, second = pairs[chosen].to(device).T
        logits[chosen.to(device)] = network.compare(a.take(first, length_a), b.take(second, length_b)).float()
    return logits


def score_block(network: Network, block: Block) -> Tensor:
    """(m,) logits for a block's pairs."""
    if not len(block.slots):
        return torch.empty(0, dtype=torch.float32, device=network.calibration.device)
    state = encode(network, block.crops)
    return score_pairs(network, state, state, block.pairs)
