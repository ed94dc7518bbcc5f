"""The DataModule for training and evaluating on pairs."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from data_modules.augmentation import Augmentation
from data_modules.batches import EvaluationBatches, Shard, TrainingBatches
from data_modules.crops import Inputs, check_readable
from data_modules.errors import InputError
from data_modules.evaluation_set import EvaluationSet
from data_modules.folder_module import FolderDataModule
from data_modules.loader import BatchLoader
from data_modules.pairs import MAIN_LIST, draw_pairs, find_pairs, read_pairs
from data_modules.records import DatasetMetadata, InputSpec
from data_modules.sampling import InBatchPairs, ListedPairs, PairSampler
from data_modules.store import Observations
from data_modules.table import splits

_LABELS = ("track_id", "scene", "category")
_ONE_DRIVE = (
    "Add another drive, or hold out objects of this one: --data.fold 0 --data.allow_shared_scenes true"
)


class TrainingSet(NamedTuple):
    sampler: PairSampler
    calibration: EvaluationSet | None


class ReIDDataModule(FolderDataModule):
    """Pairs from a data folder.

    Args:
        sampler: "density" is the paper's Algorithm 1, "uniform" the same without density matching, and
            "in_batch" pairs up all the crops of a batch.
        views: In-batch: crops per identity.
        negatives: In-batch: negatives drawn per crop, or null for all of them.
        augmentation: Random changes to training crops.
        intensity: Use intensity, if the model can and the table has it.
        false_positives: Train with false positives as negatives, if the table has any. They make up half of
            the negatives, which raises the logit of two real objects by about 0.7.
        min_points: Leave out crops with fewer points, except when training on images.
        min_observations: An identity needs this many usable crops to give positives.
        require_image: Where the table has images, draw evaluation pairs only from crops that have one, so
            that all models meet the same list (Waymo eval 1). False gives Waymo eval 2.
        train_share: Train on this share of the identities and false positives.
        calibration_share: Hold out this share of the training identities, to fit the logit's scale and shift.
        fold: Cross-validate: evaluate on this fold of the training scenes, from 0, not on `val_split`.
            A single drive is divided by object, which needs `allow_shared_scenes`.
        folds: The number of folds.
        evaluation_pairs: Evaluate on a fixed sample of so many pairs of each list, for a quick look.
        gallery_identities: Identities in the ranking metrics, or 0 to skip them.
    """

    default_input_spec = InputSpec(Inputs(points=128))

    def __init__(
        self,
        root: Path | None = None,
        sampler: Literal["density", "uniform", "in_batch"] = "density",
        views: int = 2,
        negatives: int | None = None,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 (frozen)
        intensity: bool = True,
        false_positives: bool = True,
        min_points: int = 2,
        min_observations: int = 3,
        require_image: bool = True,
        train_share: float = 1.0,
        calibration_share: float = 0.0,
        fold: int | None = None,
        folds: int = 3,
        evaluation_pairs: int | None = None,
        gallery_identities: int = 100,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        for valid, remedy in (
            (views >= 2, "views of at least 2"),
            (negatives is None or negatives >= 1, "negatives of at least 1"),
            (evaluation_pairs is None or evaluation_pairs >= 1, "evaluation_pairs of at least 1"),
            (min_observations >= 2, "min_observations of at least 2"),
            (0 < train_share <= 1, "a train_share above 0 and up to 1"),
            (0 <= calibration_share < 1, "a calibration_share from 0 to below 1"),
            (fold is None or (folds >= 2 and 0 <= fold < folds), "folds of at least 2, and a fold below it"),
        ):
            if not valid:
                raise InputError(f"A data setting is out of range. Give {remedy}.")
        self.sampler_name, self.views, self.negatives = sampler, views, negatives
        self.augmentation = Augmentation(**augmentation) if isinstance(augmentation, dict) else augmentation
        self.intensity, self.require_image = intensity, require_image
        self.min_points, self.min_observations = min_points, min_observations
        self.train_share, self.calibration_share = train_share, calibration_share
        self.fold, self.folds, self.gallery_identities = fold, folds, gallery_identities
        self.evaluation_pairs, self.false_positives = evaluation_pairs, false_positives
        self._training_table: Observations | None = None
        self._training_sets: dict[
            tuple[bool, bool], TrainingSet
        ] = {}  # by whether points and images are read
        self._evaluation: EvaluationSet | None = None

    def setup(self, stage: str | None = None) -> None:
        """Open and check the tables. What depends on the model is checked when a loader is first read."""
        if stage in ("fit", None):
            self._open_training_table()
        self.evaluation  # noqa: B018 (reads the pair lists)

    def _labelled(self, split: str, root: Path | None = None) -> Observations:
        table = self.open_split(split, root)
        table.require(_LABELS, "training or evaluation")
        return table

    def _in_fold(self, table: Observations) -> np.ndarray:
        """Which rows lie in `fold`. Drives are dealt out largest first, to even out the identities."""
        drives = table.drive.max() + 1
        if drives == 1:
            return self._fold_by_appearance(table) == self.fold
        if drives <= (self.fold or 0):
            raise InputError(f"{table.table} has only {drives} drives. Give a lower --data.fold.")
        first_rows = np.unique(table.identity, return_index=True)[1]
        sizes = np.bincount(table.drive[first_rows], minlength=drives)
        totals, fold_of_drive = np.zeros(self.folds), np.empty(drives, np.int64)
        for drive in np.argsort(-sizes, kind="stable"):
            fold_of_drive[drive] = totals.argmin()
            totals[fold_of_drive[drive]] += sizes[drive]
        return fold_of_drive[table.drive] == self.fold

    def _fold_by_appearance(self, table: Observations) -> np.ndarray:
        """Each row's fold within one drive: objects are cut into equal runs in the order that they appear."""
        if not self.allow_shared_scenes:
            raise InputError(f"{table.table} holds a single drive. {_ONE_DRIVE}")
        # By name, since an object has an identity in each part of the drive that shows it.
        place = {name: number for number, name in enumerate(dict.fromkeys(table.track_ids))}
        order = np.array([*map(place.get, table.track_ids), 0])[table.identity]
        order = np.where(table.identity >= 0, order, np.maximum.accumulate(order))  # with its neighbours
        return order * self.folds // max(len(place), 1)

    def _open_training_table(self) -> Observations:
        if self._training_table is None:
            table = self._labelled(self.train_split)
            if self.fold is None:
                self.check_disjoint(table, self.evaluation.table)
            self._training_table = table
        return self._training_table

    def get_training_set(self, inputs: Inputs | None = None) -> TrainingSet:
        """The crops that a model with these `inputs` trains on; by default the latest model."""
        inputs = inputs or self._input_spec.inputs
        if (key := (inputs.points > 0, inputs.image_px > 0)) not in self._training_sets:
            self._training_sets[key] = self._select_training_set(self._open_training_table(), inputs)
        return self._training_sets[key]

    def _select_training_set(self, table: Observations, inputs: Inputs) -> TrainingSet:
        usable = table.has_image if inputs.image_px else np.zeros(len(table), bool)
        if inputs.points:
            usable = usable | (table.point_counts >= self.min_points)
        usable = usable & ((table.identity >= 0) | (table.is_false & self.false_positives))
        if self.fold is not None:
            usable = usable & ~self._in_fold(table)
        # One fixed rank per object, so that smaller shares lie inside larger ones, whatever the seed.
        rng, identities = np.random.default_rng(0), len(table.track_ids)
        rank = np.append(rng.permutation(identities) / max(identities, 1), 0)[table.identity]
        rank = np.where(table.identity >= 0, rank, rng.random(len(table)))
        kept, calibration = self.train_share * (1 - self.calibration_share), None
        if self.calibration_share:
            held_out = np.flatnonzero(usable & (rank >= kept) & (rank < self.train_share))
            lists = draw_pairs(table, held_out, self.min_observations)
            calibration = EvaluationSet(self.train_split, table, lists).quick()
        rows = np.flatnonzero(usable & (rank < kept))
        sampler: PairSampler
        if self.sampler_name == "in_batch":
            sampler = InBatchPairs(table, rows, self.min_observations, self.views, self.negatives)
        else:
            sampler = ListedPairs(table, rows, self.min_observations, self.sampler_name == "density")
        for note in sampler.notes():
            self.note(note)
        return TrainingSet(sampler, calibration)

    @property
    def evaluation(self) -> EvaluationSet:
        if self._evaluation is None:
            self._evaluation = self._read_evaluation()
            if self.evaluation_pairs is not None:
                self._evaluation = self._evaluation.sample(self.evaluation_pairs)
                self.note(f"Evaluating on at most {self.evaluation_pairs} pairs of each list.")
        return self._evaluation

    def _read_evaluation(self) -> EvaluationSet:
        if self.fold is None:
            root = self.val_root or self.folder()
            if list(splits(root)) == [self.train_split] != [self.val_split]:
                one_drive = not self.open_split(self.train_split, root).drive.any()
                remedy = _ONE_DRIVE if one_drive else "Hold out some of its scenes with --data.fold 0."
                raise InputError(f"{root} has no split {self.val_split} to evaluate on. {remedy}")
            table = self._labelled(self.val_split, root)
            lists = {name: read_pairs(path, table) for name, path in find_pairs(root, self.val_split).items()}
            if MAIN_LIST in lists:
                return EvaluationSet(self.val_split, table, lists)
            usable = np.ones(len(table), bool)
        else:
            table, lists = self._labelled(self.train_split), {}
            usable = self._in_fold(table)
            parts = "scenes" if table.drive.any() else "drive's objects"
            self.note(f"Evaluating on fold {self.fold} of {self.folds} of the training {parts}.")
        usable &= (table.identity >= 0) | table.is_false
        if "points" in table.clouds:
            usable &= table.point_counts >= self.min_points
        if self.require_image and table.has_image.any() and (blind := (usable & ~table.has_image).sum()):
            self.note(f"Evaluation leaves out {blind} of {usable.sum()} crops, which have no image.")
            usable &= table.has_image
        drawn = draw_pairs(table, np.flatnonzero(usable), self.min_observations)
        return EvaluationSet(self.val_split, table, drawn | lists, drawn=True)

    def summary(self) -> dict[str, Any]:
        table = self.evaluation.table
        summary = {"simulated": table.simulated, "evaluated_on": str(table.table.resolve())}
        if self._training_table is None:
            return summary
        anchors = self.get_training_set().sampler.anchors
        return summary | {
            "trained_on": str(self._training_table.table.resolve()),
            "trained_on_simulated": self._training_table.simulated,
            "training_identities": len(anchors),
            "training_observations": int(anchors.counts.sum()),
        }

    def _create_training_dataset(
        self, spec: InputSpec, shard: Shard
    ) -> tuple[TrainingBatches, DatasetMetadata]:
        self.check_kind(spec)
        table, inputs = self._open_training_table(), spec.inputs
        if inputs.intensity and not (self.intensity and "intensity" in table.columns):
            inputs = replace(inputs, intensity=False)
            self.note("Training without intensity." if not self.intensity else "The data has no intensity.")
        check_readable(table, [], inputs)
        if inputs.image_px:
            table.require(["image"], "training on images")
        if spec.shape_points and "shape" not in table.clouds:
            raise InputError(
                f"The shape loss needs dense shapes, which {table.table} lacks. Prepare with --shapes."
            )
        sampler, calibration = self.get_training_set(inputs)
        augment = partial(self.augmentation.apply_faded, inputs)
        batches = TrainingBatches(
            sampler, inputs, self.batch_size, self.seed, shard, spec.shape_points, augment
        )
        return batches, DatasetMetadata(self.train_split, table, inputs, calibration, sampler.views)

    def _create_evaluation_dataset(
        self, quick: bool, spec: InputSpec, _: Shard
    ) -> tuple[EvaluationBatches, DatasetMetadata]:
        self.check_kind(spec)
        pairs = self.evaluation.quick() if quick else self.evaluation
        check_readable(pairs.table, pairs.rows.ravel(), spec.inputs)
        metadata = DatasetMetadata(
            pairs.split, pairs.table, spec.inputs, pairs, gallery_identities=self.gallery_identities
        )
        return EvaluationBatches(pairs, spec.inputs), metadata

    def train_dataloader(self) -> BatchLoader:
        return self.create_loader(self._create_training_dataset, training=True)

    def val_dataloader(self) -> BatchLoader:
        """Up to 2,048 pairs of the main list."""
        return self.create_loader(partial(self._create_evaluation_dataset, True))

    def test_dataloader(self) -> BatchLoader:
        """Every pair of every list."""
        return self.create_loader(partial(self._create_evaluation_dataset, False))

    predict_dataloader = test_dataloader
