"""Write any source's scenes, such as the simulator's, as a nuScenes download that the devkit loads.

As in the real one, the LiDAR is mounted at a right angle, the vehicle pitches, each camera fires from its
own ego pose, sizes put width first, and there are sweeps between the keyframes.
"""

import hashlib
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from nuscenes.utils.splits import create_splits_scenes
from PIL import Image
from pyquaternion import Quaternion

TABLES = "attribute calibrated_sensor category ego_pose instance log map sample sample_annotation sample_data"
TABLES = [*TABLES.split(), "scene", "sensor", "visibility"]
# Our class, and nuScenes' category and detection name for it.
CLASSES = {
    "car": ("vehicle.car", "car"),
    "van": ("vehicle.car", "car"),
    "truck": ("vehicle.truck", "truck"),
    "bus": ("vehicle.bus.rigid", "bus"),
    "trailer": ("vehicle.trailer", "trailer"),
    "motorcycle": ("vehicle.motorcycle", "motorcycle"),
    "bicycle": ("vehicle.bicycle", "bicycle"),
    "cyclist": ("vehicle.bicycle", "bicycle"),
    "pedestrian": ("human.pedestrian.adult", "pedestrian"),
    "barrier": ("movable_object.barrier", "barrier"),
    "traffic_cone": ("movable_object.trafficcone", "traffic_cone"),
    "construction_vehicle": ("vehicle.construction", "construction_vehicle"),
    "stroller": ("human.pedestrian.stroller", None),
}
START_US = 1_532_402_927_000_000


def _matrix(translation, axis, angle):
    matrix = Quaternion(axis=axis, angle=angle).transformation_matrix
    matrix[:3, 3] = translation
    return matrix


EGO_FROM_VEHICLE = _matrix([0, 0, 0], [0, 1, 0], 0.05)
VEHICLE_FROM_LIDAR = _matrix([0.94, 0, 1.84], [0, 0, 1], -np.pi / 2)
MOTION_BEFORE_EXPOSURE = _matrix([0.6, 0.05, 0], [0, 0, 1], 0.03)


