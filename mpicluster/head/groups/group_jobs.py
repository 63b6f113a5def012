"""The head's dealings with its groups' jobs."""

import asyncio
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from distributed.comm import Comm, CommClosedError
from distributed.scheduler import WorkerState

from ...base import files, records
from ...base.notices import logger
from ...base.passing import Backoff, is_passing
from ...base.states import Cause, JobState, JobStatus, Verdict
from ...base.timeouts import CANCEL_SECONDS, STOP_SECONDS, WIND_UP_SECONDS
from ...engine import detours, tls
from ...errors import ClusterError, SubmissionDeferred, SubmissionRefused, Unanswered
from ...jobs import acting, looking, poller, scripts, submission
from ...jobs.faults import cut_off
from ...jobs.looking import JobView
from ...jobs.tracker import DOUBTFUL_SILENCE
from ...net.messages import ExitRank, FromRank, Hello, NodeUsage, ProgramKilled, WorkerDied
from ...store.record import ENDED_BATCH, Launch
from . import quota_conflicts
from .background import Background, until_set
from .group_state import GroupState, Rank

#: How often the head asks whether its own time limit has changed, until that limit is near.
OWN_CHECK_SECONDS = 300.0
_UNWANTED = Verdict(Cause.STOPPED, "was no longer wanted")
_SUBMIT_REMEDY = (
    'If jobs may not submit jobs at this site, use head="here", which runs the head on the login '
    "host."
)


