"""Lays out jobs and attempts along one axis of time. Places along it are per cent of its length."""

import heapq
import math
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from typing import NamedTuple

from ..base.states import JobState, StrEnum
from ..base.units import format_clock
from ..jobs import causes
from ..jobs.task_records import TaskRecord
from ..store.task_log import AttemptState
from . import display
from .function_use import Function
from .job_runs import JobRun
from .task_table import seconds_so_far

#: Up to so many jobs, or attempts, each has a row of its own.
OWN_ROWS = 30
#: With more attempts than this, neighbours are drawn as one, so that the page stays light.
MARKS = 10_000
#: So many attempts of a function are always drawn one by one.
_FEW_MARKS = 500
#: In pixels: a lane's least and greatest height, a band's, and what the bands of tasks share.
_THINNEST, _THICKEST = 2, 16
_LOWEST_BAND, _HIGHEST_BAND, _ALL_BANDS = 48, 192, 300
#: The most of the axis that the wait for the first job may take.
_FIRST_WAIT = 0.12
#: A mark's least width, and the gap that sets it off from the next.
_NARROWEST, _GAP = 0.3, 0.1
#: Times are stored to the millisecond, so one task may seem to start before another's end.
_ROUNDING = 0.002
_TICKS = 8
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400


class Look(StrEnum):
    """How a mark is painted. Those further down are painted over the others."""

    QUEUED = "queued"
    JOB = "job"
    DONE = "done"
    REUSED = "reused"
    RUNNING = "running"
    CUT_SHORT = "cut short"
    FAILED = "failed"


class _Span(NamedTuple):
    start: float
    end: float
    look: Look
    subject: TaskRecord | JobRun


class Mark(NamedTuple):
    left: float
    width: float
    lane: int
    look: Look
    title: str


class Band(NamedTuple):
    label: str
    note: str
    lanes: int
    #: In pixels.
    lane_height: int
    marks: list[Mark]


class Tick(NamedTuple):
    left: float
    label: str


class Timeline(NamedTuple):
    ticks: list[Tick]
    jobs: list[Band]
    tasks: list[Band]
    looks: list[Look]


class _Axis(NamedTuple):
    start: float
    seconds: float

    def place(self, moment: float) -> float:
        return min(100.0, max(0.0, 100 * (moment - self.start) / self.seconds))

    def ticks(self) -> list[Tick]:
        least = self.seconds / _TICKS
        steps = [step for step in _TICK_SECONDS if step >= least]
        step = steps[0] if steps else _DAY * math.ceil(least / _DAY)
        midnight = datetime.combine(date.fromtimestamp(self.start), datetime.min.time())
        first = math.ceil((self.start - midnight.timestamp()) / step)
        ticks = []
        for number in range(first, first + _TICKS + 1):
            moment = midnight + timedelta(seconds=number * step)
            if moment.timestamp() <= self.start + self.seconds:
                ticks.append(Tick(self.place(moment.timestamp()), _tick_label(moment, step)))
        return ticks


def _tick_label(moment: datetime, step: int) -> str:
    if step < 60:
        return f"{moment:%H:%M:%S}"
    if (moment.hour, moment.minute) == (0, 0):
        return f"{moment:%b} {moment.day}"
    return f"{moment:%H:%M}"


def lay_out(jobs: Sequence[JobRun], functions: Sequence[Function]) -> Timeline | None:
    """Return None if nothing has started."""
    tasks = [_task_spans(function.records) for function in functions]
    spans = [span for job in jobs for span in _job_spans(job)]
    spans += [span for own in tasks for span in own]
    starts = [span.start for span in spans if span.look is not Look.QUEUED]
    if not starts:
        return None
    first_start, end = min(starts), max(span.end for span in spans)
    longest_wait = _FIRST_WAIT * (end - first_start)
    start = max(min(span.start for span in spans), first_start - longest_wait)
    axis = _Axis(start, max(1.0, end - start))
    job_bands, task_bands = _job_bands(jobs, axis), _task_bands(functions, tasks, axis)
    drawn = {mark.look for band in job_bands + task_bands for mark in band.marks}
    return Timeline(axis.ticks(), job_bands, task_bands, [look for look in Look if look in drawn])


def _job_spans(job: JobRun) -> list[_Span]:
    spans = []
    if job.waited and job.waited >= 1:
        spans.append(_Span(job.queued_at, job.queued_at + job.waited, Look.QUEUED, job))
    if job.started_at and job.ran_until:
        spans.append(_Span(job.started_at, job.ran_until, _look_of_job(job), job))
    return spans


def _look_of_job(job: JobRun) -> Look:
    if job.attempt.cause in causes.CONTINUED:
        return Look.CUT_SHORT
    if job.has_failed:
        return Look.FAILED
    return Look.RUNNING if job.attempt.state is JobState.RUNNING else Look.JOB


def _task_spans(records: Iterable[TaskRecord]) -> list[_Span]:
    looks = {state: Look(state) for state in AttemptState}
    spans = []
    for record in records:
        if record.start:
            start, seconds = record.start.timestamp(), seconds_so_far(record) or 0
            spans.append(_Span(start, start + seconds, looks[record.state], record))
    return _by_start(spans)


