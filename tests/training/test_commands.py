import csv
import json
import math
import os
import subprocess
import sys
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from data_modules.errors import InputError
from data_modules.simulator import smoke_data
from reid_lightning import Matcher, checkpoint
from reid_lightning.cli import run
from reid_lightning.models import CT3D, Encoder, Inputs, register, registry
from tests.reference.toys import toy_folder, toy_rows, write_rows
from tests.reference.training import QUIET, documented_example, fit, history, observations, weights


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = toy_folder(tmp_path_factory.mktemp("toy"))
    write_rows(root / "other.parquet", toy_rows(seed=2, scene="o"))
    return root


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    fit("fast", root, out, "--trainer.max_epochs=30")
    return out / "last.ckpt"


@pytest.fixture(scope="module")
def refiner(tmp_path_factory):
    path = tmp_path_factory.mktemp("refiner") / "refiner.ckpt"
    checkpoint.save_network(path, CT3D(16, 16, 1), "refiner")
    return path


def evaluate(model, root, out, *options):
    run(["test", str(model), f"--data.root={root}", f"--out={out}", *QUIET[1:], *options])
    return json.loads((out / "metrics.json").read_text())


def score(model, table, text, folder):
    (folder / "pairs.csv").write_text(text)
    run(
        ["score", str(model), str(table), f"--pairs={folder / 'pairs.csv'}", f"--out={folder / 'scores.csv'}"]
    )
    with (folder / "scores.csv").open() as file:
        return list(csv.DictReader(file))


def test_test_repeats_the_figures_of_fit_and_takes_another_split(trained, root, tmp_path):
    assert evaluate(trained, root, tmp_path / "val") == json.loads(
        (trained.parent / "metrics.json").read_text()
    )
    assert "other/accuracy" in evaluate(trained, root, tmp_path / "other", "--split=other")
    with pytest.raises(InputError, match="different run"):
        evaluate(trained, root, tmp_path / "val", "--split=other")
    with pytest.raises(InputError, match="different run"):
        evaluate(trained, root, trained.parent)


def test_test_notices_new_weights_under_the_old_name(trained, root, tmp_path):
    stored = checkpoint.read(trained)
    checkpoint.write(tmp_path / "a.ckpt", stored)
    evaluate(tmp_path / "a.ckpt", root, tmp_path / "out")
    stored["state_dict"]["network.calibration"][1] = 5
    checkpoint.write(tmp_path / "a.ckpt", stored)
    with pytest.raises(InputError, match="different run"):
        evaluate(tmp_path / "a.ckpt", root, tmp_path / "out")


def test_score_keeps_the_order_and_needs_only_ids_and_inputs(trained, root, tmp_path):
    table = pq.read_table(root / "val.parquet", columns=["observation_id", "x", "y", "z", "intensity"])
    pq.write_table(table.take(np.random.default_rng(0).permutation(len(table))), tmp_path / "bare.parquet")
    pairs = [(50, 3), (0, 1), (69, 69), (3, 50), (0, 1), (7, 20)]
    ids = [(str(1000 + 3 * a), str(1000 + 3 * b)) for a, b in pairs]
    rows = score(
        trained, tmp_path / "bare.parquet", "b,a\n" + "".join(f"{b},{a}\n" for a, b in ids), tmp_path
    )
    assert [(row["a"], row["b"]) for row in rows] == ids and list(rows[0]) == [
        "a",
        "b",
        "logit",
        "probability",
    ]
    matcher = Matcher.load(trained)
    encodings = matcher.encode(observations(root / "val.parquet")[0])
    logits = matcher.score(encodings, encodings)
    for row, pair in zip(rows, pairs, strict=True):
        assert float(row["logit"]) == pytest.approx(logits[pair], abs=1e-4)
        assert float(row["probability"]) == pytest.approx(1 / (1 + math.exp(-logits[pair])), abs=1e-4)
    assert score(trained, tmp_path / "bare.parquet", "a,b\n", tmp_path) == []


