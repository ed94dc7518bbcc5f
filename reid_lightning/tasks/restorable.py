"""A LightningModule whose hyperparameters and checkpoints are plain values, from which it is rebuilt."""

import io
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import lightning
import torch
from lightning import LightningModule
from torch import Tensor, nn

from data_modules.crops import Inputs
from data_modules.errors import InputError
from data_modules.hyperparameters import read_run_arguments, select_plain
from data_modules.records import ModelKind
from reid_lightning import checkpoint
from reid_lightning.models.registry import build, describe

_MODULE_ARGUMENTS = ("encoder", "head", "network")
_INTENSITY_KEY = "reads_intensity"


def resolve_module(module: Any) -> Any:
    """The module that a description from `hparams` stands for. Anything else is returned as it is."""
    return build(module) if isinstance(module, dict) else module


def _add_intensity(task: "RestorableModule", state: dict[str, Any], prefix: str, _: Any) -> None:
    # Training data decides this, so it travels with the weights, as they do out of a spawned process.
    state[prefix + _INTENSITY_KEY] = torch.tensor(task.network.inputs.intensity)


def _adapt_to_state(task: "RestorableModule", state: dict[str, Any], prefix: str, *_: Any) -> None:
    if (intensity := state.pop(prefix + _INTENSITY_KEY, None)) is not None:
        task.network.inputs = replace(task.network.inputs, intensity=bool(intensity))
    task.build_layers_for({name.removeprefix(prefix): value for name, value in state.items()})


class RestorableModule(LightningModule):
    """Holds `network`, the part that `Matcher` and `BoxRefiner` rebuild from a checkpoint's header."""

    kind: ClassVar[ModelKind]
    network: Any

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = resolve_module(network)
        self.trained_on_simulated = False
        self.register_state_dict_post_hook(_add_intensity)
        self.register_load_state_dict_pre_hook(_adapt_to_state)
        self.save_hyperparameters(ignore=_MODULE_ARGUMENTS)
        arguments = self._get_plain_hyperparameters()
        self.hparams.clear()
        self.save_hyperparameters(arguments)

    @classmethod
    def get_network_arguments(cls, description: dict[str, Any]) -> dict[str, Any]:
        """The constructor arguments that give the network of this description."""
        return {"network": description}

    def build_layers_for(self, state: dict[str, Tensor]) -> None:
        """Build the missing layers that training data would have sized, from their weights in `state`."""

    def _get_plain_hyperparameters(self) -> dict[str, Any]:
        arguments = select_plain(self.hparams)
        with suppress(InputError):  # an unregistered class still evaluates, and is rejected for training
            arguments = self.get_network_arguments(describe(self.network)) | arguments
        return arguments

    def on_save_checkpoint(self, state: dict[str, Any]) -> None:
        state[checkpoint.HEADER] = checkpoint.header(self.network, self.kind, self.trained_on_simulated)
        # A subclass may have saved its modules there, which only unpickling code could load.
        state[self.CHECKPOINT_HYPER_PARAMS_KEY] = self._get_plain_hyperparameters()

    def on_load_checkpoint(self, state: dict[str, Any]) -> None:
        if (header := state.get(checkpoint.HEADER)) and header.get("inputs"):
            intensity = Inputs(**header["inputs"]).intensity
            self.network.inputs = replace(self.network.inputs, intensity=intensity)
            self.trained_on_simulated = header.get("trained_on_simulated", False)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: str | Path | IO,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """As in any LightningModule. No code in the file is run, unless `weights_only` is False."""
        source, weights_only = checkpoint_path, weights_only is not False
        limit: AbstractContextManager = nullcontext()
        if weights_only and isinstance(source, str | Path) and "://" not in str(source):
            stored = checkpoint.read(path := Path(source).expanduser(), cls.kind)
            limit = checkpoint.limit_construction(stored, path)
            if cls.CHECKPOINT_HYPER_PARAMS_KEY not in stored:
                source, is_complete = cls._migrate(stored, path)
                strict = is_complete if strict is None else strict
        # Lightning would give a stored `_instantiator` the file's class paths, which it imports.
        kwargs["_instantiator"] = None
        try:
            with limit:
                return super().load_from_checkpoint(
                    source, map_location, hparams_file, strict, weights_only, **kwargs
                )
        except InputError:
            raise
        except (TypeError, ValueError, LookupError) as error:
            raise InputError(
                f"{checkpoint_path} does not fit {cls.__name__} ({error!s:.150}). Load it with the task "
                "class that it was trained with."
            ) from error

    @classmethod
    def _migrate(cls, stored: dict[str, Any], path: Path) -> tuple[IO, bool]:
        """A copy with hyperparameters, of a format 1 or converted checkpoint, and whether all are known."""
        run_arguments = read_run_arguments(path, "model")
        arguments = (run_arguments or {}) | cls.get_network_arguments(stored[checkpoint.HEADER]["network"])
        stored.setdefault("pytorch-lightning_version", lightning.__version__)
        torch.save(stored | {cls.CHECKPOINT_HYPER_PARAMS_KEY: arguments}, file := io.BytesIO())
        file.seek(0)
        return file, run_arguments is not None
