"""Scripted scenes for the tracker, and a matcher that is always right."""

import numpy as np
import pandas as pd
import torch

from data_modules.geometry import transform_boxes, yaw_pose
from reid_lightning import Matcher, models

CAR, WALKER = (4.2, 1.8, 1.5), (0.7, 0.6, 1.7)


def boxes_at(places, yaw=0.0, size=CAR):
    places = np.reshape(places, (-1, 2))
    boxes = np.zeros((len(places), 7))
    boxes[:, :2], boxes[:, 3:6], boxes[:, 6] = places, size, yaw
    return boxes


def passing_traffic(frames):
    """(time, 8 boxes) at 10 Hz: in each lane a car drives by for 3 s, and then the next one comes."""
    lanes = np.arange(8)
    for number in range(frames):
        yield number / 10, boxes_at(np.column_stack([(number + 4 * lanes) % 30, 6 * lanes]))


def untrained_fast():
    torch.manual_seed(0)
    encoder = models.FastEncoder()
    return Matcher(models.Network(encoder, models.SymmetricMLP(encoder.dim)))


class Names(list):
    """Encodings that are just each observation's true name."""

    def __getitem__(self, index):
        return Names(np.array(self, object)[index])

    def __add__(self, other):
        return Names([*self, *other])


class Oracle:
    """Gives `logit` to equal names, minus that to others, and 0 to None. Counts the pairs it is asked."""

    def __init__(self, logit=5.0):
        self.logit, self.asked = logit, 0

    def encode(self, *_):
        return Names()

    def score_pairs(self, a, b, pairs):
        self.asked += len(pairs)
        named = zip(a[pairs[:, 0]], b[pairs[:, 1]], strict=True)
        return np.array(
            [0 if None in pair else self.logit * (2 * (pair[0] == pair[1]) - 1) for pair in named]
        )


def make_drive(times_s, seed=0, sensor_speed_mps=9.0, parked_count=16, traffic_speeds_mps=(12, -11)):
    """A table's rows in the frame of a sensor that moves along +x, past parked cars and lanes of traffic."""
    rng = np.random.default_rng(seed)
    cars = [(9 * index - 30 + rng.uniform(0, 2), (-7, 11)[index % 2], 0) for index in range(parked_count)]
    for lane, speed_mps in enumerate(traffic_speeds_mps):
        cars += [(27 * index - 45 + rng.uniform(0, 6), 3.5 * lane + 2, speed_mps) for index in range(3)]
    sizes_m = rng.uniform([3.6, 1.6, 1.4], [5, 2, 1.9], (len(cars), 3))
    rows = []
    for frame, time_s in enumerate(times_s):
        for track_id, (x_m, y_m, speed_mps) in enumerate(cars):
            position_m = x_m + (speed_mps - sensor_speed_mps) * time_s, y_m
            box = boxes_at(position_m, np.pi * (speed_mps < 0), sizes_m[track_id])[0]
            box += rng.normal(0, [0.05, 0.05, 0.02, 0.05, 0.02, 0.02, 0.01])
            rows.append((len(rows), "drive", "car", track_id, frame, float(time_s), box))
    return pd.DataFrame(
        rows, columns=["observation_id", "scene", "category", "track_id", "frame", "timestamp_s", "box"]
    )


def rotate_rows(rows, yaw_rad):
    """The same rows from a sensor that is mounted at another yaw."""
    return rows.assign(box=list(transform_boxes(yaw_pose(np.zeros(3), yaw_rad), np.stack(rows.box))))
