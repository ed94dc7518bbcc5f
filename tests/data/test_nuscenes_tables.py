"""The table join and the official constants, against the devkit and the standard JSON decoder."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nuscenes import NuScenes
from nuscenes.eval.detection.utils import category_to_detection_name
from nuscenes.utils.color_map import get_colormap
from nuscenes.utils.splits import create_splits_scenes

from data_modules.errors import InputError
from data_modules.sources.nuscenes import NuScenesSource
from data_modules.sources.nuscenes_index import index_tables
from data_modules.sources.nuscenes_official import (
    DETECTION_CLASS_BY_CATEGORY,
    NON_DETECTION_CATEGORIES,
    get_official_splits,
)
from data_modules.sources.nuscenes_tables import read_row_batches
from tests.data.test_nuscenes_source import Drive, edit
from tests.reference.nuscenes_writer import write_nuscenes

JSON_TEXT = st.text('{}[],"\\ é', max_size=4)
JSON_VALUES = st.recursive(
    st.integers() | JSON_TEXT,
    lambda values: st.lists(values) | st.dictionaries(JSON_TEXT, values),
    max_leaves=5,
)


@pytest.fixture
def table_directory(tmp_path):
    write_nuscenes(tmp_path, Drive(), images=False)
    return tmp_path / "v1.0-mini"


def read_rows(path, chunk_size):
    return [row for batch in read_row_batches(path, chunk_size) for row in batch]


def test_splits_and_categories_equal_the_devkits():
    expected = create_splits_scenes()
    del expected["train_detect"], expected["train_track"]
    assert get_official_splits() == expected
    assert DETECTION_CLASS_BY_CATEGORY | dict.fromkeys(NON_DETECTION_CATEGORIES) == {
        name: category_to_detection_name(name) for name in get_colormap()
    }


@given(
    rows=st.lists(st.dictionaries(JSON_TEXT, JSON_VALUES), max_size=8),
    indent=st.sampled_from([None, 0, 2]),
    chunk_size=st.integers(1, 60),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_streamed_rows_equal_the_written_rows(tmp_path_factory, rows, indent, chunk_size, encoding):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(rows, indent=indent, ensure_ascii=False) + "\n", encoding=encoding)
    assert read_rows(path, chunk_size) == rows


@pytest.mark.parametrize("chunk_size", [1, 9, 1000])
def test_truncated_or_malformed_json_is_rejected(tmp_path, chunk_size):
    text, path = '[{"a": 1}, {"b": "}"}, {"c": [2]}]', tmp_path / "table.json"
    truncated = [text[:length] for length in range(len(text))]
    for malformed in [*truncated, text + text, text.replace("},", "}"), text.replace("}]", "},]")]:
        path.write_text(malformed)
        with pytest.raises(InputError, match=r"table\.json is not valid JSON"):
            read_rows(path, chunk_size)


def test_keyframes_equal_the_devkits_join(table_directory):
    devkit = NuScenes(table_directory.name, str(table_directory.parent), verbose=False)
    index = index_tables(table_directory, "LIDAR_TOP")
    keyframes = {row["token"]: row for scene in devkit.scene for row in index.scene(scene["name"])}
    assert len(keyframes) == len(devkit.sample) == 9
    for sample in devkit.sample:
        keyframe = keyframes[sample["token"]]
        labels = [devkit.get("sample_annotation", token) for token in sample["anns"]]
        assert keyframe["boxes"] == [row["translation"] + row["size"] + row["rotation"] for row in labels]
        assert keyframe["track_ids"] == [row["instance_token"] for row in labels]
        assert keyframe["categories"] == [
            category_to_detection_name(row["category_name"]) or row["category_name"] for row in labels
        ]
        captures = {capture["channel"]: capture for capture in (keyframe["scan"], *keyframe["cameras"])}
        assert captures.keys() == sample["data"].keys()
        for channel, capture in captures.items():
            data = devkit.get("sample_data", sample["data"][channel])
            assert (capture["filename"], capture["timestamp"]) == (data["filename"], data["timestamp"])
            for field, table in (("pose", "ego_pose"), ("mount", "calibrated_sensor")):
                row = devkit.get(table, data[f"{table}_token"])
                assert capture[field] == row["translation"] + row["rotation"]


def test_digests_equal_those_in_manifests_of_version_0_1_0(table_directory):
    """The expected values come from version 0.1.0. Rounding removes the platform's floating-point noise."""
    root = table_directory.parent
    for path in (*table_directory.glob("*.json"), root / "detections.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text(), parse_float=lambda x: round(float(x), 3) + 0.0))
        )
    description = NuScenesSource(root, root / "detections.json").describe()
    assert [description[key] for key in ("tables", "detections", "splits")] == [
        "cbc322e25d29097c",
        "cba77cc92d46d02c",
        "5d8cdc43193c4f73",
    ]


@pytest.mark.parametrize("table", ["ego_pose", "calibrated_sensor", "sensor", "sample", "scene", "category"])
def test_dangling_tokens_are_rejected(table_directory, table):
    edit(table_directory / f"{table}.json", list.clear)
    with pytest.raises(InputError, match="Unpack the metadata again"):
        index_tables(table_directory, "LIDAR_TOP")


def test_rows_between_keyframes_are_not_held_in_memory(table_directory):
    path = table_directory / "sample_data.json"
    edit(path, lambda rows: rows.extend([row for row in rows if not row["is_key_frame"]] * 4000))
    tracemalloc.start()
    try:
        index_tables(table_directory, "LIDAR_TOP")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 3
