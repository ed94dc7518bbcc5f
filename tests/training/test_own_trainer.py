"""Lightning's other features, from a user's own script and from `reid fit`."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from lightning import LightningDataModule
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn

from data_modules import ReIDDataModule
from data_modules.errors import InputError
from reid_lightning import Matcher, checkpoint, run_folder
from reid_lightning.cli import run
from reid_lightning.models import FastEncoder, ImageEncoder, Network, PointNet, SymmetricMLP
from reid_lightning.tasks import HDMLTask, MatchingTask
from reid_lightning.training.lightning_cli import LightningCLI
from tests.reference.contract import (
    LR,
    TASK_NAMES,
    Case,
    StepRecorder,
    assert_calibrated,
    assert_equal_weights,
    write_data,
)
from tests.reference.toys import crops_of, toy_folder
from tests.reference.training import fit, history


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("own_trainer"))


@pytest.fixture
def case(data_directory, tmp_path):
    return Case("matching", data_directory, tmp_path)


@pytest.mark.parametrize("way", ["tuner", "assigned", "callback"])
def test_the_range_tests_suggestion_becomes_the_peak(case, way):
    task, data, recorder = case.create_task(), case.create_data(), StepRecorder()
    finder = LearningRateFinder(1e-4, 1e3, num_training_steps=24)
    trainer = case.create_trainer(max_epochs=5, callbacks=[recorder, *[finder] * (way == "callback")])
    if way != "callback":
        result = Tuner(trainer).lr_find(
            task, data, None, None, None, "fit", 1e-4, 1e3, 24, update_attr=way == "tuner"
        )
    if way == "assigned":
        task.hparams.lr = result.suggestion()
    trainer.fit(task, data)
    suggestion = (finder.optimal_lr if way == "callback" else result).suggestion()
    assert len(recorder.lrs) == 20 and max(recorder.lrs) == pytest.approx(suggestion)
    trainer.save_checkpoint(case.directory / "tuned.ckpt")
    assert MatchingTask.load_from_checkpoint(case.directory / "tuned.ckpt").lr == pytest.approx(
        suggestion / 10
    )


def test_the_batch_size_finder_sets_the_data_modules_batch_size(case):
    task, data, trainer = case.create_task(), case.create_data(), case.create_trainer(limit_val_batches=0)
    batch_size = Tuner(trainer).scale_batch_size(task, data, steps_per_trial=1, max_trials=2)
    trainer.fit(task, data)
    assert data.batch_size == batch_size and trainer.global_step == -(-16 // batch_size)


def test_a_run_that_only_the_clock_ends_keeps_its_starting_rate(case):
    case.fit(max_epochs=None, max_time={"seconds": 0.3}, min_steps=6, callbacks=[recorder := StepRecorder()])
    assert len(recorder.lrs) >= 6 and recorder.lrs == pytest.approx([LR] * len(recorder.lrs))


def test_a_resumed_run_with_shorter_epochs_still_follows_its_schedule(case):
    _, path = case.fit(max_epochs=3)
    whole, resumed = StepRecorder(), StepRecorder()
    case.create_trainer(max_epochs=5, limit_train_batches=2, callbacks=[whole]).fit(
        case.create_task(), case.create_data()
    )
    trainer = case.create_trainer(max_epochs=5, limit_train_batches=2, callbacks=[resumed])
    trainer.fit(case.create_task(), case.create_data(), ckpt_path=path)
    assert resumed.lrs[0] > LR and resumed.lrs[-1] < resumed.lrs[0] and len(resumed.lrs) == 4


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_other_precisions_agree_with_float32(task_name, data_directory, tmp_path):
    case, metrics = Case(task_name, data_directory, tmp_path), []
    for precision in ("32-true", "64-true", "bf16-true"):
        task, trainer = case.create_task(), case.create_trainer(precision=precision, max_steps=1)
        trainer.fit(task, case.create_data())
        trainer.test(task, case.create_data(), verbose=False)
        metrics.append(task.save_results(tmp_path / precision)[case.metric_name])
    assert metrics == pytest.approx([metrics[0]] * 3, abs=0.1)


def test_one_data_module_serves_a_point_model_and_an_image_model(tmp_path):
    root, case = toy_folder(tmp_path / "data", images=True), Case("matching", tmp_path, tmp_path)
    data = ReIDDataModule(root, batch_size=6, evaluation_pairs=8, num_workers=1)
    loader, earlier_children = data.val_dataloader(), set(multiprocessing.active_children())
    for encoder in (FastEncoder(16), ImageEncoder("test_resnet", pretrained=False, image_px=16)):
        task = MatchingTask(encoder, SymmetricMLP)
        case.create_trainer().fit(task, data)
        assert set(multiprocessing.active_children()) <= earlier_children
        predictions = case.create_trainer().predict(task, loader)[0]
        rows = np.searchsorted(data.evaluation.table.ids, np.stack([predictions["a"], predictions["b"]], 1))
        expected = Matcher(task.network).score_rows(data.evaluation.table, rows)
        np.testing.assert_allclose(predictions["logit"], expected, atol=1e-5)


def test_a_users_data_module_may_wrap_ours(case):
    class Wrapper(LightningDataModule):
        def __init__(self):
            super().__init__()
            self.inner = case.create_data()

        def train_dataloader(self):
            return self.inner.train_dataloader()

        def val_dataloader(self):
            return self.inner.val_dataloader()

    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1}
    (task, _), (expected_task, _) = case.fit(Wrapper(), **options), case.fit(max_epochs=2)
    assert_equal_weights(task, expected_task)
    metrics = [
        case.create_trainer().validate(task, data, verbose=False) for data in (Wrapper(), case.create_data())
    ]
    assert metrics[0] == metrics[1]


@pytest.mark.parametrize("task_name", ["matching", "refiner"])
def test_batches_that_were_loaded_for_another_model_are_rejected(task_name, data_directory, tmp_path):
    case = Case(task_name, data_directory, tmp_path)
    task, data = case.create_task(), case.create_data()
    with pytest.raises(InputError, match="no wrapper"):
        case.create_trainer().fit(task, iter(data.train_dataloader()))
    with pytest.raises(InputError, match="set_input_spec"):
        case.create_trainer().validate(task, iter(data.val_dataloader()))
    data.set_input_spec(task.input_spec)
    assert (
        case.metric_name
        in case.create_trainer().validate(task, iter(data.val_dataloader()), verbose=False)[0]
    )


def test_fine_tuning_without_held_out_identities_drops_the_earlier_calibration(case):
    task, _ = case.fit()
    assert task.network.calibration.tolist() != [1, 0]
    case.create_trainer().fit(task, case.create_data(calibration_share=0))
    assert task.network.calibration.tolist() == [1, 0]


def test_hdml_trains_under_stochastic_weight_averaging(data_directory, tmp_path):
    case = Case("hdml", data_directory, tmp_path)
    _, path = case.fit(data := case.create_data(), max_epochs=3, callbacks=[StochasticWeightAveraging(LR, 2)])
    assert_calibrated(Matcher.load(path), data)


def test_a_used_loader_can_be_sent_to_a_spawned_process(case):
    expected = next(iter(loader := case.create_data().val_dataloader())).ids
    assert next(iter(pickle.loads(ForkingPickler.dumps(loader)))).ids.equal(expected)


def test_a_users_own_cli_trains_and_saves_its_config(case, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    options = ["--model.encoder=FastEncoder", "--model.head=SymmetricMLP", f"--data.root={case.root}"]
    options += ["--trainer.max_epochs=1", f"--trainer.default_root_dir={case.directory}"]
    LightningCLI(MatchingTask, ReIDDataModule, args=["fit", *options, "--data.batch_size=7"])
    (path,) = case.directory.rglob("*.ckpt")
    assert (
        ReIDDataModule.load_from_checkpoint(path).batch_size == 7 and Matcher.load(path).inputs.points == 256
    )
    (config,) = case.directory.rglob("config.yaml")
    cli = LightningCLI(
        MatchingTask, ReIDDataModule, args=["test", f"--config={config}", f"--ckpt_path={path}"]
    )
    assert cli.datamodule.batch_size == 7
    assert_equal_weights(cli.model, MatchingTask.load_from_checkpoint(path))


class SubclassDataModule(ReIDDataModule):
    def __init__(self, directory, size=4):
        super().__init__(directory, batch_size=size)


def test_a_data_module_subclass_with_its_own_arguments_is_rebuilt(case):
    _, path = case.fit(SubclassDataModule(case.root, 5))
    assert SubclassDataModule.load_from_checkpoint(path).batch_size == 5


class SubclassTask(MatchingTask):
    def __init__(self, encoder, head, note_path: Path, **kwargs):
        super().__init__(encoder, head, **kwargs)
        self.save_hyperparameters()


@pytest.mark.filterwarnings("ignore:Attribute 'encoder' is an instance")
def test_a_subclass_that_saves_its_own_hyperparameters_still_loads_safely(case):
    task, trainer = (
        SubclassTask(FastEncoder(16), SymmetricMLP, Path("notes")),
        case.create_trainer(max_steps=1),
    )
    trainer.fit(task, case.create_data())
    trainer.save_checkpoint(path := case.directory / "own.ckpt")
    assert SubclassTask.load_from_checkpoint(path).hparams.note_path == "notes"
    assert Matcher.load(path).inputs.points == 16


class CodeOnUnpickling:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code_from_the_checkpoint(case, monkeypatch):
    stored, marker = checkpoint.read(case.fit()[1]), case.directory / "ran"
    (case.directory / "planted_encoder.py").write_text(
        f"import os\nos.mkdir({str(marker)!r})\nclass Encoder: ..."
    )
    monkeypatch.syspath_prepend(case.directory)
    imported = {"class_path": "planted_encoder.Encoder"}
    for arguments in (
        {"lr": CodeOnUnpickling(marker)},
        {
            "encoder": imported,
            "augmentation": imported,
            "_instantiator": "lightning.pytorch.cli.instantiate_module",
        },
        {"encoder": {"class": "FastEncoder", "arguments": {"width": 3000}}},
    ):
        changed = {
            key: stored[key] | arguments for key in ("hyper_parameters", "datamodule_hyper_parameters")
        }
        torch.save(stored | changed, path := case.directory / "foreign.ckpt")
        for cls in (MatchingTask, ReIDDataModule):
            with pytest.raises(InputError):
                cls.load_from_checkpoint(path)
    assert not marker.exists()


def test_loading_with_another_class_names_the_cause(case):
    with pytest.raises(InputError, match="does not fit HDMLTask"):
        HDMLTask.load_from_checkpoint(case.fit()[1])


def test_a_network_saved_alone_loads_as_a_task(tmp_path):
    checkpoint.save_network(tmp_path / "bare.ckpt", network := Network(PointNet(16), SymmetricMLP(64)))
    assert_equal_weights(MatchingTask.load_from_checkpoint(tmp_path / "bare.ckpt").network, network)


def test_lightnings_batch_norm_conversion_keeps_the_outputs():
    encoder, crops = PointNet(16), crops_of(torch.randn(4, 16, 3))
    expected = encoder(crops).tokens
    torch.testing.assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(encoder)(crops).tokens, expected)


def test_the_documented_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/lightning.md").read_text()
    monkeypatch.chdir(toy_folder(tmp_path / "data").parent)
    exec(page.split("```python")[1].split("```")[0], variables := {})
    assert (
        variables["trainer"].test(variables["task"], variables["data"])[0]["val/auroc"] > 0.7
        and len(variables["logits"]) > 100
    )


SCRIPT = """
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from reid_lightning.training.lightning_cli import LightningCLI
from tests.reference.contract import Case

