"""The `parameters` of a W&B sweep, drawn through Optuna."""

import logging
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from optuna import Trial
from scipy import stats

from data_modules.errors import InputError, unknown_name

logger = logging.getLogger(__name__)

_KEYS = ("value", "values", "probabilities", "distribution", "min", "max", "q", "mu", "sigma", "a", "b")
_BOUNDED = ("uniform", "log_uniform", "log_uniform_values", "inv_log_uniform", "inv_log_uniform_values")
_CONTINUOUS = (*_BOUNDED, "normal", "log_normal", "beta")
_DISTRIBUTIONS = (
    "constant",
    "categorical",
    "categorical_w_probabilities",
    "int_uniform",
    *_CONTINUOUS,
    *(f"q_{name}" for name in _CONTINUOUS if not name.startswith("inv_")),
)
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
# By distribution, without its `q_` prefix. The others take `min` and `max`.
_DISTRIBUTION_KEYS = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "normal": ("mu", "sigma"),
    "log_normal": ("mu", "sigma"),
    "beta": ("a", "b"),
}
_MAX_CHOICES = 2000
_MAX_GRID_VALUES = 10_000
_MAX_EXPONENT = 700  # exp overflows at 710
_TAIL = 1e-6  # quantiles of 0 and 1 are infinite


