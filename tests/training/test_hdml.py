import math

import numpy as np
import pytest
import torch
from torch import nn

from reid_lightning import Matcher, checkpoint
from reid_lightning.losses import tuples
from reid_lightning.tasks.hdml import _frozen
from reid_lightning.training import runs
from reid_lightning.training.settings import FitSettings
from tests.reference.toys import toy_folder
from tests.reference.training import QUIET, fit, history, observations, ready

FORMS = ["triplet", "n_pair"]
SMALL = ["--data.calibration_share=0.25", "--data.batch_size=8", "--data.views=2"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return toy_folder(tmp_path_factory.mktemp("toy"), identities=16, images=True)


def set_factors(task, hardness, real_weight):
    task.block_means.fill_(1)
    task.scales.copy_(-torch.tensor([hardness, real_weight]).clamp(min=1e-40).log())


def gradients(task, loss):
    named = dict(task.named_parameters())
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
    return {name: value for name, value in zip(named, found, strict=True) if value is not None}


def parts_reached(task, loss):
    return {name.split(".")[1] for name, value in gradients(task, loss).items() if value.any()}


def random_tuples():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in ((20, 3), (20, 3), (20, 5, 3))]


def test_an_easy_negative_moves_along_its_segment():
    pulled = tuples.pull_negatives(
        torch.zeros(1, 2), torch.tensor([[0.0, 1]]), torch.tensor([[[3.0, 0]]]), 0.5
    )
    assert pulled.flatten().tolist() == pytest.approx([2, 0])
    anchors, positives, negatives = random_tuples()
    pulled = tuples.pull_negatives(anchors, positives, negatives, 0.3)
    for i, k in np.ndindex(20, 5):
        near, far = math.dist(anchors[i], positives[i]), math.dist(anchors[i], negatives[i, k])
        wanted = 0.3 * far + 0.7 * near if far > near else far  # a hard one stays
        assert math.dist(anchors[i], pulled[i, k]) == pytest.approx(wanted, abs=1e-5)
        assert math.dist(negatives[i, k], pulled[i, k]) == pytest.approx(far - wanted, abs=1e-5)


def test_the_ends_of_the_hardness_scale():
    anchors, positives, negatives = random_tuples()
    torch.testing.assert_close(tuples.pull_negatives(anchors, positives, negatives, 1.0), negatives)
    hardest = tuples.pull_negatives(anchors, positives, negatives + 50, 0.0)
    assert tuples.triplet(anchors, positives, hardest) == pytest.approx(tuples.TRIPLET_MARGIN, abs=1e-4)


def test_tuple_losses_against_loops():
    anchors, positives, negatives = random_tuples()
    hinges, softmaxes = [], []
    for anchor, positive, own in zip(anchors, positives, negatives, strict=True):
        near, far = math.dist(anchor, positive), [math.dist(anchor, negative) for negative in own]
        hinges += [max(0, near**2 - each**2 + 1) for each in far]
        softmaxes.append(math.log(1 + sum(math.exp(near - each) for each in far)))
    assert tuples.triplet(anchors, positives, negatives) == pytest.approx(np.mean(hinges))
    assert tuples.n_pair(anchors, positives, negatives) == pytest.approx(np.mean(softmaxes))


def test_factors_rise_with_their_loss():
    factors = tuples.loss_factor(torch.tensor(7.0), torch.tensor([0, 7, 70, math.inf]))
    assert factors.tolist() == pytest.approx([0, 1 / math.e, math.exp(-0.1), 1])
    assert tuples.loss_factor(torch.tensor(0.0), torch.tensor(0.0)) == 1


def test_n_pair_pulls_toward_each_anchor_and_keeps_the_diagonal():
    anchors, positives, _ = random_tuples()
    positives = anchors + 0.01 * positives
    pulled = tuples.pull_negatives(anchors, positives, positives.expand(20, 20, 3), 0.5)
    torch.testing.assert_close(pulled.diagonal().T, positives)
    assert not torch.allclose(pulled[0, 2], pulled[1, 2], atol=0.01)


