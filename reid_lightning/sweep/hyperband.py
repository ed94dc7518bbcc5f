"""`early_terminate`: Hyperband with the brackets and the stopping rule of W&B."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from data_modules.errors import InputError, unknown_name
from reid_lightning.sweep.space import get_integer, is_number

_KEYS = ("type", "min_iter", "max_iter", "s", "eta", "strict")
_MAX_BRACKET_COUNT = 100
_MAX_ITERATION = 10**9


@dataclass(frozen=True)
class Hyperband:
    """Trials are compared at the ascending iterations `brackets`. An iteration is one metric value."""

    brackets: tuple[int, ...]
    eta: float
    strict: bool

    def should_stop(self, curve: Sequence[float], all_curves: Iterable[Sequence[float]]) -> bool:
        """Whether a running trial is below the threshold of the last bracket that it reached.

        Higher values are better. `all_curves` has every trial's curve, including `curve` itself.
        """
        bracket = max((each for each in self.brackets if each <= len(curve)), default=None)
        if bracket is None:
            return False
        ranked = sorted((each[bracket - 1] for each in all_curves if len(each) >= bracket), reverse=True)
        threshold = ranked[int(1 / self.eta * len(ranked))]
        return (curve[bracket - 1] if self.strict else max(curve)) < threshold


def _compute_brackets(spec: dict[str, Any], eta: float) -> tuple[int, ...]:
    """As in W&B, `max_iter` takes precedence over `min_iter`, and only the brackets are rounded down."""
    brackets: list[int] = []
    if "max_iter" not in spec:
        iteration: float = get_integer(spec, "min_iter", minimum=1)
        while len(brackets) < _MAX_BRACKET_COUNT and iteration < _MAX_ITERATION:
            brackets.append(int(iteration))
            iteration *= eta
        return tuple(brackets)
    if "s" not in spec:
        raise InputError("`max_iter` requires `s`, the bracket count. Add `s`, or give only `min_iter`.")
    iteration, bracket_count = get_integer(spec, "max_iter", minimum=1), get_integer(spec, "s", minimum=1)
    while len(brackets) < min(bracket_count, _MAX_BRACKET_COUNT) and (iteration := iteration / eta) >= 1:
        brackets.append(int(iteration))
    if not brackets:
        raise InputError(f"`max_iter` must be >= `eta` ({eta}) to give a bracket, got {spec['max_iter']}.")
    return tuple(reversed(brackets))


def parse_hyperband(spec: Any) -> Hyperband | None:
    if spec is None:
        return None
    if not (isinstance(spec, dict) and spec.get("type") == "hyperband"):
        raise InputError("Write `early_terminate: {type: hyperband, min_iter: 2}`.")
    if unknown := [key for key in spec if key not in _KEYS]:
        raise unknown_name("key of early_terminate,", unknown[0], _KEYS)
    if not (is_number(eta := spec.get("eta", 3)) and eta > 1):
        raise InputError(f"`eta` must be a number > 1, got {eta!r}.")
    if not isinstance(strict := spec.get("strict", True), bool):
        raise InputError(f"`strict` must be true or false, got {strict!r}.")
    return Hyperband(_compute_brackets(spec, eta), eta, strict)
