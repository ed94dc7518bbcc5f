"""Grids, distributions and Hyperband, compared with W&B's `sweeps` package."""

import logging
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from sweeps.params import HyperParameter

import sweeps
from data_modules.errors import InputError
from reid_lightning.sweep import definition, space
from reid_lightning.sweep.search import Search
from tests.sweep.harness import result_rows, states, sweep, variants, write_sweep


def parse_sweep(content):
    return definition._parse(content, Path("study.yaml"))


def list_wandb_grid(content, count=2000):
    runs = [run for run in sweeps.next_runs(content, [], n=count) if run is not None]
    return [{name: each["value"] for name, each in run.config.items()} for run in runs]


def make_numbers(low, high):
    return st.integers(math.ceil(low), high) | st.integers(round(10 * low), 10 * high).map(lambda x: x / 10)


@given(low=make_numbers(-5, 20), span=make_numbers(0.1, 12), q=make_numbers(0.1, 16))
@example(low=16, span=48, q=16)
@example(low=10, span=40, q=16)
@example(low=0.1, span=0.3, q=0.1)
@example(low=-0.3, span=0.6, q=0.1)
def test_quantised_grid_equals_wandb(low, span, q):
    spec = {"distribution": "q_uniform", "min": low, "max": round(low + span, 1), "q": q}
    content = {"method": "grid", "parameters": {"x": spec}}
    actual = [trial.settings["x"] for trial in Search(parse_sweep(content)).draw_all([])]
    assert actual == [round(point["x"], 9) for point in list_wandb_grid(content)]
    assert all(isinstance(value, int) == (low == int(low) and q == int(q)) for value in actual)


@given(
    names=st.permutations(["a", "a.b", "a_c", "z"]),
    sizes=st.lists(st.integers(1, 3), min_size=4, max_size=4),
    run_cap=st.integers(1, 30),
)
def test_capped_grid_has_the_points_of_wandb(names, sizes, run_cap):
    parameters = {name: {"values": [7, 3, 5][:size]} for name, size in zip(names, sizes, strict=True)}
    parameters["m"] = {"parameters": {"y": {"min": 1, "max": 2}, "x": {"values": ["u", "t"]}}}
    content = {"method": "grid", "parameters": parameters, "run_cap": run_cap}
    actual = [trial.settings for trial in Search(parse_sweep(content)).draw_all([])]
    expected = list_wandb_grid(content, run_cap)
    assert len(actual) == len(expected) and all(point in actual for point in expected)


@pytest.mark.parametrize(
    "distribution", sorted(set(space._DISTRIBUTIONS) - {"constant", "categorical", "int_uniform"})
)
@given(
    quantile=st.integers(1, 9972).map(lambda x: x / 9973),
    first=make_numbers(0.1, 3),
    second=make_numbers(0.1, 3),
    q=st.sampled_from([None, 1, 4, 0.25, 0.1]),
    use_defaults=st.booleans(),
)
def test_quantile_function_equals_wandb(distribution, quantile, first, second, q, use_defaults):
    spec = {"min": first, "max": first + second}
    if "normal" in distribution:
        spec = {} if use_defaults else {"mu": first - 2, "sigma": second}
    elif "beta" in distribution:
        spec = {} if use_defaults else {"a": first, "b": second}
    elif "categorical" in distribution:
        spec = {"values": [4, 1, 9], "probabilities": [0.333333] * 3 if use_defaults else [0.1, 0.0, 0.9]}
    spec |= {"distribution": distribution} | ({"q": q} if q and distribution.startswith("q_") else {})
    (parameter,) = space.parse_parameters({"x": spec}, "random")
    actual = parameter.draw(SimpleNamespace(suggest_float=lambda *_: quantile))
    # Ours decreases with the quantile there, which gives the same distribution.
    expected = HyperParameter("x", spec).ppf(1 - quantile if distribution == "inv_log_uniform" else quantile)
    assert actual == pytest.approx(expected, rel=1e-9, abs=1e-12)


BRACKET_KEYS = st.fixed_dictionaries({"min_iter": st.integers(1, 4)}) | st.fixed_dictionaries(
    {"max_iter": st.integers(1, 30), "s": st.integers(1, 5)}, optional={"min_iter": st.integers(1, 4)}
)
RULE_KEYS = st.fixed_dictionaries(
    {}, optional={"eta": st.sampled_from([1.5, 2, 2.5, 3, 4]), "strict": st.booleans()}
)
CURVES = st.lists(
    st.lists(st.sampled_from([0.0, 1.0, 2.0, 3.0, 4.0, 5.0, math.nan]), min_size=4, max_size=10),
    min_size=3,
    max_size=7,
)


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
@given(bracket_keys=BRACKET_KEYS, rule_keys=RULE_KEYS, curves=CURVES, interleave=st.booleans())
@example(bracket_keys={"max_iter": 10, "s": 2}, rule_keys={}, curves=[[1.0] * 9, [2.0] * 9], interleave=False)
def test_hyperband_decisions_equal_wandb(goal, bracket_keys, rule_keys, curves, interleave):
    assume(bracket_keys.get("max_iter", math.inf) >= rule_keys.get("eta", 3))
    content = {
        "method": "grid",
        "metric": {"name": "score", "goal": goal},
        "parameters": {"x": {"min": 1, "max": len(curves)}},
        "early_terminate": {"type": "hyperband", **bracket_keys, **rule_keys},
    }
    search = Search(parse_sweep(content))
    trials = search.draw_all([])
    runs = [sweeps.SweepRun(name=trial.name, state="running", history=[]) for trial in trials]
    events = [(index, step) for index, curve in enumerate(curves) for step in range(len(curve))]
    for index, step in sorted(events, key=lambda event: event[::-1] if interleave else event):
        if (run := runs[index]).state != "running":
            continue
        run.history.append({"score": curves[index][step]})
        expected = run.name in [each.name for each in sweeps.stop_runs(content, runs)]
        assert search.should_stop(trials[index], curves[index][: step + 1]) == expected
        brackets = [each for each in run.early_terminate_info["bands"] if each < 1e9]
        assert list(search.sweep.hyperband.brackets) == brackets
        if expected:
            run.state, trials[index].state = sweeps.RunState.killed, "stopped"
            search.tell(trials[index], None)


