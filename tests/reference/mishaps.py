"""Callbacks that watch a run or bring about an accident, and the entry points of tests' other processes."""

import json
import os
import resource
import signal
import sys
from pathlib import Path

import torch
from lightning import Callback

from reid_lightning import cli


class CrashError(Exception):
    pass


def _die_while_saving(_, file):
    file.write(b"the first half")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def _crash(_):
    raise CrashError


_MISHAPS = {
    "crash": _crash,
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda _: os.kill(os.getpid(), signal.SIGTERM),
    "interrupt": lambda _: os.kill(os.getpid(), signal.SIGINT),
    "kill_in_save": lambda _: setattr(torch, "save", _die_while_saving),
    "full_disk": lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, 2**14)),
    "nan": lambda task: list(task.network.parameters())[-1].data.fill_(torch.nan),
}


class Mishap(Callback):
    """Acts on the variable MISHAP, such as "kill 5": before that step, or at the "end" or in the "test"."""

    def _at(self, moment, task):
        name, _, when = os.environ.get("MISHAP", "").partition(" ")
        if when == moment:
            _MISHAPS[name](task)

    def on_train_batch_start(self, trainer, task, *_):
        self._at(str(trainer.global_step), task)

    def on_train_end(self, trainer, task):
        self._at("end", task)

    def on_test_start(self, trainer, task):
        self._at("test", task)


class Spy(Callback):
    """Saves into the run folder what each rank trained on, its first gradients and its last parameters."""

    def __init__(self):
        self.found = {"seen": [], "classes": []}

    def on_train_start(self, trainer, task):
        if hasattr(task, "block_means") and not trainer.global_step:  # HDML: use synthetic tuples at once
            task.block_means.fill_(1)
            task.scales.fill_(0.7)

    def on_train_batch_start(self, trainer, task, batch, _):
        self.found["seen"].append(float(getattr(batch, "crops", batch).points.amax(1).sum()))
        if hasattr(batch, "category"):
            self.found["classes"].append(batch.category[batch.own].tolist())

    def on_after_backward(self, trainer, task):
        gradients = {
            name: value.grad.clone() for name, value in task.named_parameters() if value.requires_grad
        }
        self.found.setdefault("gradients", gradients)

    def on_train_end(self, trainer, task):
        parameters = {name: value.detach() for name, value in task.named_parameters()}
        folder = trainer.checkpoint_callback.folder
        torch.save(self.found | {"parameters": parameters}, folder / f"spy{trainer.global_rank}.pt")


def command(arguments, mishap, log):
    """`reid` with these arguments, as the whole of a process."""
    os.environ["MISHAP"], sys.argv = mishap, ["reid", *arguments]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    with log.open("w") as file:
        os.dup2(file.fileno(), 2)
    cli.main()


def commands(plan):
    """Many commands for the price of one launch."""
    for arguments, mishap in json.loads(plan.read_text()):
        os.environ["MISHAP"] = mishap
        try:
            cli.run(arguments)
        except CrashError:
            assert mishap
        except cli.InputError as error:
            assert mishap
            os.write(1, f"refused: {error}\n".encode())


if __name__ == "__main__":
    from tests.reference import mishaps  # the copy that the commands take their callbacks from

    mishaps.commands(Path(sys.argv[1]))
