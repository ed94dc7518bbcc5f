"""Shares a machine's cores and GPUs out between trials that run side by side."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from data_modules.errors import InputError
from data_modules.resources import usable_cores


@dataclass(frozen=True)
class Slot:
    threads: int
    gpus: tuple[str, ...] = ()

    def __str__(self) -> str:
        count, unit = (len(self.gpus), "GPU") if self.gpus else (self.threads, "thread")
        return f"{count} {unit}{'s' * (count > 1)}"

    def environment(self) -> dict[str, str]:
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
        return {
            **os.environ,
            **dict.fromkeys(names, str(self.threads)),
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus),  # Lightning uses all that it sees
            "SLURM_JOB_NAME": "interactive",  # so Lightning starts its ranks itself, and waits for no srun
            "PYTHONUNBUFFERED": "1",
            # Unlike `reid`, `python -m` would let the working folder's files hide installed packages.
            "PYTHONSAFEPATH": "" if {"", str(Path.cwd())} & set(sys.path) else "1",
        }


def visible_gpus() -> list[str]:
    import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def share_out(
    cores: int, gpus: list[str], trials: int, parallel: int | None, gpus_per_trial: int | None
) -> list[Slot]:
    """One slot per core, or per group of GPUs. A larger `parallel` makes trials share them."""
    each = min(len(gpus), 1) if gpus_per_trial is None else gpus_per_trial
    if each > len(gpus):
        raise InputError(f"--gpus-per-trial is {each}, but this machine shows {len(gpus)} GPUs. Lower it.")
    groups = (
        [tuple(gpus[start : start + each]) for start in range(0, len(gpus) - each + 1, each)]
        if each
        else [()]
    )
    count = max(min(parallel or (len(groups) if each else cores), trials), 1)
    threads = max(cores // (count * max(each, 1)), 1)
    return [Slot(threads, groups[index % len(groups)]) for index in range(count)]


def machine_slots(trials: int, parallel: int | None, gpus_per_trial: int | None) -> list[Slot]:
    """The user's OMP_NUM_THREADS, if set, caps each trial's threads."""
    slots = share_out(usable_cores(), visible_gpus(), trials, parallel, gpus_per_trial)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if not asked.isdecimal():
        return slots
    return [replace(slot, threads=max(min(slot.threads, int(asked)), 1)) for slot in slots]
