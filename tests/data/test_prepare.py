import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings
from data_modules.files import digest
from data_modules.frames import Boxes, Frame
from data_modules.manifest import require_finished
from data_modules.prepare import prepare
from data_modules.store import open_table
from reid_lightning.cli import run


@dataclass
class Toy:
    train: tuple = ("a", "b", "c")
    damaged: tuple = ()
    fatal: str = ""
    stuck: str = ""

    def scenes(self):
        return {"train": list(self.train), "val": ["v"]}

    def describe(self):
        return {"source": "toy", "simulated": True}

    def frames(self, scene):
        if scene in self.damaged:
            raise InputError(f"{scene}.bin is cut off.")
        if scene == self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        if scene == self.stuck:
            time.sleep(60)
        rng = np.random.default_rng(list(scene.encode()))
        box = np.array([[0, 0, 0, 4, 2, 2, 0.0]])
        for i in range(3):
            points = rng.random((50, 4), np.float32)
            yield Frame(str(i), i, points, Boxes(box, ["car"], ["t"]), Boxes(box + 0.1, ["car"]))


class Lengthen:
    def __call__(self, points, boxes):
        return boxes + np.eye(7)[3]

    def describe(self):
        return {"adds_m": 1}


CAPPED = ExtractionSettings(max_points=20)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".lock" not in str(path)]
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return prepare(Toy(), tmp_path_factory.mktemp("whole"), CAPPED, workers=1)


def test_a_finished_folder_is_not_read_again(whole):
    assert prepare(Toy(damaged=("a", "v")), whole, CAPPED) == whole
    require_finished(whole)
    assert len(open_table(whole / "train")) == 9


def test_workers_and_concurrent_callers_give_the_same_bytes(whole, tmp_path):
    assert contents(prepare(Toy(), tmp_path / "pool", CAPPED, workers=2)) == contents(whole)
    with ThreadPoolExecutor(3) as pool:
        folders = list(pool.map(lambda _: prepare(Toy(), tmp_path / "race", CAPPED, workers=1), range(3)))
    assert contents(folders[0]) == contents(whole)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_add_up_to_the_whole(whole, tmp_path, first):
    for index in range(first, first + 3):
        prepare(Toy(), tmp_path, CAPPED, workers=1, shard=(index, 3))
        if index < first + 2:
            with pytest.raises(InputError, match="unfinished"):
                require_finished(tmp_path)
            with pytest.raises(InputError, match="unfinished"):
                open_table(tmp_path / "train")
    assert contents(tmp_path) == contents(whole)


