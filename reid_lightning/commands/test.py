"""`reid test`."""

import hashlib
from pathlib import Path

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from data_modules.errors import InputError
from data_modules.folder_module import FolderDataModule
from reid_lightning import checkpoint
from reid_lightning.commands.results import show_results
from reid_lightning.tasks import EVALUATORS
from reid_lightning.training import runs
from reid_lightning.training.inheritance import keep_inherited_settings
from reid_lightning.training.settings import (
    TRAINER_DEFAULTS,
    SettingsParser,
    explain,
    get_configurable_classes,
    prepare_parsing,
)


def _parser(kind: str) -> SettingsParser:
    parser = SettingsParser(prog="reid test", description="Evaluate a checkpoint.")
    parser.add_argument("checkpoint", type=Path, help="Such as RUN/last.ckpt.")
    parser.add_argument("--out", type=Path, required=True, help="The folder for metrics.json and the rest.")
    parser.add_argument("--split", type=str | None, help="The split to evaluate on, if not val.")
    parser.add_lightning_class_args(FolderDataModule, "data", subclass_mode=True, required=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    parser.set_defaults({"data": {"class_path": EVALUATORS[kind][1]}})
    return parser


def main(argv: list[str]) -> None:
    prepare_parsing()
    argv = keep_inherited_settings(argv, get_configurable_classes())
    path = _parser("matcher").parse_args(argv).checkpoint.expanduser()
    stored = checkpoint.read(path)
    header = stored[checkpoint.HEADER]
    if header.get("kind") not in EVALUATORS:
        raise InputError(f"{path} holds an unknown kind of model. Upgrade reid-lightning.")
    parser = _parser(header["kind"])
    options = parser.parse_args(argv)
    parser.review(options)
    if options.split is not None:
        options["data.init_args.val_split"] = options.split
    task = EVALUATORS[header["kind"]][0](checkpoint.rebuild(stored, path))
    try:
        built = parser.instantiate(options)
        trainer = Trainer(**built.trainer)
    except (ValueError, MisconfigurationException) as error:
        raise explain(error, parser.prog) from None
    settings = parser.plain(options)
    with path.open("rb") as file:  # the same path may hold newer weights next time
        settings["checkpoint_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    facts = {"trained_on_simulated": header.get("trained_on_simulated", False)}
    show_results(options.out, runs.evaluate(task, built.data, trainer, options.out, settings, facts))
