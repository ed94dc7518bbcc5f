"""What every DataModule over a data folder shares: finding its splits, and saving its arguments."""

import inspect
import logging
import os
import pickle
from abc import abstractmethod
from pathlib import Path
from typing import IO, Any, ClassVar, Self

from lightning import LightningDataModule
from lightning.pytorch.core.saving import load_hparams_from_yaml
from lightning.pytorch.utilities import rank_zero_only

from data_modules.errors import InputError
from data_modules.hyperparameters import read_run_arguments, select_plain
from data_modules.lightning_internals import load_checkpoint_file
from data_modules.loader import BatchLoader, DatasetFactory
from data_modules.manifest import require_finished
from data_modules.records import InputSpec
from data_modules.store import Observations, check_disjoint, open_table
from data_modules.table import find_split

logger = logging.getLogger(__name__)

PATH_ARGUMENTS = ("root", "val_root", "detections", "prepared_in")
_CLASS_FOR_KIND = {"matcher": "ReIDDataModule", "refiner": "RefinementDataModule"}


class FolderDataModule(LightningDataModule):
    """Base of the DataModules.

    Args:
        root: The data folder. By default, a cached simulated one.
        batch_size: Identities (or listed pairs) per step, over all ranks together.
        train_split: The split to train on.
        val_split: The split to evaluate on.
        val_root: Take `val_split` from this data folder, to measure transfer between data sets.
        allow_shared_scenes: Accept a scene in both splits. An identity in both is always refused.
        num_workers: Loader processes per rank. By default 4 where a GPU reads images, otherwise none.
        seed: Seeds sampling and augmentation. By default the run's seed.
    """

    default_input_spec: ClassVar[InputSpec]  # for loaders that no task has connected to

    def __init__(
        self,
        root: Path | None = None,
        batch_size: int = 1024,
        train_split: str = "train",
        val_split: str = "val",
        val_root: Path | None = None,
        allow_shared_scenes: bool = False,
        num_workers: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 2:
            raise InputError(f"The batch size is {batch_size}. Give at least 2.")
        if min(num_workers or 0, seed or 0) < 0:
            raise InputError("A data setting is out of range. Give num_workers and a seed of at least 0.")
        self.root, self.val_root = (None if path is None else Path(path) for path in (root, val_root))
        self.batch_size, self.train_split, self.val_split = batch_size, train_split, val_split
        self.allow_shared_scenes, self.num_workers = allow_shared_scenes, num_workers
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.notes: list[str] = []
        self._input_spec = self.default_input_spec
        self.save_hyperparameters()
        arguments: dict[str, Any] = dict(self.hparams) | {"seed": self.seed}
        for name in PATH_ARGUMENTS:
            if isinstance(arguments.get(name), str | Path):
                arguments[name] = Path(arguments[name]).resolve()
        self.hparams.clear()
        self.save_hyperparameters(select_plain(arguments))

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO,
        map_location: Any = "cpu",
        hparams_file: str | Path | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """The DataModule that a checkpoint was trained with. `kwargs` override its arguments."""
        try:
            stored = load_checkpoint_file(checkpoint_path, "cpu", weights_only is not False)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise InputError(
                f"{checkpoint_path} is damaged, or holds more than tensors and plain values. Copy it again."
            ) from None
        arguments: dict[str, Any] | None
        if hparams_file is not None:
            arguments = load_hparams_from_yaml(hparams_file, use_omegaconf=False)
        else:
            arguments = stored.get(cls.CHECKPOINT_HYPER_PARAMS_KEY) or read_run_arguments(
                checkpoint_path, "data"
            )
        if not arguments:
            raise InputError(
                f"{checkpoint_path} holds no DataModule arguments. Construct {cls.__name__} with them, or "
                "keep `last.ckpt` beside its run's `config.yaml`."
            )
        signature = inspect.getfullargspec(cls.__init__)
        if not signature.varkw:  # a subclass that fixes the other arguments itself
            arguments = {
                name: arguments[name] for name in signature.args + signature.kwonlyargs if name in arguments
            }
        try:
            data = cls(**arguments | kwargs)
        except TypeError as error:
            raise InputError(
                f"The data arguments of {checkpoint_path} do not fit {cls.__name__} ({error}). Load it with "
                "the DataModule class that it was trained with."
            ) from None
        if cls.__qualname__ in stored:
            data.load_state_dict(stored[cls.__qualname__])
        return data

    def folder(self) -> Path:
        """The data folder, made first if need be."""
        if self.root is not None:
            return self.root
        from data_modules.simulator import default_data  # slow to import

        self.note("No --data.root was given: using the built-in simulated data.")
        return default_data()

    def prepare_data(self) -> None:
        self.folder()

    def note(self, text: str) -> None:
        """Tell the user, once, and keep the text for the run's report."""
        if text not in self.notes:
            self.notes.append(text)
            rank_zero_only(logger.info)(text)  # it knows the rank before a Trainer is attached

    def open_split(self, split: str, root: Path | None = None) -> Observations:
        root = root or self.folder()
        table = find_split(root, split)
        require_finished(root)
        return open_table(table)

    def check_disjoint(self, train: Observations, val: Observations) -> None:
        check_disjoint(train, val, self.allow_shared_scenes)

    def set_input_spec(self, input_spec: InputSpec) -> None:
        """Make new loaders hold what a task's `input_spec` asks for. Under a Trainer the task calls this."""
        self._input_spec = input_spec

    def check_kind(self, input_spec: InputSpec) -> None:
        if input_spec.kind != self.default_input_spec.kind:
            raise InputError(
                f"{type(self).__name__} serves only {self.default_input_spec.kind}s, but the model is a "
                f"{input_spec.kind}. Use {_CLASS_FOR_KIND[input_spec.kind]} as `data`."
            )

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """JSON about the data in use, after `setup`. It holds `simulated`."""

    def create_loader(self, create_dataset: DatasetFactory, training: bool = False) -> BatchLoader:
        return BatchLoader(create_dataset, self._input_spec, training, self.num_workers, self.trainer)
