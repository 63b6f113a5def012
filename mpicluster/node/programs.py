"""The programs that tasks have started. One that outlived the job's step would keep it from
ending, and one that outlived its worker would run beside its task's next attempt."""

from contextlib import suppress

import psutil

from ..base.processes import identity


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
