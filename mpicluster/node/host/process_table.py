"""The one table of a node's processes: whose each is, its CPUs, its memory, and how it is ended.

Below the node's own process are its workers, and the programs that ordinary tasks have started.
The tasks' own processes are under wrappers, which srun may have started elsewhere.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from ...base.processes import identity
from ...hosting import wrapper
from ...net.messages import Holdings, Team

#: For a killed process to give back its memory.
_DYING_SECONDS = 10.0


class Usage(NamedTuple):
    cpu_seconds: float = 0
    peak_memory: int = 0


def _alive(pids: Iterable[int]) -> list[int]:
    return [pid for pid in pids if identity(pid)]


def _with_descendants(pids: Iterable[int]) -> set[int]:
    return {each for pid in pids for each in (pid, *wrapper.descendants(pid))}


def _below_node() -> list[int]:
    """Return the processes below the node's own, parents first, without Python's helpers."""
    helpers = psutil.Process().children()
    return [pid for helper in helpers for pid in wrapper.descendants(helper.pid)]


def _has_lost_worker(pid: int) -> bool:
    with suppress(psutil.Error):
        worker = psutil.Process(pid).environ().get("MPICLUSTER_WORKER", "").partition(" ")[0]
        return worker.isdigit() and not identity(int(worker))
    return False


class ProcessTable:
    def __init__(
        self, workers: Callable[[], Collection[int]], cpus: Sequence[Sequence[int]]
    ) -> None:
        """`cpus` are those of each core, if tasks are bound to them."""
        self.workers, self._cpus = workers, {cpu for core in cpus for cpu in core}
        self._holdings: dict[int, Holdings] = {}
        #: Of each wrapper and launcher, as ids are used again.
        self._identities: dict[int, str | None] = {}
        self._free_cpus = self._cpus
        self._cpu_seconds_elsewhere: dict[int, float] = {}
        self._spent_elsewhere = 0.0
        self.usage = Usage()

    # Whose each is

    def hear(self, holdings: Holdings) -> None:
        self._holdings[holdings.worker] = holdings
        teams = (team for own in self._holdings.values() for team in own.teams)
        pids = {pid for team in teams for pid in (*team.wrappers, *team.launchers)}
        self._identities = {pid: self._identities.get(pid) or identity(pid) for pid in pids}
        self._keep_workers_off_cpus()

    def teams(self) -> list[Team]:
        return [team for holdings in list(self._holdings.values()) for team in holdings.teams]

    def reserved_memory(self) -> int:
        return sum(holdings.memory for holdings in list(self._holdings.values()))

    def _same(self, pids: Iterable[int]) -> list[int]:
        return [pid for pid in pids if (now := identity(pid)) and now == self._identities.get(pid)]

    def _wrappers(self) -> list[int]:
        return self._same(pid for team in self.teams() for pid in team.wrappers)

    def _launchers(self) -> list[int]:
        return self._same(pid for team in self.teams() for pid in team.launchers)

    def members(self, team: Team) -> list[int]:
        """Its ranks, with all that they have started."""
        return [each for pid in self._same(team.wrappers) for each in wrapper.descendants(pid)]

    def _plain_programs(self, below: Iterable[int]) -> list[int]:
        others = _with_descendants([*self._wrappers(), *self._launchers()]) | set(self.workers())
        return _alive(pid for pid in below if pid not in others)

    # Its CPUs

    def _keep_workers_off_cpus(self, *, also_new: bool = False) -> None:
        """Bind the workers and their programs to the unreserved CPUs, or to all if none is."""
        taken = {cpu for holdings in self._holdings.values() for cpu in holdings.cpus}
        free = self._cpus - taken or self._cpus
        if not self._cpus or (free == self._free_cpus and not also_new):
            return
        self._free_cpus = free
        for worker in self.workers():
            pids = [worker, *wrapper.descendants(worker, but=self._identities)]
            for thread in (thread for pid in pids for thread in wrapper.threads(pid)):
                with suppress(OSError):  # it has ended
                    os.sched_setaffinity(thread, free)

    def add_worker(self) -> None:
        if self._free_cpus != self._cpus:
            self._keep_workers_off_cpus(also_new=True)

    # What they use

    def measure(self) -> Usage:
        """Return the node's use so far. An ended process counts in its parent's CPU times."""
        node = psutil.Process()
        own = {process.pid: process for process in (node, *node.children(recursive=True))}
        elsewhere = _with_descendants(pid for pid in self._wrappers() if pid not in own)
        memory, cpu_seconds, before = 0, 0.0, self._cpu_seconds_elsewhere
        self._cpu_seconds_elsewhere = {}
        for pid in (*own, *elsewhere):
            with suppress(psutil.Error):
                process = own.get(pid) or psutil.Process(pid)
                times = process.cpu_times()
                memory += wrapper.peak_and_present(pid)[0] or process.memory_info().rss
                if pid in own:
                    cpu_seconds += sum(times[:4])
                else:
                    self._cpu_seconds_elsewhere[pid] = sum(times[:2])
                    self._spent_elsewhere += max(0, sum(times[:2]) - before.get(pid, 0))
        self.usage = Usage(
            max(self.usage.cpu_seconds, cpu_seconds + self._spent_elsewhere),
            max(self.usage.peak_memory, memory),
        )
        return self.usage

    # How they are ended

    def kill_for_memory(self, team: Team) -> None:
        wrapper.send_signal(self._same(team.wrappers), wrapper.KILL_FOR_MEMORY)

    async def await_gone(self, pids: Iterable[int]) -> None:
        deadline = time.monotonic() + _DYING_SECONDS
        while _alive(pids) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    def kill_left_by_workers(self) -> None:
        """Kill the programs of dead workers, which would run beside their tasks' next attempts."""
        wrapper.send_signal(list(filter(_has_lost_worker, _below_node())), signal.SIGKILL)
        for worker in [worker for worker in self._holdings if not identity(worker)]:
            self.hear(Holdings(worker))
            del self._holdings[worker]

    def kill_all(self) -> None:
        """Kill all workers and programs. One that outlived the job's step would hold it up.

        Wrappers that another node has launched leave by themselves. If one were killed, its
        launcher would kill the ranks that are still saving on other nodes.
        """
        ranks = [pid for team in self.teams() for pid in self.members(team)]
        wrapper.unlink_shared_memory(ranks)
        wrapper.send_signal([*_below_node(), *ranks], signal.SIGKILL)

    def terminate_ranks(self) -> None:
        """Send the ranks SIGTERM. Their wrappers see to it that each gets it only once."""
        wrapper.send_signal(self._wrappers(), wrapper.TERMINATE)

    def _are_any(self) -> bool:
        """Return whether programs run. Launchers count, as other nodes' ranks go with them."""
        busy = [team for team in self.teams() if not team.is_idle]
        if any(_alive(self.members(team)) or self._same(team.launchers) for team in busy):
            return True
        return bool(self._plain_programs(_below_node()))

    async def await_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._are_any():
            await asyncio.sleep(0.1)

    def freeze_workers(self) -> list[int]:
        """Stop those that have programs, and return them. A task must not take its program's early
        end for a failure, or for a result."""
        frozen = [worker for worker in self.workers() if self._has_programs(worker)]
        wrapper.send_signal(frozen, signal.SIGSTOP)
        return frozen

    async def end_programs(self, seconds: float) -> list[int]:
        """With SIGTERM, and time to save their state. Returns the workers that it has frozen."""
        if not self._are_any():
            return []
        frozen = self.freeze_workers()
        self.terminate_ranks()
        # Parents first: a script that saw its child end would exit before it heard of the stop.
        wrapper.send_signal(self._plain_programs(_below_node()), signal.SIGTERM)
        await self.await_end(seconds)
        return frozen

    def _has_programs(self, worker: int) -> bool:
        teams = self._holdings.get(worker, Holdings(worker)).teams
        is_busy = any(not team.is_idle for team in teams)
        return is_busy or bool(self._plain_programs(wrapper.descendants(worker)))
