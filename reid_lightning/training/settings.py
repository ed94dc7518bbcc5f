"""Presets and overrides, parsed by LightningCLI."""

import inspect
import json
import logging
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser

import data_modules.download_modules
import data_modules.refinement_module  # noqa: F401 (these two let YAML name their classes without a module)
from data_modules.augmentation import Augmentation
from data_modules.errors import InputError, unknown_name
from data_modules.extraction import ExtractionSettings
from data_modules.files import digest
from data_modules.folder_module import PATH_ARGUMENTS, FolderDataModule
from reid_lightning import presets, run_folder
from reid_lightning.models import Encoder, Head
from reid_lightning.models.registry import load_plugins, registered
from reid_lightning.tasks import Task
from reid_lightning.training.inheritance import GROUPS, expand_configs, flatten, keep_inherited_settings
from reid_lightning.training.lightning_cli import ArgumentParser, LightningCLI
from reid_lightning.training.restrictions import check_trainer, restrict_parsing, with_subclasses

logger = logging.getLogger(__name__)

TRAINER_DEFAULTS = {
    "gradient_clip_val": 1.0,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "logger": False,
}
# Settings that may differ when a run is resumed, since they leave its recipe alone.
_CIRCUMSTANCES = {"out", "online", "wandb", "group", "save_every_s", "data.num_workers"} | {
    f"trainer.{name}" for name in ("accelerator", "devices", "num_nodes", "strategy", "enable_progress_bar")
}
_FORBIDDEN_CLASS = (
    "Unknown class '{}'. Settings may name our classes, Lightning's that stay on this machine, and those in "
    "the files that REID_PLUGINS lists. See docs/adding-a-model.md."
)
_OTHER_NAMES = ("base", "class_path", "init_args", "init_from", "seed_everything")


def recipe(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that make a run what it is."""
    return {name: value for name, value in flatten(settings).items() if name not in _CIRCUMSTANCES}


def absolute(settings: dict[str, Any]) -> dict[str, Any]:
    """So that the saved settings mean the same from any working folder."""
    for holder in (settings, settings["data"].get("init_args", {})):
        for name in (*PATH_ARGUMENTS, "init_from", "checkpoint"):
            if holder.get(name) is not None:
                holder[name] = str(Path(holder[name]).resolve())
    return settings


def explain(error: BaseException | str, prog: str) -> InputError:
    """The one line that matters among the complaints that jsonargparse wraps around each other."""
    if isinstance(error, InputError):
        return error
    message = str(error)
    if found := re.search(r"Option '([^']+)' is not accepted", message):
        return _unknown_setting(found[1])
    if found := re.search(r"name of a known subclass of (\w+)", message):
        name = re.findall(r"Got value: (.+)", message)[-1]
        if bases := [cls for cls in get_configurable_classes() if cls.__name__ == found[1]]:
            known = (cls.__name__ for cls in with_subclasses(bases) if cls.__name__[0] != "_")
            unknown = unknown_name("class", name, known)
            return InputError(f"{unknown} For a class of your own, list its file in REID_PLUGINS.")
        return InputError(_FORBIDDEN_CLASS.format(name))
    if found := re.search(r"Importing '([^']+)' is not allowed", message):
        return InputError(_FORBIDDEN_CLASS.format(found[1]))
    if problems := re.findall(r"Problem with given class_path '[^']+':\s+(.*)", message):
        return InputError(problems[-1])
    if found := re.search(r"Unknown (setting|class) .*", message):  # already explained, further in
        return InputError(found[0])
    text = re.sub(r"Expected type: \w+ \| null Subtype errors: - \w+: ", "", " ".join(message.split()))
    text = re.sub(r'Parser key "([^"]+)": ', r"\1: ", re.sub(r"\.? See `.*", "", text))
    return InputError(f"{text[:400].rstrip('.')}. See `{prog} --help`.")


def get_configurable_classes() -> list[type]:
    return with_subclasses([Task, FolderDataModule, Encoder, Head, Augmentation, ExtractionSettings])


def _unknown_setting(dotted: str) -> InputError:
    """Names the part that is misspelt, or else says where the setting belongs."""
    owners: dict[str, type] = {}
    for cls in (*get_configurable_classes(), Trainer):
        owners = dict.fromkeys(inspect.signature(cls).parameters, cls) | owners
    known = {*owners, *GROUPS, *_OTHER_NAMES, *(name for name in _CIRCUMSTANCES if "." not in name)}
    parts = dotted.split(".")
    if misspelt := [part for part in parts if part not in known]:
        return unknown_name("setting", misspelt[0], known)
    owner = f", though {owners[parts[-1]].__name__} has one" if parts[-1] in owners else ""
    return InputError(
        f"Unknown setting '{dotted}' in that place{owner}. Check its group and its class with --print_config."
    )


class SettingsParser(ArgumentParser):
    """Raises `InputError` and does not print the usage, which runs to pages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False, "parser_mode": "yaml"})

    def review(self, settings: Any) -> None:
        """Expand `~` in parsed settings, and refuse what their types alone let through."""
        for name, value in list(settings.items()):
            if isinstance(value, Path):
                settings[name] = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises on ~draft)
        if "trainer.max_epochs" not in settings:
            raise InputError("`trainer` is null. Give it settings, or leave it out.")
        check_trainer(json.loads(json.dumps(settings.trainer.as_dict(), default=str)))

    def plain(self, settings: Any) -> dict[str, Any]:
        """Parsed settings as plain values."""
        return yaml.safe_load(self.dump(settings, skip_unset=False))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if found := re.search(r"[Uu]nrecognized arguments: (\S+)", message):
            options = [name for name in self._option_string_actions if re.fullmatch(r"--[\w.-]+", name)]
            raise unknown_name("option", found[1].partition("=")[0], options)
        raise explain(message, self.prog)