def test_score_refuses_bad_input_and_overwrites_only_scores(trained, refiner, root, tmp_path):
    table, good = root / "val.parquet", "a,b\n1000,1003\n"
    pq.write_table(pq.read_table(table, columns=["observation_id", "x", "y", "z"]), tmp_path / "xyz.parquet")
    for arguments, message in [
        ((trained, table, "a,b\n1000,7\n"), "line 2.*no observation 7"),
        ((trained, tmp_path / "xyz.parquet", good), "trained with intensity"),
        ((refiner, table, good), "holds a refiner, not a matcher"),
        ((table, table, good), "cut off"),
    ]:
        with pytest.raises(InputError, match=message):
            score(*arguments, tmp_path)
    for device in ("cuda:99", "gpu"):
        options = (
            f"--pairs={tmp_path / 'pairs.csv'}",
            f"--out={tmp_path / 'scores.csv'}",
            f"--device={device}",
        )
        with pytest.raises(InputError, match="device"):
            run(["score", str(trained), str(table), *options])
    assert not (tmp_path / "scores.csv").exists()
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(InputError, match="something else"):
        score(trained, table, good, tmp_path)


def test_init_from_starts_at_the_checkpoints_weights(trained, root, tmp_path):
    options = f"--init-from={trained}", "--trainer.max_epochs=1", "--model.lr=0", "--seed_everything=1"
    fit("fast", root, tmp_path, *options)
    for name, _ in Matcher.load(trained).network.named_parameters(prefix="network"):
        assert weights(tmp_path)[name].equal(weights(trained.parent)[name])
    assert history(tmp_path)[0]["train/loss"] < history(trained.parent)[0]["train/loss"]


def test_init_from_a_refiner(tmp_path):
    options = "--trainer.max_steps=1", "--data.batch_size=4", "--model.points=8"
    fit("ct3d", smoke_data(), tmp_path / "a", *options)
    tuning = f"--init-from={tmp_path / 'a/last.ckpt'}", "--model.lr=0", "--seed_everything=1"
    fit("ct3d", smoke_data(), tmp_path / "b", *options, *tuning)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"))


def refused(tmp_path, message, preset, root, *options):
    with pytest.raises(InputError, match=message) as caught:
        fit(preset, root, tmp_path / "run", *options)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 600
    assert not (tmp_path / "run").exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_init_from_the_wrong_file(trained, refiner, root, tmp_path):
    (tmp_path / "cut.ckpt").write_bytes(trained.read_bytes()[:5000])
    torch.save({"state_dict": {}}, tmp_path / "foreign.ckpt")
    torch.save({"x": Trap(tmp_path / "ran")}, tmp_path / "code.ckpt")
    for message, preset, path in [
        ("holds a refiner, not a matcher", "fast", refiner),
        ("holds a matcher, not a refiner", "ct3d", trained),
        ("does not fit the model", "pointnet", trained),
        ("There is no checkpoint", "fast", trained.parent),
        ("cut off", "fast", tmp_path / "cut.ckpt"),
        ("not one of our", "fast", tmp_path / "foreign.ckpt"),
        ("more than tensors", "fast", tmp_path / "code.ckpt"),
    ]:
        refused(tmp_path, message, preset, root, f"--init-from={path}")
    assert not (tmp_path / "ran").exists()


def rewrite(split, change):
    def spoil(root):
        rows = pq.read_table(root / f"{split}.parquet").to_pylist()
        write_rows(root / f"{split}.parquet", [change(row) for row in rows])

    return spoil


def without(column):
    return lambda row: {name: value for name, value in row.items() if name != column}


def with_nan(row):
    return row | {"x": [math.nan] * len(row["x"])} if row["observation_id"] >= 1030 else row


BAD_DATA = {
    "no folder": (lambda root: root.rename(root.with_name("moved")), "toy"),
    "no val": (lambda root: (root / "val.parquet").unlink(), "val"),
    "no z": (rewrite("train", without("z")), r"\bz\b"),
    "no track_id": (rewrite("val", without("track_id")), "track_id"),
    "no intensity in val": (rewrite("val", without("intensity")), "intensity"),
    "cut off": (lambda root: os.truncate(root / "train.parquet", 900), "cut off"),
    "NaN": (rewrite("train", with_nan), "1030"),
    "unknown pair": (
        lambda root: (root / "val_pairs.csv").write_text("a,b,same\n1000,7,0\n"),
        "observation 7",
    ),
    "leak": (lambda root: write_rows(root / "val.parquet", toy_rows()), "in both"),
}


