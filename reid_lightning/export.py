"""A network as two ONNX graphs, which hold the resampling too and so need nothing of ours to run."""

import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from data_modules.crops import Crops, Inputs, fixed_fractions, make_crops
from data_modules.errors import InputError
from data_modules.files import atomic_path, write_json
from reid_lightning.matcher import Matcher
from reid_lightning.models.interface import State
from reid_lightning.models.network import Network

FORMAT_VERSION = 1
ENCODER, HEAD, DESCRIPTION = "encoder.onnx", "head.onnx", "model.json"
_TOLERANCE = 1e-3  # of a logit, or of its size where that is above 1
_CHECKED_COUNTS = (1, 3, 17, 40, 64, 128, 129, 300, 1024, 2500, 0)


class _Encoder(nn.Module):
    """Padded clouds and resized images to one flat encoding each."""

    fractions: Tensor

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network, inputs = network, network.inputs
        if inputs.points:
            self.register_buffer(
                "fractions", torch.from_numpy(fixed_fractions(inputs.points, inputs.resampling))
            )

    def _resample(self, points: Tensor, counts: Tensor) -> Tensor:
        index = (self.fractions[counts.clamp(max=len(self.fractions) - 1)] * counts[:, None]).long()
        chosen = points.gather(1, index[..., None].expand(-1, -1, points.shape[2]))
        return nn.functional.pad(torch.where(counts[:, None, None] > 0, chosen, 0), (0, 4 - points.shape[2]))

    def forward(self, given: dict[str, Tensor]) -> Tensor:
        size = next(iter(given.values())).shape[0]
        counts = given.get("counts", torch.zeros(size))
        crops = Crops(
            self._resample(given["points"], counts) if "points" in given else torch.zeros(size, 0, 4),
            counts.float(),
            given.get("images", torch.zeros(size, 0, 0, 3, dtype=torch.uint8)).permute(0, 3, 1, 2),
            given.get("has_image", torch.full((size,), "images" in given)),
        )
        state = self.network.encode(crops)
        return torch.cat(
            [part.reshape(size, -1).float() for part in (state.per_token | state.per_crop).values()], 1
        )


class _Head(nn.Module):
    """Flat encodings (A, E) and (B, E) to logits (A, B)."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.layout = network.encode(make_crops(None, np.arange(1), [None], network.inputs))

    def _state(self, encodings: Tensor) -> State:
        likes = self.layout.per_token | self.layout.per_crop
        flat = encodings.split([like.numel() for like in likes.values()], -1)
        parts = {
            name: part.reshape(*encodings.shape[:2], *like.shape[1:]).to(like.dtype)
            for (name, like), part in zip(likes.items(), flat, strict=True)
        }
        return State({name: parts.pop(name) for name in self.layout.per_token}, parts)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.network.compare(self._state(a[:, None]), self._state(b[None]))


def _trial_inputs(inputs: Inputs, counts: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Random crops of the sizes that real ones have, as the encoder graph takes them."""
    rng, given = np.random.default_rng(0), {}
    if inputs.points:
        points = rng.uniform([-1, -1, -1, 0], 1, (len(counts), max(counts), 4))
        points *= rng.uniform([0.3, 0.3, 0.6, 0.2], [2.5, 1, 1, 1], (len(counts), 1, 4))
        given = {"points": points[..., : 3 + inputs.intensity].astype(np.float32), "counts": np.array(counts)}
    if inputs.image_px:
        given["images"] = rng.integers(
            256, size=(len(counts), inputs.image_px, inputs.image_px, 3), dtype=np.uint8
        )
    if inputs.image_px and inputs.points:
        given["has_image"] = np.arange(len(counts)) % 3 != 0
        given["images"][~given["has_image"]] = 0
    return given


def _graph(module: nn.Module, arguments: tuple, sizes: tuple, inputs: list[str], output: str) -> bytes:
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                module.eval(),
                arguments,
                input_names=inputs,
                output_names=[output],
                dynamic_shapes=sizes,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise InputError(f"This model cannot be written as ONNX ({cause}). Use `Matcher` for it.") from error
    return program.model_proto.SerializeToString()


def _largest_error(network: Network, encoder: bytes, head: bytes) -> float:
    """Against `Matcher`, at other sizes than those that were traced."""
    given, count = _trial_inputs(network.inputs, _CHECKED_COUNTS), len(_CHECKED_COUNTS)
    (encodings,) = onnxruntime.InferenceSession(encoder).run(None, given)
    (logits,) = onnxruntime.InferenceSession(head).run(None, {"a": encodings[4:], "b": encodings})
    clouds = images = None
    if "points" in given:
        clouds = [points[:size] for points, size in zip(given["points"], given["counts"], strict=True)]
    if "images" in given:
        shown = given.get("has_image", np.ones(count, bool))
        images = [image if there else None for image, there in zip(given["images"], shown, strict=True)]
    matcher = Matcher(network)
    ours = matcher.encode(clouds, images)
    expected = matcher.score(ours[4:], ours)
    return float((np.abs(logits - expected) / np.maximum(np.abs(expected), 1)).max())


@torch.no_grad()
def export(network: Network, folder: Path) -> float:
    """Write the graphs and their description, and return how far their logits are from PyTorch's."""
    network = network.eval().requires_grad_(False)
    traced = {
        name: torch.from_numpy(value) for name, value in _trial_inputs(network.inputs, (5, 90, 200)).items()
    }
    sizes = {name: {0: "crops", 1: "points"} if name == "points" else {0: "crops"} for name in traced}
    encoder = _graph(_Encoder(network), (traced, {}), (sizes,), list(traced), "encodings")
    encodings = _Encoder(network)(traced)
    head = _graph(
        _Head(network), (encodings, encodings[:2].clone()), ({0: "A"}, {0: "B"}), ["a", "b"], "logits"
    )
    if not (error := _largest_error(network, encoder, head)) < _TOLERANCE:
        raise InputError(
            f"The ONNX logits are up to {error:.2g} from PyTorch's, so nothing was written. Use `Matcher`."
        )
    facts = {"inputs": asdict(network.inputs), "encoding_size": encodings.shape[1], "largest_error": error}
    with atomic_path(folder / ENCODER) as encoder_file, atomic_path(folder / HEAD) as head_file:
        encoder_file.write_bytes(encoder)
        head_file.write_bytes(head)  # none appears until the disk has had room for all
        write_json(folder / DESCRIPTION, {"format_version": FORMAT_VERSION, **facts})
    return error
