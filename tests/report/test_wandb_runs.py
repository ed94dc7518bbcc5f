import json
import os
import select
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from wandb.proto.wandb_internal_pb2 import RunRecord

from data_modules.errors import InputError
from data_modules.files import exclusive, read_json
from reid_lightning.training import wandb_logging, wandb_sync
from tests.report.folders import write_data

# The everyday commands, ended at any attempt to reach beyond loopback.
# The first fit must leave wandb unimported; the second gets W&B's defaults.
FITS = """
import os, sys

def stay_home(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        os.write(2, f"{event} {host}".encode())
        os._exit(3)  # a library would swallow an exception

sys.addaudithook(stay_home)
from reid_lightning import cli
data, out, pretend = sys.argv[1:]
common = ["fit", "--config", "fast", "--data.root", data, "--data.num_workers", "0"]
common += ["--trainer.max_epochs", "1", "--trainer.check_val_every_n_epoch", "1"]
common += ["--data.gallery_identities", "4", "--data.negatives", "1"]
cli.run([*common, "--out", out + "-plain", "--wandb", "false"])
assert "wandb" not in sys.modules
cli.run([*common, "--out", out, "--group", "my-sweep", "--model.head", "RTMM"])
cli.run(["test", out + "/last.ckpt", "--data.root", data, "--out", out + "-test"])
cli.run(["score", out + "-plain/last.ckpt", data + "/val.parquet", "--pairs", out + "/val_pairs.csv",
         "--out", out + ".csv"])
tiny = "--train-scenes=1 --val-scenes=1 --frames-per-scene=4 --crowding=0.4 --workers=1".split()
cli.run(["simulate", "--out", out + "-data", *tiny])
cli.run(["inspect", out + "-data", "--out", out + "-inspected"])
cli.run(["track", out + "-data/val", "--checkpoint", out + "-plain/last.ckpt", "--out", out + "-tracks.csv"])
from reid_lightning.sweep import runner
runner.FIT, os.environ["STARTS"] = [sys.executable, "-S", pretend], out + "-starts"  # a trial is a `fit`
cli.run(["sweep", "quick", "--data.root", data, "--out", out + "-sweep"])
cli.run(["report", out + "-test"])
"""


