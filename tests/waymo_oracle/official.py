"""Runs in the official package's environment, from the repository's root.

`python -m tests.waymo_oracle.official write FOLDER` writes v1 and v2 segments with Waymo's own classes, and
what Waymo's own code computes from them. `... time FOLDER` times that code on one full-size frame.
"""

import json
import pickle
import sys
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from waymo_open_dataset import dataset_pb2, v2
from waymo_open_dataset.protos import metrics_pb2, segmentation_pb2
from waymo_open_dataset.utils import box_utils, frame_utils
from waymo_open_dataset.v2.perception.compat_v1 import (
    box,
    camera_image,
    context,
    interfaces,
    lidar,
    pose,
    segmentation,
)
from waymo_open_dataset.v2.perception.utils import lidar_utils
from waymo_open_dataset.wdl_limited.camera.ops import py_camera_model_ops

from benchmarks.timing import best_seconds
from tests.reference.waymo_messages import fill_frame, fill_objects
from tests.reference.waymo_scene import FULL, SMALL, make_scene

# The package hands protobuf a bytearray, which the protobuf that it installs rejects.
frame_utils.bytearray = lidar_utils.bytearray = bytes


def serialise(array):
    kind = dataset_pb2.MatrixFloat if array.dtype == np.float32 else dataset_pb2.MatrixInt32
    return kind(data=array.ravel().tolist(), shape={"dims": array.shape}).SerializeToString()


def make_frames(scene):
    """`Frame` messages, with the fields that we do not read but the official code demands."""
    frames = []
    for made in scene.frames:
        frame = fill_frame(dataset_pb2.Frame(), scene, made, serialise)
        for laser in frame.lasers:
            projection = serialise(np.zeros((*made.returns[laser.name][0].shape[:2], 6), np.int32))
            for image in (laser.ri_return1, laser.ri_return2):
                image.camera_projection_compressed = zlib.compress(projection)
        for camera in frame.context.camera_calibrations:
            camera.rolling_shutter_direction = camera.GLOBAL_SHUTTER
        frames.append(frame)
    return frames


def write_v1(folder, frames):
    folder.mkdir(parents=True)
    with tf.io.TFRecordWriter(str(folder / f"segment-{frames[0].context.name}.tfrecord")) as writer:
        for frame in frames:
            writer.write(frame.SerializeToString())


def components(frames):
    """The v2 components, made by the package's own converters from v1."""
    first, found = frames[0], []
    for laser in first.context.laser_calibrations:
        found += context.LiDARCalibrationComponentExtractor()(
            interfaces.LiDARCalibrationComponentSrc(first, laser)
        )
    for camera in first.context.camera_calibrations:
        found += context.CameraCalibrationComponentExtractor()(
            interfaces.CameraCalibrationComponentSrc(first, camera)
        )
    for frame in frames:
        found += pose.VehiclePoseFrameExtractor()(interfaces.FrameComponentSrc(frame))
        for laser in frame.lasers:
            source = interfaces.LiDARComponentSrc(frame, laser)
            found += lidar.LiDARComponentExtractor()(source)
            found += lidar.LiDARPoseComponentExtractor()(source)
            found += segmentation.LiDARSegmentationLabelComponentExtractor()(source)
        for label in frame.laser_labels:
            found += box.LiDARBoxComponentExtractor()(interfaces.LiDARLabelComponentSrc(frame, label))
        for image in frame.images:
            found += camera_image.CameraImageComponentExtractor()(
                interfaces.CameraImageComponentSrc(frame, image)
            )
    by_kind = defaultdict(list)
    for component in found:
        by_kind[type(component)].append(component)
    return by_kind


def write_v2(folder, frames):
    rng = np.random.default_rng(0)
    for kind, items in components(frames).items():
        rows = [items[index].to_flatten_dict() for index in rng.permutation(len(items))]
        path = folder / v2.TAG_BY_COMPONENT[kind] / f"{frames[0].context.name}.parquet"
        path.parent.mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(rows, kind.schema()), path, row_group_size=7)


def v1_points(frame, parsed):
    """Range, intensity, elongation, x, y, z by return and laser."""
    images, projections, _, top_poses = parsed
    return [
        frame_utils.convert_range_image_to_point_cloud(frame, images, projections, top_poses, index, True)[0]
        for index in (0, 1)
    ]


