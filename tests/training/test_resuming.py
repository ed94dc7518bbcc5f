import multiprocessing

import pytest
import torch

from data_modules.errors import InputError
from data_modules.files import exclusive
from data_modules.simulator import smoke_data
from reid_lightning import checkpoint, run_folder
from tests.reference import mishaps
from tests.reference.toys import toy_folder
from tests.reference.training import QUIET, assert_same_weights, fit, history, weights

SAVING = ["--trainer.callbacks=tests.reference.mishaps.Mishap", "--save_every_s=0"]
PAIRS = [*SAVING, "--data.batch_size=4", "--data.evaluation_pairs=20", "--data.gallery_identities=0"]
FAST = [*PAIRS, "--trainer.max_epochs=4", "--trainer.check_val_every_n_epoch=2"]  # 3 steps an epoch
HDML = [*PAIRS, "--data.calibration_share=0.25", "--data.views=2"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return toy_folder(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def unbroken(root, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return out, fit("fast", root, out, *FAST)


def without_times(out):
    return [row | {"seconds": 0} for row in history(out)]


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        ("kill 7", -9, ""),
        ("kill_in_save 7", -9, ""),
        ("full_disk 7", 1, "free space"),
        ("terminate 7", 143, "Run the same command"),
        ("interrupt 7", 130, "Run the same command"),
    ],
)
def test_a_stopped_process_resumes_to_the_same_end(root, unbroken, tmp_path, mishap, status, message):
    out, context = tmp_path / "run", multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["reid_lightning.training.runs", "torch._dynamo"])  # imported only once
    arguments = ["fit", "--config=fast", f"--data.root={root}", f"--out={out}", *QUIET, *FAST]
    process = context.Process(target=mishaps.command, args=(arguments, mishap, tmp_path / "log"))
    process.start()
    process.join()
    log = (tmp_path / "log").read_text()
    assert process.exitcode == status and message in log and "Traceback" not in log, log
    assert checkpoint.read(out / "last.ckpt")["global_step"] == 6 and not (out / "metrics.json").exists()

    assert fit("fast", root, out, *FAST) == unbroken[1]
    assert_same_weights(out, unbroken[0])
    assert without_times(out) == without_times(unbroken[0])
    assert not list(out.glob(".*.partial"))


@pytest.mark.parametrize(
    ("preset", "options", "moments"),
    [
        ("hdml", [*HDML, "--trainer.max_steps=71"], ["40", "68"]),  # past the first block of 64 steps
        ("hdml", [*HDML, "--trainer.max_epochs=2"], ["0", "end", "test"]),  # it must still be calibrated
        ("hdml", [*HDML, "--trainer.max_steps=4"], ["end", "test"]),
        ("fast", [*FAST, "--data.num_workers=1", "--trainer.accumulate_grad_batches=2"], ["3"]),
        (
            "ct3d",
            [*SAVING, "--model.dropout=0.2", "--trainer.max_epochs=3", "--trainer.limit_train_batches=2"],
            ["3"],
        ),
    ],
)
def test_every_task_resumes_exactly(root, tmp_path, monkeypatch, preset, options, moments):
    root = smoke_data() if preset == "ct3d" else root
    expected = fit(preset, root, tmp_path / "whole", *options)
    for moment in moments:
        monkeypatch.setenv("MISHAP", f"crash {moment}")
        with pytest.raises(mishaps.CrashError):
            fit(preset, root, tmp_path / "broken", *options)
    monkeypatch.delenv("MISHAP")
    assert fit(preset, root, tmp_path / "broken", *options) == expected
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    assert without_times(tmp_path / "broken") == without_times(tmp_path / "whole")
    facts = [run_folder.read_facts(tmp_path / name) | {"seconds": 0} for name in ("broken", "whole")]
    assert facts[0] == facts[1]


@pytest.mark.parametrize(
    ("step", "cause"), [(7, "epoch 3: train/loss is nan"), (4, "epoch 2: .* not finite")]
)
def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoint(root, tmp_path, monkeypatch, step, cause):
    monkeypatch.setenv("MISHAP", f"nan {step}")
    with pytest.raises(InputError, match=f"diverged in {cause}"):
        fit("fast", root, tmp_path, *FAST)
    assert all(torch.isfinite(value).all() for value in weights(tmp_path).values())
    assert not (tmp_path / "metrics.json").exists()


def test_a_run_folder_is_never_overwritten(root, unbroken, tmp_path):
    out, metrics = unbroken
    before = {path: path.stat().st_mtime_ns for path in out.glob("[!.]*")}
    assert fit("fast", root, out, *FAST, "--save_every_s=5") == metrics
    assert fit(out / "config.yaml", root, out) == metrics
    with pytest.raises(InputError, match=r"different run \(model.lr was"):
        fit("fast", root, out, *FAST, "--model.lr=0.5")
    with exclusive(busy := out.with_name("busy")), pytest.raises(InputError, match="Another command"):
        fit("fast", root, busy, *FAST)
    assert before == {path: path.stat().st_mtime_ns for path in out.glob("[!.]*")}

    (tmp_path / "thesis.txt").write_text("mine")
    for taken, message in ((tmp_path, "holds other files"), (tmp_path / "thesis.txt", "is a file")):
        with pytest.raises(InputError, match=message):
            fit("fast", root, taken, *FAST)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
