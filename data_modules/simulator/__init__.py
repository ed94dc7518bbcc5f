"""Built-in data: a simulated LiDAR, cameras and detector, driving down simulated streets."""

from pathlib import Path
from typing import Any

from data_modules.extraction import ExtractionSettings
from data_modules.files import cache_dir, digest
from data_modules.prepare import prepare
from data_modules.simulator.source import SimulatorSource

__all__ = ["DEFAULT_SETTINGS", "SimulatorSource", "default_data", "simulate", "smoke_data"]

DEFAULT_SETTINGS = ExtractionSettings(shapes=True)


def simulate(
    out: Path,
    settings: ExtractionSettings = DEFAULT_SETTINGS,
    *,
    workers: int | None = None,
    shard: tuple[int, int] | None = None,
    **options: Any,
) -> Path:
    """Make a simulated data folder, and return it. `options` are those of `SimulatorSource`."""
    return prepare(SimulatorSource(**options), out, settings, workers=workers, shard=shard)


def default_data() -> Path:
    """The default simulated folder, with images and dense shapes. It is made on first use."""
    return simulate(cached_folder("default"))


def smoke_data() -> Path:
    """A tiny simulated folder that has every column. It is made on first use."""
    settings = ExtractionSettings(shapes=True, context=True, context_points=256)
    return simulate(
        cached_folder("smoke"),
        settings,
        workers=1,
        train_scenes=2,
        val_scenes=2,
        frames_per_scene=6,
        crowding=0.5,
    )


def cached_folder(name: str) -> Path:
    """Named after the code that makes it, so that an upgrade never serves stale data."""
    here = Path(__file__).parent
    shared = ("camera_crops", "extraction", "geometry", "prepare", "shapes", "table")
    code = [*sorted(here.glob("*.py")), *(here.parent / f"{module}.py" for module in shared)]
    return cache_dir() / "simulated" / f"{name}-{digest([path.read_bytes() for path in code])}"
