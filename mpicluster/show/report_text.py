"""The report, as one screen of text."""

import textwrap

from ..store.task_log import AttemptState
from . import display, function_use, report, terminal
from .redaction import Redactor
from .report import Evidence, Limits, Report

LIMITS = Limits(jobs=5, functions=6, failures=3, log_lines=6)
_ADVICE, _WIDTH = 5, 100
_STATES = (
    AttemptState.DONE,
    AttemptState.REUSED,
    AttemptState.RUNNING,
    AttemptState.FAILED,
    AttemptState.CUT_SHORT,
)


def render(evidence: Evidence) -> str:
    redactor = Redactor.of(evidence.observation.record)
    functions = function_use.at_most(LIMITS.functions, evidence.functions)
    told = redactor.everywhere(report.build(evidence, functions, LIMITS))
    sections = [
        _outcome(told),
        terminal.labelled([*told.facts, *_totals(evidence)]),
        _jobs(told),
        _functions(told),
        _failures(told),
        _advice(told),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _wrapped(text: str, first: str = "", later: str = "  ") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _outcome(told: Report) -> list[str]:
    lines = _wrapped(display.joined(": ", told.name, told.outcome, told.reason))
    return lines + [f"  {line}" for line in told.log_lines.splitlines()]


def _totals(evidence: Evidence) -> list[display.Row]:
    tasks, usage = evidence.info.tasks, evidence.info.usage
    rows = []
    if tasks.total:
        counts = f"{display.bar(tasks, 20)} {display.task_counts(tasks)}"
        if evidence.has_continued:
            counts += ", in the script's last run"
        rows.append(("tasks", counts))
    if usage:
        used = [f"{label} {text}" for label, text in display.usage_rows(usage, briefly=True)]
        rows.append(("used", ", ".join(used)))
    return rows


def _jobs(told: Report) -> list[str]:
    titles = ("JOB", "FOR", "REQUEST", "QUEUED", "RAN", "NODE-HOURS", "STATE")
    rows = [
        (job.job, job.role, job.request, job.waited, job.ran, job.node_hours, job.end)
        for job in told.jobs
    ]
    return terminal.aligned(titles, rows, to_the_right=titles[3:6]) + _wrapped(told.other_jobs)


def _functions(told: Report) -> list[str]:
    states = [state.upper() for state in _STATES]
    titles = ("FUNCTION", *states, "MEDIAN", "LONGEST", "PEAK MEMORY", "CORES")
    rows = []
    for row in told.functions:
        numbers = {state: f"{number:,}" for state, number in row.states}
        counts = [numbers.get(state, "") for state in _STATES]
        rows.append((row.name, *counts, row.median_time, row.longest_time, row.memory, row.cores))
    lines = terminal.aligned(titles, rows, to_the_right=[*states, "MEDIAN"])
    for sentence in told.unrecorded:
        lines += _wrapped(sentence)
    return lines


def _failures(told: Report) -> list[str]:
    lines = []
    for group in told.failures:
        lines += _wrapped(f"{group.headline}: {group.calls}", later="    ")
        lines += _wrapped(group.error, first="  ", later="  ")
    return lines + _wrapped(told.other_failures)


def _advice(told: Report) -> list[str]:
    lines = []
    for sentence in [told.remedy, *told.advice[:_ADVICE]]:
        lines += _wrapped(sentence, first="- ")
    if len(told.advice) > _ADVICE:
        lines.append(f"And {len(told.advice) - _ADVICE} more, which --html shows.")
    return ["Next time:", *lines] if lines else []
