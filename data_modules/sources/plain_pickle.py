"""Plain data from a pickle, without running any code that it names."""

import pickle
import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from data_modules.errors import InputError


class _Opaque:
    """Stands in for a NumPy array or dtype. The real ones can be made to read arbitrary memory."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        pass


def _scalar(dtype: _Opaque, data: bytes) -> Any:
    if not re.fullmatch(r"[biufU]\d+", dtype.args[0]):
        raise pickle.UnpicklingError(f"it holds a NumPy value of type {dtype.args[0]!r}")
    return np.frombuffer(data, f"<{dtype.args[0]}")[0].item() if data else ""


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": _Opaque,
    "numpy.dtype": _Opaque,
    "numpy.core.multiarray._reconstruct": _Opaque,
    "numpy.core.numeric._frombuffer": _Opaque,
    "numpy.core.multiarray.scalar": _scalar,
    "pathlib.PosixPath": lambda *parts: str(PurePosixPath(*parts)),
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
    **{f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int)},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("pathlib._local", "pathlib")
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data")
        return _ALLOWED[key]


def read_pickle(path: Path) -> Any:
    """Containers, numbers and text. Paths become text, and arrays become opaque objects."""
    try:
        with path.open("rb") as file:
            return _Unpickler(file).load()
    except MemoryError:
        raise InputError(f"Loading {path} goes over the limit of memory. Download it again.") from None
    except Exception as error:  # a damaged pickle can raise almost anything
        raise InputError(f"Cannot load {path} ({str(error)[:150]}). Download it again.") from None
