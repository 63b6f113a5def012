"""The report, as one HTML file that has no script and needs no network."""

import heapq
import time
from typing import NamedTuple

from ..base.units import format_clock, format_memory
from ..jobs.snapshot import Info
from ..jobs.task_records import TaskRecord
from . import display, function_use, histograms, html_templates, report, task_table, timeline
from .histograms import Histogram
from .redaction import Redactor
from .report import Evidence, Limits, Report
from .timeline import Timeline

LIMITS = Limits(jobs=20, functions=10, failures=12, log_lines=20)
#: By this, a later report knows that it may replace the file.
SIGNATURE = '<meta name="generator" content="mpicluster report">'
#: Up to so many attempts are all listed. Of more, so many of the longest are.
_ALL_ATTEMPTS, _LONGEST_ATTEMPTS = 50, 10


class Figure(NamedTuple):
    label: str
    value: str
    note: str = ""
    #: How full its bar is, if it has one.
    share: float | None = None


class Page(NamedTuple):
    report: Report
    figures: list[Figure]
    timeline: Timeline | None
    #: For each function: of its time, its memory and its cores.
    histograms: list[list[Histogram | None]]
    has_only_times: bool
    attempts_title: str
    attempts: list[list[str]]
    attempt_columns: list[str]
    notices: list[str]
    request: list[display.Row]
    made_at: str


def render(evidence: Evidence) -> str:
    functions = function_use.at_most(LIMITS.functions, evidence.functions)
    title, listed = _listed_attempts(evidence.history.records)
    columns, rows = _attempt_table(listed)
    page = Page(
        report=report.build(evidence, functions, LIMITS),
        figures=_figures(evidence),
        timeline=timeline.lay_out(evidence.jobs, functions),
        histograms=[
            [histograms.of(use) for use in (function.time, function.memory, function.cores)]
            for function in functions
        ],
        has_only_times=not any(own.memory.samples or own.cores.samples for own in functions),
        attempts_title=title,
        attempts=rows,
        attempt_columns=columns,
        notices=_notices(evidence.info),
        request=_request(evidence),
        made_at=time.strftime("%Y-%m-%d %H:%M %Z"),
    )
    redacted = Redactor.of(evidence.observation.record).everywhere(page)
    template = html_templates.environment().get_template("report.html.j2")
    return template.render(
        redacted._asdict(), signature=SIGNATURE, bins=histograms.BINS, numbers=task_table.NUMBERS
    )


def _figures(evidence: Evidence) -> list[Figure]:
    info, jobs = evidence.info, evidence.jobs
    tasks, usage = info.tasks, info.usage
    figures = []
    if tasks.total:
        label = "Tasks done in the last run" if evidence.has_continued else "Tasks done"
        share = tasks.done / tasks.total
        figures.append(Figure(label, f"{tasks.done:,}", f"of {tasks.total:,}", share))
    waits = [job.waited for job in jobs if job.waited is not None]
    if waits:
        note = "at most" if len(waits) > 1 else ""
        figures.append(Figure("Queued for", format_clock(max(waits)), note))
    runs = [job for job in jobs if job.started_at]
    if runs:
        span = max(job.ran_until or 0 for job in runs) - min(job.started_at or 0 for job in runs)
        figures.append(
            Figure("Ran for", format_clock(span), f"in {display.amount(len(runs), 'job')}")
        )
    if usage is None:
        return figures
    figures.append(Figure("Node-hours", display.node_hours(usage)))
    if usage.cpu_use is not None and usage.cpu_seconds:
        figures.append(Figure("CPU use", f"{usage.cpu_use:.0%}", share=usage.cpu_use))
    if usage.peak_memory:
        given = f"of {format_memory(usage.memory_per_node)}" if usage.memory_per_node else ""
        peak = format_memory(usage.peak_memory)
        figures.append(Figure("Peak memory of a node", peak, given, display.memory_share(usage)))
    return figures


def _listed_attempts(records: list[TaskRecord]) -> tuple[str, list[TaskRecord]]:
    if len(records) <= _ALL_ATTEMPTS:
        return "Attempts", records
    longest = heapq.nlargest(
        _LONGEST_ATTEMPTS, records, key=lambda record: task_table.seconds_so_far(record) or 0
    )
    return f"The longest of {len(records):,} attempts", longest


def _attempt_table(records: list[TaskRecord]) -> tuple[list[str], list[list[str]]]:
    """Return the titles and the rows, without keys, errors and the columns that are empty."""
    rows = [dict(zip(task_table.TITLES, task_table.cells(r, r.key), strict=True)) for r in records]
    titles = [
        title
        for title in task_table.TITLES
        if title not in ("KEY", "ERROR") and any(row[title] for row in rows)
    ]
    return titles, [[row[title] for title in titles] for row in rows]


def _notices(info: Info) -> list[str]:
    unannounced = [line for line in info.tasks.checkpoints if line not in info.notices]
    return display.notices(info) + unannounced


def _request(evidence: Evidence) -> list[display.Row]:
    """Return what a help desk would ask about, with the names of `env` but not its values."""
    request = evidence.observation.record.request
    groups = {f"pool {name}": pool for name, pool in request.pools.items()}
    if len(groups) == 1:
        groups = {"workers": next(iter(request.pools.values()))}
    if request.head_job:
        groups["head"] = request.head_job
    rows = []
    for label, group in groups.items():
        lines = [
            f"nworkers={group.nworkers} processes={group.processes} {group.ladder[0]}",
            *(f"then {rung}" for rung in group.ladder[1:]),
            *group.extra,
        ]
        if group.env:
            lines.append(f"env sets {', '.join(group.env)}")
        rows.append((label, lines[0]))
        rows += [("", line) for line in lines[1:]]
    return rows
