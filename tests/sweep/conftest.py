import json
import sys
from pathlib import Path

import pytest

from reid_lightning import report
from reid_lightning.sweep import checks, runner


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Replaces training by pretend_fit.py, and gives a function that lists its starts."""
    (log := tmp_path / "starts").touch()
    monkeypatch.setenv("STARTS", str(log))
    monkeypatch.setattr(
        runner, "FIT", [sys.executable, "-S", str(Path(__file__).with_name("pretend_fit.py"))]
    )
    monkeypatch.setattr(runner, "_POLL_S", 0.01)
    monkeypatch.setattr(report, "write_report", lambda out: (out / "report.html").touch())
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def unchecked(monkeypatch):
    """Skips reading the data, which pretend_fit.py does not use."""
    monkeypatch.setattr(checks, "check", lambda *_: None)
