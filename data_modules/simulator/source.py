"""The simulator as a `Source`, like any real data set."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from data_modules.errors import InputError, unknown_name
from data_modules.frames import Boxes, Frame
from data_modules.simulator.detector import detect
from data_modules.simulator.objects import ROAD_USERS
from data_modules.simulator.raycast import Stage
from data_modules.simulator.sensors import LIDARS, Lidar, cameras
from data_modules.simulator.street import Street

LABELLED_RANGE_M = 50.0
MAX_SCENE_S = 600
BEAMS = (*map(str, LIDARS), "mixed")
_LIMITS = {
    "train_scenes": (0, 100_000),
    "val_scenes": (0, 100_000),
    "frames_per_scene": (1, 10_000),
    "rate_hz": (0.1, 100),
    "crowding": (0.1, 10),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class SimulatorSource:
    """Simulated drives. A scene depends on its name and the settings, not on how many others there are.

    Args:
        train_scenes: Scenes in the `train` split.
        val_scenes: Scenes in the `val` split.
        frames_per_scene: Scans in each scene.
        rate_hz: Scans a second.
        beams: The LiDAR: 32, 64, or `mixed` to alternate from scene to scene.
        crowding: How densely road users are packed, as a multiple of the usual.
        seed: Another seed gives other streets, under other scene names.
        cameras: Carry four cameras.
        detector: Crop a simulated detector's boxes, with their errors and false positives, not true boxes.
    """

    train_scenes: int = 24
    val_scenes: int = 8
    frames_per_scene: int = 10
    rate_hz: float = 2.0
    beams: int | str = "mixed"
    crowding: float = 1.0
    seed: int = 0
    cameras: bool = True
    detector: bool = True

    def __post_init__(self) -> None:
        if str(self.beams) not in BEAMS:
            raise unknown_name("number of beams", str(self.beams), BEAMS)
        for name, (low, high) in _LIMITS.items():
            if not low <= getattr(self, name) <= high:
                raise InputError(f"{name} is {getattr(self, name)}. Give a value from {low} to {high}.")
        if self.frames_per_scene / self.rate_hz > MAX_SCENE_S:
            raise InputError(f"A scene may last {MAX_SCENE_S} s. Give fewer frames, or a higher rate.")

    def scenes(self) -> dict[str, list[str]]:
        counts = {"train": self.train_scenes, "val": self.val_scenes}
        return {
            split: [f"sim{self.seed}-{split}-{i:04d}" for i in range(n)] for split, n in counts.items() if n
        }

    def describe(self) -> dict[str, Any]:
        return {"source": "simulator", "simulated": True, **asdict(self), "beams": str(self.beams)}

    def frames(self, scene: str) -> Iterator[Frame]:
        # Separate streams, so that turning the cameras or the detector off changes nothing else.
        street_rng, lidar_rng, detector_rng, camera_rng = np.random.default_rng(list(scene.encode())).spawn(4)
        street = Street(street_rng, self.frames_per_scene / self.rate_hz, self.crowding)
        number = int(scene.rpartition("-")[2])
        lidar = Lidar((64, 32)[number % 2] if self.beams == "mixed" else int(self.beams), lidar_rng)
        for index in range(self.frames_per_scene):
            snapshot = street.at(index / self.rate_hz)
            stage = Stage(snapshot, lidar.height_m)
            scan = lidar.scan(snapshot, stage, lidar_rng)
            near = np.hypot(*snapshot.boxes[:, :2].T) < LABELLED_RANGE_M
            rows = [row for row in np.flatnonzero(near) if snapshot.kinds[row] in ROAD_USERS]
            yield Frame(
                key=f"{scene}-{index:04d}",
                timestamp_s=index / self.rate_hz,
                points=scan.points,
                truth=Boxes(
                    snapshot.boxes[rows],
                    [snapshot.kinds[row] for row in rows],
                    track_ids=[f"{snapshot.kinds[row]}-{snapshot.things[row]}" for row in rows],
                    visibility=scan.visibility[rows],
                ),
                detections=detect(snapshot, scan.returns, near, detector_rng) if self.detector else None,
                world_from_ego=snapshot.world_from_ego,
                cameras=cameras(snapshot, stage, lidar.height_m, camera_rng) if self.cameras else (),
            )
