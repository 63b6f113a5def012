"""Text from a snapshot."""

import math
from collections.abc import Callable, Iterable

from ..base.states import Cause
from ..base.units import count, format_clock, format_memory
from ..jobs.snapshot import Attempt, Info, PoolInfo, State, Tasks, Usage
from ..request import DEFAULT_POOL

NO_CLUSTER = "No cluster running"
COLUMNS = ("NAME", "JOB", "STATE", "NODES", "TIME", "TASKS", "WORKDIR", "REASON")


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def _workers(info: Info) -> str:
    wanted = f" of {info.workers_wanted}" if info.workers_wanted else ""
    return f"{info.workers}{wanted} workers joined"


def progress_line(info: Info) -> str:
    job = f"job {info.job_id}" if info.job_id else "the job"
    if info.state in (State.STARTING, State.RUNNING):
        details = [_workers(info), info.reason]
    else:
        details = [info.reason]
    if info.expected_start:
        details.append(f"expected to start at {info.expected_start}")
    state = "in an unknown state" if info.state is State.UNKNOWN else info.state
    told = "; ".join(filter(None, details))
    if info.state is State.QUEUED and info.time_used is not None and info.reason:
        return told  # the head runs, and the reason names the job that it waits for
    return ": ".join(filter(None, [f"{job} is {state}", told]))


def one_line(info: Info) -> str:
    if info.status is None:
        return NO_CLUSTER
    if info.status == "F":
        return f"Failed: {info.reason}"
    if info.status == "Q":
        return f"Queueing: {progress_line(info)}"
    line = f"Running: time: {format_clock(info.time_used or 0)} nodes: {info.nodes}"
    if info.time_left is not None:
        line += f" left: {format_clock(info.time_left)}"
    is_retrying = info.notices and any(pool.retries for pool in info.pools)
    remark = info.notices[-1].splitlines()[0] if is_retrying else info.reason
    return f"{line} ({remark})" if remark else line


def time_label(info: Info) -> str:
    """A head in a job of its own has another walltime than its workers."""
    return "head's time" if info.jobs and info.jobs[0].pool is None else "time"


def role(job: Attempt) -> str:
    if job.pool is None:
        return "head"
    return count(job.nodes, "node") + ("" if job.pool == DEFAULT_POOL else f" of {job.pool}")


def job_state(job: Attempt) -> str:
    if job.cause and job.cause in job.reason:  # "was stopped by ..."
        return job.reason
    return ": ".join(filter(None, [job.cause or job.state, job.reason]))


def _job_line(job: Attempt) -> str:
    return f"{job.job or '-'} ({role(job)}; {job.resources}) {job_state(job)}"


def notable_pools(info: Info) -> tuple[PoolInfo, ...]:
    """A lone pool of a fixed size, with no trouble, adds nothing to the cluster's own figures."""
    is_notable = any(p.retries or p.failure or p.minimum < p.maximum for p in info.pools)
    return info.pools if is_notable or len(info.pools) > 1 else ()


def pool_size(pool: PoolInfo) -> str:
    adapts = f" (adapts from {pool.minimum} to {pool.maximum})" * (pool.minimum < pool.maximum)
    if pool.nodes > pool.nodes_wanted:
        return f"{count(pool.nodes, 'node')}, {pool.nodes_wanted} wanted{adapts}"
    short = f"{pool.nodes} of " if pool.nodes < pool.nodes_wanted else ""
    return short + count(pool.nodes_wanted, "node") + adapts


def _pool_line(pool: PoolInfo) -> str:
    retries = f"retry {pool.retries} of {pool.max_retries}" if pool.retries else ""
    failure = (pool.failure or "").partition("\n")[0]
    return "; ".join(filter(None, [f"{pool.name}: {pool_size(pool)}", retries, failure]))


def node_hours(usage: Usage) -> str:
    hours = usage.node_hours
    return "< 0.01" if hours < 0.005 else f"{hours:.2f}" if hours < 10 else f"{hours:,.1f}"


def memory_share(usage: Usage) -> float | None:
    if usage.peak_memory and usage.memory_per_node:
        return usage.peak_memory / usage.memory_per_node
    return None


def usage_rows(usage: Usage, *, briefly: bool = False) -> list[tuple[str, str]]:
    rows = [("node-hours", node_hours(usage), "")]
    if usage.peak_memory:
        peak, more = format_memory(usage.peak_memory), " on the fullest node"
        if usage.memory_per_node:
            peak += f" of {format_memory(usage.memory_per_node)}"
            more = f" ({memory_share(usage):.0%}){more}"
        rows.append(("peak memory", peak, more))
    if usage.cpu_use is not None and usage.cpu_seconds:
        spent = f" ({format_clock(usage.cpu_seconds)} of CPU time)"
        rows.append(("CPU use", f"{usage.cpu_use:.0%}", spent))
    return [(label, text if briefly else text + more) for label, text, more in rows]


