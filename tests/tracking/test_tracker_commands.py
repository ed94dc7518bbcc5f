import errno
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.optimize import linear_sum_assignment

from data_modules.errors import InputError
from data_modules.frames import Boxes
from data_modules.geometry import invert, transform_boxes, yaw_pose
from data_modules.simulator import SimulatorSource, smoke_data
from data_modules.sources.kitti_files import read_labels
from data_modules.sources.waymo import protos
from data_modules.store import open_table
from reid_lightning import Matcher
from reid_lightning.cli import run
from reid_lightning.tracking import tables
from reid_lightning.tracking.mistakes import mistakes
from tests.data.test_kitti_source import write, write_kitti
from tests.reference.nuscenes_writer import write_nuscenes
from tests.reference.toys import write_rows
from tests.reference.tracking import boxes_at
from tests.reference.training import fit
from tests.reference.waymo_writer import write_download


def reid(*words):
    run([str(word) for word in words])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "fast"
    fit("fast", smoke_data(), out, "--trainer.max_steps=5")
    return out / "last.ckpt"


@pytest.fixture
def rows():
    """Two scenes of three parked cars over six frames. Observation 100 s + 10 f + c shows car c."""
    rng = np.random.default_rng(0)
    return [
        {
            "observation_id": 100 * scene + 10 * frame + car,
            "scene": f"s{scene}",
            "category": "car",
            "track_id": car,
            "timestamp_s": frame / 4,
            "box": boxes_at([20 - 2 * frame, 10 * car])[0].tolist(),
            **{name: rng.random(9).tolist() for name in ("x", "y", "z", "intensity")},
        }
        for scene in range(2)
        for frame in range(6)
        for car in range(3)
    ]


