"""Sweep files, and workers in processes of their own."""

import csv
import fcntl
import json
import multiprocessing
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import yaml

from reid_lightning import cli


def write_sweep(folder, parameters, name="study", **keys):
    content = {"method": "grid", "parameters": {"base": {"value": "fast"}, **parameters}, **keys}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return str(folder / f"{name}.yaml")


def variants(**rates):
    return {"variant": {"values": [{"label": label, "model.lr": lr} for label, lr in rates.items()]}}


def sweep(*arguments):
    cli.run(["sweep", *map(str, arguments)])


def states(out):
    return {trial["name"]: trial["state"] for trial in json.loads((out / "sweep.json").read_text())["trials"]}


def result_rows(out):
    return list(csv.DictReader((out / "results.csv").read_text().splitlines()))


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def is_unlocked(path):
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _main(arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    sys.argv = ["reid", "sweep", *map(str, arguments)]
    cli.main()


@contextmanager
def worker(*arguments):
    """`reid sweep` in a forked process, which has this one's imports and patches."""
    process = multiprocessing.get_context("fork").Process(target=_main, args=(arguments,))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
