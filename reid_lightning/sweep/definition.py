"""A sweep file in W&B's format, read and checked."""

import itertools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_modules.errors import InputError, unknown_name
from reid_lightning import presets
from reid_lightning.sweep.hyperband import Hyperband, parse_hyperband
from reid_lightning.sweep.space import Parameter, get_integer, is_number, parse_parameters, with_numbers

Option = tuple[str, str]
MAX_TRIALS = 2000
DEFAULT_RUN_CAP = 20  # W&B would draw for ever
TRIAL_JSON = "${args_json}"
_KEYS = ("name", "description", "method", "metric", "parameters", "run_cap", "early_terminate", "command")
_HOSTED_KEYS = ("program", "project", "entity")
_METHODS = ("grid", "random", "bayes")
HOSTED_METRIC_KEYS = ("impute", "impute_while_running")
_METRIC_KEYS = ("name", "goal", "target", *HOSTED_METRIC_KEYS)


@dataclass(frozen=True)
class Sweep:
    name: str
    description: str
    method: str
    metric: str
    goal: str
    target: float | None  # no trial starts once a finished one has reached this metric value
    parameters: list[Parameter]
    size: int  # the most trials that it runs
    hyperband: Hyperband | None
    options: list[Option]  # of `reid fit`, with TRIAL_JSON where a trial's settings go
    content: dict[str, Any]  # the whole file

    @property
    def sign(self) -> int:
        """Multiplies the metric so that higher is better."""
        return 1 if self.goal == "maximize" else -1

    def grid(self) -> list[dict[str, Any]]:
        """Each trial's values by parameter name. The file's last parameter changes fastest.

        W&B iterates over the parameters in alphabetical order, which decides the points that `run_cap` keeps.
        """
        values = {each.name: each.values or () for each in self.parameters}
        alphabetical = [each.name for each in sorted(self.parameters, key=lambda each: each.path)]
        product = itertools.product(*(range(min(len(values[name]), self.size)) for name in alphabetical))
        points = [dict(zip(alphabetical, each, strict=True)) for each in itertools.islice(product, self.size)]
        points.sort(key=lambda indices: [indices[name] for name in values])
        return [{name: values[name][indices[name]] for name in values} for indices in points]

    def settings(self, values: dict[str, Any]) -> dict[str, Any]:
        """A trial's values, nested as `wandb agent` passes them."""
        settings: dict[str, Any] = {}
        for parameter in self.parameters:
            holder = settings
            for part in parameter.path[:-1]:
                holder = holder.setdefault(part, {})
            holder[parameter.path[-1]] = values[parameter.name]
        return settings

    def shown(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values that tell a trial from the others, each as one table cell."""
        return {each.name: _label(each.name, values[each.name]) for each in self.parameters if each.varies}


def _label(name: str, value: Any) -> Any:
    if name == "base":
        return Path(str(value)).stem
    if isinstance(value, dict) and "label" in value:
        return str(value["label"])
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def _anchor_bases(specs: Any, folder: Path) -> None:
    """Make a `base` that names a file absolute, looking beside the sweep file first."""

    def anchored(base: Any) -> Any:
        files = [path for path in (folder / str(base), Path(str(base))) if path.is_file()]
        return str(files[0].resolve()) if files else base

    for name in ("base", "variant"):
        spec = specs.get(name, {})
        if "min" in spec or "mu" in spec:
            raise InputError(f"`{name}` is no number. Give it `value` or `values`.")
        places = [(spec, "value")] if "value" in spec else []
        for holder, key in places + [(spec["values"], i) for i in range(len(spec.get("values", [])))]:
            if name == "base":
                holder[key] = anchored(holder[key])
            elif not isinstance(holder[key], dict):
                raise InputError("Write each `variant` as settings, such as {label: slow, model.lr: 1.0e-5}.")
            elif "base" in holder[key]:
                holder[key]["base"] = anchored(holder[key]["base"])


def _metric(spec: Any) -> tuple[str, str, float | None]:
    if spec is None:
        return "val/accuracy", "maximize", None
    if not (isinstance(spec, dict) and isinstance(spec.get("name"), str)):
        raise InputError("Write `metric: {name: val/accuracy, goal: maximize}`.")
    # W&B would minimise without a goal, and so rank the worst accuracy first.
    if (goal := str(spec.get("goal")).lower().replace("ise", "ize")) not in ("maximize", "minimize"):
        raise InputError("Give the metric a `goal`: maximize or minimize.")
    if unknown := [key for key in spec if key not in _METRIC_KEYS]:
        raise unknown_name("key of metric,", unknown[0], _METRIC_KEYS)
    if (target := spec.get("target")) is not None and not is_number(target):
        raise InputError(f"`metric.target` must be a number, got {target!r}.")
    return spec["name"], goal, target


def parse_options(arguments: list[str]) -> list[Option]:
    """`reid fit` options with their values, in one spelling."""
    options, remaining = [], iter(arguments)
    for argument in remaining:
        option, equals, value = argument.partition("=")
        if not option.startswith("-"):
            raise InputError(f"'{argument}' follows no option. A data folder is given as --data.root DIR.")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{option} is an unknown option, or lacks its value. See `reid sweep --help`.")
        options.append(("--config" if option == "-c" else option.replace(".init_args.", "."), value))
    return options


def _options(command: Any) -> list[Option]:
    """What follows `fit` in the command. Every way of passing a trial's values becomes JSON."""
    command = ["fit"] if command is None else command
    if not (isinstance(command, list) and "fit" in command):
        raise InputError("Its `command` must be a list that runs `reid fit`. Correct it, or leave it out.")
    arguments: list[str] = []
    for part in map(str, command[command.index("fit") + 1 :]):
        if re.fullmatch(r"(--config=)?\$\{args\w*\}", part):
            arguments += (
                [TRIAL_JSON] if arguments[-1:] in (["--config"], ["-c"]) else ["--config", TRIAL_JSON]
            )
        elif part != "--online":  # only `reid sweep --online` lets anything leave the machine
            arguments.append(part)
    return parse_options(arguments if TRIAL_JSON in arguments else [*arguments, "--config", TRIAL_JSON])


def _size(content: dict[str, Any], method: str, parameters: list[Parameter]) -> int:
    size = DEFAULT_RUN_CAP
    if method == "grid":
        if continuous := [parameter.name for parameter in parameters if parameter.values is None]:
            raise InputError(
                f"A grid cannot cover {continuous[0]}. List its `values`, or use method: random."
            )
        if empty := [parameter.name for parameter in parameters if not parameter.values]:
            raise InputError(f"A q_uniform grid excludes `max`, so {empty[0]} has no values. Raise `max`.")
        size = math.prod(len(parameter.values or ()) for parameter in parameters)
    if content.get("run_cap") is not None:
        cap = get_integer(content, "run_cap", minimum=1)
        size = min(size, cap) if method == "grid" else cap
    if size > MAX_TRIALS:
        raise InputError(f"It has {size} trials, over the limit of {MAX_TRIALS}. Split it, or set `run_cap`.")
    return size


def _parse(content: dict[str, Any], path: Path) -> Sweep:
    content = with_numbers(content)
    if "parameters" not in content and content.keys() & {"base", "model", "trainer"}:
        raise InputError("This is a preset, not a sweep. Give it to `reid fit --config`.")
    if unknown := [key for key in content if key not in (*_KEYS, *_HOSTED_KEYS)]:
        raise unknown_name("key", unknown[0], (*_KEYS, *_HOSTED_KEYS))
    if (method := str(content.get("method")).lower()) not in _METHODS:
        raise unknown_name("method", method, _METHODS)
    parameters = parse_parameters(content.get("parameters"), method)
    _anchor_bases(content["parameters"], path.parent)
    for parameter in parameters:
        labels = [str(_label(parameter.name, value)) for value in parameter.spec.get("values", [])]
        if len(set(labels)) < len(labels):
            raise InputError(f"Two values of {parameter.name} have the same name. Rename one.")
    return Sweep(
        str(content.get("name") or path.stem),
        str(content.get("description") or "").strip(),
        method,
        *_metric(content.get("metric")),
        parameters,
        _size(content, method, parameters),
        parse_hyperband(content.get("early_terminate")),
        _options(content.get("command")),
        content,
    )


def read_sweep(name: str) -> Sweep:
    """A shipped sweep by name, or a file."""
    path = presets.locate("sweep", name)
    content = presets.read_yaml(path)
    try:
        return _parse(content, path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
