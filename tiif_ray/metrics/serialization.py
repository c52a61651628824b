"""Convert arrays to the values of `schema.py`, and those to JSON documents."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from tiif_ray.metrics.schema import ByLength, ByScope, Interval
from tiif_ray.metrics.suite_index import SuiteIndex

Document = dict[str, Any]
_SCALAR_TYPES = (float, str, int, type(None))  # A `|` union would be rebuilt for every value.


def to_document(value: Any) -> Any:
    """Serialise dataclasses, and the dicts and lists that contain them, to JSON values."""
    if isinstance(value, _SCALAR_TYPES):
        return value
    if isinstance(value, dict):
        return {key: to_document(element) for key, element in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_document(element) for element in value]
    if is_dataclass(value):
        return {
            field.name: to_document(getattr(value, field.name))
            for field in fields(value)
            if "omit_if_empty" not in field.metadata or getattr(value, field.name)
        }
    return value


def to_json_value(values: np.ndarray | float) -> Any:
    """Return a float or nested lists of floats, with None for NaN."""
    # Rounding removes floating-point error, so that a perfect score is 1.0 and no gap is 0.0.
    return np.where(np.isnan(values), np.array(None), np.round(values, 12) + 0.0).tolist()


def to_interval(bounds: list[Any]) -> Interval | None:
    return None if None in bounds else bounds


def map_by_length[T](index: SuiteIndex, row: Iterable[T]) -> ByLength[T]:
    """Key `row` by prompt length. Further columns, such as the mean, are omitted."""
    return dict(zip(index.lengths, row, strict=False))


def map_by_scope[T](index: SuiteIndex, rows: Sequence[Iterable[T]]) -> ByScope[T]:
    levels: dict[str, dict[str, ByLength[T]]] = {"groups": {}, "dimensions": {}}
    for (level, name), row in zip(index.scopes[1:], rows[1:], strict=True):
        levels[level][name] = map_by_length(index, row)
    return ByScope(overall=map_by_length(index, rows[0]), **levels)
