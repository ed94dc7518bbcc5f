"""Scan files as sensors and scripts write them: PCD headers, `.bin` layouts, fields and map coordinates."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pypcd4 import Encoding, PointCloud

from data_modules.errors import InputError
from data_modules.sources.logs import LogSource
from data_modules.sources.sensor_files import read_scan
from data_modules.validation.scans import BIN_DTYPES, infer_bin_layout
from reid_lightning.cli import run
from tests.reference.logs import make_bin_writer, make_drive, write_drive
from tests.reference.prepared import prepare_and_read

POINTS = np.array([[1, 2, 3, 0.5], [-4, 5, 6.25, 1]], np.float32)
TEXT = b"1 2 3 0.5\n-4 5 6.25 1\n"
XYZI = "FIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\n"
PADDED = b"".join(row[:3].tobytes() + bytes(4) + row[3:].tobytes() for row in POINTS)
PADDED_FIELDS = "FIELDS x y z _ intensity _\nSIZE 4 4 4 1 4 1\nTYPE F F F U F U\nCOUNT 1 1 1 4 1 0\n"
UTM_OFFSET_M = np.array([412_345.0, 5_612_345.0, 40.0])


def read_frames(root, **options):
    return list(LogSource(root, **options).frames("drive"))


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (f"VERSION .5\n{XYZI}COUNT 1 1 1 1\nWIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n", TEXT),
        ("# .PCD v.5\nCOLUMNS x y z intensity\nPOINTS 2\nDATA ascii\n", TEXT),
        (f"VERSION 0.6\n{XYZI}WIDTH 1\nHEIGHT 2\nDATA binary\n", POINTS.tobytes() + bytes(100)),
        (f"{XYZI}POINTS 2\nDATA ascii\n".replace("\n", "\r\n"), b"1\t2  3 0.5 \r\n\r\n-4 5 6.25 1"),
        (f"{PADDED_FIELDS}POINTS 2\nDATA binary\n", PADDED),
        (f"{PADDED_FIELDS}POINTS 2\nDATA ascii\n", TEXT),
        (f"{PADDED_FIELDS.replace('_', 'température(°C)')}POINTS 2\nDATA binary\n", PADDED),
        (
            "FIELDS X Y Z rgb Intensity\nTYPE F F F U F\nPOINTS 2\nDATA ascii\n",
            b"1 2 3 4.2e+06 0.5\n-4 5 6.25 nan 1\n",
        ),
    ],
    ids=["v0.5", "columns", "v0.6", "whitespace", "count 0", "text padding", "repeated name", "rgb"],
)
def test_pcd_header_variants_give_the_same_points(tmp_path, header, body):
    (tmp_path / "0.pcd").write_bytes(header.encode() + body)
    np.testing.assert_array_equal(read_scan(tmp_path / "0.pcd", 4), POINTS)


@pytest.mark.parametrize(
    ("name", "content", "message", "is_damaged"),
    [
        ("0.pcd", f"{XYZI}POINTS 3\nDATA ascii\n".encode() + TEXT, "last of its 3 points", True),
        ("0.pcd", f"{XYZI}POINTS 3\nDATA binary\n".encode() + POINTS.tobytes(), "32 of 48 bytes", True),
        ("0.pcd", f"{XYZI}POINTS 2\nDATA zstd\n".encode(), "DATA must be one of", False),
        ("0.pcd", f"{XYZI}COUNT 1 1\nPOINTS 2\nDATA ascii\n".encode(), "one entry per field", False),
        ("0.pcd", b"FIELDS x y z\nPOINTS 2\nDATA ascii\n" + TEXT, "lines have 4 values", False),
        ("0.pcd", TEXT, "no PCD header", False),
        ("0.ply", TEXT, "no PLY header", False),
        ("0.npy", TEXT, "magic string", False),
    ],
)
def test_only_a_damaged_file_is_to_be_copied_again(tmp_path, name, content, message, is_damaged):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        read_scan(tmp_path / name, 4)
    assert ("download it again" in str(error.value)) == is_damaged


def test_organised_npy_is_flattened(tmp_path):
    np.save(tmp_path / "0.npy", POINTS.reshape(2, 1, 4))
    np.testing.assert_array_equal(read_scan(tmp_path / "0.npy", 4), POINTS)


@pytest.mark.parametrize("dtype", BIN_DTYPES)
@pytest.mark.parametrize("column_count", range(3, 9))
def test_bin_layout_is_inferred_and_logged(tmp_path, caplog, column_count, dtype):
    caplog.set_level(logging.INFO)
    scans, boxes = make_drive(2)
    frames = read_frames(write_drive(tmp_path, scans, boxes, make_bin_writer(column_count, dtype)))
    np.testing.assert_array_equal(frames[1].points, scans["0001"][:, :column_count])
    is_default = (column_count, dtype) == (4, "float32")
    assert (f"{column_count} {dtype} values per point. `--bin-columns`" in caplog.text) != is_default


@pytest.mark.parametrize("padding", [0, 1])
def test_intensity_follows_the_padding_of_raw_pcl_points(tmp_path, caplog, padding):
    def write_pcl_points(stem, points):
        np.insert(points, [3, 4, 4, 4], [padding, 0, 0, 0], axis=1).astype(np.float32).tofile(f"{stem}.bin")

    caplog.set_level(logging.INFO)
    scans, boxes = make_drive(2)
    frames = read_frames(write_drive(tmp_path, scans, boxes, write_pcl_points))
    np.testing.assert_array_equal(frames[1].points, scans["0001"])
    assert "field `4`" in caplog.text


@pytest.mark.parametrize("miss", [0, np.nan])
def test_alternating_lasers_do_not_double_the_column_count(miss):
    azimuth, elevation = np.meshgrid(np.linspace(0, 6.28, 400), np.radians([-15, 1, -9, 7]), indexing="ij")
    range_m = np.where(elevation < 0, 1.8 / np.abs(np.tan(elevation)), 25 + 5 * np.sin(3 * azimuth))
    points = (
        np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation), azimuth / 99], -1) * range_m[..., None]
    )
    points[100:350, 1::2, :3] = miss
    assert infer_bin_layout(points.astype("f4").tobytes()) == (4, "float32")


def test_bin_layout_of_real_scans(real_data, tmp_path):
    kitti = np.fromfile(real_data / "kitti-tracking/training/velodyne/0000/000100.bin", "f4").reshape(-1, 4)
    nuscenes = np.fromfile(next(real_data.glob("nuscenes/samples/LIDAR_TOP/*")), "f4").reshape(-1, 5)
    for points in (kitti, nuscenes):
        for layout in ((count, dtype) for count in range(3, 9) for dtype in BIN_DTYPES):
            make_bin_writer(*layout)(tmp_path / "0", points)
            assert infer_bin_layout((tmp_path / "0.bin").read_bytes()) == layout


@pytest.mark.parametrize("options", [{"bin_columns": 4}, {"bin_dtype": "float64"}])
def test_layout_option_that_misreads_the_file_is_rejected(tmp_path, options):
    root = write_drive(tmp_path, *make_drive(2), make_bin_writer(5, "float32"))
    with pytest.raises(InputError, match="has 5 float32 values per point, not"):
        LogSource(root, intensity=False, **options)


def test_scene_with_another_layout_is_rejected(tmp_path):
    for name, frame_count, column_count in (("a", 12, 4), ("b", 2, 5)):
        write_drive(tmp_path / name, *make_drive(frame_count), make_bin_writer(column_count, "float32"))
        (tmp_path / name / "drive").rename(tmp_path / name / "scans")
    with pytest.raises(InputError, match="different layouts separately"):
        next(LogSource(tmp_path, intensity=False).frames("b"))


def write_ouster_pcd(stem, points, reflectivity_scale=255):
    photon_counts = points[:, 3] * 9000
    columns = np.column_stack([points[:, :3], photon_counts, points[:, 3] * reflectivity_scale])
    cloud = PointCloud.from_points(columns, ("x", "y", "z", "intensity", "reflectivity"), [np.float32] * 5)
    cloud.save(Path(f"{stem}.pcd"), Encoding.BINARY_COMPRESSED)


@pytest.mark.parametrize(
    ("options", "reflectivity_scale", "expected_scale"),
    [
        ({"intensity_max": 255}, 255, 1),
        ({"intensity_max": 18000}, 255, 0.5),
        ({"intensity_max": 18000}, 0, 0.5),
        ({"intensity_max": 18000, "intensity_field": "Intensity"}, 18000, 0.5),
    ],
)
def test_intensity_field_is_the_one_that_fits_the_scale(
    tmp_path, options, reflectivity_scale, expected_scale
):
    scans, boxes = make_drive(2)
    write_drive(tmp_path, scans, boxes, lambda *scan: write_ouster_pcd(*scan, reflectivity_scale))
    points = read_frames(tmp_path, **options)[0].points
    np.testing.assert_allclose(points[:, 3], scans["0000"][:, 3] * expected_scale, atol=1e-6)


def test_intensity_errors_suggest_only_values_that_fit(tmp_path):
    root = write_drive(tmp_path, *make_drive(2), write_ouster_pcd)
    with pytest.raises(InputError, match="0 to 9000, not 0 to 1") as error:
        LogSource(root, intensity_field="intensity")
    assert "often 255" not in str(error.value)
    with pytest.raises(InputError, match="0 to 255, not 0 to 65535"):
        LogSource(root, intensity_field="reflectivity", intensity_max=65535)
    with pytest.raises(InputError, match="Did you mean 'reflectivity'"):
        LogSource(root, intensity_field="reflectivty")


def test_single_intensity_outliers_do_not_reject_a_scan(tmp_path):
    scans, boxes = make_drive(2)
    scans["0000"][:3, 3] = np.nan, -1, 255
    points = read_frames(write_drive(tmp_path, scans, boxes))[0].points
    assert points[:, 3].tolist() == [0, 1, *scans["0000"][3:, 3]]


def write_map_drive(root, offset_m, dtypes=("f8",)):
    scans, boxes = make_drive()
    scans = {name: points + [*offset_m, 0] for name, points in scans.items()}  # noqa: RUF005
    for dtype in dtypes:
        scans = {name: points.astype(dtype) for name, points in scans.items()}
    boxes[["x", "y", "z"]] += offset_m
    return write_drive(root, scans, boxes), boxes


@pytest.mark.parametrize(
    ("offset_m", "has_poses"), [(UTM_OFFSET_M, False), (UTM_OFFSET_M, True), (np.array([150, 80, 0]), True)]
)
def test_map_coordinates_give_the_crops_of_the_sensor_frame(tmp_path, offset_m, has_poses):
    expected = prepare_and_read("frames", write_drive(tmp_path / "a", *make_drive()), tmp_path / "a-out")[
        "train"
    ]
    root, boxes = write_map_drive(tmp_path / "b", offset_m)
    if has_poses:
        poses = {"frame": boxes.frame.unique(), **dict(zip("xyz", offset_m, strict=True)), "yaw": 1}
        pd.DataFrame(poses).to_csv(root / "poses.csv", index=False)
    table = prepare_and_read("frames", root, tmp_path / "b-out")["train"]
    for name in ("x", "y", "z", "intensity"):
        np.testing.assert_array_equal(np.stack(table[name]), np.stack(expected[name]))
    np.testing.assert_allclose(np.stack(table.box)[:, :3], boxes[["x", "y", "z"]], atol=1e-6, rtol=0)
    np.testing.assert_allclose(table.range_m, expected.range_m, atol=1e-4 if has_poses else 10)
    run(["track", "frames", str(root), "--out", str(tmp_path / "tracks.csv")])
    tracks = pd.read_csv(tmp_path / "tracks.csv")
    assert tracks.track.tolist() == [0, 1, 2] * 6 and tracks.y.tolist() == boxes.y.tolist()


@pytest.mark.parametrize("dtypes", [("f4",), ("f4", "f8")])
def test_map_coordinates_rounded_by_float32_are_rejected(tmp_path, dtypes):
    with pytest.raises(InputError, match=r"float32 has rounded to 0\.5 m"):
        LogSource(write_map_drive(tmp_path, UTM_OFFSET_M, dtypes)[0])


def test_map_boxes_with_sensor_frame_scans_are_rejected(tmp_path):
    scans, boxes = make_drive()
    boxes[["x", "y", "z"]] += UTM_OFFSET_M
    with pytest.raises(InputError, match="in one frame"):
        LogSource(write_drive(tmp_path, scans, boxes))
