"""The files of a run folder."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data_modules.errors import InputError
from data_modules.files import read_json, write_json

FORMAT_VERSION = 1
_END_BYTES = 2**18

CONFIG = "config.yaml"  # written first: the folder belongs to this configuration
FACTS = "run.json"  # format version and fingerprints; at the end also the data, notes and costs
CHECKPOINT = "last.ckpt"
CHECKPOINT_DIRECTORY = "checkpoints"  # for a ModelCheckpoint with no `dirpath`
HISTORY = "history.csv"  # a row per epoch, with validation figures where there are any
PREDICTIONS = "predictions.parquet"  # a row per evaluated pair
BREAKDOWN = "breakdown.csv"
EXAMPLES = "examples.parquet"  # an observation table with the crops of the worst errors
METRICS = "metrics.json"  # written last: the run is finished
FILE_NAMES = (CONFIG, FACTS, CHECKPOINT, HISTORY, PREDICTIONS, BREAKDOWN, EXAMPLES, METRICS)

# A sweep's folder holds run folders and this index, which the runner writes and the report reads.
SWEEP_INDEX, SWEEP_FORMAT_VERSION = "sweep.json", 1


def write_facts(folder: Path, facts: dict[str, Any]) -> None:
    write_json(folder / FACTS, {"format_version": FORMAT_VERSION, **facts})


def read_facts(folder: Path) -> dict[str, Any]:
    facts = read_json(folder / FACTS)
    if not (isinstance(facts, dict) and isinstance(facts.get("format_version", 1), int)):
        raise InputError(f"{folder / FACTS} is damaged. Copy it again.")
    if facts.get("format_version", 1) > FORMAT_VERSION:
        raise InputError(
            f"{folder} has the newer run format {facts['format_version']}. Upgrade reid-lightning."
        )
    return facts


def fingerprint(files: Iterable[Path]) -> str:
    """Tells changed files from moved ones. Of a large file it reads only the end, which holds its index."""
    found = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0 if path.suffix.lower() == ".csv" else max(size - _END_BYTES, 0))
            found.update(b"%d " % size + file.read())
    return found.hexdigest()[:16]


def is_finished(folder: Path) -> bool:
    return (folder / METRICS).is_file()
