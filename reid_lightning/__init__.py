"""Object re-identification from LiDAR and cameras."""

from data_modules.lazy import lazy_exports

__getattr__, __all__ = lazy_exports(__name__, Encodings="matcher", Matcher="matcher")
