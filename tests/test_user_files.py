"""No command overwrites or deletes a file that it did not write, or one that the user has edited."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_modules import files, inspection_pictures, open_table
from data_modules.errors import InputError
from data_modules.outputs import OutputConflictError, OutputSet
from reid_lightning import cli
from reid_lightning.training import wandb_sync
from tests.reference.toys import toy_folder
from tests.reference.training import QUIET
from tests.report.folders import evaluation, write_data, write_run, write_sweep

VERSION_1 = Path(__file__).parent / "formats/v1"
CHECKPOINT = VERSION_1 / "run/last.ckpt"
HIDDEN_NAMES = (".lock", ".notes.partial", ".notes.txt.1.partial")
SIMULATE = ["simulate", "--train-scenes=1", "--val-scenes=0", "--frames-per-scene=1", "--workers=1"]
FIT = ["fit", "--config=fast", "--data.root=data", "--trainer.max_steps=1", *QUIET]
TEST = ["test", CHECKPOINT, "--data.root=data", "--trainer.accelerator=cpu"]


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_directory():
    write_data(Path("val.parquet"), identities=20)
    write_run(Path("trials/a"), evaluation(Path("val.parquet")), skill=1.0)
    return Path("trials/a")


def run_command(*arguments):
    cli.run(list(map(str, arguments)))


def read_tree(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def create_user_files(directory, *names, text="mine"):
    paths = [Path(directory, name) for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return dict.fromkeys(paths, text.encode())


def assert_rejected_without_changes(*arguments, match="not overwritten"):
    before = read_tree(".")
    with pytest.raises(InputError, match=match):
        run_command(*arguments)
    assert read_tree(".") == before


def remove_checksum_files():
    (path,) = Path().rglob(".reid-*.sha256")
    path.unlink()


def write_outputs(outputs, contents, obsolete_names=()):
    with outputs.stage_files(obsolete_names) as staging_directory:
        for name, text in contents.items():
            create_user_files(staging_directory, name, text=text)


NAMES = st.sampled_from(["a", "b c/é\n.txt", "d"])


@given(st.lists(st.tuples(st.booleans(), st.sets(NAMES), st.sets(NAMES)), max_size=8))
def test_output_set_matches_a_model_of_ownership(tmp_path_factory, steps):
    directory, expected = tmp_path_factory.mktemp("outputs"), {}
    for index, (is_user, names, obsolete_names) in enumerate(steps):
        text = f"{'user' if is_user else 'output'} {index}"
        user_names = {name for name, content in expected.items() if content.startswith("user")}
        arguments = OutputSet(directory, "test"), dict.fromkeys(names, text), obsolete_names - names
        if is_user:
            create_user_files(directory, *names, text=text)
        elif names & user_names:
            with pytest.raises(OutputConflictError):
                write_outputs(*arguments)
            names = set()
        else:
            write_outputs(*arguments)
            expected = {name: expected[name] for name in expected.keys() - (obsolete_names - user_names)}
        expected |= dict.fromkeys(names, text)
        actual = {path: content for path, content in read_tree(directory).items() if path.suffix != ".sha256"}
        assert actual == {directory / name: content.encode() for name, content in expected.items()}


@pytest.mark.parametrize("successful_sync_count", range(3))
def test_interrupted_update_can_be_repeated(tmp_path, monkeypatch, successful_sync_count):
    create_user_files(tmp_path, "a", "b", text="version 1")
    outputs = OutputSet(tmp_path, "test", lambda path: path.read_text() == "version 1")
    results = iter(range(successful_sync_count))

    def sync_file(_):
        if next(results, None) is None:
            raise OSError(28, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match="No space"),
        outputs.stage_files() as path,
    ):
        create_user_files(path, "a", "b", text="second")
        patch.setattr(os, "fsync", sync_file)
    write_outputs(outputs, {"a": "third", "b": "third"})
    assert Path("a").read_text() == Path("b").read_text() == "third"


def test_links_directories_and_other_commands_outputs_are_conflicts(tmp_path):
    write_outputs(OutputSet(tmp_path, "other"), {"foreign": "text"})
    Path("link").symlink_to("absent")
    Path("directory").mkdir()
    for name in ("foreign", "link", "directory"):
        with pytest.raises(OutputConflictError, match=name):
            write_outputs(OutputSet(tmp_path, "test"), {name: "new"})


def test_only_partial_files_of_named_outputs_are_removed(tmp_path):
    user_files = create_user_files(tmp_path, *HIDDEN_NAMES, ".last.ckpt.backup.partial")
    create_user_files(tmp_path, ".last.ckpt.123.partial")
    files.remove_partial_files(tmp_path, ["last.ckpt", "run.json"])
    assert read_tree(tmp_path) == user_files


@pytest.mark.parametrize("name", ["report.html", "tables/figures.tex", "tables/ranking.csv"])
def test_report_keeps_user_files(run_directory, name):
    for directory, options in (("paper", ["--out=paper"]), (run_directory, [])):
        create_user_files(directory, name, "tables/seeds.tex")
        assert_rejected_without_changes("report", run_directory, *options)


@pytest.mark.parametrize("version", ["current", "copied without hidden files", "1"])
def test_report_updates_only_its_unmodified_files(run_directory, version):
    user_files = create_user_files("paper", "main.tex", "tables/seeds.tex", *HIDDEN_NAMES)
    write_sweep(Path(), [("a", {}), ("b", {}, "waiting", None)])
    run_command("report", ".", "--out=paper")
    page, table = Path("paper/report.html"), Path("paper/tables/figures.tex")
    if version != "current":
        remove_checksum_files()
    if version == "1":
        page.write_bytes(page.read_bytes().rpartition(b"\n<!-- sha256")[0])
    write_run(run_directory, evaluation(Path("val.parquet")), skill=2.0)
    write_sweep(Path(), [("a", {})])
    originals = read_tree("paper")
    for path in (page, table):
        path.write_bytes(originals[path] + b"my note")
        assert_rejected_without_changes("report", ".", "--out=paper")
        path.write_bytes(originals[path])
    user_files |= create_user_files("paper", "tables/unfinished.tex")
    run_command("report", ".", "--out=paper")
    assert table.read_bytes() != originals[table] and page.read_bytes() != originals[page]
    backups = [path.read_bytes() for path in Path("paper").glob("report-backup-*.html")]
    assert backups == [originals[page]] * (version == "1")
    assert not Path("paper/tables/unfinished.csv").exists()
    assert user_files.items() <= read_tree("paper").items()


def test_tables_that_the_page_omits_are_recognised_without_checksums():
    write_data(Path("val.parquet"), identities=18)
    pairs = evaluation(Path("val.parquet"))
    for name, skill in (("a", 1.0), ("b", 2.0)):
        write_run(Path("trials", name), pairs, skill)
        breakdown = Path("trials", name, "breakdown.csv")  # one group for each view gives no chart
        breakdown.write_text(
            f"list,category,view,low,high,accuracy,positives,negatives\nval,,both,2,,0.{skill:.0f},5,5"
        )
    write_sweep(Path(), [("a", {})])
    run_command("report", ".")
    assert "by_both.csv" not in Path("report.html").read_text()
    remove_checksum_files()
    write_sweep(Path(), [("a", {}), ("b", {})])
    original = (table := Path("tables/by_both.csv")).read_text()
    table.write_text(original.replace("0.1", "0.3"))
    assert_rejected_without_changes("report", ".")
    table.write_text(original)
    run_command("report", ".")
    assert table.read_text().splitlines()[1:] == ["b,0.2", "a,0.1"]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_inspect_updates_only_its_unmodified_plots(has_checksums, monkeypatch):
    monkeypatch.setattr(inspection_pictures, "_SHEET_ROWS", 1)  # drawing dominates the test's duration
    toy_folder(Path("data"))
    run_command("inspect", "data/train.parquet", "--out=plots")
    if not has_checksums:
        remove_checksum_files()
    toy_folder(Path("data"), identities=14)
    original = (path := Path("plots/train_statistics.png")).read_bytes()
    with Image.open(path) as image:
        image.rotate(180).save(path)
    assert_rejected_without_changes("inspect", "data/train.parquet", "--out=plots")
    path.write_bytes(original)
    run_command("inspect", "data/train.parquet", "--out=plots")
    assert path.read_bytes() != original


@pytest.mark.parametrize("has_checksums", [True, False])
def test_score_updates_only_its_unmodified_output(has_checksums):
    toy_folder(Path("data"))
    Path("pairs.csv").write_text("a,b\n1000,1003\n1003,1021\n")
    command = "score", CHECKPOINT, "data/val.parquet", "--pairs=pairs.csv"
    (path := Path("scores.csv")).touch()
    run_command(*command, "--out", path)
    if not has_checksums:
        remove_checksum_files()
    original = path.read_text()
    for text in (original + "# mine\n", "a,b,logit,probability\n1000,1003,2.5,0.5\n"):
        path.write_text(text)
        assert_rejected_without_changes(*command, "--out", path)
    path.write_text(original)
    assert_rejected_without_changes(*command, "--pairs", path, "--out", path.resolve(), match="same file")
    assert_rejected_without_changes(*command, "--out=data/val.parquet")
    Path("pairs.csv").write_text("a,b\n1000,1003\n")
    run_command(*command, "--out", path)
    assert len(path.read_text().splitlines()) == 2


@pytest.mark.parametrize(
    "command", [SIMULATE, FIT, TEST, ["export", CHECKPOINT]], ids=["simulate", "fit", "test", "export"]
)
def test_new_directory_commands_reject_user_files(command):
    if command[0] == "export":
        pytest.importorskip("onnxruntime")
    toy_folder(Path("data"))
    create_user_files("out", "metrics.json", "encoder.onnx", "train/sim0-train-0000.parquet")
    for out in ("out", "data"):
        assert_rejected_without_changes(*command, "--out", out, match="holds other files")
    assert_rejected_without_changes(*command, "--out=data/val.parquet", match="is a file")


def test_preparation_keeps_user_files():
    create_user_files("other", "reid-manifest.json", text="{}")
    assert_rejected_without_changes(*SIMULATE, "--out=other", match="reid-manifest.json")
    user_files = create_user_files("out", *HIDDEN_NAMES)
    run_command(*SIMULATE, "--out=out")
    Path("out/train/sim0-train-0000.parquet").unlink()
    user_files |= create_user_files("out/train", "notes.txt", *HIDDEN_NAMES)
    run_command(*SIMULATE, "--out=out")
    assert user_files.items() <= read_tree("out").items()


@pytest.mark.parametrize("command", [FIT, TEST], ids=["fit", "test"])
def test_runs_keep_hidden_user_files(command):
    toy_folder(Path("data"))
    user_files = create_user_files("out", *HIDDEN_NAMES)
    run_command(*command, "--out=out")
    assert user_files.items() <= read_tree("out").items()


@pytest.mark.parametrize("command", [FIT, TEST], ids=["fit", "test"])
def test_runs_reject_a_directory_with_a_user_config(command):
    toy_folder(Path("data"))
    create_user_files("out", "config.yaml", text="wandb: false")
    create_user_files("out", "history.csv", "breakdown.csv", "val_pairs.csv")
    assert_rejected_without_changes(*command, "--out=out", match="holds other files")


def test_convert_checkpoint_keeps_existing_paths():
    shutil.copy(CHECKPOINT, "weights.pth")
    Path("link.ckpt").symlink_to("absent")
    for out in ("weights.pth", "link.ckpt"):
        command = "convert-checkpoint", "weights.pth", "--config=pointnet", "--trained-on=waymo"
        assert_rejected_without_changes(*command, "--out", out, match="exists")


def test_sync_keeps_user_files(monkeypatch):
    record = Path("run/wandb/offline-run-20250101_000000-id")
    user_files = create_user_files("run", *HIDDEN_NAMES) | create_user_files(record, "run-id.wandb")

    def upload(_):
        (record / "run-id.wandb.synced").touch()
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(subprocess, "run", upload)
    wandb_sync.sync(Path("run"))
    assert user_files.items() <= read_tree("run").items()


def test_cache_refresh_keeps_user_files(tmp_path, monkeypatch):
    monkeypatch.setenv("REID_CACHE", str(tmp_path / "cache"))
    user_files = create_user_files("cache", "tables/mine/a.tex", "tables/partial/a.tex", *HIDDEN_NAMES)
    for identity_count in (12, 14):
        table = open_table(toy_folder(Path("data"), identities=identity_count) / "train.parquet")
        assert len(table.track_ids) == identity_count
    assert user_files.items() <= read_tree("cache").items()
