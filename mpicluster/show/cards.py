"""HTML from a snapshot. Nothing here asks the batch system or the head, and nothing raises."""

import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from html import escape
from importlib.util import find_spec
from typing import NamedTuple

import jinja2

from .. import dashboard
from ..base import notebook
from ..base.states import JobState
from ..base.units import count, format_clock, format_memory
from ..errors import ClusterError
from ..jobs.snapshot import Info, State, Usage
from ..store.record import Record
from . import display

#: A cluster that adapts for days has hundreds of jobs, and a notebook stores what it shows.
JOBS_SHOWN = 20
#: Of the walltime or the memory, from where its bar warns.
TIGHT = 0.9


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
    job = f" job {info.jobs[0].job}" if info.jobs and info.jobs[0].job else ""
    # A notebook shows its "ends in 5:00" for ever.
    now = [time.strftime("as of %H:%M:%S")] if info.status in ("Q", "R") else []
    return " · ".join([info.system + job, *info.tags, *now])


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _remark(info: Info) -> str:
    if not info.jobs:
        return "Nothing runs. cluster.job_script has what would be submitted."
    if info.state is State.UNKNOWN and info.reason == "not asked yet":
        return "The batch system has not been asked yet; cluster.info() asks it."
    usual = {
        State.QUEUED: "Waiting in the queue",
        State.STARTING: "The workers are starting",
        State.ENDING: "The batch system is ending the job, and has not yet said why",
    }
    reason = _sentence(info.reason) or usual.get(info.state, "")
    if info.state is State.QUEUED and info.reason and info.time_used is None:
        reason = f"Waiting in the queue: {info.reason}"
    expected = info.expected_start and f"Expected to start at {info.expected_start}"
    return "\n".join(filter(None, [reason, expected]))


def _failure(info: Info) -> Failure:
    """The error has the cause first and the remedy last, with the log's lines between."""
    cause, _, rest = (info.error or "").partition("\n")
    for line in info.log_lines:
        rest = rest.replace(f"  {line}", "", 1)
    remedy, has_log, log = rest.rpartition("Log: ")
    return Failure(_sentence(cause), (remedy if has_log else rest).strip(), log if has_log else "")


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


def _live_figures(info: Info) -> list[Figure]:
    wanted, used, left = info.workers_wanted, info.time_used or 0, info.time_left or 0
    joined = f"of {wanted} joined" if wanted else "joined"
    figures = [
        Figure("Workers", info.workers, joined, info.workers / wanted if wanted else None),
        Figure("Nodes", info.nodes, _wanted_nodes(info)),
    ]
    if info.cores:
        figures += [
            Figure("Cores", info.cores),
            Figure("Workers' memory", format_memory(info.memory)),
        ]
    share = used / (used + left) if used + left else 0
    rest = f"used, {format_clock(left)} left"
    return [
        *figures,
        Figure(
            display.time_label(info).capitalize(), format_clock(used), rest, share, share > TIGHT
        ),
    ]


def _usage_figures(usage: Usage) -> list[Figure]:
    figures = [Figure("Node-hours", display.node_hours(usage))]
    if usage.peak_memory:
        share = display.memory_share(usage)
        rest = f"of {format_memory(usage.memory_per_node)}" if usage.memory_per_node else ""
        peak = format_memory(usage.peak_memory)
        figures.append(Figure("Peak memory per node", peak, rest, share, (share or 0) > TIGHT))
    if usage.cpu_use is not None and usage.cpu_seconds:
        figures.append(Figure("CPU use", f"{usage.cpu_use:.0%}", "", usage.cpu_use))
    return figures


def _figures(info: Info) -> list[Figure]:
    if info.status in ("Q", "R"):
        if info.time_used is not None:
            return _live_figures(info)
        return _request_figures(info) if info.state is State.QUEUED else []
    ran = [Figure("Ran for", format_clock(info.time_used))] if info.time_used else []
    return ran + (_usage_figures(info.usage) if info.usage else [])


def _footnotes(info: Info) -> list[str]:
    running = [job for job in info.attempts if job.state is JobState.RUNNING and job.reason]
    lines = [f"Job {job.job}: {job.reason}." for job in running[:JOBS_SHOWN]]
    if info.ends_in is not None and info.state is not State.ENDING:
        why = info.ends_because
        because = ", at its walltime" if why == "walltime" else f": {why}"
        lines.append(f"Ends by itself in {format_clock(info.ends_in)}{because}.")
    if info.status in ("Q", "R") and info.usage and info.usage.peak_memory:
        used = (f"{label} {text}" for label, text in display.usage_rows(info.usage, briefly=True))
        lines.append(f"So far: {' · '.join(used)}")
    return [*lines, *info.tasks.checkpoints, *info.advice]


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpicluster.templates", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(display=display, count=count, state_word=_state_word)
    return environment


def render(info: Info, link: str | None) -> str:
    return (
        _templates()
        .get_template("card.html.j2")
        .render(
            info=info,
            link=link,
            subtitle=_subtitle(info),
            remark=_remark(info),
            failure=_failure(info),
            figures=_figures(info),
            pools=display.notable_pools(info) if info.status in ("Q", "R") else (),
            footnotes=_footnotes(info),
            jobs=info.jobs[:1] + info.jobs[1:][1 - JOBS_SHOWN :],
        )
    )


def _safely(make: Callable[[], str], what: str) -> str:
    try:
        html = make()
    except Exception as error:
        html = f"<pre>{escape(f'The state of {what} cannot be read: {error}')}</pre>"
    return html.encode(errors="replace").decode()  # a path or a log may not be UTF-8


def card(record: Record, snapshot: Callable[[], Info]) -> str:
    def make() -> str:
        info = snapshot()
        return render(info, dashboard.link(record) if info.status in ("Q", "R") else None)

    return _safely(make, f"the cluster in {record.workdir}")


def show_live(cluster: object, spare: object, snapshot: Callable[[], Info]) -> None:
    """`spare` is a handle that keeps nothing alive, for when the user has dropped theirs."""
    with suppress(ClusterError, OSError):  # the plain card tells of it
        if (
            notebook.shell()
            and find_spec("ipywidgets")
            and (info := snapshot()).status in ("Q", "R")
        ):
            from . import live_card

            own = weakref.ref(cluster)
            return live_card.show(lambda: own() or spare, info)
    raise NotImplementedError


def table(infos: Iterable[Info]) -> str:
    return _safely(
        lambda: _templates().get_template("list.html.j2").render(infos=list(infos)), "a cluster"
    )
