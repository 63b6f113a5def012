"""Stores what worked as the user's defaults, in Dask's configuration."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask.config
import yaml

from ..base import files
from ..errors import ClusterError
from . import yaml_editing


def updated(text: str, system: str, settings: Mapping[str, Any]) -> str:
    """Return the file's text with these settings. A value that is None or empty is taken out."""
    for name, value in settings.items():
        path = ("mpicluster", system, name)
        if value:
            text = yaml_editing.with_value(text, path, value)
        else:
            text = yaml_editing.without(text, path)
    return text


def _users_file() -> Path:
    place = Path(dask.config.PATH)
    if place.is_file() or place.suffix in (".yaml", ".yml"):
        return place
    return place / "mpicluster.yaml"


def save(system: str, settings: Mapping[str, Any]) -> Path:
    """Write the settings to the user's file, and return its path."""
    path = _users_file()
    try:
        text = updated(files.read_text(path) or "", system, settings)
        files.make_folders(path.parent)
        files.replace(Path(os.path.realpath(path)), text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ClusterError(f"{path} cannot be changed, so nothing was saved: {error}") from None
    return path