class GroupJobs(Background):
    def __init__(
        self,
        own: Launch,
        wake: Callable[[], None],
        announce: Callable[[str], None],
        crash: Callable[[BaseException], None],
    ) -> None:
        super().__init__(announce, crash)
        self._own, self._record = own, own.record
        self._wake = wake
        #: Pulsed when a submission that was put off should be looked at again.
        self._try_again = asyncio.Event()
        self._archived = 0
        taken = [launch.number for launch in own.record.launches()]
        self._numbers = count(max(own.record.stored.resubmit, *taken) + 1)
        #: The head's own job, and when the batch system is next asked about it.
        self.own = GroupState(own, own.rung)
        self.own.began(own.time_left())
        self.own_check_at = time.monotonic() + OWN_CHECK_SECONDS
        self._cancel_after: dict[int, float] = {}
        self.submitting: dict[int, asyncio.Task[Any]] = {}
        self.groups: dict[int, GroupState] = {}
        self.is_closed = False
        self._detours: dict[str, str] = {}
        detours.follow(self._detours)
        if own.pool is not None:
            self.groups[own.number] = self.own

    def group_of(self, worker: WorkerState) -> GroupState | None:
        """Return the worker's group, or None for a worker that the user attached."""
        parts = str(worker.name).rsplit("-", 3)
        group = self.groups.get(int(parts[1])) if len(parts) == 4 and parts[1].isdigit() else None
        return group if group and group.launch.pool == parts[0] else None

    def submit(self, pool: str, rung: int, nodes: int) -> GroupState:
        request = self._record.request
        number = next(self._numbers)
        job = scripts.job_for(request, request.pools[pool], rung, nodes)
        if (
            request.head == "here"
            and not self._own.number
            and not any(group.is_up for group in self.groups.values())
        ):
            job = job._replace(after=request.after)  # the head itself could not wait for them
        launch = submission.plan(
            self._record,
            number=number,
            pool=pool,
            rung=rung,
            job=job,
            system=request.system,
            head=self._own.number,
        )
        group = self.groups[number] = GroupState(launch, rung)
        self.submitting[number] = self.spawn(self._submit(group))
        return group

    def _pulse(self) -> None:
        self._try_again.set()
        self._try_again = asyncio.Event()

    async def _submit(self, group: GroupState) -> None:
        backoff, refusal = Backoff(), None
        while not (self.is_closed or group.released_at):
            try_again = self._try_again
            try:
                refusal = await self.in_thread(self._submit_now, group)
                group.view = None
                break
            except (ClusterError, OSError) as error:
                if (pause := backoff.pause_after(error)) is None:
                    refusal = self._refusal(error)
                    break
                reason = f"it cannot be submitted yet: {' '.join(str(error).split())}"
                is_full = isinstance(error, SubmissionDeferred)
                waiting = JobStatus(JobState.QUEUED, reason=reason, is_over_quota=is_full)
                refusal = await self.in_thread(
                    quota_conflicts.verdict, self._own, group.launch, waiting
                )
                if refusal:
                    break
                if backoff.failures == 1:
                    self.announce(f"A job cannot be submitted yet, and is tried again. {error}")
                group.view = JobView(group.launch, JobState.QUEUED, seen=waiting)
                group.is_deferred = True
            await until_set(try_again, pause)
        else:
            refusal = _UNWANTED
        group.is_deferred = False
        if refusal:
            await self.in_thread(group.launch.conclude, refusal)
            group.view = JobView(group.launch, JobState.ENDED, refusal)
        del self.submitting[group.number]
        self._wake()

    def _submit_now(self, group: GroupState) -> Verdict | None:
        launch = group.launch
        try:
            fitted = launch.system.fit([launch.job])[0]
            place = launch.number, launch.pool, launch.rung
            launch = group.launch = submission.plan(
                self._record, *place, fitted, launch.system.name, self._own.number
            )
        finally:
            submission.store(launch)
        files.replace(launch.script, scripts.render(launch))
        if self.is_closed or group.released_at or self._record.stop_order() or launch.outcome():
            return _UNWANTED
        with suppress(Unanswered):  # it is declared as not accepted, and watched until it is gone
            submission.submit(launch)
        return None

    def _refusal(self, error: Exception) -> Verdict:
        """Return the verdict on a job that could not be submitted, with the site's words."""
        lines = str(error).splitlines()
        summary = f"could not be submitted from {self._own}: {lines[-1].rstrip('.')}"
        has_worked = any(g.launch.plan.job_id for g in self.groups.values() if g is not self.own)
        is_the_place = isinstance(error, SubmissionRefused) and not (
            has_worked or is_passing(error)
        )
        remedy = _SUBMIT_REMEDY if is_the_place and self._record.request.head != "here" else ""
        return Verdict(Cause.REFUSED, summary, tuple(lines) if len(lines) > 1 else (), remedy)

    async def serve_rank(self, comm: Comm, hello: Hello) -> None:
        """Read a rank's messages for as long as it lives."""
        group = self.groups[hello.group]
        if hello.detour:
            self._detours.update([hello.detour])
        rank = Rank(
            comm, host=hello.host, cpus=hello.cpus, memory=hello.memory, workers=hello.workers
        )
        group.ranks[hello.rank] = rank
        if hello.rank == 0:  # on the node whose clock stamped the job's start
            group.began(hello.time_left)
        try:
            if group.released_at or self.is_closed:
                await comm.write(records.plain(ExitRank(0)))
            self._wake()
            while True:
                message: FromRank = records.check(await comm.read(), FromRank, "A rank's message")
                group.receive(rank, message)
                if isinstance(message, ProgramKilled) and not group.killed_for_memory:
                    group.killed_for_memory.add("")
                    self.announce(
                        f"{group.launch} ran out of memory on {rank.host}, and the kernel killed a "
                        "program. No task has failed by it, so a result may be incomplete."
                    )
                if isinstance(message, WorkerDied) and message.status == -signal.SIGSEGV:
                    self.announce(
                        f"A worker of {group.launch} on {rank.host} crashed with a segmentation "
                        "fault. With mpicluster.task, a crash costs only the task that causes it."
                    )
                if not isinstance(message, NodeUsage):
                    self._wake()
        except CommClosedError as error:
            comm.abort()
            if tls.has_timed_out(error) and not (group.released_at or self.is_closed):
                await self.in_thread(group.launch.declare, cut_off(rank.host))
        if not (group.released_at or group.silent_since or self.is_closed):
            logger.error(f"{group.launch} has lost its rank on {rank.host}")
            group.silent_since = time.monotonic()
            await group.send(ExitRank(1))  # not every launcher ends the others
        self._wake()

    async def release(
        self, group: GroupState, outcome: Verdict, seconds: float = STOP_SECONDS
    ) -> None:
        group.released_at = time.monotonic()
        self._pulse()
        if group.number in self.submitting:
            await asyncio.wait([self.submitting[group.number]])
        await self.in_thread(group.launch.declare, outcome)
        await group.send(ExitRank(0, seconds))

    async def release_all(self) -> None:
        outcome = Verdict(Cause.STOPPED, "ended with its head")
        groups = [group for group in self.groups.values() if not group.has_ended]
        orders = [
            g.send(ExitRank(0)) if g.launch.holds_head else self.release(g, outcome) for g in groups
        ]
        await asyncio.wait([asyncio.ensure_future(asyncio.gather(*orders))], timeout=CANCEL_SECONDS)
        deadline = time.monotonic() + WIND_UP_SECONDS
        comms = [rank.comm for group in groups for rank in group.ranks.values()]
        while time.monotonic() < deadline and not all(comm.closed() for comm in comms):
            await asyncio.sleep(0.02)

    async def watch(self) -> None:
        while True:
            groups = [
                group
                for group in self.groups.values()
                if not (group.has_ended or group is self.own or group.number in self.submitting)
            ]
            if groups:
                views = await self.patiently("follow its jobs", self._observe, groups)
                for group, view in zip(groups, views, strict=True):
                    group.view = view
                    group.follow_limit(view.seen)
                    if group.has_ended:
                        group.ended_at = time.time()
                        self._pulse()
                        self._wake()
                await self._archive()
            if time.monotonic() > self.own_check_at or self.own.check_interval() < math.inf:
                self.own_check_at = time.monotonic() + OWN_CHECK_SECONDS
                self.own.follow_limit(await self.patiently("follow its job", self._own_status))
            is_changing = any(group.silent_since or group.released_at for group in groups)
            await asyncio.sleep(0.2 if is_changing else 1)

    def _own_status(self) -> JobStatus | None:
        source, job_id = poller.of(self._own.system), self._own.job_id() or ""
        source.refresh([job_id], healthy=True, longest=self.own.check_interval())
        return source.answer(job_id)

    async def _archive(self) -> None:
        settled = [group.launch for group in self.groups.values() if group.launch.is_settled]
        if len(settled) >= self._archived + ENDED_BATCH:
            self._archived = len(settled)
            await self.patiently("write its files", self._record.store_ended, settled)

    def _observe(self, groups: list[GroupState]) -> list[JobView]:
        launches, now = [group.launch for group in groups], time.monotonic()
        heard = [group for group in groups if now - group.heard_at < DOUBTFUL_SILENCE]
        trusted = {g.launch.token for g in heard if not (g.silent_since or g.released_at)}
        doubted = [
            (g.launch.token, g.silent_since or g.released_at or g.heard_at)
            for g in groups
            if g.launch.token not in trusted and (g.ranks or g.released_at)
        ]
        longest = min(group.check_interval() for group in groups)
        views = looking.observe(launches, trusted=trusted, doubted=doubted, longest=longest)
        views = acting.settle(views)
        for group, view in zip(groups, views, strict=True):
            self._cancel_if_overdue(group, view)
            if stuck := quota_conflicts.verdict(self._own, group.launch, view.seen):
                with suppress(Unanswered):  # it is seen again
                    acting.cancel(view, stuck)
        return views

    def _cancel_if_overdue(self, group: GroupState, view: JobView) -> None:
        since, now = group.released_at or group.silent_since, time.monotonic()
        if since is None or view.state is JobState.ENDED:
            return
        patience = 0 if view.state is JobState.QUEUED else CANCEL_SECONDS
        if now >= self._cancel_after.get(group.number, since + patience):
            self._cancel_after[group.number] = now + CANCEL_SECONDS
            lost = Verdict(Cause.NODE_FAILURE, "lost a node, and had to be cancelled")
            try:
                acting.cancel(view, _UNWANTED if group.released_at else lost)
            except ClusterError as error:
                logger.warning(f"{group.launch} could not be cancelled yet: {error}")
