"""Watches the ranks of MPI tasks on one node. No Nanny sees their memory, and those that srun
starts are not among our children."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import psutil

from ...base import files, memory_kills
from ...base.processes import identity
from ...batch import ALLOCATION, mpi_library
from ...batch.runner import GPU_VARIABLES
from ...mpi import launcher_process, launching, worlds
from ...mpi.launching import Site
from ...store.record import Launch
from . import gpus

PERIOD = 0.5
#: Of the node's memory, as a Nanny allows its worker.
_TERMINATE = 0.95


def _memory(some: Iterable[psutil.Process], *, is_exact: bool) -> int:
    """It takes long to count shared pages only once."""
    total = 0
    for process in some:
        with suppress(psutil.Error):
            info = process.memory_full_info() if is_exact else process.memory_info()
            total += getattr(info, "pss", info.rss)
    return total


def _worker_of(world: str) -> int:
    return int(world.split("-")[1])


class RankWatch:
    def __init__(self, launch: Launch, cpus: int, memory: int) -> None:
        parent = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
        self._folder = Path(parent, f"mpicluster-{os.urandom(6).hex()}")  # made when it is needed
        self._limit = _TERMINATE * memory
        self._cpu_seconds: dict[psutil.Process, float] = {}
        #: Of ranks that are not our descendants; and of the node while it had ranks.
        self.cpu_seconds, self.peak_memory = 0.0, 0
        system, number = launch.system.name, launch.system.gpus(launch.job) or 0
        enclosing = launch.job.site[0] if system == ALLOCATION and launch.job.site else system
        devices = {name: os.environ[name] for name in GPU_VARIABLES if name in os.environ}
        #: For the node's workers.
        self.site = Site(
            system,
            cpus,
            number,
            mpi_library.detect(),
            launch.folder,
            str(self._folder),
            uses_srun=enclosing == "slurm" and "SLURM_STEP_ID" in os.environ,
            gpu_variables=partial(gpus.variables, number, devices),
            memory_kills=memory_kills.count,
        )

    async def keep_looking(self) -> None:
        while True:
            await asyncio.sleep(PERIOD)
            if files.names(self._folder):
                await asyncio.to_thread(self._look)

    def close(self) -> None:
        launcher_process.kill(chain(*self._ranks().values()))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ranks(self) -> dict[Path, list[psutil.Process]]:
        return launcher_process.ranks_in(self._folder / name for name in files.names(self._folder))

    def are_of(self, worker: int) -> bool:
        """Whether that worker looks after any."""
        return any(_worker_of(name) == worker for name in files.names(self._folder))

    def already_terminated(self) -> set[psutil.Process]:
        """The others count as such from now on."""
        found: set[psutil.Process] = set()
        for world, ranks in self._ranks().items():
            with suppress(OSError), worlds.turn_to_terminate(world) as is_first:  # it may be gone
                found.update(() if is_first else ranks)
        return found

    def instead_of_launchers(self, programs: list[psutil.Process]) -> list[psutil.Process]:
        """With the ranks in their place. A launcher would leave them no time after a SIGTERM."""
        launchers = set()
        for program in programs:
            with suppress(psutil.Error):
                if launching.is_lifeline(program.cmdline()):
                    launchers |= {program, *program.children(recursive=True)}
        others = [program for program in programs if program not in launchers]
        return [*others, *chain(*self._ranks().values())]

    def _look(self) -> None:
        by_world = self._ranks()
        for name in files.names(self._folder):
            if not identity(_worker_of(name)):  # its worker has died
                launcher_process.kill(by_world.pop(self._folder / name, ()))
                shutil.rmtree(self._folder / name, ignore_errors=True)
        if by_world:
            self._measure(by_world)

    def _measure(self, by_world: dict[Path, list[psutil.Process]]) -> None:
        """Ends one world if the node is out of memory: an idle one, or else the largest."""
        ours = {psutil.Process(), *psutil.Process().children(recursive=True)}
        others = {rank for ranks in by_world.values() for rank in ranks} - ours
        before, self._cpu_seconds = self._cpu_seconds, {}
        for rank in others:
            with suppress(psutil.Error):
                self._cpu_seconds[rank] = seconds = sum(rank.cpu_times()[:2])
                self.cpu_seconds += seconds - before.get(rank, 0)
        if (used := _memory(ours | others, is_exact=False)) > self._limit:
            used = _memory(ours | others, is_exact=True)
        self.peak_memory = max(self.peak_memory, used)
        if used > self._limit:
            sizes = {world: _memory(ranks, is_exact=False) for world, ranks in by_world.items()}
            world = max(sizes, key=lambda world: ((world / worlds.IDLE).exists(), sizes[world]))
            with suppress(FileNotFoundError):  # it has just ended
                (world / worlds.OUT_OF_MEMORY).touch()
            launcher_process.kill(by_world[world])
