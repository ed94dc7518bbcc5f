import io
import pickle
import shutil
import sys
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_modules.errors import InputError
from data_modules.sources.plain_pickle import read_pickle
from data_modules.store import open_table
from tests.reference.prepared import prepare_and_read

NUSCENES = "sparse-trainval-det-both"
FRONT_LEFT_TOP = [2, 0.5, 0.25]


def dump(path, value, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def write_object(root, key, name, point, **fields):
    for frame, points in ((0, [point]), (10, [])):
        (root / f"objects/{key}/{frame}").mkdir(parents=True)
        np.array(points, np.float32).tofile(root / f"objects/{key}/{frame}/pts_xyz.bin")
    if "crop_size" in fields:
        image = np.zeros((3, *fields["crop_size"]), np.float32)
        image[0, :112] = 1  # a red top half
        image.tofile(root / f"objects/{key}/0/img_crop.bin")
    counts = {0: np.int64(1), np.int64(10): 0}
    return {"id": key, "path": Path("objects", key), "class_name": name, "num_pts": counts, **fields}


def write_nuscenes_release(top, **changes):
    root, metadata = top / NUSCENES, {"scene_infos": {}, "frame_infos": {}, "obj_infos": {}}
    # The authors' frame: turned by a further -90 degrees, so the front is -y and the left is +x.
    point = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]) @ FRONT_LEFT_TOP
    for scene in "ab":
        pictured = {"visibility": {0: "3"}, "crop_size": (224, 224), "size": np.ones(3, np.float32)}
        objects = {
            scene: write_object(root, scene, "vehicle.bus.rigid", point, **pictured) | changes,
            f"FP_{scene}": write_object(root, f"FP_{scene}", "traffic_cone", point, visibility={}),
        }
        metadata["obj_infos"] |= objects
        metadata["scene_infos"][scene] = {"id": scene, "frame_ids": [f"{scene}{i}" for i in range(11)]}
        for i in range(11):
            poses = {} if i % 10 else dict.fromkeys(objects, np.eye(4))
            metadata["frame_infos"][f"{scene}{i}"] = {"timestamp": np.float64(i / 20), "obj_poses": poses}
    dump(root / "metadata/metadata.pkl", metadata)
    (root / "metadata/other.pkl").write_text("not read")
    splits = {"train": {"scene-0001": "a"}, "val": {"scene-0003": "b"}}
    dump(top / "ds_name_to_scene_token.pkl", {"v1.0-trainval": splits})
    return root


def write_waymo_release(top):
    for split, name in (
        ("train", "updated_sparse-waymo-det-both-train"),
        ("val", "sparse-waymo-det-both-val"),
    ):
        for i, fields in enumerate([{"box2d": {0: [1, 2]}, "crop_size": (256, 256)}, {"box2d": []}]):
            record = write_object(top / name, f"{split}{i}", "truck", FRONT_LEFT_TOP, **fields)
            shard = {"scene_infos": {}, "frame_infos": {}, "obj_infos": {record["id"]: record}}
            dump(top / name / f"metadata/metadata_00{i}-00{i}.pkl", shard)
    return top / name


def check_first_row(table):
    row = table[table.image.notna()].iloc[0]
    assert [*row.x, *row.y, *row.z] == FRONT_LEFT_TOP
    image = Image.open(io.BytesIO(row.image))
    assert image.size == (224, 224)
    np.testing.assert_allclose(
        [image.getpixel((200, 105)), image.getpixel((9, 120))], [[255, 0, 0], [0] * 3], atol=9
    )


def test_nuscenes_is_turned_into_our_frame(tmp_path):
    write_nuscenes_release(tmp_path / "download/lstk")
    tables = prepare_and_read("release", tmp_path / "download", tmp_path / "out")
    assert {split: set(table.scene) for split, table in tables.items()} == {
        "train": {"scene-0001"},
        "val": {"scene-0003"},
    }
    val = tables["val"]
    assert list(val.category) == ["traffic_cone"] * 2 + ["bus"] * 2
    assert list(val.track_id.fillna("false")) == ["false", "false", "b", "b"]
    assert list(val.timestamp_s) == [0, 0.5] * 2 and val.visibility[2] == pytest.approx(0.7)
    check_first_row(val)
    assert list(open_table(tmp_path / "out/val").point_counts) == [1, 0, 1, 0]


