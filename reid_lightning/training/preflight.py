"""Finds bad data and a model that cannot run, before a run directory or a further process exists."""

from data_modules.crops import gather_crops
from data_modules.errors import InputError
from data_modules.folder_module import FolderDataModule
from data_modules.records import DatasetMetadata
from reid_lightning.tasks import PairTask, Task


def _check_forward(task: PairTask, metadata: DatasetMetadata) -> None:
    assert metadata.pairs is not None
    crops = gather_crops(metadata.table, metadata.pairs.rows[0], metadata.inputs)
    try:
        with task.evaluation_mode():
            task(crops, crops)
    except (RuntimeError, IndexError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The model cannot run: {cause}. Check the encoder's and head's sizes.") from error


def connect_and_check(task: Task, data: FolderDataModule, stage: str) -> None:
    """Do for `stage`, "fit" or "test", what a Trainer's setup and its first batches would."""
    data.check_kind(task.input_spec)
    data.set_input_spec(task.input_spec)
    data.setup(stage)
    if stage == "fit":
        task.prepare_training(data.train_dataloader().metadata)
        data.set_input_spec(task.input_spec)
    metadata = data.test_dataloader().metadata  # building it checks the table against the model's inputs
    if stage == "fit" and isinstance(task, PairTask):
        _check_forward(task, metadata)
