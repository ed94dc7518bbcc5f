"""Overrides that make any trial quick to try out."""

from typing import Any

from data_modules.simulator import smoke_data
from reid_lightning.training.inheritance import flatten
from reid_lightning.training.settings import FitSettings

# By a setting's last name, wherever it occurs.
_SMOKE = {
    "batch_size": 4,
    "evaluation_pairs": 16,
    "gallery_identities": 0,
    "pretrained": False,
    "image_px": 32,
    "train_share": 1.0,
    "max_epochs": 2,
    "max_steps": 2,
    "limit_train_batches": 1,
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
}
_POINTS = 128  # the most that a crop keeps


def resolve(arguments: list[str]) -> dict[str, Any]:
    """Every setting of a `reid fit` command line, by dotted name. A wrong one raises `InputError`."""
    return flatten(FitSettings(arguments, build=False).resolved())


def overriding(settings: dict[str, Any], changes: dict[str, Any]) -> list[str]:
    """Options that give each of `settings` whose last name is in `changes` its value there."""
    last_names = {name: name.rpartition(".")[2] for name in settings}
    return [f"--{name}={str(changes[last]).lower()}" for name, last in last_names.items() if last in changes]


def smoke_overrides(arguments: list[str]) -> list[str]:
    data = [f"--data.root={smoke_data()}", "--data.val_root=null"]
    settings = resolve(arguments + data)
    large = {name: value for name, value in settings.items() if isinstance(value, int) and value > _POINTS}
    return [*data, *overriding(settings, _SMOKE), *overriding(large, {"points": _POINTS})]
