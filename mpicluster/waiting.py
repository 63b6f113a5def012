"""Waits for a cluster while watching both the batch system and the head."""

import time
from collections.abc import Callable

from . import display, snapshot
from .errors import ClusterFailed, ClusterNotFound, ClusterTimeout
from .progress import Progress
from .record import Record
from .selection import CLOSED
from .snapshot import Info
from .tracker import Sighting, Tracker
from .units import format_clock

#: Between looks at all the files: short at first, when the job may start at any moment.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 1.0
#: Meanwhile, the head's report alone is checked so many times.
GLANCES = 25
Goal = Callable[[Sighting, Info], bool]


def is_running(sighting: Sighting, info: Info) -> bool:
    return info.status == "R" and sighting.is_live


def _is_up_to_date(sighting: Sighting) -> bool:
    """Whether the head's report already reflects the last `scale`."""
    stamps = sighting.head.get("stamps", {})
    return all(stamps.get(name) == wish["stamp"] for name, wish in sighting.record.wishes().items())


def _raise_if_short(sighting: Sighting, info: Info) -> None:
    for pool in info.pools:
        if pool.failure and _is_up_to_date(sighting):
            raise ClusterFailed(pool.failure)


def all_joined(sighting: Sighting, info: Info) -> bool:
    if sighting.record.is_legacy:
        return is_running(sighting, info)
    if is_running(sighting, info):
        _raise_if_short(sighting, info)
    return is_running(sighting, info) and sighting.head["settled"] and _is_up_to_date(sighting)


def has_workers(number: int) -> Goal:
    def goal(sighting: Sighting, info: Info) -> bool:
        if not is_running(sighting, info):
            return False
        if info.workers < number and not sighting.record.is_legacy:
            _raise_if_short(sighting, info)
            return False
        return True

    return goal


def _pause(record: Record, seconds: float, stamp: object) -> None:
    for _ in range(GLANCES):
        time.sleep(seconds / GLANCES)
        if record.head_stamp() != stamp:
            return


def wait(
    tracker: Tracker, goal: Goal, timeout: float, on_look: Callable[[Sighting], None]
) -> Sighting:
    began = time.monotonic()
    with Progress() as progress:
        while True:
            stamp = tracker.record.head_stamp()
            sighting = tracker.look_briefly()
            info = snapshot.take(sighting)
            on_look(sighting)
            if info.status == "F":
                raise ClusterFailed(info.error)
            if info.status is None:
                raise ClusterNotFound(f"{CLOSED} ({info.reason or 'it was never submitted'})")
            if goal(sighting, info):
                progress.finish(info)
                return sighting
            waited = time.monotonic() - began
            if waited >= timeout:
                raise ClusterTimeout(
                    f"Still waiting after {format_clock(waited)}: {display.progress_line(info)}. "
                    "The job stays: wait again, or close the cluster."
                )
            progress.show(info, waited)
            seconds = min(max(FIRST_PAUSE, waited / 100), LONGEST_PAUSE, timeout - waited)
            _pause(tracker.record, seconds, stamp)