@pytest.mark.parametrize("loss", [tuples.triplet, tuples.n_pair])
def test_duplicates_give_finite_gradients(loss):
    same = torch.ones(4, 3, requires_grad=True)
    value = loss(same, same, tuples.pull_negatives(same, same, same[:, None], 0.5))
    assert value.isfinite() and torch.autograd.grad(value, same)[0].isfinite().all()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_loss_reaches_only_its_own_parameters(root, form, bf16):
    task, batches = ready("hdml", root, *SMALL, f"--model.loss={form}")
    set_factors(task, 0.5, 0.0)  # the encoder must learn through the generator alone
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        losses = task.losses(batches[0])
    assert parts_reached(task, losses["metric"]) == {"encoder", "head"}
    assert parts_reached(task, losses["generator"]) == {"generator"}
    assert parts_reached(task, losses["classifier"]) == {"classifier"}


@pytest.mark.parametrize("form", FORMS)
def test_with_all_weight_on_real_tuples_training_is_plain(root, form):
    found = []
    for synthesis in ("true", "false"):  # the seed gives both the same network
        task, batches = ready("hdml", root, *SMALL, f"--model.loss={form}", f"--model.synthesis={synthesis}")
        set_factors(task, 0.5, 1.0)
        found.append((gradients(task, task.losses(batches[0])["metric"]), task.network.state_dict()))
    torch.testing.assert_close(*found)  # also the batch statistics, which synthetic tuples must not move


@pytest.mark.parametrize("form", FORMS)
def test_a_perfect_generator_and_no_pull_give_the_real_loss(root, form):
    task, batches = ready("hdml", root, *SMALL, f"--model.loss={form}")
    dim = task.network.encoder.dim
    task.helpers["generator"] = nn.ConstantPad1d((0, dim - task.network.head.linear.out_features), 0)
    task._embed_synthetic = lambda features: features[:, : task.network.head.linear.out_features]
    set_factors(task, 1.0, 0.5)
    losses = task.losses(batches[0])
    torch.testing.assert_close(losses["synthetic"], losses["real"])
    set_factors(task, 0.1, 0.5)
    assert task.losses(batches[0])["synthetic"] > losses["real"]


@pytest.mark.parametrize("mining", ["random", "hard"])
def test_tuples_have_the_right_labels_even_in_tiny_batches(root, mining):
    options = f"--model.mining={mining}", "--data.batch_size=2", "--model.n_pair_negatives=50"
    task, batches = ready("hdml", root, *SMALL, *options)
    for step in range(60):
        batch = batches[step]
        anchors, positives, negatives = task.choose_tuples(torch.randn(len(batch.group), 4), batch)
        assert (batch.identity[anchors] == batch.identity[positives]).all() and (anchors != positives).all()
        assert (batch.identity[anchors, None] != batch.identity[negatives]).all()


def test_hard_mining_takes_the_nearest_of_the_class(root):
    task, batches = ready("hdml", root, *SMALL, "--model.mining=hard", "--model.loss=triplet")
    batch = batches[0]
    embeddings = torch.randn(len(batch.group), 4)
    for anchor, _, (negative,) in zip(*task.choose_tuples(embeddings, batch), strict=True):
        rivals = ((batch.category == batch.category[anchor]) & (batch.group != batch.group[anchor])).nonzero()
        assert negative == min(rivals.flatten(), key=lambda i: math.dist(embeddings[i], embeddings[anchor]))


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    out = tmp_path_factory.mktemp("hdml")
    options = [f"--data.root={root}", f"--out={out}", *QUIET, *SMALL, "--data.batch_size=12"]
    options += ["--trainer.max_epochs=256", "--model.warm_up=0.4", "--model.lr=1e-3"]
    cli = FitSettings(["--config=hdml", *options])
    return cli.model, *runs.fit(cli), cli.datamodule


