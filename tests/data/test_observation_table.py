import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_modules.delimited import read_sheet, write_sheet
from data_modules.errors import InputError
from data_modules.store import check_disjoint, open_table
from data_modules.table import METADATA_KEY, find_split, write_table
from tests.reference.toys import toy_rows, write_rows


def content(table):
    clouds = [table.clouds["points"][row].tolist() for row in range(len(table))]
    return table.ids.tolist(), table.identity.tolist(), table.category.tolist(), table.scene.tolist(), clouds


@given(counts=st.lists(st.integers(0, 300), min_size=1, max_size=12), seed=st.integers(0, 99))
def test_what_is_written_is_read_back(counts, seed, tmp_path_factory):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("table") / "t.parquet"
    clouds, ids = [rng.random((count, 4), np.float32) for count in counts], rng.permutation(len(counts))
    images = [b"\x89PNG" + rng.bytes(count) if count % 2 else None for count in counts]
    write_table(path, {"observation_id": ids, "points": clouds, "image": images}, {"simulated": True})
    table = open_table(path)
    assert table.simulated and table.made_by["format_version"] == 1
    for row, cloud, image in zip(ids, clouds, images, strict=True):
        np.testing.assert_array_equal(table.clouds["points"][row], cloud)
        assert table.images[row].tobytes() == (image or b"")


def test_pandas_habits_and_shards_change_nothing(tmp_path):
    rows = toy_rows()
    clean = open_table(write_rows(tmp_path / "clean.parquet", rows))
    frame = pd.DataFrame(rows).sample(frac=1, random_state=0)
    frame = frame.assign(
        track_id=frame.track_id.astype(float), category=frame.category.astype("category"), note=1
    )
    frame.rename(columns={"x": "X"}).to_parquet(tmp_path / "pandas.parquet", index=True)
    write_rows(tmp_path / "shards/b.parquet", rows[:20])
    write_rows(tmp_path / "shards/a.parquet", rows[20:])
    assert content(open_table(tmp_path / "pandas.parquet")) == content(clean)
    assert content(open_table(tmp_path / "shards")) == content(clean)


@pytest.mark.parametrize(
    "types",
    [
        {"x": pa.large_list(pa.float64()), "track_id": pa.uint32(), "observation_id": pa.uint64()},
        {"x": pa.list_(pa.float32()), "scene": pa.large_string(), "observation_id": pa.float64()},
        {"track_id": pa.decimal128(18, 0), "observation_id": pa.int32()},
    ],
)
def test_the_types_of_polars_and_duckdb_change_nothing(types, tmp_path):
    clean = write_rows(tmp_path / "clean.parquet", toy_rows())
    table = pq.read_table(clean)
    columns = {name: table[name].cast(types.get(name, table[name].type)) for name in table.column_names}
    pq.write_table(pa.table(columns), tmp_path / "other.parquet")
    assert content(open_table(str(tmp_path / "other.parquet"))) == content(open_table(clean))


def test_a_shard_that_shows_only_the_end_of_a_tram_is_accepted(tmp_path):
    rows = toy_rows()
    write_rows(tmp_path / "shards/cars.parquet", rows[12:])
    write_rows(
        tmp_path / "shards/tram.parquet", [row | {"x": [x - 15 for x in row["x"]]} for row in rows[:12]]
    )
    assert len(open_table(tmp_path / "shards")) == len(rows)


def test_isolated_rows_without_an_id_are_skipped(tmp_path, caplog):
    frame = pd.DataFrame(toy_rows())
    frame.to_parquet(tmp_path / "clean.parquet")
    frame.reindex([-1, *frame.index, -2]).to_parquet(tmp_path / "blank.parquet")
    assert content(open_table(tmp_path / "blank.parquet")) == content(open_table(tmp_path / "clean.parquet"))
    assert "2 of 72 rows have no observation_id" in caplog.text and "Row 0 of" in caplog.text
    frame.assign(observation_id=None).to_parquet(tmp_path / "null.parquet")
    with pytest.raises(InputError, match="70 of 70 rows have no observation_id"):
        open_table(tmp_path / "null.parquet")


def test_track_ids_are_local_to_their_scene(tmp_path):
    rows = [row | {"track_id": "7"} for row in toy_rows(identities=3, false=0)]
    assert (
        open_table(write_rows(tmp_path / "t.parquet", rows)).identity.tolist() == [0] * 5 + [1] * 5 + [2] * 5
    )


