"""The classes that a checkpoint may build, and the plain description from which it builds them."""

import functools
import importlib
import inspect
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from torch import nn

from data_modules.errors import InputError

ENTRY_POINT_GROUP = "reid_lightning.models"
PLUGINS_VARIABLE = "REID_PLUGINS"
_MAX_SIZE = 2**16  # of any width, depth or count that our own classes take
_CLASSES: dict[str, type[nn.Module]] = {}


def register[Class: type[nn.Module]](cls: Class) -> Class:
    """Let checkpoints build `cls`. Its arguments must be plain values, or other registered modules."""
    if _CLASSES.setdefault(cls.__name__, cls) is not cls:
        raise ValueError(f"Another class is already registered as {cls.__name__}. Rename yours.")
    construct = cls.__init__

    @functools.wraps(construct)
    def construct_and_remember(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        bound = inspect.signature(construct).bind(self, *args, **kwargs)
        bound.apply_defaults()  # so that a later change of defaults cannot alter a stored model
        named = dict(zip(list(bound.arguments)[1:], bound.args[1:], strict=False))
        vars(self)["arguments"] = named | bound.kwargs

    cls.__init__ = construct_and_remember  # type: ignore[method-assign]
    return cls


def load_plugins() -> None:
    """Register installed packages' classes, and those in the Python files that `REID_PLUGINS` lists."""
    _load_entry_points()
    for path in map(Path, filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep))):
        if path.suffix != ".py" or not path.is_file():
            raise InputError(f"{PLUGINS_VARIABLE} names {path}, which is no Python file. Correct it.")
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        if not path.samefile(getattr(importlib.import_module(path.stem), "__file__", None) or folder):
            raise InputError(f"Another module is already called {path.stem}. Rename {path}.")


def registered() -> list[type[nn.Module]]:
    return list(_CLASSES.values())


@functools.cache
def _load_entry_points() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        if (cls := entry_point.load()) not in _CLASSES.values():
            register(cls)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)


def describe(module: nn.Module) -> dict[str, Any]:
    name = type(module).__name__
    if _CLASSES.get(name) is not type(module):
        raise InputError(
            f"{name} cannot go into a checkpoint. Decorate it with reid_lightning.models.register."
        )
    arguments = {
        key: describe(value) if isinstance(value, nn.Module) else value
        for key, value in vars(module)["arguments"].items()
    }
    if odd := [key for key, value in arguments.items() if not _is_plain(value)]:
        raise InputError(
            f"A checkpoint cannot hold the argument {odd[0]} of {name}. Make it a number, a string, a list "
            "of those, or a registered module."
        )
    return {"class": name, "arguments": arguments}


def build(description: dict[str, Any]) -> Any:
    """The module that `describe` described, untrained. Nothing is downloaded."""
    name = description["class"]
    if name not in _CLASSES:
        load_plugins()
    if name not in _CLASSES:
        raise InputError(
            f"The checkpoint needs the class {name}, which is not registered. Name its file in "
            f"{PLUGINS_VARIABLE}, or install the package that offers it. See docs/adding-a-model.md."
        )
    arguments = {
        key: build(value) if isinstance(value, dict) and "class" in value else value
        for key, value in description["arguments"].items()
    }
    if _CLASSES[name].__module__.startswith(f"{__package__}."):
        for key, value in arguments.items():
            if isinstance(value, int) and value > _MAX_SIZE:
                raise ValueError(f"{key} of {name} is over the limit of {_MAX_SIZE}")
    if "pretrained" in arguments:
        arguments["pretrained"] = False  # the checkpoint holds the weights
    return _CLASSES[name](**arguments)
