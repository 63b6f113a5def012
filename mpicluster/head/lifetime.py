"""When a cluster ends by itself. Pure, like the policy."""

import math
from typing import NamedTuple

from ..base.units import format_clock

#: After the last task under `close_when_done`, so that a driver can still fetch its result.
LINGER = 1.0


class Signs(NamedTuple):
    """Seconds since each was last seen; zero while it is there."""

    driver_ago: float
    work_ago: float
    #: As `work_ago`, but zero too until the first workers have joined.
    idle_for: float
    close_when_done: bool = False


class End(NamedTuple):
    seconds: float
    because: str


class GraceEnd(End):
    """An end that a driver's return puts off."""


def next_end(grace: float | None, idle_timeout: float | None, signs: Signs) -> End | None:
    """The soonest end, if nothing changes. None while work or a driver holds the cluster."""
    ends = []
    if signs.close_when_done:
        seconds = LINGER - signs.work_ago if signs.work_ago else math.inf
        ends.append(End(seconds, "close_when_done(): the last task is done"))
    if grace is not None and signs.driver_ago and signs.work_ago:
        seconds = grace - min(signs.driver_ago, signs.work_ago)
        because = f"no driver and no work for {format_clock(grace)} (grace)"
        ends.append(GraceEnd(seconds, because))
    if idle_timeout is not None and signs.idle_for:
        because = f"no task for {format_clock(idle_timeout)} (idle_timeout)"
        ends.append(End(idle_timeout - signs.idle_for, because))
    return min(ends, default=None)
