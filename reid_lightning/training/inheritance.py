"""How a preset, its bases, a sweep's variant and the command line override each other."""

import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from data_modules.errors import InputError
from reid_lightning import presets, run_folder

GROUPS = ("model", "data", "trainer")
_LENGTHS = ("trainer.max_epochs", "trainer.max_steps")
_MAX_BASES = 8


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted names that the command line uses."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _layers(config: str, beside: Path = Path(), depth: int = 0) -> list[tuple[str, dict[str, Any]]]:
    """The settings of a preset, a file or JSON text, after those of its `base`, each with its file's name.

    A sweep's `variant` is a labelled bundle of settings, which win over the others.
    """
    if depth > _MAX_BASES:
        raise InputError(f"{config} lies more than {_MAX_BASES} bases deep. Check `base:` for a loop.")
    if config.startswith("{"):
        try:
            name, settings = "", json.loads(config)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The text after --config is not valid JSON ({error}). Correct it.") from None
    else:
        path = presets.locate("preset", str(beside / config) if (beside / config).is_file() else config)
        name, settings, beside = path.stem, presets.read_yaml(path), path.parent
        if path.name == run_folder.CONFIG and settings.keys() >= {"out", "save_every_s"}:
            settings["out"] = None if depth else str(beside)  # a run's own file, wherever the run now lies
    for group in GROUPS:
        if settings.get(group, {}) is None:  # all its lines are commented out
            del settings[group]
    if not isinstance(variant := settings.pop("variant", {}), dict):
        raise InputError(
            f"The variant is {variant!r}. Give settings, such as {{label: wide, model.lr: 0.001}}."
        )
    variant.pop("label", None)
    base = variant.pop("base", settings.pop("base", None))
    below = [] if base is None else _layers(str(base), beside, depth + 1)
    return [*below, (name, settings), ("", variant)]


def _lifted_limit(layers: list[tuple[str, dict[str, Any]]], options: list[str]) -> dict[str, int]:
    """Lightning stops at the nearer limit, so a preset's epochs would cut short the steps that are asked for.

    A length therefore replaces that of the files below it. One from a sweep or an option is never lifted.
    """
    words = [word for option in options for word in option.split("=", 1)]
    typed = {name[2:]: value for name, value in pairwise(words) if name.startswith("--")}
    seen, asked, kept = set[str](), set[str](), set[str]()
    for file, settings in [*layers, ("", typed)]:
        flat = flatten(settings)
        if own := {name for name in _LENGTHS if str(flat.get(name)) not in ("None", "null", "-1")}:
            asked |= set() if file else own
            seen, kept = seen | own, asked | own
    return dict.fromkeys(seen - kept, -1)


def expand_configs(argv: Sequence[str]) -> tuple[list[str], str]:
    """The arguments with each `--config` spelt out and moved first, and the last preset's or file's name."""
    layers, others, arguments = [], [], iter(argv)
    for argument in arguments:
        option, equals, value = argument.partition("=")
        if option in ("--config", "-c"):
            layers += _layers(value if equals else next(arguments, ""))
        else:
            others.append(argument)
    layers.append(("", _lifted_limit(layers, others)))
    configs = [f"--config={json.dumps(settings, ensure_ascii=False)}" for _, settings in layers if settings]
    return configs + others, next((name for name, _ in reversed(layers) if name), "run")


class _ClassChanges:
    """Rewrites each class selection, in order, as a specification that keeps the earlier settings."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._class_names = {cls.__name__ for cls in classes}
        self._selected: dict[str, str] = {}

    def _read_specification(self, text: str) -> Any:
        """The mapping that a class's name, or a file with a `class_path`, stands for; otherwise `text`."""
        if text.rpartition(".")[2] in self._class_names:
            return {"class_path": text}
        if text.endswith((".yaml", ".yml", ".json")) and Path(text).is_file():
            content = presets.read_yaml(Path(text))
            return content if "class_path" in content else text
        return text

    def _rewrite_value(self, key: str, value: Any) -> Any:
        if key != "data" and key.partition(".")[0] != "model":
            return value
        value = self._read_specification(value) if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        if not isinstance(class_path := value.get("class_path"), str):
            return self._rewrite_mapping(value, f"{key}.")
        previous, self._selected[key] = self._selected.get(key), class_path.rpartition(".")[2]
        # Its `points` is an encoder, where that of every other encoder is a count.
        mode = {} if "FusionEncoder" in (previous, self._selected[key]) else {"prior_init_args": "keep"}
        others = {name: each for name, each in value.items() if name != "class_path"}
        return {"class_path": class_path} | mode | self._rewrite_mapping(others, f"{key}.")

    def _rewrite_mapping(self, settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        rewritten = {}
        for name, value in settings.items():
            if f"{name}".endswith(".class_path"):
                name, value = name.removesuffix(".class_path"), {"class_path": value}
            rewritten[name] = self._rewrite_value(f"{prefix}{name}".replace(".init_args", ""), value)
        return rewritten

    def rewrite_option(self, option: str, text: str) -> str:
        try:
            if option == "--config":
                return f"--config={json.dumps(self._rewrite_mapping(json.loads(text)), ensure_ascii=False)}"
            given = yaml.safe_load(text) if text.startswith("{") else text
        except (json.JSONDecodeError, yaml.YAMLError):
            return f"{option}={text}"  # the parser reports it
        ((key, value),) = self._rewrite_mapping({option.removeprefix("--"): given}).items()
        return f"{option}={text}" if value == given else f"--{key}={json.dumps(value, default=str)}"


def keep_inherited_settings(arguments: Sequence[str], classes: Iterable[type]) -> list[str]:
    """Make a change to one of `classes` keep the earlier settings that the new class accepts.

    jsonargparse discards them by default, so `--config fast --data WaymoDataModule` would lose the preset's
    sampler and batch size. `arguments` come from `expand_configs`.
    """
    changes, rewritten, remaining = _ClassChanges(classes), [], list(arguments)
    while remaining:
        option, equals, text = (argument := remaining.pop(0)).partition("=")
        if option.partition(".")[0] in ("--config", "--model", "--data") and not option.endswith(".help"):
            if equals:
                argument = changes.rewrite_option(option, text)
            elif remaining and not remaining[0].startswith("--"):
                argument = changes.rewrite_option(option, remaining.pop(0))
        rewritten.append(argument)
    return rewritten
