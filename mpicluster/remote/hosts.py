"""Each host's settings, from Dask's configuration under `mpicluster.ssh`."""

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import InvalidRequest, did_you_mean

_SETTINGS = ("command", "folder")


class Host(NamedTuple):
    #: As ssh takes it.
    name: str
    #: Shell text, to which a command's words are appended.
    command: str = "mpicluster"
    #: Below it, each copy has the path that its file has here. It may name variables.
    folder: str = "~/from-laptop"

    def how_to_configure(self) -> str:
        return (
            "Say how to start it there, in ~/.config/dask/mpicluster.yaml on this computer:\n"
            f"  mpicluster:\n    ssh:\n      {self.name}:\n"
            "        command: module load python && ~/venv/bin/mpicluster"
        )


def _mapping(value: object, place: str) -> Mapping[str, object]:
    if not isinstance(value, Mapping | None):
        raise InvalidRequest(f"In Dask's configuration, {place} must be a mapping, not {value!r}.")
    return value or {}


def get(name: str) -> Host:
    """The settings of `user@host` are those of `host`, unless it has its own."""
    import dask.config

    if not isinstance(name, str) or not name or name.startswith("-"):
        raise InvalidRequest(f"{name!r} is no host. Give it as you would to ssh.")
    hosts = _mapping(dask.config.get("mpicluster.ssh", None), "mpicluster.ssh")
    key = name if name in hosts else name.rpartition("@")[2]
    key = dask.config.canonical_name(key, dict(hosts))
    settings = {}
    for setting, value in _mapping(hosts.get(key), f"mpicluster.ssh.{key}").items():
        place = f"In Dask's configuration, mpicluster.ssh.{key}.{setting}"
        if setting not in _SETTINGS:
            hint = did_you_mean(str(setting), _SETTINGS) or "; there are command and folder."
            raise InvalidRequest(f"{place} is unknown{hint}")
        if not isinstance(value, str) or not value.strip():
            raise InvalidRequest(f"{place} must be text, not {value!r}.")
        settings[setting] = value.strip()
    return Host(name, **settings)
