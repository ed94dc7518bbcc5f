"""What a Lightning user expects of every task and DataModule. Each check runs on one process and on two."""

import csv
import json
import sys
import traceback
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_modules import Augmentation, RefinementDataModule, ReIDDataModule, open_table
from data_modules.geometry import iou_3d, transform_points, yaw_pose
from reid_lightning import Matcher
from reid_lightning.models import FastEncoder, SymmetricMLP
from reid_lightning.refiner import BoxRefiner
from reid_lightning.tasks import HDMLTask, MatchingTask, RefinementTask
from tests.reference.ct3d import cuboid_rows
from tests.reference.toys import toy_rows, write_rows

TASK_NAMES = ("matching", "hdml", "refiner")
LR = 1e-3
CHECKS = {}


def write_data(data_directory):
    """For matchers and for refiners: 16 identities or 32 boxes to train on, and 600 items to evaluate."""
    write_rows(data_directory / "boxes/train.parquet", cuboid_rows("seen", 32, points=12))
    write_rows(data_directory / "boxes/val.parquet", cuboid_rows("unseen", 600, points=12, seed=1))
    write_rows(data_directory / "pairs/train.parquet", toy_rows(21))
    write_rows(data_directory / "pairs/val.parquet", rows := toy_rows(30, seed=1, scene="v"))
    ids, lines = np.reshape([row["observation_id"] for row in rows[:150]], (30, 5)), ["a,b,same"]
    for identity, (first, second) in product(range(30), combinations(range(5), 2)):
        lines.append(f"{ids[identity, first]},{ids[identity, second]},1")
        lines.append(f"{ids[identity, first]},{ids[identity - 2, second]},0")
    (data_directory / "pairs/val_pairs.csv").write_text("\n".join(lines))
    return data_directory


