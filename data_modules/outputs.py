"""Regenerable outputs, written without overwriting or deleting a user's file.

A hidden checksum file in the output directory lists the SHA-256 of every version that was written under each
name. A file with any other content belongs to the user, whether they created it or edited ours.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from data_modules.errors import InputError
from data_modules.files import atomic_path, writing_to


class OutputConflictError(InputError):
    """An output path holds a user's file. No output was written."""


@dataclass(frozen=True)
class OutputSet:
    """The files that one command writes into `directory`, by POSIX paths relative to it.

    Args:
        directory: May hold any other files.
        name: Identifies the set, so that one command never replaces another's output.
        matches_format: Whether a file with no recorded checksum is this command's output, judged by content.
            Version 1 outputs have no checksum file, and a copy may omit hidden files.
    """

    directory: Path
    name: str
    matches_format: Callable[[Path], bool] = lambda _: False

    @property
    def checksum_path(self) -> Path:
        return self.directory / f".reid-{self.name}.sha256"

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise `OutputConflictError` if any of `names` is a user's file."""
        if conflicts := self._find_user_files(names):
            others = f" (and {len(conflicts) - 1} more, such as {conflicts[1]})" if conflicts[1:] else ""
            raise OutputConflictError(
                f"{self.directory / conflicts[0]}{others} contains something else than this command's "
                "unmodified output, and was not overwritten. Move it, or choose another --out."
            )

    def is_replaceable(self, name: str) -> bool:
        return not self._find_user_files([name])

    def record_file(self, name: str) -> None:
        """Record a file that the command wrote by itself, after checking `is_replaceable`."""
        self._record_checksums([(name, _compute_checksum(self.directory / name))])

    @contextmanager
    def stage_files(self, obsolete_names: Iterable[str] = ()) -> Iterator[Path]:
        """Yield an empty directory whose files are copied to `directory` if the block succeeds.

        On a conflict none is copied. Those of `obsolete_names` that are unmodified outputs are deleted.
        """
        if self.directory.is_file():
            raise InputError(f"{self.directory} is a file. Give a directory as --out.")
        with TemporaryDirectory(prefix="reid-") as temporary:
            yield (staging_directory := Path(temporary))
            self._publish_files(staging_directory, list(obsolete_names))

    def _publish_files(self, staging_directory: Path, obsolete_names: list[str]) -> None:
        checksums = {
            path.relative_to(staging_directory).as_posix(): _compute_checksum(path)
            for path in sorted(staging_directory.rglob("*"))
            if path.is_file()
        }
        previous = {name: _compute_checksum(self.directory / name) for name in checksums}
        changed = [name for name in checksums if previous[name] != checksums[name]]
        self.require_replaceable(changed)
        deletable = set(obsolete_names) - set(self._find_user_files(obsolete_names))
        self._record_checksums([*previous.items(), *checksums.items()])
        for name in deletable:
            (self.directory / name).unlink(missing_ok=True)
        for name in changed:
            with atomic_path(self.directory / name) as partial:
                shutil.copyfile(staging_directory / name, partial)

    def _find_user_files(self, names: Iterable[str]) -> list[str]:
        existing = [name for name in names if os.path.lexists(self.directory / name)]
        checksums = {name: _compute_checksum(self.directory / name) for name in existing}
        recorded = self._read_checksums()  # read last: a concurrent writer records before it replaces

        def is_output(name: str, checksum: str | None) -> bool:
            if checksum is not None and _encode_name(name) not in recorded:
                return self.matches_format(self.directory / name)
            return checksum in recorded.get(_encode_name(name), ())

        return [name for name, checksum in checksums.items() if not is_output(name, checksum)]

    def _read_checksums(self) -> dict[str, set[str]]:
        """Checksums by percent-encoded name."""
        recorded: dict[str, set[str]] = {}
        if self.checksum_path.is_file():
            for line in self.checksum_path.read_text("ascii", "replace").splitlines():
                checksum, _, name = line.partition("  ")
                recorded.setdefault(name, set()).add(checksum)
        return recorded

    def _record_checksums(self, checksums: list[tuple[str, str | None]]) -> None:
        """Appending keeps both versions of a file recognisable if the process dies before replacing it."""
        recorded = self._read_checksums()
        entries = dict.fromkeys((_encode_name(name), checksum) for name, checksum in checksums if checksum)
        lines = [f"{value}  {name}\n" for name, value in entries if value not in recorded.get(name, ())]
        if not lines:
            return
        if self.checksum_path.is_symlink():
            raise InputError(f"{self.checksum_path} is a symbolic link. Replace it with a copy.")
        self.directory.mkdir(parents=True, exist_ok=True)
        with writing_to(self.checksum_path), self.checksum_path.open("ab") as file:
            file.write("".join(["\n", *lines]).encode())  # the newline ends a line truncated by a full disk
            file.flush()
            os.fsync(file.fileno())


def _encode_name(name: str) -> str:
    return quote(os.fsencode(name))


def _compute_checksum(path: Path) -> str | None:
    """None unless `path` is a regular file: no command writes a link, so a link is the user's."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
