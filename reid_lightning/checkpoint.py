"""The checkpoint format: a Lightning checkpoint with a header from which the network is rebuilt."""

import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

import reid_lightning.models  # noqa: F401 (registers the built-in classes)
from data_modules.crops import Inputs
from data_modules.errors import InputError
from data_modules.files import atomic_path
from reid_lightning.models.registry import build, describe

FORMAT_VERSION = 2  # 2 added the hyperparameters of the task and the DataModule
HEADER = "reid_lightning"
_PREFIX = "network."
_MAX_INFLATION = 10  # torch stores its records as they are, and weights hardly compress
_SPARE_TENSORS, _SPARE_VALUES = 100, 2**22  # constructors may build layers that they then drop


def header(network: nn.Module, kind: str, simulated: bool) -> dict[str, Any]:
    """What a checkpoint holds under `HEADER`. `kind` is "matcher" or "refiner"."""
    inputs = getattr(network, "inputs", None)
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "network": describe(network),
        "inputs": asdict(inputs) if isinstance(inputs, Inputs) else None,
        "trained_on_simulated": simulated,
    }


def write(path: Path, checkpoint: dict[str, Any]) -> None:
    """Replace `path` only once the new file is whole."""
    with atomic_path(path) as partial, partial.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch hides the disk's error behind its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def save_network(path: Path, network: nn.Module, kind: str = "matcher", simulated: bool = False) -> None:
    """A checkpoint with the network alone: enough to match and to fine-tune, but not to resume."""
    write(path, {HEADER: header(network, kind, simulated), "state_dict": network.state_dict(prefix=_PREFIX)})


def _is_intact(path: Path) -> bool:
    """torch writes checksums but never reads them, so a flipped bit would load as another weight."""
    if not zipfile.is_zipfile(path):
        return True  # the format before PyTorch 1.6, or a cut-off file that torch will refuse
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(record.file_size for record in archive.infolist())
        return unpacked <= _MAX_INFLATION * path.stat().st_size and archive.testzip() is None


def read_tensors(path: Path) -> dict[str, Any]:
    """Any PyTorch file of tensors and plain values. No code in it is run."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint {path}. Give a file such as RUN/last.ckpt.")
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True) if _is_intact(path) else None
    except PermissionError:
        raise
    except Exception:  # the unpickler raises almost anything on a damaged file
        content = None
    if not isinstance(content, dict):
        raise InputError(
            f"{path} is cut off or damaged, or holds more than tensors and plain values. Copy it again."
        )
    return content


def read(path: Path, kind: str | None = None) -> dict[str, Any]:
    checkpoint = read_tensors(path)
    found = checkpoint.get(HEADER)
    if not (isinstance(found, dict) and isinstance(found.get("format_version"), int)):
        raise InputError(
            f"{path} is not one of our checkpoints. For the paper's, see `reid convert-checkpoint`."
        )
    if found.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has the newer format {found.get('format_version')}. Upgrade reid-lightning."
        )
    weights = checkpoint.get("state_dict")
    if not (isinstance(weights, dict) and all(isinstance(name, str) for name in weights)):
        raise InputError(f"{path} holds no weights. Give a file such as RUN/last.ckpt.")
    if kind is not None and found.get("kind") != kind:
        raise InputError(f"{path} holds a {found.get('kind')}, not a {kind}. Give a {kind}'s checkpoint.")
    return checkpoint


def load_weights(network: nn.Module, weights: dict[str, Any], origin: Path) -> None:
    """Load every tensor, or name the first that is missing, misshapen or left over."""
    wanted = network.state_dict()
    for name in {**wanted, **weights}:
        shapes = [
            tuple(side[name].shape) if isinstance(side.get(name), torch.Tensor) else "absent"
            for side in (weights, wanted)
        ]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"{origin} does not fit the model: {name} is {shapes[0]} there and {shapes[1]} here. "
                "Use the configuration that it was trained with."
            )
    if spoilt := [name for name, value in weights.items() if name in wanted and _has_nan(value)]:
        raise InputError(f"{origin} has NaN in {spoilt[0]}. Train it again, with a lower learning rate.")
    network.load_state_dict(weights)


def _has_nan(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.isnan().any())


def network_weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    weights = checkpoint["state_dict"]
    return {name.removeprefix(_PREFIX): value for name, value in weights.items() if name.startswith(_PREFIX)}


@contextmanager
def _building_at_most(tensors: int, values: int) -> Iterator[None]:
    """Stop a constructor at the parameter that goes over, before its memory is touched."""
    thread = threading.get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal tensors, values
        if threading.get_ident() == thread and not nn.parameter.is_lazy(parameter):
            tensors, values = tensors - 1, values - parameter.numel()
            if min(tensors, values) < 0:
                raise ValueError("it is far larger than the weights in the file")

    with register_module_parameter_registration_hook(count):
        yield


@contextmanager
def limit_construction(checkpoint: dict[str, Any], origin: Path) -> Iterator[None]:
    """For building what `checkpoint` describes: no larger than its file, and with the caller's RNG kept."""
    tensor_limit = 2 * len(checkpoint["state_dict"]) + _SPARE_TENSORS
    with (
        _building_at_most(tensor_limit, origin.stat().st_size + _SPARE_VALUES),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def rebuild(checkpoint: dict[str, Any], origin: Path) -> Any:
    """The trained network, in evaluation mode."""
    found, weights = checkpoint[HEADER], network_weights(checkpoint)
    try:
        with limit_construction(checkpoint, origin):
            network = build(found["network"])
        if found["inputs"] is not None:
            network.inputs = Inputs(**found["inputs"])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{origin} describes a model that cannot be built ({error!s:.150}). Train it again."
        ) from None
    load_weights(network, weights, origin)
    return network.eval()
