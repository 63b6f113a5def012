"""Defaults from Dask's configuration, under `mpicluster.<system>`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from .. import batch
from ..base.notices import warn_once
from ..errors import InvalidRequest, did_you_mean
from . import options, typed
from .building import HEAD_DEFAULTS

#: Ours for dask-jobqueue's keys. Of two for the same, the later counts.
_FROM_JOBQUEUE = {
    **{key: key for key in ("queue", "memory", "walltime", "processes", "interface", "python")},
    **dict.fromkeys(["project", "account"], "account"),
    **dict.fromkeys(["cores", "ncpus", "job_cpu"], "cpus_per_task"),
    **dict.fromkeys(["job_extra", "job_extra_directives"], "{system}_extra"),
    **dict.fromkeys(["env_extra", "job_script_prologue"], "job_extra"),
    **dict.fromkeys(["header_skip", "job_directives_skip"], "skip_directives"),
}


def _child(node: yaml.Node | None, key: object) -> yaml.Node | None:
    if not isinstance(node, yaml.MappingNode):
        return None
    children = {str(name.value).replace("-", "_"): child for name, child in node.value}
    return children.get(str(key).replace("-", "_"))


def _files() -> Iterator[yaml.Node | None]:
    """Yield each of Dask's files, the strongest first."""
    import dask.config

    for place in map(Path, reversed(dask.config.paths)):
        files = sorted(place.glob("*.y*ml"), reverse=True) if place.is_dir() else [place]
        for file in files:
            with suppress(OSError, yaml.YAMLError):
                yield yaml.compose(file.read_bytes(), yaml.BaseLoader)


def _as_typed(
    value: Any, node: yaml.Node | None, place: tuple[str, ...], *, is_item: bool = False
) -> Any:
    """Read a value again as in a spec, if it came from this node of a file.

    Dask's YAML reader turns 12:00:00 into 43200, which would mean minutes, and an account 0123
    into 83.
    """
    if isinstance(value, Mapping):
        return {
            key: _as_typed(item, _child(node, key), (*place, str(key).replace("-", "_")))
            for key, item in value.items()
        }
    if isinstance(value, list) and isinstance(node, yaml.SequenceNode):
        if len(node.value) != len(value):
            return value
        pairs = zip(value, node.value, strict=True)
        return [_as_typed(item, own, place, is_item=True) for item, own in pairs]
    if not isinstance(node, yaml.ScalarNode):
        return value
    with suppress(yaml.YAMLError, ValueError):
        if value in (node.value, yaml.safe_load(node.value)):
            keyword = typed.keyword_at(place)
            text = typed.text(keyword, node)
            return text if is_item or text is None else typed.at_commas(keyword, text)
    return value


def as_typed(keywords: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Return the keywords that Dask's configuration has under those keys, as they were typed."""
    for file in _files():
        keywords = _as_typed(keywords, reduce(_child, keys, file), place=())
    return dict(keywords)


def _section(tool: str, system: str) -> dict[str, Any]:
    import dask.config

    found: dict[str, Any] = {}
    sections = dask.config.get(tool, None)
    if not isinstance(sections, Mapping):
        return found
    for name, section in sections.items():
        if section and str(name).lower() == system:
            if not isinstance(section, Mapping):
                raise InvalidRequest(f"must be a mapping, not {section!r}")
            found |= as_typed(section, tool, name)
    return found


def from_jobqueue(system: str) -> dict[str, Any]:
    """Return the user's own settings for dask-jobqueue, as our keywords."""
    import dask.config

    name = {"gridengine": "sge"}.get(system, system)
    try:
        section = {key.replace("-", "_"): v for key, v in _section("jobqueue", name).items() if v}
    except InvalidRequest:
        return {}
    theirs = dask.config.get(f"jobqueue.{name}", {}, dask.config.merge(*dask.config.defaults))
    found = {
        ours.format(system=system): section[key]
        for key, ours in _FROM_JOBQUEUE.items()
        if key in section and section[key] != dask.config.get(key, None, theirs)
    }
    spill = section.get("local_directory")
    if spill:  # often a variable that only the nodes have
        lines = found.get("job_extra", [])
        lines = [lines] if isinstance(lines, str) else lines
        found["job_extra"] = [*lines, f'export DASK_TEMPORARY_DIRECTORY="{spill}"']
    return found


def point_out_unread(system: str) -> None:
    """Warn of settings in Dask's configuration that seem meant for us, but are not read."""
    import dask.config

    sections = dask.config.get("mpicluster", None)
    names = [str(name) for name in sections] if isinstance(sections, Mapping) else []
    for name in names:
        if name.lower() not in (*batch.names(), batch.ALLOCATION, "ssh"):
            hint = did_you_mean(name, batch.names()) or f"; keywords go under mpicluster.{system}"
            warn_once(f"mpicluster.{name} in Dask's configuration is not read{hint}")
    if system not in map(str.lower, names) and from_jobqueue(system):
        warn_once(
            "your settings for dask-jobqueue are not read. To make our defaults from them, run "
            f"`mpicluster doctor --save --system {system}`"
        )


def take_over_jobqueue(system: str) -> dict[str, Any]:
    """Return dask-jobqueue's settings for `doctor --save`, and no longer point them out."""
    import dask.config

    if configured(system):
        return {}
    dask.config.set({f"mpicluster.{system}": {}})
    return from_jobqueue(system)


def configured(system: str) -> dict[str, Any]:
    """Return the defaults for this system, checked and parsed."""
    try:
        section = _section("mpicluster", system)
        if not section:
            return {}
        values = options.parse(section, options.CLUSTER_OPTIONS, system)
        values[HEAD_DEFAULTS] = options.parse(
            values.pop("head_options", {}), options.HEAD_OPTIONS, system, path=("head_options",)
        )
    except InvalidRequest as error:
        raise InvalidRequest(f"In Dask's configuration, mpicluster.{system}: {error}") from None
    return values
