"""Where a 3D box lands in a camera, and its picture from the camera that shows most of it."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from data_modules.frames import Camera
from data_modules.geometry import BOX_EDGES, box_corners, transform_points

NEAR_M = 0.1
MIN_SIDE_PX = 2
MAX_SIDE_PX = 224
JPEG_QUALITY = 85
_LENS_MARGIN = 1.25  # a distortion polynomial folds back far outside the field of view


def project_boxes(camera: Camera, boxes: np.ndarray) -> np.ndarray:
    """The (K, 4) left, top, right and bottom of ego-frame boxes, clipped to the near plane and the image.

    A box that the camera does not see gets a rectangle without area.
    """
    ends = transform_points(camera.camera_from_ego, box_corners(boxes))[:, BOX_EDGES]  # (K, 12, 2, 3)
    others = ends[:, :, ::-1]
    behind = ends[..., 2:] < NEAR_M
    hidden = behind.all(axis=2, keepdims=True)
    rise = np.where(behind & ~hidden, others[..., 2:] - ends[..., 2:], np.inf)
    ends = ends + (NEAR_M - ends[..., 2:]) / rise * (others - ends)
    rays = ends[..., :2] / np.maximum(ends[..., 2:], NEAR_M)
    if camera.distortion is not None:
        rays = _distort(camera, rays, camera.distortion)
    pixels = rays @ camera.intrinsics[:2, :2].T + camera.intrinsics[:2, 2]
    size = [camera.width_px, camera.height_px]
    low = pixels.min(axis=(1, 2), where=~hidden, initial=np.inf).clip(0, size)
    high = pixels.max(axis=(1, 2), where=~hidden, initial=-np.inf).clip(low, size)
    return np.hstack([low, high])


def _distort(camera: Camera, rays: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    focal, centre = camera.intrinsics.diagonal()[:2], camera.intrinsics[:2, 2]
    limit = _LENS_MARGIN * np.maximum(centre, [camera.width_px, camera.height_px] - centre) / focal
    x, y = np.moveaxis(rays.clip(-limit, limit), -1, 0)
    k1, k2, p1, p2, k3 = coefficients
    r2 = x * x + y * y
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    shift_x = 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
    shift_y = 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    return np.stack([x * radial + shift_x, y * radial + shift_y], axis=-1)


def crop_images(cameras: Sequence[Camera], boxes: np.ndarray) -> list[bytes | None]:
    """A JPEG of each ego-frame box, or None where no camera sees it. Only needed images are loaded."""
    crops: list[bytes | None] = [None] * len(boxes)
    if not cameras:
        return crops
    rectangles = np.stack([project_boxes(camera, boxes) for camera in cameras])  # (cameras, K, 4)
    sides = rectangles[..., 2:] - rectangles[..., :2]
    areas = np.where(sides.min(axis=-1) >= MIN_SIDE_PX, sides.prod(axis=-1), 0)
    best = np.where(areas.max(axis=0) > 0, areas.argmax(axis=0), -1)
    for index in np.unique(best[best >= 0]):
        image = cameras[index].load_image()
        for row in np.flatnonzero(best == index):
            left, top, right, bottom = np.rint(rectangles[index, row]).astype(int)
            crops[row] = encode_jpeg(image[top:bottom, left:right])
    return crops


def encode_jpeg(rgb: np.ndarray) -> bytes:
    """(H, W, 3) uint8 pixels as a JPEG, shrunk to `MAX_SIDE_PX` if they are larger."""
    image, file = Image.fromarray(np.ascontiguousarray(rgb)), io.BytesIO()
    image.thumbnail((MAX_SIDE_PX, MAX_SIDE_PX), Image.Resampling.BILINEAR)
    image.save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()
