"""A made-up Waymo segment as plain arrays: a vehicle that speeds, turns and rocks past parked objects.

Rays are cast from where the laser really is at each column's moment, so a reader that is right puts each
point back on the surface that it came from. The official package's environment imports this file too, so it
needs only NumPy, SciPy and Pillow.
"""

import io
from dataclasses import dataclass
from itertools import product

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

SMALL, FULL = ((32, 600), (12, 40)), ((64, 2650), (200, 600))  # the images of TOP, and of the other lasers
IMAGE_SIZE = (320, 208)
START_US = 1_550_000_000_000_000
VEHICLE, PEDESTRIAN, SIGN, CYCLIST = 1, 2, 3, 4
ROAD = 18
# Box type, segmentation class, size and place beside the road. The last one stands in a no-label zone.
KINDS = [
    (VEHICLE, 1, (4.4, 1.9, 1.6), (9, 5)),
    (VEHICLE, 1, (4.4, 1.9, 1.6), (12, -5)),
    (VEHICLE, 1, (4.4, 1.9, 1.6), (-6, -6)),
    (VEHICLE, 2, (7.5, 2.5, 3.0), (-8, 7)),
    (VEHICLE, 13, (2.1, 0.9, 1.6), (2, -6)),
    (PEDESTRIAN, 7, (0.9, 0.8, 1.8), (2, 5)),
    (PEDESTRIAN, 7, (0.9, 0.8, 1.8), (6, -8)),
    (CYCLIST, 6, (1.8, 0.8, 1.8), (-9, 0)),
    (SIGN, 8, (0.6, 0.9, 2.5), (3, 9)),
    (VEHICLE, 1, (4.4, 1.9, 1.6), (22, 1)),
]


@dataclass
class Laser:
    extrinsic: np.ndarray
    inclinations: np.ndarray  # lowest first
    limits: tuple
    listed: bool  # whether files list the inclinations, or only their limits
    width: int


@dataclass
class Label:
    id: str
    type: int
    box: np.ndarray  # x, y, z, length, width, height, heading in the vehicle frame
    colour: tuple


@dataclass
class SceneFrame:
    timestamp_us: int
    pose: np.ndarray
    labels: list
    unlabelled: Label  # stands in the no-label zone
    returns: dict  # laser -> two (H, W, 4) images
    pixel_poses: np.ndarray
    segmentation: list  # two (H, W, 2) images for TOP in every other frame, otherwise empty
    images: dict  # camera -> (JPEG, the vehicle's pose at the exposure)
    points: np.ndarray  # (N, 3) where the rays really hit, by laser, return, row and column


@dataclass
class Scene:
    name: str
    lasers: dict
    cameras: dict  # camera -> (nine intrinsics, extrinsic)
    frames: list


def matrix(pose):
    """(..., 6) roll, pitch, yaw, x, y, z as (..., 4, 4)."""
    pose = np.asarray(pose, float)
    flat = pose.reshape(-1, 6)
    result = np.tile(np.eye(4), (len(flat), 1, 1))
    result[:, :3, :3] = Rotation.from_euler("xyz", flat[:, :3]).as_matrix()
    result[:, :3, 3] = flat[:, 3:]
    return result.reshape(*pose.shape[:-1], 4, 4)


def drive(t):
    """The vehicle's pose at t seconds: 10 m/s on an arc, kilometres from the world's origin."""
    yaw = 2.9 + 0.4 * t  # passes pi
    x, y = 4000 + 25 * (np.sin(yaw) - np.sin(2.9)), -15000 - 25 * (np.cos(yaw) - np.cos(2.9))
    return np.stack([0.02 * np.sin(5 * t + 1), 0.015 * np.cos(4 * t), yaw, x, y, 50 + 0.1 * t], axis=-1)


