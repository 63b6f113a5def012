"""`cluster.tasks()`, and the names by which people know their tasks."""

import subprocess
from functools import partial
from pathlib import Path

import dask
import dask.array
import pandas
import pytest
from distributed import Client, wait

from mpicluster import MPICluster, checkpoint
from mpicluster.base import call_text, error_text
from mpicluster.jobs import task_records
from mpicluster.show import display


def test_calls_have_records_and_the_pieces_of_arrays_are_summed(local):
    def member(number, scale=1):
        return scale / number

    def second_time():
        try:
            return Path("tried").read_text()
        finally:
            Path("tried").touch()

    cluster = local.start()
    client = Client(cluster)
    futures = client.map(member, [7, 0], scale=2)
    wait([*futures, client.submit(abs, futures[0]), client.submit(abs, futures[1])])
    client.submit(partial(member, 3), key=("own", 1)).result()
    client.submit(second_time, retries=1).result()
    dask.delayed(max)([1, 2]).compute()
    dask.array.ones(8, chunks=2).sum().compute()
    stored = checkpoint(member, "done")
    assert [client.submit(stored, 5).result() for _ in range(2)] == [0.2, 0.2]

    records = cluster.tasks()
    assert sorted((record.call, record.attempt, record.state) for record in records) == [
        ("abs(member(7, scale=2))", 1, "done"),
        ("max([1, 2])", 1, "done"),
        ("member(0, scale=2)", 1, "failed"),
        ("member(3)", 1, "done"),
        ("member(5)", 1, "done"),
        ("member(5)", 1, "reused"),
        ("member(7, scale=2)", 1, "done"),
        ("second_time()", 1, "failed"),
        ("second_time()", 2, "done"),
    ]
    assert {record.job for record in records} == {cluster.job_id}
    cluster.close()
    after = MPICluster.load(cluster.workdir)
    assert after.tasks() == records
    assert "member(0, scale=2): ZeroDivisionError: division by zero" in display.details(
        after.info()
    )
    table = pandas.DataFrame(records)
    assert (table.start.dtype.kind, (table.state == "failed").sum()) == ("M", 2)
    history = task_records.read(after._tracker.look())
    assert sum(total.tasks for total in history.pieces.values()) >= 5
    assert any("in member\n" in (text or "") for text in history.tracebacks)


@pytest.mark.parametrize(
    ("argv", "cwd", "text"),
    [
        (["lmp", "-in", "in.lj"], Path("runs/m3"), "lmp -in in.lj (in runs/m3)"),
        (["bash", "-c", "./model a >b"], None, "./model a >b"),
        (["echo", "a\nb\x1b[2J"], None, "echo 'a b?[2J'"),
    ],
)
def test_a_program_is_known_by_its_command(argv, cwd, text):
    assert call_text.of_function(subprocess.run, [argv], {"cwd": cwd}) == text


def test_an_error_shows_the_programs_own_last_line():
    error = subprocess.CalledProcessError(1, ["lmp"], stderr=b"step 1\nERROR: Lost atoms\n")
    assert error_text.on_one_line(error).endswith("exit status 1. … ERROR: Lost atoms")
