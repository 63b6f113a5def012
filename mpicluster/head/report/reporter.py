"""Tells the world what the head is doing: head.json, the job's log, and connected clients."""

import asyncio
import time
from collections.abc import Callable

from distributed import Scheduler

from ...base import files, records
from ...base.notices import logger
from ...jobs.tracker import HEARTBEAT
from ...store.formats import HeadReport
from ...store.record import Record
from ..groups.background import until_set
from ..groups.group_jobs import GroupJobs

#: The shortest time between two writes, and before one that only counts workers or tasks anew.
GAP, WORKERS_GAP, PROGRESS_GAP = 0.05, 0.5, 2.0


class Reporter:
    def __init__(
        self,
        scheduler: Scheduler,
        record: Record,
        group_jobs: GroupJobs,
        describe: Callable[[], HeadReport],
    ) -> None:
        self._scheduler, self._record, self._group_jobs = scheduler, record, group_jobs
        self._describe = describe
        #: What a head before us has left, and our own notices.
        self.kept = record.head()
        self._told: set[str] = set()
        self._beat = 0
        self._gist: object = None
        self._progress: object = None
        self._workers, self._written_at = 0, 0.0
        self._urgent = asyncio.Event()
        self._writing = asyncio.Lock()

    def announce(self, text: str) -> None:
        self.kept.add_notice(text)
        logger.warning(text)
        self._scheduler.log_event(
            "print",
            {"args": (f"mpicluster: {text}",), "file": 2, "flush": True, "mpicluster": text},
        )
        self._urgent.set()

    def _announce_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.announce(text)

    def fault(self, error: Exception) -> None:
        """For an exception in a plugin of ours, of which Dask would hardly leave a trace."""
        text = f"mpicluster met an internal error ({type(error).__name__}), and may misjudge tasks"
        if f"{text}: see cluster.logs()" not in self._told:
            logger.error(text, exc_info=error)
        self._announce_once(f"{text}: see cluster.logs()")

    def note(self, gist: object, progress: object) -> None:
        """Write soon if these differ from last time. The rest waits for the heartbeat."""
        is_due = time.monotonic() - self._written_at > WORKERS_GAP
        if progress != self._progress and time.monotonic() - self._written_at > PROGRESS_GAP:
            self._progress = progress
            self._urgent.set()
        if gist != self._gist or (is_due and len(self._scheduler.workers) != self._workers):
            self._gist = gist
            self._urgent.set()

    async def write(self) -> None:
        async with self._writing:
            self._urgent.clear()
            self._beat += 1
            self._workers, self._written_at = len(self._scheduler.workers), time.monotonic()
            state = self._describe()
            state.beat, state.time = self._beat, time.time()
            state.notices, state.notice_times = self.kept.notices, self.kept.notice_times
            state.groups = self.kept.groups | {
                number: group.report() for number, group in self._group_jobs.groups.items()
            }
            try:
                await self._group_jobs.in_thread(self._store, state)
            except OSError as error:
                if self._beat == 1:
                    raise
                self._announce_once(f"The head cannot write its report: {error.strerror}")

    def _store(self, state: HeadReport) -> None:
        files.replace(self._record.folder / "head.json", records.to_json(state))

    async def keep_writing(self) -> None:
        while True:
            await until_set(self._urgent, HEARTBEAT)
            await self.write()
            await asyncio.sleep(GAP)
