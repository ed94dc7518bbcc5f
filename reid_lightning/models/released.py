"""The point weights that Therien et al. released, under our tensor names and in our box frame."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_modules.errors import InputError
from reid_lightning.models.network import Network

_ALIGN = r"^encoder\.align_(points|features)\."
# Applied in order to one of our names, they give the authors' name.
_RENAMES: list[tuple[str, Any]] = [
    (r"^head\.first\.", "cross_stage1."),
    (r"^head\.second\.", "cross_stage2."),
    (r"^head\.classifier\.", "match_head."),
    (r"^encoder\.neck\.", "downsample."),
    (r"\.(first|second)\.([01])\.", lambda m: f".{('linear', 'norm')[int(m[2])]}{1 + (m[1] == 'second')}."),
    (r"\.shortcut\.", ".transform."),
    # Point-Transformer
    (r"^encoder\.down\.(\d)\.edges\.(\d)\.linear", r"backbone.SA_modules.\1.mlp_convs.\2"),
    (r"^encoder\.down\.(\d)\.edges\.(\d)\.norm", r"backbone.SA_modules.\1.mlp_bns.\2"),
    (r"^encoder\.down\.(\d)\.attention", r"backbone.SA_modules.\1.self_attention"),
    (r"^encoder\.up\.(\d)", r"backbone.FP_modules.\1.interpolation"),
    (r"^encoder\.output", "backbone.cov_final"),
    # PointNet
    (_ALIGN + "matrix", r"encoder.align_\1.fc3"),
    (_ALIGN + r"layers\.([34])\.linear", lambda m: f"encoder.align_{m[1]}.fc{int(m[2]) - 2}"),
    (r"\.layers\.(\d)\.(linear|norm)", lambda m: f".{'conv' if m[2] == 'linear' else 'bn'}{int(m[1]) + 1}"),
    (_ALIGN, lambda m: f"backbone.feat.{'stn' if m[1] == 'points' else 'fstn'}."),
    (r"^encoder\.(conv|bn)", r"backbone.feat.\1"),
    # DGCNN
    (r"^encoder\.joined", "encoder.edges.4"),
    (
        r"^encoder\.edges\.(\d)\.(linear|norm)",
        lambda m: f"backbone.conv{int(m[1]) + 1}.{int(m[2] == 'norm')}",
    ),
    # Attention units
    (r"interpolation\.position", "interpolation.pos_mlp2"),
    (r"\.position\.", ".pos_mlp."),
    (r"\.(query|key|value)\.", lambda m: f".{m[1][0]}_proj."),
    (r"\.expand\.", ".mlp.0."),
    (r"\.contract\.", ".mlp.2."),
    (r"\.message_norm\.", ".norm1."),
    (r"\.output_norm\.", ".norm2."),
]
# Stored by the authors but never used, or stored twice.
_DEAD = re.compile(r"backbone\.(FP_modules\.\d\.mlp_(convs|bns)|bn\d)\.")
# Weights whose first three input columns read x, y and z.
_READS_XYZ = re.compile(
    r"(position\.0|down\.\d\.edges\.0\.linear|up\.0\.(query|expand)|align_points\.layers\.0\.linear"
    r"|encoder\.layers\.0\.linear|encoder\.edges\.0\.linear)\.weight$"
)


def stored_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _turn(weights: dict[str, Tensor]) -> None:
    """Make weights that expect nuScenes' frame (front -y, left +x) take ours, exactly."""
    theirs_from_ours = torch.tensor([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    for name, weight in weights.items():
        turn = theirs_from_ours.to(weight.dtype)
        if _READS_XYZ.search(name):
            for start in (0, 3) if name.startswith("encoder.edges") else (0,):  # DGCNN: offset, then centre
                weight[:, start : start + 3] = weight[:, start : start + 3] @ turn
        elif name.startswith("encoder.align_points.matrix"):  # a 3 x 3 matrix that acts on points
            weights[name] = torch.einsum(
                "ai,ab...,bj->ij...", turn, weight.unflatten(0, (3, 3)), turn
            ).flatten(0, 1)


def import_weights(network: Network, stored: Any, nuscenes_frame: bool, origin: Path) -> None:
    """Fill `network` from the authors' `state_dict`. Every live tensor must be there, and none besides."""
    if not (isinstance(stored, dict) and all(isinstance(name, str) for name in stored)):
        raise InputError(f"{origin} holds no named weights. Give one of the authors' .pth files.")
    stored = {name.removeprefix("module."): value for name, value in stored.items()}
    weights, remedy = network.state_dict(), "Give the --config of the model that it holds."
    for name in [name for name in weights if name != "calibration"]:
        theirs, shape = stored_name(name), weights[name].shape
        if not isinstance(tensor := stored.pop(theirs, None), Tensor):
            raise InputError(f"{origin} has no tensor {theirs}. {remedy}")
        if tensor.shape not in (shape, (*shape, 1), (*shape, 1, 1)):  # 1 x 1 convolutions are linear maps
            raise InputError(f"{theirs} of {origin} is {list(tensor.shape)}, not {list(shape)}. {remedy}")
        weights[name] = tensor.reshape(shape).to(weights[name].dtype, copy=True)
    if unused := [name for name in stored if not _DEAD.match(name)]:
        raise InputError(f"{origin} has the tensor {unused[0]}, for which this model has no place. {remedy}")
    if nuscenes_frame:
        _turn(weights)
    network.load_state_dict(weights)