def token(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _pose(matrix):
    rotation = Quaternion(matrix=matrix[:3, :3], atol=1e-5)
    return {"translation": matrix[:3, 3].tolist(), "rotation": rotation.elements.tolist()}


def _box(world_from_ego, box):
    size = [float(box[4]), float(box[3]), float(box[5])]
    return {**_pose(world_from_ego @ _matrix(box[:3], [0, 0, 1], box[6])), "size": size}


def _link(records):
    for record in records:
        record["prev"] = record["next"] = ""
    for earlier, later in pairwise(records):
        earlier["next"], later["prev"] = later["token"], earlier["token"]


def write_nuscenes(root, source, *, version="v1.0-mini", images=True):
    """Write `root` and, if the source has a detector, `root/detections.json`.

    Scenes take the official names of their split, of which the mini version has 8 and 2. Returns the official
    name of each of the source's scenes. `NuScenesSource` labels the result as simulated.
    """
    root = Path(root)
    official = create_splits_scenes()
    names = {}
    for split, scenes in source.scenes().items():
        choices = official[f"mini_{split}" if "mini" in version else split]
        names |= dict(zip(scenes, choices[: len(scenes)], strict=True))
    writer = _Writer(root, images)
    for scene, name in names.items():
        writer.scene(name, source.frames(scene))
    (root / version).mkdir(parents=True)
    for name, rows in writer.tables.items():
        # Reversed, since nothing may rely on the order of a table.
        (root / version / f"{name}.json").write_text(json.dumps(list(rows.values())[::-1]))
    if writer.results:
        meta = dict.fromkeys(["use_camera", "use_radar", "use_map", "use_external"], False)
        document = {"meta": {**meta, "use_lidar": True}, "results": writer.results}
        (root / "detections.json").write_text(json.dumps(document))
    return names


class _Writer:
    def __init__(self, root, images):
        self.root, self.images = root, images
        self.tables = {name: {} for name in TABLES}
        self.results = {}
        for number, level in enumerate(["v0-40", "v40-60", "v60-80", "v80-100"], start=1):
            self.add("visibility", str(number), level=level, description="")
        for category, _ in CLASSES.values():
            self.add("category", token(category), name=category, description="")
        self.add("log", token("log"), location="simulated", logfile="", vehicle="", date_captured="")
        self.add("map", token("map"), log_tokens=[token("log")], filename="maps/map.png", category="")
        Image.new("L", (8, 8)).save(self.file("maps/map.png"))

    def add(self, table, key, **fields):
        return self.tables[table].setdefault(key, {"token": key, **fields})

    def file(self, name):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def scene(self, name, frames):
        samples, tracks = [], {}
        for frame in frames:
            time_us = START_US + round(frame.timestamp_s * 1e6)
            sample = self.add("sample", token(name, frame.key), timestamp=time_us, scene_token=token(name))
            samples.append(sample)
            self.sensors(sample, frame)
            for annotation in self.annotations(name, sample["token"], frame):
                tracks.setdefault(annotation["instance_token"], []).append(annotation)
            if frame.detections is not None:
                self.results[sample["token"]] = list(self.detections(sample["token"], frame))
        _link(samples)
        for instance, track in tracks.items():
            _link(track)
            ends = {"first_annotation_token": track[0]["token"], "last_annotation_token": track[-1]["token"]}
            self.tables["instance"][instance] |= {"nbr_annotations": len(track), **ends}
        ends = {"first_sample_token": samples[0]["token"], "last_sample_token": samples[-1]["token"]}
        self.add("scene", token(name), name=name, log_token=token("log"), nbr_samples=len(samples), **ends)

    def capture(self, sample, channel, world_from_vehicle, vehicle_from_sensor, camera=None, key_frame=True):
        key = token(sample["token"], channel, key_frame)
        time_us = sample["timestamp"] + (30_000 if camera or not key_frame else 0)
        self.add("sensor", token(channel), channel=channel, modality="camera" if camera else "lidar")
        self.add("ego_pose", key, timestamp=time_us, **_pose(world_from_vehicle))
        intrinsics = camera.intrinsics.tolist() if camera else []
        mount = _pose(vehicle_from_sensor)
        self.add("calibrated_sensor", key, sensor_token=token(channel), camera_intrinsic=intrinsics, **mount)
        filename = f"{'samples' if key_frame else 'sweeps'}/{channel}/{key}.{'jpg' if camera else 'pcd.bin'}"
        self.add(
            "sample_data",
            key,
            sample_token=sample["token"],
            ego_pose_token=key,
            calibrated_sensor_token=key,
            timestamp=time_us,
            is_key_frame=key_frame,
            filename=filename,
            fileformat="jpg" if camera else "pcd",
            width=camera.width_px if camera else 0,
            height=camera.height_px if camera else 0,
            prev="",
            next="",
        )
        return filename

    def sensors(self, sample, frame):
        world_from_vehicle = frame.world_from_ego @ EGO_FROM_VEHICLE
        lidar_from_ego = np.linalg.inv(EGO_FROM_VEHICLE @ VEHICLE_FROM_LIDAR)
        scan = np.zeros((len(frame.points), 5), np.float32)
        scan[:, :3] = frame.points[:, :3] @ lidar_from_ego[:3, :3].T + lidar_from_ego[:3, 3]
        scan[:, 3] = np.rint(frame.points[:, 3] * 255)
        scan.tofile(self.file(self.capture(sample, "LIDAR_TOP", world_from_vehicle, VEHICLE_FROM_LIDAR)))
        later = world_from_vehicle @ MOTION_BEFORE_EXPOSURE
        self.capture(sample, "LIDAR_TOP", later, VEHICLE_FROM_LIDAR, key_frame=False)
        for camera in frame.cameras:
            mount = np.linalg.inv(later) @ frame.world_from_ego @ np.linalg.inv(camera.camera_from_ego)
            channel = f"CAM_{camera.name.upper().removeprefix('CAM_')}"
            filename = self.capture(sample, channel, later, mount, camera)
            if self.images:
                Image.fromarray(camera.load_image()).save(self.file(filename), quality=92)

    def annotations(self, scene, sample_token, frame):
        truth = frame.truth
        for row, box in enumerate(truth.boxes):
            instance = token(scene, "track", truth.track_ids[row])
            self.add("instance", instance, category_token=token(CLASSES[truth.categories[row]][0]))
            visibility = 1.0 if truth.visibility is None else truth.visibility[row]
            local = (frame.points[:, :3] - box[:3]) @ _matrix(box[:3], [0, 0, 1], box[6])[:3, :3]
            yield self.add(
                "sample_annotation",
                token(sample_token, instance),
                sample_token=sample_token,
                instance_token=instance,
                visibility_token=str(1 + np.searchsorted([0.4, 0.6, 0.8], visibility)),
                attribute_tokens=[],
                num_lidar_pts=int((np.abs(local) <= box[3:6] / 2).all(axis=1).sum()),
                num_radar_pts=0,
                **_box(frame.world_from_ego, box),
            )

    def detections(self, sample_token, frame):
        found = frame.detections
        for box, category, score in zip(found.boxes, found.categories, found.scores, strict=True):
            yield {
                "sample_token": sample_token,
                **_box(frame.world_from_ego, box),
                "velocity": [0.0, 0.0],
                "detection_name": CLASSES[category][1],
                "detection_score": float(score),
                "attribute_name": "",
            }