print("started")
case = Case("hdml", Path(sys.argv[1]), Path(sys.argv[2]))
task, data = case.create_task(), case.create_data(intensity=False, num_workers=1)
case.create_trainer(devices=2, strategy="ddp_fork").fit(task, data)
print(task.network.inputs.intensity, list(task.helpers), task.network.calibration.tolist() != [1, 0])
"""


def test_an_unguarded_script_runs_once_and_gets_its_task_back_from_forked_ranks(case):
    (script := case.directory / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, case.data_directory, case.directory]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    lines = [line for line in result.stdout.splitlines() if not line.startswith("[Gloo]")]
    assert lines == ["started", "False ['generator', 'classifier'] True"], result.stderr


@pytest.mark.parametrize(
    ("option", "step_count", "pair_count"),
    [
        ("fast_dev_run=true", 1, 192),
        ("overfit_batches=1", 2, 600),
        ("limit_val_batches=1", 12, 600),
        ("limit_test_batches=0.5", 12, 384),
        ("limit_test_batches=0", 12, 0),
        ("limit_train_batches=0", 0, 600),
    ],
)
def test_reid_fit_takes_the_debugging_flags(case, option, step_count, pair_count):
    options = "--data.batch_size=4", "--trainer.max_epochs=2", "--trainer.check_val_every_n_epoch=1"
    fit("fast_small", case.root, out := case.directory / "run", *options, f"--trainer.{option}")
    facts = run_folder.read_facts(out)
    assert facts["steps"] == step_count and Matcher.load(out / "last.ckpt")
    assert any("batches to evaluate on" in note for note in facts["notes"]) == (pair_count < 600)
    if pair_count:
        assert pq.read_metadata(out / "predictions.parquet").num_rows == pair_count
    run(["report", str(out)])


def test_a_model_checkpoint_in_a_yaml_file_keeps_the_best_epoch(case):
    saver = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/accuracy", "mode": "max"}}
    config = {"base": "fast_small", "trainer": {"max_epochs": 4, "callbacks": [saver]}}
    (path := case.directory / "best.yaml").write_text(json.dumps(config))
    fit(path, case.root, out := case.directory / "run")
    (best,) = out.glob("checkpoints/*.ckpt")
    run(["test", str(best), f"--data.root={case.root}", f"--out={case.directory / 'best'}"])
    accuracy = json.loads((case.directory / "best/metrics.json").read_text())["val/accuracy"]
    assert accuracy == pytest.approx(max(row["val/accuracy"] for row in history(out)))
    assert best.name in run_folder.read_facts(out)["notes"][-1]


def test_a_successful_command_prints_only_its_own_lines(case):
    options = f"--data.root={case.root}", f"--out={case.directory / 'run'}", "--trainer.max_epochs=1"
    command = [sys.executable, "-m", "reid_lightning", "fit", "--config=fast_small", "--data.num_workers=1"]
    result = subprocess.run(
        [*command, *options], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    notes = run_folder.read_facts(case.directory / "run")["notes"]
    lines = [line for line in result.stderr.splitlines() if line and line not in notes]
    assert all(line.startswith(("Training:", "Evaluating:")) for line in lines), result.stderr
