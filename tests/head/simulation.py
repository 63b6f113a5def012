"""One pool over time: a batch system, tasks and faults around the real policy.

It observes and acts as head/pools.py does, and checks the invariants after every decision.
"""

import math
from dataclasses import dataclass, field, replace

from mpicluster.base.states import Cause
from mpicluster.head.groups import policy, reasons
from mpicluster.head.groups.policy_records import (
    Cancel,
    Drain,
    DropResults,
    Exhaust,
    Group,
    History,
    Leave,
    Observed,
    Phase,
    Resume,
    Retire,
    Retry,
    Submit,
    Target,
)
from mpicluster.request import GroupRequest

TICK = 10
#: Far beyond what any scenario needs, even if it loses its results several times.
HORIZON = 60_000


@dataclass(frozen=True)
class Work:
    memory: int = 1
    seconds: int = TICK
    #: How many of its runs kill their worker.
    crashes: int = 0
    arrives: int = 0
    #: It secedes, and waits for all the ordinary tasks.
    is_parent: bool = False


@dataclass(frozen=True)
class Scenario:
    request: GroupRequest
    work: tuple[Work, ...] = ()
    size: tuple[int, int] = (1, 1)
    #: Each is a time, a method of World, and its argument.
    events: tuple[tuple[int, str, object], ...] = ()
    #: Nodes at the site, and the wait in its queue for the first rung and for the others.
    capacity: int = 100
    waits: tuple[int, int] = (TICK, TICK)
    #: The client keeps its futures, so a result that is lost is computed again.
    keeps_results: bool = False
    #: Who notices too much memory: the batch system ends the job, a Nanny only the worker.
    system_kills: bool = False
    shares_head: bool = False


@dataclass(eq=False)
class Task:
    work: Work
    state: str = "waiting"
    job: "Job | None" = None
    ends: float = 0
    runs: int = 0
    is_retried: bool = False
    #: If its result is lost, it waits for the larger rung again.
    was_retried: bool = False


@dataclass(eq=False)
class Job:
    number: int
    nodes: int
    rung: int
    eligible: float
    active_at: float
    holds_head: bool = False
    phase: Phase = Phase.QUEUED
    deadline: float = math.inf
    trouble: Cause | None = None
    lost: list[Task] = field(default_factory=list)
    guilty: list[Task] = field(default_factory=list)
    #: What becomes of it instead of starting.
    fate: Cause | None = None
    #: The head learns of its end, or of its id, only then.
    known_at: float = 0
    assigned: int = 0
    is_spent: bool = False
    is_draining: bool = False
    stands_in: bool = False
    #: It was let go, and leaves the site then.
    gone_at: float | None = None


