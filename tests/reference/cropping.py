"""Cropping by a loop over the nuScenes devkit's `points_in_box`."""

import numpy as np
from nuscenes.utils.data_classes import Box
from nuscenes.utils.geometry_utils import points_in_box
from pyquaternion import Quaternion


def devkit_boxes(boxes):
    return [Box(box[:3], box[[4, 3, 5]], Quaternion(axis=[0, 0, 1], angle=box[6])) for box in boxes]


def crop_with_devkit(points, boxes):
    """`boxes` come from `devkit_boxes`."""
    columns = np.ascontiguousarray(points[:, :3].T)
    crops = []
    for box in boxes:
        crop = points[points_in_box(box, columns)]
        crop[:, :3] = (crop[:, :3] - box.center) @ box.rotation_matrix
        crops.append(crop)
    return crops
