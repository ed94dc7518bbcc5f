"""Points and image together. Either may be missing on either side."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from data_modules.crops import Crops
from data_modules.errors import InputError
from reid_lightning.models.interface import Encoder, Features, Head, State
from reid_lightning.models.pooling import Pooling
from reid_lightning.models.registry import register
from reid_lightning.models.vector_heads import SymmetricMLP

_PREFIXES = ("points_", "image_")


@register
class FusionEncoder(Encoder):
    """One token: a point embedding and an image embedding, each followed by 1, or all zeros if missing.

    Args:
        points: The encoder of the points.
        image: The encoder of the image.
        embedding: Size of each embedding.
    """

    def __init__(self, points: Encoder, image: Encoder, embedding: int = 64) -> None:
        super().__init__()
        if not (points.inputs.points and image.inputs.needs_image):
            raise InputError("Fusion needs a point encoder as `points` and an image encoder as `image`.")
        self.inputs, self.dim = replace(points.inputs, image_px=image.inputs.image_px), 2 * (embedding + 1)
        self.parts = nn.ModuleList([points, image])
        self.pools = nn.ModuleList(Pooling(part.dim, "mean") for part in (points, image))
        self.projections = nn.ModuleList(nn.Linear(part.dim, embedding) for part in (points, image))

    def forward(self, crops: Crops) -> Features:
        halves, given = [], (crops.counts > 0, crops.has_image)
        for part, pool, project, present in zip(self.parts, self.pools, self.projections, given, strict=True):
            tokens, _, weights = part(crops)
            vector = project(pool(tokens, weights))
            halves.append(torch.cat([vector, torch.ones_like(vector[:, :1])], 1) * present[:, None])
        return Features.of(torch.cat(halves, 1)[:, None])


@register
class FusionHead(Head):
    """Adds up the evidence of each modality that both sides have. With none in common the logit is 0.

    It reads the token of a `FusionEncoder`.

    Args:
        hidden: Width of each modality's hidden layer.
    """

    def __init__(self, dim: int, hidden: int = 64) -> None:
        super().__init__()
        self.parts = nn.ModuleList(SymmetricMLP(dim // 2 - 1, hidden) for _ in range(2))

    def prepare(self, features: Features) -> State:
        halves = features.tokens.unflatten(-1, (2, -1))
        states = [part.prepare(Features.of(halves[:, :, i, :-1])) for i, part in enumerate(self.parts)]  # type: ignore[operator]
        named = {
            prefix + name: value
            for prefix, state in zip(_PREFIXES, states, strict=True)
            for name, value in state.per_crop.items()
        }
        return State({}, named | {"present": halves[:, 0, :, -1]})

    def forward(self, a: State, b: State) -> Tensor:
        def half(state: State, index: int) -> State:
            own = [name for name in state.per_crop if name.startswith(_PREFIXES[index])]
            return State({}, {name.removeprefix(_PREFIXES[index]): state[name] for name in own})

        logits = torch.stack([part(half(a, i), half(b, i)) for i, part in enumerate(self.parts)], -1)
        return (logits * a["present"] * b["present"]).sum(-1)
