"""A run or sweep folder may be a stranger's, so nothing in it may lead a read or a write outside it."""

import os
from pathlib import Path

from data_modules.errors import InputError


def refuse_links_out(folder: Path) -> None:
    home = folder.resolve()
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(home):
                raise InputError(f"{path} is a link that leads out of {folder}. Replace it with a copy.")
        if "wandb" in folders and Path(parent).name != "trials":  # W&B links to its own logs
            folders.remove("wandb")


def trial_folder(sweep: Path, name: str) -> Path:
    if name in ("", "..") or Path(name).name != name or not name.isprintable():
        raise InputError(f"The sweep in {sweep} has a trial whose name is a path, {name!r}. Copy it again.")
    return sweep / "trials" / name
