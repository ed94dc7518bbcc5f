"""The Waymo Open Dataset, as v2 Parquet or v1 TFRecords, read without TensorFlow."""

from data_modules.sources.waymo.source import WaymoSource, add_arguments

__all__ = ["WaymoSource", "add_arguments"]
