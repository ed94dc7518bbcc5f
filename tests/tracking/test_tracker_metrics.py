import os
import tracemalloc

import numpy as np
import pytest

from reid_lightning.tracking.metrics import Overlaps, TrackScores, score_tracks


def muddled_scene(seed):
    """Objects that come and go, tracks that swap, drop out and overlap several objects, and empty frames."""
    rng, frames, owners = np.random.default_rng(seed), [], np.arange(12)
    for _ in range(40):
        if rng.random() < 0.3:
            swapped = rng.choice(12, 2, replace=False)
            owners[swapped] = owners[swapped[::-1]]
        true, tracked = (np.flatnonzero(rng.random(n) < 0.7 * (rng.random() > 0.1)) for n in (8, 12))
        stray = rng.random((len(true), len(tracked))) * (rng.random((len(true), len(tracked))) < 0.2)
        own = owners[true, None] == tracked
        frames.append(Overlaps(true, tracked, np.where(own, rng.uniform(0.3, 1, own.shape), stray)))
    return frames


def test_one_switch_half_way():
    frames = [Overlaps(np.array(["car"]), np.array([i // 5]), np.ones((1, 1))) for i in range(10)]
    expected = {"hota": 0.5**0.5, "idf1": 0.5, "mota": 0.9, "switches": 1}
    assert score_tracks(frames).summary() == pytest.approx(expected)


def test_a_long_drive_needs_no_table_of_every_object_by_every_track():
    """10,000 objects, each seen twice and by two tracks: such a table would take 1.6 GB."""
    ids = np.arange(20)
    frames = [Overlaps(20 * (i // 2) + ids, 20 * i + ids, np.eye(20)) for i in range(1000)]
    tracemalloc.start()
    found, peak_bytes = score_tracks(frames).summary(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx({"hota": 0.5**0.5, "idf1": 0.5, "mota": 0.5, "switches": 10_000})
    assert peak_bytes < 50e6


def test_boxes_that_never_overlap():
    frames = [Overlaps(np.arange(2), np.arange(2), np.zeros((2, 2)))]
    assert score_tracks(frames).summary() == {"hota": 0, "idf1": 0, "mota": -1, "switches": 0}


def test_nothing_tracked():
    frames = [Overlaps(np.arange(2), np.empty(0), np.empty((2, 0)))]
    assert score_tracks(frames).summary() == {"hota": 0, "idf1": 0, "mota": 0, "switches": 0}
    assert score_tracks([]).summary()["idf1"] == 0


@pytest.mark.parametrize("threshold", [0.25, 0.5])
def test_against_trackeval(threshold, monkeypatch):
    if not os.environ.get("REID_TRACKEVAL"):
        pytest.skip("`make test-trackeval` installs TrackEval and runs this")
    monkeypatch.syspath_prepend(os.environ["REID_TRACKEVAL"])
    from trackeval import metrics

    scenes, official = [muddled_scene(seed) for seed in range(5)], {}
    config = {"THRESHOLD": threshold, "PRINT_CONFIG": False}
    for metric in metrics.HOTA(), metrics.CLEAR(config), metrics.Identity(config):
        results = {}
        for number, frames in enumerate(scenes):
            true, tracked, similarity = zip(*frames, strict=True)
            data = {"gt_ids": true, "tracker_ids": tracked, "similarity_scores": similarity}
            data |= {"num_gt_dets": sum(map(len, true)), "num_tracker_dets": sum(map(len, tracked))}
            data |= {"num_gt_ids": 8, "num_tracker_ids": 12, "num_timesteps": len(frames)}
            results[number] = metric.eval_sequence(data)
        official |= metric.combine_sequences(results)
    ours = sum((score_tracks(frames, threshold) for frames in scenes), TrackScores()).summary()
    expected = [official["HOTA"].mean(), official["IDF1"], official["MOTA"], official["IDSW"]]
    assert list(ours.values()) == pytest.approx(expected, abs=1e-9) and ours["switches"] > 50
