"""Inputs as real sensors and scripts write them give the clean input's tracks, or an error with the cause."""

import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_modules.errors import InputError
from data_modules.store import open_table
from reid_lightning import Matcher, models
from reid_lightning.cli import run
from reid_lightning.tracking import ShapeMemory, Tracker
from reid_lightning.tracking.table_frames import find_scan_times
from tests.reference.tracking import boxes_at, make_drive, rotate_rows, untrained_fast

TEN_HZ_S = np.arange(20) / 10
UNIX_S = 1_700_000_037


def track_rows(rows, directory, *options):
    """Each tracked row's track by observation id, numbered by first appearance."""
    rows.to_parquet(directory / "rows.parquet")
    run(["track", str(directory / "rows.parquet"), f"--out={directory / 'tracks.csv'}", *map(str, options)])
    tracks = pd.read_csv(directory / "tracks.csv", index_col="observation_id").track
    return pd.Series(pd.factorize(tracks)[0], tracks.index)


def add_jitter(rows, width_s, seed=0):
    return rows.assign(
        timestamp_s=rows.timestamp_s + np.random.default_rng(seed).uniform(0, width_s, len(rows))
    )


def find_scans(rows, directory, scan_duration_s=None):
    rows.to_parquet(directory / "rows.parquet")
    times_s = find_scan_times(open_table(directory / "rows.parquet"), None, scan_duration_s)
    return np.unique(times_s, return_inverse=True)[1]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**16),
    step_s=st.sampled_from([0.1, 0.5]),
    jitter_s=st.sampled_from([0, 0.03, 0.09]),
    yaw_rad=st.floats(-np.pi, np.pi),
    outlier=st.sampled_from(["far box", "zero size", "NaN time", "score 1.0001", "score -1"]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_harmless_changes_leave_the_tracks_the_same(seed, step_s, jitter_s, yaw_rad, outlier, dtype):
    clean = make_drive(step_s * np.arange(10), seed).drop(columns="frame").assign(score=0.8)
    extra = clean.iloc[[30]].assign(observation_id=len(clean), box=list(boxes_at([301, 0])))
    extra = extra.assign(
        **{
            "far box": {},
            "zero size": {"box": list(boxes_at([9, 9], size=0))},
            "NaN time": {"timestamp_s": np.nan},
            "score 1.0001": {"score": 1.0001},
            "score -1": {"score": -1.0},
        }[outlier]
    )
    changed = add_jitter(rotate_rows(pd.concat([clean, extra]), yaw_rad), jitter_s, seed).drop(
        columns="track_id"
    )
    changed = changed.assign(
        box=list(np.stack(changed.box).astype(dtype)), timestamp_s=changed.timestamp_s.astype(dtype)
    )
    with tempfile.TemporaryDirectory() as directory:
        tracks = track_rows(changed.sample(frac=1, random_state=seed), Path(directory))
    assert tracks[: len(clean)].tolist() == clean.track_id.tolist()
    assert (len(clean) in tracks.index) == (outlier not in ("zero size", "NaN time"))


@pytest.mark.parametrize(
    ("steps_s", "jitter_s"),
    [
        ([0.1] * 30, 0.09),
        ([0.1, 0.1, 0.3, 0.2, 0.1, 0.7] * 5, 0.09),
        ([0.1036] * 120, 0.09),
        (np.random.default_rng(0).uniform(0.1, 0.25, 30), 0.09),
        ([0.05] * 30, 0.04),
        ([0.5] * 10, 0.18),
        ([0.05] * 30, 0),
        ([0.01] * 30, 0),
    ],
)
def test_rows_are_grouped_into_their_scans(steps_s, jitter_s, tmp_path):
    rows = make_drive(np.cumsum(steps_s))
    jittered = add_jitter(rows.assign(timestamp_s=rows.timestamp_s + UNIX_S), jitter_s).drop(columns="frame")
    assert find_scans(jittered, tmp_path).tolist() == rows.frame.tolist()


def test_overlapping_scans_need_the_frame_column(tmp_path):
    rows = add_jitter(make_drive(TEN_HZ_S), 0.18)
    assert find_scans(rows, tmp_path).tolist() == rows.frame.tolist()
    for unnamed in rows.drop(columns="frame"), rows.assign(frame="base_link"):
        with pytest.raises(InputError, match=r"`frame` column.*--scan-duration-s"):
            find_scans(unnamed, tmp_path)
    assert find_scans(rows, tmp_path, scan_duration_s=0).max() == len(rows) - 1


def test_sparse_scans_on_an_irregular_clock_need_the_frame_column(tmp_path):
    times_s = np.cumsum(np.random.default_rng(0).uniform(0.1, 0.12, 150))
    rows = make_drive(times_s).sample(frac=0.2, random_state=0).sort_index().reset_index(drop=True)
    rows = add_jitter(rows, 0.09)
    assert find_scans(rows, tmp_path).tolist() == pd.factorize(rows.frame)[0].tolist()
    with pytest.raises(InputError, match="`frame` column"):
        find_scans(rows.drop(columns="frame"), tmp_path)


def test_scans_of_one_row_at_twenty_hertz_are_not_merged(tmp_path):
    rows = make_drive(np.arange(60) / 20).query("track_id == 0")
    assert find_scans(add_jitter(rows, 0.045).drop(columns="frame"), tmp_path).tolist() == rows.frame.tolist()


def test_overlapping_neighbours_do_not_split_a_scan(tmp_path):
    rows = make_drive(np.cumsum(np.random.default_rng(0).uniform(0.15, 0.19, 30)))
    neighbours = rows[rows.track_id == 0].assign(observation_id=len(rows) + np.arange(30))
    rows = pd.concat([rows, neighbours])
    assert find_scans(add_jitter(rows, 0.05).drop(columns="frame"), tmp_path).tolist() == rows.frame.tolist()


@pytest.mark.parametrize("x_m", [301, 1e5])
def test_moving_one_box_far_away_changes_no_other_track(x_m, tmp_path):
    rows = make_drive(np.arange(10) / 2)
    boxes = np.stack(rows.box)
    boxes[100, 0] = x_m
    tracks = track_rows(rows.assign(box=list(boxes)), tmp_path)
    assert tracks.drop(100).tolist() == rows.track_id.drop(100).tolist()


@pytest.mark.parametrize("dropped", [[], ["frame"], ["frame", "track_id"]])
@pytest.mark.parametrize(
    "round_times",
    [np.floor, np.float32, lambda times_s: np.float32(times_s).astype(float), np.int64],
)
def test_rounded_unix_times_are_rejected(round_times, dropped, tmp_path):
    rows = make_drive(TEN_HZ_S).drop(columns=dropped)
    with pytest.raises(InputError, match="float64"):
        track_rows(rows.assign(timestamp_s=round_times(rows.timestamp_s + UNIX_S)), tmp_path)
    assert not (tmp_path / "tracks.csv").exists()


def test_a_table_at_one_hertz_passes(tmp_path):
    rows = make_drive(np.arange(6), sensor_speed_mps=2).drop(columns="frame")
    tracks = track_rows(rows.assign(timestamp_s=rows.timestamp_s + UNIX_S), tmp_path)
    assert tracks.tolist() == rows.track_id.tolist()


def test_a_track_per_row_never_scores_a_mota_of_one(tmp_path, capsys):
    rows = make_drive(TEN_HZ_S[:3])
    with pytest.raises(InputError, match="continues a track"):
        track_rows(rows.assign(scene=rows.frame), tmp_path)
    track_rows(rows[:4], tmp_path)
    assert "MOTA" not in capsys.readouterr().out


def test_invalid_rows_are_counted_and_not_trained_on(tmp_path, caplog):
    rows = make_drive(TEN_HZ_S[:5])
    rows.loc[[30, 31, 32], "timestamp_s"] = np.nan
    tracks = track_rows(rows, tmp_path, "--training-table", tmp_path / "train.parquet")
    assert "3 of 110 rows" in caplog.text and tracks.tolist() == rows.dropna().track_id.tolist()
    assert set(pd.read_parquet(tmp_path / "train.parquet").observation_id) <= set(tracks.index)


def track_log(rows, directory, *options):
    """`reid track frames` on scans that cannot be read."""
    (directory / "logs").mkdir(exist_ok=True)
    for frame in set(rows.frame):
        (directory / f"logs/{frame:04d}.bin").write_bytes(b"cut")
    boxes = pd.DataFrame(np.stack(rows.box), columns=["x", "y", "z", "length", "width", "height", "yaw"])
    boxes.join(rows[["frame", "timestamp_s", "track_id"]]).to_csv(directory / "logs/boxes.csv", index=False)
    run(["track", "frames", str(directory / "logs"), f"--out={directory / 'tracks.csv'}", *options])
    tracks = pd.read_csv(directory / "tracks.csv")
    return tracks.assign(speed_mps=np.hypot(tracks.vx, tracks.vy)).groupby("track").speed_mps.last()


@pytest.mark.parametrize("step_s", [0.1, 0.5])
def test_a_roadside_sensor_measures_one_way_traffic(step_s, tmp_path):
    rows = make_drive(step_s * np.arange(15), sensor_speed_mps=0, parked_count=0, traffic_speeds_mps=(14, 14))
    np.testing.assert_allclose(track_log(rows, tmp_path), [14] * 6, atol=0.5)
    assert track_log(rows, tmp_path, "--frame=sensor").mean() < 13


def test_a_short_roadside_log_measures_its_one_vehicle(tmp_path):
    rows = make_drive(TEN_HZ_S[:7], sensor_speed_mps=0, parked_count=0, traffic_speeds_mps=(14,))
    np.testing.assert_allclose(track_log(rows[rows.track_id == 0].reset_index(), tmp_path), [14], atol=0.5)


def test_one_way_traffic_with_reversed_yaws_needs_the_option(tmp_path):
    rows = make_drive(TEN_HZ_S, sensor_speed_mps=0, parked_count=0, traffic_speeds_mps=(-14, -14))
    rows = rows.assign(box=list(np.stack(rows.box) - np.pi * np.eye(7)[6]))
    with pytest.raises(InputError, match="--frame world"):
        track_log(rows, tmp_path)
    np.testing.assert_allclose(track_log(rows, tmp_path, "--frame=world"), [14] * 6, atol=0.5)


def test_overtaking_and_oncoming_traffic_is_no_evidence_of_a_fixed_sensor(tmp_path):
    rows = make_drive(TEN_HZ_S, sensor_speed_mps=13, parked_count=0, traffic_speeds_mps=(18, -13))
    with pytest.raises(InputError, match="--frame sensor"):
        track_log(rows, tmp_path)


@pytest.mark.parametrize(("yaw_rad", "options"), [(np.pi / 2, []), (-2.2, []), (1, ["--forward-yaw-rad=1"])])
def test_a_moving_sensor_measures_ground_speeds_at_any_mounting_yaw(yaw_rad, options, tmp_path):
    speeds_mps = track_log(rotate_rows(make_drive(TEN_HZ_S), yaw_rad), tmp_path, *options)
    np.testing.assert_allclose(speeds_mps, [0] * 16 + [12] * 3 + [11] * 3, atol=0.6)


def test_velocities_need_the_option_where_few_boxes_show_the_sensor_moving(tmp_path):
    rows = make_drive(TEN_HZ_S, parked_count=1, traffic_speeds_mps=(-11, -11, -12, -12))
    with pytest.raises(InputError, match="--frame world"):
        track_log(rows, tmp_path)
    assert len(track_log(rows, tmp_path, "--frame=sensor")) == 13


@pytest.mark.parametrize(
    ("track", "options"),
    [
        (track_rows, "--device=cpu"),
        (track_rows, "--set=views=3"),
        (track_rows, "--frame=world --set=ego_speed_mps=3"),
        (track_rows, "--frame=world --forward-yaw-rad=1"),
        (track_rows, "--score-scale=logit"),
        (track_log, "--min-score=0.5"),
        (track_log, "--rate-hz=5"),
        (track_log, "--val-scenes=logs"),
    ],
)
def test_an_option_without_effect_is_an_error(track, options, tmp_path):
    with pytest.raises(InputError, match="has no effect"):
        track(make_drive(TEN_HZ_S[:4]), tmp_path, *options.split())


def test_only_the_commands_own_unchanged_output_is_replaced(tmp_path):
    rows, out = make_drive(TEN_HZ_S[:3]), tmp_path / "tracks.csv"
    track_rows(rows, tmp_path)
    assert len(track_rows(rows[:44], tmp_path)) == 44
    out.write_text(contents := "observation_id,track\n0,corrected\n")
    with pytest.raises(InputError, match="exists already"):
        track_rows(rows, tmp_path)
    assert out.read_text() == contents


def track_drive(tracker, rows):
    frames = rows.groupby("timestamp_s")
    return np.concatenate([tracker.update(time_s, np.stack(frame.box)) for time_s, frame in frames]).tolist()


def test_the_tracker_asks_for_the_forward_yaw_unless_it_is_x():
    rows = make_drive(np.arange(12) / 2)
    rotated, expected = rotate_rows(rows, np.pi / 2), rows.track_id.tolist()
    with pytest.raises(InputError, match="forward_yaw_rad"):
        track_drive(Tracker(moving_sensor=True), rotated)
    assert track_drive(Tracker(moving_sensor=True, forward_yaw_rad=np.pi / 2), rotated) == expected
    assert track_drive(Tracker(moving_sensor=True), rows) == expected


def test_the_tracker_skips_an_isolated_invalid_box(caplog):
    matcher, boxes = untrained_fast(), boxes_at([[0, 0], [0, 9], [0, 19]])
    tracker, clouds = (
        Tracker(matcher),
        list(np.random.default_rng(0).uniform(-1, 1, (3, 30, 4)) ** [1, 1, 1, 2]),
    )
    tracker.memory = memory = ShapeMemory(matcher, tracker.settings)
    tracker.update(0, boxes, encodings=matcher.encode(clouds))
    boxes[1, 3:6] = 0
    assert tracker.update(0.1, boxes, encodings=matcher.encode(clouds)).tolist() == [0, -1, 2]
    assert (tracker.margins > 0).tolist() == [True, False, True] and "1 of 3 boxes" in caplog.text
    memory.add_clouds(clouds, boxes)
    assert [len(memory.views(track)) for track in range(3)] == [2, 1, 2] and set(memory.shapes) == {0, 2}
    assert tracker.update(0.2, boxes[1:2], encodings=matcher.encode(clouds[1:2])).tolist() == [-1]
    memory.add_clouds(clouds[1:2], boxes[1:2])


def test_the_tracker_rejects_rounded_unix_times():
    with pytest.raises(InputError, match="float32"):
        Tracker().update(np.float32(UNIX_S), boxes_at([0, 0]))
    tracker = Tracker()
    tracker.update(UNIX_S, boxes_at([0, 0]))
    with pytest.raises(InputError, match="whole seconds"):
        tracker.update(UNIX_S, boxes_at([1, 0]))
    assert (
        tracker.update(UNIX_S + 1, boxes_at([[0, 0], [0, 9], [0, 19]]), scores=[1.0001, -1, np.nan])[0] == 0
    )


@pytest.mark.parametrize("moving_sensor", [False, True])
@pytest.mark.parametrize("offset_m", [1, 80])  # the error comes from scoring, or from storing the new views
def test_another_models_encodings_change_no_state(moving_sensor, offset_m):
    matcher, encoder = untrained_fast(), models.FastEncoder()
    other = Matcher(models.Network(encoder, models.SymmetricMLP(encoder.dim)))
    clouds, boxes = (
        list(np.random.default_rng(0).uniform(-1, 1, (2, 30, 4)) ** [1, 1, 1, 2]),
        boxes_at([[0, 0], [2, 0]]),
    )
    failed, expected = (Tracker(matcher, moving_sensor=moving_sensor) for _ in range(2))
    for tracker in failed, expected:
        tracker.update(0, boxes, ["car", "car"], encodings=matcher.encode(clouds))
    with pytest.raises(InputError, match="not encodings of this model"):
        failed.update(0.5, boxes + offset_m * np.eye(7)[0], ["car", "bus"], encodings=other.encode(clouds))
    assert failed.margins.tolist() == expected.margins.tolist() and len(failed.memory.views(0)) == 1
    for tracker in failed, expected:
        tracker.update(0.5, boxes, ["car", "car"], encodings=matcher.encode(clouds))
    np.testing.assert_equal(vars(failed.tracks()), vars(expected.tracks()))


def test_a_rejected_clock_changes_no_state():
    tracker = Tracker()
    with pytest.raises(InputError, match="seconds"):
        for time_ms in range(0, 2000, 100):
            before = pickle.dumps(tracker)
            tracker.update(time_ms, boxes_at([10, 0]))
    assert pickle.dumps(tracker) == before


def test_real_drives_keep_their_switch_count(real_data, tmp_path):
    rows = pd.read_parquet(real_data / "kitti-reid/val.parquet").drop(columns=["x", "y", "z", "intensity"])
    track_rows(add_jitter(rotate_rows(rows, np.pi / 2), 0.09), tmp_path, "--metrics", tmp_path / "m.json")
    assert json.loads((tmp_path / "m.json").read_text())["switches"] <= 8  # the clean table has 5
