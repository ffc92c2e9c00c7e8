"""Rows to rows: the ops that a dataset lists."""

from batchwire_server.ops.crop import CropRegion
from batchwire_server.ops.pipeline import Pipeline, ragged_columns

__all__ = ["CropRegion", "Pipeline", "ragged_columns"]
