"""A sweep together with the command line's overrides: what each trial runs, and what marks the whole."""

import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from data_modules.errors import InputError
from data_modules.files import digest
from reid_lightning import run_folder
from reid_lightning.sweep.definition import TRIAL_JSON, Option, Sweep, parse_options
from reid_lightning.sweep.search import Trial, safe_name
from reid_lightning.sweep.shrink import smoke_overrides
from reid_lightning.sweep.space import Parameter
from reid_lightning.training.inheritance import expand_configs, flatten

logger = logging.getLogger(__name__)

_FOLDERS = ("--data.root", "--data.val_root")
_PATHS = (*_FOLDERS, "--data.detections", "--data.prepared_in", "--init-from")
# Workers of one sweep may differ in these.
_CIRCUMSTANCES = (
    "--wandb",
    "--save_every_s",
    "--data.num_workers",
    "--trainer.accelerator",
    "--trainer.devices",
    "--trainer.strategy",
)


def _filled_in(option: str, value: str) -> Option:
    """With W&B's `${envvar:NAME}` replaced, and a path made absolute."""

    def variable(found: re.Match[str]) -> str:
        if not os.environ.get(found[1]):
            raise InputError(f"This sweep needs {option}. Give that option, or set {found[1]}.")
        return os.environ[found[1]]

    value = re.sub(r"\$\{envvar:(\w+)\}", variable, value)
    if option not in _PATHS or value == "null":
        return option, value
    if not value:
        raise InputError(f"{option} is empty. Give a path.")
    return option, str(Path(value).expanduser().resolve())


def _data_files(root: Path) -> list[tuple[str, str]]:
    files = (path for pattern in ("*.parquet", "*/*.parquet", "*_pairs*.csv") for path in root.glob(pattern))
    return sorted((str(path), run_folder.fingerprint([path])) for path in files if path.is_file())


