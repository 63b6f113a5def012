"""Work outlives a client that vanishes without closing."""

import logging
from pathlib import Path

import pytest
import tasks
from distributed import Client
from support import driver, onlooker, until

from mpicluster import InvalidRequest, MPICluster


def test_the_futures_of_a_killed_driver_are_computed_and_recovered(local, capfd):
    code = f"""
        import distributed, tasks
        client = distributed.Client({local.call()})
        done = client.submit(abs, -1, key="done")
        done.result()
        later = client.submit(tasks.wait_for, "go", "started", key="later")
        while not __import__("os").path.exists("started"):
            __import__("time").sleep(0.05)
    """
    with driver(code):
        pass
    until(lambda: onlooker()._record.head().kept_futures == 2)
    cluster = MPICluster.load()
    assert "keeps 2 futures of a client that was lost" in capfd.readouterr().err
    client = Client(cluster)
    futures = cluster.recover(client)
    Path("go").touch()
    assert client.gather(futures) == {"done": 1, "later": "go"}
    assert (Path("started").read_text().count("\n"), cluster.recover(client)) == (1, {})

    client.close()  # which releases them
    with pytest.raises(InvalidRequest, match="needs an open client"):
        cluster.recover(client)
    assert cluster.recover(Client(cluster)) == {}


def test_a_client_whose_connection_returns_finds_its_futures_alive(local, caplog):
    client = Client(local.start())
    done = client.submit(abs, -1)
    done.result()
    running = client.submit(tasks.wait_for, "go", "started")
    until(Path("started").exists)
    connection = client.scheduler_comm
    client.loop.add_callback(connection.comm.abort)
    until(lambda: client.scheduler_comm is not connection)
    meanwhile = client.submit(abs, done)
    Path("go").touch()
    assert client.gather([done, running, meanwhile]) == [1, "go", 1]
    assert Path("started").read_text().count("\n") == 1
    assert [entry for entry in caplog.records if entry.levelno >= logging.ERROR] == []


def test_a_kept_future_never_answers_for_a_task_that_is_submitted_again(local):
    Path("in").write_text("old")
    with driver(f"""
        import distributed, pathlib, tasks
        client = distributed.Client({local.call()})
        read = client.submit(pathlib.Path("in").read_text, key="read")
        fit, other = client.submit(abs, -1, key="fit"), client.submit(abs, -7, key="other")
        after = client.submit(len, read, key="after")
        distributed.wait([after, fit, other])
        """):
        pass
    cluster = MPICluster.load()
    client = Client(cluster)
    until(
        lambda: client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.supervisor.kept.count()
        )
    )
    Path("in").write_text("new")
    assert client.submit(Path("in").read_text, key="read").result() == "new"
    assert client.submit(abs, -2, key="fit").result() == 2
    assert client.gather(cluster.recover(client)) == {"other": 7}
