"""`checkpoint` on a cluster's workers and ranks."""

from pathlib import Path

import dask
import numpy
import pytest
import tasks
from distributed import Client
from support import cli, until

from mpicluster import InvalidRequest, checkpoint, mpi


def calls():
    return sorted(Path("calls").read_text().split())


def test_submit_map_delayed_and_the_driver_all_find_the_same_results(local):
    def member(number, field):
        return tasks.note("calls", str(number)) and number + field.sum()

    stored, field = checkpoint(member, "done"), numpy.ones((4, 4))[:, ::2]
    client = Client(local.start())
    assert client.gather(client.map(stored, range(3), field=field)) == [8, 9, 10]
    assert client.submit(stored, 1, field).result() == 9
    assert dask.delayed(stored)(2, field).compute() == stored(2, field) == 10
    assert calls() == ["0", "1", "2"]


def test_a_call_is_judged_again_while_its_earlier_future_is_held(local, caplog):
    stored = checkpoint(lambda path: Path(path).read_text(), "done")
    client = Client(local.start())
    for name in "abc":
        Path(name).write_text("old")
    held = client.map(stored, list("abc"))
    client.gather(held)
    Path("b").write_text("new")
    assert client.gather(client.map(stored, list("abc"))) == ["old", "new", "old"]
    for line in (
        "2 results of lambda are reused",
        "1 result of lambda is computed again: b changed",
    ):
        until(lambda line=line: line in cli("status").stdout and line in caplog.text)


def test_one_call_never_runs_twice_at_once(local):
    stored = checkpoint(lambda: tasks.wait_for("go", started="calls"), "done")
    client = Client(local.start(cpus_per_task=2))
    both = [client.submit(stored) for _ in range(2)]
    until(Path("calls").exists)
    assert client.submit(abs, -1).result() == 1  # on the core of the one that waits
    Path("go").touch()
    assert (client.gather(both), calls()) == (["go", "go"], ["ran"])


def test_the_scripts_classes_and_mpi_functions_outlast_their_journey(local, project):
    project.write(
        "script.py",
        f"""
        import collections, dataclasses, enum, sys, mpicluster, tasks
        from mpicluster import mpi

        class State(enum.Enum):
            GOOD = 1
        @dataclasses.dataclass
        class Case:
            names: set = dataclasses.field(default_factory=set)
        Pair = collections.namedtuple("Pair", "case state")
        SCALE = 2

        def solve(case):
            from mpi4py import MPI
            tasks.note("calls", MPI.COMM_WORLD.rank * SCALE)
            return State.GOOD

        @mpicluster.checkpoint(folder="done")
        def member(case):
            return tasks.note("calls") and Pair(case, State.GOOD)

        on_ranks = mpicluster.checkpoint(mpi.function(solve, ranks=2), "done")
        with {local.call(cpus_per_task=2)} as cluster:
            client, case = cluster.get_client(), Case({{"a", "b"}})
            pair, states = client.gather([client.submit(f, case) for f in (member, on_ranks)])
            has_mpi = client.submit(lambda: "mpi4py.MPI" in sys.modules).result()
        print(type(pair) is Pair, pair == (case, State.GOOD), states == [State.GOOD] * 2, has_mpi)
        assert member.is_stored(case) and on_ranks.is_stored(case)
        """,
    )
    assert project.run() == ("True True True False", ["0", "2", "ran"])
    assert project.run() == ("True True True False", [])
    assert "1 result of solve is reused" in project.said


def test_on_the_ranks_of_a_function_it_is_refused():
    with pytest.raises(InvalidRequest, match="Put checkpoint on the outside"):
        mpi.function(checkpoint(abs, "done"), ranks=2)(1)


def test_the_copies_that_a_worker_keeps_of_the_scripts_globals_count_once(local, project):
    project.write(
        "script.py",
        f"""
        import dataclasses, pathlib, mpicluster, tasks
        HERE = pathlib.Path(".")
        def below(name): return HERE / name
        @dataclasses.dataclass
        class Member:
            number: int
            def folder(self): return below(str(self.number))
        @mpicluster.checkpoint(folder="done")
        def run(member): return member.folder(), HERE, below("x")
        with {local.call()} as cluster:
            client = cluster.get_client()
            for number in range(4):
                client.submit(run, Member(number)).result()
        print([run.is_stored(Member(number)) for number in range(4)])
        """,
    )
    assert project.run()[0] == str([True] * 4)


def test_a_warm_world_is_not_used_once_a_module_of_its_has_been_edited(monkeypatch):
    monkeypatch.syspath_prepend(".")
    for text in ("1", "22"):
        Path("edited.py").write_text(f"VALUE = {text}")
        assert mpi.function(lambda: __import__("edited").VALUE, ranks=1)() == [int(text)]
