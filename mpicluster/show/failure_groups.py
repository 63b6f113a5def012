"""Puts the attempts together that failed, or were cut short, in the same way."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..base import files
from ..jobs.snapshot import Info
from ..jobs.task_records import History
from ..store.task_log import AttemptState
from . import display
from .function_use import SETBACKS, SUCCESSES
from .redaction import Excerpt

#: What differs among the errors of one fault: quoted names, addresses and numbers.
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|0x[0-9a-f]+|[0-9][0-9.:]*""")
_CALLS_LENGTH, _LAST_LINES = 60, 20


class _Setback(NamedTuple):
    state: AttemptState
    kind: str
    call: str
    error: str
    #: A later attempt of its task has succeeded.
    is_made_good: bool = False
    seconds: float | None = None
    traceback: str | None = None
    log: Path | None = None


class FailureGroup(NamedTuple):
    state: AttemptState
    #: Such as `3 failed`.
    headline: str
    #: The first calls, and how many more there are.
    calls: str
    #: The rest is of the first attempt.
    error: str
    call: str
    traceback: Excerpt
    output: Excerpt


def _setbacks(history: History, info: Info) -> Iterator[_Setback]:
    last_states = {record.key: record.state for record in history.records}
    every = zip(history.records, history.kinds, history.tracebacks, strict=True)
    for record, kind, traceback in every:
        if record.state in SETBACKS:
            yield _Setback(
                state=record.state,
                kind=kind,
                call=record.call,
                error=record.error or "",
                is_made_good=last_states[record.key] in SUCCESSES,
                seconds=record.seconds,
                traceback=traceback,
                log=record.log,
            )
    # A cluster of an earlier release has only these.
    for key, error in display.errors_by_key(info).items():
        if key not in last_states:
            yield _Setback(AttemptState.FAILED, "", display.call_of(info.tasks, key), error)


def _urgency(members: list[_Setback]) -> tuple[bool, bool, int]:
    is_open = not all(member.is_made_good for member in members)
    return is_open, members[0].state is AttemptState.FAILED, len(members)


def grouped(history: History, info: Info, limit: int) -> tuple[list[FailureGroup], int]:
    """Return the most urgent groups, and the number of attempts in the others."""
    pattern_of = cache(lambda error: _PARTICULARS.sub("", error))
    groups: dict[tuple[AttemptState, str, str], list[_Setback]] = {}
    for setback in _setbacks(history, info):
        # What cuts attempts short, such as a walltime, befalls all functions alike.
        kind = setback.kind if setback.state is AttemptState.FAILED else ""
        likeness = setback.state, kind, pattern_of(setback.error)
        groups.setdefault(likeness, []).append(setback)
    ranked = sorted(groups.values(), key=_urgency, reverse=True)
    return [_described(members) for members in ranked[:limit]], sum(map(len, ranked[limit:]))


def _described(members: list[_Setback]) -> FailureGroup:
    first = members[0]
    error = first.error
    if any(member.error != error for member in members):
        error += " (and the like)"
    return FailureGroup(
        state=first.state,
        headline=_headline(members),
        calls=_calls(members),
        error=error,
        call=first.call,
        traceback=Excerpt.end_of(first.traceback or "", _LAST_LINES),
        output=Excerpt.end_of(_tail(first.log), _LAST_LINES),
    )


def _calls(members: list[_Setback]) -> str:
    first, *others = dict.fromkeys(member.call for member in members)
    named = first
    while others and len(named) + len(others[0]) < _CALLS_LENGTH:
        named += f", {others.pop(0)}"
    return f"{named} and {len(others):,} more" if others else named


def _headline(members: list[_Setback]) -> str:
    headline = f"{len(members):,} {members[0].state}"
    if len(members) == 1:
        headline = display.joined(" after ", headline, display.duration(members[0].seconds))
    made_good = [member for member in members if member.is_made_good]
    if len(made_good) == len(members):
        return f"{headline}, done later"
    if made_good:
        return f"{headline}, {len(made_good):,} done later"
    return headline


def _tail(log: Path | None) -> str:
    if log:
        with suppress(OSError):  # the report is worth more than this excerpt
            return "\n".join(files.tail(log))
    return ""
