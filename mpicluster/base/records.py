"""Typed records, to and from JSON. They are checked when read, and unknown fields are ignored."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import ClusterError
from . import files
from .notices import warn_once
from .passing import is_passing

T = TypeVar("T")
#: A record as JSON holds it, before it is checked.
Fields = dict[str, Any]


def check(plain: object, kind: type[T] | Any, source: object) -> T:
    """Return what JSON held as a record of this kind. `source` is named if it does not fit."""
    # A named tuple is stored with its names, like every other record.
    if hasattr(kind, "_fields") and isinstance(plain, Mapping):
        plain = as_row(plain, kind)
    try:
        checked: T = msgspec.convert(
            plain, kind, str_keys=True, dec_hook=lambda _, path: Path(path)
        )
    except msgspec.ValidationError as error:
        raise ClusterError(f"{source} is damaged: {error}") from error
    return checked


def as_row(fields: Mapping[str, object], kind: Any) -> list[object]:
    return [fields.get(name, kind._field_defaults.get(name)) for name in kind._fields]


def read(path: Path, kind: type[T]) -> T | None:
    text = files.read_text(path)
    if not text:
        return None
    try:
        return check(json.loads(text), kind, path)
    except ValueError as error:
        raise ClusterError(f"{path} is damaged: {error}") from error


def read_or_skip(path: Path, kind: type[T]) -> T | None:
    """Read a file that one can do without. Its damage must not keep a job from being ended."""
    try:
        return read(path, kind)
    except ClusterError as error:
        if is_passing(error):
            raise
        warn_once(f"skipped: {error}")
    return None


def plain(record: object) -> Any:
    return msgspec.to_builtins(record, enc_hook=str)


def to_json(record: object) -> str:
    """Return the record as JSON. msgspec's own encoder would refuse a path that is not UTF-8."""
    return json.dumps(plain(record)) + "\n"
