"""The DataModule for training and evaluating a box refiner."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.batches import Shard
from data_modules.crops import Inputs
from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings
from data_modules.files import digest
from data_modules.folder_module import FolderDataModule
from data_modules.loader import BatchLoader
from data_modules.proposals import ProposalBatches, ProposalBlocks, find_boxed_rows
from data_modules.records import DatasetMetadata, InputSpec
from data_modules.store import Observations
from data_modules.validation.arrays import report_invalid
from data_modules.validation.intensity import require_intensity

# Many short drives with scans far apart, so that few objects repeat. Seed 0 is left to the ReID data.
_SIMULATION: dict[str, Any] = {
    "train_scenes": 400,
    "val_scenes": 40,
    "frames_per_scene": 4,
    "rate_hz": 0.25,
    "seed": 1,
    "cameras": False,
}


class RefinementDataModule(FolderDataModule):
    """Detections, their surroundings and their true boxes, from a folder prepared with --context.

    Args:
        batch_size: Proposals per step, over all ranks together.
        training_points: Train on this many points a proposal, not the model's own number, to save time.
        jitter: The share of training proposals that are drawn afresh around their true box.
        spread: Scales the errors of those proposals. Lower it for a precise detector.
        scale: Enlarge or shrink each training example by up to about this share.
        mirror: Swap left and right in half of the training examples.
    """

    default_input_spec = InputSpec(Inputs(points=256), "refiner")

    def __init__(
        self,
        root: Path | None = None,
        batch_size: int = 128,
        training_points: int | None = None,
        jitter: float = 0.25,
        spread: float = 1.0,
        scale: float = 0.05,
        mirror: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, batch_size, **kwargs)
        for valid, remedy in (
            (training_points is None or training_points >= 1, "training_points of at least 1"),
            (0 <= jitter <= 1 and 0 <= scale <= 1, "a jitter and a scale from 0 to 1"),
            (0 < spread <= 10, "a spread above 0 and up to 10"),
        ):
            if not valid:
                raise InputError(f"A data setting is out of range. Give {remedy}.")
        self.training_points = training_points
        self.jitter, self.spread, self.scale, self.mirror = jitter, spread, scale, mirror
        self._training_table: Observations | None = None

    def folder(self) -> Path:
        if self.root is not None:
            return self.root
        from data_modules.simulator import cached_folder, simulate  # slow to import

        self.note("No --data.root was given: using the built-in simulated data.")
        settings = ExtractionSettings(images=False, context=True)
        return simulate(cached_folder(f"context-{digest(_SIMULATION)}"), settings, **_SIMULATION)

    def prepare_data(self) -> None:
        if self.val_root is None:  # otherwise an evaluation alone would simulate data that it never reads
            self.folder()

    def setup(self, stage: str | None = None) -> None:
        """Open and check the tables. What depends on the model is checked when a loader is first read."""
        self.evaluation  # noqa: B018 (opens the table)
        if stage in ("fit", None):
            self._open_training_table()

    def _open_training_table(self) -> Observations:
        if self._training_table is None:
            table = self._with_context(self.train_split)
            self.check_disjoint(table, self.evaluation)
            if not self.jitter and _is_exact(table):
                raise InputError(f"{table.table} holds only true boxes. Give --data.jitter=1.")
            self._training_table = table
        return self._training_table

    def _with_context(self, split: str, root: Path | None = None) -> Observations:
        table = self.open_split(split, root)
        if "context" not in table.clouds or not {"box", "true_box"} <= table.columns:
            raise InputError(
                f"{table.table} lacks the surrounding points and true boxes that a refiner needs. "
                "Run `reid prepare` or `reid simulate` again with --context and a new --out."
            )
        table.require(["scene", "category"], "a refiner")
        unboxed_count = len(table) - len(find_boxed_rows(table))
        report_invalid(unboxed_count, len(table), table.table, "rows have no valid `box`", "Add their boxes.")
        if not (~np.isnan(table.numbers("true_box")[:, 0]) & (table.clouds["context"].counts > 0)).any():
            raise InputError(
                f"No detection in {table.table} has both points and a true box. Prepare labelled scenes."
            )
        if _is_exact(table):
            self.note(f"{table.table} was prepared without --detections, so its boxes are already exact.")
        return table

    @cached_property
    def evaluation(self) -> Observations:
        return self._with_context(self.val_split, self.val_root)

    def summary(self) -> dict[str, Any]:
        summary = {
            "simulated": self.evaluation.simulated,
            "evaluated_on": str(self.evaluation.table.resolve()),
        }
        if (table := self._training_table) is None:
            return summary
        return summary | {
            "trained_on": str(table.table.resolve()),
            "trained_on_simulated": table.simulated,
            "training_observations": len(_find_training_rows(table)),
        }

    def _create_training_dataset(
        self, spec: InputSpec, shard: Shard
    ) -> tuple[ProposalBatches, DatasetMetadata]:
        self.check_kind(spec)
        table = self._open_training_table()
        _check_intensity(table, spec.inputs)
        batches = ProposalBatches(
            table,
            _find_training_rows(table),
            self.training_points or spec.inputs.points,
            self.batch_size,
            self.seed,
            shard,
            self.jitter,
            self.spread,
            self.scale,
            self.mirror,
        )
        return batches, DatasetMetadata(self.train_split, table, spec.inputs)

    def _create_evaluation_dataset(self, spec: InputSpec, _: Shard) -> tuple[ProposalBlocks, DatasetMetadata]:
        self.check_kind(spec)
        _check_intensity(self.evaluation, spec.inputs)
        blocks = ProposalBlocks(self.val_split, self.evaluation, spec.inputs.points)
        return blocks, DatasetMetadata(self.val_split, self.evaluation, spec.inputs)

    def train_dataloader(self) -> BatchLoader:
        return self.create_loader(self._create_training_dataset, training=True)

    def val_dataloader(self) -> BatchLoader:
        return self.create_loader(self._create_evaluation_dataset)

    test_dataloader = predict_dataloader = val_dataloader


def _check_intensity(table: Observations, inputs: Inputs) -> None:
    if inputs.intensity:
        require_intensity(table.intensity_fault, "--model.intensity")


def _find_training_rows(table: Observations) -> np.ndarray:
    rows = find_boxed_rows(table)
    return rows[table.clouds["context"].counts[rows] > 0]


def _is_exact(table: Observations) -> bool:
    rows = find_boxed_rows(table)
    return np.array_equal(table.numbers("box")[rows], table.numbers("true_box")[rows])
