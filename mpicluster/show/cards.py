"""HTML from a snapshot. Nothing here asks the batch system or the head."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from html import escape
from typing import NamedTuple

import jinja2

from .. import dashboard
from ..base.states import Cause, JobState
from ..base.units import count, format_clock, format_memory
from ..jobs.snapshot import Info, PoolInfo, State, Usage
from ..store.record import Record
from . import display, html_templates

#: A cluster that adapts for days has hundreds of jobs, and a notebook stores what it shows.
JOBS_SHOWN = 20
TASKS_SHOWN = 10
#: Of the walltime or the memory, from where its bar warns.
TIGHT = 0.9
_USUAL_REASONS = {
    State.QUEUED: "Waiting in the queue",
    State.STARTING: "The workers are starting",
    State.ENDING: "The batch system is ending the job, and has not yet said why",
}


class Figure(NamedTuple):
    label: str
    value: object
    rest: str = ""
    #: How full its bar is, if it has one.
    share: float | None = None
    is_tight: bool = False


class Failure(NamedTuple):
    cause: str
    remedy: str
    log: str


def _state_word(info: Info) -> str:
    return info.state.capitalize() if info.jobs else "Not submitted"


def _subtitle(info: Info) -> str:
    place = info.system
    if info.jobs and info.jobs[0].job:
        place += f" job {info.jobs[0].job}"
    return " · ".join([place, *info.tags])


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _shortfall(info: Info, pool: PoolInfo) -> str:
    name = f"Pool {pool.name}" if len(info.pools) > 1 else "The cluster"
    asked = count(pool.maximum, "node")
    if pool.minimum < pool.maximum:
        asked = f"{pool.minimum} to {asked}"
    words = f"{name} cannot have the {asked} that you asked for."
    jobs = [job for job in info.jobs if job.pool == pool.name]
    # The site speaks of one job's nodes, which is a number that the user never typed.
    if jobs and jobs[-1].cause is Cause.REFUSED and jobs[-1].nodes != pool.maximum:
        words += f" That takes a job for {jobs[-1].nodes} more."
    return f"{words}\n{_sentence(pool.failure or '')}"


def shortfalls(info: Info) -> list[str]:
    """Say, for each pool that gets no more nodes, what was asked for and why it does not come."""
    if not display.is_live(info):
        return []
    return [_shortfall(info, pool) for pool in info.pools if pool.failure]


def _retry_notice(info: Info) -> str:
    """Return the latest notice during a retry. At other times a notice may no longer hold."""
    if not (display.is_live(info) and info.notices and any(pool.retries for pool in info.pools)):
        return ""
    told_elsewhere = [pool.failure for pool in info.pools if pool.failure]
    told_elsewhere += [job.reason for job in info.jobs if job.cause is Cause.REFUSED]
    latest = info.notices[-1]
    return "" if any(text in latest for text in told_elsewhere) else latest


def _reason(info: Info) -> str:
    if not info.jobs:
        return "Nothing runs. cluster.job_script has what would be submitted."
    if not info.reason:
        return _USUAL_REASONS.get(info.state, "")
    if info.state is State.UNKNOWN and info.reason == "not asked yet":
        return "The batch system has not been asked yet; cluster.info() asks it."
    if info.state is State.QUEUED and info.time_used is None:
        return f"Waiting in the queue: {info.reason}"
    reason = _sentence(info.reason)
    is_told_below = any(reason in shortfall for shortfall in shortfalls(info))
    return "" if is_told_below else reason


def _remark(info: Info) -> str:
    if not info.expected_start:
        return _reason(info)
    return display.joined("\n", _reason(info), f"Expected to start at {info.expected_start}")


def _failure(info: Info) -> Failure:
    """Split the error, which has the cause first, then the log's lines, and the remedy last."""
    cause, _, rest = (info.error or "").partition("\n")
    for line in info.log_lines:
        rest = rest.replace(f"  {line}", "", 1)
    remedy, log = rest, ""
    if "Log: " in rest:
        remedy, _, log = rest.rpartition("Log: ")
    return Failure(_sentence(cause), remedy.strip(), log)


def _some_tasks(lines: list[str], total: int) -> list[str]:
    """Return the first lines, and one for all the tasks that are left out."""
    shown = lines[:TASKS_SHOWN]
    left_out = max(total, len(lines)) - len(shown)
    if shown and left_out:
        shown.append(f"And {left_out:,} more: see cluster.tasks().")
    return shown


def _failed_tasks(info: Info) -> list[str]:
    lines = display.task_errors(info)
    if set(lines) <= set(info.log_lines):  # the cluster's own failure names them
        return []
    return _some_tasks(lines, info.tasks.failed)


def _request_figures(info: Info) -> list[Figure]:
    asked = info.jobs[0].resources
    figures = [Figure("Nodes", info.nodes_wanted, "asked for")]
    if info.jobs[0].pool is None:  # the head's own job says nothing of the workers'
        return figures
    if asked.cpus_per_task:
        figures.append(Figure("Cores", asked.cpus_per_task, "per node"))
    if asked.memory:
        figures.append(Figure("Memory", format_memory(asked.memory), "per node"))
    return [*figures, Figure("Walltime", format_clock(asked.walltime))]


def _wanted_nodes(info: Info) -> str:
    if info.nodes > info.nodes_wanted:
        return f"({info.nodes_wanted} wanted)"
    return f"of {info.nodes_wanted}" if info.nodes < info.nodes_wanted else ""


def _workers_figure(info: Info) -> Figure:
    wanted = info.workers_wanted
    if not wanted:
        return Figure("Workers", info.workers, "joined")
    return Figure("Workers", info.workers, f"of {wanted} joined", share=info.workers / wanted)


