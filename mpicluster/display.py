"""Text from a snapshot."""

from collections.abc import Iterable

from .snapshot import Attempt, Info, State
from .units import count, format_clock, format_memory

NO_CLUSTER = "No cluster running"


def _workers(info: Info) -> str:
    wanted = "" if info.workers_wanted is None else f" of {info.workers_wanted}"
    return f"{info.workers}{wanted} workers joined"


def progress_line(info: Info) -> str:
    job = f"job {info.job_id}" if info.job_id else "the job"
    if info.state in (State.STARTING, State.RUNNING):
        details = [_workers(info), info.reason]
    elif info.state is State.QUEUED and info.time_used is not None:
        job, details = "the cluster", [info.reason]  # its head runs, and waits for a group
    else:
        details = [info.reason]
    if info.expected_start:
        details.append(f"expected to start at {info.expected_start}")
    state = "in an unknown state" if info.state is State.UNKNOWN else info.state
    return ": ".join(filter(None, [f"{job} is {state}", "; ".join(filter(None, details))]))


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


def _job_line(job: Attempt) -> str:
    role = "head" if job.pool is None else f"{count(job.nodes, 'node')} of {job.pool}"
    told = ": ".join(filter(None, [job.cause or job.state, job.reason]))
    return f"{job.job or '-'} ({role}; {job.resources}) {told}"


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
        size = f"; {count(info.cores, 'core')}, {format_memory(info.memory)}" if info.cores else ""
        rows.append(("workers", _workers(info) + size))
    if info.time_used is not None:
        left = "" if info.time_left is None else f", {format_clock(info.time_left)} left"
        rows.append(("time", f"{format_clock(info.time_used)} used{left}"))
    if info.ends_in is not None:
        rows.append(("ends", f"in {format_clock(info.ends_in)}: {info.ends_because}"))
    rows += [("job", _job_line(job)) for job in info.jobs]
    rows += [("notice", notice) for notice in info.notices]
    rows += [("failed task", key) for key in info.failed_tasks]
    lines = [f"{label + ':':<13}{value}" for label, value in rows if value]
    return "\n".join([*lines, *(["", info.error] if info.error else [])])


def table(infos: Iterable[Info]) -> str:
    return "\n".join(f"{info.name}: {one_line(info)}" for info in infos) or "No clusters"
