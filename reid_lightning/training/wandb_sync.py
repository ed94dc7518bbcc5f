"""`make sync`: upload the offline W&B runs below a folder."""

import argparse
import subprocess
import sys
from pathlib import Path

from data_modules.errors import InputError
from data_modules.files import exclusive


def offline_runs(root: Path) -> dict[Path, list[Path]]:
    """Each run folder's W&B logs, oldest first. Every restart adds one."""
    runs: dict[Path, list[Path]] = {}
    for log in sorted(root.resolve().glob("**/wandb/offline-run-*/run-*.wandb")):
        runs.setdefault(log.parents[2], []).append(log)
    return runs


def _is_uploaded(log: Path) -> bool:
    return log.with_suffix(".wandb.synced").exists()


def sync(root: Path) -> None:
    if not (runs := offline_runs(root)):
        raise InputError(
            f"There is no offline W&B run in {root}. Name a run or sweep folder with OUT=folder."
        )
    failed = []
    for folder, logs in runs.items():
        if all(map(_is_uploaded, logs)):
            print(f"{folder} is already uploaded.")
            continue
        # Uploading a later part alone can erase the earlier part's curves, so all of them go together.
        command = [sys.executable, "-m", "wandb", "sync", "--include-synced"]
        try:
            with exclusive(folder):
                status = subprocess.run([*command, *(str(log.parent) for log in logs)]).returncode
        except InputError:
            print(f"{folder} is still running, and was left out.")
            continue
        if status or not _is_uploaded(logs[-1]):  # without a login, the status can be 0
            failed.append(folder)
    if failed:
        raise InputError(
            f"W&B did not confirm {len(failed)} of the runs, such as {failed[0]}. "
            "Check `wandb login`, then run this again."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make sync", description="Upload offline runs to the W&B service.")
    parser.add_argument("folder", type=Path, help="A run folder, a sweep folder or a folder above them.")
    try:
        sync(parser.parse_args().folder)
    except InputError as error:
        sys.exit(f"error: {error}")
