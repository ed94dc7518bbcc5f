"""The CSV files of a user's logs: invalid rows, aliases, times, ids, sparse labels, poses and options."""

import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from data_modules.errors import InputError
from data_modules.sources.logs import LogSource
from data_modules.validation.scans import BIN_DTYPES
from reid_lightning.cli import run
from tests.data.test_log_source import FORMATS, write_scan
from tests.reference.logs import POINTS_PER_BOX, make_bin_writer, make_drive, write_drive
from tests.reference.prepared import prepare_and_read

UNIX_S = 1_700_000_000
INVALID_CELLS = [
    *({"timestamp_s": np.nan}, {"timestamp_s": 1e18}, {"length": 0}, {"width": -1}, {"height": 1e4}),
    *({"x": np.inf}, {"y": "error"}, {"yaw": 90}, {"yaw": 1e9}, {"frame": "9999"}, {"track_id": ""}),
    {"category": ""},
]


def read_frames(root, detections=None, **options):
    return list(LogSource(root, detections, **options).frames("drive"))


def read_times_s(root, detections=None, **options):
    return [frame.timestamp_s for frame in read_frames(root, detections, **options)]


def get_scan_indices(boxes):
    return np.arange(len(boxes)) // 3


def make_timed_drive():
    scans, boxes = make_drive()
    return scans, boxes.assign(timestamp_s=UNIX_S + get_scan_indices(boxes) / 20)


def prepare_sorted_table(root):
    """Without `observation_id`, which numbers the rows in the order of the CSV file."""
    table = prepare_and_read("frames", root, root / ".out")["train"].drop(columns="observation_id")
    return table.sort_values(["frame", "track_id"], ignore_index=True)


@pytest.fixture(scope="module")
def expected_table(tmp_path_factory):
    table = prepare_sorted_table(write_drive(tmp_path_factory.mktemp("logs"), *make_timed_drive()))
    assert table.x.map(len).tolist() == [POINTS_PER_BOX] * 18
    return table


@settings(max_examples=25)
@given(
    row_order=st.permutations(range(19)),
    invalid_cells=st.sampled_from(INVALID_CELLS),
    scan_format=st.sampled_from(FORMATS) | st.tuples(st.integers(4, 8), st.sampled_from(BIN_DTYPES)),
)
@example(range(19), {"length": 0}, (5, "float16"))
def test_row_order_one_invalid_row_dtype_and_format_leave_the_table_unchanged(
    tmp_path_factory, expected_table, row_order, invalid_cells, scan_format
):
    def write_named_format(stem, points):
        write_scan(stem.parent, stem.name, points.astype(np.float32), scan_format)

    scans, boxes = make_timed_drive()
    rows = [*boxes.to_dict("records"), boxes.iloc[4].to_dict() | {"track_id": 7} | invalid_cells]
    write = write_named_format if isinstance(scan_format, str) else make_bin_writer(*scan_format)
    root = write_drive(
        tmp_path_factory.mktemp("logs"), scans, pd.DataFrame([rows[i] for i in row_order]), write
    )
    pd.testing.assert_frame_equal(prepare_sorted_table(root), expected_table, check_exact=True)


@pytest.mark.parametrize("invalid_cells", [*INVALID_CELLS, {"track_id": 0}], ids=str)
def test_one_invalid_row_is_skipped_and_counted(tmp_path, caplog, invalid_cells):
    scans, boxes = make_timed_drive()
    rows = [*boxes.to_dict("records"), boxes.iloc[0].to_dict() | {"track_id": 7} | invalid_cells]
    frames = read_frames(write_drive(tmp_path, scans, pd.DataFrame(rows)))
    assert [frame.truth.track_ids for frame in frames] == [["0", "1", "2"]] * 6
    assert "1 of 19 rows" in caplog.text and "line 20" in caplog.text


