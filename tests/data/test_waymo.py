import io
import pickle
import shutil
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings, extract_scene
from data_modules.frames import Boxes
from data_modules.sources.waymo import WaymoSource, protos
from data_modules.sources.waymo.fine_classes import vote
from data_modules.sources.waymo.objects import ObjectsIndex
from data_modules.sources.waymo.points import to_points
from data_modules.sources.waymo.records import LaserCalibration, Record, Sweep
from data_modules.sources.waymo.rows import TIMESTAMP, rows_by_frame
from reid_lightning.cli import run
from tests.reference.waymo_scene import make_scene
from tests.reference.waymo_writer import (
    frame_messages,
    write_download,
    write_objects,
    write_tfrecord,
    write_v1,
)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waymo")
    scenes = write_download(folder / "v2", train=1, val=1, frames=3)
    for split, scene in zip(("training", "validation"), scenes, strict=True):
        write_v1(folder / "v1" / split, scene)
    return folder, scenes


@pytest.fixture
def folder(downloads, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(downloads[0], tmp_path / "copy")


@pytest.fixture
def scene(downloads):
    return downloads[1][0]


def read_all(*args, **options):
    source = WaymoSource(*args, **options)
    return list(source.frames(source.scenes()["train"][0]))


def observations(scene, *args, **options):
    columns = extract_scene(scene.name, read_all(*args, **options), ExtractionSettings())
    return Counter(
        zip(columns["category"], [track is not None for track in columns["track_id"]], strict=True)
    )


def edit_objects(folder, change):
    path = folder / "v2/detections.bin"
    message = protos.Objects.FromString(path.read_bytes())
    change(message.objects)
    path.write_bytes(message.SerializeToString())
    return path


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_points_land_where_the_rays_hit_while_the_vehicle_turns(folder, scene, version):
    source = pickle.loads(pickle.dumps(WaymoSource(folder / version)))
    assert source.scenes() == {"train": ["1000_20_000_40_000"], "val": ["1001_20_000_40_000"]}
    assert source.describe()["version"] == version
    for frame, made in zip(source.frames(scene.name), scene.frames, strict=True):
        assert frame.key == str(made.timestamp_us)
        np.testing.assert_allclose(frame.points[:, :3], made.points, atol=1e-4)
        raw = np.concatenate([i[i[..., 0] > 0, 1] for images in made.returns.values() for i in images])
        np.testing.assert_allclose(frame.points[:, 3], np.tanh(raw), atol=1e-6)
        np.testing.assert_array_equal(frame.truth.boxes, [label.box for label in made.labels])
        np.testing.assert_array_equal(frame.world_from_ego, made.pose)
        assert frame.truth.track_ids == [label.id for label in made.labels]


def level_sweep(ranges, intensity=0.0, **more):
    """One level beam at the origin. Four columns look back-left, front-left, front-right and back-right."""
    image = np.zeros((1, len(ranges), 4), np.float32)
    image[0, :, 0], image[0, :, 1] = ranges, intensity
    return Sweep(2, LaserCalibration(np.eye(4), np.empty(0), (-0.1, 0.1)), [image], **more)


def test_columns_run_clockwise_from_behind_and_empty_pixels_are_dropped():
    points, _ = to_points([level_sweep([2**0.5, 8**0.5, -1, np.nan])], np.eye(4))
    np.testing.assert_allclose(points[:, :3], [[-1, 1, 0], [2, 2, 0]], atol=1e-6)


@given(st.lists(st.floats(-1, 12, width=32) | st.floats(0, width=32), min_size=1, max_size=50))
def test_intensity_is_tanh_within_zero_and_one(values):
    points, _ = to_points([level_sweep([1] * len(values), values)], np.eye(4))
    np.testing.assert_allclose(points[:, 3], np.tanh(np.maximum(values, 0)), atol=1e-6)
    assert 0 <= points[:, 3].min() <= points[:, 3].max() <= 1


def test_images_of_different_sizes_never_reach_compiled_code():
    with pytest.raises(ValueError, match="differ in size"):
        level_sweep([1, 1, 1], pixel_poses=np.zeros((1, 2, 6), np.float32))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_prepare_command_crops_points_and_pictures_of_the_right_objects(folder, scene, version, tmp_path):
    out = tmp_path / "out"
    run(["prepare", "waymo", str(folder / version), "--out", str(out), "--workers", "1", "--fine-classes"])
    rows = pq.read_table(out / "train").to_pylist()
    counts = Counter(row["category"] for row in rows)
    assert counts == {"car": 9, "truck": 3, "motorcycle": 3, "pedestrian": 6, "cyclist": 3}
    assert pq.read_table(out / "val").num_rows == 24
    colours = {label.id: label.colour for label in scene.frames[0].labels}
    for track in ("s0-o0", "s0-o1", "s0-o6"):
        views = [row for row in rows if row["track_id"] == track]
        np.testing.assert_allclose(views[0]["box"][:3], views[-1]["box"][:3], atol=1e-6)  # it is parked
        for row in views:
            image = Image.open(io.BytesIO(row["image"]))
            np.testing.assert_allclose(
                image.getpixel((image.width // 2, image.height // 2)), colours[track], atol=12
            )
            assert len(row["x"]) > 20


def test_signs_are_left_out_unless_asked_for(folder, scene):
    assert ("sign", True) not in observations(scene, folder / "v2")
    assert observations(scene, folder / "v2", signs=True)["sign", True] == 3


def test_a_detection_in_a_no_label_zone_is_not_a_false_positive(folder, scene):
    true = {("vehicle", True): 15, ("pedestrian", True): 6, ("cyclist", True): 3}
    assert observations(scene, folder / "v2", folder / "v2/detections.bin") == true | {("vehicle", False): 3}

    def flag_all(objects):
        for item in objects:
            item.overlap_with_nlz = True

    assert observations(scene, folder / "v2", edit_objects(folder, flag_all)) == true


def test_detected_vehicles_match_finer_classes(folder, scene):
    counts = observations(scene, folder / "v2", folder / "v2/detections.bin", fine_classes=True)
    assert [counts[name, True] for name in ("car", "truck", "motorcycle", "vehicle")] == [9, 3, 3, 0]
    assert counts["vehicle", False] == 3


def test_the_vote_counts_points_over_the_whole_track_and_ignores_the_road():
    def record(classes):
        labels = np.array([[[0, number] for number in classes]], np.int32)
        boxes = np.array([[0, 0, 0, 4, 4, 4, 0], [50, 0, 0, 4, 4, 4, 0]], float)
        sweep = level_sweep([1] * len(classes), segmentation=[labels])
        return Record(0, np.eye(4), [sweep], Boxes(boxes, ["vehicle"] * 2, ["near", "unseen"]))

    assert vote([record([1]), record([2, 2, 2, 18, 18, 18, 18]), record([1])]) == {"near": "truck"}
    assert vote([record([5, 5, 13, 13, 1, 1, 1])]) == {"near": "motorcycle"}


def test_a_download_without_cameras_gives_points(folder):
    for component in ("camera_image", "camera_calibration", "lidar_segmentation"):
        shutil.rmtree(folder / "v2/training" / component)
    assert [(len(frame.points) > 0, frame.cameras) for frame in read_all(folder / "v2")] == [(True, ())] * 3
    with pytest.raises(InputError, match=r"lidar_segmentation.*leave out --fine-classes"):
        WaymoSource(folder / "v2", fine_classes=True)


def test_missing_camera_files_are_named_unless_cameras_are_off(folder, scene):
    (folder / f"v2/training/camera_image/{scene.name}.parquet").unlink()
    with pytest.raises(InputError, match=r"camera_image.*--no-cameras"):
        WaymoSource(folder / "v2")
    assert read_all(folder / "v2", cameras=False)[0].cameras == ()


@pytest.mark.parametrize("place", ["train", "Training", "training_0007", "individual_files/training"])
def test_split_folders_as_people_download_them(tmp_path, scene, place):
    path = write_v1(tmp_path / place, scene)
    path.rename(path.with_name("renamed.tfrecord"))
    (path.parent / "._renamed.tfrecord").write_bytes(b"macOS")
    assert WaymoSource(tmp_path).scenes() == WaymoSource(tmp_path / place).scenes() == {"train": [scene.name]}


def test_wrong_folders_are_explained(folder, scene):
    with pytest.raises(InputError, match="no folder"):
        WaymoSource(folder / "absent")
    with pytest.raises(InputError, match="no Waymo segments"):
        WaymoSource(folder)
    write_v1(folder / "v1/validation", scene)
    with pytest.raises(InputError, match="same segment"):
        WaymoSource(folder / "v1")
    write_v1(folder / "v2/training", scene)
    with pytest.raises(InputError, match="both v1"):
        WaymoSource(folder / "v2")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:], "record 3 fails its checksum"),
        (lambda data: bytes([data[0] ^ 1]) + data[1:], "record 1 has no valid TFRecord header"),
        (lambda data: data[:-2], "record 3 is cut off"),
        (lambda data: data + data, "not in time order"),
        (lambda data: b"", "record 1 has no valid"),
    ],
)
def test_a_damaged_tfrecord_is_named(folder, damage, message):
    path = next(folder.glob("v1/training/*"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name}.*{message}"):
        read_all(folder / "v1")


def test_a_frame_that_lacks_a_laser_is_refused(tmp_path, scene):
    messages = frame_messages(scene)
    del messages[1].lasers[4]
    write_tfrecord(tmp_path / "training/a.tfrecord", messages)
    with pytest.raises(InputError, match=r"a\.tfrecord.*no range image from the REAR laser"):
        read_all(tmp_path)


def test_a_segment_name_cannot_lead_out_of_the_output_folder(tmp_path, scene):
    write_tfrecord(tmp_path / "training/a.tfrecord", frame_messages(replace(scene, name="../up")))
    with pytest.raises(InputError, match="plain segment name"):
        WaymoSource(tmp_path)


def test_a_damaged_image_is_named(tmp_path, scene):
    messages = frame_messages(scene)
    messages[0].images[0].image = messages[0].images[0].image[:900]
    write_tfrecord(tmp_path / "training/a.tfrecord", messages)
    with pytest.raises(InputError, match=r"a\.tfrecord"):
        read_all(tmp_path)[0].cameras[0].load_image()


@pytest.mark.parametrize("component", ["lidar", "lidar_pose", "lidar_box", "vehicle_pose", "camera_image"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "other"])
def test_a_damaged_component_is_named(folder, scene, component, damage):
    path = folder / f"v2/training/{component}/{scene.name}.parquet"
    data = bytearray(path.read_bytes())
    columns = pq.read_metadata(path).row_group(0)
    data[columns.column(columns.num_columns - 1).data_page_offset - 3] ^= 1
    path.write_bytes(data[:-20] if damage == "cut" else data)
    if damage == "other":
        pq.write_table(pa.table({"a": [1]}), path)
    with pytest.raises(InputError, match=f"{component}/{path.name}"):
        read_all(folder / "v2")


@pytest.mark.parametrize("component", ["lidar", "lidar_pose", "vehicle_pose"])
def test_a_frame_missing_from_one_component_is_never_skipped(folder, scene, component):
    path = folder / f"v2/training/{component}/{scene.name}.parquet"
    pq.write_table(pq.read_table(path).filter(pc.field(TIMESTAMP) != scene.frames[1].timestamp_us), path)
    with pytest.raises(InputError, match=f"{component}/{path.name}"):
        read_all(folder / "v2")


@given(st.lists(st.integers(0, 6), max_size=25), st.sets(st.integers(0, 7)), st.integers(1, 9))
def test_rows_come_by_frame_in_any_file_order(tmp_path_factory, times, wanted, group):
    path = tmp_path_factory.mktemp("rows") / "a.parquet"
    table = pa.table({TIMESTAMP: pa.array(times, pa.int64()), "row": np.arange(len(times))})
    pq.write_table(table, path, row_group_size=group)
    found = [[row["row"][0].as_py() for row in rows] for rows in rows_by_frame(path, ["row"], sorted(wanted))]
    assert found == [[row for row, time in enumerate(times) if time == frame] for frame in sorted(wanted)]


def test_a_file_in_reverse_order_streams_in_a_fraction_of_its_size(tmp_path):
    values = np.random.default_rng(0).random((100, 200_000), np.float32)
    table = pa.table({TIMESTAMP: np.arange(100)[::-1], "values": list(values)})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, data_page_size=2**18)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        for frame, (row,) in enumerate(rows_by_frame(tmp_path / "a.parquet", ["values"], range(100))):
            np.testing.assert_array_equal(row["values"][0].values, values[99 - frame])
            held = pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[1]
            assert held < values.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_partial_download_is_reported(folder, scene, caplog):
    (folder / f"v2/training/lidar_pose/{scene.name}.parquet").unlink()
    with pytest.raises(InputError, match=r"lidar_pose.*is missing"):
        WaymoSource(folder / "v2")
    (folder / f"v2/training/lidar/{scene.name}.parquet").unlink()
    assert list(WaymoSource(folder / "v2").scenes()) == ["val"]
    assert "1 segment(s) with boxes but no scans" in caplog.text


