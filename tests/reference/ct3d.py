"""CT3D's decoders as plain loops, and boxes to try things on."""

import math

import numpy as np

from data_modules.geometry import invert, transform_points, yaw_pose


def random_boxes(rng, count):
    return rng.uniform([-20, -20, -1, 0.5, 0.5, 1, -math.pi], [20, 20, 1, 6, 3, 3, math.pi], (count, 7))


def decoder_weights(kind, query, keys):
    """One head's softmaxes over the N points: (N,) for "standard", otherwise (channels, N)."""
    channels = len(query)

    def softmax(logits):
        powers = [math.exp(logit / math.sqrt(channels)) for logit in logits]
        return [power / sum(powers) for power in powers]

    if kind == "standard":
        return np.array(softmax([key @ query for key in keys]))
    if kind == "channel_wise":
        return np.array([softmax([key[c] for key in keys]) for c in range(channels)])
    return np.array([softmax([(key @ query) * key[c] for key in keys]) for c in range(channels)])


def cuboid_rows(scene, count, points=48, seed=0, error=1.0):
    """Table rows of detections, each with points on the faces of its true box."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        box = rng.uniform([-20, -20, -1, 3.5, 1.6, 1.4, -3], [20, 20, 1, 4.5, 2, 1.8, 3])
        truth = box + rng.normal(0, [0.15, 0.15, 0.1, 0.1, 0.05, 0.05, 0.05]) * error * rng.uniform(0.3, 2)
        surface = rng.uniform(-0.5, 0.5, (points, 3))
        surface[np.arange(points), np.arange(points) % 3] = np.where(np.arange(points) % 2, 0.5, -0.5)
        box_from_truth = invert(yaw_pose(box[:3], box[6])) @ yaw_pose(truth[:3], truth[6])
        cloud = np.column_stack([transform_points(box_from_truth, surface * truth[3:6]), rng.random(points)])
        row = {"observation_id": number, "scene": scene, "category": "car", "track_id": str(number)}
        for name, values in zip(("x", "y", "z", "intensity"), cloud.T.tolist(), strict=True):
            row[name] = row[f"context_{name}"] = values
        rows.append(row | {"box": box.tolist(), "true_box": truth.tolist()})
    return rows
