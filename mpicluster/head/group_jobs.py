"""The head's dealings with its groups' jobs. Commands and files are kept off the event loop."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from distributed.comm import Comm, CommClosedError
from distributed.scheduler import WorkerState

from ..base import files, records
from ..base.errors import ClusterError, InvalidRequest, Unanswered
from ..base.notices import logger
from ..base.states import Cause, JobState, Verdict
from ..engine import detours
from ..jobs import acting, looking, scripts, submission
from ..jobs.looking import JobView
from ..net.messages import ExitRank, FromRank, Hello, NodeUsage
from ..store.record import Launch
from .groups import GroupState, Rank
from .policy import Phase

T = TypeVar("T")
#: A job that has not left this long after it was let go, or lost a rank, is cancelled.
LEAVE_SECONDS = 30.0
#: How long the ranks get to report and close when the cluster ends.
WIND_UP_SECONDS = 1.5
_SUBMIT_REMEDY = (
    'If jobs may not submit jobs at this site, use head="here", which runs the head on the login '
    "host."
)


class GroupJobs:
    def __init__(
        self, own: Launch, wake: Callable[[], None], crash: Callable[[BaseException], None]
    ) -> None:
        self._own, self._record = own, own.record
        self._wake, self._crash = wake, crash
        self._threads = ThreadPoolExecutor(16, "mpicluster")
        self._routines: set[asyncio.Task[Any]] = set()
        self._cancel_after: dict[int, float] = {}
        self.submitting: dict[int, asyncio.Task[Any]] = {}
        self.groups: dict[int, GroupState] = {}
        self.is_closed = False
        self._detours: dict[str, str] = {}
        detours.follow(self._detours)
        if own.pool is not None:
            self.groups[own.number] = GroupState(own, own.rung)

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def spawn(self, routine: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        """A chore that fails ends the cluster: unsupervised, it might never end."""

        def done(task: "asyncio.Task[Any]") -> None:
            self._routines.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crash(error)

        task = asyncio.ensure_future(routine)
        self._routines.add(task)
        task.add_done_callback(done)
        return task

    def group_of(self, worker: WorkerState) -> GroupState | None:
        """None for a worker that the user attached."""
        parts = str(worker.name).rsplit("-", 3)
        group = self.groups.get(int(parts[1])) if len(parts) == 4 and parts[1].isdigit() else None
        return group if group and group.launch.pool == parts[0] else None

    def submit(self, pool: str, rung: int, nodes: int) -> GroupState:
        request = self._record.request
        number = len(self.groups) + (self._own.pool is None)
        job = scripts.job_for(request, request.pools[pool], rung, nodes)
        if request.head == "here" and not any(group.is_up for group in self.groups.values()):
            job = job._replace(after=request.after)  # the head itself could not wait for them
        launch = submission.plan(self._record, number, pool, rung, job, request.system)
        group = self.groups[number] = GroupState(launch, rung)
        self.submitting[number] = self.spawn(self._submit(group))
        return group

    async def _submit(self, group: GroupState) -> None:
        refusal = await self.in_thread(self._submit_now, group)
        if refusal:
            group.view = JobView(group.launch, JobState.ENDED, refusal)
        del self.submitting[group.number]
        self._wake()

    def _submit_now(self, group: GroupState) -> Verdict | None:
        launch = group.launch
        try:
            try:
                fitted = launch.system.fit([launch.job])[0]
                launch = group.launch = submission.plan(
                    self._record,
                    launch.number,
                    launch.pool,
                    launch.rung,
                    fitted,
                    launch.system.name,
                )
            finally:
                submission.store(launch)
            files.replace(launch.script, scripts.render(launch))
            if self.is_closed or group.released_at or self._record.stop_order():
                verdict = Verdict(Cause.STOPPED, "was no longer wanted")
            else:
                submission.submit(launch)
                return None
        except Unanswered:
            return None  # it is declared as not accepted, and is watched until it is surely gone
        except (InvalidRequest, OSError) as error:
            summary = f"could not be submitted from {self._own}: {str(error).splitlines()[-1]}"
            remedy = "" if self._record.request.head == "here" else _SUBMIT_REMEDY
            verdict = Verdict(Cause.REFUSED, summary.rstrip("."), (), remedy)
        launch.conclude(verdict)
        return verdict

    async def serve_rank(self, comm: Comm, hello: Hello) -> None:
        """For as long as the rank lives."""
        group = self.groups[hello.group]
        self._detours.update([hello.detour] if hello.detour else [])
        rank = Rank(comm, hello.host, hello.cpus, hello.memory, hello.workers)
        group.ranks[hello.rank] = rank
        if hello.rank == 0:  # on the node whose clock stamped the job's start
            group.deadline = time.monotonic() + hello.time_left
        try:
            if group.released_at or self.is_closed:
                await comm.write(records.plain(ExitRank(0)))
            self._wake()
            while True:
                message: FromRank = records.check(await comm.read(), FromRank, "A rank's message")
                group.receive(rank, message)
                if not isinstance(message, NodeUsage):
                    self._wake()
        except CommClosedError:
            comm.abort()
        if not (group.released_at or group.silent_since or self.is_closed):
            logger.error(f"{group.launch} has lost its rank on {rank.host}")
            group.silent_since = time.monotonic()
            await group.send(ExitRank(1))  # not every launcher ends the others
        self._wake()

    async def release(self, group: GroupState, outcome: Verdict) -> None:
        group.released_at = time.monotonic()
        if group.number in self.submitting:
            await asyncio.wait([self.submitting[group.number]])
        await self.in_thread(group.launch.declare, outcome)
        await group.send(ExitRank(0))

    async def release_all(self) -> None:
        outcome = Verdict(Cause.STOPPED, "ended with its head")
        groups = [group for group in self.groups.values() if not group.has_ended]
        orders = [
            g.send(ExitRank(0)) if g.launch.holds_head else self.release(g, outcome) for g in groups
        ]
        await asyncio.wait([asyncio.ensure_future(asyncio.gather(*orders))], timeout=LEAVE_SECONDS)
        deadline = time.monotonic() + WIND_UP_SECONDS
        comms = [rank.comm for group in groups for rank in group.ranks.values()]
        while time.monotonic() < deadline and not all(comm.closed() for comm in comms):
            await asyncio.sleep(0.02)

    async def watch(self) -> None:
        while True:
            groups = [
                group
                for group in self.groups.values()
                if not (
                    group.has_ended or group.launch.holds_head or group.number in self.submitting
                )
            ]
            if groups:
                views = await self.in_thread(self._observe, groups)
                for group, view in zip(groups, views, strict=True):
                    group.view = view
                    if group.has_ended:
                        group.ended_at = time.time()
                        self._wake()
            is_changing = any(group.silent_since or group.released_at for group in groups)
            await asyncio.sleep(0.2 if is_changing else 1)

    def _observe(self, groups: list[GroupState]) -> list[JobView]:
        launches = [group.launch for group in groups]
        doubted = [(g.launch.token, "quiet") for g in groups if g.silent_since or g.released_at]
        trusted = {g.launch.token for g in groups if g.phase in (Phase.STARTING, Phase.RUNNING)}
        views = looking.observe(launches, trusted=trusted, doubted=doubted, longest=60)
        views = acting.settle(views)
        for group, view in zip(groups, views, strict=True):
            self._cancel_if_overdue(group, view)
        return views

    def _cancel_if_overdue(self, group: GroupState, view: JobView) -> None:
        since, now = group.released_at or group.silent_since, time.monotonic()
        if since is None or view.state is JobState.ENDED:
            return
        patience = 0 if view.state is JobState.QUEUED else LEAVE_SECONDS
        if now >= self._cancel_after.get(group.number, since + patience):
            self._cancel_after[group.number] = now + LEAVE_SECONDS
            lost = Verdict(Cause.NODE_FAILURE, "lost a node, and had to be cancelled")
            unwanted = Verdict(Cause.STOPPED, "was no longer wanted")
            try:
                acting.cancel(view, unwanted if group.released_at else lost)
            except ClusterError as error:
                logger.warning(f"{group.launch} could not be cancelled yet: {error}")
