"""The loader that every DataModule returns. It adapts to the task and the Trainer that read it."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from lightning import Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import DataLoader, Dataset, Sampler

from data_modules.batches import Shard
from data_modules.errors import InputError
from data_modules.lightning_internals import get_completed_batch_count
from data_modules.records import DatasetMetadata, InputSpec
from data_modules.resources import WORKER_START_METHOD, suppress_fork_warning


class BatchDataset(Protocol):
    """Whole batches by index. Training goes on past `len` into later epochs; evaluation is empty there."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


DatasetFactory = Callable[[InputSpec, Shard], tuple[BatchDataset, DatasetMetadata]]


class _IndexSampler(Sampler[int]):
    """Persistent workers keep their DataLoader, so each pass replaces the indices in place."""

    indices = range(0)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)


class _ErrorForwardingDataset(Dataset):
    """Returns an `InputError` as a value, so that it leaves a worker process with its short message."""

    def __init__(self, dataset: BatchDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except InputError as error:
            return error


def _collate_unchanged(batch: Any) -> Any:
    return batch


class BatchLoader:
    """An iterable of one rank's batches, which a task connects to before reading it.

    It wraps a DataLoader and is not one, because Lightning rebuilds those with its own sampler, which would
    split a step between ranks a second time.

    Args:
        create_dataset: Called again whenever the input specification or the shard changes.
        training: Each pass is a new epoch. Otherwise passes are equal, and ranks take turns at batches.
        num_workers: By default 4 where a GPU reads images, otherwise none.
    """

    def __init__(
        self,
        create_dataset: DatasetFactory,
        input_spec: InputSpec,
        training: bool,
        num_workers: int | None = None,
        trainer: Trainer | None = None,
    ) -> None:
        self._create_dataset, self._training, self._num_workers = create_dataset, training, num_workers
        self._input_spec, self._trainer = input_spec, trainer
        self._built_for: tuple[InputSpec, Shard] | None = None
        self._pass_count = 0

    def connect(self, input_spec: InputSpec, trainer: Trainer | None = None) -> None:
        """Load what `input_spec` asks for, and follow `trainer`'s rank and epoch while it runs."""
        self._input_spec, self._trainer = input_spec, trainer

    def _get_running_trainer(self) -> Trainer | None:
        is_running = self._trainer is not None and self._trainer.state.status == TrainerStatus.RUNNING
        return self._trainer if is_running else None

    def _get_shard(self) -> Shard:
        trainer = self._get_running_trainer()
        return Shard() if trainer is None else Shard(trainer.global_rank, trainer.world_size)

    def _build(self) -> None:
        if self._built_for == (request := (self._input_spec, self._get_shard())):
            return
        self._dataset, self._metadata = self._create_dataset(*request)
        self._sampler, workers = _IndexSampler(), self._num_workers
        if workers is None:
            workers = 4 if self._input_spec.inputs.image_px and torch.cuda.is_available() else 0
        self._loader = DataLoader(
            _ErrorForwardingDataset(self._dataset),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_collate_unchanged,
            num_workers=workers,
            multiprocessing_context=WORKER_START_METHOD if workers else None,
            persistent_workers=self._training and workers > 0,  # epochs may take under a second
            pin_memory=torch.cuda.is_available(),
            generator=torch.Generator(),  # leaves the global generator alone
        )
        self._built_for = request

    def __getstate__(self) -> dict[str, Any]:
        """A spawned process builds its own DataLoader, whose generator and workers cannot be sent."""
        return {name: value for name, value in vars(self).items() if name != "_loader"} | {"_built_for": None}

    def close(self) -> None:
        """Stop the workers. The garbage collector would wait 5 s for each, having closed its queue first."""
        if self._built_for is not None:
            self._built_for = None
            del self._loader

    @property
    def dataset(self) -> BatchDataset:
        self._build()
        return self._dataset

    @property
    def metadata(self) -> DatasetMetadata:
        self._build()
        return self._metadata

    def __len__(self) -> int:
        return len(self.dataset) if self._training else -(-len(self.dataset) // self._get_shard().world_size)

    def _get_indices(self) -> range:
        count, trainer = len(self), self._get_running_trainer()
        if not self._training:
            rank, world_size = self._get_shard()
            return range(rank, count * world_size, world_size)
        if trainer is None:
            epoch, start, self._pass_count = self._pass_count, 0, self._pass_count + 1
        else:
            epoch = 0 if trainer.overfit_batches else trainer.current_epoch  # type: ignore[attr-defined]
            start = get_completed_batch_count(trainer)
        return range(epoch * count + start, (epoch + 1) * count)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that nothing is read before the first batch, when a checkpoint has been restored.
        indices = self._get_indices()
        self._sampler.indices = indices
        with suppress_fork_warning():
            batches = iter(self._loader)
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that the loader resumes within an epoch. Its position is the Trainer's own."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `state_dict`."""
