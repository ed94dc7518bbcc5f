"""Finds bad settings and bad data before any trial starts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from data_modules.errors import InputError
from data_modules.folder_module import FolderDataModule
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.search import Trial
from reid_lightning.sweep.shrink import resolve
from reid_lightning.tasks import Task
from reid_lightning.training.preflight import connect_and_check
from reid_lightning.training.settings import FitSettings, explain

_DATA = ("data.root", "data.val_root", "data.train_split", "data.val_split")


def build(arguments: list[str]) -> tuple[Task, FolderDataModule]:
    """A trial's task, and its data, checked and ready for training."""
    cli = FitSettings(arguments, build=False)  # a Trainer would claim devices
    built = cli.parser.instantiate(cli.config)
    connect_and_check(built.model, built.data, "fit")
    return built.model, built.data


@contextmanager
def without_notes() -> Iterator[None]:
    logger = logging.getLogger("data_modules")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _covering(trials: list[Trial]) -> list[Trial]:
    """Enough of the trials to hold every value once, since parsing each of a large grid takes long."""
    seen: set[tuple[str, str]] = set()
    chosen: list[Trial] = []
    for trial in trials:
        values = {
            (name, repr(value)) for name, value in trial.parameters.items() if name != "seed_everything"
        }
        if not chosen or values - seen:
            chosen.append(trial)
        seen |= values
    return chosen


def check(plan: Plan, trials: list[Trial]) -> None:
    """Raise `InputError` for a setting that cannot be parsed, or for data that no trial can train on."""
    by_data: dict[str, list[list[str]]] = {}
    for trial in tqdm(_covering(trials), "Checking", unit="trial", delay=3, leave=False, disable=None):
        try:
            arguments = plan.arguments(trial)
            settings = resolve(arguments)
        except InputError as error:
            raise InputError(f"Trial {trial.name}: {error}") from None
        by_data.setdefault(repr([settings.get(name) for name in _DATA]), []).append(arguments)
    for candidates in by_data.values():
        _check_data(candidates)


def _check_data(candidates: list[list[str]]) -> None:
    """One trial that can start is enough. Any that cannot will fail alone, with its own cause."""
    errors: list[InputError] = []
    for arguments in candidates:
        try:
            build(arguments)
            return
        except ValueError as error:
            errors.append(error if isinstance(error, InputError) else explain(error, "reid fit"))
    raise errors[0]