def wandb_says(*arguments):
    environment = os.environ | {"WANDB_ERROR_REPORTING": "false"}
    command = [sys.executable, "-m", "wandb", "leet", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A real offline run, whose service and proxies are a local port that notes any caller."""
    root = tmp_path_factory.mktemp("wandb")
    for seed, split in enumerate(("train", "val")):
        write_data(root / "data" / f"{split}.parquet", scene=split, categories=["car"], seed=seed)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "XDG_"))
    }
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        for name in ("http_proxy", "https_proxy"):
            environment |= {name: address, name.upper(): address}
        environment |= {"WANDB_BASE_URL": address, "no_proxy": "", "NO_PROXY": "", "HOME": str(root / "home")}
        pretend = Path(__file__).parents[1] / "sweep/pretend_fit.py"
        command = [sys.executable, "-c", FITS, root / "data", root / "run", pretend]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        called = bool(select.select([server], [], [], 0)[0])
    logged = json.loads(wandb_says("summary", root / "run" / "wandb", "--keys", "*"))
    return SimpleNamespace(folder=root / "run", home=root / "home", called=called, done=done, logged=logged)


def test_offline_run_is_silent_and_calls_nobody(run):
    assert not run.called
    assert "wandb:" not in run.done.stdout + run.done.stderr
    assert not run.folder.with_name("run-plain").joinpath("wandb").exists()


def test_run_holds_its_config_metrics_and_group(run):
    assert run.logged["config"]["data.sampler"] == "in_batch"
    for name, value in read_json(run.folder / "metrics.json").items():
        assert run.logged["summary"][name] == pytest.approx(value)
    assert run.logged["name"] == "run (simulated)"
    # W&B's summary leaves the group out, so look for that field of the log's run record.
    assert RunRecord(run_group="my-sweep").SerializeToString() in Path(run.logged["file"]).read_bytes()


def test_media_are_in_the_run_folder_and_the_checkpoint_is_not_copied(run):
    (table,) = (json.loads(path.read_text()) for path in run.folder.glob("wandb/offline-*/**/*.table.json"))
    cells = dict(zip(table["columns"], zip(*table["data"], strict=True), strict=True))
    assert all(cells["points_3d"]) and all(cells["crop_a"]) and any(cells["camera_a"])
    assert list(run.folder.glob("wandb/artifacts/staging/*"))
    (log,) = run.folder.glob("wandb/offline-*/*.wandb")
    assert str(run.folder / "last.ckpt").encode() in log.read_bytes()
    files = [path for root in (run.folder / "wandb", run.home) for path in root.rglob("*") if path.is_file()]
    assert (run.folder / "last.ckpt").stat().st_size not in [path.stat().st_size for path in files]
    assert not list(run.home.rglob("staging/*"))


@pytest.mark.filterwarnings("ignore:Pydantic V1 style")
def test_every_panel_reads_keys_that_a_run_logs(run):
    pytest.importorskip("wandb_workspaces", reason="it is in the dashboard extra")
    from reid_lightning.training.wandb_dashboards import dashboards

    history, summary, config = (set(run.logged[part]) for part in ("history_keys", "summary", "config"))
    views = dashboards("team")
    names = ["Main table", "Scaling", "Ablations"]
    assert [view.name for view in views] == names + [f"{name} (simulated)" for name in names]
    for view in views:
        spec = view._to_model().spec.model_dump(by_alias=True)  # what `save` would send
        (sent,) = spec["section"]["runSets"][0]["filters"]["filters"]
        operator = "NIN" if view.name in names else "IN"
        assert (sent["key"]["name"], sent["op"], sent["value"]) == ("tags", operator, ["simulated"])
        assert {each.item.name for each in view.runset_settings.order} <= summary
        for panel in (panel for section in view.sections for panel in section.panels):
            match type(panel).__name__:
                case "LinePlot":
                    assert {panel.x, *panel.y} <= history
                case "BarPlot":
                    assert set(panel.metrics) <= summary
                    assert not panel.groupby or panel.groupby.removesuffix(".value") in config
                case "ScatterPlot":
                    for axis in (panel.x, panel.y):
                        assert axis.name in (config if type(axis).__name__ == "Config" else summary)
                case "WeavePanelSummaryTable":
                    assert run.logged["summary"][panel.table_name]["nrows"] > 0
                case other:
                    assert other == "RunComparer"  # which names no key


@pytest.mark.parametrize(
    ("environment", "online", "mode"),
    [
        ({}, False, "offline"),
        ({}, True, "online"),
        ({"WANDB_MODE": "online"}, False, "online"),
        ({"WANDB_MODE": "disabled"}, False, "disabled"),
        ({"WANDB_SWEEP_ID": "x"}, False, "online"),
        ({"WANDB_SWEEP_ID": "x", "WANDB_MODE": "offline"}, False, "offline"),
    ],
)
def test_only_a_request_goes_online(monkeypatch, environment, online, mode):
    monkeypatch.setattr(os, "environ", environment)
    assert wandb_logging._mode(online) == mode


def test_sync_sends_all_parts_of_a_run_together(tmp_path, monkeypatch, capsys):
    parts = {}
    for name, day, synced in (("a $b", 2, 0), ("a $b", 1, 1), ("done", 1, 1), ("busy", 1, 0), ("new", 1, 0)):
        parts[name, day] = part = tmp_path / "trials" / name / "wandb" / f"offline-run-2025010{day}_000000-id"
        part.mkdir(parents=True)
        for suffix in ("wandb", "wandb.synced")[: 1 + synced]:
            (part / f"run-id.{suffix}").touch()
    commands = []

    def upload(command):
        commands.append(command)
        Path(command[-1], "run-id.wandb.synced").touch()
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(subprocess, "run", upload)
    with exclusive(tmp_path / "trials" / "busy"):
        wandb_sync.sync(tmp_path)
    sent = [[part for part in command if "offline-run" in part] for command in commands]
    assert sent == [[str(parts["a $b", 1]), str(parts["a $b", 2])], [str(parts["new", 1])]]
    assert "busy is still running" in capsys.readouterr().out
    with pytest.raises(InputError, match="no offline W&B run"):
        wandb_sync.sync(tmp_path / "absent")


def test_wandb_accepts_the_sync_command_and_a_dry_run_is_no_upload(run, monkeypatch, capfd):
    real = subprocess.run
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(subprocess, "run", lambda line: real([*line, "--dry-run"]))
    with pytest.raises(InputError, match="did not confirm 1 of"):
        wandb_sync.sync(run.folder)
    assert "Would sync 1 run" in "".join(capfd.readouterr())