def prepare_parsing() -> None:
    """Call this before any settings are parsed."""
    quieten()
    load_plugins()
    restrict_parsing([*get_configurable_classes(), *registered()])


def quieten() -> None:
    """Silence the libraries' advice that does not apply here."""
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for text in (
        "args parameter is intended",
        "logging interval",
        "in eval mode",
        "LeafSpec",
        "nn.functional.all_gather is deprecated",  # Lightning's call
        "exists and is not empty",  # a ModelCheckpoint's directory, on resuming
    ):
        warnings.filterwarnings("ignore", f".*{text}.*")


class FitSettings(LightningCLI):
    """The task, DataModule and Trainer of `reid fit`. Without `build`, settings are only checked."""

    parser: SettingsParser

    def __init__(self, argv: Sequence[str], build: bool = True) -> None:
        prepare_parsing()
        self.build, self._asked_online = build, "--online" in argv
        arguments, self.name = expand_configs(argv)
        if self.name == "run" and not any(
            part.startswith(("--model", "--data.help", "--help", "-h", "--config")) for part in arguments
        ):
            raise InputError(
                f"Give --config with a YAML file or a preset: {', '.join(presets.shipped('preset'))}."
            )
        try:
            super().__init__(
                Task,
                FolderDataModule,
                save_config_callback=None,
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=66,
                parser_kwargs={"prog": "reid fit", "description": "Train a model. See docs/training.md."},
                parser_class=SettingsParser,
                subclass_mode_model=True,
                subclass_mode_data=True,
                args=keep_inherited_settings(arguments, get_configurable_classes()),
                run=False,
                auto_configure_optimizers=False,
            )
        except (ValueError, MisconfigurationException) as error:
            raise explain(error, "reid fit") from None

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--out", type=Path | None, help="The run folder. An unfinished one is resumed.")
        add("--init-from", type=Path | None, help="Start from this checkpoint's weights.")
        add("--online", action="store_true", help="Log to the W&B service, not only to the run folder.")
        add("--wandb", type=bool, default=True, help="Keep a W&B run.")
        add("--group", type=str | None, help="The W&B group; a sweep gives its name.")
        add("--save_every_s", type=float, default=60.0, help="Save at the first epoch's end after so long.")
        parser.set_defaults(
            {
                "model": {"class_path": "reid_lightning.tasks.MatchingTask"},
                "data": {"class_path": "data_modules.reid_module.ReIDDataModule"},
                "trainer.check_val_every_n_epoch": None,
            }
        )

    def instantiate_classes(self) -> None:
        self.parser.review(self.config)
        if self.config.online and not self._asked_online:
            logger.warning("A file cannot send a run to the W&B service. For that, give --online.")
            self.config.online = False
        if not self.build:
            return
        self.settings = absolute(self.resolved())
        self.folder = self.config.out or Path("runs") / f"{self.name}-{digest(recipe(self.settings))[:6]}"
        if self.config.init_from is not None or (self.folder / run_folder.CHECKPOINT).exists():
            for name in [name for name in self.config.keys() if name.endswith(".pretrained")]:  # noqa: SIM118
                self.config[name] = False  # a checkpoint holds the weights, so nothing is downloaded
        super().instantiate_classes()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        callbacks = self.config_init.trainer.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        if any(isinstance(callback, Checkpoint) for callback in callbacks):
            kwargs["enable_checkpointing"] = True  # our default only suppresses Lightning's automatic one
        return super().instantiate_trainer(**kwargs)

    def resolved(self) -> dict[str, Any]:
        """Every setting, as plain values."""
        return self.parser.plain(self.config)
