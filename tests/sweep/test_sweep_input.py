"""Bad input gets one message, before any trial starts or any folder is made."""

from pathlib import Path

import pytest

from data_modules.errors import InputError
from reid_lightning.sweep.definition import parse_options, read_sweep
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.search import Search
from reid_lightning.sweep.shrink import resolve
from tests.reference.toys import toy_folder, toy_rows, write_rows
from tests.sweep.harness import states, sweep, variants, write_sweep


@pytest.fixture
def refusal(starts):
    def message(*arguments):
        with pytest.raises(InputError) as caught:
            sweep(*arguments, "--out", "out")
        assert not starts() and not Path("out").exists() and "\n" not in str(caught.value)
        return str(caught.value)

    return message


def grid(parameters, base="fast"):
    return f"method: grid\nparameters: {{base: {{value: {base}}}, {parameters}}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("method: [grid", "not valid YAML"),
        ("method: !!python/name:os.getcwd", "not valid YAML"),
        ("a: &a [*a]", "over the limit"),
        ("model: {lr: 0.1}", "a preset, not a sweep"),
        ("method: grid", "no `parameters`"),
        ("method: grid\nparamters: {}", "Did you mean 'parameters'"),
        ("method: gird\nparameters: {}", "Did you mean 'grid'"),
        ("method: grid\nparameters: {data.views: {value: 2}}", "names no model"),
        (grid("model.lr: [1, 2]"), "model.lr: {values: [1, 2]}"),
        (grid("model.lr: {values: []}"), "a list as `values`"),
        (grid("model.lr: {values: [1, 1]}"), "has 1 twice"),
        (grid("model.lr: {min: 0.1, max: 0.2}"), "A grid cannot cover model.lr"),
        (grid("model.lr: {min: 2, max: 1}"), "`min` the smaller"),
        (grid("model.lr: {distribution: log_uniform_values, min: 0, max: 1}"), "`min` above 0"),
        (grid("seed_everything: {min: 1, max: 1000000000}"), "over the limit of 2000"),
        (grid("variant: {values: [wide]}"), "Write each `variant` as settings"),
        (grid("variant: {values: [{label: a}, {label: a, model.lr: 1}]}"), "the same name"),
        (grid("variant: {min: 1, max: 2}"), "`variant` is no number"),
        (grid("out: {value: here}"), "each trial needs its own"),
        (grid("") + "metric: {name: val/accuracy}", "Give the metric a `goal`"),
        (grid("") + "run_cap: 0", "at least 1 as `run_cap`"),
        (grid("") + "early_terminate: {type: hyperband}", "`min_iter`"),
        (grid("") + "early_terminate: {type: hyperband, min_iter: 1, max_iter: 9}", "requires `s`"),
        (grid("") + "early_terminate: {type: hyperband, max_iter: 2, s: 1}", "must be >= `eta`"),
        (grid("") + "early_terminate: {type: hyperband, min_iter: 1, eta: 1}", "`eta` must be"),
        (grid("") + "early_terminate: {type: hyperband, min_iter: 1, strict: 2}", "`strict` must be"),
        (grid("") + "metric: {name: a, goal: maximize, targt: 1}", "Did you mean 'target'"),
        (grid("") + "metric: {name: a, goal: maximize, target: high}", "must be a number"),
        (grid("") + "metric: {name: a, goal: maximize, impute: best}", "no effect without --online"),
        (grid("data.batch_size: {min: 16, max: 64, q: 16}"), "`q` of data.batch_size has no effect"),
        (grid("model.lr: {distribution: normal, min: 0, max: 1}"), "`min` of model.lr has no effect"),
        (grid("model.lr: {values: [1, 2], probabilities: [0.5, 0.5]}"), "`probabilities` of model.lr"),
        (grid("model: {value: 1, parameters: {lr: {value: 1}}}"), "no effect beside `parameters`"),
        (grid("model.lr: {distribution: q_uniform, min: 1, max: 1}"), "excludes `max`"),
        (grid("model.lr: {distribution: log_normal, mu: 1000}"), "the value's logarithm"),
        (grid("") + "command: [python, train.py]", "runs `reid fit`"),
        (grid("", base="fats"), "Did you mean 'fast'"),
        (grid("variant: {values: [{label: a}, {label: b, base: pointnt}]}"), "Did you mean 'pointnet'"),
        (grid("model.weight_decy: {values: [0.1, 0.2]}"), "Did you mean 'weight_decay'"),
        (grid("data.sampler: {values: [uniform, densty]}"), "Trial 02-densty"),
    ],
)
def test_a_bad_sweep_file(refusal, text, message):
    Path("study.yaml").write_text(text)
    assert message in refusal("study.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scaling_dta"], "Did you mean 'scaling_data'"),
        (["absent.yaml"], "There is no file absent.yaml"),
        (["scaling_data", "folder"], "--data.root DIR"),
        (["scaling_data", "--data.root="], "--data.root is empty"),
        (["scaling_data", "--data.train_share", 1], "The sweep varies data.train_share"),
        (["ablation_losses", "--model.kl_weight", 0], "The sweep varies model.kl_weight"),
        (["scaling_data", "--trainer.max_epoch", 1], "max_epochs"),
        (["scaling_data", "--parallel", 0], "--parallel of at least 1"),
        (["scaling_data", "--gpus-per-trial", 999], "Lower it"),
        (["scaling_data", "--smoke", "--data.root=data"], "--data.root has no effect with --smoke"),
        (["quick", "--smoke", "--trainer.max_epochs=9"], "--trainer.max_epochs has no effect with --smoke"),
        (["scaling_data", "--online", "--dry-run"], "--online has no effect with --dry-run"),
        (["transfer"], "needs --data.val_root"),
    ],
)
def test_a_bad_command_line(refusal, monkeypatch, arguments, message):
    monkeypatch.delenv("VAL_DATA", raising=False)
    assert message in refusal(*arguments)


