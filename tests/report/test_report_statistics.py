import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import mannwhitneyu

from reid_lightning.report import bootstrap, curves
from reid_lightning.report.bootstrap import Bootstrap


def make_pairs(identities=60, each=10, seed=0, skill=1.0):
    rng, count = np.random.default_rng(seed), identities * each
    same, identity = np.arange(count) % 2 == 0, np.arange(count) // each
    margin = skill + rng.normal(size=identities)[identity] + rng.normal(size=count)
    return {
        "a": np.arange(count),
        "b": np.arange(count) + count,
        "same": same,
        "logit": np.where(same, margin, -margin).round(1),  # with ties
        "identity": identity,
        "category": np.where(identity < 3, "rare", "car").astype(object),
        "false_positive": np.zeros(count, bool),
    }


def plain(logit, same):
    hits, errors = (same & (logit > 0)).sum(), ((logit > 0) != same).sum()
    auroc = mannwhitneyu(logit[same], logit[~same]).statistic / (same.sum() * (~same).sum())
    return {"accuracy": 1 - errors / len(same), "f1_positive": 2 * hits / (2 * hits + errors), "auroc": auroc}


def test_resamples_agree_with_a_plain_loop():
    pairs = make_pairs()
    found, looped = Bootstrap(pairs).estimates(), []
    for counts in bootstrap.draws(60):
        rows = np.repeat(np.arange(600), counts[pairs["identity"]])
        looped.append(plain(pairs["logit"][rows], pairs["same"][rows]))
    for name, value in plain(pairs["logit"], pairs["same"]).items():
        expected = [each[name] for each in looped]
        assert found[name].value == pytest.approx(value)
        tolerance = 0.004 if name == "auroc" else 1e-6  # which is first-order
        assert found[name].interval == pytest.approx(np.quantile(expected, [0.025, 0.975]), abs=tolerance)


def test_interval_follows_identities_not_pairs():
    pairs = make_pairs(identities=400, each=20)
    right = pairs["identity"] % 4 > 0  # an identity's pairs are all right or all wrong
    pairs["logit"] = np.where(pairs["same"] == right, 1.0, -1.0)
    low, high = Bootstrap(pairs).estimates()["accuracy"].interval
    assert (high - low) / 2 == pytest.approx(1.96 * np.sqrt(0.75 * 0.25 / 400), rel=0.1)


def test_equal_models_are_seldom_told_apart():
    told_apart = 0
    for seed in range(100):
        first, second = (Bootstrap(make_pairs(seed=2 * seed + i)).estimates()["accuracy"] for i in (0, 1))
        low, high = first.minus(second).interval
        told_apart += not low <= 0 <= high
    assert 1 <= told_apart <= 12


def test_differences_need_the_same_pairs_in_any_order():
    pairs = make_pairs()
    shuffled = {name: values[::-1] for name, values in pairs.items()}
    first, second, third = (
        Bootstrap(each).estimates()["accuracy"] for each in (pairs, shuffled, pairs | {"b": pairs["b"] + 1})
    )
    assert first.minus(second).interval == (0, 0)
    assert first.minus(third) is None
    assert bootstrap.mean([first, third]).interval is None


def test_few_identities_or_one_label_give_no_interval():
    found = Bootstrap(make_pairs()).estimates()
    assert found["class/rare/accuracy"].interval is None and found["class/car/accuracy"].interval
    assert "auroc" not in Bootstrap(make_pairs() | {"same": np.ones(600, bool)}).estimates()


def test_each_false_positive_is_an_identity():
    pairs = make_pairs()
    pairs["identity"][:10], pairs["false_positive"][:10] = -1, True
    assert Bootstrap(pairs).identities == 59 + 10


def test_curves_of_a_calibrated_model():
    rng = np.random.default_rng(0)
    logit = rng.normal(0, 2, 50_000)
    same = rng.random(len(logit)) < expit(logit)
    predicted, observed = curves.calibration(logit, same)
    np.testing.assert_allclose(predicted, observed, atol=0.025)
    false, true = curves.roc(logit, same)
    assert (false[0], true[0], false[-1], true[-1]) == (0, 0, 1, 1)
    assert np.diff(false) @ (true[1:] + true[:-1]) / 2 == pytest.approx(plain(logit, same)["auroc"], abs=1e-3)
