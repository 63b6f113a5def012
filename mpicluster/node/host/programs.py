"""The programs that tasks have started. One that outlived the job's step would keep it from
ending, and one that outlived its worker would run beside its task's next attempt."""

import asyncio
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

from ...base.processes import identity
from .rank_watch import RankWatch


def below_rank() -> list[psutil.Process]:
    """The workers and their programs. The rank's own children are Python's helper processes."""
    rank = psutil.Process()
    helpers = rank.children()
    return [process for process in rank.children(recursive=True) if process not in helpers]


def _is_left(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        worker = process.environ().get("MPICLUSTER_WORKER", "").partition(" ")[0]
        return worker.isdigit() and not identity(int(worker))
    return False


def left_by_workers() -> list[psutil.Process]:
    return list(filter(_is_left, below_rank()))


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    return [process for process in processes if identity(process.pid)]


def _programs(workers: Collection[int], ranks: RankWatch | None) -> list[psutil.Process]:
    own = [process for process in below_rank() if process.pid not in workers]
    return _alive(ranks.instead_of_launchers(own) if ranks else own)


def _are_any(workers: Collection[int], ranks: RankWatch | None) -> bool:
    """Launchers count, as the ranks on other nodes would go with them."""
    return bool(_programs(workers, None) or _programs(workers, ranks))


async def await_end(
    workers: Collection[int], seconds: float, ranks: RankWatch | None = None
) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and _are_any(workers, ranks):
        await asyncio.sleep(0.1)


async def end(workers: Collection[int], seconds: float, ranks: RankWatch) -> list[psutil.Process]:
    """With SIGTERM, and time to save their state. Their workers are frozen first, and returned: a
    task must not take its program's early end for a failure, or for a result."""
    if not _are_any(workers, ranks):
        return []
    frozen, running, terminated = [], _programs(workers, ranks), ranks.already_terminated()
    for pid in workers:
        with suppress(psutil.Error):
            if _alive((worker := psutil.Process(pid)).children()) or ranks.are_of(pid):
                worker.suspend()
                frozen.append(worker)
    # Parents first: a wrapper that saw its child end would exit before it heard of the stop.
    for process in dict.fromkeys(running):
        with suppress(psutil.Error):
            if process not in terminated:
                process.terminate()
    await await_end(workers, seconds, ranks)
    return frozen
