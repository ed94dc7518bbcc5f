"""Two gloo processes, started by Lightning and by torchrun. One launch runs many commands."""

import json
import socket

import pyarrow.parquet as pq
import pytest
import torch

from data_modules.simulator import smoke_data
from reid_lightning.cli import run
from tests.reference import mishaps
from tests.reference.toys import toy_folder, toy_rows, write_rows
from tests.reference.training import (
    QUIET,
    RANDOM_FUSION,
    assert_same_weights,
    documented_example,
    history,
    launch,
)

AUXILIARY = [f"--model.{name}_weight=0.1" for name in ("triplet", "class", "false_positive", "kl")]
PLAIN_HDML = {
    "model": {"class_path": "HDMLTask", "init_args": {"encoder": "TinyNet"}},
    "data": {"sampler": "in_batch", "calibration_share": 0.25},
}
TASKS = ["listed", "hdml", "refiner"]
EXACT = ["listed", "in_batch", "plain_hdml"]
SHORT = ["--trainer.max_epochs=3", "--trainer.limit_train_batches=3", "--trainer.check_val_every_n_epoch=2"]


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    """For each name: the options that name the data, and the others."""
    root, rows = tmp_path_factory.mktemp("toy"), toy_rows(13, images=True)
    for row in rows[:5]:
        row["category"] = "tram"  # it has one identity, so a rank can lack it
    write_rows(root / "train.parquet", rows)
    write_rows(root / "val.parquet", toy_rows(60, seed=1, scene="v", images=True))
    module, tiny = documented_example(root)
    pairs = [f"--data.root={root}", "--data.batch_size=5", "--data.gallery_identities=4"]
    few = [*pairs, "--data.evaluation_pairs=21"]
    hdml = ["--config=hdml", "--data.calibration_share=0.25"]
    every_point = "--model.encoder.points=256"  # TinyNet has no batch norm either, so ranks cannot matter
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REID_PLUGINS", str(module))
        yield {
            "listed": (
                [*pairs, "--data.evaluation_pairs=1101"],  # three blocks
                [f"--config={tiny}", every_point, "--data.sampler=density", *AUXILIARY],
            ),
            "in_batch": (few, [f"--config={tiny}", every_point, "--data.views=3", *AUXILIARY]),
            "plain_hdml": (few, [f"--config={json.dumps(PLAIN_HDML)}", every_point]),
            "hdml": (few, hdml),
            "bf16": (few, [*hdml, "--trainer.precision=bf16-mixed"]),
            "fusion": (few, ["--config=fusion", *RANDOM_FUSION]),
            "refiner": (
                [f"--data.root={smoke_data()}", "--data.batch_size=7"],
                ["--config=ct3d", "--model.dropout=0.1"],
            ),
        }


def fitting(recipe, out):
    callbacks = [{"class_path": f"{mishaps.__name__}.{name}"} for name in ("Spy", "Mishap")]
    options = [*SHORT, "--save_every_s=0", f"--trainer.callbacks={json.dumps(callbacks)}", f"--out={out}"]
    return ["fit", *recipe[1], *recipe[0], *QUIET, *options]


def evaluating(recipe, trained, out):
    return ["test", str(trained / "last.ckpt"), *recipe[0], *QUIET[1:], f"--out={out}"]


def spied(out, rank):
    return torch.load(out / f"spy{rank}.pt")


def scripted(plan, folder, *options):
    """Python's arguments for running the plan's commands in turn, each with its mishap."""
    plan = [([*arguments, *options], mishap) for arguments, mishap in plan]
    (folder / "plan.json").write_text(json.dumps(plan))
    return ["-m", "tests.reference.mishaps", str(folder / "plan.json")]


