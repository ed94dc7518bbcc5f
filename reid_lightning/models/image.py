"""Any timm backbone as an encoder of camera crops."""

from typing import Any

import torch
from torch import Tensor, nn

from data_modules.crops import Crops, Inputs
from data_modules.errors import InputError
from reid_lightning.models.blocks import neck
from reid_lightning.models.interface import Encoder, Features
from reid_lightning.models.registry import register


def _create(name: str, pretrained: bool, image_px: int) -> Any:
    import timm  # slow to import, and it imports wandb

    known = timm.is_model(name) and ("." not in name or name in timm.list_models(include_tags=True))
    if ":" in name or not known:  # "hf-hub:" names would fetch their configuration
        raise InputError(f"timm has no model '{name}'. Choose one of `timm.list_pretrained()`.")
    config = timm.get_pretrained_cfg(name)
    size: dict[str, Any] = {"img_size": image_px} if config and config.fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained, num_classes=0, **size)
    except Exception as error:  # the hub's client has many error classes
        if not pretrained:
            raise
        raise InputError(
            f"The pretrained weights of {name} could not be loaded ({type(error).__name__}). Check the "
            "connection to huggingface.co, or start from random weights with pretrained=false."
        ) from None


@register
class ImageEncoder(Encoder):
    """A backbone's tokens, or the cells of its last feature map, each narrowed by the paper's neck.

    Args:
        backbone: A timm model name.
        pretrained: Download its weights when training starts. Loading a checkpoint never downloads.
        image_px: Crops are resized to this square.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self, backbone: str = "deit_tiny_patch16_224.fb_in1k", pretrained: bool = True, image_px: int = 224
    ) -> None:
        super().__init__()
        self.inputs, self.dim = Inputs(image_px=image_px), 64
        self.backbone = _create(backbone, pretrained, image_px)
        patch_px = getattr(getattr(self.backbone, "patch_embed", None), "patch_size", (1,))[0]
        if image_px < patch_px:
            raise InputError(
                f"image_px is {image_px}, which is too small for {backbone}. Give {patch_px} or more."
            )
        if hasattr(self.backbone, "cls_token"):
            self.backbone.norm = nn.Identity()  # the paper takes a transformer's tokens before its last norm
        for name in ("mean", "std"):
            values = torch.tensor(self.backbone.pretrained_cfg[name])
            self.register_buffer(f"pixel_{name}", 255 * values[:, None, None])
        self.neck = neck(self.backbone.num_features, 256, self.dim)
        unused = ["head", "norm_head", "fc_norm", "attn_pool"]  # DDP would wait for their gradients
        if self.backbone.head_hidden_size != self.backbone.num_features:  # it comes after the pooling
            unused.append("conv_head")
        for name, part in self.backbone.named_children():
            if name in unused:
                part.requires_grad_(False)

    def forward(self, crops: Crops) -> Features:
        tokens = self.backbone.forward_features((crops.images - self.pixel_mean) / self.pixel_std)
        if tokens.ndim == 4 and getattr(self.backbone, "output_fmt", "NCHW") != "NHWC":
            tokens = tokens.movedim(1, -1)
        return Features.of(self.neck(tokens.flatten(1, -2)))
