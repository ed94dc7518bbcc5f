"""`reid fit`."""

from reid_lightning.commands.results import show_results
from reid_lightning.training import runs
from reid_lightning.training.settings import FitSettings


def main(argv: list[str]) -> None:
    show_results(*runs.fit(FitSettings(argv)))
