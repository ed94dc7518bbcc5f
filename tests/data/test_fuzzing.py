"""Whatever is done to a file, its reader gives a result or an `InputError`. REID_FUZZ sets the rounds."""

import os
import pickle
import random
import re
import resource
from pathlib import Path

import numpy as np
import pytest

from data_modules.errors import InputError
from data_modules.pairs import read_pairs
from data_modules.sources import kitti_files, log_sheets
from data_modules.sources.plain_pickle import read_pickle
from data_modules.sources.sensor_files import read_scan
from data_modules.sources.waymo import v1
from data_modules.sources.waymo.objects import ObjectsIndex
from data_modules.store import open_table
from data_modules.table import write_table
from tests.data.test_kitti_source import CALIBRATION, CAR, comma_lines
from tests.data.test_log_source import BOX, FORMATS, HEADER, SCAN, write_scan
from tests.reference.toys import toy_rows, write_rows
from tests.reference.waymo_scene import make_scene
from tests.reference.waymo_writer import write_objects, write_tfrecord

ROUNDS = int(os.environ.get("REID_FUZZ", "60"))
WORDS = [
    b"",
    b"-1",
    b"0",
    b"nan",
    b"inf",
    b"1e308",
    b"9" * 11,
    b"9" * 30,
    b'"',
    b"\0",
    b"\n",
    b"(" * 500,
    b"O",
]


def mutate(content, rng):
    start = rng.randrange(len(content))
    match rng.randrange(5):
        case 0:
            return content[:start]
        case 1:
            return content[:start] + rng.randbytes(1) + content[start + 1 :]
        case 2:
            return content[:start] + content[rng.randrange(len(content)) :]
        case _:
            start, end = rng.choice([word.span() for word in re.finditer(rb"[\w.]+", content)])
            return content[:start] + rng.choice(WORDS) + content[end:]


def fuzz(path, read):
    read(path)
    content, rng = path.read_bytes(), random.Random(0)
    before = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**31, before[1]))
    refused = 0
    try:
        for _ in range(ROUNDS):
            path.write_bytes(mutate(content, rng))
            try:
                read(path)
            except InputError as error:
                assert path.name in str(error) and len(str(error)) < 1000
                refused += 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert refused


pytestmark = pytest.mark.filterwarnings("ignore")  # NumPy remarks on empty and overflowing text


@pytest.mark.parametrize("kind", FORMATS[2:])
def test_scans(kind, tmp_path):
    fuzz(write_scan(tmp_path, "0", np.tile(SCAN, (4, 1)), kind), lambda path: read_scan(path, 4))


TEXTS = {
    "boxes": (log_sheets.read_boxes, f"{HEADER},track_id,score,timestamp_s\n9,{BOX},a,1,0\n10,{BOX},b,1,2\n"),
    "quaternions": (log_sheets.read_poses, "frame;x;y;z;qw;qx;qy;qz\n0;1;2;3,5;1;0;0;0\n"),
    "calibration": (kitti_files.read_calibration, CALIBRATION),
    "labels": (kitti_files.read_labels, f"0 0 Car 0 0 0 0 0 9 9 {CAR}\n{comma_lines([CAR])}"),
    "oxts": (
        lambda path: kitti_files.read_poses(path, np.eye(4)),
        "49.0 8.4 112 0 0 1\n49.1 8.4 112 0 0 1\n",
    ),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text(name, tmp_path):
    (tmp_path / name).write_text(TEXTS[name][1])
    fuzz(tmp_path / name, TEXTS[name][0])


def test_pair_lists(tmp_path):
    table = open_table(write_rows(tmp_path / "t.parquet", toy_rows()))
    (tmp_path / "pairs.csv").write_text("a,b,same\n1000,1003,1\n1000,1030,0\n")
    fuzz(tmp_path / "pairs.csv", lambda path: read_pairs(path, table))


def test_tables(tmp_path):
    columns = {
        "observation_id": [4, 9],
        "points": [SCAN / 9] * 2,
        "scene": ["a", "b"],
        "track_id": ["1", None],
    }
    write_table(tmp_path / "t.parquet", columns, {"simulated": True})
    fuzz(tmp_path / "t.parquet", open_table)


def test_pickles(tmp_path):
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"a": [np.float32(1), SCAN, Path("b")], 2: {"c"}}))
    fuzz(tmp_path / "m.pkl", read_pickle)


def test_waymo_objects(tmp_path):
    def read(path):
        index = ObjectsIndex(path)
        return [index.read(segment) for segment in index.segments]

    fuzz(write_objects(tmp_path / "objects.bin", [make_scene(0, frames=1)]), read)


def test_tfrecords(tmp_path):
    write_tfrecord(tmp_path / "s.tfrecord", [v1.protos.Frame(timestamp_micros=n) for n in (1, 2)])
    fuzz(tmp_path / "s.tfrecord", lambda path: list(v1.read_frames(path)))