def cut_off(data):
    (data / "train.parquet").write_bytes((data / "train.parquet").read_bytes()[:5000])


def drop_column(data):
    write_rows(
        data / "train.parquet", [{k: v for k, v in row.items() if k != "track_id"} for row in toy_rows()]
    )


def add_nan(data):
    rows = toy_rows(seed=1, scene="v")
    for row in rows:
        row["y"] = [float("nan")] * len(row["y"])
    write_rows(data / "val.parquet", rows)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.rename("elsewhere"), "crops"),
        (cut_off, "train.parquet"),
        (drop_column, "track_id"),
        (add_nan, "NaN"),
        (lambda data: (data / "val_pairs.csv").write_text("a,b,same\n1000,77777,1\n"), "77777"),
    ],
)
def test_bad_data(tmp_path, refusal, damage, message):
    damage(data := toy_folder(tmp_path / "crops"))
    assert message in refusal(write_sweep(tmp_path, variants(a=0.1, b=0.2)), "--data.root", data)


def test_data_that_only_some_trials_can_use_does_not_stop_the_others(tmp_path, starts):
    file = write_sweep(tmp_path, {"model.shape_weight": {"values": [1.0, 0.0]}})
    sweep(file, "--data.root", toy_folder(tmp_path / "data"), "--out", "out")
    assert states(Path("out"))["02-shape_weight_0"] == "finished"


def test_an_option_beats_a_variant_which_beats_a_parameter_which_beats_the_preset(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "own.yaml").write_text(
        "base: fast\nmodel: {lr: 0.1, rise: 0.1, weight_decay: 0.1}\ndata: {views: 7}"
    )
    (folder / "study.yaml").write_text("""
        method: grid
        parameters:
          base: {value: own.yaml}
          variant: {value: {label: v, model.lr: 3e-1, model.rise: 0.3}}
          model: {parameters: {lr: {value: 0.2}, rise: {value: 0.2}, weight_decay: {values: [2e-1]}}}
          data.negatives: {value: null}
          seed_everything: {value: 5}
    """)
    plan = Plan(read_sweep("mine/study.yaml"), parse_options(["--model.lr", "0.4"]))
    [trial] = Search(plan.sweep).draw_all([])
    expected = {"model.lr": 0.4, "model.rise": 0.3, "model.weight_decay": 0.2, "data.views": 7}
    expected |= {"data.sampler": "in_batch", "data.negatives": None, "seed_everything": 5}
    settings = resolve(plan.arguments(trial))
    assert {name: settings[name] for name in expected} == expected
