"""A trained box refiner for `reid prepare` and scripts: a scan and boxes in, better boxes out."""

import hashlib
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from data_modules.geometry import crop_boxes, crop_cylinders, wrap_angle
from data_modules.proposals import BLOCK, in_box_frames, sample_cylinders
from data_modules.ragged import Ragged
from data_modules.validation.arrays import as_rows
from data_modules.validation.boxes import (
    check_box_origin,
    check_same_frame,
    count_origin_votes,
    select_valid_boxes,
)
from data_modules.validation.intensity import check_scan_intensity
from data_modules.validation.points import clean_crops, remove_zero_points
from reid_lightning import checkpoint, inference
from reid_lightning.models import box_coding
from reid_lightning.models.ct3d import CT3D


class BoxRefiner:
    """Refines each box from the points around it. It is a `data_modules.extraction.Refiner`."""

    def __init__(self, network: CT3D, trained_on_simulated: bool = False) -> None:
        self.network, self.trained_on_simulated = network.eval(), trained_on_simulated

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> Self:
        """Rebuild the refiner from a checkpoint. No code in the file is run."""
        path = Path(path)
        inference.check_device(device)
        stored = checkpoint.read(path, "refiner")
        simulated = stored[checkpoint.HEADER].get("trained_on_simulated", False)
        return cls(checkpoint.rebuild(stored, path).to(device), simulated)

    def describe(self) -> dict[str, Any]:
        """Its settings and a checksum of its weights, so that one folder never mixes two refiners' boxes."""
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in self.network.state_dict().values())
        return {**vars(self.network)["arguments"], "refiner_sha256": hashlib.sha256(weights).hexdigest()}

    def __call__(self, points: ArrayLike, boxes: ArrayLike) -> np.ndarray:
        """The boxes of `refine`."""
        return self.refine(points, boxes)[0]

    @torch.inference_mode()
    def refine(self, points: ArrayLike, boxes: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Better (K, 7) boxes, and (K,) confidences in the given ones.

        An invalid box, or one with no points near it, is returned unchanged with confidence 0.

        Args:
            points: The scan, (N, 3) or (N, 4): x, y, z in metres with z up, and intensity in 0..1.
            boxes: (K, 7) in the scan's frame: centre, length, width, height and yaw.
        """
        scan, boxes = as_rows(points, "The scan", (3, 4), float), as_rows(boxes, "`boxes`", (7,), float)
        scan, valid = remove_zero_points(scan), select_valid_boxes(boxes, "`boxes`")
        if self.network.inputs.intensity:
            check_scan_intensity(scan, "--model.intensity")
        refined, confidence = boxes.copy(), np.zeros(len(boxes), np.float32)
        refined[valid], confidence[valid] = self._refine_valid_boxes(scan, boxes[valid])
        return refined, confidence

    def _refine_valid_boxes(self, scan: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        check_box_origin(count_origin_votes(scan, boxes, crop_boxes(scan, boxes)), "`boxes`")
        codes, confidence = torch.zeros(len(boxes), 7, dtype=torch.float64), torch.zeros(len(boxes))
        for start in range(0, len(boxes), BLOCK):
            block = slice(start, start + BLOCK)
            codes[block], confidence[block] = self._predict(scan, boxes[block])
        refined = box_coding.decode(codes, torch.tensor(boxes)).numpy()
        refined[:, 6] = wrap_angle(refined[:, 6])
        return refined, confidence.numpy()

    def _predict(self, scan: np.ndarray, boxes: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        crops = crop_cylinders(scan, boxes)
        values = np.pad(np.concatenate(crops), ((0, 0), (0, 4 - scan.shape[1])))
        clouds, _ = clean_crops(Ragged.from_counts(values, [len(crop) for crop in crops]))
        if not len(values):
            check_same_frame(scan, boxes)
        centred = in_box_frames(boxes, boxes)
        sampled = sample_cylinders(clouds, np.arange(len(boxes)), centred, self.network.inputs.points)
        device = next(self.network.parameters()).device
        return self.network.predict(
            *(torch.from_numpy(array).to(device) for array in (*sampled, centred.astype(np.float32)))
        )