@pytest.mark.parametrize(
    ("distribution", "low", "high", "expected"),
    [
        ("log_uniform", 0.0001, 0.01, "e^0.0001 = 1.0001 to e^0.01 = 1.0101. If they are the values"),
        ("q_log_uniform", 16, 64, "use q_log_uniform_values"),
        ("inv_log_uniform", 0.001, 0.1, "from e^-0.1 = 0.90484"),
        ("log_uniform", -9, -4, None),
        ("log_uniform_values", 0.0001, 0.01, None),
    ],
)
def test_values_given_as_exponents_get_a_warning(caplog, distribution, low, high, expected):
    with caplog.at_level(logging.WARNING):
        space.parse_parameters({"x": {"distribution": distribution, "min": low, "max": high}}, "random")
    assert expected in caplog.text if expected else not caplog.text


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("goal", "target", "start_count"), [("maximize", 0.995, 2), ("minimize", 0.8, 3)])
def test_no_trial_starts_after_the_target(tmp_path, starts, goal, target, start_count):
    metric = {"name": "val/accuracy", "goal": goal, "target": target}
    path = write_sweep(tmp_path, variants(a=0.1, b=0.3, c=0.9, d=0.4), metric=metric)
    for _ in range(2):
        sweep(path, "--out=out", "--parallel=1")
    assert len(starts()) == start_count and Path("out/report.html").exists()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("low", "high", "version_1_values", "expected_values"),
    [(10, 50, [16, 32, 48], [16, 32, 10, 26, 42]), (16, 64, [16, 32, 48, 64], [16, 32, 48])],
)
def test_version_1_grid_is_continued(tmp_path, starts, low, high, version_1_values, expected_values):
    spec = {"distribution": "q_uniform", "min": low, "max": high, "q": 16}
    metric = {"name": "val/accuracy", "goal": "maximize", "target": 0.94}  # ends it after two trials
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(space.Parameter, "_compute_quantised_grid", lambda _: version_1_values)
        sweep(write_sweep(tmp_path, {"seed_everything": spec}, metric=metric), "--out=out", "--parallel=1")
    assert list(states(Path("out")).values())[:3] == ["finished", "finished", "waiting"]
    for _ in range(2):
        sweep(write_sweep(tmp_path, {"seed_everything": spec}), "--out=out", "--parallel=1")
    expected_names = [f"{index:02}-seed_{value}" for index, value in enumerate(expected_values, 1)]
    assert [start["name"] for start in starts()] == list(states(Path("out"))) == expected_names
    for row in result_rows(Path("out")):
        assert float(row["val/accuracy"]) == pytest.approx(0.91 + int(row["seed_everything"]) / 1000)


@pytest.mark.usefixtures("unchecked")
def test_raising_run_cap_completes_a_grid(tmp_path, starts):
    parameters = {"seed_everything": {"values": [1, 2]}, "model.lr": {"values": [0.1, 0.2]}}
    for run_cap in (2, 4):
        sweep(write_sweep(tmp_path, parameters, run_cap=run_cap), "--out=out", "--parallel=1")
    expected = ["01-seed_1-lr_0.1", "02-seed_2-lr_0.1", "03-seed_1-lr_0.2", "04-seed_2-lr_0.2"]
    assert [start["name"] for start in starts()] == expected


@pytest.mark.usefixtures("unchecked")
def test_version_1_sweep_continues_after_removing_rejected_keys(tmp_path, starts):
    early_terminate = {"type": "hyperband", "min_iter": 5}
    path = write_sweep(tmp_path, {"seed_everything": {"min": 1, "max": 2}}, early_terminate=early_terminate)
    sweep(path, "--out=out")
    text = (index := Path("out/sweep.json")).read_text().replace('"min_iter"', '"max_iter": 9, "min_iter"')
    index.write_text(text.replace('"min": 1', '"min": 1, "q": 2'))
    sweep(path, "--out=out")
    assert len(starts()) == 2
    index.write_text(text.replace('"min": 1', '"min": 0'))
    with pytest.raises(InputError, match="the parameters changed"):
        sweep(path, "--out=out")
