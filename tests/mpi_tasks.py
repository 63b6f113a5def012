"""What the tests of MPI tasks run on ranks."""

import os
import socket
import time
from pathlib import Path


class Diverged(Exception):
    def __init__(self, step, *, why):
        super().__init__(f"at step {step}: {why}")
        self.step = step


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def describe(offset=0):
    comm = world()
    return {
        "rank": comm.rank,
        "sum": comm.allreduce(comm.rank) + offset,
        "host": socket.gethostname(),
        "pid": os.getpid(),
    }


def fail(how, culprit=1):
    """The others wait in a collective."""
    comm = world()
    if comm.rank != culprit:
        comm.Barrier()
    elif how == "raise":
        raise Diverged(7, why="too fast")
    elif how == "abort":
        comm.Abort(5)
    elif how == "hang":
        time.sleep(600)
    elif how == "exit":
        raise SystemExit(3)
    else:
        os.kill(os.getpid(), how)


def abort_and_go_on():
    if world().rank == 1:
        world().Abort(0)
    return world().allreduce(1)


def waiting(name):
    """A program that leaves NAME.RANK with its process id, and ends once NAME.go exists."""
    rank = "${PMIX_RANK:-$PMI_RANK}"
    script = (
        f"echo $$ >{name}-$$; mv {name}-$$ {name}.{rank}; until [ -e {name}.go ]; do sleep .1; done"
    )
    return ["sh", "-c", script]


def let_go(name):
    Path(f"{name}.go").touch()


def started(name, ranks):
    """The process ids of the ranks of `waiting`, once all are there."""
    paths = [Path(f"{name}.{rank}") for rank in range(ranks)]
    return all(map(Path.exists, paths)) and [int(path.read_text()) for path in paths]


def are_gone(pids):
    import psutil

    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, pids))


def anomaly(block):
    comm = world()
    return block - comm.allreduce(block.sum()) / comm.allreduce(block.size)


def rank_of(block):
    return 0 * block + world().rank


def hold_memory(mebibytes):
    """For long enough to be noticed."""
    held = b"x" * (mebibytes * 2**20)
    time.sleep(2)
    return len(held) // 2**20
