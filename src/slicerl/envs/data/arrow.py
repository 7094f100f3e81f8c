"""Turns the rows of Arrow tables into plain values, whether from a file or from another library.

Arrow gives all the objects in a column the same keys, and fills in null where an object had none.
That padding is no data, so it is removed at every depth. A column of Arrow's JSON type holds each
value as it was written, so its nulls stay.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from slicerl.envs.data.fields import Cleaned, as_written


def rows_of_batches(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Yields the rows of Arrow's record batches."""
    for batch in batches:
        yield from without_padding(batch.to_pylist(), batch.schema, parses_json=True)


def rows_of_frame(frame: Any) -> Iterator[dict[str, Any]]:
    """Yields the rows of a pandas DataFrame.

    It has no schema, so a column is taken to be padded if all its objects have the same keys.
    """
    padded = {name for name, column in frame.items() if _is_padded(column)}
    for row in frame.to_dict("records"):
        yield {name: _as_plain(value, name in padded) for name, value in row.items()}


def without_padding(rows: Iterable[Any], schema: Any, *, parses_json: bool) -> Iterator[Any]:
    """Yields rows that were stored with this Arrow schema. A null column stays.

    `parses_json` says whether values of the JSON type are still text.
    """
    nested = {column.name: column.type for column in schema if _needs_cleaning(column.type)}
    for row in rows:
        for name in nested.keys() & row.keys():
            row[name] = _clean(row[name], nested[name], parses_json)
        yield row


def _as_plain(value: object, is_padded: bool = False) -> object:
    """Turns NumPy arrays into lists at any depth, and removes the nulls of a padded value.

    pandas holds Arrow's lists as arrays, so whatever is inside an array is padded.
    """
    if isinstance(value, np.ndarray):
        return _as_plain(value.tolist(), is_padded=True)
    if isinstance(value, list):
        return [_as_plain(item, is_padded) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _as_plain(item, is_padded) for key, item in value.items()}
    return _without_nulls(fields, padded=fields) if is_padded else fields


def without_exported_padding(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a row without its nested nulls, if it was exported from a table as JSON.

    The sign of that is a tool's parameter whose schema is null, which nothing else writes.
    """
    tools = row.get("tools")
    if not isinstance(tools, list) or not any(map(_has_null_parameter, tools)):
        return row
    return {name: _as_plain(value, is_padded=True) for name, value in row.items()}


def _is_padded(column: Any) -> bool:
    if hasattr(column.dtype, "pyarrow_dtype"):
        return True
    keys = [tuple(value) for value in column if isinstance(value, dict)]
    return len(keys) > 1 and len(set(keys)) == 1


def _has_null_parameter(tool: Any) -> bool:
    match tool.get("function", tool) if isinstance(tool, dict) else None:
        case {"parameters": {"properties": dict(properties)}}:
            return None in properties.values()
    return False


def _needs_cleaning(kind: Any) -> bool:
    return kind.num_fields > 0 or _is_json(kind)


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _clean(value: Any, kind: Any, parses_json: bool) -> Any:
    """Returns a value of the Arrow type `kind` as it was before it was stored."""
    from pyarrow import types

    if _is_json(kind) and parses_json and isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    elif types.is_struct(kind) and isinstance(value, dict):
        kinds = {field.name: field.type for field in kind if _needs_cleaning(field.type)}
        fields = {
            name: _clean(item, kinds[name], parses_json) if name in kinds else item
            for name, item in value.items()
        }
        return _without_nulls(fields, padded=value)
    elif types.is_map(kind) and isinstance(value, list):
        items = {key: _clean(item, kind.item_type, parses_json) for key, item in value}
        return Cleaned.of(items, written=value)
    elif hasattr(kind, "value_field") and isinstance(value, list):
        return [_clean(item, kind.value_type, parses_json) for item in value]
    return value


def _without_nulls(fields: dict[str, Any], padded: dict[str, Any]) -> dict[str, Any]:
    kept = {name: item for name, item in fields.items() if padded[name] is not None}
    return fields if len(kept) == len(fields) else Cleaned.of(kept, written=as_written(fields))