def with_numbers(value: Any) -> Any:
    """`value` with text such as `1e-5`, which PyYAML leaves as text, turned into numbers."""
    if isinstance(value, dict):
        return {str(name): with_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _SCIENTIFIC.fullmatch(value) else value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def get_integer(spec: dict[str, Any], key: str, minimum: int) -> int:
    value: Any = spec.get(key)
    if not (is_number(value) and value == int(value) and value >= minimum):
        raise InputError(f"Give an integer of at least {minimum} as `{key}`, got {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Parameter:
    """One parameter. `path` has several parts where the file nests `parameters`."""

    path: tuple[str, ...]
    distribution: str
    spec: dict[str, Any]

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def values(self) -> list[Any] | range | None:
        """What a grid tries, or None if the parameter is continuous."""
        if self.distribution == "constant":
            return [self.spec["value"]]
        if self.distribution == "int_uniform":
            return range(self.spec["min"], self.spec["max"] + 1)
        if self.distribution == "q_uniform":
            return self._compute_quantised_grid()
        return self.spec.get("values")

    def _compute_quantised_grid(self) -> list[int] | list[float] | None:
        """W&B's `numpy.arange(min, max, q)`, without the rounding error in its values."""
        low, high, q = self.spec["min"], self.spec["max"], self.spec.get("q", 1)
        if (step_count := (high - low) / q) > _MAX_GRID_VALUES:
            return None
        start, step = Decimal(str(low)), Decimal(str(q))
        values = [start + index * step for index in range(math.ceil(step_count))]
        return list(map(int, values)) if low == int(low) and q == int(q) else list(map(float, values))

    @property
    def varies(self) -> bool:
        # A random q_uniform draw can take values that its grid lacks.
        return self.distribution == "q_uniform" or self.values is None or len(self.values) > 1

    def draw(self, trial: Trial) -> Any:
        spec, kind = self.spec, self.distribution.removeprefix("q_")
        if kind == "constant":
            return spec["value"]
        if kind == "int_uniform":
            return trial.suggest_int(self.name, spec["min"], spec["max"])
        if kind == "categorical":  # by position, since Optuna stores only scalars
            return spec["values"][trial.suggest_categorical(self.name, range(len(spec["values"])))]
        # Drawing the quantile gives every distribution to every sampler, on the scale that suits it.
        quantile = trial.suggest_float(self.name, _TAIL, 1 - _TAIL)
        if kind == "categorical_w_probabilities":
            choices = stats.rv_discrete(values=(range(len(spec["values"])), spec["probabilities"]))
            return spec["values"][int(choices.ppf(quantile))]
        return self._rounded(self._at(kind, quantile))

    def _at(self, kind: str, quantile: float) -> float:
        if kind == "beta":
            return stats.beta.ppf(quantile, self.spec.get("a", 1), self.spec.get("b", 1))
        if kind in _BOUNDED:
            scale = math.log if kind.endswith("_values") else float
            low, high = scale(self.spec["min"]), scale(self.spec["max"])
            value = low + quantile * (high - low)
        else:
            value = stats.norm.ppf(quantile, self.spec.get("mu", 0), self.spec.get("sigma", 1))
        return math.exp(-value if kind == "inv_log_uniform" else value) if "log_" in kind else value

    def _rounded(self, value: float) -> float:
        if not self.distribution.startswith("q_"):
            return float(value)
        q = self.spec.get("q", 1)
        multiple = round(value / q) * q
        return int(multiple) if q == int(q) else float(f"{multiple:.12g}")  # integer settings refuse 16.0


def _inferred(spec: dict[str, Any]) -> str:
    if "value" in spec:
        return "constant"
    if "values" in spec:
        return "categorical_w_probabilities" if "probabilities" in spec else "categorical"
    return "int_uniform" if all(isinstance(spec.get(end), int) for end in ("min", "max")) else "uniform"


def drop_unused_keys(spec: dict[str, Any], method: str) -> dict[str, Any]:
    """`spec` without the keys that have no effect on its distribution under the search `method`."""
    distribution = str(spec.get("distribution") or _inferred(spec))
    if method == "grid" and distribution == "categorical_w_probabilities":
        return {"values": spec["values"]}
    keys = ["distribution", *_DISTRIBUTION_KEYS.get(distribution.removeprefix("q_"), ("min", "max"))]
    keys += ["q"] * distribution.startswith("q_")
    return {key: value for key, value in spec.items() if key in keys}


def _warn_about_exponents(parameter: Parameter) -> None:
    """Positive bounds are usually meant as values, but W&B reads them as exponents."""
    if parameter.distribution.endswith("log_uniform") and parameter.spec["min"] > 0:
        sign = -1 if parameter.distribution.startswith("inv_") else 1
        low, high = sorted(sign * parameter.spec[end] for end in ("min", "max"))
        logger.warning(
            f"warning: {parameter.distribution} reads `min` and `max` as exponents, so {parameter.name} "
            f"ranges from e^{low:g} = {math.exp(low):.5g} to e^{high:g} = {math.exp(high):.5g}. "
            f"If they are the values themselves, use {parameter.distribution}_values."
        )


def _fault(distribution: str, spec: dict[str, Any]) -> str | None:
    """What the parameter needs and lacks."""
    kind, values = distribution.removeprefix("q_"), spec.get("values")
    if kind == "constant":
        return None if "value" in spec and values is None else "either `value` or `values`"
    if kind.startswith("categorical"):
        if not (isinstance(values, list) and values):
            return "a list as `values`, such as [1, 2]"
        if len(values) > _MAX_CHOICES:
            return f"at most {_MAX_CHOICES} `values`"
        if repeated := [value for i, value in enumerate(values) if value in values[:i]]:
            return f"each value once, but has {repeated[0]} twice"
        shares = spec.get("probabilities")
        if kind != "categorical" and not (
            isinstance(shares, list)
            and len(shares) == len(values)
            and all(is_number(share) and share >= 0 for share in shares)
            and math.isclose(sum(shares), 1, abs_tol=1e-5)
        ):
            return "one probability for each value, adding up to 1"
        return None
    if values is not None:
        return "either `values` or a continuous `distribution`"
    for key in ("q", "sigma", "a", "b"):
        if key in spec and not (is_number(spec[key]) and spec[key] > 0):
            return f"a number above 0 as `{key}`"
    if kind not in (*_BOUNDED, "int_uniform"):
        if not is_number(mu := spec.get("mu", 0)):
            return "a number as `mu`"
        overflows = kind == "log_normal" and mu + stats.norm.isf(_TAIL) * spec.get("sigma", 1) > _MAX_EXPONENT
        return "the `mu` and `sigma` of the value's logarithm" if overflows else None
    low, high = spec.get("min", ""), spec.get("max", "")
    if not (is_number(low) and is_number(high) and low <= high):
        return "`value`, `values`, or numbers as `min` and `max`, with `min` the smaller"
    if kind == "int_uniform" and not (isinstance(low, int) and isinstance(high, int)):
        return "whole numbers as `min` and `max`"
    if kind.endswith("log_uniform") and max(-low, high) > _MAX_EXPONENT:
        return f"exponents as `min` and `max`, or the distribution {distribution}_values"
    return "a `min` above 0" if kind.endswith("_values") and low <= 0 else None


def parse_parameters(specs: Any, method: str, within: tuple[str, ...] = ()) -> list[Parameter]:
    if not (isinstance(specs, dict) and specs):
        raise InputError("It has no `parameters`. List them as in docs/sweeps.md.")
    parameters = []
    for key, spec in specs.items():
        path = (*within, key)
        if not isinstance(spec, dict):
            form = "values" if isinstance(spec, list) else "value"
            raise InputError(f"Write the parameter {key} as `{key}: {{{form}: {spec}}}`.")
        if "parameters" in spec:
            if extra_keys := [name for name in spec if name != "parameters"]:
                raise InputError(f"`{extra_keys[0]}` of {key} has no effect beside `parameters`. Remove it.")
            parameters += parse_parameters(spec["parameters"], method, path)
            continue
        if unknown := [name for name in spec if name not in _KEYS]:
            raise unknown_name(f"key of {key},", unknown[0], _KEYS)
        distribution = str(spec.get("distribution") or _inferred(spec))
        if distribution not in _DISTRIBUTIONS:
            raise unknown_name("distribution", distribution, _DISTRIBUTIONS)
        if fault := _fault(distribution, spec):
            raise InputError(f"The parameter {'.'.join(path)} needs {fault}.")
        parameter = Parameter(path, distribution, spec)
        if unused := sorted(spec.keys() - drop_unused_keys(spec, method).keys(), reverse=True):
            raise InputError(
                f"`{unused[0]}` of {parameter.name} has no effect with distribution {distribution} and "
                f"method {method}, and W&B rejects it. Remove it, or change the `distribution`."
            )
        _warn_about_exponents(parameter)
        parameters.append(parameter)
    return parameters
