"""DataModules that start from a download, and prepare it once."""

from abc import abstractmethod
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings
from data_modules.files import cache_dir, digest
from data_modules.frames import Source
from data_modules.prepare import prepare
from data_modules.reid_module import ReIDDataModule


def _scene_names(given: list[str | int]) -> list[str]:
    """YAML reads a Waymo name such as 123_45_000 as a number. It is let in this far to be explained."""
    if numbers := [name for name in given if isinstance(name, int)]:
        raise InputError(f"A scene's name was read as the number {numbers[0]}. Put each name in quotes.")
    return sorted(map(str, given))


class _DownloadDataModule(ReIDDataModule):
    """Prepares a download into a folder that is named after its content and the settings.

    Args:
        detections: A detector's results. Without them, true boxes are cropped.
        extraction: What becomes an observation.
        scenes: Only these scenes.
        exclude_scenes: Not these scenes.
        prepared_in: Where to keep the prepared folder; by default the user's cache. Give a shared disk when
            training on several machines, so that each scene is prepared once for all.
        prepare_workers: Processes that prepare; by default one a core.
    """

    def __init__(
        self,
        root: Path | None = None,
        detections: Path | None = None,
        extraction: ExtractionSettings = ExtractionSettings(),  # noqa: B008 (frozen)
        scenes: list[str | int] | None = None,
        exclude_scenes: list[str | int] | None = None,
        prepared_in: Path | None = None,
        prepare_workers: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        self.detections = None if detections is None else Path(detections)
        self.scenes = None if scenes is None else _scene_names(scenes)
        self.exclude_scenes = _scene_names(exclude_scenes or [])
        self.extraction = ExtractionSettings(**extraction) if isinstance(extraction, dict) else extraction
        self.prepared_in, self.prepare_workers = prepared_in, prepare_workers

    @abstractmethod
    def source(self, root: Path) -> Source: ...

    def folder(self) -> Path:
        return self._prepared

    @cached_property
    def _prepared(self) -> Path:
        if self.root is None:
            raise InputError(f"{type(self).__name__} needs the download's top folder as --data.root.")
        root, source = self.root.resolve(), self.source(self.root)
        # With the source's own account of itself, so that a download that has grown is prepared afresh.
        content = [root, source.describe(), source.scenes()]
        key = digest([content, asdict(self.extraction), self.scenes, self.exclude_scenes])
        home = cache_dir() / "prepared"
        folder = Path(self.prepared_in or home) / f"{root.name}-{key}"
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / f".{key}.lock"):  # one rank takes all of a machine's cores, and the others wait
            prepare(
                source,
                folder,
                self.extraction,
                scenes=self.scenes,
                exclude_scenes=self.exclude_scenes,
                workers=self.prepare_workers,
            )
        self.note(f"The prepared data is in {folder}.")
        return folder


class NuScenesDataModule(_DownloadDataModule):
    """Pairs from a nuScenes or Lyft download.

    Args:
        root: The download's top folder.
        version: The tables' folder, such as v1.0-mini, if there are several.
        classes: The ten detection classes, or the seven tracking classes that the paper uses.
        lidar: The channel of the scans.
        val_scenes: The scenes of `val`, separated by commas, in place of the official split.
    """

    def __init__(
        self,
        root: Path | None = None,
        version: str | None = None,
        classes: Literal["detection", "tracking"] = "detection",
        lidar: str = "LIDAR_TOP",
        val_scenes: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        self.version, self.classes, self.lidar, self.val_scenes = version, classes, lidar, val_scenes

    def source(self, root: Path) -> Source:
        from data_modules.sources.nuscenes import NuScenesSource

        return NuScenesSource(
            root,
            self.detections,
            version=self.version,
            classes=self.classes,
            lidar=self.lidar,
            val_scenes=self.val_scenes,
        )


class WaymoDataModule(_DownloadDataModule):
    """Pairs from a Waymo Open Dataset download, v1 or v2.

    Args:
        root: The download's top folder.
        cameras: Read the camera images, if the download has them.
        fine_classes: Split vehicles by their point segmentation labels.
        signs: Give observations of signs too.
    """

    def __init__(
        self,
        root: Path | None = None,
        cameras: bool = True,
        fine_classes: bool = False,
        signs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, **kwargs)
        self.cameras, self.fine_classes, self.signs = cameras, fine_classes, signs

    def source(self, root: Path) -> Source:
        from data_modules.sources.waymo import WaymoSource

        return WaymoSource(
            root, self.detections, cameras=self.cameras, fine_classes=self.fine_classes, signs=self.signs
        )
