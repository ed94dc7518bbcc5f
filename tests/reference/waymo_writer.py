"""Write made-up Waymo downloads without TensorFlow. `write_download(root)` is all that most tests need."""

import struct
from collections import defaultdict

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_modules.sources.waymo import protos
from tests.reference.waymo_messages import fill_frame, fill_objects
from tests.reference.waymo_scene import IMAGE_SIZE, make_scene

PREFIXES = {
    "lidar": "LiDAR",
    "lidar_pose": "LiDARPose",
    "lidar_calibration": "LiDARCalibration",
    "lidar_segmentation": "LiDARSegmentationLabel",
    "lidar_box": "LiDARBox",
    "vehicle_pose": "VehiclePose",
    "camera_image": "CameraImage",
    "camera_calibration": "CameraCalibration",
}


def write_download(root, train=2, val=1, frames=4, cameras=True):
    """A v2 download, with `root/detections.bin` for all of it. Returns the scenes, training ones first.

    Each scene has nine labelled objects: five vehicles, two pedestrians, a cyclist and a sign.
    """
    scenes = [make_scene(seed, frames) for seed in range(train + val)]
    for index, scene in enumerate(scenes):
        write_v2(root / ("training" if index < train else "validation"), scene, cameras)
    write_objects(root / "detections.bin", scenes)
    return scenes


def write_objects(path, scenes):
    path.write_bytes(fill_objects(protos.Objects(), scenes).SerializeToString())
    return path


def _images(arrays):
    return {
        f"range_image_return{number}.{field}": value
        for number, array in enumerate(arrays, 1)
        for field, value in (("values", array.ravel()), ("shape", np.array(array.shape, np.int32)))
    }


def _rows(scene):
    """(component, keys, values) for every row."""
    for name, laser in scene.lasers.items():
        values = {"extrinsic.transform": laser.extrinsic.ravel()}
        values["beam_inclination.values"] = laser.inclinations if laser.listed else None
        values["beam_inclination.min"], values["beam_inclination.max"] = laser.limits
        yield "lidar_calibration", {"laser_name": name}, values
    for name, (intrinsic, extrinsic) in scene.cameras.items():
        fields = [
            f"intrinsic.{field}" for field in ["f_u", "f_v", "c_u", "c_v", "k1", "k2", "p1", "p2", "k3"]
        ]
        values = dict(zip([*fields, "width", "height"], intrinsic + IMAGE_SIZE, strict=True))
        yield "camera_calibration", {"camera_name": name}, values | {"extrinsic.transform": extrinsic.ravel()}
    for frame in scene.frames:
        time = {"frame_timestamp_micros": frame.timestamp_us}
        yield "vehicle_pose", time, {"world_from_vehicle.transform": frame.pose.ravel()}
        yield "lidar_pose", time | {"laser_name": 1}, _images([frame.pixel_poses])
        if frame.segmentation:
            yield "lidar_segmentation", time | {"laser_name": 1}, _images(frame.segmentation)
        for name, images in frame.returns.items():
            yield "lidar", time | {"laser_name": name}, _images(images)
        for name, (jpeg, pose) in frame.images.items():
            yield (
                "camera_image",
                time | {"camera_name": name},
                {"image": jpeg, "pose.transform": pose.ravel()},
            )
        for label in frame.labels:
            fields = [f"box.{part}.{axis}" for part in ("center", "size") for axis in "xyz"] + ["box.heading"]
            values = dict(zip(fields, label.box, strict=True)) | {"type": label.type}
            yield "lidar_box", time | {"laser_object_id": label.id}, values


def write_v2(folder, scene, cameras=True, shuffle=True):
    """One segment into a split's folder, with each component's rows in an order of its own."""
    tables = defaultdict(list)
    for component, keys, values in _rows(scene):
        row = {f"key.{name}": value for name, value in {"segment_context_name": scene.name, **keys}.items()}
        row |= {f"[{PREFIXES[component]}Component].{name}": value for name, value in values.items()}
        tables[component].append(row)
    rng = np.random.default_rng(0)
    for component, rows in tables.items():
        if cameras or not component.startswith("camera"):
            if shuffle:
                rng.shuffle(rows)
            path = folder / component / f"{scene.name}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(rows), path, write_page_checksum=True)


def _serialise(array):
    if array.dtype == np.float32:
        matrix = protos.MatrixFloat(data=array.tobytes())
    else:
        matrix = protos.MatrixInt32(data=array.ravel().tolist())
    matrix.shape.dims.extend(array.shape)
    return matrix.SerializeToString()


def frame_messages(scene):
    return [fill_frame(protos.Frame(), scene, frame, _serialise) for frame in scene.frames]


def write_tfrecord(path, messages):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for message in messages:
            payload = message.SerializeToString()
            for part in (struct.pack("<Q", len(payload)), payload):
                bits = f"{google_crc32c.value(part):032b}"
                file.write(part + struct.pack("<I", (int(bits[-15:] + bits[:-15], 2) + 0xA282EAD8) % 2**32))
    return path


def write_v1(folder, scene):
    return write_tfrecord(folder / f"segment-{scene.name}_with_camera_labels.tfrecord", frame_messages(scene))