def test_a_worker_maps_the_points_and_does_not_copy_them(tmp_path):
    table = open_table(write_rows(tmp_path / "t.parquet", toy_rows()))
    sent = pickle.dumps(table)
    assert len(sent) < 1000 and content(pickle.loads(sent)) == content(table)
    assert isinstance(table.clouds["points"].values.base, np.memmap)
    assert [path.name for path in tmp_path.iterdir()] == ["t.parquet"]


def test_a_rewritten_file_is_read_afresh(tmp_path):
    before = open_table(write_rows(tmp_path / "t.parquet", toy_rows(identities=3)))
    after = open_table(write_rows(tmp_path / "t.parquet", toy_rows(identities=4)))
    assert (len(content(before)[0]), len(after)) == (25, 30)


def scaled(row, factor=1, shift=0):
    return row | {axis: [value * factor + shift for value in row[axis]] for axis in "xyz"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: {k: v for k, v in row.items() if k != "y"}, "no column y"),
        (lambda row: {k: v for k, v in row.items() if k != "observation_id"}, "no column observation_id"),
        (lambda row: row | {"observation_id": 5}, "observation_id 5 twice"),
        (lambda row: row | {"observation_id": "one"}, "Store integers"),
        (lambda row: row | {"z": row["z"][1:]}, "one value per point"),
        (lambda row: row | {"x": 1.0}, "list of numbers"),
        (lambda row: row | {"x": [None] * len(row["x"])}, "1000.*NaN"),
        (lambda row: row | {axis: [np.nan] * len(row["x"]) for axis in "xyz"}, "only zeros, NaN"),
        (lambda row: row | {"intensity": [255 * value for value in row["intensity"]]}, "divide by 255"),
        (lambda row: scaled(row, factor=1000), "in metres"),
        (lambda row: scaled(row, shift=20), "box frame"),
        (lambda row: row | {"track_id": row["track_id"] or "-1"}, "Write null"),
        (lambda row: row | {"track_id": str(row["track_id"])}, "'None'.*Write null"),
        (lambda row: row | {"track_id": row["track_id"] and 1e17 + int(row["track_id"])}, "merge them"),
        (lambda row: row | {"timestamp_s": 1_532_402_927_000_000}, "Give seconds"),
        (lambda row: row | {"X": row["y"]}, "two columns named 'x'"),
        (lambda row: row | {"scene": None}, "have no scene"),
        (lambda row: row | {"box": [1.0, 2.0]}, "length, width"),
        (lambda row: row | {"box": [0.0] * 7}, "sizes above 0"),
        (lambda row: row | {"image": "crop.jpg"}, "not JPEG or PNG"),
    ],
)
def test_bad_tables_are_refused_by_cause(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_table(write_rows(tmp_path / "t.parquet", [change(row) for row in toy_rows()]))


def test_large_crops_stream_in_bounded_memory_up_to_a_limit(tmp_path):
    def write(name, counts):
        clouds = [np.linspace([-1, 0.5, -0.5], [1, 0.5, 0.5], n, dtype="f4") for n in counts]
        columns = {"observation_id": range(len(counts)), "points": clouds}
        write_table(tmp_path / name, columns, {})
        return tmp_path / name

    counts = [0, 1, *[10**6] * 6]
    path = write("large.parquet", counts)
    tracemalloc.start()
    table = open_table(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.point_counts.tolist() == counts and peak < 16 * sum(counts)
    with pytest.raises(InputError, match="over the limit"):
        open_table(write("huge.parquet", [2**22 + 1]))


def test_a_path_beside_the_table_is_corrected(tmp_path):
    write_rows(tmp_path / "train.parquet", toy_rows())
    write_rows(tmp_path / "val/monday.parquet", toy_rows(scene="v"))
    for asked, meant in (
        ("val.parquet", r"mean .*val\?"),
        ("train", r"mean .*train\.parquet"),
        ("", "its splits"),
    ):
        with pytest.raises(InputError, match=meant):
            open_table(tmp_path / asked)


def test_a_sheet_may_have_many_empty_columns_but_not_many_named_ones(tmp_path):
    (tmp_path / "s.csv").write_text(f"a,b{',' * 16000}\n1,2{',' * 16000}\n")
    assert read_sheet(tmp_path / "s.csv", ("a", "b")).columns == {"a": ["1"], "b": ["2"]}
    (tmp_path / "s.csv").write_text(",".join(["a", "b", *map(str, range(2000))]))
    with pytest.raises(InputError, match="1000 columns"):
        read_sheet(tmp_path / "s.csv", ("a", "b"))


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_cut_off_file_is_named(kept, tmp_path):
    path = write_rows(tmp_path / "t.parquet", toy_rows())
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=r"t\.parquet is cut off"):
        open_table(path)


def test_another_file_type_is_not_reported_as_damaged(tmp_path):
    (tmp_path / "t.parquet").write_text("observation_id,x\n1,2\n")
    with pytest.raises(InputError, match="is not a Parquet file"):
        open_table(tmp_path / "t.parquet")


def test_partitions_are_not_silently_ignored(tmp_path):
    write_rows(tmp_path / "val/a.parquet", toy_rows()[:20])
    write_rows(tmp_path / "val/scene=b/0.parquet", toy_rows()[20:])
    with pytest.raises(InputError, match="partitioned"):
        open_table(tmp_path / "val")


def test_a_newer_format_and_a_missing_split_are_refused(tmp_path):
    metadata = {METADATA_KEY: json.dumps({"format_version": 2})}
    pq.write_table(pa.table({"observation_id": [1]}, metadata=metadata), tmp_path / "val.parquet")
    with pytest.raises(InputError, match="Upgrade"):
        open_table(find_split(tmp_path, "val"))
    with pytest.raises(InputError, match="Its splits are: val"):
        find_split(tmp_path, "train")


def test_leaks_between_splits_are_refused(tmp_path):
    rows = toy_rows()
    parts = {"train": rows[:30], "scenes": rows[30:], "tracks": rows[28:]}
    train, scenes, tracks = (open_table(write_rows(tmp_path / f"{k}.parquet", v)) for k, v in parts.items())
    check_disjoint(train, scenes, allow_shared_scenes=True)
    with pytest.raises(InputError, match="allow_shared_scenes"):
        check_disjoint(train, scenes)
    with pytest.raises(InputError, match="Track '5' of scene 's2'"):
        check_disjoint(train, tracks, allow_shared_scenes=True)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,same\n1,2,1\n3,4,0\n",
        "\ufeffA;B;Same\r\n1;2;TRUE\r\n;;\r\n3;4;false\r\n",
        'My pairs, 2027\n\n"b"\t"a"\tsame\tnote\n2\t1\tyes\tx\n\n4.0\t3\tno\n',
        "# a,b,same\n1,2,1\n# the hard ones, from Monday\n#todo\n3,4,0\n",
        ",a, b, same\n0, 1, 2, 1\n1, 3, 4, 0",
    ],
)
def test_sheets_as_people_save_them(text, tmp_path):
    (tmp_path / "p.csv").write_text(text, newline="")
    sheet = read_sheet(tmp_path / "p.csv", ("a", "b", "same"))
    found = sheet.integers("a"), sheet.integers("b"), sheet.booleans("same")
    assert [column.tolist() for column in found] == [[1, 3], [2, 4], [True, False]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n12.000;1", "line 2"),
        ("a,b\n1,2\n#N/A,3", "line 3"),
        ("a,b\n1.2E+09,1", "in full"),
        ("a,c\n1,2", "no column b"),
        ("a,b\n1,2,3", "more cells"),
    ],
)
def test_an_ambiguous_sheet_is_not_guessed_at(text, message, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_sheet(tmp_path / "p.csv", ("a", "b")).integers("a")


def test_an_exponent_is_read_when_it_hides_no_digit(tmp_path):
    (tmp_path / "p.csv").write_text("a,b\n1.02676E+05,1\n")
    assert read_sheet(tmp_path / "p.csv", ("a", "b")).integers("a").tolist() == [102676]


def test_written_text_never_becomes_a_formula(tmp_path):
    write_sheet(tmp_path / "p.csv", ["name", "value"], [["=1+1", -2.5]])
    assert (tmp_path / "p.csv").read_text() == "name,value\n'=1+1,-2.5\n"