class World:
    def __init__(self, scenario):
        self.scenario, self.request = scenario, scenario.request
        self.target = Target(self.request, *scenario.size)
        self.history = History()
        self.tasks = [Task(work) for work in scenario.work]
        self.now = self.silent_until = self.wanted_at = 0
        self.submitted, self.jobs, self.actions, self.fates = [], [], [], []
        if scenario.shares_head:
            self.submit(0, max(1, self.target.minimum)).holds_head = True

    # Faults and orders

    def end_job(self, cause_and_index):
        cause, index = cause_and_index
        started = cause is not Cause.CANCELLED
        jobs = [j for j in self.ours() if j.phase is Phase.RUNNING or not started]
        if jobs := [job for job in jobs if not job.holds_head and job.phase is not Phase.ENDED]:
            self.end(jobs[index % len(jobs)], cause)

    def end_all_jobs(self, cause):
        for job in self.ours():
            if job.phase is Phase.RUNNING and not job.holds_head:
                self.end(job, cause)

    def spoil_submissions(self, fates):
        """None is a submission that times out, but takes effect."""
        self.fates += fates

    def lose_replies(self, seconds):
        """Ends are not reported, and cancels and handovers have no effect, for so long."""
        self.silent_until = self.now + seconds

    def resize(self, size):
        if not self.target.stopped:
            self.target = Target(self.request, *size)
            self.history = replace(
                self.history, ceiling=None, dormant=False, has_renewed=False, interruptions=0
            )

    def stop(self, _):
        self.target = replace(self.target, stopped=True)

    # The batch system

    def ours(self):
        return [job for job in self.jobs if job.gone_at is None]

    def submit(self, rung, nodes):
        wait = self.scenario.waits[rung > 0]
        job = Job(len(self.submitted), nodes, rung, self.now + wait, self.now)
        if self.fates:
            job.fate, job.known_at = self.fates.pop(0), self.now + 6 * TICK
        self.submitted.append((rung, nodes))
        self.jobs.append(job)
        return job

    def run_queue(self):
        self.jobs = [job for job in self.jobs if job.gone_at is None or job.gone_at > self.now]
        started = [job for job in self.jobs if job.phase in (Phase.STARTING, Phase.RUNNING)]
        free = self.scenario.capacity - sum(job.nodes for job in started)
        for job in self.ours():
            if job.phase is Phase.STARTING:
                job.phase = Phase.RUNNING
            elif job.phase is Phase.RUNNING and self.now >= job.deadline:
                self.end(job, Cause.WALLTIME)
            elif job.phase is Phase.QUEUED and job.fate:
                self.end(job, job.fate)
            elif job.phase is Phase.QUEUED and self.now >= job.eligible and job.nodes <= free:
                free -= job.nodes
                job.phase = Phase.STARTING
                if not job.holds_head:  # its end would be the end of all, policy included
                    job.deadline = self.now + self.request.rung(job.rung).walltime

    def end(self, job, cause):
        job.phase, job.trouble = Phase.ENDED, cause
        job.known_at = max(job.known_at, self.silent_until)
        job.lost += self.empty(job)

    def release(self, job):
        self.empty(job)
        job.gone_at = max(self.now + TICK, self.silent_until)

    def empty(self, job):
        running = self.on(job, "running")
        for task in running:
            self.interrupt(task)
        for task in self.on(job, "held"):
            task.state, task.job, task.is_retried = "waiting", None, task.was_retried
        return running

    # Dask

    def on(self, job, state):
        return [task for task in self.tasks if task.job is job and task.state == state]

    def unfinished(self):
        arrived = [task for task in self.tasks if task.work.arrives <= self.now]
        return [task for task in arrived if task.state in ("waiting", "running")]

    def staying(self):
        running = [job for job in self.ours() if job.phase is Phase.RUNNING]
        return [job for job in running if job.number not in self.history.leaving]

    def interrupt(self, task):
        task.state, task.job = "waiting", None
        task.is_retried = task.was_retried = self.request.max_retries > 0

    def kill_worker(self, task, cause):
        job = task.job
        self.interrupt(task)
        job.lost.append(task)
        job.guilty.append(task)
        job.trouble = cause
        if cause is Cause.OUT_OF_MEMORY and self.scenario.system_kills and not job.holds_head:
            self.end(job, cause)
        if not self.request.max_retries and task.runs > 3:  # Dask's allowed-failures
            task.state = "failed"

    def run_tasks(self):
        for task in self.tasks:
            if task.state != "running":
                continue
            if task.work.memory > self.request.rung(task.job.rung).memory:
                self.kill_worker(task, Cause.OUT_OF_MEMORY)
            elif task.runs <= task.work.crashes:
                self.kill_worker(task, Cause.CRASH)
            elif self.now >= task.ends and not (task.work.is_parent and self.has_children()):
                task.state = "held" if self.scenario.keeps_results else "done"
                task.is_retried = False

    def has_children(self):
        return any(not task.work.is_parent for task in self.unfinished())

    def places_for_retried(self):
        if any(job.trouble for job in self.ours()):
            return []
        able = [job for job in self.staying() if job.rung >= self.history.rung]
        if self.history.rung and (able or self.history.ceiling is None):
            return able
        for task in self.tasks:
            task.is_retried = False
        return []

    def assign_tasks(self):
        able = self.places_for_retried()
        waiting = [task for task in self.unfinished() if task.state == "waiting"]
        waiting.sort(key=lambda task: (not task.is_retried, not task.work.is_parent))
        for job in self.ours():
            self.check_budget(job)
            for task in waiting:
                used = sum(not other.work.is_parent for other in self.on(job, "running"))
                is_open = job.phase is Phase.RUNNING and not (job.is_spent or job.is_draining)
                if not is_open or used >= job.nodes:
                    break
                if task.state == "waiting" and (job in able or not task.is_retried):
                    task.state, task.job, task.ends = "running", job, self.now + task.work.seconds
                    task.runs, job.assigned = task.runs + 1, job.assigned + 1
                    self.check_budget(job)

    def check_budget(self, job):
        limit = self.request.rung(job.rung).tasks_max
        if limit and job.assigned >= limit and not (job.holds_head or job.stands_in):
            are_waiting = any(task.is_retried and task.state == "waiting" for task in self.tasks)
            job.is_spent |= not (job.rung >= self.history.rung > 0 and are_waiting)

    # The supervisor

    def observe(self, job):
        running = self.on(job, "running")
        is_through = all(task.work.is_parent for task in running)
        if job.lost or not is_through:
            job.active_at = self.now
        elif job.phase is not Phase.RUNNING:
            job.active_at = max(job.active_at, self.wanted_at)
        phase, is_known = job.phase, self.now >= job.known_at
        if phase is Phase.ENDED and not is_known:
            phase = Phase.QUEUED if job.deadline == math.inf else Phase.SILENT
        is_judged = is_known or job.phase is not Phase.ENDED
        return Group(
            job.number,
            job.nodes,
            job.rung,
            phase,
            trouble=job.trouble if is_judged else None,
            had_tasks=is_judged and bool(job.lost),
            holds_head=job.holds_head,
            busy=bool(running),
            holds_results=bool(self.on(job, "held")),
            spent=job.is_spent and is_through,
            idle_for=self.now - job.active_at,
            time_left=job.deadline - self.now,
        )

    def supervise(self):
        work = len(self.unfinished())
        demand = work or int(any(self.on(job, "held") for job in self.staying()))
        groups = [self.observe(job) for job in self.ours()]
        is_new = any(self.now - TICK < task.work.arrives <= self.now for task in self.tasks)
        seen = Observed(groups, work > 0, demand, has_new_work=is_new)
        self.history, actions = policy.decide(self.target, self.history, seen)
        check_decision(self.target, self.history, seen, actions)
        self.actions += [(self.now, action) for action in actions]
        by_number = {job.number: job for job in self.jobs}
        for action in actions:
            self.act(action, by_number.get(getattr(action, "group", None)))
        for group in groups:
            job = by_number[group.number]
            if group.trouble:
                job.trouble, job.lost, job.guilty = None, [], []
            if group.phase is Phase.ENDED:
                self.jobs.remove(job)
        asked = sum(job.nodes for job in self.ours() if job.number not in self.history.leaving)
        if asked <= policy.wanted_nodes(self.target, self.history, seen):
            self.wanted_at = self.now + TICK
        is_stranded = self.history.ceiling == 0 and not self.scenario.shares_head
        if self.target.stopped or is_stranded:
            for task in self.unfinished():
                task.state = "failed"

    def act(self, action, job):
        match action:
            case Submit(rung=rung, nodes=nodes):
                self.submit(rung, nodes)
            case Retry(rung=rung, in_place=True):
                job.rung, job.assigned, job.is_spent = rung, 0, False
            case Exhaust(in_place=in_place):
                for task in job.guilty or job.lost:
                    task.state = "failed"
                if in_place:
                    job.rung, job.assigned, job.is_spent = 0, 0, False
            case Drain():
                job.is_draining = True
            case Resume():
                job.stands_in, job.is_spent, job.is_draining = True, False, False
                job.active_at = self.now
            case Retire(force=force, into=into) if self.now >= self.silent_until:
                job.is_draining = True
                heirs = self.staying() + [other for other in self.jobs if other.number in into]
                for task in self.on(job, "held"):
                    task.job = next((other for other in heirs if other is not job), job)
                if force or not (self.on(job, "held") or self.on(job, "running")):
                    self.release(job)
            case DropResults():
                for task in self.on(job, "held"):
                    task.state = "dropped"
            case Cancel():
                self.release(job)

    def tick(self):
        self.now += TICK
        for time, method, argument in self.scenario.events:
            if self.now - TICK < time <= self.now:
                getattr(self, method)(argument)
        self.run_queue()
        self.run_tasks()
        self.supervise()
        self.assign_tasks()

    def finish_work(self):
        times = [time for time, *_ in self.scenario.events] + [
            w.arrives for w in self.scenario.work
        ]
        while self.now <= max(times, default=0) or self.unfinished():
            assert self.now < HORIZON, f"no end; lately: {self.actions[-12:]}"
            self.tick()
        return self

    def run_for(self, seconds):
        for _ in range(seconds // TICK):
            self.tick()

    def release_results(self):
        for task in self.tasks:
            task.state = "done" if task.state in ("held", "waiting") else task.state


def check_decision(target, history, seen, actions):
    """Never more jobs than wanted. A handover adds only groups that have been told to leave, and
    each of those is running a task, or keeps results that nobody can take yet, or holds the head,
    or has fallen silent, or is let go in this very decision."""
    alive = [group for group in seen.groups if group.phase is not Phase.ENDED]
    submits = [action for action in actions if isinstance(action, Submit)]
    let_go = {a.group for a in actions if isinstance(a, Retire | Cancel)}
    assert not any(group.holds_head and group.number in let_go for group in alive)
    for group in alive:
        if group.phase is Phase.RUNNING and group.number not in let_go:
            assert reasons.of_group(group, target, history, seen), "nodes are kept for no reason"
    if target.stopped:
        assert not submits, "a submission after a stop"
        assert let_go == {group.number for group in alive if not group.holds_head}
        return

    staying = [group for group in alive if group.number not in history.leaving]
    nodes = sum(group.nodes for group in (*staying, *submits))
    if submits:
        has_results = any(group.holds_results for group in alive)
        assert len(submits) == 1 and submits[0].nodes > 0
        assert 0 <= submits[0].rung <= target.request.max_retries
        assert nodes <= min(target.maximum, max(target.minimum, seen.demand, has_results))
        assert history.ceiling is None or nodes <= history.ceiling
    if any(not group.holds_head and group.phase is not Phase.SILENT for group in staying):
        assert nodes <= target.maximum

    for action in actions:
        if getattr(action, "in_place", False) and action.group in history.leaving:
            is_outgrown = history.rung > getattr(action, "rung", 0)
            assert is_outgrown or history.leaving[action.group] is Leave.SURPLUS

    is_plain = not any(group.trouble or group.phase is Phase.SILENT for group in staying)
    if staying and is_plain and seen.has_work and history.ceiling is None:
        rungs = [group.rung for group in (*staying, *submits)]
        assert max(rungs) >= history.rung, "tasks wait for a rung that nobody has asked for"

    has_recipient = any(group.phase is Phase.RUNNING for group in staying)
    for group in alive:
        if group.number in history.leaving and group.number not in let_go:
            keeps_results = group.holds_results and not has_recipient
            assert group.busy or keeps_results or group.holds_head or group.phase is Phase.SILENT