def test_ids_do_not_depend_on_the_choice_of_scenes(whole, tmp_path):
    prepare(Toy(), tmp_path, CAPPED, scenes=["c"])
    assert (tmp_path / "train/c.parquet").read_bytes() == (whole / "train/c.parquet").read_bytes()


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_leaves_no_worker_and_resumes_to_the_same_bytes(whole, tmp_path, stop, request):
    script = (
        "import signal, sys; from tests.data.test_prepare import *;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "prepare(Toy(stuck='b'), sys.argv[1], CAPPED, workers=2)"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, cwd=request.config.rootpath, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "val/v.parquet").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        with FileLock(tmp_path / ".locks" / digest("b"), timeout=30):  # the stuck worker has let go
            (tmp_path / "train/.b.parquet.1.partial").write_text("half")
    with pytest.raises(InputError, match="'b'"):
        require_finished(tmp_path)
    assert contents(prepare(Toy(), tmp_path, CAPPED)) == contents(whole)


@pytest.mark.parametrize(
    "call",
    [
        "prepare(SimulatorSource(1, 1, frames_per_scene=1, beams=32, cameras=False), 'out', workers=2)",
        "assert run_limited(abs, -1, memory_bytes=2**30, cpu_s=10) == 1",
    ],
    ids=["prepare", "run_limited"],
)
def test_workers_start_from_an_unguarded_multithreaded_script_without_warnings(tmp_path, request, call):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, threading\n"
        "from data_modules.prepare import prepare\n"
        "from data_modules.resources import run_limited\n"
        "from data_modules.simulator import SimulatorSource\n"
        "print('started', flush=True)\n"
        "multiprocessing.set_start_method('forkserver', force=True)\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        f"{call}\n"
    )
    result = subprocess.run(
        [sys.executable, "-W", "always::DeprecationWarning", "script.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(request.config.rootpath)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout == "started\n"  # no worker ran the script again
    assert "Warning" not in result.stderr


def test_a_worker_that_dies_is_reported(tmp_path):
    with pytest.raises(InputError, match="fewer --workers"):
        prepare(Toy(fatal="b"), tmp_path, workers=2)


def test_damaged_scenes_are_named_and_can_be_left_out(tmp_path):
    source = Toy(damaged=("a", "c"))
    with pytest.raises(InputError, match=r"Scene a: a\.bin is cut off\. Also failed: c\."):
        prepare(source, tmp_path, workers=2)
    with pytest.raises(InputError, match="2 of its 4 scenes"):
        require_finished(tmp_path)
    require_finished(prepare(source, tmp_path, exclude_scenes=["a", "c"]))
    assert open_table(tmp_path / "train").scene_names == ["b"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": ExtractionSettings()}, "max_points = 20, not None"),
        ({"scenes": ["a"]}, "other scenes"),
        ({"source": Toy(train=("a", "b", "c", "d"))}, "'d' differs"),
        ({"refine": Lengthen()}, "refiner"),
        ({"scenes": ["z"]}, "Unknown scene 'z'"),
        ({"shard": (4, 3)}, "no shard 4/3"),
        ({"source": Toy(train=("v",))}, "listed twice"),
    ],
)
def test_another_request_is_refused_and_changes_nothing(whole, change, message):
    before = contents(whole)
    with pytest.raises(InputError, match=message):
        prepare(**{"source": Toy(), "out": whole, "settings": CAPPED} | change)
    assert contents(whole) == before


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "train.parquet").write_text("mine")
    require_finished(tmp_path)
    for out, cause in ((tmp_path, "holds other files"), (tmp_path / "train.parquet", "is a file")):
        with pytest.raises(InputError, match=cause):
            prepare(Toy(), out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_awkward_scene_names_stay_inside_and_visible(tmp_path):
    names = ("../up", "_under", ".dot", "a b/[c]")
    prepare(Toy(train=names), tmp_path, workers=1)
    assert open_table(tmp_path / "train").scene_names == sorted(names)


def test_a_refiner_runs_in_spawned_workers(tmp_path):
    prepare(Toy(), tmp_path, workers=2, refine=Lengthen())
    np.testing.assert_allclose(open_table(tmp_path / "val").numbers("box")[:, 3], 5.1)


def test_the_command_passes_its_options_on(real_data, tmp_path, capsys):
    root = real_data / "kitti-tracking"
    options = ["--scenes", "0000", "--detections", str(root / "detections"), "--max-points", "64"]
    run(["prepare", "kitti", str(root), "--out", str(tmp_path), *options])
    assert "is ready" in capsys.readouterr().out
    (file,) = tmp_path.glob("*/0000.parquet")
    assert max(map(len, pq.read_table(file)["x"].to_pylist())) == 64


def test_a_misspelt_required_option_is_corrected():
    with pytest.raises(InputError, match="Did you mean '--out'"):
        run(["prepare", "frames", "logs", "--outt", "data"])


@pytest.mark.parametrize("source", ["nuscenes", "waymo", "kitti", "frames", "release"])
def test_a_missing_root_gets_a_message_and_makes_no_folder(source, tmp_path):
    with pytest.raises(InputError, match="absent"):
        run(["prepare", source, str(tmp_path / "absent"), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
