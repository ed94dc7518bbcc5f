"""The records through which a task and a DataModule meet, besides the batch itself."""

from dataclasses import dataclass
from typing import Literal

from data_modules.crops import Inputs
from data_modules.evaluation_set import EvaluationSet
from data_modules.store import Observations

ModelKind = Literal["matcher", "refiner"]


@dataclass(frozen=True)
class InputSpec:
    """What a task requires of its batches."""

    inputs: Inputs
    kind: ModelKind = "matcher"
    shape_points: int = 0  # dense shape points per crop in training


@dataclass(frozen=True)
class DatasetMetadata:
    """What a loader's batches are drawn from."""

    split: str
    table: Observations
    inputs: Inputs  # what the batches hold: training omits an intensity that the data does not supply
    pairs: EvaluationSet | None = None  # evaluation: the listed pairs; training: those held out to calibrate
    views: int = 0  # training: crops per identity in a batch, or 0 for listed pairs
    gallery_identities: int = 0  # evaluation: identities in the ranking metrics

    @property
    def class_count(self) -> int:
        return len(self.table.category_names)

    @property
    def identity_count(self) -> int:
        return len(self.table.track_ids)