@pytest.mark.parametrize("fault", BAD_DATA)
def test_bad_data_is_refused_before_any_folder_is_made(tmp_path, fault):
    spoil, message = BAD_DATA[fault]
    spoil(toy_folder(tmp_path / "toy"))
    refused(tmp_path, message, "fast", tmp_path / "toy")


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("Unknown preset 'fats'. Did you mean 'fast'", "fats"),
        ("There is no file", "mine.yaml"),
        ("Did you mean 'batch_size'", "fast --data.batchsize=4"),
        ("Did you mean '--trainer.max_epochs'", "fast --trainer.max_epoch=4"),
        ("Unknown class 'PointNets'", "fast --model.encoder=PointNets"),
        ("lr.*quick", "fast --model.lr=quick"),
        ("batch size is 0", "fast --data.batch_size=0"),
        ("num_workers", "fast --data.num_workers=-1"),
        ("needs an end", "fast --trainer.max_epochs=-1"),
        ("needs an end", "fast --trainer.max_epochs=0"),
        ("devices", "fast --trainer.devices=0"),
        ("recision", "fast --trainer.precision=12"),
        ("without GPUs", "fast --trainer.devices=2 --trainer.sync_batchnorm=true"),
        ("negative", "fast --model.kl_weight=-1"),
        ("--shapes", "fast --model.shape_weight=1"),
        ("no column image", "resnet18 --model.encoder.pretrained=false"),
        ("HDML needs", "hdml --data.calibration_share=0"),
        ("HDML needs", "hdml --data.calibration_share=0.3 --data.sampler=density"),
        ("--context", "ct3d"),
        ("only refiners", "fast --data=RefinementDataModule"),
        ("only matchers", "ct3d --data=ReIDDataModule"),
        ("cannot run", "concat --model.head.over_channels=16"),
    ],
)
def test_bad_settings_are_refused_before_any_folder_is_made(root, tmp_path, message, arguments):
    preset, *options = arguments.split()
    refused(tmp_path, message, preset, root, *options)


def test_a_default_run_gives_no_warning(root, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(
            [
                "fit",
                "--config=fast",
                f"--data.root={root}",
                f"--out={tmp_path / 'a'}",
                "--trainer.max_epochs=1",
                "--wandb=false",
            ]
        )
        evaluate(tmp_path / "a/last.ckpt", root, tmp_path / "b")
    assert [str(each.message) for each in caught if each.category is not ResourceWarning] == []


def test_the_documented_backbone_trains_and_loads_only_where_it_is_registered(root, tmp_path, monkeypatch):
    module, config = documented_example(tmp_path)
    module = module.rename(tmp_path / "own_net.py")  # other tests in this process may hold the original
    for path in (module, config):
        path.write_text(path.read_text().replace("TinyNet", "OwnNet"))
    monkeypatch.setenv("REID_PLUGINS", str(module))
    assert fit(config, root, tmp_path / "run", "--model.encoder.dim=48")["val/auroc"] > 0.8
    model = tmp_path / "run/last.ckpt"
    expected = score(model, root / "val.parquet", "a,b\n1000,1003\n", tmp_path)

    command = ["score", str(model), str(root / "val.parquet"), "--pairs=pairs.csv", "--out=again.csv"]
    subprocess.run([sys.executable, "-m", "reid_lightning", *command], cwd=tmp_path, check=True)
    assert expected[0]["logit"] in (tmp_path / "again.csv").read_text()

    monkeypatch.delenv("REID_PLUGINS")
    monkeypatch.delitem(registry._CLASSES, "OwnNet")
    with pytest.raises(InputError, match="OwnNet, which is not registered"):
        Matcher.load(model)


class Unregistered(Encoder):
    def __init__(self):
        super().__init__()
        self.inputs, self.dim = Inputs(points=4), 4


@register
class WithOptions(nn.Module):
    def __init__(self, size=3, *, deep=False, **options):
        super().__init__()
        self.options = size, deep, options


def test_a_class_that_no_checkpoint_could_rebuild_is_refused_before_training(root, tmp_path):
    refused(tmp_path, "Decorate it", "fast", root, "--model.encoder=Unregistered")
    assert registry.build(registry.describe(WithOptions(5, sides=[1, 2]))).options == (
        5,
        False,
        {"sides": [1, 2]},
    )
    with pytest.raises(InputError, match="argument where"):
        registry.describe(WithOptions(where=tmp_path))


def test_an_entry_point_registers_its_class(tmp_path, monkeypatch):
    (tmp_path / "offered.py").write_text("from torch import nn\nclass Offered(nn.Identity): pass\n")
    (info := tmp_path / "offered-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: offered\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{registry.ENTRY_POINT_GROUP}]\nany = offered:Offered\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._load_entry_points.cache_clear()
    assert type(registry.build({"class": "Offered", "arguments": {}})).__name__ == "Offered"


@pytest.mark.parametrize("option", ["--help", "--model.help=HDMLTask", "--data.help=ReIDDataModule"])
def test_help_needs_no_preset(option, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(["fit", option])
    assert "usage" in capsys.readouterr().out
