import base64
import csv
import json
import math
import shutil
import statistics
import subprocess
import sys

import pytest
from PIL import Image

from data_modules.errors import InputError
from data_modules.files import read_json, write_json
from reid_lightning import cli, run_folder
from reid_lightning.report import charts, comparisons, write_report
from reid_lightning.report.examples import worst_errors
from reid_lightning.report.results import Group, read_pairs
from reid_lightning.report.study import read_study
from tests.report import browser
from tests.report.folders import ODD, evaluation, write_data, write_run, write_sweep


def rows(folder, name):
    with (folder / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    data, folder = tmp_path_factory.mktemp("data") / "val.parquet", tmp_path_factory.mktemp("sweep")
    write_data(data)
    trials = [("crashed", {"variant": ODD}, "failed", ODD), ("later", {}, "waiting", None)]
    for skill in (0.3, 1.5):
        for seed in (1, 2):
            write_run(folder / "trials" / f"{skill}-{seed}", evaluation(data), skill, seed)
            trials.append((f"{skill}-{seed}", {f"skill {ODD}": skill, "seed_everything": seed}))
    write_run(folder / "trials" / "elsewhere", evaluation(data, seed=1), 0.8, simulated=True)
    write_sweep(folder, [*trials, ("elsewhere", {"variant": ODD})], name=ODD)
    (folder / "results.csv").write_text("the sweep's own")
    data.unlink()
    script = (
        "import sys; from reid_lightning import cli; cli.run(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script, "report", folder], check=True)
    return folder


@pytest.fixture
def copy(sweep, tmp_path):
    return shutil.copytree(sweep, tmp_path / "copy")


def test_ranking_separates_gains_from_noise(sweep):
    ranked = rows(sweep, "ranking")
    assert [row["verdict"] for row in ranked] == [
        "best",
        "within noise",
        "best on other pairs",
        "worse",
        "worse",
    ]
    assert [row["data"] for row in ranked] == ["", "", "simulated", "", ""]
    assert ranked[2]["difference"] == ""
    best, last = (float(ranked[i]["val/accuracy"]) for i in (0, -1))
    assert float(ranked[-1]["difference"]) == pytest.approx(last - best)
    assert (sweep / "results.csv").read_text() == "the sweep's own"


def test_tables_repeat_the_runs_own_metrics(sweep):
    compared = set()
    for name in ("figures", "classes", "retrieval"):
        for row in rows(sweep, name):
            metrics = read_json(sweep / "trials" / row["trial"] / run_folder.METRICS)
            for key in metrics.keys() & row.keys():
                assert float(row[key]) == pytest.approx(metrics[key], abs=1e-6)
                compared.add(key)
    assert {"val/auroc", "val/f1_negative", f"val/class/{ODD}/accuracy", "val/map"} <= compared
    row = rows(sweep, "by_range_m")[0]
    pairs = read_pairs(sweep / "trials" / row["trial"], "val")
    right = ((pairs["logit"] > 0) == pairs["same"])[pairs["range_m"] // 10 == 3]
    assert float(row["from_30"]) == pytest.approx(right.mean())


def test_seeds_are_grouped(sweep):
    values = [float(row["val/accuracy"]) for row in rows(sweep, "ranking") if row["trial"].startswith("1.5")]
    best = rows(sweep, "seeds")[0]
    assert (best["seeds"], best["settings"]) == ("2", f"skill {ODD}=1.5")
    assert float(best["val/accuracy"]) == pytest.approx(statistics.mean(values))
    assert float(best["deviation"]) == pytest.approx(statistics.stdev(values))


def test_one_lucky_seed_is_not_called_a_gain(tmp_path):
    write_data(data := tmp_path / "val.parquet")
    skills = {"lucky": (3.0, 3.0, 0.3), "steady": (0.5, 0.5, 0.5), "poor": (0.01, 0.01, 0.01)}
    trials = []
    for variant, values in skills.items():
        for seed, skill in enumerate(values):
            write_run(tmp_path / "trials" / f"{variant}{seed}", evaluation(data), skill)
            trials.append((f"{variant}{seed}", {"variant": variant, "seed_everything": seed}))
    write_sweep(tmp_path, trials)
    found = comparisons.seeds(read_study(tmp_path)).rows
    assert [row["verdict"] for row in found] == ["best", "seeds overlap", "worse"]
    assert found[1]["difference"].interval[1] < 0


def test_curves_leave_out_groups_of_few_pairs(sweep):
    run = read_study(sweep).runs[0]
    run.breakdown["both"] = {(low, math.inf): Group(0.9, pairs) for low, pairs in ((2, 99), (4, 50), (8, 49))}
    (chart,) = charts.by_view({run: "red"}, "both", "")
    assert "≥4" in chart.svg.decode() and "≥8" not in chart.svg.decode()


def test_scaling_draws_numeric_parameters_but_not_the_seed(sweep):
    (chart,) = charts.scaling(read_study(sweep))
    assert chart.title == f"By skill {ODD}" and "$x^{$ &amp; 50%" in chart.svg.decode()


def test_scaling_keeps_variants_apart_and_draws_what_they_all_set(copy):
    variants = [{"label": "few", "points": 128}, {"label": "many", "points": 512, "batch_size": 8}]
    grid = [{"variant": variant, "epochs": epochs} for variant in variants for epochs in (1, 2)]
    write_sweep(copy, zip(["0.3-1", "0.3-2", "1.5-1", "1.5-2"], grid, strict=True))
    lines = {chart.title: {label for _, label in chart.legend} for chart in charts.scaling(read_study(copy))}
    assert lines == {"By epochs": {"few", "many"}, "By points": {"epochs=1", "epochs=2"}}


def test_names_stay_text_in_csv_and_latex(sweep):
    assert rows(sweep, "unfinished")[0]["cause"] == f"'{ODD}"
    escaped = r"\$x\textasciicircum{}\{\$ \& 50\%\_\#\textasciitilde{}\textbackslash{}"
    assert escaped in (sweep / "tables" / "classes.tex").read_text("utf-8")
    for path in (sweep / "tables").glob("*.tex"):
        text = path.read_text("utf-8")
        lines = [line.replace(r"\&", "") for line in text.splitlines() if line.endswith(r" \\")]
        assert len({line.count("&") for line in lines}) == 1
        assert "simulated" in text or path.stem == "unfinished"


def test_worst_errors_are_the_most_confident(sweep):
    folder = sweep / "trials" / "0.3-1"
    pairs, mistakes = read_pairs(folder, "val"), worst_errors(folder, "val")
    assert [each.same for each in mistakes] == [True] * 6 + [False] * 6
    for mistake, sign in ((mistakes[0], -1), (mistakes[6], 1)):
        row = (sign * pairs["logit"] * (pairs["same"] == mistake.same)).argmax()
        assert [crop.observation_id for crop in mistake.crops] == [pairs["a"][row], pairs["b"][row]]


@pytest.mark.skipif(not browser.CHROMIUM, reason="chromium is not on PATH")
@pytest.mark.parametrize("width_px", [1280, 500])
def test_page_in_a_browser(sweep, width_px):
    expression = """{
        ran: "ran" in window,
        title: document.querySelector("h1").innerText,
        text: document.body.innerText,
        sections: [...document.querySelectorAll("section")].map(each => each.id),
        trials: [...document.querySelectorAll("#table-ranking [data-key=trial]")].map(each => each.innerText),
        images: [...document.images].map(each => each.naturalWidth > 0 && each.src.startsWith("data:")),
        ranking_csv: document.querySelector("a[download='ranking.csv']").href,
        fetched: performance.getEntriesByType("resource").length,
        overflow: document.documentElement.scrollWidth - innerWidth,
    }"""
    page = browser.evaluate(sweep / "report.html", expression, width_px)
    assert (page["ran"], page["title"], page["fetched"], page["overflow"]) == (False, ODD, 0, 0)
    assert len(page["images"]) > 20 and all(page["images"])
    assert page["trials"] == [row["trial"] for row in rows(sweep, "ranking")]
    assert base64.b64decode(page["ranking_csv"].split(",")[1]) == (sweep / "tables/ranking.csv").read_bytes()
    expected = "ranking unfinished scaling conditions classes decisions retrieval grid errors training notes"
    assert page["sections"] == expected.split()
    assert "Simulated data." in page["text"] and "Not started." in page["text"]


def test_single_run_on_real_data_is_not_labelled(copy):
    page = write_report(copy / "trials" / "1.5-1").read_text("utf-8")
    assert "Worst errors" in page and "Simulated data." not in page


def test_loss_is_minimised_and_a_damaged_trial_is_listed(copy):
    (copy / "trials" / "elsewhere" / run_folder.PREDICTIONS).write_bytes(b"PAR1")
    write_sweep(copy, [("0.3-1", {}), ("1.5-1", {}), ("elsewhere", {})], "train/loss", "minimize")
    write_report(copy)
    assert [row["trial"] for row in rows(copy, "ranking")] == ["1.5-1", "0.3-1"]
    (damaged,) = rows(copy, "unfinished")
    assert damaged["state"] == "unreadable" and "predictions.parquet is cut off" in damaged["cause"]


def test_no_finished_trial_still_gives_a_page_and_drops_old_tables(copy):
    (copy / "tables" / "mine.csv").touch()
    write_sweep(copy, [("only", {}, "failed", "Out of memory")])
    page = write_report(copy).read_text("utf-8")
    assert "No trial has finished" in page and "Out of memory" in page
    assert {path.stem for path in (copy / "tables").iterdir()} == {"unfinished", "mine"}


def test_refiners_are_ranked_with_what_they_have(tmp_path):
    for name, gain in (("small", 0.01), ("large", 0.05)):
        folder = tmp_path / "trials" / name
        run_folder.write_facts(folder, {"kind": "refiner", "simulated": False})
        write_json(
            folder / run_folder.METRICS,
            {"val/iou_before": 0.6, "val/iou_gain": gain, "val/class/car/iou_gain": 0.02},
        )
        Image.new("RGB", (8, 8)).save(folder / "boxes.png")
    write_sweep(tmp_path, [("small", {"model.dim": 8}), ("large", {"model.dim": 64})], "val/iou_gain")
    page = write_report(tmp_path).read_text("utf-8")
    assert [row["trial"] for row in rows(tmp_path, "ranking")] == ["large", "small"]
    assert all(part in page for part in ("IoU before", "car, IoU gain", 'alt="boxes"', 'alt="By model.dim"'))
    assert "95% intervals from" not in page
    assert read_study(folder).metric == "val/iou_gain"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "", "no run or sweep folder"),
        ("config.yaml", "", "not finished"),
        ("metrics.json", "[]", "damaged"),
        ("sweep.json", "{", "not valid JSON"),
        ("sweep.json", "{}", "damaged"),
        ("sweep.json", json.dumps({"format_version": 2}), "newer sweep format"),
    ],
)
def test_bad_folders_get_one_message(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        cli.run(["report", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == [name]
