"""What Lightning has no public way to do."""

from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.cloud_io import _load

load_checkpoint_file = _load  # takes what `load_from_checkpoint` does: a path, a URL or a file object


def get_data_source(trainer: Trainer, stage: str) -> Any:
    """The loaders, DataModule or module that the stage's loop will read, already during `setup`.

    `stage` is "train", or for evaluation the running call: "fit", "validate", "test" or "predict".
    """
    loops: dict[str, Any] = {
        "train": trainer.fit_loop,
        "fit": trainer.fit_loop.epoch_loop.val_loop,
        "validate": trainer.validate_loop,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    return loops[stage]._data_source.instance


def get_completed_batch_count(trainer: Trainer) -> int:
    """Batches of the current epoch that are done. At a pass's start it is above 0 only after a resume."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed
