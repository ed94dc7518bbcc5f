"""Build a data folder scene by scene, on all cores, so that it can be killed, resumed and sharded."""

import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from filelock import FileLock
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from data_modules.errors import InputError, unknown_name
from data_modules.extraction import ExtractionSettings, Refiner, extract_scene
from data_modules.files import NO_ROOM, digest, remove_partial_files
from data_modules.frames import Source
from data_modules.manifest import Manifest, claim
from data_modules.resources import WORKER_START_METHOD, suppress_fork_warning, usable_cores
from data_modules.table import write_table

IDS_PER_SCENE = 10**8  # ten million scenes keep ids within the 15 digits that a spreadsheet holds


def prepare(
    source: Source,
    out: Path,
    settings: ExtractionSettings = ExtractionSettings(),  # noqa: B008 (frozen)
    *,
    scenes: Sequence[str] | None = None,
    exclude_scenes: Sequence[str] = (),
    workers: int | None = None,
    shard: tuple[int, int] | None = None,
    refine: Refiner | None = None,
) -> Path:
    """Extract a source's observations into `out/<split>/<scene>.parquet`, and return `out`.

    `refine` improves detections before they are matched. See `prepare_scenes` for the other options.
    """
    refiner = None if refine is None else refine.describe()
    return prepare_scenes(
        partial(_extract, source, settings, refine),
        source.scenes(),
        out,
        {**source.describe(), "extraction": asdict(settings), "refiner": refiner},
        scenes=scenes,
        exclude_scenes=exclude_scenes,
        workers=workers,
        shard=shard,
        start_method=None if refine is None else "spawn",  # a network's threads do not survive a fork
    )


def _extract(source: Source, settings: ExtractionSettings, refine: Refiner | None, scene: str) -> Mapping:
    return extract_scene(scene, source.frames(scene), settings, refine)


def prepare_scenes(
    build: Callable[[str], Mapping[str, Any]],
    available: Mapping[str, Sequence[str]],
    out: Path,
    made_by: Mapping[str, Any],
    *,
    scenes: Sequence[str] | None = None,
    exclude_scenes: Sequence[str] = (),
    workers: int | None = None,
    shard: tuple[int, int] | None = None,
    start_method: str | None = None,
) -> Path:
    """Write the scenes that `out` still lacks, and return `out`. Any number of callers may do so at once.

    Args:
        build: Gives one scene's columns for `table.write_table`; `observation_id` is added. Picklable.
        available: All scene names by split.
        out: A new or empty folder, or one that was started with the same `made_by` and scenes.
        made_by: JSON that holds everything the result depends on.
        scenes: Only these scenes.
        exclude_scenes: Not these. A folder that is still without them may be finished so.
        workers: Processes; by default one for each core that this process may use.
        shard: `(I, N)` does every Nth scene only. I may run from 0 to N - 1 or from 1 to N.
        start_method: How `multiprocessing` starts the workers. By default `fork` on Linux, which neither
            imports modules again nor reruns a script that has no `__main__` guard.
    """
    index, count = shard or (0, 1)
    if count < 1 or not 0 <= index <= count:
        raise InputError(f"There is no shard {index}/{count}. Give I/N with I from 1 to N, such as 3/8.")
    if workers is not None and workers < 1:
        raise InputError(f"workers is {workers}. Give at least 1.")
    out = Path(out)
    manifest = claim(out, Manifest(dict(made_by), _select(available, scenes, exclude_scenes)))
    files = manifest.files(out)
    numbers = {scene: number for split in manifest.scenes.values() for scene, number in split.items()}
    mine = sorted(files, key=numbers.__getitem__)[(index - 1) % count :: count]
    if not (todo := [scene for scene in mine if not files[scene].is_file()]):
        return out
    job = _Job(build, files, numbers, manifest.made_by, out / ".locks")
    results = _run(job, todo, min(workers or usable_cores(), len(todo)), start_method)
    progress = tqdm(results, "Preparing", len(mine), initial=len(mine) - len(todo), unit="scene")
    if failures := dict(sorted(failure for failure in progress if failure)):
        scene, message = next(iter(failures.items()))
        others = f" Also failed: {', '.join(list(failures)[1:])}." if len(failures) > 1 else ""
        raise InputError(
            f"Scene {scene}: {message}{others} Finished scenes are kept: correct this and run the command "
            "again, or leave a scene out with --exclude-scenes."
        )
    return out


def _select(
    available: Mapping[str, Sequence[str]], chosen: Sequence[str] | None, excluded: Sequence[str]
) -> dict[str, dict[str, int]]:
    """The chosen scenes by split, numbered among all, so that the choice does not change their ids."""
    listed = [(split, scene) for split, names in available.items() for scene in names]
    counts = Counter(scene for _, scene in listed)
    if twice := [scene for scene, count in counts.items() if count > 1]:
        raise InputError(f"The scene '{twice[0]}' is listed twice. Give it one name and one split.")
    wanted = set(counts if chosen is None else chosen) - set(excluded)
    if unknown := sorted({*wanted, *excluded} - set(counts)):
        raise unknown_name("scene", unknown[0], counts)
    if not wanted:
        raise InputError("There is no scene to prepare. Check the source's folder and the choice of scenes.")
    selected: dict[str, dict[str, int]] = {}
    for number, (split, scene) in enumerate(listed):
        if scene in wanted:
            selected.setdefault(split, {})[scene] = number
    return selected


@dataclass(frozen=True)
class _Job:
    build: Callable[[str], Mapping[str, Any]]
    files: dict[str, Path]
    numbers: dict[str, int]
    made_by: dict[str, Any]
    locks: Path

    def __call__(self, scene: str) -> tuple[str, str] | None:
        """Write one scene. Returns its name and the fault if its input is bad."""
        path = self.files[scene]
        self.locks.mkdir(exist_ok=True)
        with FileLock(self.locks / digest(scene)):
            if path.is_file():
                return None
            remove_partial_files(path.parent, [path.name])
            try:
                columns = self.build(scene)
            except (InputError, OSError) as error:
                if getattr(error, "errno", None) in NO_ROOM:  # no fault of this scene
                    raise
                return scene, str(error)
            first, rows = self.numbers[scene] * IDS_PER_SCENE, len(next(iter(columns.values())))
            if rows > IDS_PER_SCENE:
                return scene, f"It has over {IDS_PER_SCENE:,} observations. Split it."
            write_table(path, {**columns, "observation_id": range(first, first + rows)}, self.made_by)
        return None


def _run(job: _Job, todo: list[str], workers: int, method: str | None) -> Iterator[tuple[str, str] | None]:
    if workers == 1:
        yield from map(job, todo)
        return
    context = multiprocessing.get_context(method or WORKER_START_METHOD)
    dismissed, dismiss = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (job, dismissed))
    try:
        with suppress_fork_warning():  # the first submit starts the workers
            futures = [pool.submit(_work, scene) for scene in todo]
        for future in as_completed(futures):
            yield future.result()
    except BrokenProcessPool:
        guard_hint = ' A script that calls this must do so under `if __name__ == "__main__":`.'
        raise InputError(
            "A worker process died, most likely for lack of memory. Finished scenes are kept: "
            "run the command again with fewer --workers."
            + ("" if context.get_start_method() == "fork" else guard_hint)
        ) from None
    except BaseException:
        dismiss.send(None)  # do not wait for scenes that are under way
        raise
    finally:
        pool.shutdown()


_job: _Job  # set in each worker, so that the source is passed once and not with every scene


def _start_worker(job: _Job, dismissed: Any) -> None:
    global _job
    _job = job
    threadpool_limits(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        wait([parent.sentinel, dismissed])
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _work(scene: str) -> tuple[str, str] | None:
    return _job(scene)
