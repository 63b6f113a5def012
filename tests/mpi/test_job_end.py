"""What becomes of ranks and launchers when a batch system signals their node's process group."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from distributed import Client
from mpi_tasks import are_gone, let_go, started, waiting
from support import PATIENCE, driver, ended, python, until

from mpicluster import mpi
from mpicluster.batch import Mpi
from mpicluster.hosting import launching, wrapper
from mpicluster.hosting.wrapped_ranks import WRAPPER
from mpicluster.store.record import Launch

#: Takes a while to save, prints, and then tells how many signals it has had.
SAVING = """
import os, signal, time
from pathlib import Path
rank, signals = os.environ["PMI_RANK"], []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
Path(f"new.{rank}").write_text(str(os.getpid()))
Path(f"new.{rank}").rename(f"saving.{rank}")
while not signals:
    time.sleep(0.05)
time.sleep(1.5)
for stream in (1, 2):
    os.write(stream, b"more than a pipe holds" * 10_000)
Path(f"saved.{rank}").write_text(str(len(signals)))
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_gets_one_sigterm_and_time_though_its_node_is_killed_at_once(folder, ranks):
    """As at `flux cancel`, which signals twice and soon kills."""
    code = f"""
        import os, pathlib, threading
        from mpicluster import mpi
        from mpicluster.hosting.caller import Caller
        from mpicluster.hosting.site import Site
        os.setpgid(0, 0)
        Caller.current().host.site = Site(job_folder=pathlib.Path.cwd(), folder=os.getcwd())
        argv = {[sys.executable, "-c", SAVING]!r}
        threading.Thread(target=lambda: mpi.run(argv, ranks={ranks})).start()
    """
    with driver(code) as node:
        pids = until(lambda: started("saving", ranks))
        Launch.note(SimpleNamespace(folder=folder), "signalled")
        for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGKILL):
            os.killpg(node.pid, number)
    until(lambda: are_gone(pids))
    assert [path.read_text() for path in folder.glob("saved.*")] == ["1"] * ranks


@pytest.fixture
def wrapped(folder):
    """A wrapper, and the connection on which the test is its worker."""
    worker, other_end = socket.socketpair()
    with other_end:
        number = other_end.fileno()
        parent = subprocess.Popen([*WRAPPER, str(number)], pass_fds=[number])
    with worker:
        yield parent, worker
    let_go("rank")


def start_rank(worker):
    order = {"op": "run", "path": "/bin/sh", "argv": waiting("rank"), "cwd": os.getcwd()}
    order |= {"env": {"PMI_RANK": "0"}, "inherits_env": True, "stdin": os.devnull, "cpus": []}
    order |= {"period": 1, "sign_of_job_end": "signalled"}
    with open(os.devnull, "w") as output:
        socket.send_fds(worker, [wrapper.packed(order)], [output.fileno()] * 2)
    return until(lambda: started("rank", 1))


def test_a_rank_ends_with_its_worker_though_a_message_to_that_has_failed_first(wrapped):
    parent, worker = wrapped
    worker.shutdown(socket.SHUT_RD)
    pids = start_rank(worker)
    worker.close()
    parent.wait(PATIENCE)
    assert are_gone(pids)


def test_a_node_that_leaves_kills_its_ranks_but_their_launcher_sees_no_bad_exit(wrapped):
    parent, worker = wrapped
    pids = start_rank(worker)
    python(f"""
        from mpicluster.net.messages import Holdings, Team
        from mpicluster.node.host.process_table import ProcessTable
        table = ProcessTable(list, [])
        table.hear(Holdings({os.getpid()}, teams=[Team(wrappers=[{parent.pid}])]))
        table.kill_all()
    """)
    until(lambda: are_gone(pids))
    worker.close()
    assert parent.wait(PATIENCE) == 0


def test_the_stand_in_for_ssh_outlasts_sigterm_but_not_its_worker(folder):
    mpi = Mpi("MPICH", "", "mpiexec", bundled=False)
    code = f"""
        from mpicluster.batch import Mpi
        from mpicluster.hosting.launching import Place, Route, command
        from mpicluster.hosting.site import Site
        places = [Place(host, host, 0, "socket") for host in ("node1", "node2")]
        command(Site("flux"), Route.MPIEXEC, {mpi!r}, "model", places, {{}})
    """
    with driver(code):
        agent = subprocess.Popen(["/bin/bash", folder / launching.AGENT, "node2", "helper"])
        until(lambda: list(folder.glob(f"{launching.AGENT}-*")))
        agent.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            agent.wait(0.5)
    try:
        agent.wait(30)
    finally:
        agent.kill()


def test_a_warm_world_leaves_no_shared_memory(local):
    def shared_files():
        return set(re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text()))

    cluster = local.start(cpus_per_task=2)
    mapped, _ = Client(cluster).submit(mpi.function(shared_files, ranks=2)).result()
    cluster.close()
    assert mapped and not any(map(os.path.exists, mapped))


def test_a_frozen_worker_does_not_outlast_the_sigterm_of_the_heads_node(local):
    cluster = local.start(head="shared")
    client = Client(cluster)
    *shell, script = waiting("slow")
    future = client.submit(mpi.run, [*shell, f"trap '' TERM; {script}"], ranks=1)  # noqa: F841
    until(lambda: started("slow", 1))
    (worker,) = client.run(os.getpid).values()
    os.kill(worker, signal.SIGSTOP)
    until(lambda: psutil.Process(worker).status() == psutil.STATUS_STOPPED)
    os.killpg(os.getpgid(worker), signal.SIGTERM)
    until(client.scheduler_comm.closed)  # so the head has ended before the program
    let_go("slow")
    until(lambda: are_gone([worker]))
    assert ended(cluster).cause.is_failure