def test_degrees_on_a_straight_road_are_not_skipped_as_outliers(tmp_path):
    scans, boxes = make_drive(20)
    with pytest.raises(InputError, match="degrees"):
        LogSource(write_drive(tmp_path, scans, boxes.assign(yaw=[180, 179, *[1.5] * 58])))


@pytest.mark.parametrize("names", [("conf", "name"), ("Detection Score", "detection_name")])
def test_score_and_category_aliases_are_read(tmp_path, names):
    scans, boxes = make_drive(2)
    boxes = boxes.drop(columns=["track_id", "category"]).assign(**{names[0]: 0.25, names[1]: "Bus"})
    detections = read_frames(write_drive(tmp_path, scans, boxes))[0].detections
    assert detections.scores.tolist() == [0.25] * 3 and detections.categories == ["bus"] * 3


def test_jittered_row_times_give_one_time_per_scan_in_any_row_order(tmp_path):
    scans, boxes = make_drive()
    boxes["timestamp_s"] = UNIX_S + get_scan_indices(boxes) / 10 + np.tile([0.09, 0, 0.04], 6)
    for rows in (boxes, boxes[::-1]):
        times_s = read_times_s(write_drive(tmp_path, scans, rows))
        assert np.subtract(times_s, UNIX_S) == pytest.approx(np.arange(6) / 10 + 0.04, abs=1e-6)


