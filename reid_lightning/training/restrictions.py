"""What settings may ask for. A settings file may be a stranger's."""

import json
import re
from collections.abc import Iterable
from typing import Any

import yaml
from jsonargparse import get_loader, set_loader, set_parsing_settings
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch import accelerators, callbacks, loggers, plugins, profilers, strategies

from data_modules.errors import InputError
from reid_lightning import presets

_TRAINER_PARTS = (
    accelerators.Accelerator,
    callbacks.Callback,
    CheckpointIO,
    ClusterEnvironment,
    loggers.Logger,
    plugins.Precision,
    profilers.Profiler,
    strategies.Strategy,
)
_HOSTED_LOGGERS = ("CometLogger", "LitLogger", "MLFlowLogger", "NeptuneLogger", "WandbLogger", "_RunLogger")
_load_yaml = get_loader("yaml")


def with_subclasses(bases: Iterable[type]) -> list[type]:
    classes = list(bases)
    for cls in classes:
        classes += cls.__subclasses__()
    return classes


def _load_value(text: str) -> Any:
    """jsonargparse reads every value, and any file that one names, as YAML."""
    if ": " in text and "\n" not in text and not text.lstrip().startswith(("{", "[")):
        return text  # such as a path with a colon
    if "*" in text:
        presets.check_size(yaml.compose(text, yaml.SafeLoader))
    return _load_yaml(text)


def restrict_parsing(own: Iterable[type]) -> None:
    """Let settings name only classes that are loaded already, so that reading them imports nothing."""
    paths = [
        f"{cls.__module__.rsplit('.', levels)[0]}.{cls.__qualname__}"  # packages offer their modules' classes
        for cls in (*own, *with_subclasses(_TRAINER_PARTS))
        if cls.__name__ not in _HOSTED_LOGGERS
        for levels in range(cls.__module__.count(".") + 1)
    ]
    allowed = [path for path in paths if all(map(str.isidentifier, path.split(".")))]
    set_parsing_settings(
        import_path_denylist=["*"], import_path_allowlist=allowed, paths_from_file_enabled=False
    )
    set_loader("yaml", _load_value, exceptions=(yaml.YAMLError,))


def check_trainer(trainer: dict[str, Any]) -> None:
    """Reject Trainer settings that would reach another machine."""
    for name, value in trainer.items():
        if re.search("://|::", json.dumps(value)) or (name == "model_registry" and value):
            raise InputError(f"trainer.{name} names a place beyond this machine. Give a local path.")
