"""One self-contained page about a run or a sweep, from its folder alone and without torch."""

from data_modules.lazy import lazy_exports

__getattr__, __all__ = lazy_exports(__name__, write_report="page")
