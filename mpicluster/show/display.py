"""Text from a snapshot."""

import math
from collections.abc import Callable, Iterable
from datetime import datetime

from ..base import call_text
from ..base.states import Cause
from ..base.units import count, format_clock, format_memory, format_time_of_day
from ..jobs.snapshot import Attempt, Info, PoolInfo, State, Tasks, Usage
from ..request import DEFAULT_POOL
from . import terminal

NO_CLUSTER = "No cluster running"
COLUMNS = ("NAME", "JOB", "STATE", "NODES", "TIME", "TASKS", "WORKDIR", "REASON")
#: A label, and its value.
Row = tuple[str, str]


def joined(separator: str, *parts: str | None) -> str:
    """Join those of the parts that are not empty."""
    return separator.join(part for part in parts if part)


def amount(number: int, noun: str) -> str:
    """Return `1 task` or `12,000 tasks`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def duration(seconds: float | None) -> str:
    """Return `4 ms`, `2.5 s`, `3:07` or, as for a sum, `1,200 h`."""
    if seconds is None:
        return ""
    if seconds < 0.0005:
        return "<1 ms"
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    if seconds < 100 * 3600:
        return format_clock(round(seconds))
    return f"{seconds / 3600:,.0f} h"


def date_and_time(moment: datetime | None) -> str:
    return "" if moment is None else moment.isoformat(" ", "seconds")


def is_live(info: Info) -> bool:
    return info.status in ("Q", "R")


def _workers(info: Info) -> str:
    wanted = f" of {info.workers_wanted}" if info.workers_wanted else ""
    return f"{info.workers}{wanted} workers joined"


def progress_line(info: Info) -> str:
    details = [info.reason]
    if info.state in (State.STARTING, State.RUNNING):
        details.insert(0, _workers(info))
    if info.expected_start:
        details.append(f"expected to start at {info.expected_start}")
    told = joined("; ", *details)
    if info.state is State.QUEUED and info.time_used is not None and info.reason:
        return told  # the head runs, and the reason names the job that it waits for
    job = f"job {info.job_id}" if info.job_id else "the job"
    state = "in an unknown state" if info.state is State.UNKNOWN else info.state
    return joined(": ", f"{job} is {state}", told)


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
    remark = info.reason
    if info.notices and any(pool.retries for pool in info.pools):
        remark = info.notices[-1].splitlines()[0]
    return f"{line} ({remark})" if remark else line


def time_label(info: Info) -> str:
    """A head in a job of its own has another walltime than its workers."""
    return "head's time" if info.jobs and info.jobs[0].pool is None else "time"


def role(job: Attempt) -> str:
    if job.pool is None:
        return "head"
    nodes = count(job.nodes, "node")
    return nodes if job.pool == DEFAULT_POOL else f"{nodes} of {job.pool}"


def job_state(job: Attempt) -> str:
    if job.cause and job.cause in job.reason:  # "was stopped by ..."
        return job.reason
    return joined(": ", job.cause or job.state, job.reason)


def _job_line(job: Attempt) -> str:
    return f"{job.job or '-'} ({role(job)}; {job.resources}) {job_state(job)}"


def notable_pools(info: Info) -> tuple[PoolInfo, ...]:
    """A lone pool of a fixed size, with no trouble, adds nothing to the cluster's own figures."""
    is_notable = any(p.retries or p.failure or p.minimum < p.maximum for p in info.pools)
    return info.pools if is_notable or len(info.pools) > 1 else ()


def pool_size(pool: PoolInfo) -> str:
    if pool.nodes > pool.nodes_wanted:
        size = f"{count(pool.nodes, 'node')}, {pool.nodes_wanted} wanted"
    elif pool.nodes < pool.nodes_wanted:
        size = f"{pool.nodes} of {count(pool.nodes_wanted, 'node')}"
    else:
        size = count(pool.nodes, "node")
    if pool.minimum < pool.maximum:
        size += f" (adapts from {pool.minimum} to {pool.maximum})"
    return size


def _pool_line(pool: PoolInfo) -> str:
    retries = f"retry {pool.retries} of {pool.max_retries}" if pool.retries else ""
    failure = (pool.failure or "").partition("\n")[0]
    return joined("; ", f"{pool.name}: {pool_size(pool)}", retries, failure)


def node_hours(usage: Usage) -> str:
    if usage.node_hours < 0.005:
        return "< 0.01"
    if usage.node_hours < 10:
        return f"{usage.node_hours:.2f}"
    return f"{usage.node_hours:,.1f}"


