"""Constructor arguments as plain values, so that a checkpoint that holds them loads without running code."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from data_modules.errors import InputError
from data_modules.files import read_text


def _to_plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return [_to_plain(each) for each in value]
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {_to_plain(name): _to_plain(each) for name, each in value.items()}
    raise TypeError(type(value).__name__)


def select_plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that have a plain form. A caller passes the others again when loading."""
    plain = {}
    for name, value in arguments.items():
        with suppress(TypeError):
            plain[name] = _to_plain(value)
    return plain


def read_run_arguments(checkpoint_path: Any, group: str) -> dict[str, Any] | None:
    """The "model" or "data" arguments of a format 1 checkpoint, which only its run's `config.yaml` holds."""
    if not isinstance(checkpoint_path, str | Path) or Path(checkpoint_path).name != "last.ckpt":
        return None
    if not (path := Path(checkpoint_path).with_name("config.yaml")).is_file():
        return None
    try:
        config = yaml.safe_load(read_text(path))
        arguments = dict(config[group]["init_args"])
        if group == "data" and arguments.get("seed") is None:
            arguments["seed"] = config["seed_everything"]
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        raise InputError(f"{path} has no `{group}.init_args`. Restore the run's own file.") from None
    return arguments