def expected(frame):
    first, second = v1_points(frame, frame_utils.parse_range_image_and_camera_projection(frame))
    features = np.concatenate([points for pair in zip(first, second, strict=True) for points in pair])
    points = features[:, 3:]
    boxes = [box_utils.box_to_tensor(label.box) for label in frame.laser_labels]
    counts = box_utils.compute_num_points_in_box_3d(tf.constant(points), tf.cast(boxes, tf.float32)).numpy()
    world_from_vehicle = np.reshape(frame.pose.transform, (4, 4))
    world = points[::50] @ world_from_vehicle[:3, :3].T + world_from_vehicle[:3, 3]
    pixels = {}
    for camera, image in zip(frame.context.camera_calibrations, frame.images, strict=True):
        pixels[dataset_pb2.CameraName.Name.Name(camera.name)] = py_camera_model_ops.world_to_image(
            tf.constant(np.reshape(camera.extrinsic.transform, (4, 4))),
            tf.constant(list(camera.intrinsic), tf.float64),
            tf.constant([camera.width, camera.height, camera.rolling_shutter_direction]),
            tf.constant([*image.pose.transform] + [0.0] * 10, tf.float64),
            tf.constant(world),
        ).numpy()
    return {
        "timestamp_us": frame.timestamp_micros,
        "points": points,
        "intensity": features[:, 1],
        "counts": {label.id: int(count) for label, count in zip(frame.laser_labels, counts, strict=True)},
        "pixels": pixels,  # u, v and validity of every 50th point
    }


def write(folder):
    scenes, results = [], {}
    for split, seed, count, sizes in (("training", 0, 4, SMALL), ("validation", 1, 2, FULL)):
        scenes.append(make_scene(seed, count, sizes))
        frames = make_frames(scenes[-1])
        write_v1(folder / "v1" / split, frames)
        write_v2(folder / "v2" / split, frames)
        results[scenes[-1].name] = [expected(frame) for frame in frames]
    (folder / "detections.bin").write_bytes(fill_objects(metrics_pb2.Objects(), scenes).SerializeToString())
    results["segmentation_classes"] = {
        number: name for name, number in segmentation_pb2.Segmentation.Type.items()
    }
    (folder / "expected.pickle").write_bytes(pickle.dumps(results))


def time(folder):
    """Print the seconds of each official way to get one frame's points: five lasers, both returns."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    (frame,) = make_frames(make_scene(0, 1, FULL))
    write_v1(folder / "training", [frame])
    parts = components([frame])
    calibrations = {item.key.laser_name: item for item in parts[v2.LiDARCalibrationComponent]}
    (vehicle_pose,), (top_poses,) = parts[v2.VehiclePoseComponent], parts[v2.LiDARPoseComponent]
    images = [
        (item.key.laser_name, image)
        for item in parts[v2.LiDARComponent]
        for image in item.range_image_returns
    ]
    # Ready-made tensors spare the package its conversion from lists. As arguments, they are not constants.
    inputs = [
        tf.constant(image.values, tf.float32)
        for image in [top_poses.range_image_return1, *(image for _, image in images)]
    ]

    def convert(function, poses, *values):
        poses = replace(top_poses.range_image_return1, values=poses)
        return [
            function(
                replace(image, values=data),
                calibrations[laser],
                poses if laser == 1 else None,
                vehicle_pose,
                True,
            )
            for (laser, image), data in zip(images, values, strict=True)
        ]

    eager = partial(convert, lidar_utils.convert_range_image_to_point_cloud)
    graph = tf.function(eager, autograph=False)
    dense = tf.function(
        partial(convert, lidar_utils.convert_range_image_to_cartesian), autograph=False, jit_compile=True
    )

    def xla():
        flat = [image.numpy().reshape(-1, 6) for image in dense(*inputs)]
        return [image.compress(image[:, 0] > 0, axis=0) for image in flat]

    ways = {"eager": lambda: eager(*inputs), "tf.function": lambda: graph(*inputs), "XLA": xla}
    payload = frame.SerializeToString()

    def from_record():
        message = dataset_pb2.Frame.FromString(payload)
        return v1_points(message, frame_utils.parse_range_image_and_camera_projection(message))

    result = {
        "points": sum(map(len, xla())),
        "convert": {name: best_seconds(way, 5) for name, way in ways.items()},
        "record": best_seconds(from_record, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    {"write": write, "time": time}[sys.argv[1]](Path(sys.argv[2]))