def _time_figure(info: Info) -> Figure:
    used = info.time_used or 0
    left = info.time_left or 0
    share = used / (used + left) if used else 0
    return Figure(
        label=display.time_label(info).capitalize(),
        value=format_clock(used),
        rest=f"used, {format_clock(left)} left",
        share=share,
        is_tight=share > TIGHT,
    )


def _live_figures(info: Info) -> list[Figure]:
    figures = [_workers_figure(info), Figure("Nodes", info.nodes, _wanted_nodes(info))]
    if info.cores:
        figures.append(Figure("Cores", info.cores))
        figures.append(Figure("Workers' memory", format_memory(info.memory)))
    return [*figures, _time_figure(info)]


def _usage_figures(usage: Usage) -> list[Figure]:
    figures = [Figure("Node-hours", display.node_hours(usage))]
    if usage.peak_memory:
        share = display.memory_share(usage)
        rest = f"of {format_memory(usage.memory_per_node)}" if usage.memory_per_node else ""
        peak = format_memory(usage.peak_memory)
        is_tight = share is not None and share > TIGHT
        figures.append(Figure("Peak memory per node", peak, rest, share=share, is_tight=is_tight))
    if usage.cpu_use is not None and usage.cpu_seconds:
        figures.append(Figure("CPU use", f"{usage.cpu_use:.0%}", share=usage.cpu_use))
    return figures


def _figures(info: Info) -> list[Figure]:
    if display.is_live(info):
        if info.time_used is not None:
            return _live_figures(info)
        return _request_figures(info) if info.state is State.QUEUED else []
    figures = []
    if info.time_used:
        figures.append(Figure("Ran for", format_clock(info.time_used)))
    if info.usage:
        figures += _usage_figures(info.usage)
    return figures


def _why_jobs_are_kept(info: Info) -> list[str]:
    """Return a line for each reason, which names all the running jobs that have it."""
    jobs_by_reason = defaultdict(list)
    for job in info.jobs:
        if job.state is JobState.RUNNING and job.reason:
            jobs_by_reason[job.reason].append(str(job.job))
    return [
        f"{'Job' if len(jobs) == 1 else 'Each of jobs'} {', '.join(jobs)}: {reason}."
        for reason, jobs in jobs_by_reason.items()
    ]


def _footnotes(info: Info) -> list[str]:
    lines = _why_jobs_are_kept(info)
    if info.ends_in is not None and info.state is not State.ENDING:
        why = info.ends_because
        because = ", at its walltime" if why == "walltime" else f": {why}"
        lines.append(f"Ends by itself in {format_clock(info.ends_in)}{because}.")
    if display.is_live(info) and info.usage and info.usage.peak_memory:
        used = (f"{label} {text}" for label, text in display.usage_rows(info.usage, briefly=True))
        lines.append(f"So far: {' · '.join(used)}")
    return [*lines, *info.tasks.checkpoints, *info.advice]


@cache
def _templates() -> jinja2.Environment:
    environment = html_templates.environment()
    environment.globals.update(display=display, count=count, state_word=_state_word)
    return environment


def _fill(template: str, **values: object) -> str:
    html = _templates().get_template(template).render(values)
    return html.encode(errors="replace").decode()  # a path or a log may not be UTF-8


def live_style(picture: str) -> str:
    """Return the style of the card as a widget, which hides the elements of class `picture`."""
    return _fill("live_card.html.j2", picture=picture)


def face(info: Info, link: str | None) -> str:
    """Return the part of the card that is always in sight."""
    return _fill(
        "card_face.html.j2",
        info=info,
        link=link,
        subtitle=_subtitle(info),
        taken_at=time.strftime("%Y-%m-%d %H:%M:%S") if display.is_live(info) else None,
        remark=_remark(info),
        failure=_failure(info),
        figures=_figures(info),
        pools=display.notable_pools(info) if display.is_live(info) else (),
        shortfalls=shortfalls(info),
        retry_notice=_retry_notice(info),
        failed_tasks=_failed_tasks(info),
        cut_short=_some_tasks(display.cut_short(info), len(info.tasks.cut_short)),
        footnotes=_footnotes(info),
    )


def details_title(info: Info) -> str:
    parts = [count(len(info.jobs), "job")]
    if info.notices:
        parts.append(count(len(info.notices), "notice"))
    return f"{', '.join(parts)}, workdir and logs"


def details(info: Info) -> str:
    """Return the part of the card that folds away."""
    head_and_latest = info.jobs[:1] + info.jobs[1:][1 - JOBS_SHOWN :]
    return _fill("card_details.html.j2", info=info, jobs=head_and_latest)


def render(info: Info, link: str | None) -> str:
    """Return the whole card, as HTML that needs no kernel."""
    return _fill(
        "card.html.j2",
        info=info,
        face=face(info, link),
        details_title=details_title(info),
        details=details(info),
    )


def dashboard_link(record: Record, info: Info) -> str | None:
    """Return a link that is safe in a page that gets saved."""
    return dashboard.link(record, owner_only=True) if display.is_live(info) else None


def _unreadable(what: str, error: Exception) -> str:
    text = f"The state of {what} cannot be read: {error}"
    return f"<pre>{escape(text)}</pre>".encode(errors="replace").decode()


def card(record: Record, snapshot: Callable[[], Info]) -> str:
    try:
        info = snapshot()
        return render(info, dashboard_link(record, info))
    except Exception as error:
        return _unreadable(f"the cluster in {record.workdir}", error)


def table(infos: Iterable[Info]) -> str:
    try:
        return _fill("list.html.j2", infos=list(infos))
    except Exception as error:
        return _unreadable("a cluster", error)