@dataclass
class Case:
    task_name: str
    data_directory: Path
    directory: Path
    devices: int = 1
    accelerator: str = "cpu"

    @property
    def is_refiner(self):
        return self.task_name == "refiner"

    @property
    def root(self):
        return self.data_directory / ("boxes" if self.is_refiner else "pairs")

    @property
    def metric_name(self):
        return "val/iou_after" if self.is_refiner else "val/accuracy"

    def create_task(self, points=24):
        seed_everything(0, verbose=False)
        if self.is_refiner:
            return RefinementTask(points, dim=16, layers=1, dropout=0, lr=LR)
        encoder = FastEncoder(points, points, width=8, hidden=16, dim=8)
        if self.task_name == "hdml":
            return HDMLTask(encoder, embedding=8, lr=LR)
        return MatchingTask(encoder, SymmetricMLP, class_weight=0.1, lr=LR)

    def create_data(self, **options):
        """Four batches an epoch, and at least three to evaluate on."""
        if self.is_refiner:
            return RefinementDataModule(self.root, batch_size=8, seed=3, **options)
        options = {"sampler": "in_batch", "calibration_share": 0.25, "gallery_identities": 3} | options
        augmentation = Augmentation(scale=0.1, fade=0.5)
        return ReIDDataModule(self.root, batch_size=4, seed=3, augmentation=augmentation, **options)

    def create_trainer(self, **options):
        defaults = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        defaults |= {"enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 1}
        defaults |= {"accelerator": self.accelerator, "devices": self.devices}
        defaults |= {"default_root_dir": self.directory}
        return Trainer(**defaults | options)

    def fit(self, data=None, **options):
        """The task and the path of its last checkpoint."""
        task, trainer = self.create_task(), self.create_trainer(**{"limit_val_batches": 0} | options)
        trainer.fit(task, data or self.create_data())
        trainer.save_checkpoint(path := self.directory / "fitted.ckpt")
        return task, path

    def predict(self, task, data=None, **options):
        """The predictions of all ranks, as one array per column."""
        batches = self.create_trainer(**options).predict(task, data or self.create_data())
        if self.devices > 1:
            torch.distributed.all_gather_object(by_rank := [None] * self.devices, batches)
            batches = [batch for each in by_rank for batch in each]
        return {name: torch.cat([batch[name] for batch in batches]).numpy() for name in batches[0]}

    def compute_metric(self, predictions):
        """`metric_name` by a plain loop over predictions and the data's own labels."""
        if self.is_refiner:
            table = open_table(self.root / "val.parquet")
            truth = table.numbers("true_box")[np.searchsorted(table.ids, predictions["observation_id"])]
            return np.mean([iou_3d([a], [b])[0, 0] for a, b in zip(predictions["box"], truth, strict=True)])
        logits = dict(
            zip(zip(predictions["a"], predictions["b"], strict=True), predictions["logit"], strict=True)
        )
        with (self.root / "val_pairs.csv").open() as file:
            pairs = [((int(row["a"]), int(row["b"])), row["same"] == "1") for row in csv.DictReader(file)]
        return np.mean([(logits[pair] > 0) == same for pair, same in pairs if pair in logits])


class StepRecorder(Callback):
    def __init__(self):
        self.lrs, self.batches = [], []

    def on_train_batch_start(self, trainer, task, batch, _):
        self.lrs.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.batches.append(float(getattr(batch, "crops", batch).points.sum()))


def register_check(function):
    CHECKS[function.__name__.removeprefix("check_")] = function
    return function


def assert_calibrated(matcher, data):
    held_out = data.get_training_set().calibration
    pairs = held_out.lists[""]
    probabilities = torch.from_numpy(matcher.score_rows(held_out.table, pairs.rows)).sigmoid()
    assert matcher.network.calibration.tolist() != [1, 0]
    assert probabilities.mean() == pytest.approx(pairs.same.mean(), abs=1e-3)  # a logistic fit's property


def assert_equal_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@register_check
def check_metrics_cover_exactly_the_evaluated_items(case):
    task, _ = case.fit()
    counts = []
    for limit in (1, 1.0):
        limits = {f"limit_{stage}_batches": limit for stage in ("val", "test", "predict")}
        predictions = case.predict(task, **limits)
        expected = pytest.approx(case.compute_metric(predictions), abs=1e-5)
        trainer = case.create_trainer(**limits)
        for evaluate in (trainer.validate, trainer.test):
            assert evaluate(task, case.create_data(), verbose=False)[0][case.metric_name] == expected
        if trainer.is_global_zero:
            assert task.save_results(case.directory / f"results{limit}")[case.metric_name] == expected
        counts.append(len(next(iter(predictions.values()))))
    assert counts[0] < counts[1] == 600


@register_check
def check_predictions_are_those_of_the_deployed_model(case):
    task, path = case.fit()
    predictions, table = case.predict(task), open_table(case.root / "val.parquet")
    if case.is_refiner:
        assert sorted(predictions["observation_id"]) == table.ids.tolist()
        for row in (0, 599):
            box, refined = table.numbers("box")[row], predictions["box"][predictions["observation_id"] == row]
            scan = transform_points(yaw_pose(box[:3], box[6]), np.array(table.clouds["context"][row], float))
            np.testing.assert_allclose(refined, BoxRefiner.load(path).refine(scan, [box])[0], atol=1e-3)
        return
    rows = np.searchsorted(table.ids, np.stack([predictions["a"], predictions["b"]], 1))
    matcher = Matcher.load(path)
    encodings = matcher.encode_rows(table, np.arange(len(table)))
    np.testing.assert_allclose(
        predictions["logit"], matcher.score_pairs(encodings, encodings, rows), atol=1e-4
    )


@register_check
def check_a_shared_data_module_serves_each_model(case):
    shared = case.create_data()
    case.fit(shared)
    tasks, metrics = [], []
    for data in (shared, case.create_data()):
        tasks.append(task := case.create_task(points=12))
        trainer = case.create_trainer()
        trainer.fit(task, data)
        metrics.append(trainer.test(task, data, verbose=False))
    assert_equal_weights(*tasks)
    assert metrics[0] == metrics[1]


@register_check
def check_loaders_work_without_their_data_module(case):
    expected_task, _ = case.fit(max_epochs=2)
    expected = case.create_trainer().validate(expected_task, case.create_data(), verbose=False)
    task, data = case.create_task(), case.create_data()
    case.create_trainer(max_epochs=2).fit(task, data.train_dataloader(), data.val_dataloader())
    assert_equal_weights(task, expected_task)
    assert case.create_trainer().validate(task, data.val_dataloader(), verbose=False) == expected
    both = case.create_trainer().test(task, [data.val_dataloader(), data.test_dataloader()], verbose=False)
    for index in (0, 1):
        assert both[index][f"{case.metric_name}/dataloader_idx_{index}"] == expected[0][case.metric_name]


@register_check
def check_a_checkpoint_rebuilds_the_task_and_the_data_module(case):
    data = case.create_data(**{"jitter": 0.5} if case.is_refiner else {"intensity": False})
    task, path = case.fit(data)
    loaded, loaded_data = type(task).load_from_checkpoint(path), type(data).load_from_checkpoint(path)
    assert_equal_weights(loaded, task)
    assert loaded.hparams == task.hparams and task.hparams.lr == LR
    assert type(task)(**task.hparams).hparams == task.hparams
    assert type(task).load_from_checkpoint(path, lr=0.5).lr == 0.5
    assert loaded_data.hparams == data.hparams and loaded_data.batch_size == data.batch_size
    assert type(data).load_from_checkpoint(path, batch_size=6).batch_size == 6

    expected = case.create_trainer().test(task, data, verbose=False)
    assert case.create_trainer().test(loaded, loaded_data, verbose=False) == expected
    assert case.create_trainer().test(case.create_task(), case.create_data(), path, False) == expected
    (fresh := case.create_task()).load_state_dict(torch.load(path)["state_dict"])
    assert case.create_trainer().test(fresh, case.create_data(), verbose=False) == expected


@register_check
def check_a_longer_run_continues_on_its_own_schedule(case):
    whole, resumed = StepRecorder(), StepRecorder()
    case.fit(max_epochs=5, callbacks=[whole])
    _, path = case.fit(max_epochs=3)
    trainer = case.create_trainer(max_epochs=5, limit_val_batches=0, callbacks=[resumed])
    trainer.fit(case.create_task(), case.create_data(), ckpt_path=path)
    assert len(whole.lrs) == 20 and max(whole.lrs) == pytest.approx(10 * LR)
    assert (resumed.lrs, resumed.batches) == (whole.lrs[12:], whole.batches[12:])


@register_check
def check_a_checkpoint_within_an_epoch_resumes_exactly(case):
    saver = ModelCheckpoint(case.directory, "{step}", every_n_train_steps=6, save_top_k=-1)
    whole, _ = case.fit(max_epochs=3, callbacks=[saver], enable_checkpointing=True)
    trainer, task = case.create_trainer(max_epochs=3, limit_val_batches=0), case.create_task()
    trainer.fit(task, case.create_data(), ckpt_path=case.directory / "step=6.ckpt")
    assert_equal_weights(task, whole)


@register_check
def check_every_checkpoint_is_ready_to_deploy_without_validation(case):
    for name, callbacks in (("plain", []), ("averaged", [EMAWeightAveraging(decay=0.5)])):
        saver = ModelCheckpoint(case.directory, name, every_n_train_steps=3, save_top_k=-1)
        data = case.create_data(**{} if case.is_refiner else {"intensity": False})
        task, last = case.fit(data, callbacks=[saver, *callbacks], enable_checkpointing=True)
        loaded = type(task).load_from_checkpoint(last)
        assert loaded.input_spec == task.input_spec
        torch.testing.assert_close(loaded.network.state_dict(), task.network.state_dict(), rtol=0, atol=1e-3)
        for path in () if case.is_refiner else (case.directory / f"{name}.ckpt", last):
            assert_calibrated(Matcher.load(path), data)


@register_check
def check_the_debugging_flags(case):
    trainer, task = case.create_trainer(fast_dev_run=True), case.create_task()
    trainer.fit(task, case.create_data())
    assert (
        trainer.global_step == 1
        and case.metric_name in trainer.test(task, case.create_data(), verbose=False)[0]
    )
    recorder = StepRecorder()
    trainer = case.create_trainer(
        overfit_batches=2, max_epochs=3, callbacks=[recorder], num_sanity_val_steps=2
    )
    trainer.fit(case.create_task(), case.create_data())
    assert recorder.batches == recorder.batches[:2] * 3 and recorder.batches[0] != recorder.batches[1]
    assert case.metric_name in trainer.callback_metrics


@register_check
def check_the_loggers_and_the_best_checkpoint(case):
    loggers = [CSVLogger(case.directory, "csv", 0), TensorBoardLogger(case.directory, "board", 0)]
    saver = ModelCheckpoint(monitor=case.metric_name, mode="max")
    task, data = case.create_task(), case.create_data()
    options = {"callbacks": [saver], "enable_checkpointing": True, "log_every_n_steps": 1}
    trainer = case.create_trainer(max_epochs=3, logger=loggers, **options)
    trainer.fit(task, data)
    trainer.strategy.barrier()
    with (case.directory / "csv/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    events = EventAccumulator(str(case.directory / "board/version_0")).Reload()
    for name in ("train/loss", case.metric_name):
        values = [float(row[name]) for row in rows if row[name]]
        assert len(values) == 3 and [event.value for event in events.Scalars(name)] == pytest.approx(values)
    assert "batch_size: " in (case.directory / "csv/version_0/hparams.yaml").read_text()
    trainer.strategy.barrier()
    best = trainer.validate(task, data, "best", verbose=False)[0][case.metric_name]
    assert best == pytest.approx(max(values))


def main(data_directory, directory):
    """Run every check on two processes. A failure ends the launch, since ranks would then be out of step."""
    passed = []
    for task_name in TASK_NAMES:
        for check_name, check in CHECKS.items():
            (case_directory := directory / task_name / check_name).mkdir(parents=True, exist_ok=True)
            try:
                check(Case(task_name, data_directory, case_directory, devices=2))
            except Exception:
                traceback.print_exc()
                raise SystemExit(f"{task_name} failed {check_name}") from None
            torch.distributed.barrier()
            passed.append(f"{task_name} {check_name}")
            if torch.distributed.get_rank() == 0:
                (directory / "passed.json").write_text(json.dumps(passed))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
