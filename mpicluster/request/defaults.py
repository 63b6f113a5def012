"""Defaults from Dask's configuration, under `mpicluster.<system>`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.errors import InvalidRequest
from . import options
from .building import HEAD_DEFAULTS


def _sections_as_typed(system: str) -> Iterator[Any]:
    """From each of Dask's files, the strongest first, with every value left as text."""
    import dask.config
    import yaml

    for place in map(Path, reversed(dask.config.paths)):
        for file in sorted(place.glob("*.y*ml"), reverse=True) if place.is_dir() else [place]:
            with suppress(OSError, yaml.YAMLError, KeyError, TypeError):  # it has no such section
                yield yaml.load(file.read_bytes(), yaml.BaseLoader)["mpicluster"][system]


def _as_typed(value: Any, typed: Any) -> Any:
    """Dask's YAML reader turns 12:00:00 into 43200, which would mean minutes, and an account 0123
    into 83. Where a number came from a file, the file's text takes its place."""
    import yaml

    if isinstance(value, Mapping) and isinstance(typed, Mapping):
        texts = {key.replace("-", "_"): text for key, text in typed.items()}
        return {k: _as_typed(v, texts.get(str(k).replace("-", "_"))) for k, v in value.items()}
    if isinstance(value, list) and isinstance(typed, list) and len(value) == len(typed):
        return list(map(_as_typed, value, typed))
    if isinstance(value, int | float) and isinstance(typed, str):
        with suppress(yaml.YAMLError, ValueError):
            return typed if yaml.safe_load(typed) == value else value
    return value


def configured(system: str) -> dict[str, Any]:
    import dask.config

    section = dask.config.get(f"mpicluster.{system}", None)
    if not section:
        return {}
    try:
        if not isinstance(section, Mapping):
            raise InvalidRequest(f"must be a mapping, not {section!r}")
        for typed in _sections_as_typed(system):
            section = _as_typed(section, typed)
        values = options.parse(section, options.CLUSTER_OPTIONS, system)
        values[HEAD_DEFAULTS] = options.parse(
            values.pop("head_options", {}), options.HEAD_OPTIONS, system, ("head_options",)
        )
    except InvalidRequest as error:
        raise InvalidRequest(f"In Dask's configuration, mpicluster.{system}: {error}") from None
    return values
