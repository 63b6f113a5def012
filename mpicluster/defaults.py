"""Defaults from Dask's configuration, under `mpicluster.<system>`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import options
from .errors import InvalidRequest


def _clock_texts() -> dict[int, str]:
    """Dask's YAML reader turns an unquoted 12:00:00 into 43200, which would mean minutes."""
    import dask.config

    texts = {}
    for place in map(Path, dask.config.paths):
        with suppress(OSError):
            for file in sorted(place.glob("*.y*ml")) if place.is_dir() else [place]:
                content = file.read_text(errors="replace")
                for text in re.findall(r"(?<![\w:\"'-])[1-9][0-9]*(?::[0-5]?[0-9])+", content):
                    fields = enumerate(reversed(text.split(":")))
                    texts[sum(int(field) * 60**k for k, field in fields)] = text
    return texts


def _with_clocks(value: Any, key: str = "") -> Any:
    if isinstance(value, Mapping):
        return {name: _with_clocks(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_clocks(item, key) for item in value]
    if isinstance(value, int) and key.replace("-", "_") in ("walltime", "grace", "idle_timeout"):
        return _clock_texts().get(value, value)
    return value


def configured(system: str) -> dict[str, Any]:
    import dask.config

    section = dask.config.get(f"mpicluster.{system}", None) or {}
    try:
        if not isinstance(section, Mapping):
            raise InvalidRequest(f"must be a mapping, not {section!r}")
        return options.parse(_with_clocks(section), options.CLUSTER_OPTIONS, system)
    except InvalidRequest as error:
        raise InvalidRequest(f"In Dask's configuration, mpicluster.{system}: {error}") from None
