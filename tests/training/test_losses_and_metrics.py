import math

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics as sklearn

from reid_lightning import metrics
from reid_lightning.losses import auxiliary
from reid_lightning.tasks.optimisation import Muon, OneCycle, orthogonalise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_triplet_against_a_loop():
    vectors, group = 5 * torch.randn(6, 4), torch.tensor([0, 0, 1, 1, 2, 3])
    expected = np.mean(
        [
            max(0, (vectors[a] - vectors[p]).norm() - (vectors[a] - vectors[n]).norm() + 10)
            for a, p in ((0, 1), (2, 3))
            for n in range(6)
            if group[n] != group[a]
        ]
    )
    pairs, weights = torch.tensor([[0, 1], [2, 3], [4, 5]]), torch.tensor([0.5, 0.5, 0])
    assert auxiliary.triplet(vectors, group, pairs, weights).item() == pytest.approx(expected, rel=1e-5)


def test_kl_by_hand_and_bounded_below():
    vectors, pair = torch.tensor([[0.5, 0.5], [0.75, 0.25], [1e-30, 1]]).log(), torch.tensor([[0, 1]])
    divergence, one = 0.75 * math.log(1.5) + 0.25 * math.log(0.5), torch.ones(1)
    assert auxiliary.kl(vectors, pair, one, one).item() == pytest.approx(divergence, rel=1e-5)
    assert auxiliary.kl(vectors, pair, 0 * one, one).item() == pytest.approx(1 - divergence, rel=1e-5)
    assert auxiliary.kl(vectors, torch.tensor([[2, 1]]), 0 * one, one).item() == 0


def test_chamfer_by_hand():
    predicted, target = torch.tensor([[[0.0, 0, 0], [3, 0, 0]]]), torch.tensor([[[1.0, 0, 0]]])
    assert auxiliary.chamfer(predicted, target).item() == pytest.approx((1 + 4) / 2 + 1)


def test_headline_against_scikit_learn():
    rng = np.random.default_rng(0)
    same = rng.random(501) < 0.4
    logits = (0.2 * rng.random(501) + 0.1 * same - 0.12).astype(np.float32)
    found = metrics.headline(logits, same)
    assert found["accuracy"] == pytest.approx(sklearn.accuracy_score(same, logits > 0))
    assert found["f1_positive"] == pytest.approx(sklearn.f1_score(same, logits > 0))
    assert found["f1_negative"] == pytest.approx(sklearn.f1_score(~same, logits <= 0))
    assert found["auroc"] == pytest.approx(sklearn.roc_auc_score(same, logits))


def test_ranking_against_scikit_learn_and_by_hand():
    rng, identity = np.random.default_rng(0), np.repeat(np.arange(6), [2, 3, 4, 2, 3, 4])
    logits = rng.normal(size=(18, 18)) + (identity[:, None] == identity)
    each = [
        sklearn.average_precision_score(np.delete(identity == identity[q], q), np.delete(logits[q], q))
        for q in range(18)
    ]
    assert metrics.ranking(logits, identity)["map"] == pytest.approx(np.mean(each))
    # One identity at 0, 1 and 5.5, another at 3 and 9: the queries' MAP@R are 1/2, 1/2, 0, 0, 0.
    places = np.array([0, 1, 5.5, 3, 9])
    found = metrics.ranking(-abs(places[:, None] - places), np.array([0, 0, 0, 1, 1]))
    assert (found["recall_at_1"], found["recall_at_2"], found["map_at_r"]) == pytest.approx((0.4, 0.6, 0.2))
    assert metrics.ranking(np.zeros((18, 18)), identity)["recall_at_1"] == 0


def test_platt_scaling_finds_the_true_log_odds():
    rng = np.random.default_rng(0)
    scores = rng.normal(-10, 3, 20_000)
    same = rng.random(20_000) < expit(0.5 * scores + 5)
    assert metrics.fit_logistic(scores, same) == pytest.approx((0.5, 5), rel=0.05)
    assert metrics.headline(0.5 * scores + 5, same)["calibration_error"] < 0.02
    assert metrics.headline(2 * scores + 20, same)["calibration_error"] > 0.1


def test_the_schedule_is_the_papers():
    optimiser = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))], lr=3e-4)
    schedule, seen = OneCycle(optimiser, 100, 0.4), []
    for _ in range(101):
        seen.append((optimiser.param_groups[0]["lr"], optimiser.param_groups[0]["betas"][0]))
        optimiser.step()
        schedule.step()
    expected = {
        0: (3e-4, 0.9),
        20: (1.65e-3, 0.8526315),
        40: (3e-3, 0.805263),
        70: (1.500015e-3, 0.8526315),
        100: (3e-8, 0.9),
    }
    for step, values in expected.items():
        assert seen[step] == pytest.approx(values, rel=1e-6)


def test_muon_orthogonalises_matrices_and_is_adamw_elsewhere():
    for shape in ((2, 32, 80), (2, 80, 32)):
        values = torch.linalg.svdvals(orthogonalise(torch.randn(shape)))
        assert values.min() > 0.6 and values.max() < 1.3
    ours, theirs = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    optimisers = Muon([ours], 0.1, 0.2), torch.optim.AdamW([theirs], 0.1, weight_decay=0.2)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(5)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs)
