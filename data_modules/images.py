"""Stored camera crops as pictures."""

import io

import numpy as np
from PIL import Image

from data_modules.errors import InputError
from data_modules.store import Observations


def decode_image(file: bytes | np.ndarray, name: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(bytes(file)), formats=("JPEG", "PNG")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise InputError(f"The image of {name} is damaged, or not JPEG or PNG. Write it again.") from None


def read_image(table: Observations, row: int) -> Image.Image | None:
    if table.images is None or not table.has_image[row]:
        return None
    return decode_image(table.images[row], f"observation {table.ids[row]} of {table.table}")