def _lasers(sizes, rng):
    (top_height, top_width), (height, width) = sizes
    beams = np.linspace(-0.31, 0.04, top_height) + rng.uniform(-0.002, 0.002, top_height)
    lasers = {1: Laser(matrix([0.01, -0.02, 2.58, 1.43, 0, 2.18]), beams, (-0.32, 0.05), True, top_width)}
    edges = np.linspace(-1.57, 0.52, height + 1)
    mounts = [(0, 4.07, 0, 0.69), (1.57, 3.2, 1, 0.98), (-1.57, 3.2, -1, 0.98), (3.13, -1.15, 0, 0.47)]
    for number, mount in enumerate(mounts, 2):
        extrinsic = matrix([*rng.uniform(-0.02, 0.02, 2), *mount])
        lasers[number] = Laser(extrinsic, (edges[1:] + edges[:-1]) / 2, (-1.57, 0.52), False, width)
    return lasers


def _cast(origins, rays, solids):
    """Each ray's distance to the first of the solids or the ground, and that solid's index or -1."""
    ranges = np.where(rays[..., 2] < 0, -origins[..., 2] / rays[..., 2], np.inf)
    hit = np.full(ranges.shape, -1)
    for index, centre, size, heading in solids:
        turn = Rotation.from_euler("z", heading).as_matrix()
        start, step = (origins - centre) @ turn, rays @ turn
        low, high = (-size / 2 - start) / step, (size / 2 - start) / step
        near, far = np.minimum(low, high).max(-1), np.maximum(low, high).min(-1)
        closer = (near > 0) & (near < far) & (near < ranges)
        ranges[closer], hit[closer] = near[closer], index
    return ranges, hit


def _scan(laser, moved, solids, classes, reach_m, rng):
    """Two range images, their segmentation and their true points. `moved` is (W, 4, 4) or (4, 4)."""
    yaw = np.arctan2(laser.extrinsic[1, 0], laser.extrinsic[0, 0])
    edges = np.linspace(np.pi, -np.pi, laser.width + 1)
    azimuth, beam = np.meshgrid((edges[1:] + edges[:-1]) / 2 - yaw, laser.inclinations[::-1])
    local = np.stack([np.cos(beam) * np.cos(azimuth), np.cos(beam) * np.sin(azimuth), np.sin(beam)], -1)
    placed = moved @ laser.extrinsic
    origins, rays = placed[..., :3, 3], (placed[..., :3, :3] @ local[..., None])[..., 0]
    first, hit = _cast(origins, rays, solids)
    second = np.where(rng.random(first.shape) < 0.1, first + 0.03, np.inf)
    images, segmentation, points = [], [], []
    for ranges in (first, second):
        valid = ranges < reach_m
        channels = [np.where(valid, ranges, 0), rng.lognormal(-2, 2, hit.shape), rng.random(hit.shape)]
        image = np.stack([*channels, np.where(hit == len(classes) - 1, 1, -1)], -1).astype(np.float32)
        image[~valid] = -1
        images.append(image)
        segmentation.append(np.stack([hit, np.array([*classes, ROAD])[hit] * valid], -1).astype(np.int32))
        points.append((origins + rays * image[..., :1])[valid])
    return images, segmentation, points