def test_segments_without_detections_are_left_out_with_a_warning(folder, downloads, caplog):
    source = WaymoSource(folder / "v2", write_objects(folder / "val.bin", downloads[1][1:]))
    assert list(source.scenes()) == ["val"]
    assert "Leaving out 1 of 2 segments" in caplog.text
    assert source.describe() != WaymoSource(folder / "v2", folder / "v2/detections.bin").describe()
    with pytest.raises(InputError, match="none of the segments"):
        WaymoSource(folder / "v2", write_objects(folder / "other.bin", [make_scene(9, 1)]))


def test_a_folder_of_detections_must_not_repeat_a_segment(folder, downloads):
    for index, scene in enumerate(downloads[1]):
        write_objects(folder / f"{index}.bin", [scene])
    assert list(WaymoSource(folder / "v2", folder).scenes()) == ["train", "val"]
    shutil.copy(folder / "0.bin", folder / "again.BIN")
    with pytest.raises(InputError, match="Give only one"):
        WaymoSource(folder / "v2", folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda item: item.object.box.ClearField("height"), "a size <= 0"),
        (lambda item: item.object.ClearField("type"), "a type other than"),
        (lambda item: setattr(item, "score", np.nan), "not finite"),
        (lambda item: setattr(item, "frame_timestamp_micros", 1550), "at the time 1550"),
    ],
)
def test_one_invalid_detection_is_skipped_and_a_majority_is_rejected(folder, caplog, change, message):
    def count_detections(path):
        return sum(len(frame.detections) for frame in read_all(folder / "v2", path))

    expected_count = count_detections(folder / "v2/detections.bin") - 1
    assert count_detections(edit_objects(folder, lambda objects: change(objects[0]))) == expected_count
    assert f"1 of {expected_count + 1} " in caplog.text and message in caplog.text
    with pytest.raises(InputError, match=message):
        count_detections(edit_objects(folder, lambda objects: list(map(change, objects))))


