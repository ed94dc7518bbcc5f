"""Random changes to a training batch, made on its device without a trip to the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from data_modules.batches import Batch
from data_modules.crops import Crops, Inputs


class _Dice:
    """Random numbers for a batch. Those shared by an object's crops agree across ranks."""

    def __init__(self, batch: Batch) -> None:
        self._groups, self._own = batch.group, batch.own
        self._generator = torch.Generator(batch.own.device).manual_seed(batch.seed)

    def _step_wide(self, draw: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        return draw(len(self._groups), *shape, generator=self._generator, device=self._own.device)

    def shared(self, *shape: int) -> Tensor:
        return self._step_wide(torch.randn, shape)[self._groups[self._own]]

    def normal(self, *shape: int) -> Tensor:
        return self._step_wide(torch.randn, shape)[self._own]

    def uniform(self, *shape: int) -> Tensor:
        return self._step_wide(torch.rand, shape)[self._own]


@dataclass(frozen=True)
class Augmentation:
    """The default changes nothing, as in the paper.

    Args:
        mirror: Mirror half of the objects left to right. An object's crops turn together, since the side from
            which it is seen is evidence too.
        scale: Spread of the log stretch on each axis. An object's crops share it, making a new object.
        gain: Spread of the log factor on intensity and on each colour, shared likewise.
        jitter_m: Noise on each point.
        shift_m: Spread of a further error in the box's centre.
        turn_rad: Spread of a further error in its heading.
        flip: Share of crops whose heading is reversed.
        thin: Share of crops that keep as little as an eighth of their points.
        occlude: Share of crops cut by a random plane.
        zoom: Up to this share of an image's side is cut away.
        drop_modality: For fusion: share of crops that lose their points; as many lose their image.
        fade: Over this last share of the training, the changes to points and colours shrink to nothing.
    """

    mirror: bool = False
    scale: float = 0.0
    gain: float = 0.0
    jitter_m: float = 0.0
    shift_m: float = 0.0
    turn_rad: float = 0.0
    flip: float = 0.0
    thin: float = 0.0
    occlude: float = 0.0
    zoom: float = 0.0
    drop_modality: float = 0.0
    fade: float = 0.0

    def at(self, progress: float) -> "Augmentation":
        """The augmentation after this share of the steps."""
        if (left := max(1 - progress, 0)) >= self.fade:
            return self
        fading = ("scale", "gain", "jitter_m", "shift_m", "turn_rad", "flip", "thin", "occlude")
        return replace(self, **{name: getattr(self, name) * left / self.fade for name in fading})

    def apply_faded(self, inputs: Inputs, batch: Batch, progress: float) -> Batch:
        return self.at(progress)(batch, inputs)

    def __call__(self, batch: Batch, inputs: Inputs) -> Batch:
        if self == Augmentation():
            return batch
        dice, crops = _Dice(batch), batch.crops
        if inputs.points:
            crops = self._keep_some(self._move(crops, dice), dice, inputs)
        if inputs.image_px:
            crops = self._change_images(crops, dice)
        if inputs.points and inputs.image_px:
            chance, both = dice.uniform(), crops.has_image & (crops.counts > 0)
            crops = crops._replace(
                counts=crops.counts * ~(both & (chance < self.drop_modality)),
                has_image=crops.has_image & ~(both & (chance > 1 - self.drop_modality)),
            )
        return batch._replace(crops=crops)

    def _side(self, dice: _Dice) -> Tensor:
        return torch.where((dice.shared() < 0) & self.mirror, -1.0, 1.0)

    def _move(self, crops: Crops, dice: _Dice) -> Crops:
        yaw_rad = dice.normal() * self.turn_rad + math.pi * (dice.uniform() < self.flip)
        cos, sin, side = yaw_rad.cos(), yaw_rad.sin(), self._side(dice)
        zero, one = torch.zeros_like(cos), torch.ones_like(cos)
        turn = torch.stack([cos, sin, zero, -sin * side, cos * side, zero, zero, zero, one], -1).view(
            -1, 3, 3
        )
        xyz_m = crops.points[..., :3] @ (turn * (dice.shared(3, 1) * self.scale).exp())
        xyz_m += dice.normal(1, 3) * self.shift_m + dice.normal(*xyz_m.shape[1:]) * self.jitter_m
        intensity = (crops.points[..., 3:] * (dice.shared(1, 1) * self.gain).exp()).clamp(max=1)
        return crops._replace(points=torch.cat([xyz_m, intensity], -1))

    def _keep_some(self, crops: Crops, dice: _Dice, inputs: Inputs) -> Crops:
        """Thin and occlude, then refill the slots by cycling through what is left, as resampling does."""
        points, size = crops.points, crops.points.shape[1]
        slots = torch.arange(size, device=points.device)
        thinned = (crops.counts * 2 ** (-3 * dice.uniform())).ceil().clamp(min=4).minimum(crops.counts)
        counts = torch.where(dice.uniform() < self.thin, thinned, crops.counts)
        filled = counts.clamp(1, size)
        if inputs.resampling == "replace":
            filled = torch.where(counts < crops.counts, filled, size)
        depth = (points[..., :3] @ dice.normal(3, 1)).squeeze(-1)
        hidden = (depth > depth[:, :2].amax(1, keepdim=True)) & (dice.uniform(1) < self.occlude)
        dropped = hidden | (slots >= filled[:, None])
        kept = (~dropped).sum(1)
        places = torch.where(dropped, size, (~dropped).cumsum(1) - 1)
        survivors = slots.new_zeros(len(points), size + 1).scatter_(1, places, slots.expand_as(places))
        index = survivors.gather(1, slots % kept[:, None])
        return crops._replace(
            points=points.gather(1, index[..., None].expand_as(points)), counts=counts * kept / filled
        )

    def _change_images(self, crops: Crops, dice: _Dice) -> Crops:
        size = 1 - dice.uniform(2) * self.zoom
        centre = (2 * dice.uniform(2) - 1) * (1 - size)
        size[:, 0] *= self._side(dice)
        view = torch.cat([torch.diag_embed(size), centre[..., None]], -1)
        grid = F.affine_grid(view, list(crops.images.shape), align_corners=False)
        images = F.grid_sample(crops.images.float(), grid, padding_mode="border", align_corners=False)
        images *= (dice.shared(3, 1, 1) * self.gain).exp()
        return crops._replace(images=images.clamp_(0, 255).round_().to(torch.uint8))
