"""A trained model for trackers and scripts: arrays in, logits out."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from tqdm import tqdm

from data_modules.batches import PairBlocks
from data_modules.crops import Crops, check_readable, gather_crops, make_crops
from data_modules.errors import InputError
from data_modules.images import decode_image
from data_modules.ragged import Ragged
from data_modules.store import Observations
from data_modules.validation.arrays import as_rows
from data_modules.validation.boxes import (
    check_box_origin,
    check_same_frame,
    count_origin_votes,
    select_valid_boxes,
)
from data_modules.validation.crops import check_centred, check_crops, get_corners
from data_modules.validation.intensity import check_crop_intensity, require_intensity
from data_modules.validation.points import apply_point_counts, remove_zero_points
from reid_lightning import checkpoint, inference
from reid_lightning.models.interface import State
from reid_lightning.models.network import Network

ImageLike = np.ndarray | bytes | Image.Image | None
_CROPS_AT_ONCE = 1024
_SCORES_AT_ONCE = 2**20


@dataclass(frozen=True, repr=False, eq=False)
class Encodings:
    """Encoded observations. Keep them between frames, index them like an array, and join them with `+`."""

    state: State
    model: int  # a checksum of the weights, since encodings of different models cannot be compared

    def __len__(self) -> int:
        return len(self.state["known"])

    def __getitem__(self, index: Any) -> "Encodings":
        """By position, slice, list of positions or mask. One position gives `Encodings` of length 1."""
        rows = np.arange(len(self))[index].flatten()
        return Encodings(self.state.take(torch.from_numpy(rows).to(self.state["known"].device)), self.model)

    def __add__(self, other: "Encodings") -> "Encodings":
        return Encodings.join([self, other])

    def __repr__(self) -> str:
        return f"Encodings({len(self)} observations)"

    @staticmethod
    def join(parts: Iterable["Encodings"]) -> "Encodings":
        parts = list(parts)
        if not parts or not isinstance(parts[0], Encodings):
            raise InputError("There are no encodings to join. Start from `matcher.encode([])`.")
        _check_model(parts[0].model, *parts)
        return Encodings(State.join([part.state for part in parts]), parts[0].model)


def _check_model(model: int, *parts: Encodings) -> None:
    if not all(isinstance(part, Encodings) and part.model == model for part in parts):
        raise InputError("These are not encodings of this model. Get them from its `encode`.")


def _as_image(image: ImageLike, name: str) -> Image.Image | None:
    if image is None or isinstance(image, Image.Image):
        return image and image.convert("RGB")
    if isinstance(image, bytes):
        return decode_image(image, name)
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or image.size == 0:
        raise InputError(f"The image of {name} is {image.dtype} {image.shape}. Give uint8 RGB, (H, W, 3).")
    return Image.fromarray(image)


class Matcher:
    """Encodes each observation once, then scores pairs. A higher logit means more alike; above 0, "same"."""

    def __init__(self, network: Network) -> None:
        self.network, self.inputs = network.eval(), network.inputs
        self._model = 0
        for tensor in network.parameters():
            self._model = zlib.crc32(
                tensor.detach().flatten()[:256].float().cpu().numpy().tobytes(), self._model
            )

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> Self:
        """Rebuild the model and its preprocessing from a checkpoint. No code in the file is run."""
        path = Path(path)
        inference.check_device(device)
        return cls(checkpoint.rebuild(checkpoint.read(path, "matcher"), path).to(device))

    def encode(
        self,
        clouds: Iterable[ArrayLike | None] | None = None,
        images: Iterable[ImageLike] | None = None,
        *,
        point_counts: ArrayLike | None = None,
    ) -> Encodings:
        """Encode observations. One with no points and no image gives logits of 0.

        Args:
            clouds: Arrays (N, 3) or (N, 4) of x, y, z in metres in the box frame, and intensity in 0..1.
                One (B, N, 3 or 4) array also serves. Padding and isolated invalid points are removed.
            images: For image and fusion models: uint8 RGB arrays (H, W, 3), JPEG or PNG bytes, or None.
            point_counts: (B,) points in each cloud, the rest being padding of any value.
        """
        arrays = (
            None
            if clouds is None
            else [
                as_rows([] if cloud is None else cloud, f"Cloud {i}", (3, 4))
                for i, cloud in enumerate(clouds)
            ]
        )
        if point_counts is not None:
            if arrays is None:
                raise InputError("`point_counts` was given without `clouds`. Give both.")
            arrays = apply_point_counts(arrays, point_counts)
        return self._encode_arrays(arrays, images)

    def _encode_arrays(
        self,
        clouds: list[np.ndarray] | None,
        images: Iterable[ImageLike] | None,
        scan: np.ndarray | None = None,
    ) -> Encodings:
        images = None if images is None else list(images)
        if images is None:
            if clouds is None:
                raise InputError("There is nothing to encode. Give clouds, images or both.")
            images = [None] * len(clouds)
        if clouds is not None and len(clouds) != len(images):
            raise InputError(f"There are {len(clouds)} clouds and {len(images)} images. Give None for a gap.")
        if self.inputs.needs_image and any(image is None for image in images):
            raise InputError("This model reads images only. Give one for each observation, as `images=`.")
        if clouds is None and not self.inputs.image_px:
            raise InputError("This model reads points only. Give them as `clouds`.")
        packed = None
        if clouds is not None and self.inputs.points:
            packed, statistics = check_crops(self._pack(clouds), "Cloud {}".format)
            if scan is None:
                check_centred(get_corners(statistics), "this call", statistics["point_count"])
            if self.inputs.intensity:
                check_crop_intensity(statistics, "`clouds`", scan)
                packed = packed.clear_items(statistics["intensity_missing"])
        return self._encode(
            make_crops(packed, rows, (_as_image(images[i], f"observation {i}") for i in rows), self.inputs)
            for rows in _chunks(np.arange(len(images)))
        )

    def encode_frame(
        self, scan: ArrayLike, boxes: ArrayLike, images: Sequence[ImageLike] | None = None
    ) -> Encodings:
        """Crop a whole scan, (N, 3) or (N, 4), with boxes (K, 7) in the same frame, and encode the crops.

        A box is x, y, z of its geometric centre, length, width, height, and yaw. An invalid box among valid
        ones gives an empty crop.
        """
        from data_modules.geometry import crop_boxes  # loads numba

        scan, boxes = as_rows(scan, "The scan", (3, 4)), as_rows(boxes, "`boxes`", (7,), np.float64)
        valid = select_valid_boxes(boxes, "`boxes`")
        if (np.hypot(boxes[:, 0], boxes[:, 1]) < np.hypot(boxes[:, 3], boxes[:, 4])).any():
            scan = remove_zero_points(scan)  # a pass over the scan, so only if a box is near the origin
        clouds = crop_boxes(scan, np.where(valid[:, None], boxes, 0))
        if not any(map(len, clouds)):
            check_same_frame(scan, boxes[valid])
        check_box_origin(count_origin_votes(scan, boxes, clouds), "`boxes`")
        return self._encode_arrays(clouds, images, scan)

    def encode_rows(self, table: Observations, rows: np.ndarray) -> Encodings:
        """Encode rows of a table from `data_modules.open_table`."""
        check_readable(table, rows, self.inputs)
        return self._encode(gather_crops(table, chunk, self.inputs) for chunk in _chunks(rows))

    def _pack(self, clouds: Sequence[np.ndarray]) -> Ragged:
        counts = [len(cloud) for cloud in clouds]
        packed = Ragged.from_counts(np.zeros((sum(counts), 4), np.float32), counts)
        for index, cloud in enumerate(clouds):
            if self.inputs.intensity and cloud.shape[1] < 4:
                require_intensity(f"cloud {index} has the shape {cloud.shape}, with no intensity column")
            packed[index][:, : cloud.shape[1]] = cloud
        return packed

    @torch.no_grad()
    def _encode(self, batches: Iterable[Crops]) -> Encodings:
        states = [inference.encode(self.network, crops) for crops in batches]
        if states:
            return Encodings(State.join(states), self._model)
        return self._encode([make_crops(None, np.arange(1), [None], self.inputs)])[:0]

    @torch.inference_mode()
    def score(self, a: Encodings, b: Encodings) -> np.ndarray:
        """(len(a), len(b)) float32 logits. `scipy.special.expit` turns them into probabilities."""
        _check_model(self._model, a, b)
        if not (len(a) and len(b)):
            return np.zeros((len(a), len(b)), np.float32)
        return inference.score_grid(self.network, a.state, b.state).cpu().numpy()

    @torch.inference_mode()
    def score_pairs(self, a: Encodings, b: Encodings, pairs: ArrayLike) -> np.ndarray:
        """(M,) logits for `pairs`, (M, 2) positions in `a` and in `b`: for a tracker that gates by motion."""
        _check_model(self._model, a, b)
        index = as_rows(pairs, "`pairs`", (2,))
        # A mask of two columns, or `np.nonzero` with two hits, has the shape of pairs and another meaning.
        from_nonzero = isinstance(pairs, tuple) and any(isinstance(part, np.ndarray) for part in pairs)
        if from_nonzero or index.dtype.kind not in "iu":
            raise InputError("`pairs` must be (M, 2) integers. For a mask, give `np.argwhere(mask)`.")
        index = index.astype(np.int64)
        if ((index < 0) | (index >= [len(a), len(b)])).any():
            raise InputError(
                f"A pair lies outside the {len(a)} by {len(b)} encodings. Give positions from 0."
            )
        return inference.score_pairs(self.network, a.state, b.state, torch.from_numpy(index)).cpu().numpy()

    @torch.inference_mode()
    def score_rows(self, table: Observations, rows: np.ndarray) -> np.ndarray:
        """(M,) logits for (M, 2) rows of a table, in bounded memory."""
        check_readable(table, rows.ravel(), self.inputs)
        blocks, logits = PairBlocks(table, rows, self.inputs), torch.zeros(len(rows))
        for number in tqdm(range(len(blocks)), "Scoring", unit="block", delay=2):
            block = blocks[number]
            logits[block.slots] = inference.score_block(self.network, block).cpu()
        return logits.numpy()

    def top_k(self, queries: Encodings, gallery: Encodings, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Each query's best matches, best first, in bounded memory: (Q, k) logits and gallery positions."""
        _check_model(self._model, queries, gallery)
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k is {k}. Give an integer of at least 1.")
        logits, positions = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.int64)
        size = max(1, min(_SCORES_AT_ONCE // max(len(queries), 1), 4 * _CROPS_AT_ONCE))
        for start in range(0, len(gallery), size):
            scores = torch.from_numpy(self.score(queries, gallery[start : start + size]))
            new = torch.arange(start, start + scores.shape[1]).expand_as(scores)
            logits, best = torch.cat([logits, scores], 1).topk(min(k, start + scores.shape[1]))
            positions = torch.cat([positions, new], 1).gather(1, best)
        return logits.numpy(), positions.numpy()


def _chunks(rows: np.ndarray) -> Iterable[np.ndarray]:
    return (rows[start : start + _CROPS_AT_ONCE] for start in range(0, len(rows), _CROPS_AT_ONCE))
