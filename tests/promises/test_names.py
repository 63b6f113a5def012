"""Every public name of a release is still there. names.txt only grows."""

import dataclasses
import inspect
from pathlib import Path

import mpicluster
from mpicluster import MPICluster, batch, mpi
from mpicluster.cli import main
from mpicluster.jobs import snapshot
from mpicluster.manage.selection import Stopped
from mpicluster.request import Resources, options


def with_parameters(name, member):
    yield name
    if inspect.isroutine(member):
        parameters = inspect.signature(member).parameters.values()
        named = [p for p in parameters if p.name != "self" and "VAR" not in p.kind.name]
        if member.__name__ in (
            *batch.names(),
            batch.ALLOCATION,
        ):  # their keywords are listed once for all
            named = [p for p in named if p.kind is not p.KEYWORD_ONLY]
        for place, parameter in enumerate(named):
            is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            yield f"{name}({parameter.name}" + (f", at {place})" if is_positional else ")")


def public_names():
    for name in mpicluster.__all__:
        yield from with_parameters(name, getattr(mpicluster, name))
    for name in mpi.__all__:
        yield from with_parameters(f"mpi.{name}", getattr(mpi, name))
    for name in dir(MPICluster):
        if not name.startswith("_"):
            yield from with_parameters(f"MPICluster.{name}", getattr(MPICluster, name))
    yield from (f"keyword {name}" for name in options.CLUSTER_OPTIONS)
    for kind in (
        snapshot.Info,
        snapshot.Attempt,
        snapshot.PoolInfo,
        snapshot.Usage,
        snapshot.Tasks,
    ):
        yield from (f"{kind.__name__}.{field.name}" for field in dataclasses.fields(kind))
    for kind in (Resources, Stopped):
        yield from (f"{kind.__name__}.{field}" for field in kind._fields)
    for command in main.list_commands(None):
        yield f"mpicluster {command}"
        for parameter in main.get_command(None, command).params:
            flags = [flag for flag in parameter.opts + parameter.secondary_opts if flag[0] == "-"]
            yield from (f"mpicluster {command} {flag}" for flag in flags)


def test_no_public_name_has_gone_and_none_has_come_unnoticed():
    promised = Path(__file__).with_name("names.txt").read_text().splitlines()
    assert set(public_names()) == set(promised)
