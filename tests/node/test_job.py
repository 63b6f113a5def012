"""What runs inside the job, on `local`."""

import asyncio
import glob
import os
import random
import signal
import socket
import ssl
import stat
import threading
import urllib.error
import urllib.request
from pathlib import Path

import dask
import numpy
import psutil
import pytest
import tasks
from distributed import Client, KilledWorker
from distributed.comm import get_address_host_port
from distributed.security import Security
from support import driver, ended, onlooker, python, until

from mpicluster import ClusterFailed, ClusterTimeout


def processes_of(cluster):
    """Every process that has the cluster in its environment."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        inside = (process.info["environ"] or {}).get("MPICLUSTER_CURRENT", "")
        if inside.startswith(str(cluster.workdir)) and process.info["status"] != "zombie":
            found.append(process)
    return found


def test_each_worker_has_its_share_its_own_random_state_and_the_same_hashes(local):
    cluster = local.start(cpus_per_task=5, processes=2, gpus=4, memory="2G")
    client = Client(cluster)

    def look(dask_worker):
        return {
            "threads": dask_worker.state.nthreads,
            "random": random.random(),
            "numpy": numpy.random.random(),
            "hash": hash("text"),
            "omp": os.environ["OMP_NUM_THREADS"],
            "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
            "spill": dask_worker.local_directory,
            "parent": os.getppid(),
        }

    one, other = client.run(look).values()
    assert sorted([one["threads"], other["threads"]]) == [2, 3]
    assert sorted([one["gpus"], other["gpus"]]) == ["0,2", "1,3"]
    assert all(one[key] != other[key] for key in ("random", "numpy", "spill"))
    assert all(one[key] == other[key] for key in ("hash", "omp", "parent"))
    assert not Path(one["spill"]).is_relative_to(cluster.workdir)

    client.restart()
    restarted = next(iter(client.run(look).values()))
    assert restarted["parent"] == one["parent"]
    assert restarted["random"] not in (one["random"], other["random"])
    cluster.close()
    until(lambda: not Path(one["spill"]).parent.parent.exists())


@pytest.mark.parametrize("library", ["the environment's", "Open MPI"])
def test_a_busy_cluster_survives_its_driver_and_leaves_no_process(local, need, library):
    env = {}
    if library == "Open MPI":
        found = glob.glob("/usr/lib/*/libmpi.so.40")
        need("site", found)
        env = {"MPI4PY_LIBMPI": found[0]}
    with driver(f"""
        import distributed, subprocess, tasks
        client = distributed.Client({local.call(nworkers=2, env=env)})
        client.submit(lambda: subprocess.Popen(["setsid", "sleep", "600"]).pid).result()
        distributed.fire_and_forget(client.submit(tasks.wait_for, "never", "started"))
        """):
        until(Path("started").exists)
    cluster = onlooker()
    assert cluster.status == "R"
    assert len(processes_of(cluster)) > 4
    cluster.close()
    assert processes_of(cluster) == []
    assert "Traceback" not in cluster.logs()


def test_what_shortens_our_mpi_start_does_not_reach_tasks_and_the_users_choice_does(local):
    client = Client(local.start(env={"UCX_MEM_EVENTS": "yes"}))

    def look():
        return os.environ.get("FI_PROVIDER"), os.environ["UCX_MEM_EVENTS"]

    expected = os.environ.get("FI_PROVIDER"), "yes"
    assert client.submit(look).result() == client.run_on_scheduler(look) == expected


def test_a_nanny_that_cannot_start_is_named_by_its_own_exception(local):
    Path("preload.py").write_text(
        "async def fail(): raise OSError('no licence')\n"
        "def dask_setup(nanny): nanny.instantiate = fail"
    )
    cluster = local.start(env={"DASK_DISTRIBUTED__NANNY__PRELOAD": "['preload']"})
    with pytest.raises(ClusterFailed, match="could not start: OSError: no licence"):
        cluster.wait()


def test_a_python_with_an_unknown_fork_server_uses_the_stock_one(local, folder):
    Path("sitecustomize.py").write_text(
        "import multiprocessing.forkserver as f; f._forkserver._forkserver_novelty = None"
    )
    cluster = local.start(env={"PYTHONPATH": str(folder)})
    assert Client(cluster).submit(abs, -1).result() == 1
    assert "workers start more slowly" in cluster.logs()


def test_a_connection_that_is_dropped_takes_no_other_with_it(local):
    cluster = local.start(cpus_per_task=2, processes=2)
    client = Client(cluster)
    workers = client.nthreads()
    context = cluster.security.get_connection_args("client")["ssl_context"]
    for address in [cluster.scheduler_address, *workers] * 10:
        with context.wrap_socket(socket.create_connection(get_address_host_port(address))) as peer:
            assert peer.recv(1)
        assert client.run(os.getpid).keys() == workers.keys()


def test_a_client_that_cannot_be_closed_does_not_keep_the_job(local, monkeypatch, capfd):
    cluster = local.start()
    client = Client(cluster)
    with monkeypatch.context() as patch:
        patch.setattr(client, "close", lambda timeout: 1 / 0)
        cluster.close()
    assert cluster.info().jobs[0].state == "ended"
    assert "a client did not close: ZeroDivisionError" in capfd.readouterr().err


def test_nothing_is_open_to_another_user(local):
    cluster = local.start(nworkers=2)
    cluster.wait()
    for path in (cluster.workdir, *cluster.workdir.glob("*"), *cluster.workdir.glob("*/t*")):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path

    for security in (Security.temporary(), Security(require_encryption=False)):
        with pytest.raises((OSError, TypeError)):
            Client(cluster.scheduler_address, security=security, timeout=1)

    sockets = {True: set(), False: set()}
    for process in processes_of(cluster):
        listening = {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
        sockets["python" in Path(process.exe()).name] |= listening
    listeners = sockets[True] - sockets[False]  # mpiexec passes its own socket on to the ranks
    assert len(listeners) == 6  # the scheduler, its gate, and each worker and its Nanny
    trusting = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
    for host, port in listeners:
        assert host == "127.0.0.1"
        for scheme in ("http", "https"):
            with pytest.raises(OSError):
                opener.open(f"{scheme}://{host}:{port}/info/main/logs.html", timeout=20)


def test_without_tls_and_with_shutdown_from_the_client(local):
    cluster = local.start(tls=False)
    client = Client(cluster)
    assert cluster.scheduler_address.startswith("tcp://")
    assert client.submit(abs, -2).result() == 2
    assert "running" in client._repr_html_().lower()
    client.shutdown()
    assert ended(cluster).status is None


def test_a_worker_killed_for_memory_is_named_as_the_cause(local, capfd):
    client = Client(local.start(memory="400M"))
    words = r'ran out of memory.* while running fill_memory\(400\).*memory=\["400M", "800M"\]'
    with pytest.raises(KilledWorker, match=words):
        client.submit(tasks.fill_memory, 400).result()
    assert "ran out of memory" in capfd.readouterr().err
    assert client.submit(abs, -1).result() == 1


def test_a_worker_that_crashes_is_named(local):
    cluster = local.start()
    crashing = Client(cluster).submit(signal.raise_signal, signal.SIGSEGV)
    until(lambda: "crashed with a segmentation fault" in cluster.logs())
    crashing.cancel()


def test_an_asynchronous_client_connects(local):
    async def compute(cluster):
        async with Client(cluster, asynchronous=True) as client:
            await client.wait_for_workers(1)
            return await client.submit(abs, -5)

    assert asyncio.run(compute(local.start())) == 5


def test_dasks_default_timeout_does_not_bound_the_queue_but_the_same_one_given_does(local):
    cluster = local.start(job_extra="until [ -e go ]; do sleep 0.1; done")
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        with pytest.raises(ClusterTimeout):
            Client(cluster, timeout=1)
        with pytest.raises(ClusterTimeout):
            cluster.get_client(timeout="1s")
        opener = threading.Timer(2, Path("go").touch)
        opener.start()
        assert Client(cluster).status == "running"


def test_a_timeout_counts_if_dask_is_imported_after_the_cluster_was_made(local):
    done = python(
        f"""
        import sys, dask
        cluster = {local.call(job_extra="until [ -e go ]; do sleep 0.1; done")}
        assert "distributed" not in sys.modules
        from distributed import Client
        dask.config.set({{"distributed.comm.timeouts.connect": "1s"}})
        Client(cluster, timeout=1)
        """,
        status=1,
    )
    assert "ClusterTimeout: Still waiting" in done.stderr


def test_large_results_cross_tls_unchanged(local):
    client = Client(local.start(cpus_per_task=2, processes=2))
    client.wait_for_workers(2)
    one, other = client.nthreads()
    for size in (2**17 + 1, 2**22, 3 * 2**22 + 12345):
        data = numpy.random.default_rng(size).integers(0, 256, size, dtype="uint8")
        moved = client.submit(numpy.copy, client.scatter(data, workers=[one]), workers=[other])
        assert (moved.result() == data).all()


def test_tasks_are_still_profiled(local):
    client = Client(local.start())
    busy = client.submit(tasks.wait_for, "never")
    until(lambda: "wait_for" in str(client.profile()))
    assert not busy.done()
