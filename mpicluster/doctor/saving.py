"""Stores what worked as the user's defaults, in Dask's configuration."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask.config
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from ..base import files
from ..errors import ClusterError


def _quoted(value: Any) -> Any:
    """Or Dask would read an account 0123 as a number."""
    if isinstance(value, Mapping):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_quoted, value))
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value


def _section(parent: Any, name: str) -> Any:
    key = next((key for key in parent if str(key).lower() == name), name)
    parent[key] = parent.get(key) or {}
    return parent[key]


def updated(text: str, system: str, settings: Mapping[str, Any]) -> str:
    """The other settings and the comments stay. A value that is None or empty is taken out."""
    yaml, out = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    if (document := yaml.load(text)) is None:  # nothing but comments
        document = {}
        out.write(text.rstrip("\n") + "\n" * bool(text.strip()))
    section = _section(_section(document, "mpicluster"), system)
    for name, value in settings.items():
        key = next((key for key in section if str(key).replace("-", "_") == name), name)
        if value:
            section[key] = _quoted(value)
        elif key in section:
            del section[key]
    yaml.dump(document, out)
    return out.getvalue()


def save(system: str, settings: Mapping[str, Any]) -> Path:
    place = Path(dask.config.PATH)
    path = (
        place if place.is_file() or place.suffix in (".yaml", ".yml") else place / "mpicluster.yaml"
    )
    try:
        text = updated(files.read_text(path) or "", system, settings)
        files.make_folders(path.parent)
        files.replace(Path(os.path.realpath(path)), text)
    except (OSError, YAMLError, TypeError, AttributeError) as error:  # the last two: not mappings
        raise ClusterError(f"{path} cannot be changed, so nothing was saved: {error}") from None
    return path