def test_waymo_shards_are_merged_and_not_turned(tmp_path):
    write_nuscenes_release(tmp_path / "lstk")
    val_folder = write_waymo_release(tmp_path / "lstk")
    with pytest.raises(InputError, match="both nuScenes and Waymo"):
        prepare_and_read("release", tmp_path / "lstk", tmp_path / "out")
    for split, table in prepare_and_read("release", val_folder, tmp_path / "out").items():
        assert set(table.track_id) == {f"{split}0", f"{split}1"} and table.image.notna().sum() == 1
        check_first_row(table)
    assert len(open_table(tmp_path / "out/train")) == 4


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_no_path_leaves_the_root(tmp_path, way):
    path = {"relative": Path("../elsewhere"), "absolute": tmp_path / "elsewhere", "link": Path("link")}[way]
    root = write_nuscenes_release(tmp_path, path=path)
    shutil.copytree(root / "objects/a", tmp_path / "elsewhere")
    (root / "link").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="outside"):
        prepare_and_read("release", root, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("objects/a/0/pts_xyz.bin", b"", r"a/0/pts_xyz\.bin"),
        ("objects/a/0/img_crop.bin", None, r"a/0/img_crop\.bin"),
        ("metadata/metadata.pkl", b"\x80\x04", "Cannot load"),
        ("metadata/metadata.pkl", pickle.dumps([]), "not laid out"),
        ("../ds_name_to_scene_token.pkl", None, "download it into"),
    ],
)
def test_damage_is_named(tmp_path, name, content, message):
    root = write_nuscenes_release(tmp_path)
    (root / name).unlink() if content is None else (root / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepare_and_read("release", root, tmp_path / "out")


@pytest.mark.parametrize(
    "opcodes",
    [
        b"Nr\xff\xff\xff\x1f",  # a place in the memo that takes 8 GB to reach
        b"\x8e" + (2**40).to_bytes(8, "little"),  # a terabyte of bytes
        b"}N" + b"\x85" * 10**6 + b"Ns",  # a key so deep that hashing it overflows the stack
        # Two equal keys that double 60 times. Python 3.14 caches a tuple's hash, but must still compare them.
        b"}" + (b"N" + b"2\x86" * 60 + b"Ns") * 2,
    ],
    ids=["memo", "length", "depth", "time"],
)
def test_a_small_pickle_cannot_take_the_machine(tmp_path, opcodes):
    root = write_nuscenes_release(tmp_path)
    (root / "metadata/metadata.pkl").write_bytes(b"\x80\x04" + opcodes + b".")
    # Python 3.15's unpickler allocates nothing for a memo index or a length that the data does not back.
    is_harmless = sys.version_info >= (3, 15) and len(opcodes) < 20
    with pytest.raises(InputError, match="not laid out|truncated" if is_harmless else "over the limit"):
        prepare_and_read("release", root, tmp_path / "out")


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(InputError, match=r"io\.open, which is not plain data"):
        read_pickle(dump(tmp_path / "metadata.pkl", MakesAFile()))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_plain_values_survive(tmp_path, protocol):
    values = [
        np.float32(0.5),
        np.int32(-3),
        np.str_("id"),
        np.bool_(True),
        OrderedDict(a=1),
        defaultdict(list),
    ]
    *read, path, _ = read_pickle(dump(tmp_path / "a.pkl", [*values, Path("a/b"), np.eye(2)], protocol))
    assert read == values and path == "a/b"


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_both_generations_of_numpy_pickles(tmp_path, module):
    data = pickle.dumps(np.int64(7), 3).replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", module)
    (tmp_path / "a.pkl").write_bytes(data)
    assert read_pickle(tmp_path / "a.pkl") == 7
