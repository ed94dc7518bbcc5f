import numpy as np
import pytest
import torch

from data_modules.simulator import smoke_data
from reid_lightning import Matcher
from tests.reference.toys import toy_rows, write_rows
from tests.reference.training import fit, history, ready

NAMES = ("triplet", "class", "false_positive", "kl", "shape")
ALL = [f"--model.{name}_weight=1" for name in NAMES]


def gradients_are_finite(task, losses):
    task.zero_grad()
    sum(losses.values()).backward()
    return all(value.grad.isfinite().all() for value in task.parameters())  # DDP needs each to exist


@pytest.mark.parametrize("name", NAMES)
def test_each_loss_alone_trains_the_encoder(name):
    task, batches = ready("fast", smoke_data(), f"--model.{name}_weight=1", "--data.batch_size=6")
    optimiser, batch, found = torch.optim.Adam(task.network.encoder.parameters(), 1e-3), batches[0], []
    for _ in range(10):
        optimiser.zero_grad()
        found.append(task.losses(batch)[name])
        found[-1].backward()
        optimiser.step()
    assert found[-1] < found[0]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_run_weighs_and_logs_them_and_saves_a_plain_matcher(tmp_path, precision):
    weights = dict(zip(NAMES, (0.5, 0.25, 2, 3, 0.1), strict=True))
    options = [f"--model.{name}_weight={weight}" for name, weight in weights.items()]
    options += ["--model.encoder.points=32", "--trainer.max_steps=2", f"--trainer.precision={precision}"]
    options += ["--data.batch_size=4", "--data.evaluation_pairs=8", "--data.gallery_identities=0"]
    fit("point_transformer", smoke_data(), tmp_path, *options)
    row = history(tmp_path)[0]
    parts = [weight * row[f"train/{name}"] for name, weight in (weights | {"match": 1}).items()]
    assert row["train/loss"] == pytest.approx(sum(parts), rel=1e-4)
    Matcher.load(tmp_path / "last.ckpt")


@pytest.mark.parametrize(
    "unlucky", ["no positives", "no negatives", "no shapes", "one object", "equal crops"]
)
def test_unlucky_batches(unlucky):
    task, batches = ready("fast", smoke_data(), *ALL, "--data.sampler=density", "--data.batch_size=3")
    batch = batches[0]
    changes = {
        "no positives": {"same": torch.zeros_like(batch.same)},
        "no negatives": {"same": torch.ones_like(batch.same)},
        "no shapes": {"has_shape": torch.zeros_like(batch.has_shape)},
        "one object": {"same": torch.ones_like(batch.same), "group": torch.zeros_like(batch.group)},
        "equal crops": {"crops": batch.crops.select(torch.zeros_like(batch.own))},
    }
    losses = task.losses(batch._replace(**changes[unlucky]))
    assert set(losses) == {"match", "contrastive", *NAMES} and gradients_are_finite(task, losses)
    silent = {"no positives": "triplet", "one object": "triplet", "no shapes": "shape"}
    assert unlucky not in silent or losses[silent[unlucky]] == 0


@pytest.mark.parametrize("sampler", ["density", "in_batch"])
def test_two_identities_of_different_classes_still_train(tmp_path, sampler):
    write_rows(tmp_path / "train.parquet", toy_rows(2, false=0))
    write_rows(tmp_path / "val.parquet", toy_rows(4, scene="v", seed=1))
    fit("fast", tmp_path, tmp_path / "run", *ALL[:-1], f"--data.sampler={sampler}", "--trainer.max_epochs=8")
    assert np.isfinite([row["train/loss"] for row in history(tmp_path / "run")]).all()
