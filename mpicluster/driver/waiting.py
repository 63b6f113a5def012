"""Waits for a cluster while watching both the batch system and the head."""

import math
import time
from collections.abc import Callable

from ..base.units import format_clock
from ..errors import ClusterFailed, ClusterNotFound, ClusterTimeout
from ..jobs import snapshot
from ..jobs.snapshot import Info
from ..jobs.tracker import Observation, Tracker
from ..manage.selection import CLOSED
from ..show import display
from ..show.progress import Progress
from ..store.record import Record

#: Between looks at all the files: short at first, when the job may start at any moment.
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 5.0
Goal = Callable[[Observation, Info], bool]


def is_running(observation: Observation, info: Info) -> bool:
    return info.status == "R" and observation.is_live


def _is_up_to_date(observation: Observation) -> bool:
    """Whether the head's report already reflects the last `scale`."""
    stamps = observation.head.stamps
    return all(
        stamps.get(name) == order.stamp for name, order in observation.record.orders().items()
    )


def _raise_if_short(observation: Observation, info: Info) -> None:
    for pool in info.pools:
        if pool.failure and _is_up_to_date(observation):
            raise ClusterFailed(pool.failure)


def all_joined(observation: Observation, info: Info) -> bool:
    if not is_running(observation, info):
        return False
    _raise_if_short(observation, info)
    return observation.head.settled and _is_up_to_date(observation)


def has_workers(number: int) -> Goal:
    def goal(observation: Observation, info: Info) -> bool:
        if not is_running(observation, info):
            return False
        if info.workers < number:
            _raise_if_short(observation, info)
            return False
        return True

    return goal


def _pause(record: Record, seconds: float, waited: float, stamp: object) -> None:
    """Sleep until the head's report changes. It is checked often enough to add 1% to the wait."""
    checks = math.ceil(seconds / max(0.01, waited / 100))
    for _ in range(checks):
        time.sleep(seconds / checks)
        if record.head_stamp() != stamp:
            return


def wait(
    tracker: Tracker, goal: Goal, timeout: float, on_look: Callable[[Observation], None]
) -> Observation:
    """Show the progress until the goal is met, or raise the reason why it will not be."""
    began = time.monotonic()
    with Progress() as progress:
        while True:
            stamp = tracker.record.head_stamp()
            observation = tracker.follow()
            info = snapshot.take(observation)
            on_look(observation)
            if info.status == "F":
                raise ClusterFailed(info.error)
            if info.status is None:
                raise ClusterNotFound(f"{CLOSED} ({info.reason or 'it was never submitted'})")
            if goal(observation, info):
                progress.finish(info)
                return observation
            waited = time.monotonic() - began
            if waited >= timeout:
                raise ClusterTimeout(
                    f"Still waiting after {format_clock(waited)}: {display.progress_line(info)}. "
                    "The job stays: wait again, or close the cluster."
                )
            progress.show(info, waited)
            seconds = min(max(FIRST_PAUSE, waited / 100), LONGEST_PAUSE, timeout - waited)
            _pause(tracker.record, seconds, waited=waited, stamp=stamp)