def bar(tasks: Tasks, width: int) -> str:
    """A failure is never too small to be seen."""
    failed = math.ceil(width * tasks.failed / tasks.total)
    done = min(width - failed, width * (tasks.done + tasks.failed) // tasks.total - failed)
    return f"[{'#' * done + 'x' * failed:.<{width}}]"


def task_counts(tasks: Tasks) -> str:
    states = ("done", "running", "waiting", "failed")
    return ", ".join(
        f"{getattr(tasks, state):,} {state}" for state in states if getattr(tasks, state)
    )


def _call(tasks: Tasks, key: str) -> str:
    return dict(tasks.calls).get(key, key)


def longest_task(tasks: Tasks) -> str:
    if tasks.longest is None:
        return ""
    key, seconds = tasks.longest
    return f"{_call(tasks, key)}, for {format_clock(seconds)}"


def cut_short(info: Info) -> list[str]:
    tasks = info.tasks.cut_short if info.cause is Cause.WALLTIME else ()
    return [f"{_call(info.tasks, key)}, after {format_clock(seconds)}" for key, seconds in tasks]


def task_errors(info: Info) -> list[str]:
    errors = dict.fromkeys(info.failed_tasks, "") | dict(info.tasks.errors)
    return [
        f"{_call(info.tasks, key)}: {error}".removesuffix(": ") for key, error in errors.items()
    ]


def details(info: Info) -> str:
    """For `mpicluster status`."""
    rows: list[tuple[str, object]] = [
        ("name", info.name),
        ("state", ": ".join(filter(None, [info.state, info.reason]))),
        ("system", info.system),
        ("tags", ", ".join(info.tags)),
        ("workdir", info.workdir),
        ("submitted", info.submit_time and f"{info.submit_time:%Y-%m-%d %H:%M:%S}"),
        ("expected", info.expected_start),
    ]
    if info.status in ("Q", "R"):
        size = f", with {count(info.cores, 'core')} and {format_memory(info.memory)} for tasks"
        rows.append(("workers", _workers(info) + size * bool(info.cores)))
    if info.time_used is not None:
        left = "" if info.time_left is None else f", {format_clock(info.time_left)} left"
        rows.append((time_label(info), f"{format_clock(info.time_used)} used{left}"))
    if info.tasks.total:
        rows.append(("tasks", f"{bar(info.tasks, 20)} {task_counts(info.tasks)}"))
        rows.append(("longest", longest_task(info.tasks)))
    rows += [("cut short", line) for line in cut_short(info)]
    rows += [("checkpoint", line) for line in info.tasks.checkpoints]
    if info.ends_in is not None:
        rows.append(("ends", f"in {format_clock(info.ends_in)}: {info.ends_because}"))
    if info.usage:
        rows += usage_rows(info.usage)
    rows += [("advice", line) for line in info.advice]
    if info.status in ("Q", "R"):
        rows += [("pool", _pool_line(pool)) for pool in notable_pools(info)]
    rows += [("job", _job_line(job)) for job in info.jobs]
    rows += [("notice", notice) for notice in info.notices]
    rows += [("failed task", line) for line in task_errors(info)]
    lines = [f"{label + ':':<13}{printable(str(value))}" for label, value in rows if value]
    return "\n".join([*lines, *(["", info.error] if info.error else [])])


def row(info: Info) -> tuple[str, ...]:
    """One cell for each of COLUMNS."""
    job = info.jobs[0].job if info.jobs else None
    used = "-" if info.time_used is None else format_clock(info.time_used)
    nodes = f"{info.nodes}/{info.nodes_wanted}" if info.status in ("Q", "R") else "-"
    reason = info.reason.partition("\n")[0]
    tasks = "-"
    if info.tasks.total:
        tasks = f"{bar(info.tasks, 10)} {info.tasks.done}/{info.tasks.total}"
        tasks += f", {info.tasks.failed} failed" * bool(info.tasks.failed)
    cells = info.name, job or "-", info.state, nodes, used, tasks, str(info.workdir), reason
    return tuple(map(printable, cells))


def table(infos: Iterable[Info], paint_state: Callable[[str], str] = str) -> str:
    try:
        rows = [COLUMNS, *map(row, infos)]
    except Exception as error:  # it is a repr, whose snapshots are taken only now
        return f"The state of a cluster cannot be read: {error}"
    if len(rows) == 1:
        return "No clusters."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = [list(map(str.ljust, cells, widths)) for cells in rows]
    state = COLUMNS.index("STATE")
    for cells in padded[1:]:
        cells[state] = paint_state(cells[state])
    return "\n".join("  ".join(cells).rstrip() for cells in padded)
