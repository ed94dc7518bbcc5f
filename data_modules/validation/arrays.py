"""Conversion of lists, arrays and tensors to NumPy arrays, and the limit on invalid items."""

import logging
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError

logger = logging.getLogger(__name__)

MAJORITY_FRACTION = 0.5
MAX_INVALID_FRACTION, _SMALL_INPUT_INVALID_COUNT = 0.1, 5


def as_array(values: Any, name: str, dtype: type | None = None) -> np.ndarray:
    """Numbers from an array, a list or a tensor on any device.

    Without `dtype` the type is kept, since float32 would round map coordinates to half a metre.
    Masked values become NaN.
    """
    try:
        if hasattr(values, "detach"):
            values = values.detach().cpu()
            if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16
                values = values.float()
        elif np.ma.is_masked(values):
            values = values.astype(float).filled(np.nan)
        array = np.asarray(values)
        return array.astype(dtype or (array.dtype if array.dtype.kind in "fiub" else float), copy=False)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} is not an array of numbers. Give one.") from None


def as_rows(values: ArrayLike, name: str, widths: tuple[int, ...], dtype: type | None = None) -> np.ndarray:
    """`as_array` of the shape (N, one of `widths`). Anything empty has no rows."""
    array = as_array(values, name, dtype)
    if array.size == 0:
        return np.empty((0, widths[-1]), dtype or np.int64)
    if array.ndim != 2 or array.shape[1] not in widths:
        expected = " or ".join(f"(N, {width})" for width in widths)
        raise InputError(f"{name} has the shape {array.shape}. Give {expected}.")
    return array


def is_fault_systematic(invalid_count: int, total_count: int) -> bool:
    """Over a tenth are invalid, or in a small input over five or over half."""
    tolerated_count = max(MAX_INVALID_FRACTION * total_count, _SMALL_INPUT_INVALID_COUNT)
    return invalid_count > min(tolerated_count, MAJORITY_FRACTION * total_count)


def check_invalid_count(
    invalid_count: int, total_count: int, source: object, problem: str, remedy: str
) -> str:
    """Raise `InputError` if `is_fault_systematic`. Otherwise return a summary for the log.

    Args:
        invalid_count: Invalid items.
        total_count: Items read.
        source: The file or argument that holds them.
        problem: Completes "3 of 900 ...", such as "boxes have a NaN or a size <= 0".
        remedy: A sentence for the error message.
    """
    summary = f"{source}: {invalid_count:,} of {total_count:,} {problem}"
    if is_fault_systematic(invalid_count, total_count):
        raise InputError(f"{summary}. {remedy}")
    return summary


def report_invalid(invalid_count: int, total_count: int, source: object, problem: str, remedy: str) -> None:
    """As `check_invalid_count`, for a reader that skips the invalid items: their count is logged."""
    summary = check_invalid_count(invalid_count, total_count, source, problem, remedy)
    if invalid_count:
        logger.warning("%s, and are skipped.", summary)
