"""Owns all that must outlive the user's process: retries, size, and the end."""

import asyncio
import math
import os
import time
from collections import Counter
from contextlib import suppress

from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from .. import __version__
from ..base import files, records
from ..base.notices import logger, warn_once
from ..base.records import Fields
from ..base.states import Cause, Verdict
from ..engine import handover, scheduling, task_specs
from ..errors import ClusterError, ClusterFailed
from ..jobs import job_extra
from ..jobs import outcome as outcomes
from ..jobs.faults import declare_fault
from ..net import messages, network
from ..net.messages import AskUnheard, Delivery, FromDriver, Hello, Reply, StoreEvents
from ..net.reservation_messages import OPERATION
from ..store.formats import (
    Endpoint,
    HeadReport,
    Order,
    ScriptOrder,
    SizeOrder,
    StopOrder,
    TaskReport,
    order_kind,
)
from ..store.record import SCHEDULER_FILE, Launch, lease_period
from ..store.task_log import Unexplained
from . import lifetime
from .ending import Ending
from .groups import policy
from .groups.background import until_set
from .groups.group_jobs import GroupJobs
from .placer import Placer
from .pools.demand import nodes_for
from .pools.pool import Context, Pool
from .pools.stalls import StallWatch
from .report.reporter import Reporter
from .room.reservations import Reservations
from .tasks import announcements
from .tasks.blocked import BlockedTasks
from .tasks.checkpoint_watch import CheckpointWatch
from .tasks.history import TaskHistory
from .tasks.kept_futures import KeptFutures
from .tasks.long_tasks import LongTasks, running_for
from .tasks.needs_table import NeedsTable
from .tasks.task_watch import TaskWatch
from .tasks.unheard import UnheardFailures
from .work import Work
from .workers import Workers

STEP_SECONDS = 0.25
#: The supervisor takes at most about one part in so many of the scheduler's time.
SHARE_OF_LOOP = 20
PAUSE_SECONDS = 15.0
#: Of the tasks that the head's walltime cuts short, so many are named.
NAMED_CUT_SHORT = 3


