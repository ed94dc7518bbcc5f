"""The paper's one-cycle schedule, and an optimiser for short CPU runs."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.adamw import adamw
from torch.optim.lr_scheduler import LRScheduler

_BETA1, _BETA1_TROUGH = 0.9, 0.9 * 0.85 / 0.95
PEAK_FACTOR, _END_FACTOR = 10.0, 1e-4


class OneCycle(LRScheduler):
    """The rate rises to ten times its start over the share `rise` of the steps, then falls to 1e-4 of it.

    Adam's first beta dips meanwhile. Torch's `OneCycleLR` is a step off, and raises past its last step.
    With infinite `steps` the rate stays at its start.
    """

    def __init__(self, optimizer: Optimizer, steps: float, rise: float) -> None:
        self._set_length(steps, rise)
        super().__init__(optimizer)

    def _set_length(self, steps: float, rise: float) -> None:
        self.steps, self.rising_steps = steps, math.inf if steps == math.inf else int(rise * steps)

    def seek(self, step: int, steps: float, rise: float) -> None:
        """Go to `step` of a schedule of `steps`, and set the optimiser's rates for it."""
        self._set_length(steps, rise)
        self.last_epoch = step
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def _between(self, start: float, top: float, end: float) -> float:
        step, rising = self.last_epoch, self.rising_steps
        if step < rising:
            first, last, done = start, top, step / rising
        else:
            first, last, done = top, end, min((step - rising) / max(self.steps - rising, 1), 1)
        return last + (first - last) * (1 + math.cos(math.pi * done)) / 2

    def get_lr(self) -> list[Any]:
        for group in self.optimizer.param_groups:
            group["betas"] = (self._between(_BETA1, _BETA1_TROUGH, _BETA1), group["betas"][1])
        return [start * self._between(1, PEAK_FACTOR, _END_FACTOR) for start in self.base_lrs]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each (..., M, N) matrix toward 1, by five Newton-Schulz steps."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(Optimizer):
    """Orthogonalised momentum for hidden weight matrices, and AdamW for all other parameters.

    Torch's own Muon takes matrices only, so it would need a second optimiser, and it works in bfloat16,
    which most CPUs do slowly.
    """

    _MOMENTUM, _SMALLEST_SIDE = 0.95, 32

    def __init__(self, groups: Any, lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "betas": (_BETA1, 0.999)})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            others: list[Tensor] = []
            for parameter in group["params"]:
                if parameter.grad is not None:
                    is_matrix = parameter.ndim == 2 and min(parameter.shape) >= self._SMALLEST_SIDE
                    (by_shape[parameter.shape] if is_matrix else others).append(parameter)
            for matrices in by_shape.values():
                self._step_matrices(matrices, group)
            self._step_others(others, group)
        return loss

    def _buffers(self, parameters: list[Tensor], name: str, scalar: bool = False) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = parameter.new_zeros(() if scalar else parameter.shape)
        return [self.state[parameter][name] for parameter in parameters]

    def _step_matrices(self, matrices: list[Any], group: dict[str, Any]) -> None:
        ahead = [
            matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - self._MOMENTUM), self._MOMENTUM)
            for matrix, momentum in zip(matrices, self._buffers(matrices, "momentum"), strict=True)
        ]
        size = 0.2 * max(matrices[0].shape) ** 0.5  # makes the step as large as AdamW's typical one
        for matrix, update in zip(matrices, orthogonalise(torch.stack(ahead)), strict=True):
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"] * size)

    def _step_others(self, others: list[Any], group: dict[str, Any]) -> None:
        steps = self._buffers(others, "count", scalar=True)
        means, squares = self._buffers(others, "exp_avg"), self._buffers(others, "exp_avg_sq")
        adamw(
            others,
            [other.grad for other in others],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


OPTIMISERS: dict[str, Any] = {"adamw": AdamW, "muon": Muon}