def check_ranks_agree_on_weights_but_not_on_data(out):
    first, second = spied(out, 0), spied(out, 1)
    torch.testing.assert_close(first["parameters"], second["parameters"], rtol=0, atol=0)
    assert len(first["seen"]) == len(second["seen"]) == history(out)[-1]["step"]
    assert len(set(first["seen"] + second["seen"])) == 2 * len(first["seen"])  # nor from epoch to epoch


def check_the_step_is_that_of_one_process(out, alone):
    gradients = spied(out, 0)["gradients"], spied(alone, 0)["gradients"]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    losses = ([row["train/loss"] for row in history(run)] for run in (out, alone))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)


def check_the_same_results(*folders):
    metrics = [json.loads((folder / "metrics.json").read_text()) for folder in folders]
    assert all(each == metrics[0] for each in metrics)
    for path in folders[0].glob("*.parquet"):
        tables = [pq.read_table(folder / path.name).to_pandas() for folder in folders]
        assert all(table.equals(tables[0]) for table in tables), path.name


def test_two_devices_train_and_evaluate_as_one_does(recipes, tmp_path):
    plan = [(fitting(recipe, tmp_path / name), "") for name, recipe in recipes.items()]
    plan += [(evaluating(recipes[name], tmp_path / name, tmp_path / f"{name}_two"), "") for name in TASKS]
    plan += [(fitting(recipes["hdml"], tmp_path / "diverged"), "nan 1")]
    log = launch([scripted(plan, tmp_path, "--trainer.devices=2")], tmp_path)

    for name in recipes:
        check_ranks_agree_on_weights_but_not_on_data(tmp_path / name)
    for name in EXACT:
        run(fitting(recipes[name], tmp_path / f"{name}_alone"))
        check_the_step_is_that_of_one_process(tmp_path / name, tmp_path / f"{name}_alone")
    for name in TASKS:
        run(evaluating(recipes[name], tmp_path / name, tmp_path / f"{name}_one"))
        check_the_same_results(tmp_path / f"{name}_one", tmp_path / f"{name}_two", tmp_path / name)
    classes = [spied(tmp_path / "listed", rank)["classes"] for rank in (0, 1)]
    assert any(set(first) != set(second) for first, second in zip(*classes, strict=True))
    assert log.count("refused: Training diverged in epoch 1") == 2


def test_two_torchrun_nodes_train_resume_and_evaluate(recipes, tmp_path):
    plan = [(fitting(recipes[name], tmp_path / name), "") for name in TASKS]
    for mishap in ("crash 4", ""):
        plan += [(fitting(recipes[name], tmp_path / f"{name}_resumed"), mishap) for name in TASKS]
    plan += [plan[0]]  # it is finished by then
    script = scripted(plan, tmp_path, "--trainer.devices=1", "--trainer.num_nodes=2")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    torchrun = "-m", "torch.distributed.run", "--nnodes=2", *address
    launch([[*torchrun, f"--node-rank={node}", *script] for node in (0, 1)], tmp_path)

    for name in TASKS:
        check_ranks_agree_on_weights_but_not_on_data(tmp_path / name)
        assert_same_weights(tmp_path / name, tmp_path / f"{name}_resumed")
        run(evaluating(recipes[name], tmp_path / name, tmp_path / f"{name}_one"))
        check_the_same_results(tmp_path / f"{name}_one", tmp_path / name)


def test_the_plain_command_on_two_devices_speaks_once_and_without_warnings(tmp_path):
    root, out = toy_folder(tmp_path / "toy", false=0), tmp_path / "run"
    options = f"--data.root={root}", f"--out={out}", "--trainer.max_epochs=2", "--trainer.accelerator=cpu"
    log = launch(
        [["-m", "reid_lightning", "fit", "--config=fast", *options, "--trainer.devices=2"]], tmp_path
    )
    assert "warn" not in log.lower() and "site-packages" not in log, log
    for line in ("Results:", *json.loads((out / "run.json").read_text())["notes"]):
        assert log.count(line) == 1, log
    assert len(list(out.glob("wandb/offline-run-*"))) == 1
