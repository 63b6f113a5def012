"""What the report on a cluster says, on the screen and on the page alike."""

from collections.abc import Sequence
from typing import NamedTuple

from ..base.states import Cause
from ..base.units import format_clock, format_memory
from ..jobs import snapshot, task_records
from ..jobs.snapshot import Info, State
from ..jobs.task_records import History, TaskRecord
from ..jobs.tracker import Observation
from ..request import Resources
from ..store.task_log import AttemptState
from . import display, failure_groups, function_use, next_time, task_table
from .failure_groups import FailureGroup
from .function_use import Function
from .job_runs import JobRun, job_runs
from .redaction import Excerpt

_KINDS_OF_PIECES = 3


class Evidence(NamedTuple):
    """All that is known of a cluster. It may hold secrets."""

    observation: Observation
    info: Info
    history: History
    jobs: list[JobRun]
    functions: list[Function]

    @classmethod
    def gather(cls, observation: Observation) -> "Evidence":
        info, history = snapshot.take(observation), task_records.read(observation)
        jobs = job_runs(observation, info)
        _end_with_their_jobs(history.records, jobs)
        return cls(observation, info, history, jobs, function_use.by_function(history))

    @property
    def has_continued(self) -> bool:
        """The script has started again, and with it the counts of `info.tasks`."""
        return any(view.launch.has_taken_over() for view in self.observation.jobs[:1])


def _end_with_their_jobs(records: list[TaskRecord], jobs: list[JobRun]) -> None:
    """Give a time to the attempts whose head did not live to note one. They may have hung."""
    ends = {job.attempt.job: job.ran_until for job in jobs}
    for place, record in enumerate(records):
        if record.state is AttemptState.CUT_SHORT and record.seconds is None and record.start:
            end = ends.get(record.job)
            if end is not None:
                records[place] = record._replace(seconds=max(0.0, end - record.start.timestamp()))


class Limits(NamedTuple):
    """How many of each there is room for."""

    jobs: int
    functions: int
    failures: int
    log_lines: int


class JobRow(NamedTuple):
    job: str
    role: str
    request: str
    waited: str
    ran: str
    node_hours: str
    memory: str
    cpu_use: str
    #: In a word or two, and in full.
    end: str
    reason: str
    memory_share: float | None
    cpu_share: float | None


class FunctionRow(NamedTuple):
    name: str
    #: The number of attempts in each state that has any.
    states: list[tuple[AttemptState, int]]
    total_time: str
    median_time: str
    longest_time: str
    memory: str
    cores: str


class Report(NamedTuple):
    name: str
    #: How it ended, or else how it is.
    outcome: Cause | State
    has_failed: bool
    reason: str
    #: The log lines that show why it failed, and what to do about that.
    log_lines: Excerpt
    remedy: str
    #: Where and when it ran.
    facts: list[display.Row]
    jobs: list[JobRow]
    other_jobs: str
    functions: list[FunctionRow]
    #: Sentences on the tasks that have no record of their own.
    unrecorded: list[str]
    failures: list[FailureGroup]
    other_failures: str
    advice: list[str]


def build(evidence: Evidence, functions: Sequence[Function], limits: Limits) -> Report:
    """Return the report, whose texts still have to pass a Redactor."""
    observation, info, history, jobs, _ = evidence
    shown_jobs = _notable(jobs, limits.jobs)
    failures, other_failures = failure_groups.grouped(history, info, limits.failures)
    verdict = observation.jobs[0].verdict if observation.jobs else None
    remedy = verdict.remedy if verdict and verdict.cause.is_failure else ""
    log_lines = "\n".join(info.log_lines)
    if info.cause is Cause.TASKS_FAILED and failures:  # they only name the same tasks
        log_lines = ""
    return Report(
        name=info.name,
        outcome=info.cause or info.state,
        has_failed=info.error is not None,
        reason=info.reason,
        log_lines=Excerpt.end_of(log_lines, limits.log_lines),
        remedy=remedy,
        facts=_facts(evidence),
        jobs=[_job_row(job) for job in shown_jobs],
        other_jobs=_other_jobs([job for job in jobs if job not in shown_jobs]),
        functions=[_function_row(function) for function in functions],
        unrecorded=[*_pieces(history), *task_table.gaps(history, info)],
        failures=failures,
        other_failures=_other_failures(other_failures),
        advice=next_time.advice(info, jobs, functions),
    )