def without(rows, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


def test_a_table_needs_neither_identities_nor_points_nor_order(rows, tmp_path):
    labelled, out = write_rows(tmp_path / "a.parquet", rows), tmp_path / "tracks.csv"
    reid("track", labelled, "--out", out, "--metrics", tmp_path / "m.json", "--animation", tmp_path / "a.gif")
    tracks = pd.read_csv(out)
    assert list(tracks) == ["observation_id", "track"]
    assert tracks.track.tolist() == [0, 1, 2] * 6 + [3, 4, 5] * 6
    scores = json.loads((tmp_path / "m.json").read_text())
    assert scores == {"hota": 1, "idf1": 1, "mota": 1, "switches": 0, "simulated": False}
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 6 and gif.info["duration"] == 250 and len(gif.getcolors()) >= 6

    bare = write_rows(tmp_path / "b.parquet", without(rows[::-1], "track_id", "x", "y", "z", "intensity"))
    reid("track", bare, "--out", out)
    assert pd.read_csv(out).equals(tracks)
    reid("track", bare, "--out", out, "--min-step-s", 0.5, "--scenes", "s1")
    assert pd.read_csv(out).observation_id.tolist() == [100, 101, 102, 120, 121, 122, 140, 141, 142]


def test_the_frame_is_told_from_ranges_or_from_the_distance_to_the_origin(rows, tmp_path):
    def verdict(name, rows):
        table = open_table(write_rows(tmp_path / f"{name}.parquet", rows))
        return tables.in_sensor_frame(table, np.arange(len(table)))

    assert verdict("near", rows)
    assert not verdict("far", [row | {"box": [5000.0, *row["box"][1:]]} for row in rows])
    assert verdict("ranged", [row | {"range_m": np.hypot(*row["box"][:2])} for row in rows])
    assert not verdict("posed", [row | {"range_m": 50.0} for row in rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "a.parquet"], "exists already"),
        (["--training-table", "a.parquet"], "exists already"),
        (["--metrics", "t.csv"], "same path"),
        (["--out", "t.json"], "written as CSV"),
        (["--out", "t.parquet"], "written as CSV"),
        (["--animation", "t.mp4"], "ends in .gif"),
        (["--set", "max_gap=3"], "Did you mean 'max_gap_s'"),
        (["--set", "views=2.5"], "Give a number"),
        (["--set", "tails=nan"], "finite number"),
        (["--scenes", "s2"], "Unknown scene"),
        (["--min-step-s=-1"], "from 0"),
    ],
)
def test_bad_options_lose_nothing(rows, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    before = write_rows(tmp_path / "a.parquet", rows).read_bytes()
    with pytest.raises(InputError, match=message):
        reid("track", "a.parquet", "--out", "t.csv", *options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_table_without_times_or_boxes_is_rejected(rows, tmp_path):
    with pytest.raises(InputError, match="no column timestamp_s"):
        reid(
            "track", write_rows(tmp_path / "a.parquet", without(rows, "timestamp_s")), "--out", tmp_path / "t"
        )
    rows = [row | {"box": None} for row in rows[1:]] + rows[:1]
    with pytest.raises(InputError, match="35 of 36 rows have no valid"):
        reid("track", write_rows(tmp_path / "b.parquet", rows), "--out", tmp_path / "t")


def test_wrong_units_and_missing_identities_are_not_passed_over(rows, checkpoint, tmp_path, caplog):
    def track(name, rows, *options, command="track"):
        reid(command, write_rows(tmp_path / f"{name}.parquet", rows), "--out", tmp_path / name, *options)

    with caplog.at_level("INFO", "reid_lightning"):
        track("é good", rows)
    (message,) = caplog.messages
    assert "2 scene(s) are taken to be in a moving sensor's" in message
    with pytest.raises(InputError, match="continues a track"):
        track("ms", [row | {"timestamp_s": 1000 * row["timestamp_s"]} for row in rows])
    with pytest.raises(InputError, match="in metres"):
        track("mm", [row | {"box": [1000 * value for value in row["box"]]} for row in rows])
    with pytest.raises(InputError, match="Leave out --metrics"):
        track("bare", without(rows, "track_id"), "--metrics", tmp_path / "m.json")
    with pytest.raises(InputError, match="is null"):
        nulls = [row | {"track_id": None} for row in rows]
        track("null", nulls, "--checkpoint", checkpoint, command="track-errors")
    assert not any((tmp_path / name).exists() for name in ("mm", "bare", "null"))


def test_the_training_table_holds_only_confident_tracks(rows, tmp_path):
    rows = [row | {"score": 0.1 if row["track_id"] == 2 else 0.9} for row in rows]
    rows.append(rows[0] | {"observation_id": 999, "box": boxes_at([0, -50])[0].tolist()})
    table, out = write_rows(tmp_path / "a.parquet", without(rows, "track_id")), tmp_path / "train.parquet"
    reid("track", table, "--out", tmp_path / "t.csv", "--training-table", out)
    written, wanted = pd.read_parquet(out), [row for row in rows[:-1] if row["score"] > 0.5]
    assert written.observation_id.tolist() == [row["observation_id"] for row in wanted]
    assert pd.factorize(written.track_id)[0].tolist() == [0, 1] * 6 + [2, 3] * 6
    np.testing.assert_allclose(np.stack(written.intensity), [row["intensity"] for row in wanted], rtol=1e-6)

    margins = np.where(np.isin(open_table(table).ids, [30, 31]), 0.2, 9) * (open_table(table).ids % 100 > 9)
    ids = np.append(np.tile([0, 1, 2], 12) + np.repeat([0, 3], 18), 6)
    pieces = tables.confident_tracks(open_table(table), tables.TableTracks(ids, margins))
    assert pd.factorize(pieces[0:18:3])[0].tolist() == [0, 0, 0, 1, 1, 1]


def test_simulated_tracks_with_a_model_can_be_trained_on(checkpoint, tmp_path, capsys):
    for split in "train", "val":
        outputs = "--out", tmp_path / "t.csv", "--training-table", tmp_path / f"data/{split}.parquet"
        reid("track", smoke_data() / split, "--checkpoint", checkpoint, *outputs)
    assert "(simulated): HOTA" in capsys.readouterr().out
    truth, written = open_table(smoke_data() / "val"), open_table(tmp_path / "data/val.parquet")
    true = pd.Series(truth.identity[np.searchsorted(truth.ids, written.ids)])
    assert written.simulated and written.has_image.any() and len(written) > len(truth) / 2
    assert (true.groupby(written.identity).nunique() == 1).mean() > 0.95
    assert "val/accuracy" in fit("fast", tmp_path / "data", tmp_path / "run", "--trainer.max_steps=2")


def test_splits_and_merges_become_a_pair_list(rows, checkpoint, tmp_path):
    table = write_rows(tmp_path / "val.parquet", rows)
    tracks = {row["observation_id"]: "abc"[row["track_id"]] for row in rows}
    tracks |= {50: "b", 51: "new", 112: "", 130: "-1.0", 131: "-1.0"}
    results = write(
        tmp_path / "theirs.csv", "Track;Observation ID\n" + "".join(f"{t};{i}\n" for i, t in tracks.items())
    )
    reid("track-errors", table, "--results", results, "--checkpoint", checkpoint, "--out", tmp_path / "out")
    pairs = pd.read_csv(tmp_path / "out/val_pairs_theirs.csv")
    assert pairs.values.tolist() == [[40, 50, 1], [41, 51, 1], [41, 50, 0]]
    reid(
        "score",
        checkpoint,
        table,
        "--pairs",
        tmp_path / "out/val_pairs_theirs.csv",
        "--out",
        tmp_path / "s.csv",
    )
    alike, (result,) = (
        pd.read_csv(tmp_path / "s.csv").logit > 0,
        pd.read_csv(tmp_path / "out/results.csv").itertuples(),
    )
    assert (result.split_accuracy, result.merge_accuracy) == (alike[:2].mean(), 1 - alike[2])
    assert result.switches == 2 and result.idf1 == pytest.approx(2 * 31 / 69)
    assert Image.open(tmp_path / "out/accuracy.png").width > 500

    reid("track-errors", table, "--checkpoint", checkpoint, "--out", tmp_path / "ours")
    assert len(pd.read_csv(tmp_path / "ours/results.csv")) == 4
    for text, message in (
        ("0,a\n1,a", "one track twice"),
        ("0,a\n0,b", "observation twice"),
        ("7,a", "no observation 7"),
    ):
        write(results, f"observation_id,track\n{text}")
        with pytest.raises(InputError, match=message):
            reid(
                "track-errors",
                table,
                "--results",
                results,
                "--checkpoint",
                checkpoint,
                "--out",
                tmp_path / "no",
            )


def errors_of(results, source, root, checkpoint, folder):
    """The row of `reid track-errors` for a benchmark's results file, on the true boxes of `val`."""
    reid("prepare", source, root, "--out", folder / "data", "--workers", 1)
    options = "--results", results, "--root", root, "--checkpoint", checkpoint, "--out", folder / "errors"
    reid("track-errors", folder / "data/val", *options)
    return pd.read_csv(folder / "errors/results.csv").iloc[0]


class PerfectDetector(SimulatorSource):
    def frames(self, scene):
        for number, frame in enumerate(super().frames(scene)):
            keep = np.flatnonzero([name == "car" and number != 5 for name in frame.truth.categories])
            found = Boxes(frame.truth.boxes[keep], ["car"] * len(keep), scores=np.full(len(keep), 0.9))
            cars = np.array(frame.truth.categories) == "car"
            truth = Boxes(
                frame.truth.boxes[cars], ["car"] * cars.sum(), np.array(frame.truth.track_ids)[cars].tolist()
            )
            yield replace(frame, truth=truth, detections=found, points=frame.points[::4])


def test_nuscenes_results_satisfy_the_devkit(checkpoint, tmp_path):
    root, out = tmp_path / "nuscenes", tmp_path / "tracks.json"
    source = PerfectDetector(
        train_scenes=1, val_scenes=2, frames_per_scene=6, beams=32, crowding=0.4, cameras=False
    )
    write_nuscenes(root, source, images=False)
    command = "track", "nuscenes", root, "--detections", root / "detections.json", "--out", out, "--amota"
    with pytest.raises(InputError, match=r"Missing: none\. Extra: scene-0061"):
        reid(*command)
    reid(*command, "--split", "val", "--metrics", tmp_path / "m.json")
    scores = json.loads((tmp_path / "m.json").read_text())
    assert scores["devkit/amota"] > 0.7 and scores["devkit/ids"] == scores["car/switches"] == 0
    assert scores["simulated"] and scores["car/idf1"] > 0.85

    ours, given = (json.loads(path.read_text())["results"] for path in (out, root / "detections.json"))
    assert len(ours) == 12 and sum(not boxes for boxes in ours.values()) == 2

    def numbers(boxes):
        return sorted(
            [*b["translation"], *b["size"], *np.multiply(b["rotation"], b["rotation"][0])] for b in boxes
        )

    for token, boxes in ours.items():
        np.testing.assert_allclose(numbers(boxes), numbers(given[token]), atol=1e-6)
    result = errors_of(out, "nuscenes", root, checkpoint, tmp_path)
    assert result.idf1 == 1 and result.splits == result.merges == 0

    expected = out.read_text()
    for scan in root.glob("samples/LIDAR_TOP/*"):
        scan.write_bytes(b"cut")
    reid(*command[:-1], "--split", "val")
    assert out.read_text() == expected  # motion alone reads no scan


def test_waymo_results_stay_in_the_vehicles_frame(checkpoint, tmp_path):
    root, out = tmp_path / "waymo", tmp_path / "tracks.bin"
    write_download(root, train=1, val=1, frames=3, cameras=False)
    command = "track", "waymo", root, "--detections", root / "detections.bin"
    with pytest.raises(InputError, match="exists already"):
        reid(*command, "--out", root / "detections.bin")
    reid(*command, "--out", out, "--checkpoint", checkpoint)
    ours, given = (
        protos.Objects.FromString(path.read_bytes()).objects for path in (out, root / "detections.bin")
    )

    def contents(objects):
        return sorted(
            (
                o.context_name,
                o.frame_timestamp_micros,
                o.object.type,
                *np.round([getattr(o.object.box, name) for name in protos.BOX_FIELDS], 6),
            )
            for o in objects
            if o.object.type != 3
        )

    assert contents(ours) == contents(given) and 3 * len({o.object.id for o in ours}) == len(ours)
    reid(*command, "--out", tmp_path / "motion.bin")
    assert contents(protos.Objects.FromString((tmp_path / "motion.bin").read_bytes()).objects) == contents(
        given
    )
    assert errors_of(out, "waymo", root, checkpoint, tmp_path).idf1 == 1


def test_kitti_results_repeat_the_detections_with_ids(checkpoint, tmp_path):
    root, out = write_kitti(tmp_path / "kitti"), tmp_path / "tracks"
    boxes = [
        "1.5 1.6 4 0 1.7 10 -1.4",
        "1.5 1.6 4 0.2 1.7 10 -1.5",
        "1.4 1.7 3.9 -12 1.6 20 0.7",
        "1.5 1.6 4 0 1.7 -10 0",
    ]
    lines = [
        f"{f} -1 Car 0 0 0 0 0 9 9 {box} {0.9 - i / 10}\n" for f in range(2) for i, box in enumerate(boxes)
    ]
    detections = write(tmp_path / "detections/0001.txt", "".join(lines))
    outputs = "--out", out, "--animation", out / "tracks.gif"
    reid("track", "kitti", root, "--detections", detections, *outputs, "--checkpoint", checkpoint)
    assert (out / "tracks.gif").is_file()
    labels = read_labels(out / "0001.txt")
    # The duplicate and the one behind are gone; the one on a DontCare region stays, as labels play no part.
    assert [(label.frame, label.track_id) for label in labels] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    np.testing.assert_allclose([label.box for label in labels[:2]], np.loadtxt(boxes[::2]), atol=1e-5)
    left, top, right, bottom = labels[0].rectangle_px
    assert left < 624 < right and top < 180 + 70 * 0.95 < bottom
    assert errors_of(out, "kitti", root, checkpoint, tmp_path).idf1 == pytest.approx(2 / 3)


def test_own_logs_need_no_identities(tmp_path):
    (tmp_path / "logs/drive").mkdir(parents=True)
    lines = ["frame,x,y,z,length,width,height,yaw,category"]
    for number in range(4):
        np.save(tmp_path / f"logs/drive/{number}.npy", np.ones((5, 3), np.float32))
        seen = transform_boxes(invert(yaw_pose(np.array([number, 0, 0]), 0)), boxes_at([[9, 3], [20, -4]]))
        lines += [f"{number},{','.join(map(str, box))},=car" for box in seen]
    write(tmp_path / "logs/drive/boxes.csv", "\n".join(lines))
    reid("track", "frames", tmp_path / "logs", "--out", tmp_path / "t.csv")
    tracks = pd.read_csv(tmp_path / "t.csv")
    assert tracks.track.tolist() == [0, 1] * 4 and tracks.x.tolist()[-2:] == [6, 17]
    assert set(tracks.category) == {"'=car"}


def test_the_documented_examples_run(checkpoint):
    page = (Path(__file__).parents[2] / "docs/tracking.md").read_text()
    ours, theirs = re.findall(r"(?s)```python\n(.*?)```", page.replace("run/last.ckpt", str(checkpoint)))
    frames = list(
        SimulatorSource(frames_per_scene=3, beams=32, crowding=0.4, cameras=False).frames("sim0-val-0000")
    )
    log = [(f.timestamp_s, f.points, f.truth.boxes, f.truth.categories, f.world_from_ego) for f in frames]
    exec(ours, names := {"log": log})
    assert len(names["ids"]) == len(frames[-1].truth) and names["tracker"].tracks().hits.max() == 3

    exec(theirs, names := {})
    scan, boxes, matcher = frames[0].points, frames[0].truth.boxes[:6], Matcher.load(checkpoint)
    views = matcher.encode_frame(scan, boxes)
    cost = np.where(np.eye(6)[::-1], 1.0, np.inf)
    cost[0] = np.inf
    rows, columns, _ = names["associate"]([views[i] for i in range(6)], cost, scan, boxes)
    assert rows.tolist() == [1, 2, 3, 4, 5] and columns.tolist() == [4, 3, 2, 1, 0]
    rows, columns, encodings = names["associate"]([views[i] for i in range(6)], np.ones((6, 6)), scan, boxes)
    best = linear_sum_assignment(matcher.score(views, views).clip(-4, 4), maximize=True)
    assert columns.tolist() == best[1].tolist() and len(encodings) == 6
    assert names["associate"]([], np.ones((0, 6)), scan, boxes)[0].size == 0


def test_the_documented_commands_for_tables_run(rows, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/tracking.md").read_text()
    first, _, *labelling, training, errors = map(str.split, re.findall(r"(?m)^    reid (.*)", page))
    monkeypatch.chdir(tmp_path)
    for split, part in ("train", rows[:18]), ("val", rows[18:]):
        Path("unlabelled", split).mkdir(parents=True)
        write_rows(Path("unlabelled", split, "0.parquet"), without(part, "track_id"))
    for command in *labelling, [*training, "--trainer.max_steps=2"]:
        reid(*command)
    Path("data/val").mkdir()  # as `reid prepare` lays a split out
    Path("data/val.parquet").rename("data/val/0.parquet")
    reid(*first)
    with pytest.raises(InputError, match="`--root` has no effect"):
        reid(*" ".join(errors).replace("ours.csv theirs.json", "tracks.csv").split())
    reid(*" ".join(errors).replace("ours.csv theirs.json --root ROOT", "tracks.csv").split())
    assert pd.read_csv("errors/results.csv").idf1.tolist() == [1] and Path("tracks.gif").exists()


def test_real_drives_at_two_hertz(real_data, tmp_path):
    table = real_data / "kitti-reid/val.parquet"
    reid("track", table, "--min-step-s", 0.5, "--out", tmp_path / "t.csv", "--metrics", tmp_path / "m.json")
    scores = json.loads((tmp_path / "m.json").read_text())
    assert scores["switches"] <= 45 and scores["idf1"] >= 0.965
    # Neither the labels, nor the order of rows or ids, may give the answer away.
    truth = pq.read_table(table).drop_columns(["x", "y", "z", "intensity"]).to_pandas()
    truth = truth.sample(frac=1, random_state=0).assign(observation_id=range(len(truth)))
    truth.drop(columns="track_id").to_parquet(tmp_path / "blind.parquet")
    reid("track", tmp_path / "blind.parquet", "--min-step-s", 0.5, "--out", tmp_path / "t.csv")
    rows = truth.merge(pd.read_csv(tmp_path / "t.csv")).sort_values("timestamp_s")
    assert rows.groupby(["scene", "track_id"]).track.diff().fillna(0).ne(0).sum() == scores["switches"]


def test_a_row_with_no_identity_is_no_merge_but_hides_none(rows, tmp_path):
    kept = [row for row in rows if row["track_id"] == 0][:4]
    rows = [row | {"track_id": name} for row, name in zip(kept, [None, 1, None, 2], strict=True)]
    found = mistakes(open_table(write_rows(tmp_path / "val.parquet", rows)), np.zeros(4, int))
    assert found.rows.tolist() == [[1, 3]] and not found.same.any()


def test_a_disk_that_fills_at_the_last_output_does_not_block_the_rerun(rows, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    outputs = {
        "--animation": "a.gif",
        "--training-table": "t.parquet",
        "--metrics": "m.json",
        "--out": "t.csv",
    }
    command = ["track", write_rows(tmp_path / "val.parquet", rows)]
    command += [f"{option}={tmp_path / name}" for option, name in outputs.items()]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("reid_lightning.commands.track.write_json", fail)
        reid(*command)
    reid(*command)
    assert all((tmp_path / name).stat().st_size for name in outputs.values())