def _job_bands(jobs: Sequence[JobRun], axis: _Axis) -> list[Band]:
    drawn = [job for job in jobs if _job_spans(job)]
    if len(drawn) <= OWN_ROWS:
        return [
            _row(f"job {job.attempt.job or '-'}", display.role(job.attempt), _job_spans(job), axis)
            for job in drawn
        ]
    bands = []
    for pool in dict.fromkeys(job.attempt.pool for job in drawn):
        own = [job for job in drawn if job.attempt.pool == pool]
        lanes, _ = _lanes(_by_start(map(_whole_span, own)), _HIGHEST_BAND)
        marks = [
            _mark([part], number, axis)
            for number, lane in enumerate(lanes)
            for whole in lane
            if isinstance(whole.subject, JobRun)
            for part in _job_spans(whole.subject)
        ]
        label = "head" if pool is None else f"pool {pool}"
        bands.append(_band(label, display.amount(len(own), "job"), marks, _HIGHEST_BAND))
    return bands


def _whole_span(job: JobRun) -> _Span:
    """Its wait and its run together, so that they get one lane."""
    parts = _job_spans(job)
    return parts[-1]._replace(start=parts[0].start)


def _task_bands(functions: Sequence[Function], tasks: list[list[_Span]], axis: _Axis) -> list[Band]:
    attempts = sum(map(len, tasks))
    if attempts <= OWN_ROWS:
        return [
            _row(span.subject.call, display.duration(span.end - span.start), [span], axis)
            for span in _by_start(span for spans in tasks for span in spans)
            if isinstance(span.subject, TaskRecord)
        ]
    drawn = [(own, spans) for own, spans in zip(functions, tasks, strict=True) if spans]
    drawn.sort(key=lambda pair: (pair[0].is_several, pair[1][0].start))
    height = min(_HIGHEST_BAND, max(_LOWEST_BAND, _ALL_BANDS // len(drawn)))
    bands = []
    for function, spans in drawn:
        lanes, at_once = _lanes(spans, height)
        most_marks = max(_FEW_MARKS, MARKS * len(spans) / attempts)
        grain = 0.0
        if len(spans) > most_marks:
            grain = (spans[-1].start - spans[0].start + _ROUNDING) * len(lanes) / most_marks
        marks = [
            _mark(run, number, axis)
            for number, lane in enumerate(lanes)
            for run in _runs(lane, grain)
        ]
        bands.append(_band(function.name, f"{at_once:,} at once", marks, height))
    return bands


def _by_start(spans: Iterable[_Span]) -> list[_Span]:
    return sorted(spans, key=lambda span: span.start)


def _row(label: str, note: str, spans: list[_Span], axis: _Axis) -> Band:
    return Band(label, note, 1, _THICKEST, [_mark([span], 0, axis) for span in spans])


def _band(label: str, note: str, marks: list[Mark], height: int) -> Band:
    lanes = max(mark.lane for mark in marks) + 1
    order = {look: place for place, look in enumerate(Look)}
    marks = sorted(marks, key=lambda mark: order[mark.look])
    return Band(label, note, lanes, min(_THICKEST, height // lanes), marks)


def _lanes(spans: list[_Span], height: int) -> tuple[list[list[_Span]], int]:
    """Return the lanes, and the most spans at once. If those are too many, they share lanes."""
    numbers = _lane_numbers(spans)
    at_once = max(numbers) + 1
    lanes: list[list[_Span]] = [[] for _ in range(min(at_once, height // _THINNEST))]
    for span, number in zip(spans, numbers, strict=True):
        lanes[number * len(lanes) // at_once].append(span)
    return lanes, at_once


def _lane_numbers(spans: Sequence[_Span]) -> list[int]:
    """Return for each span the first lane that is free at its start."""
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    numbers = []
    for span in spans:
        while busy and busy[0][0] <= span.start + _ROUNDING:
            heapq.heappush(free, heapq.heappop(busy)[1])
        number = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (span.end, number))
        numbers.append(number)
    return numbers


def _runs(lane: list[_Span], seconds: float) -> list[list[_Span]]:
    """Put the spans together that look alike, and start within so many seconds."""
    runs: list[list[_Span]] = []
    latest: dict[Look, list[_Span]] = {}
    for span in lane:
        run = latest.get(span.look)
        if run and span.start - run[0].start < seconds:
            run.append(span)
        else:
            latest[span.look] = [span]
            runs.append(latest[span.look])
    return runs


def _mark(run: list[_Span], lane: int, axis: _Axis) -> Mark:
    first = run[0]
    left = axis.place(first.start)
    width = axis.place(max(span.end for span in run)) - left
    if width > 4 * _GAP:
        width -= _GAP
    width = max(width, _NARROWEST)
    title = _title(first) if len(run) == 1 else f"{len(run):,} attempts: {first.look}"
    return Mark(round(min(left, 100 - width), 2), round(width, 2), lane, first.look, title)


def _title(span: _Span) -> str:
    subject, seconds = span.subject, span.end - span.start
    if isinstance(subject, TaskRecord):
        how = f"{subject.call}: {subject.state}, {display.duration(seconds)}"
        return display.joined(" on ", how, subject.node)
    job = f"job {subject.attempt.job or '-'}"
    if span.look is Look.QUEUED:
        return f"{job} was queued for {format_clock(seconds)}"
    return f"{job} ran for {format_clock(seconds)}; {display.job_state(subject.attempt)}"
