"""What a prepared folder is meant to hold. It is finished once every scene that it lists has its file."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from data_modules.errors import InputError
from data_modules.files import LOCK_NAME, read_json, require_unused, write_json

MANIFEST_NAME = "reid-manifest.json"


@dataclass(frozen=True)
class Manifest:
    made_by: dict[str, Any]
    scenes: dict[str, dict[str, int]]  # split -> scene -> the number that its observation ids start with

    def files(self, root: Path) -> dict[str, Path]:
        return {
            scene: root / _file_name(split) / f"{_file_name(scene)}.parquet"
            for split, scenes in self.scenes.items()
            for scene in scenes
        }

    def missing(self, root: Path) -> list[str]:
        return [scene for scene, path in self.files(root).items() if not path.is_file()]


def _file_name(name: str) -> str:
    """A name that stays in its folder, and that readers do not skip as hidden."""
    return re.sub(r"^[._]", lambda first: f"%{ord(first[0]):X}", quote(name, safe=""))


def read_manifest(root: Path) -> Manifest | None:
    path = root / MANIFEST_NAME
    if not path.is_file():
        return None
    content = read_json(path)
    try:
        return Manifest(dict(content["made_by"]), {k: dict(v) for k, v in content["scenes"].items()})
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is damaged. Copy it again, or prepare a new folder.") from None


def require_finished(root: Path) -> None:
    """Refuse a half-prepared data folder. A folder that we did not prepare passes."""
    manifest = read_manifest(root)
    if manifest is not None and (missing := manifest.missing(root)):
        raise InputError(
            f"{root} is unfinished: {len(missing)} of its {len(manifest.files(root))} scenes are missing, "
            f"such as '{missing[0]}'. Run the command that made it again (every --shard of it) to finish it."
        )


def claim(root: Path, wanted: Manifest) -> Manifest:
    """Start `root` as `wanted`, or check that it was started so. Returns the manifest now in force."""
    wanted = Manifest(**json.loads(json.dumps(asdict(wanted), default=str)))
    require_unused(root, MANIFEST_NAME)
    if (agreed := _agree(root, wanted)) == read_manifest(root):
        return agreed  # without the lock, since a finished folder may be read-only
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / LOCK_NAME):
        agreed = _agree(root, wanted)
        write_json(root / MANIFEST_NAME, asdict(agreed))
    return agreed


def _agree(root: Path, wanted: Manifest) -> Manifest:
    """Scenes that were never written may be given up, so that a damaged one need not block the rest."""
    found = read_manifest(root)
    if found is None:
        return wanted
    if difference := _difference(found.made_by, wanted.made_by):
        raise InputError(
            f"{root} was made with {difference}. Use the same input and options, or another --out."
        )
    old, new = found.files(root), wanted.files(root)
    changed = [scene for scene, path in new.items() if old.get(scene) != path]
    changed += [scene for scene, path in old.items() if scene not in new and path.exists()]
    if changed:
        raise InputError(
            f"{root} was made with other scenes or splits ('{changed[0]}' differs). "
            "Ask for the same scenes, or choose another --out."
        )
    numbers = {split: {s: found.scenes[split][s] for s in scenes} for split, scenes in wanted.scenes.items()}
    return Manifest(found.made_by, numbers)


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            if difference := _difference(before, after):
                return difference
        elif before != after:
            return f"{key} = {before!r:.200}, not {after!r:.200}"
    return None