def test_placeholder_time_does_not_reorder_its_scan(tmp_path):
    scans, boxes = make_timed_drive()
    boxes.loc[9, "timestamp_s"] = 0
    times_s = read_times_s(write_drive(tmp_path, scans, boxes[::3]))
    assert np.subtract(times_s, UNIX_S) == pytest.approx(np.arange(6) / 20, abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_rounded_unix_times_are_rejected(tmp_path, dtype):
    scans, boxes = make_timed_drive()
    with pytest.raises(InputError, match="as float64"):
        LogSource(
            write_drive(tmp_path, scans, boxes.astype({"timestamp_s": dtype}).astype({"timestamp_s": float}))
        )


@pytest.mark.parametrize(
    ("name", "convert", "start_s"),
    [
        ("timestamp", lambda ms: (UNIX_S * 1000 + ms) * 1000, UNIX_S),
        ("stamp", lambda ms: (UNIX_S * 1000 + ms) * 10**6, UNIX_S),
        ("Time", lambda ms: ms / 1000, 0),
        ("time_ms", lambda ms: ms, 0),
        ("time", lambda ms: [f"2023-11-14T22:13:20.{value:03d}" for value in ms], UNIX_S),
    ],
)
def test_other_time_columns_are_read_unless_a_rate_is_given(tmp_path, name, convert, start_s):
    scans, boxes = make_drive()
    root = write_drive(tmp_path, scans, boxes.assign(**{name: convert(get_scan_indices(boxes) * 50)}))
    assert np.subtract(read_times_s(root), start_s) == pytest.approx(np.arange(6) / 20, abs=1e-6)
    assert read_times_s(root, rate_hz=2) == pytest.approx(np.arange(6) / 2)


@pytest.mark.parametrize("columns", [{"time": range(6)}, {"time_ms": [31, 28, 40, 33, 35, 29]}])
def test_counter_or_latency_is_not_read_as_a_time(tmp_path, columns):
    scans, boxes = make_drive()
    with pytest.raises(InputError, match="--rate-hz"):
        LogSource(write_drive(tmp_path, scans, boxes[::3].assign(**columns)))


@pytest.mark.parametrize(
    ("format_name", "start_s"),
    [
        (lambda ns: f"{500 + ns // 10**9}.{ns % 10**9}", 500),
        (lambda ns: f"lidar2_{500 + ns // 10**9}.{ns % 10**9 // 1000}", 500),
        (lambda ns: f"{500 + ns // 10**9}.{ns % 10**9:09d}", 500),
        (lambda ns: repr(round(500 + ns / 1e9, 6)), 500),
        (lambda ns: f"{UNIX_S + ns // 10**9}_{ns % 10**9}", UNIX_S),
        (lambda ns: f"top__{UNIX_S * 10**6 + ns // 1000}", UNIX_S),
    ],
    ids=["unpadded ns", "unpadded us", "padded", "float", "underscore", "unix us"],
)
@pytest.mark.parametrize("first_ns", [72_345_678, 50_000_000])
def test_scan_names_give_order_and_times(tmp_path, format_name, start_s, first_ns):
    times_ns = [first_ns + index * 250_000_000 for index in (0, 1, 2, 3, 4, 6, 7, 8)]
    names = list(map(format_name, times_ns))
    frames = read_frames(write_drive(tmp_path, *make_drive(names)))
    assert [frame.key for frame in frames] == names
    assert [frame.timestamp_s - start_s for frame in frames] == pytest.approx(
        np.divide(times_ns, 1e9), abs=2e-6
    )
    assert read_times_s(tmp_path, rate_hz=1) == list(range(8))


@pytest.mark.parametrize(
    "names", [["1.8", "1.9", "1.10", "1.11"], ["8.0", "9.0", "10.0"], ["0000000009", "0000000010"]]
)
def test_frame_numbers_are_not_times(tmp_path, names):
    frames = read_frames(write_drive(tmp_path, *make_drive(names)))
    assert [(frame.key, frame.timestamp_s) for frame in frames] == [(n, i / 10) for i, n in enumerate(names)]


def test_frame_cells_may_lose_trailing_zeros(tmp_path):
    scans, boxes = make_drive(["500.900", "501.000", "501.100"])
    assert read_times_s(write_drive(tmp_path, scans, boxes.astype({"frame": float}))) == [500.9, 501, 501.1]


@pytest.mark.parametrize("is_simultaneous", [True, False])
def test_ids_that_restart_in_each_class_are_separate_identities(tmp_path, caplog, is_simultaneous):
    caplog.set_level(logging.INFO)
    scans, boxes = make_drive()
    if not is_simultaneous:
        boxes = boxes[boxes.track_id != np.where(get_scan_indices(boxes) < 3, 2, 0)].copy()
    boxes.loc[boxes.track_id == 2, ["track_id", "category"]] = 0, "truck"
    table = prepare_and_read("frames", write_drive(tmp_path / "logs", scans, boxes), tmp_path / "out")[
        "train"
    ]
    assert set(zip(table.track_id, np.stack(table.box)[:, 1], strict=True)) == {
        ("car-0", -6),
        ("car-1", 0),
        ("truck-0", 6),
    }
    assert "--track-id-scope scene" in caplog.text


def test_relabelled_object_keeps_its_identity(tmp_path):
    scans, boxes = make_drive()
    boxes.loc[[9, 12, 15], "category"] = "van"
    root = write_drive(tmp_path, scans, boxes)
    assert read_frames(root)[-1].truth.track_ids == ["0", "1", "2"]
    assert read_frames(root, track_id_scope="class")[-1].truth.track_ids == ["van-0", "car-1", "car-2"]


@pytest.mark.parametrize("timed_files", [(), ("boxes",), ("found",), ("boxes", "found")])
def test_sparse_labels_track_every_scan_and_prepare_the_labelled(tmp_path, caplog, timed_files):
    scans, boxes = make_drive(12)
    timed = boxes.assign(timestamp_s=7 + get_scan_indices(boxes) / 20)
    labels, found = (timed if name in timed_files else boxes for name in ("boxes", "found"))
    root = write_drive(tmp_path / "logs", scans, labels[get_scan_indices(boxes) % 5 == 1])
    found.drop(columns="track_id").to_csv(detections := tmp_path / "found.csv", index=False)
    run(
        ["track", "frames", str(root), "--detections", str(detections), "--out", str(tmp_path / "tracks.csv")]
    )
    tracks = pd.read_csv(tmp_path / "tracks.csv")
    assert tracks.track.tolist() == [0, 1, 2] * 12 and "left out" not in caplog.text
    expected_times_s = timed.timestamp_s if timed_files else get_scan_indices(boxes) / 10
    np.testing.assert_allclose(tracks.timestamp_s, expected_times_s, atol=1e-9)
    table = prepare_and_read("frames", root, tmp_path / "out", "--detections", detections)["train"]
    assert list(table.frame.unique()) == ["0001", "0006", "0011"]
    assert "9 scans have no labels in boxes.csv, so their 27 detections are left out" in caplog.text


def write_poses(root, **columns):
    pd.DataFrame({"frame": range(6), "yaw": 0, **columns}).to_csv(root / "poses.csv", index=False)
    return root


def test_latitude_and_longitude_become_metres_but_are_rejected_as_x_and_y(tmp_path):
    root, steps = write_drive(tmp_path, *make_drive()), np.arange(6)
    latitude, longitude = 60 + 1e-5 * steps, 8.4 + 4e-5 * steps
    with pytest.raises(InputError, match="seem to be degrees"):
        LogSource(write_poses(root, x=latitude, y=longitude, z=110))
    frames = read_frames(write_poses(root, lat=latitude, lon=longitude, alt=110))
    # A degree is 111.3 km along a meridian, and half of that along the 60th parallel.
    steps_m = np.diff([frame.world_from_ego[:3, 3] for frame in frames], axis=0)
    np.testing.assert_allclose(steps_m, [[2.226, 1.113, 0]] * 5, atol=1e-3)


def test_title_above_the_poses_is_not_their_header(tmp_path):
    path = write_poses(write_drive(tmp_path, *make_drive()), x=range(6), y=0, z=0) / "poses.csv"
    path.write_text(f"One pose per frame\n{path.read_text()}")
    assert [frame.world_from_ego[0, 3] for frame in read_frames(tmp_path)] == list(range(6))


def test_noise_of_a_fixed_sensor_is_not_degrees(tmp_path):
    x_m, y_m = np.random.default_rng(0).normal([49, 8], 1e-3, (6, 2)).T
    assert len(read_frames(write_poses(write_drive(tmp_path, *make_drive()), x=x_m, y=y_m, z=0))) == 6


def test_scan_with_an_invalid_pose_is_skipped(tmp_path, caplog):
    root = write_poses(write_drive(tmp_path, *make_drive()), x=[0, 1, np.nan, 3, 4, 5], y=0, z=0)
    assert [frame.world_from_ego[0, 3] for frame in read_frames(root)] == [0, 1, 3, 4, 5]
    assert "1 of 6 scans" in caplog.text
    with pytest.raises(InputError, match="Add their poses"):
        LogSource(write_poses(root, frame=[0, 1], x=0, y=0, z=0))


@pytest.mark.parametrize(
    "options",
    [
        *("--rate-hz 10", "--bin-columns 4", "--bin-dtype float32", "--score-scale logit", "--min-score 0.5"),
        *("--no-intensity --intensity-max 255", "--no-intensity --intensity-field 3", "--overlap 3d"),
        *("--min-iou 0.5", "--context-points 9"),
    ],
)
def test_option_without_effect_is_rejected(tmp_path, options):
    root = write_drive(tmp_path / "logs", *make_timed_drive())
    with pytest.raises(InputError, match=f"{options.split()[-2]}.* no effect"):
        prepare_and_read("frames", root, tmp_path / "out", *options.split())
    assert not (tmp_path / "out").exists()


def test_min_score_applies_to_boxes_without_ids(tmp_path):
    scans, boxes = make_drive(2)
    root = write_drive(
        tmp_path / "logs", scans, boxes.drop(columns="track_id").assign(score=[0.25, 0.5, 1] * 2)
    )
    assert prepare_and_read("frames", root, tmp_path / "out", "--min-score", 0.5)["train"].score.tolist() == [
        1,
        1,
    ]
