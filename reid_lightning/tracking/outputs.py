"""The outputs of a tracking command: all appear together, and none replaces a file of the user's."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from data_modules.errors import InputError
from data_modules.files import atomic_path, writing_to
from data_modules.outputs import OutputSet


def _get_output_set(path: Path) -> OutputSet:
    """Only an empty file counts as ours by its content: other trackers write the same header."""
    return OutputSet(path.parent, "track", lambda file: not file.stat().st_size)


def mark_replaceable(path: Path) -> None:
    """Let a rerun replace `path` while it stays unchanged."""
    _get_output_set(path).record_file(path.name)


def check_outputs(out: Path, others: Sequence[Path | None], inputs: Sequence[Path | None] = ()) -> None:
    """Raise `InputError` if an output exists, unless it is `out`, is marked replaceable and is no input."""
    paths = [out, *filter(None, others)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Two outputs have the same path. Give each its own.")
    is_input = out.resolve() in [path.resolve() for path in inputs if path]
    if out.is_file() and not is_input and _get_output_set(out).is_replaceable(out.name):
        paths.remove(out)
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists already. Remove it, or choose another name.")


@contextmanager
def stage_files(*paths: Path | None) -> Iterator[list[Path | None]]:
    """Hidden files that become `paths` once all is written, since a rerun would reject any that exists."""
    with ExitStack() as stack:
        yield [path and stack.enter_context(atomic_path(path)) for path in paths]


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """A hidden directory, whose entries move to `directory` if the block succeeds. They replace nothing."""
    is_new = not directory.exists()
    parent = directory.parent if is_new else directory
    staged = parent / f".{directory.name}.{os.getpid()}.partial"
    staged.mkdir(parents=True)
    try:
        with writing_to(directory):
            yield staged
        if is_new and not directory.exists():
            staged.rename(directory)
        else:
            targets = {path: directory / path.name for path in staged.iterdir()}
            if taken := [target for target in targets.values() if os.path.lexists(target)]:
                raise InputError(f"{taken[0]} exists already. Remove it, or choose another --out.")
            for path, target in targets.items():
                path.rename(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