def test_detection_without_segment_name_is_rejected(folder):
    with pytest.raises(InputError, match="no context_name"):
        read_all(folder / "v2", edit_objects(folder, lambda objects: objects[0].ClearField("context_name")))


@pytest.mark.parametrize("content", [b"", b'{"results": {}}', b"\x0a\x7f\x01", b"\x0a" + b"\xff" * 30])
def test_a_file_that_is_not_objects_is_refused(tmp_path, content):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.bin is not a Waymo Objects file"):
        ObjectsIndex(tmp_path / "a.bin")


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "ab"]), st.integers(-1, 2)), min_size=1))
def test_the_index_finds_interleaved_segments(tmp_path_factory, keys):
    message = protos.Objects()
    for x, (name, time) in enumerate(keys):
        box = {"center_x": x, "length": 4, "width": 2, "height": 1}
        message.objects.add(context_name=name, frame_timestamp_micros=time, object={"type": 1, "box": box})
    path = tmp_path_factory.mktemp("objects") / "a.bin"
    path.write_bytes(message.SerializeToString())
    index = ObjectsIndex(path)
    found = [(name, time, item.boxes) for name in index.segments for time, item in index.read(name).items()]
    assert {x: (name, time) for name, time, boxes in found for x in boxes.boxes[:, 0]} == dict(
        enumerate(keys)
    )
    assert all((boxes.scores == 1).all() for _, _, boxes in found)  # Waymo's default score