def memory_share(usage: Usage) -> float | None:
    if usage.peak_memory and usage.memory_per_node:
        return usage.peak_memory / usage.memory_per_node
    return None


def memory_use(peak: int | None, given: int | None) -> str:
    """Return `3.1G of 4G`, or as much of that as is known."""
    if not peak:
        return ""
    if not given:
        return format_memory(peak)
    return f"{format_memory(peak)} of {format_memory(given)}"


def usage_rows(usage: Usage, *, briefly: bool = False) -> list[Row]:
    rows = [("node-hours", node_hours(usage), "")]
    if usage.peak_memory:
        share = f" ({memory_share(usage):.0%})" if usage.memory_per_node else ""
        peak = memory_use(usage.peak_memory, usage.memory_per_node)
        rows.append(("peak memory", peak, f"{share} on the fullest node"))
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


def call_of(tasks: Tasks, key: str) -> str:
    return dict(tasks.calls).get(key, key)


def longest_task(tasks: Tasks) -> str:
    if tasks.longest is None:
        return ""
    key, seconds = tasks.longest
    return f"{call_of(tasks, key)}, for {format_clock(seconds)}"


def cut_short(info: Info) -> list[str]:
    if info.cause is not Cause.WALLTIME:
        return []
    return [
        f"{call_of(info.tasks, key)}, after {format_clock(seconds)}"
        for key, seconds in info.tasks.cut_short
    ]


def errors_by_key(info: Info) -> dict[str, str]:
    """Return the failed tasks that the head has named. An error that is not known is empty."""
    return dict.fromkeys(info.failed_tasks, "") | dict(info.tasks.errors)


def task_errors(info: Info) -> list[str]:
    errors = errors_by_key(info)
    return [joined(": ", call_of(info.tasks, key), error) for key, error in errors.items()]


def origin(info: Info) -> str:
    """Return from where the cluster was started, as `login1:/work/run`."""
    return joined(":", info.submit_host, str(info.submit_folder or ""))


def notices(info: Info) -> list[str]:
    times = dict(enumerate(info.notice_times))
    lines = []
    for place, notice in enumerate(info.notices):
        given = times.get(place)
        lines.append(f"[{format_time_of_day(given.timestamp())}] {notice}" if given else notice)
    return lines


def _progress_rows(info: Info) -> list[Row]:
    rows = []
    if is_live(info):
        workers = _workers(info)
        if info.cores:
            cores, memory = count(info.cores, "core"), format_memory(info.memory)
            workers += f", with {cores} and {memory} for tasks"
        rows.append(("workers", workers))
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
    return rows


def details(info: Info) -> str:
    """Return the text of `mpicluster status`."""
    rows = [
        ("name", info.name),
        ("state", joined(": ", info.state, info.reason)),
        ("system", info.system),
        ("tags", ", ".join(info.tags)),
        ("workdir", str(info.workdir)),
        ("submitted", date_and_time(info.submit_time)),
        ("from", origin(info)),
        ("expected", info.expected_start or ""),
        ("ended", date_and_time(info.end_time)),
        *_progress_rows(info),
    ]
    if info.usage:
        rows += usage_rows(info.usage)
    rows += [("advice", line) for line in info.advice]
    if is_live(info):
        rows += [("pool", _pool_line(pool)) for pool in notable_pools(info)]
    rows += [("job", _job_line(job)) for job in info.jobs]
    rows += [("notice", line) for line in notices(info)]
    rows += [("failed task", line) for line in task_errors(info)]
    lines = terminal.labelled(rows)
    if info.error:
        lines += ["", *terminal.inert_lines(info.error)]
    return "\n".join(lines)


def _tasks_cell(tasks: Tasks) -> str:
    if not tasks.total:
        return "-"
    cell = f"{bar(tasks, 10)} {tasks.done}/{tasks.total}"
    return f"{cell}, {tasks.failed} failed" if tasks.failed else cell


def row(info: Info) -> tuple[str, ...]:
    """Return one cell for each of COLUMNS."""
    job = info.jobs[0].job if info.jobs else None
    cells = (
        info.name,
        job or "-",
        info.state,
        f"{info.nodes}/{info.nodes_wanted}" if is_live(info) else "-",
        "-" if info.time_used is None else format_clock(info.time_used),
        _tasks_cell(info.tasks),
        str(info.workdir),
        info.reason.partition("\n")[0],
    )
    return tuple(map(call_text.one_line, cells))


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
