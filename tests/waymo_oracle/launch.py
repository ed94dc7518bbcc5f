"""Start `official.py` in the official package's environment."""

import os
import subprocess
from pathlib import Path

PYTHON = os.environ.get("REID_WAYMO_PYTHON", "")


def run_official(command: str, folder: Path | str) -> str:
    """Returns what the command prints."""
    return subprocess.run(
        [Path(PYTHON).absolute(), "-m", "tests.waymo_oracle.official", command, folder],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
