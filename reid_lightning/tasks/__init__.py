"""The LightningModules."""

from collections.abc import Callable
from typing import Any

from reid_lightning.tasks.base import Task
from reid_lightning.tasks.hdml import HDMLTask
from reid_lightning.tasks.matching import MatchingTask
from reid_lightning.tasks.pairs import PairTask
from reid_lightning.tasks.refinement import RefinementTask, RefinerEvaluation

# For each kind of checkpoint: what makes a task that evaluates its network, and that task's DataModule.
EVALUATORS: dict[str, tuple[Callable[[Any], Task], str]] = {
    "matcher": (PairTask, "data_modules.reid_module.ReIDDataModule"),
    "refiner": (RefinerEvaluation, "data_modules.refinement_module.RefinementDataModule"),
}

__all__ = ["EVALUATORS", "HDMLTask", "MatchingTask", "PairTask", "RefinementTask", "Task"]