def test_alpha_and_beta_are_calibrated_to_the_losses(trained):
    task, out, *_ = trained
    rows = history(out)  # a step each
    real, generator = (np.array([row[f"train/{name}"] for row in rows]) for name in ("real", "generator"))
    alpha, beta = 0.1 * real[:64].mean(), 0.7 * generator[64:128].mean()
    assert task.scales.tolist() == pytest.approx([alpha, beta], rel=1e-4)
    assert [rows[step]["train/real_weight"] for step in (0, 127, 128)] == pytest.approx(
        [1, 1, math.exp(-0.7)]
    )
    assert rows[-1]["train/hardness_factor"] == pytest.approx(math.exp(-alpha / real[128:192].mean()), 1e-4)


@torch.no_grad()
def test_trained_synthetic_negatives_are_harder_and_keep_their_label(trained):
    task = trained[0].train()
    batch, head = trained[3].train_dataloader().dataset[0], task.network.head
    tokens, _, weights = task.network.encoder(batch.crops)
    embeddings = head.project(head.norm(head.pool(tokens, weights)))
    anchors, positives, negatives = task.choose_tuples(embeddings, batch)
    hardness = tuples.loss_factor(task.scales, task.block_means)[0]
    pulled = tuples.pull_negatives(
        embeddings[anchors], embeddings[positives], embeddings[negatives], hardness
    )
    generated = _frozen(task.helpers["generator"], torch.cat([embeddings, pulled.flatten(0, 1)]))
    labels = task.helpers["classifier"](generated[len(embeddings) :]).argmax(1)
    assert (labels == batch.identity[negatives].flatten() + 1).float().mean() > 0.5  # of 17 labels
    again = task._embed_synthetic(generated)
    synthetic = tuples.distance(again[anchors, None], again[len(embeddings) :].view_as(pulled))
    assert synthetic.mean() < tuples.distance(embeddings[anchors, None], embeddings[negatives]).mean()


def test_the_checkpoint_is_calibrated_and_needs_no_helpers(trained, root, tmp_path):
    _, out, metrics, data = trained
    assert metrics["val/accuracy"] > 0.7 and {"val/recall_at_1", "val/map_at_r"} <= set(metrics)
    (sampler, held_out), matcher = data.get_training_set(), Matcher.load(out / "last.ckpt")
    table, pairs = held_out.table, held_out.lists[""]
    anchors = sampler.anchors
    trained_on = {table.identity[anchors[i][0]] for i in range(len(anchors))}
    assert not trained_on & set(table.identity[pairs.rows].ravel())
    chances = torch.from_numpy(matcher.score_rows(table, pairs.rows)).sigmoid()
    assert chances.mean() == pytest.approx(pairs.same.mean(), abs=1e-3)

    stored = checkpoint.read(out / "last.ckpt")
    stored["state_dict"] = {
        name: value for name, value in stored["state_dict"].items() if "helpers" not in name
    }
    checkpoint.write(tmp_path / "bare.ckpt", stored)
    bare = Matcher.load(tmp_path / "bare.ckpt")
    np.testing.assert_array_equal(bare.score_rows(table, pairs.rows), matcher.score_rows(table, pairs.rows))


IMAGE = "{class_path: ImageEncoder, init_args: {backbone: test_vit, pretrained: false, image_px: 32}}"


@pytest.mark.parametrize(
    "encoder",
    [
        '{"class_path": "PointTransformer", "init_args": {"points": 32}}',
        IMAGE,
        f'{{"class_path": "FusionEncoder", "init_args": {{"points": "FastEncoder", "image": {IMAGE}}}}}',
    ],
    ids=["tokens", "image", "fusion"],
)
def test_any_encoder_trains_in_bf16(root, tmp_path, encoder):
    options = "--trainer.max_epochs=1", "--trainer.precision=bf16-mixed", "--data.evaluation_pairs=8"
    fit("hdml", root, tmp_path, *SMALL, f"--model.encoder={encoder}", "--data.gallery_identities=2", *options)
    matcher = Matcher.load(tmp_path / "last.ckpt")
    encodings = matcher.encode(*observations(root / "val.parquet", 3))
    assert np.isfinite(matcher.score(encodings, encodings)).all()
