"""Outputs that appear whole or not at all, folder locks, and the user's cache folder."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from data_modules.errors import InputError

LOCK_NAME = ".lock"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def cache_dir() -> Path:
    """`REID_CACHE`, or the platform's cache folder for this user."""
    return Path(os.environ.get("REID_CACHE") or platformdirs.user_cache_dir("reid-lightning"))


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can describe."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


@contextmanager
def writing_to(path: Path, by_way_of: Path | None = None) -> Iterator[None]:
    """A failed write names no file by itself, and users need to know which disk is full."""
    try:
        yield
    except OSError as error:
        if error.filename is None or str(error.filename) == str(by_way_of):
            error.filename = path
        raise


def explain_os_error(error: OSError) -> str:
    reason, cache = error.strerror or " ".join(map(str, error.args)), cache_dir()
    if not isinstance(path := error.filename, str | Path):
        return f"{reason}. Check the output folder, the cache (REID_CACHE) and TMPDIR, then run it again."
    if Path(path).is_relative_to(cache) or cache.is_relative_to(path):
        return f"Cannot use the cache {cache}: {reason}. Mend that, or set REID_CACHE to another folder."
    return f"{path}: {reason}. Check the path, its permissions and the free space, then run it again."


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden file name to write to; it replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing_to(path, partial):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(directory: Path, names: Iterable[str]) -> None:
    """Delete what a killed `atomic_path` left of the outputs `names`. Call it under the directory's lock."""
    pattern = re.compile(rf"\.({'|'.join(map(re.escape, names))})\.\d+\.partial")
    for path in directory.glob(".*.partial"):
        if pattern.fullmatch(path.name):
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). It may be cut off: copy it again.") from None


def require_unused(folder: Path, unless: str | None = None) -> None:
    """Refuse an output folder with anything visible in it, `unless` a file of that name marks it as ours."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose a new or empty folder as --out.")
    used = folder.exists() and not all(path.name.startswith(".") for path in folder.iterdir())
    if used and not (unless and (folder / unless).is_file()):
        raise InputError(f"{folder} holds other files. Choose a new or empty folder as --out.")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold `folder` against other commands. The lock dies with the process, even on `kill -9`."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another command is writing to {folder}. Wait, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()