class Plan:
    """`options` are those of `reid fit`, with TRIAL_JSON in place of a trial's settings."""

    def __init__(self, sweep: Sweep, overrides: Sequence[Option] = (), smoke: bool = False) -> None:
        self.sweep, self.smoke = sweep, smoke
        given = {option for option, _ in overrides} - {"--config"}
        self._given_options = given
        if smoke:
            self._reject_replaced_options(_FOLDERS)
        options = [pair for pair in sweep.options if pair[0] not in given]
        has_preset = self._swept("base") or sum(option == "--config" for option, _ in options) > 1
        # Where the sweep names no preset, --config supplies one, and must not undo the swept values.
        early = [pair for pair in overrides if pair[0] == "--config" and not has_preset]
        options = [*early, *options, *(pair for pair in overrides if pair not in early)]
        self.options = [_filled_in(*pair) for pair in options if not (smoke and pair[0] in _FOLDERS)]

        names = [each.name.replace(".init_args.", ".") for each in sweep.parameters]
        self._keep_trials_apart(names)
        if "--out" in dict(self.options) or "out" in names:
            raise InputError("The sweep file sets `out`, but each trial needs its own. Remove it.")
        if not (
            has_preset or early or any(name.lstrip("-").startswith("model") for name in [*names, *given])
        ):
            raise InputError("The sweep names no model. Add a parameter such as `base: {value: fast}`.")

    def _reject_replaced_options(self, smoke_options: Iterable[str]) -> None:
        if replaced := sorted(self._given_options.intersection(smoke_options)):
            raise InputError(f"{replaced[0]} has no effect with --smoke, which sets it. Remove one of them.")

    def get_group_arguments(self) -> list[str]:
        """Groups the trials' W&B runs under the sweep's name, unless an option names a group."""
        return [] if "--group" in dict(self.options) else [f"--group={self.sweep.name}"]

    def _keep_trials_apart(self, names: list[str]) -> None:
        """An option wins over a trial's settings, so it could make different trials the same."""
        fixed = {option[2:] for option, _ in self.options}
        varied = [name for name, each in zip(names, self.sweep.parameters, strict=True) if each.varies]
        variants = [flatten(variant) for variant in self._swept("variant")]
        replaced = sorted({name for variant in variants for name in variant} & fixed)
        ignored = {"label", *replaced}
        left = {digest({name: each[name] for name in each.keys() - ignored}) for each in variants}
        if clashes := [name for name in varied if name in fixed] or replaced * (len(left) < len(variants)):
            raise InputError(f"The sweep varies {clashes[0]}, so --{clashes[0]} cannot fix it. Leave it out.")
        for name in replaced:
            logger.info(f"--{name} replaces the values that the sweep's variants give it.")

    def _swept(self, name: str) -> list[Any]:
        """The values that a parameter of this name, and the variants, give to a setting."""
        values: dict[str, Any] = {each.name: each.values or () for each in self.sweep.parameters}
        return [*values.get(name, ()), *(each[name] for each in values.get("variant", ()) if name in each)]

    def _presets(self) -> list[list[str]]:
        """The options that each preset or file of the sweep stands for."""
        configs = [value for option, value in self.options if option == "--config" and value != TRIAL_JSON]
        return [expand_configs(["--config", str(name)])[0] for name in (*self._swept("base"), *configs)]

    def _paths(self, *names: str) -> list[Path]:
        """What these settings hold in any trial, whether an option, a parameter or a preset gives it."""
        given = [(option[2:].replace("-", "_"), value) for option, value in self.options]
        found = [value for name, value in given if name in names]
        layers = [json.loads(option.partition("=")[2]) for preset in self._presets() for option in preset]
        layers = [] if self.smoke else layers
        for name in names:
            found += [value for each in self.sweep.parameters for value in self._given(each, name)]
            if name not in dict(given):
                found += [flat[name] for flat in map(flatten, layers) if flat.get(name)]
        return [Path(str(value)).expanduser().resolve() for value in found]

    @staticmethod
    def _given(parameter: Parameter, name: str) -> list[Any]:
        """The values that one parameter gives to a setting, which may lie inside each of its values."""
        flats = (
            flatten(value if parameter.name == "variant" else {parameter.name: value})
            for value in parameter.spec.get("values", [parameter.spec.get("value")])
        )
        return [flat[name] for flat in flats if name in flat]

    def arguments(self, trial: Trial) -> list[str]:
        """The trial's arguments of `reid fit`, without --out."""
        settings = json.dumps(trial.settings)
        arguments = [
            f"{option}={settings if value == TRIAL_JSON else value}" for option, value in self.options
        ]
        smoke_arguments = smoke_overrides(arguments) if self.smoke else []
        self._reject_replaced_options(option for option, _ in parse_options(smoke_arguments))
        return [*arguments, *smoke_arguments, *self.get_group_arguments()]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for trials to be comparable. `run_cap` and the wording may change."""
        sweep = self.sweep
        steered = sweep.method == "bayes" or sweep.hyperband is not None
        weights = [path for path in self._paths("init_from") if path.is_file()]
        identity = {
            **{
                option: value for option, value in self.options if option not in (*_CIRCUMSTANCES, "--config")
            },
            "--smoke": self.smoke,
            "the method": sweep.method,
            "the parameters": [[parameter.name, parameter.spec] for parameter in sweep.parameters],
            "the metric": [sweep.metric, sweep.goal] if steered else None,
            "early_terminate": sweep.content.get("early_terminate"),
            "a preset's settings": digest(self._presets()),
            "the data's files": digest(
                [_data_files(root) for root in self._paths("data.root", "data.val_root")]
            ),
            "the first weights": run_folder.fingerprint(weights) if weights else None,
        }
        return json.loads(json.dumps(identity))

    def default_folder(self) -> Path:
        """Named after the sweep and its data. The digest keeps apart sweeps that differ in anything else."""
        if self.smoke:
            data = "smoke"
        elif root := dict(self.options).get("--data.root"):
            data = Path(root).name
        else:
            data = "" if self._paths("data.root") else "simulated"
        return Path("runs") / f"{safe_name(f'{self.sweep.name}-{data}')}-{digest(self.identity)[:6]}"