def _photograph(labels, intrinsic, vehicle_from_camera):
    f_u, f_v, c_u, c_v, k1, k2, p1, p2, k3 = intrinsic
    image = Image.new("RGB", IMAGE_SIZE, (128, 128, 128))
    for label in sorted(labels, key=lambda label: -np.hypot(*label.box[:2])):
        corners = np.array(list(product((-0.5, 0.5), repeat=3))) * label.box[3:6]
        placed = np.linalg.solve(vehicle_from_camera, matrix([0, 0, label.box[6], *label.box[:3]]))
        x, y, z = (corners @ placed[:3, :3].T + placed[:3, 3]).T
        u, v = -y / x, -z / x
        r2 = u * u + v * v
        if x.min() > 0.1 and r2.max() < 9:
            radial = 1 + k1 * r2 + k2 * r2**2 + k3 * r2**3
            u, v = (
                u * radial + 2 * p1 * u * v + p2 * (r2 + 2 * u * u),
                v * radial + p1 * (r2 + 2 * v * v) + 2 * p2 * u * v,
            )
            pixels = np.column_stack([f_u * u + c_u, f_v * v + c_v])
            ImageDraw.Draw(image).polygon(pixels[ConvexHull(pixels).vertices].ravel().tolist(), label.colour)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def make_scene(seed, frames=4, sizes=SMALL):
    """A segment at 10 Hz, of up to about ten frames. Each object has a size, shape and colour of its own."""
    rng = np.random.default_rng(seed)
    lasers = _lasers(sizes, rng)
    intrinsic = (300.0, 302.0, 161.0, 103.0, 0.04, 0.002, 0.001, -0.002, 0.0001)
    yaws = {1: 0, 2: 0.79, 3: -0.79, 4: 1.57, 5: -1.57}
    cameras = {n: (intrinsic, matrix([0.01, 0.1, yaw, 1.5, 0.1 * yaw, 2.1])) for n, yaw in yaws.items()}
    things = []
    for kind, _, size, place in KINDS:
        size = np.array(size) * rng.uniform(0.85, 1.15, 3)
        pose = matrix(drive(np.float64(0))) @ matrix(
            [0, 0, rng.uniform(-0.5, 0.5), *place, size[2] / 2 + 0.4]
        )
        things.append((kind, size, pose, rng.uniform(0.3, 0.8, 2), tuple(rng.integers(0, 256, 3).tolist())))
    classes = [kind[1] for kind in KINDS]
    result = []
    for number in range(frames):
        t = np.float64(number / 10)
        pose = matrix(drive(t))
        labels, solids = [], []
        for index, (kind, size, world_pose, (cabin, waist), colour) in enumerate(things):
            local = np.linalg.solve(pose, world_pose)
            centre, heading = local[:3, 3], np.arctan2(local[1, 0], local[0, 0])
            labels.append(Label(f"s{seed}-o{index}", kind, np.array([*centre, *size, heading]), colour))
            inner = size - 0.1
            solids.append((index, centre, inner * [cabin, 1, 1], heading))
            solids.append(
                (index, centre - [0, 0, inner[2] * (1 - waist) / 2], inner * [1, 1, waist], heading)
            )
        column_poses = drive(t + np.linspace(-0.05, 0.05, lasers[1].width)).astype(np.float32)
        returns, points, top_classes = {}, [], []
        for name, laser in lasers.items():
            moved = np.linalg.inv(pose) @ matrix(column_poses) if name == 1 else np.eye(4)
            returns[name], segmentation, hits = _scan(
                laser, moved, solids, classes, 75 if name == 1 else 20, rng
            )
            points += hits
            if name == 1 and number % 2 == 0:
                top_classes = segmentation
        images = {}
        for name, (intrinsic, extrinsic) in cameras.items():
            exposed = matrix(drive(t + 0.01 + 0.025 * yaws[name]))
            images[name] = (
                _photograph(labels, intrinsic, np.linalg.solve(pose, exposed) @ extrinsic),
                exposed,
            )
        pixel_poses = np.tile(column_poses, (len(lasers[1].inclinations), 1, 1))
        timestamp_us = START_US + seed * 10**8 + number * 100_000
        result.append(
            SceneFrame(
                timestamp_us, pose, labels[:-1], labels[-1], returns, pixel_poses, top_classes, images,
                np.concatenate(points),
            )
        )  # fmt: skip
    return Scene(f"{1000 + seed}_20_000_40_000", lasers, cameras, result)


def detect(frame):
    """(type, box, score): each object 10 cm off, the one in the no-label zone too, and a false vehicle."""
    shift = np.array([0.1, 0, 0, 0, 0, 0, 0])
    found = [(label.type, label.box + shift, 0.75) for label in [*frame.labels, frame.unlabelled]]
    return [*found, (VEHICLE, np.array([0, -14, 0.5, 4.5, 2, 1.6, 0.2]), 0.25)]
