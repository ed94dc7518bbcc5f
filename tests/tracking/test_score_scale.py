import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from data_modules.errors import InputError
from data_modules.validation.scores import probabilities, score_scale


@given(st.integers(0, 2**16), st.integers(5, 300), st.sampled_from([1.0001, -1, np.nan, np.inf, 250, -7]))
def test_one_outlier_leaves_the_other_probabilities_unchanged(seed, count, outlier):
    scores = np.random.default_rng(seed).random(count)
    with_outlier = np.append(scores, outlier)
    converted = probabilities(with_outlier, score_scale(with_outlier))
    assert np.array_equal(converted[:-1], scores) and not abs(converted[-1] - 0.5) > 0.5


@pytest.mark.parametrize("outlier", [-1, 1000, np.nan])
@pytest.mark.parametrize(
    ("low", "high", "expected"), [(-3, 9, "sigmoid"), (0, 12, "sigmoid"), (5, 99, "percent")]
)
def test_logits_and_percentages_survive_an_outlier(low, high, expected, outlier, caplog):
    with caplog.at_level(logging.INFO, "data_modules"):
        assert score_scale(np.append(np.linspace(low, high, 40), outlier)) == expected
    assert "--score-scale" in caplog.text


def test_mixed_scales_need_the_option():
    scores = np.concatenate([np.linspace(0, 1, 90), np.linspace(2, 9, 10)])
    with pytest.raises(InputError, match="--score-scale"):
        score_scale(scores)
    assert score_scale(scores, "logit") == "sigmoid"


def test_real_detectors_are_recognised_in_every_sequence(real_data):
    paths = [
        *real_data.glob("kitti-tracking/detections/*/*.txt"),
        *real_data.glob("kitti-detectors/*v*/*.txt"),
    ]
    assert len(paths) == 5 * 21
    for path in paths:
        logits = np.loadtxt(
            path, **{"usecols": 6, "delimiter": ","} if "point" in path.parent.name else {"usecols": -1}
        )
        assert score_scale(logits) == "sigmoid" and score_scale(100 * expit(logits)) == "percent"
    table = pd.read_parquet(real_data / "nuscenes-tracks/centerpoint.parquet", columns=["scene", "score"])
    assert {score_scale([*scene.score, -1, 1.0001]) for _, scene in table.groupby("scene")} == {"as given"}
