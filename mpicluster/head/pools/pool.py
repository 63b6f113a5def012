"""Runs one pool: observes its groups, asks the policy, and acts."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from ...base.states import Cause, Verdict
from ...base.timeouts import SAVE_SECONDS, SLACK_SECONDS, STOP_SECONDS
from ...engine import handover, scheduling, task_specs
from ...jobs import causes
from ...manage.stopping import stopped_by
from ...net.messages import EndPrograms, ExitRank, KillWorker
from ...net.reservation_messages import Offer
from ...request import GroupRequest
from ...store.formats import PoolReport, SizeOrder
from ..groups import policy, reasons
from ..groups.group_jobs import GroupJobs
from ..groups.group_state import GroupState, Loss
from ..groups.policy_records import (
    IDLE_SECONDS,
    Action,
    Cancel,
    Drain,
    DropResults,
    Exhaust,
    Expire,
    GiveUp,
    Group,
    History,
    Leave,
    Observed,
    Phase,
    Reserved,
    Resume,
    Retire,
    Retry,
    Submit,
    Target,
)
from ..tasks import announcements, retried_tasks
from ..tasks.announcements import FailedAttempt
from ..tasks.long_tasks import LongTasks, rung_for, running_for
from ..tasks.needs_table import NeedsTable
from .upkeep import Upkeep

#: A worker that is paused for memory so long, with nothing running, will not recover.
PAUSE_SECONDS = 60.0
#: How often a drain or a handover that is not through is tried again.
AGAIN_SECONDS = 2.0
#: Of a worker's memory, what results can fill before Dask spills them.
RESULTS_SHARE = 0.6
_OF_A_TASK = (Cause.CRASH, Cause.OUT_OF_MEMORY)
_LEAVING_SUMMARIES = {
    Leave.REPLACED: "was replaced",
    Leave.EXPIRING: "handed over before its walltime",
    Leave.SPENT: "was retired after its tasks_max",
    Leave.SURPLUS: "was retired, as it was no longer needed",
    Leave.OVERSIZED: "was retired, as its large tasks were through",
}


class Context(NamedTuple):
    scheduler: Scheduler
    group_jobs: GroupJobs
    announce: Callable[[str], None]
    #: Workers that will stay, in any pool.
    recipients: Callable[[], list[WorkerState]]
    long_tasks: LongTasks
    table: NeedsTable


class Pool:
    def __init__(self, name: str, request: GroupRequest, context: Context) -> None:
        self.name, self.request = name, request
        self._scheduler, self._group_jobs = context.scheduler, context.group_jobs
        self._announce, self._recipients = context.announce, context.recipients
        self._long, self._table = context.long_tasks, context.table
        self.target = Target(request, request.nworkers, request.nworkers)
        self.history = History()
        self.groups = {
            g.number: g for g in self._group_jobs.groups.values() if g.launch.pool == name
        }
        self.retried_tasks = retried_tasks.RetriedTasks(self._scheduler, self._table, name)
        self.wanted = request.nworkers
        self.reserved = Reserved()
        #: What a node has had for the tasks' own processes, on each rung that has run.
        self.offers: dict[int, Offer] = {}
        self._has_bought_for_drain = False
        self.stopped_by: str | None = None
        #: Why it has given up a group.
        self.failure: Verdict | None = None
        self.failure_text: str | None = None
        #: Tasks that were running when a worker ran out of memory, with no retries to be had.
        self.out_of_memory_tasks: set[Key] = set()
        #: Dask's resources that its workers have. None until the first has joined.
        self.resources: Mapping[str, float] | None = None
        #: A client has submitted tasks since the last step.
        self.has_new_work = False
        self._upkeep = Upkeep(self._announce)
        self._lost: dict[int, list[Key]] = {}
        self._paused_since: dict[str, float] = {}
        self._routines: dict[tuple[str, int], tuple[asyncio.Task[Any], float]] = {}

    def resize(self, order: SizeOrder) -> None:
        by, idle = order.stopped_by, order.idle or IDLE_SECONDS
        self.target = Target(
            self.request, order.minimum, order.maximum, stopped=by is not None, idle=idle
        )
        self.history = replace(
            self.history, ceiling=None, dormant=False, has_renewed=False, interruptions=0
        )
        self.stopped_by, self.failure, self.failure_text = by, None, None

    def staying(self) -> list[GroupState]:
        groups = [group for group in self.groups.values() if not group.released_at]
        leaving = self.groups if self.target.stopped else self.history.leaving
        return [g for g in groups if g.phase is Phase.RUNNING and g.number not in leaving]

    def on_rung(self, rung: int) -> list[GroupState]:
        """Return the groups on this rung or above; or all, if none ever will be."""
        if rung:
            able = [group for group in self.staying() if group.rung >= rung]
            if able or (self.history.ceiling is None and not self.target.stopped):
                return able
        return list(self.groups.values())

    @property
    def can_have_workers(self) -> bool:
        return self.target.maximum > 0 or any(g.launch.holds_head for g in self.groups.values())

    @property
    def is_stranded(self) -> bool:
        """It has no workers, and will get none."""
        return self.history.ceiling == 0 and not any(
            g.launch.holds_head for g in self.groups.values()
        )

    @property
    def is_settled(self) -> bool:
        complete = [group for group in self.staying() if group.is_complete]
        return sum(group.launch.nodes for group in complete) >= self.wanted and not self.failure

    def step(
        self,
        now: float,
        *,
        has_work: bool,
        demand: int,
        head_time_left: float,
        recipient_elsewhere: bool,
        may_buy: bool,
    ) -> None:
        self._lost.clear()
        present = [group for group in self.groups.values() if not group.released_at]
        asked = sum(g.launch.nodes for g in present if g.number not in self.history.leaving)
        groups = [self._observe(group, now, asked <= self.wanted) for group in present]
        expiring = [
            g for g in present if g.deadline - now < policy.lead_time(g.launch.job.walltime)
        ]
        needed = self._long.needed_rung(self.name, [g for g in expiring if not g.launch.holds_head])
        if present:
            for seconds in self.reserved.timeouts:
                needed = max(needed, rung_for(present[0], seconds))
        seen = Observed(
            groups=groups,
            has_work=has_work,
            demand=demand,
            head_time_left=head_time_left,
            reserved=self.reserved,
            needed_rung=needed,
            is_retrying=len(self.retried_tasks) > 0,
            has_new_work=self.has_new_work,
            may_buy=may_buy,
        )
        self.has_new_work = False
        self.history, actions = policy.decide(
            self.target, self.history, seen, recipient_elsewhere=recipient_elsewhere
        )
        self.wanted = policy.wanted_nodes(self.target, self.history, seen)
        submits = [action for action in actions if isinstance(action, Submit)]
        successor = None
        for submit in submits:
            successor = self._submit(submit, now)
        for action in actions:
            self._act(action, successor, now)
        for group in groups:
            if group.phase is Phase.RUNNING:
                reason = reasons.of_group(group, self.target, self.history, seen)
                self._upkeep.note(self.groups[group.number], reason, self.target, has_work)
        self.groups = {n: g for n, g in self.groups.items() if not (g.has_ended or g.released_at)}
        self.place_retried_tasks()

    def _submit(self, submit: Submit, now: float) -> GroupState:
        group = self._group_jobs.submit(self.name, submit.rung, submit.nodes)
        self.groups[group.number] = group
        if submit.is_for_size:
            group.needed_for_size_at = now
            self._group_jobs.spawn(self._announce_large_job(group))
        return group

    async def _announce_large_job(self, group: GroupState) -> None:
        usual, large = self.request.rung(self.history.rung), self.request.rung(group.rung)
        self._announce(announcements.large_job(await self._where(group, "in"), usual, large))

    def replace_for_launcher(self, group: GroupState, said: str) -> bool:
        """Whether a fresh job takes over from one that can start no more ranks."""
        if not group.has_launched or group.launch.holds_head or self.history.ceiling is not None:
            return False
        if not group.is_spent:
            group.is_spent, group.stands_in = True, False
            handover.fence(self._scheduler, group.workers.values())
            self._announce(f"{group.launch} may have run out of steps, and hands over. {said}")
        return True

    def watch_walltimes(self, now: float, head_deadline: float) -> None:
        for group in self.groups.values():
            if group.released_at or not group.is_up:
                continue
            left, lead = group.deadline - now, policy.last_moment(group.launch.job.walltime)
            may_be_renewed = self.history.ceiling is None and not group.launch.holds_head
            has_successor = may_be_renewed and policy.outlives(head_deadline - now, left)
            self._long.tell(group, head_deadline - group.deadline if has_successor else 0)
            left = min(left, head_deadline - now)
            # Results move first, as the workers are frozen while their programs save.
            is_moving = group.number in self.history.leaving and self._recipients()
            saving = min(SAVE_SECONDS, lead / 2 if is_moving else lead)
            if left < saving and not group.is_cut:
                self._group_jobs.spawn(group.send(EndPrograms(left)))
            if group.is_cut:  # until its walltime is extended
                saving = min(SAVE_SECONDS, lead) + SLACK_SECONDS
            group.is_cut = left < saving

    @property
    def can_serve_drain(self) -> bool:
        """It has, or may still get, a job for a task that has started and asks for more."""
        if not (self._has_bought_for_drain and self.reserved.widest):
            return True
        return any(not (g.has_ended or g.released_at) for g in self._wide_enough())

    def _wide_enough(self) -> list[GroupState]:
        groups, reserved = self.groups.values(), self.reserved
        return [g for g in groups if g.launch.nodes >= reserved.widest and g.rung >= reserved.rung]

    def drain(self, by: str, now: float) -> None:
        """Give back idle groups in the cluster's drain. Buy a job only for a started task."""
        awaited = self._wide_enough() if self.reserved.widest else []
        awaited = [g for g in awaited if not (g.has_ended or g.released_at or g.is_fenced)]
        if self.reserved.widest and not (awaited or self._has_bought_for_drain):
            self._has_bought_for_drain = True
            rung = max(self.history.rung, self.reserved.rung)
            awaited = [self._submit(Submit(rung, self.reserved.widest), now)]
        for group in self.groups.values():
            has_tasks = any(worker.processing for worker in group.workers.values())
            is_busy = has_tasks or group.number in self.reserved.busy or group in awaited
            is_needed = is_busy or any(worker.has_what for worker in group.workers.values())
            group.kept_for = "it runs tasks" if is_busy else "idle; it waits for the drain to end"
            if not (is_needed or group.released_at or group.launch.holds_head):
                group.released_at = now
                self._group_jobs.spawn(self._group_jobs.release(group, stopped_by(by)))

    def _observe(self, group: GroupState, now: float, all_are_wanted: bool) -> Group:
        workers = group.workers.values()
        has_ranks = group.number in self.reserved.busy  # whose task may be in another group
        has_tasks = any(worker.processing for worker in workers)
        busy = has_ranks or has_tasks or group.number in self.reserved.holding_blocks
        is_needed = (
            group.number in self.reserved.needed_for_size or group.rung <= self.reserved.rung
        )
        if group.needed_for_size_at is not None and is_needed:
            group.needed_for_size_at = now
        # A task that has seceded may be waiting for tasks that only a successor can take.
        is_through = not has_ranks and all(
            len(w.processing) == len(w.long_running) for w in workers
        )
        if not is_through or (all_are_wanted and not group.is_up):
            group.active_at = now
        if group.has_ended:  # on a lost node, nothing has closed their connections
            self._group_jobs.spawn(group.send(ExitRank(1)))
            for worker in workers:
                removal = scheduling.remove_lost_worker(self._scheduler, worker.address)
                self._group_jobs.spawn(removal)
        is_judged, cause = group.trouble(now)
        if is_judged:
            self._lost[group.number] = [key for loss in group.losses for key in loss.tasks]
            self._tell_of_memory(group, cause)
            if cause is not None and cause not in _OF_A_TASK:
                self._excuse_tasks(group, cause)
            group.losses.clear()
        group.sample(now)
        self._check_pauses(group, now)
        self.check_budget(group)
        return Group(
            number=group.number,
            nodes=group.launch.nodes,
            rung=group.rung,
            phase=group.phase,
            trouble=cause if is_judged else None,
            had_tasks=bool(self._lost.get(group.number)),
            holds_head=group.launch.holds_head,
            busy=busy or bool(group.losses),
            holds_results=any(worker.has_what for worker in workers),
            results_size=self._results_size(group),
            spent=group.is_spent and is_through and not group.losses,
            over_quota=group.is_over_quota,
            idle_for=now - group.active_at,
            time_left=group.deadline - now,
            is_late=self._long.is_late(group)
            or not all(map(group.has_time_for, self.reserved.timeouts)),
            oversized_for=now - (group.needed_for_size_at or now),
        )

    def _excuse_tasks(self, group: GroupState, cause: Cause) -> None:
        """Take back the deaths that Dask has counted against them, as the job was at fault."""
        for loss in group.losses:
            for task in filter(None, map(self._scheduler.tasks.get, loss.charged)):
                scheduling.count_deaths(task, -1)
            if cause is Cause.WALLTIME:  # which came sooner than we knew
                self._long.cut_short(group, loss.running)

    def _results_size(self, group: GroupState) -> float:
        workers = group.workers.values()
        per_node = sum(worker.memory_limit for worker in workers) / group.launch.nodes
        first, own = self.request.rung(0).memory, group.launch.job.memory
        if first and own:
            per_node *= first / own
        return sum(w.nbytes for w in workers) / (RESULTS_SHARE * per_node) if per_node else 0

    def _name(self, key: Key) -> str:
        return task_specs.name_of_key(self._scheduler, key)

    def _tell_of_memory(self, group: GroupState, cause: Cause | None) -> None:
        """Announce that a worker ran out of memory, unless a retry will say so."""
        if cause is Cause.OUT_OF_MEMORY and group.losses and not self.request.max_retries:
            loss = group.losses[0]
            self.out_of_memory_tasks.update(self._lost[group.number])
            tasks = filter(None, map(self._scheduler.tasks.get, loss.tasks))
            names = [task_specs.name(task) for task in retried_tasks.in_workers_memory(tasks)]
            self._announce(announcements.worker_out_of_memory(group.launch, loss.limit, names))

    def _check_pauses(self, group: GroupState, now: float) -> None:
        for address, worker in group.workers.items():
            if worker.status is not Status.paused or worker.executing:
                self._paused_since.pop(address, None)
            elif now - self._paused_since.setdefault(address, now) > PAUSE_SECONDS:
                self._paused_since[address] = float("inf")
                if self.request.max_retries:
                    group.killed_for_memory.add(address)
                    self._group_jobs.spawn(group.send(KillWorker(address)))
                else:
                    words = announcements.worker_out_of_memory(
                        group.launch, group.memory_of_workers(worker), []
                    )
                    self._announce(f"{words} It is paused, and takes no tasks.")

    def retry_for_memory(self, group: GroupState, worker: str, task: TaskState) -> bool:
        """Retry a task as if its worker had run out of memory. False if there are no retries."""
        if not self.request.max_retries:
            return False
        group.killed_for_memory.add(worker)
        limit = group.launch.job.memory or 0
        group.losses.append(
            Loss(worker, at=time.monotonic(), limit=limit, tasks=[task.key], charged=[], running={})
        )
        self.retried_tasks.add(task)
        return True

    def check_budget(self, group: GroupState) -> None:
        """Fence a group past its `tasks_max`. Retried tasks go first, or rungs could cycle."""
        limit = group.tasks_max
        if limit and group.assigned >= limit and not group.is_spent:
            is_needed = group.rung >= self.history.rung > 0 and self.retried_tasks.are_waiting()
            if not is_needed:
                group.is_spent = True
                handover.fence(self._scheduler, group.workers.values())

    def place_retried_tasks(self) -> None:
        rung = self.history.rung
        if any(group.losses or group.phase is Phase.SILENT for group in self.groups.values()):
            return  # they are held until the cause is known
        is_reachable = self.history.ceiling is None or any(g.rung >= rung for g in self.staying())
        if rung == 0 or not is_reachable or self.target.stopped:
            self.retried_tasks.release(0)
        else:
            self.retried_tasks.release(rung, one_at_a_time=rung >= self.request.max_retries)

    def _act(self, action: Action, successor: GroupState | None, now: float) -> None:
        if isinstance(action, Submit):
            return
        group = self.groups[action.group]
        match action:
            case Retry(cause=cause, rung=rung, in_place=in_place):
                failed = self._note_failed_attempt(group, cause, rung if in_place else None)
                self._group_jobs.spawn(self._announce_retry(failed, rung, in_place, successor))
            case Expire():
                self._group_jobs.spawn(self._announce_expiry(group, successor))
            case Exhaust(cause=cause, in_place=in_place):
                self._exhaust(
                    group, self._note_failed_attempt(group, cause, 0 if in_place else None)
                )
            case GiveUp(cause=cause):
                self._give_up(group, cause)
            case Drain():
                group.is_draining = True
                handover.fence(self._scheduler, group.workers.values())
                self._again(
                    "drain",
                    group,
                    now,
                    lambda: handover.drain(self._scheduler, group.workers.values()),
                )
            case Resume():
                group.stands_in, group.is_spent, group.is_draining = True, False, False
                group.active_at = now
                handover.resume(self._scheduler, group.workers.values())
            case Retire(force=force, into=into):
                heirs = [self.groups[number] for number in into]
                self._again("retire", group, now, lambda: self._retire(group, force, heirs))
            case DropResults():
                self._drop_results(group)
            case Cancel():
                group.released_at = now
                self._group_jobs.spawn(
                    self._group_jobs.release(group, self._leaving_outcome(group))
                )

    def _again(self, what: str, group: GroupState, now: float, routine: Callable[[], Any]) -> None:
        task, began = self._routines.get((what, group.number), (None, 0.0))
        if task is None or (task.done() and now - began > AGAIN_SECONDS):
            self._routines[what, group.number] = self._group_jobs.spawn(routine()), now

    def _note_failed_attempt(
        self, group: GroupState, cause: Cause, new_rung: int | None
    ) -> FailedAttempt:
        failed = FailedAttempt(str(group.launch), cause, self.request.rung(group.rung))
        if cause in _OF_A_TASK:
            for key in self._lost.get(group.number, []):
                if key in self.retried_tasks and key in self._scheduler.tasks:
                    self._table.entry(self._scheduler.tasks[key]).attempts.append(failed)
        if new_rung is None:
            group.cause = cause
        else:
            group.rung, group.assigned, group.is_spent = new_rung, 0, False
            self._group_jobs.spawn(self._reopen(group))
        return failed

    async def _reopen(self, group: GroupState) -> None:
        """Give the group tasks again; after this step, so that retried tasks go first."""
        if not group.is_fenced:
            handover.unfence(self._scheduler, group.workers.values())

    async def _where(self, successor: GroupState | None, preposition: str) -> str:
        if successor is None:
            return "when needed"
        if submitting := self._group_jobs.submitting.get(successor.number):
            await asyncio.wait([submitting], timeout=10)
        is_submitted = successor.launch.plan.job_id
        return f"{preposition} {successor.launch}" if is_submitted else "in a new job"

    async def _announce_retry(
        self, failed: FailedAttempt, rung: int, in_place: bool, successor: GroupState | None
    ) -> None:
        how = "in place" if in_place else await self._where(successor, "as")
        attempts = self.request.max_retries + 1
        self._announce(
            announcements.retry(
                failed, how, resources=self.request.rung(rung), attempt=rung + 1, attempts=attempts
            )
        )

    async def _announce_expiry(self, group: GroupState, successor: GroupState | None) -> None:
        resources = self.request.rung(self.history.rung)
        outlasting = task_specs.by_name(self._scheduler, self._long.outlasting(group))
        is_idle, how = self.history.dormant, await self._where(successor, "in")
        if not is_idle:
            self._announce(announcements.handover(group.launch, how, resources, outlasting))
        elif successor:
            self._announce(announcements.renewal(group.launch, how, successor.launch))

    def _exhaust(self, group: GroupState, failed: FailedAttempt) -> None:
        """No larger job would help a task that fills the largest. One that crashes gets all its
        attempts, though others may have used up the pool's."""
        attempts, lost = self._table.attempts, self._lost.get(group.number, [])
        is_final = failed.cause is Cause.OUT_OF_MEMORY or self.history.ceiling == 0
        least = 1 if is_final else self.request.max_retries + 1
        blamed = [key for key in self.retried_tasks.blame(lost) if len(attempts(key)) >= least]
        for key in blamed:
            error = announcements.exhausted(self._name(key), attempts(key))
            self.retried_tasks.fail_when_ready(key, error)
        names = ", ".join(map(self._name, blamed[:5])) + (", ..." if len(blamed) > 5 else "")
        outcome = f"no attempt is left for {names}" if blamed else "starting over to find the task"
        self._announce(f"{failed}; {outcome}")

    def _give_up(self, group: GroupState, cause: Cause) -> None:
        verdict = group.view.verdict if group.view else None
        if verdict is None or not verdict.cause.is_failure:
            verdict = Verdict(cause, f"kept losing its workers ({cause}), with no task running")
            group.cause = cause
        self.failure = verdict._replace(summary=f"ended, as {group.launch} {verdict.summary}")
        self.failure_text = causes.explain(group.launch, verdict)
        self._announce(f"{self.failure_text}\nIt is not retried.")

    def _drop_results(self, group: GroupState) -> None:
        held = {task for worker in group.workers.values() for task in worker.has_what}
        why = announcements.results_dropped(group.launch, len(held))
        scheduling.cancel_futures(self._scheduler, held, "results-dropped", why)
        if group.told_of != why:
            group.told_of = why
            self._announce(why)

    def _leaving_outcome(self, group: GroupState) -> Verdict:
        if self.stopped_by:
            return stopped_by(self.stopped_by)
        why = self.history.leaving.get(group.number, Leave.SURPLUS)
        return Verdict(Cause.FINISHED, _LEAVING_SUMMARIES[why])

    async def _retire(self, group: GroupState, force: bool, heirs: Sequence[GroupState]) -> None:
        def recipients() -> list[WorkerState]:
            return self._recipients() + [w for heir in heirs for w in heir.workers.values()]

        scheduler, outcome = self._scheduler, self._leaving_outcome(group)
        group.is_draining = True
        handover.fence(scheduler, group.workers.values())
        is_moved = await handover.move_results(scheduler, group.workers.values(), recipients)
        workers = list(group.workers.values())
        if not force and (not is_moved or any(worker.processing for worker in workers)):
            return
        if not is_moved and not self.stopped_by:
            self._announce(
                f"{group.launch} had nowhere to move its results; they will be recomputed"
            )
        group.released_at = now = time.monotonic()
        seconds = STOP_SECONDS
        if group.deadline - now < policy.last_moment(group.launch.job.walltime):
            self._long.cut_short(group, running_for(workers))
            seconds = max(seconds, min(SAVE_SECONDS, group.deadline - now))
        if self.request.max_retries:
            for worker in workers:
                self.retried_tasks.add_lost_results(worker)
        is_busy = any(worker.processing for worker in workers)
        releasing = self._group_jobs.spawn(self._group_jobs.release(group, outcome, seconds))
        # A task must not start again while its program is still saving its state.
        while is_busy and group.workers and time.monotonic() < now + seconds + SLACK_SECONDS:
            await asyncio.sleep(0.1)
        for worker in workers:
            await scheduling.remove_retired_worker(scheduler, worker.address)
        await releasing

    def report(self) -> PoolReport:
        running = [group for group in self.groups.values() if group.phase is Phase.RUNNING]
        return PoolReport(
            minimum=self.target.minimum,
            maximum=self.target.maximum,
            nodes=sum(group.launch.nodes for group in running),
            nodes_wanted=self.wanted,
            workers=sum(len(group.workers) for group in self.groups.values()),
            retries=self.history.rung,
            failure=self.failure_text,
        )