def _facts(evidence: Evidence) -> list[display.Row]:
    info, version = evidence.info, evidence.observation.head.version
    pools = evidence.observation.record.request.pools.values()
    accounts = ", ".join(dict.fromkeys(pool.account for pool in pools if pool.account))
    system = [info.system]
    if accounts:
        system.append(f"account {accounts}")
    if version:
        system.append(f"mpicluster {version}")
    submitted = display.date_and_time(info.submit_time)
    rows = [
        ("system", ", ".join(system)),
        ("submitted", display.joined(" from ", submitted, display.origin(info))),
        ("expected", info.expected_start or ""),
        ("ended", display.date_and_time(info.end_time)),
        ("workdir", str(info.workdir)),
    ]
    return [(label, value) for label, value in rows if value]


def _node_hours(job: JobRun) -> float:
    return job.usage.node_hours if job.usage else 0


def _notable(jobs: list[JobRun], limit: int) -> list[JobRun]:
    """Return, in their order, the first job, those that failed, and those that cost most."""

    def weight(place: int) -> tuple[bool, bool, float]:
        return place == 0, jobs[place].has_failed, _node_hours(jobs[place])

    places = sorted(range(len(jobs)), key=weight, reverse=True)[:limit]
    return [jobs[place] for place in sorted(places)]


def _other_jobs(jobs: list[JobRun]) -> str:
    if not jobs:
        return ""
    hours = sum(map(_node_hours, jobs))
    longest_wait = format_clock(max(job.waited or 0 for job in jobs))
    return (
        f"And {display.amount(len(jobs), 'more job')}: {hours:,.2f} node-hours, and at most "
        f"{longest_wait} in the queue."
    )


def _other_failures(number: int) -> str:
    if not number:
        return ""
    attempts = display.amount(number, "more attempt")
    return f"And {attempts} that ended badly, which `mpicluster tasks` lists."


def _request(resources: Resources) -> str:
    words = []
    if resources.cpus_per_task:
        words.append(display.amount(resources.cpus_per_task, "CPU"))
    if resources.memory:
        words.append(format_memory(resources.memory))
    if resources.gpus:
        words.append(display.amount(resources.gpus, "GPU"))
    return display.joined(", ", *words, format_clock(resources.walltime), resources.queue)


def _job_row(job: JobRun) -> JobRow:
    attempt, usage = job.attempt, job.usage
    cpu_share = usage.cpu_use if usage and usage.cpu_seconds else None
    return JobRow(
        job=attempt.job or "-",
        role=display.role(attempt),
        request=_request(attempt.resources),
        waited="-" if job.waited is None else format_clock(job.waited),
        ran="-" if job.seconds is None else format_clock(job.seconds),
        node_hours=display.node_hours(usage) if usage else "-",
        memory=display.memory_use(usage.peak_memory, usage.memory_per_node) if usage else "",
        cpu_use="" if cpu_share is None else f"{cpu_share:.0%}",
        end=str(attempt.cause or attempt.state),
        reason=attempt.reason,
        memory_share=display.memory_share(usage) if usage else None,
        cpu_share=cpu_share,
    )


def _function_row(function: Function) -> FunctionRow:
    time, memory, cores = function.time, function.memory, function.cores
    return FunctionRow(
        name=function.name,
        states=[
            (state, function.states[state]) for state in AttemptState if function.states[state]
        ],
        total_time=display.duration(function.seconds) if function.seconds else "",
        median_time=display.duration(time.typical()) if time.samples else "",
        longest_time=time.against_request(time.most()) if time.samples else "",
        memory=memory.against_request(memory.most()) if memory.samples else "",
        cores=cores.against_request(cores.typical()) if cores.samples else "",
    )


def _pieces(history: History) -> list[str]:
    if not history.pieces:
        return []
    total = function_use.in_all(history.pieces.values())
    pieces, seconds = display.amount(total.tasks, "piece"), display.duration(total.seconds)
    kinds = sorted(history.pieces, key=lambda kind: history.pieces[kind].seconds, reverse=True)
    named = ", ".join(kinds[:_KINDS_OF_PIECES])
    mostly = "mostly " if len(kinds) > _KINDS_OF_PIECES else ""
    return [f"Arrays and frames: {pieces} took {seconds}, {mostly}in {named}."]