class Supervisor:
    def __init__(self, scheduler: Scheduler, launch: Launch) -> None:
        self._scheduler, self._launch, self._record = scheduler, launch, launch.record
        self._request = request = launch.record.request
        self._woken = asyncio.Event()
        self.group_jobs = GroupJobs(
            launch, wake=self._woken.set, announce=self._announce, crash=self._crash
        )
        self.reporter = Reporter(scheduler, self._record, self.group_jobs, self._describe)
        self.ending = Ending(scheduler, request)
        self.pools: dict[str, Pool] = {}
        self.checkpoints = CheckpointWatch(self._announce)
        table = NeedsTable()
        self.placer = Placer(scheduler, table, self.pools)
        long_tasks = LongTasks(scheduler, table, self._announce)
        self.reservations = self.placer.reservations = Reservations(
            scheduler,
            pools=self.pools,
            table=table,
            long_tasks=long_tasks,
            allowed=self.placer.allowed,
            announce=self._announce,
            on_fault=self.reporter.fault,
        )
        self.history = TaskHistory(scheduler, launch, self.group_jobs)
        self.history.on_limit_passed = self._note_cut_short
        self.workers = workers = Workers(
            scheduler,
            group_jobs=self.group_jobs,
            pools=self.pools,
            reservations=self.reservations,
            long_tasks=long_tasks,
            history=self.history,
            wake=self._woken.set,
        )
        self.tasks = TaskWatch(
            scheduler,
            table,
            self.history,
            request.pools,
            on_workers=workers.update,
            on_fault=self.reporter.fault,
        )
        context = Context(
            scheduler=scheduler,
            group_jobs=self.group_jobs,
            announce=self.reporter.announce,
            recipients=workers.recipients,
            long_tasks=long_tasks,
            table=table,
        )
        self.pools |= {name: Pool(name, group, context) for name, group in request.pools.items()}
        self.unheard = UnheardFailures(scheduler)
        self.kept = KeptFutures(scheduler, request.grace, self._announce)
        self._blocked = BlockedTasks(scheduler, table, self.pools, self.reservations.pools_for)
        watchers = self.reservations, long_tasks, self.unheard, self._blocked
        self.tasks.hooks += [watcher.transition for watcher in watchers]
        self.tasks.on_graph += [self._note_new_work, self.kept.note_change]
        self.tasks.on_restart.append(self._blocked.clear)
        if any(rung.tasks_max for pool in request.pools.values() for rung in pool.ladder):
            self.tasks.hooks.append(workers.count_assignment)
        self._stalls = StallWatch(scheduler, self.pools, self._announce)
        self._stepped_at = time.monotonic()
        #: Calls of `scatter` that are under way, which need a worker as a task does.
        self.scatters = 0
        #: The exit status of the head's process.
        self.status = 0
        self._endpoints: list[Endpoint] = []
        self._is_ready, self._warn_after = False, 0.0
        self._next_end: lifetime.End | None = None
        self._stamps: dict[str, str] = {}
        self._seen_stamps: set[str] = set()
        self._last_tasks: TaskReport | None = None
        self._cut_short: dict[Key, float] = {}
        self._cut_short_calls: dict[str, str] = {}
        self._failed_lines: set[str] = set()
        self._winding_up: asyncio.Future[None] | None = None

    async def start(self, endpoints: list[Endpoint]) -> None:
        self._endpoints = endpoints
        self._scheduler.add_plugin(self.tasks)
        self._scheduler.add_plugin(self.checkpoints)
        self.checkpoints.listen(self._scheduler)
        scheduling.listen(
            self._scheduler,
            calls={
                "mpicluster_rank": self._serve_rank,
                OPERATION: self.reservations.answer,
                messages.KEPT_KEYS: self.kept.keys,
                messages.PROGRAM_KILLED: self.workers.hear_program_killed,
            },
            streams={
                "mpicluster-hold": self.ending.hold,
                messages.TOO_LONG: self.workers.hand_back,
                OPERATION: self.reservations.hear_used,
                messages.TASK_NOTE: self.history.hear,
                messages.TAKE_KEPT: self.kept.take,
                messages.GREETING: self.unheard.greet,
                messages.FETCHED: self.unheard.hear_fetched,
                messages.UNHANDLED: self.unheard.hear_unhandled,
            },
        )
        # A login host is more likely to share the ordinary network than the fabric.
        ordinary = min(endpoints, key=lambda endpoint: network.is_fabric(endpoint.interface))
        identity = {"type": "Scheduler", "id": self._scheduler.id, "address": ordinary.address}
        path = self._record.workdir / SCHEDULER_FILE
        await self.group_jobs.in_thread(files.replace, path, records.to_json(identity))
        await self.group_jobs.in_thread(str, self._launch)  # which reads its id once and for all
        await self._read_orders()
        if self._launch.pool is None:
            await self._name_failed_lines(self._launch)
            await self.reporter.write()  # before any group looks for the address
            await self.group_jobs.in_thread(self._launch.mark_up)
        for routine in (
            self._keep_stepping,
            self._keep_reading,
            self.group_jobs.watch,
            self.reporter.keep_writing,
            self.history.keep_storing,
        ):
            self.group_jobs.spawn(routine())

    def _announce(self, text: str) -> None:
        self.reporter.announce(text)

    def _note_new_work(self) -> None:
        for pool in self.pools.values():
            pool.has_new_work = True

    def note_leaving(self, worker: WorkerState) -> None:
        self.workers.note_leaving(worker)
        for task in worker.processing:
            self._note_cut_short(task)

    def _note_cut_short(self, task: TaskState) -> None:
        if self.ending.is_draining:  # in which it does not start again
            self.unheard.add(task, "it was cut short during the drain")

    async def _serve_rank(self, comm: Comm, hello: Fields) -> Status:
        rank: Hello = records.check(hello, Hello, "A rank's hello")
        if rank.rank == 0:
            self.group_jobs.spawn(
                self._name_failed_lines(self.group_jobs.groups[rank.group].launch)
            )
        await self.group_jobs.serve_rank(comm, rank)
        return Status.dont_reply

    async def _name_failed_lines(self, launch: Launch) -> None:
        for line in await self.group_jobs.in_thread(job_extra.failed_lines, launch):
            if line not in self._failed_lines:  # each later group would repeat it
                self._failed_lines.add(line)
                self.reporter.announce(f"{line}; {launch} goes on without it. Log: {launch.log}")

    # Orders, from files and from calls

    async def _keep_reading(self) -> None:
        period = min(1.0, lease_period(self._request.grace or math.inf) / 2)
        while True:
            await asyncio.sleep(period)
            await self._read_orders()

    async def _read_orders(self) -> None:
        record = self._record
        try:
            orders, lease = await self.group_jobs.in_thread(
                lambda: (record.orders(), record.lease())
            )
        except (ClusterError, OSError) as error:  # the file system may come back
            warn_once(str(error))
            self.ending.restart_grace()
            return
        self.ending.saw_lease(lease)
        for name, order in orders.items():
            await self._apply_order(name, order)

    async def _apply_order(self, name: str, order: Order) -> None:
        if name == "lease":  # from a driver that cannot write the file
            self.ending.renew_lease()
            return
        if order.stamp in self._seen_stamps:
            return
        self._seen_stamps.add(order.stamp)
        if isinstance(order, StopOrder) and name == "drain":
            self.ending.stopped_by = f"{order.by}, after its running tasks"
            self.ending.is_draining = self.workers.is_stopping = True
            self.workers.halt()
        elif isinstance(order, StopOrder) and order.worker:
            if self._after_caller not in self.tasks.hooks:
                self.tasks.hooks.append(self._after_caller)
            self.workers.is_stopping = True
            await self.ending.stop_after_task(order.by, order.worker, order.thread)
        elif isinstance(order, StopOrder):
            self._end(Verdict(Cause.STOPPED, f"was stopped by {order.by}"))
        elif isinstance(order, ScriptOrder):
            self.ending.script = order
        elif name == "finish":
            self.ending.close_when_done = True
        elif isinstance(order, SizeOrder):
            self._seen_stamps.update(order.replaces)
            self.pools[name.removeprefix("size-")].resize(order)
        self._stamps[name] = order.stamp
        self._woken.set()

    async def answer(self, message: FromDriver) -> Reply:
        if isinstance(message, AskUnheard):
            return Reply(unheard=self.unheard.report())
        if isinstance(message, StoreEvents):
            await self.history.store()
        elif isinstance(message, Delivery):
            order: Order = records.check(message.wish, order_kind(message.name), "The order")
            await self._apply_order(message.name, order)
        else:
            await self.ending.flushed(message.marks)
        return Reply()

    def _after_caller(self, task: TaskState, state: str) -> None:
        if self.ending.caller_has_left(task, state):
            self.workers.halt()

    # The loop

    async def _keep_stepping(self) -> None:
        while not self._winding_up:
            self._woken.clear()
            began = time.thread_time()
            self.step(time.monotonic())
            await asyncio.sleep(min(5.0, SHARE_OF_LOOP * (time.thread_time() - began)))
            await until_set(self._woken, STEP_SECONDS)

    def notice_pause(self) -> None:
        """Excuse everybody's silence if this process has stood still, as in a suspension."""
        pause, self._stepped_at = time.monotonic() - self._stepped_at, time.monotonic()
        if pause > PAUSE_SECONDS:
            self.ending.forgive(pause)
            scheduling.mark_all_heard(self._scheduler)
            self.group_jobs.own_check_at = 0
            self._warn_after = self._stepped_at + PAUSE_SECONDS  # its limit may have moved

    def step(self, now: float) -> None:
        """Look at the whole cluster once, and act. Its cost does not grow with the tasks."""
        self.notice_pause()
        self._mark_groups_up()
        has_driver = self.ending.has_driver(now)
        self.kept.step(now, has_driver)
        awaited = self.kept.work_of_others()
        if self.ending.is_draining and self.placer.subtasks.step():
            self.workers.take_subtasks()
        if self.placer.subtasks.allowed:
            scheduling.start(self._scheduler, self.placer.subtasks.allowed)
        self.reservations.step(awaited)
        work = Work(
            self.tasks,
            self.pools,
            waiting=list(self._blocked.waiting()),
            only=awaited,
            scatters=self.scatters,
        )
        self.checkpoints.step(now, self.tasks.progress, self.reservations.running_tasks)
        if self.ending.stopped_by is None:
            self._step_pools(now, work, may_buy=has_driver or not self.kept or work.total > 0)
        for pool in self.pools.values():
            pool.watch_walltimes(now, self.group_jobs.own.deadline)
            if self.ending.is_draining:
                pool.drain(str(self.ending.stopped_by), now)
        idle_pools = all(pool.wanted == 0 and not pool.failure for pool in self.pools.values())
        if idle_pools or any(pool.staying() for pool in self.pools.values()):
            self._is_ready = True
        self._consider_ending(now, work)
        self._watch_own_walltime(now)
        self._stalls.step(now, 0 if self.ending.stopped_by else work.total + work.blocked)
        pools = [(p.is_settled, p.wanted, len(p.staying()), p.failure) for p in self.pools.values()]
        groups = [group for pool in self.pools.values() for group in pool.groups.values()]
        queue = [group.view.seen if group.view else None for group in groups if not group.ranks]
        progress = self.tasks.progress
        kept_for = [group.reason for group in groups]
        because = self._next_end.because if self._next_end else None
        gist = pools, queue, because, dict(self._stamps), self._stalls.trouble
        self.reporter.note(
            gist, (progress.done, progress.failed, progress.unfinished, kept_for, self.kept.count())
        )

    def _mark_groups_up(self) -> None:
        for pool in self.pools.values():
            for group in pool.groups.values():
                if not group.is_up and group.is_complete:
                    group.up_at = time.monotonic()
                    self.group_jobs.spawn(
                        self.group_jobs.patiently("write its files", group.launch.mark_up)
                    )
                    if group.tasks_max:
                        pool.place_retried_tasks()
                        handover.unfence(self._scheduler, group.workers.values())

    def _step_pools(self, now: float, work: Work, may_buy: bool) -> None:
        pools = self.pools.values()
        adapts = any(pool.target.minimum < pool.target.maximum for pool in pools)
        workers_wanted = self._scheduler.adaptive_target() if adapts else 0
        for pool in pools:
            own = work.of_pool(pool.name)
            demand = nodes_for(pool, pools, workers_wanted, own) if adapts else 0
            others = any(other.staying() for other in pools if other is not pool)
            pool.step(
                now,
                has_work=own.all > 0,
                demand=demand,
                head_time_left=self.group_jobs.own.deadline - now,
                recipient_elsewhere=others or self._launch.pool is not None,
                may_buy=may_buy,
            )
            self._reject_tasks(pool.name, [pool])
        if work.has_any_for_any_pool:
            self._reject_tasks(None, list(pools))

    def _reject_tasks(self, name: str | None, pools: list[Pool]) -> None:
        """Fail or cancel the tasks that none of these pools will ever run."""
        if not all(pool.is_stranded or pool.stopped_by for pool in pools):
            return
        if failure := next((pool.failure_text for pool in pools if pool.failure_text), None):
            self.tasks.fail(name, lambda task: ClusterFailed(f"Task {task} cannot run: {failure}"))
        else:
            self.tasks.cancel(name, f"Its pool was stopped by {pools[0].stopped_by}.")

    def _consider_ending(self, now: float, work: Work) -> None:
        own = self.group_jobs.groups.get(self._launch.number)
        if own and not own.is_up:
            self.ending.restart_grace()
        self._next_end = self.ending.next_end(
            now, work.total, self._is_ready, has_blocked=work.blocked > 0, has_kept=bool(self.kept)
        )
        failures = [pool.failure for pool in self.pools.values() if pool.is_stranded]
        if own and own.silent_since:
            self._end(None)  # the job's log or the batch system knows why
        elif self.ending.stop_is_due(now):
            verdict = Verdict(Cause.STOPPED, f"was stopped by {self.ending.stopped_by}")
            self._end(self._judged(verdict) if self.ending.is_draining else verdict)
        elif self._next_end and self._next_end.seconds <= 0 and not self.ending.stopped_by:
            self._end_by_itself(self._next_end.because)
        elif len(failures) == len(self.pools) and not self._is_ready:
            self._end(failures[0])

    def _watch_own_walltime(self, now: float) -> None:
        launch, left = self._launch, self.group_jobs.own.deadline - now
        if left > policy.lead_time(launch.job.walltime):
            self._cut_short = {}
            return
        running = running_for(self._scheduler.workers.values())
        if running or left > policy.last_moment(launch.job.walltime):  # then the workers go
            self._cut_short = dict(Counter(running).most_common(NAMED_CUT_SHORT))
            self._cut_short_calls = {
                str(key): task_specs.name_of_key(self._scheduler, key) for key in self._cut_short
            }
        if now > self._warn_after and left > 0:
            self._warn_after = now + left + 10  # again only if it was given more time
            has_continuation = launch.number < self._record.stored.resubmit
            is_continued = has_continuation and not self.ending.is_draining
            by_name = task_specs.by_name(self._scheduler, self._cut_short)
            self._announce(announcements.head_walltime(launch, left, is_continued, by_name))

    # The end

    def _crash(self, error: BaseException) -> None:
        declare_fault(self._launch, error)
        self._end(None)

    def _end_by_itself(self, because: str) -> None:
        for task in self._blocked.tasks():
            self.unheard.add(task, "it never started, as no job could run it")
        ending = self.ending
        if not ending.has_driver(time.monotonic()):
            self.kept.abandoned += self.kept.unfinished()
        for task in self.kept.abandoned:
            self.unheard.add(task, "its client was lost, and it had not finished in time")
        self._end(self._judged(outcomes.of_own_end(because, ending.script, ending.close_when_done)))

    def _judged(self, as_told: Verdict) -> Verdict | None:
        unheard = self.unheard.report()
        if self.ending.is_draining:  # which is to start no other task
            unheard.unfinished = 0
        return outcomes.of_run(self._launch, as_told, unheard)

    def _end(self, outcome: Verdict | None) -> None:
        if self._winding_up is None:
            self._winding_up = asyncio.ensure_future(self._wind_up(outcome))
            self._closing = asyncio.ensure_future(self._scheduler.close(reason="mpicluster"))

    async def wind_up(self, by: str) -> None:
        if self._winding_up is None:
            outcome = self._judged(Verdict(Cause.STOPPED, f"was stopped by {by}"))
            self.ending.stopped_by = self.ending.stopped_by or by
            self._winding_up = asyncio.ensure_future(self._wind_up(outcome))
        await self._winding_up

    async def _wind_up(self, outcome: Verdict | None) -> None:
        group_jobs = self.group_jobs
        group_jobs.is_closed = True
        self._last_tasks = self._task_report()  # before the workers go
        self.history.close(f"the cluster {outcome.summary}" if outcome else Unexplained.HEAD_LOST)
        self.checkpoints.tally.tell_all()
        self.status = 1 if outcome is None else 0
        if outcome:
            logger.info(f"{self._launch} {outcome.summary}")
            await group_jobs.in_thread(self._launch.declare, outcome)
        if self.ending.stopped_by:
            with suppress(OSError):
                order = StopOrder(self.ending.stopped_by, inside=not self.ending.is_draining)
                await group_jobs.in_thread(self._record.store_order, "stop", order)
        await asyncio.gather(self.history.store(), group_jobs.release_all())
        await self.reporter.write()
        with suppress(OSError):
            await group_jobs.in_thread(os.unlink, self._record.workdir / SCHEDULER_FILE)

    def _describe(self) -> HeadReport:
        scheduler, pools = self._scheduler, self.pools.values()
        groups = [group for pool in pools for group in pool.groups.values() if group.ranks]
        per_node = max((rank.workers for g in groups for rank in g.ranks.values()), default=0)
        end, unheard = self._next_end, self.unheard.report()
        workers_wanted = sum(pool.wanted * _per_node(pool, per_node) for pool in pools)
        return HeadReport(
            endpoints=self._endpoints,
            version=__version__,
            ready=self._is_ready,
            settled=self._is_ready and all(pool.is_settled for pool in pools),
            stamps=self._stamps.copy(),
            workers=len(scheduler.workers),
            workers_wanted=max(workers_wanted, len(scheduler.workers)),
            cores=scheduler.total_nthreads,
            memory=sum(worker.memory_limit for worker in scheduler.workers.values()),
            pools={pool.name: pool.report() for pool in pools},
            ends=_time_and_cause(end) if end else None,
            ends_for_grace=isinstance(end, lifetime.GraceEnd),
            failed_tasks=list(unheard.errors),
            unheard=unheard,
            kept_futures=self.kept.count(),
            trouble=self._stalls.trouble,
            tasks=self._last_tasks or self._task_report(),
        )

    def _task_report(self) -> TaskReport:
        report = self.tasks.progress.report(self._scheduler, self.reservations.running_tasks())
        report.cut_short = tuple((str(key), seconds) for key, seconds in self._cut_short.items())
        report.calls |= self._cut_short_calls
        report.checkpoints = self.checkpoints.tally.lines()
        return report


def _time_and_cause(end: lifetime.End) -> tuple[float | None, str]:
    moment = time.time() + end.seconds if end.seconds < math.inf else None
    return moment, end.because


def _per_node(pool: Pool, seen: int) -> int:
    return pool.request.known_processes or seen
