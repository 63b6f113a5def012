"""`help()` on each public name is enough to use it."""

import dataclasses
import inspect
import re

import pytest

import mpicluster
from mpicluster import MPICluster, mpi
from mpicluster.base.states import Cause, JobState
from mpicluster.jobs import snapshot
from mpicluster.manage.selection import Stopped
from mpicluster.request import Resources

RECORDS = [
    snapshot.Info,
    snapshot.Attempt,
    snapshot.PoolInfo,
    snapshot.Usage,
    snapshot.Tasks,
    Resources,
    Stopped,
]
ENUMS = [snapshot.State, JobState, Cause]
OWN = {name: getattr(mpicluster, name) for name in mpicluster.__all__}
OWN |= {name: getattr(MPICluster, name) for name in dir(MPICluster) if not name.startswith("_")}
CALLS = {name: member for name, member in OWN.items() if inspect.isroutine(member)}
PUBLIC = OWN | {f"mpi.{name}": getattr(mpi, name) for name in mpi.__all__}


def described_in(member):
    return set(re.findall(r"(?m)^    \**(\w+): ", inspect.getdoc(member)))


def test_every_public_name_has_a_docstring_of_its_own():
    assert [name for name, member in PUBLIC.items() if not member.__doc__] == []


def test_every_class_and_call_has_an_example():
    docs = {name: member.__doc__ for name, member in OWN.items() if callable(member)}
    assert [name for name, doc in docs.items() if ">>> " not in doc] == []


@pytest.mark.parametrize("name", CALLS)
def test_every_argument_is_described(name):
    arguments = inspect.signature(CALLS[name]).parameters.keys() - {"self"}
    assert arguments - described_in(CALLS[name]) == set()


@pytest.mark.parametrize("record", RECORDS)
def test_every_field_is_described_and_no_other(record):
    if dataclasses.is_dataclass(record):
        fields = {field.name for field in dataclasses.fields(record)}
    else:
        fields = set(record._fields)
    assert described_in(record) == fields


@pytest.mark.parametrize("kind", ENUMS)
def test_every_state_and_cause_is_named(kind):
    assert [word for word in kind if f'"{word}"' not in kind.__doc__] == []
