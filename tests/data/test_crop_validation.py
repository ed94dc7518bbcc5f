"""Arrays, tables and extracted frames pass through the same checks, and give the same results."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data_modules.crops import Inputs, check_readable, gather_crops
from data_modules.errors import InputError
from data_modules.extraction import ExtractionSettings, extract_scene
from data_modules.frames import Boxes, Frame
from data_modules.geometry import crop_boxes
from data_modules.pairs import read_pairs
from data_modules.ragged import Ragged
from data_modules.records import InputSpec
from data_modules.reid_module import ReIDDataModule
from data_modules.sources.kitti import KittiSource
from data_modules.store import open_table
from data_modules.table import write_table
from data_modules.validation.boxes import check_box_origin, count_origin_votes
from data_modules.validation.crops import check_centred
from data_modules.validation.intensity import find_intensity_fault
from data_modules.validation.points import clean_crops
from reid_lightning import Matcher, models
from reid_lightning.models.ct3d import CT3D
from reid_lightning.refiner import BoxRefiner
from tests.reference.toys import disturb_norms, toy_rows, write_rows

AXES = ("x", "y", "z", "intensity")
BOX = [5.0, 0, 0, 4, 4, 4, 0]
ROWS = [row | {"box": BOX} for row in toy_rows(identities=6, false=4)]
CAR_SIZE_M = np.array([4.4, 1.8, 1.5])


def pad_with(value):
    return lambda cloud, size: np.pad(cloud, ((0, size - len(cloud)), (0, 0)), constant_values=value)


def pad_by_repeating(mode):
    return lambda cloud, size: np.pad(cloud, ((0, size - len(cloud)), (0, 0)), mode)


PADDINGS = {
    **{str(value): pad_with(value) for value in (0, np.nan, -1, -999, np.inf)},
    **{mode: pad_by_repeating(mode) for mode in ("wrap", "edge", "symmetric")},
    "zeros first": lambda cloud, size: np.pad(cloud, ((size - len(cloud), 0), (0, 0))),
    "edge first": lambda cloud, size: np.pad(cloud, ((size - len(cloud), 0), (0, 0)), "edge"),
    "random copies": lambda cloud, size: np.vstack(
        [cloud, np.random.default_rng(0).choice(cloud, size - len(cloud))]
    ),
}


def get_cloud(row):
    return np.array([row[axis] for axis in AXES], np.float32).T


def set_cloud(row, cloud):
    return row | dict(zip(AXES, cloud.T.tolist(), strict=True))


def pack_clouds(clouds):
    return Ragged.from_counts(np.concatenate(clouds, dtype=np.float32), [len(cloud) for cloud in clouds])


def make_cars(count, point_count=200, size_m=CAR_SIZE_M):
    points = np.random.default_rng(0).uniform([*-size_m / 2, 0], [*size_m / 2, 1], (count, point_count, 4))
    return list(points.astype(np.float32))


def make_scene(count=4):
    """A scan and its boxes, the first of which contains the origin."""
    boxes = np.array([[10.0 * i + 1, 0, 0, *CAR_SIZE_M * 1.01, 0] for i in range(count)])
    return np.vstack(
        [car + np.r_[box[:3], 0] for car, box in zip(make_cars(count), boxes, strict=True)]
    ), boxes


def open_clouds(path, clouds, **columns):
    write_table(path, {"observation_id": range(len(clouds)), "points": clouds, **columns}, {})
    return open_table(path)


def make_matcher(encoder, head):
    return Matcher(disturb_norms(models.Network(encoder, head(encoder.dim))))


@pytest.fixture(scope="module")
def matcher():
    torch.manual_seed(0)
    return make_matcher(models.FastEncoder(members=1), models.CommitteeHead)


@pytest.fixture(scope="module")
def compute_logits(matcher):
    gallery = matcher.encode(make_cars(3))
    return lambda encodings: matcher.score(encodings, gallery)


@pytest.fixture(scope="module")
def expected_logits(matcher, compute_logits):
    logits = compute_logits(matcher.encode(map(get_cloud, ROWS)))
    assert logits.std() > 1e-3
    return logits


@settings(max_examples=25)
@given(
    order=st.permutations(range(len(ROWS))),
    padding=st.sampled_from([None, *PADDINGS]),
    extra_count=st.integers(0, 70),
    outlier=st.sampled_from(
        [
            None,
            [np.nan, 0, 1, 0.5],
            [1, 900, 0, 0.5],
            [1, 0, 0.5, np.nan],
            {"timestamp_s": np.nan},
            {"timestamp_s": 1e18},
            {"box": [0.0] * 7},
            {"box": [np.nan, *BOX[1:]]},
        ]
    ),
    dtype=st.sampled_from(["float32", "float64"]),
    shard_count=st.integers(1, 4),
)
def test_harmless_changes_leave_logits_and_tables_unchanged(
    order,
    padding,
    extra_count,
    outlier,
    dtype,
    shard_count,
    matcher,
    compute_logits,
    expected_logits,
    tmp_path_factory,
):
    rows, clouds = [ROWS[i] for i in order], [get_cloud(ROWS[i]).astype(dtype) for i in order]
    if isinstance(outlier, dict):
        rows[0] = rows[0] | outlier
    elif outlier:
        clouds[0] = np.insert(clouds[0], 1, outlier, axis=0)
    if padding:
        size = max(map(len, clouds)) + extra_count
        clouds = np.stack([PADDINGS[padding](cloud, size) for cloud in clouds])
    np.testing.assert_allclose(compute_logits(matcher.encode(clouds)), expected_logits[order], atol=1e-5)

    directory, rows = tmp_path_factory.mktemp("shards"), list(map(set_cloud, rows, clouds))
    for index in range(shard_count):
        shard = pa.Table.from_pylist(rows[index::shard_count])
        types = [
            (f.name, pa.list_(pa.type_for_alias(dtype)) if f.name in AXES else f.type) for f in shard.schema
        ]
        pq.write_table(shard.cast(pa.schema(types)), directory / f"{index}.parquet")
    table = open_table(directory)
    assert table.ids.tolist() == [row["observation_id"] for row in ROWS]
    assert table.identity.tolist() == [int(row["track_id"] or -1) for row in ROWS]
    for index, row in enumerate(ROWS):
        np.testing.assert_array_equal(table.clouds["points"][index], get_cloud(row))
    encodings = matcher.encode_rows(table, np.arange(len(table)))
    np.testing.assert_allclose(compute_logits(encodings), expected_logits, atol=1e-5)


@pytest.mark.parametrize("padding", PADDINGS)
def test_padding_is_removed_exactly(padding):
    clouds = [*map(get_cloud, ROWS), *make_cars(1, 1), *make_cars(1, 1023)]
    cleaned, statistics = clean_crops(pack_clouds([PADDINGS[padding](cloud, 1024) for cloud in clouds]))
    np.testing.assert_array_equal(cleaned.values, np.concatenate(clouds))
    assert cleaned.counts.tolist() == [*map(len, clouds)] and not statistics["invalid_count"].any()


@pytest.mark.parametrize("origin_m", [[12, -4, -1], [0.5, 3.5, -1], [0, 0, 0.75]])
def test_zeros_appended_before_the_move_to_the_box_frame_are_removed(origin_m):
    cars, shift = [*make_cars(2), np.empty((0, 4))], np.r_[origin_m, 0]
    cleaned, _ = clean_crops(pack_clouds([pad_with(0)(car + shift, 256) - shift for car in cars]))
    np.testing.assert_allclose(cleaned.values, np.concatenate(cars), atol=1e-6)


def test_shuffled_copies_are_removed_but_dual_returns_are_kept():
    (car,) = make_cars(1, 50)
    resampled = np.random.default_rng(0).choice(car, 1024)
    dual_returns = np.vstack([car[:1], np.repeat(car[1:-1], 2, axis=0), car[-1:]])
    assert clean_crops(pack_clouds([resampled, dual_returns]))[0].counts.tolist() == [50, 98]


def test_point_counts_tensors_and_masked_arrays(matcher, compute_logits, expected_logits):
    clouds = [*map(get_cloud, ROWS)]
    counts, arbitrary = np.array([*map(len, clouds)]), np.stack(make_cars(len(clouds), 300))
    for padded, cloud in zip(arbitrary, clouds, strict=True):
        padded[: len(cloud)] = cloud
    mask = np.broadcast_to((np.arange(300) >= counts[:, None])[..., None], arbitrary.shape)
    for encodings in (
        matcher.encode(arbitrary, point_counts=counts),
        matcher.encode(torch.tensor(arbitrary), point_counts=torch.tensor(counts)),
        matcher.encode([PADDINGS["zeros first"](cloud, 300) for cloud in clouds], point_counts=counts),
        matcher.encode(np.ma.array(arbitrary, mask=mask)),
    ):
        np.testing.assert_allclose(compute_logits(encodings), expected_logits, atol=1e-5)
    rounded = torch.tensor(arbitrary).bfloat16()
    np.testing.assert_array_equal(*(compute_logits(matcher.encode(t)) for t in (rounded, rounded.float())))


def test_scan_padding_and_an_invalid_box_change_no_other_result(matcher, compute_logits, caplog):
    (scan, boxes), refiner = make_scene(), BoxRefiner(CT3D(points=8, dim=16, layers=1))
    padded = np.vstack([scan, np.zeros((500, 4)), np.full((500, 4), np.nan)])
    with_invalid = np.vstack([boxes, [[np.nan] * 7, [11, 0, 0, 4, 0, 1.5, 0]]])
    logits = compute_logits(matcher.encode_frame(padded, with_invalid))
    np.testing.assert_allclose(logits[:4], compute_logits(matcher.encode_frame(scan, boxes)), atol=1e-5)
    assert logits[:4].all() and not logits[4:].any() and "2 of 6 boxes" in caplog.text
    refined, confidence = refiner.refine(padded, with_invalid)
    np.testing.assert_array_equal(refined, np.vstack([refiner(scan, boxes), with_invalid[4:]]))
    assert confidence[:4].all() and not confidence[4:].any()


@pytest.mark.parametrize("value", [0, 0.5, 1])
def test_constant_intensity_is_an_error_only_for_a_model_that_reads_it(value, matcher, tmp_path):
    clouds, (scan, boxes) = np.stack(make_cars(30)), make_scene()
    clouds[..., 3] = scan[:, 3] = value
    clouds[0, 0, 3] = 0.25  # one outlier does not hide the fault
    table = open_clouds(tmp_path / "t.parquet", clouds)
    calls = (
        lambda model: model.encode(clouds),
        lambda model: model.encode_rows(table, np.arange(2)),
        lambda model: model.encode_frame(scan, boxes),
    )
    for call in calls:
        with pytest.raises(InputError, match=rf"intensity is constant \({value}\)"):
            call(matcher)
        assert len(call(make_matcher(models.PointTransformer(points=32), models.RTMM)))
    with pytest.raises(InputError, match=r"constant.*--model\.intensity"):
        BoxRefiner(CT3D(points=8, dim=16, layers=1, intensity=True))(scan, boxes)


def test_a_crop_without_intensity_is_empty_for_a_model_that_reads_it(
    matcher, compute_logits, tmp_path, caplog
):
    cars = make_cars(30)
    expected = compute_logits(matcher.encode(cars))
    cars[4][:, 3], expected[4] = np.nan, 0
    np.testing.assert_allclose(compute_logits(matcher.encode(cars)), expected, atol=1e-5)
    assert "1 of 30 crops have no intensity" in caplog.text
    table = open_clouds(tmp_path / "t.parquet", cars)
    np.testing.assert_allclose(compute_logits(matcher.encode_rows(table, np.arange(30))), expected, atol=1e-5)
    assert gather_crops(table, np.array([4]), Inputs(points=16)).counts.tolist() == [200]


def test_dark_objects_are_accepted(matcher):
    assert len(matcher.encode(np.stack(make_cars(3, 100)) * [1, 1, 1, 0])) == 3
    scan, boxes = make_scene(8)
    scan[:800, 3] = 0
    assert len(matcher.encode_frame(scan, boxes[:4])) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row | {"intensity": None},
        lambda row: row | {"intensity": [np.nan] * len(row["x"])},
        lambda row: row | {"intensity": [0.5] * len(row["x"])},
        lambda row: {name: value for name, value in row.items() if name != "intensity"},
    ],
)
def test_a_shard_without_intensity_is_named_and_trains_without_it(change, tmp_path):
    rows = toy_rows(identities=40)
    write_rows(tmp_path / "train/a.parquet", rows[8:])
    write_rows(tmp_path / "train/b.parquet", [*map(change, rows[:8])])
    write_rows(tmp_path / "val.parquet", toy_rows(seed=1, scene="v"))

    def set_up_training(intensity):
        module = ReIDDataModule(tmp_path, intensity=intensity)
        module.set_input_spec(InputSpec(Inputs(points=16, intensity=True)))
        return module.train_dataloader().metadata.inputs

    with pytest.raises(InputError, match=r"intensity is (absent|constant).*b\.parquet"):
        set_up_training(intensity=True)
    assert not set_up_training(intensity=False).intensity


@pytest.mark.parametrize(("shift_m", "message"), [(0.75, "box bottom"), (-0.95, "the sensor")])
def test_another_z_origin_is_an_error(shift_m, message, matcher, tmp_path):
    clouds = np.stack(make_cars(6)) + np.eye(4)[2] * shift_m
    for call in (
        lambda: matcher.encode(clouds[:2]),
        lambda: matcher.encode([PADDINGS["0"](cloud, 1024) for cloud in clouds]),
        lambda: open_clouds(tmp_path / "t.parquet", clouds),
        lambda: open_clouds(tmp_path / "u.parquet", [*clouds, *make_cars(50)], scene=["a"] * 6 + ["b"] * 50),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_boxes_show_the_z_origin_of_low_objects(tmp_path):
    size_m = np.array([0.5, 2, 0.9])
    barriers = np.stack(make_cars(6, size_m=size_m)) + np.eye(4)[2] * 0.45
    with pytest.raises(InputError, match="box bottom"):
        open_clouds(tmp_path / "t.parquet", barriers, box=[[9, 9, 0, *size_m, 0]] * 6)


def test_boxes_with_z_at_the_bottom_are_an_error(matcher):
    scan, boxes = make_scene()
    for call in (matcher.encode_frame, BoxRefiner(CT3D(points=8, dim=16, layers=1))):
        with pytest.raises(InputError, match="box bottom"):
            call(scan, boxes - np.eye(7)[2] * 0.75)
        assert len(call(scan[scan[:, 2] > 0], boxes)) == 4  # behind a wall


@pytest.mark.parametrize("size_m", [(4.4, 1.8, 1.5), (0.7, 0.7, 2), (6, 2.1, 3.4), (12, 2.5, 4.4)])
@pytest.mark.parametrize("side", [1, -1])
def test_half_occluded_objects_are_accepted(size_m, side, matcher):
    assert len(matcher.encode([c[side * c[:, 2] > 0] for c in make_cars(12, size_m=np.array(size_m))])) == 12


def test_the_end_of_a_tram_is_accepted_everywhere(matcher, tmp_path):
    ends = np.stack(make_cars(12, size_m=np.array([2, 2.4, 3.2]))) - np.eye(4)[0] * 13
    truth = Boxes(np.array([[30, 0, 0, 29, 2.5, 3.4, 0]]), ["tram"], ["1"])
    frames = [Frame(str(i), i, end + np.eye(4)[0] * 30, truth) for i, end in enumerate(ends)]
    columns = extract_scene("s", frames, ExtractionSettings())
    prepared = open_clouds(tmp_path / "prepared.parquet", columns.pop("points"), **columns)
    assert prepared.point_counts.tolist() == open_clouds(tmp_path / "t.parquet", ends).point_counts.tolist()
    assert len(matcher.encode(ends)) == 12
    with pytest.raises(InputError, match="box frame"):  # with its box, a car 13 m ahead is no tram
        open_clouds(tmp_path / "cars.parquet", ends, box=[[13, 0, 0, *CAR_SIZE_M, 0]] * 12)


def test_isolated_invalid_rows_are_counted_on_every_open(matcher, tmp_path, caplog):
    rows = [row | {"box": BOX} for row in toy_rows()]
    changes = {
        0: {"timestamp_s": np.nan},
        1: {"box": [*BOX[:3], 0, 0, 0, 0]},
        2: {"x": [1000 * x for x in rows[2]["x"]]},
        3: {"category": None},
        5: {"z": rows[5]["z"][1:]},
        6: {"intensity": [7.0, *rows[6]["intensity"][1:]]},
        7: {"intensity": None},
    }
    path = write_rows(tmp_path / "t.parquet", [row | changes.get(i, {}) for i, row in enumerate(rows)])
    for _ in range(2):
        caplog.clear()
        table = open_table(path)
        for count in (
            "1 of 70 values of 'timestamp_s'",
            "1 of 70 values of 'box'",
            "2 of 70 crops",
            "1 of 70 rows",
            "clipped",
            "no intensity",
        ):
            assert count in caplog.text
    assert len(table) == 69 and np.isnan(table.numbers("box")[1]).all()
    assert table.point_counts[:6].tolist() == [
        len(rows[i]["x"]) * (i not in (2, 5)) for i in (0, 1, 2, 4, 5, 6)
    ]
    check_readable(table, [], matcher.inputs)

    (tmp_path / "pairs.csv").write_text("a,b,same\n1000,1003,1\n1000,1009,1\n1006,1030,0\n")
    pairs = read_pairs(tmp_path / "pairs.csv", table)
    assert table.ids[pairs.rows].tolist() == [[1000, 1003], [1006, 1030]] and pairs.same.tolist() == [
        True,
        False,
    ]
    assert (matcher.score_rows(table, pairs.rows) != 0).tolist() == [True, False]
    assert "1 of 3 pairs" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row | {"timestamp_s": 1.7e15}, "Give seconds"),
        (lambda row: row | {"box": [100 * value for value in BOX]}, "in metres"),
        (lambda row: set_cloud(row, get_cloud(row) * [1000, 1000, 1000, 1]), "in metres"),
        (lambda row: set_cloud(row, get_cloud(row) * [1, 1, 1, 255]), "divide by 255"),
    ],
)
def test_a_small_shard_in_another_unit_is_an_error(change, message, tmp_path):
    rows = [row | {"box": BOX} for row in toy_rows(identities=40)]
    write_rows(tmp_path / "a.parquet", rows[6:])
    write_rows(tmp_path / "b.parquet", [*map(change, rows[:6])])
    with pytest.raises(InputError, match=rf"b\.parquet.*{message}"):
        open_table(tmp_path)


@pytest.mark.parametrize(
    ("score_name", "category_name"),
    [("conf", "name"), ("Detection_Score", "DETECTION_NAME"), ("detectionScore", "Class Name")],
)
def test_score_and_category_aliases_are_read(score_name, category_name, tmp_path):
    rows = [row | {score_name: i / 64, "score": None} for i, row in enumerate(ROWS)]
    rows = [
        {category_name if key == "category" else key: value for key, value in row.items()} for row in rows
    ]
    table = open_table(write_rows(tmp_path / "t.parquet", rows))
    assert table.numbers("score").tolist() == [i / 64 for i in range(len(ROWS))]
    assert [table.category_names[code] for code in table.category] == [row["category"] for row in ROWS]


def test_an_alias_never_overrides_and_must_hold_suitable_values(tmp_path):
    rows = [row | {"score": 0.5, "conf": 0.25, "label": "x"} for row in ROWS]
    table = open_table(write_rows(tmp_path / "t.parquet", rows))
    assert set(table.numbers("score")) == {0.5} and table.category_names == ["car", "pedestrian"]
    rows = [{"observation_id": i, "name": f"crop-{i}", "conf": "high"} for i in range(30)]
    assert open_table(write_rows(tmp_path / "u.parquet", rows)).columns == {"observation_id"}


@pytest.mark.parametrize("name", ["kitti-reid/val.parquet", "lyft-reid/scene.parquet"])
def test_real_crops_pass_unchanged_by_frame_and_by_track(real_data, name):
    table, stored = open_table(real_data / name), pq.read_table(real_data / name).sort_by("observation_id")
    assert table.point_counts.tolist() == [len(values) for values in stored["x"]] and not table.warnings
    clouds = [table.clouds["points"][row] for row in range(len(table))]
    frames = np.unique(np.c_[table.scene, table.numbers("timestamp_s")], axis=0, return_inverse=True)[1]
    for keys in (frames, table.identity):
        for key in np.unique(keys):
            crops, statistics = clean_crops(pack_clouds([clouds[row] for row in np.flatnonzero(keys == key)]))
            check_centred(crops, "this call")
            assert "intensity" not in table.columns or not find_intensity_fault(statistics, "this call")
    shifted = [
        cloud + np.eye(4)[2] * box[5] / 2 for cloud, box in zip(clouds, table.numbers("box"), strict=True)
    ]
    with pytest.raises(InputError, match="box bottom"):
        check_centred(pack_clouds(shifted), "this call")


def test_real_detections_pass_frame_by_frame(real_data):
    def count_votes(scan, boxes):
        return count_origin_votes(scan, boxes, crop_boxes(scan, boxes))

    shifted_votes = np.zeros(2, int)
    for frame in KittiSource(real_data / "kitti-tracking", real_data / "kitti-detectors/pvrcnn").frames(
        "0000"
    ):
        boxes = frame.detections.boxes
        check_box_origin(count_votes(frame.points, boxes), frame.key)
        shifted_votes += count_votes(frame.points, boxes - np.eye(7)[2] * boxes[:, 5:6] / 2)
    with pytest.raises(InputError, match="box bottom"):
        check_box_origin(shifted_votes, "0000")
