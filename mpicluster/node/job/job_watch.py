"""What the job's first process keeps an eye on while its launcher runs."""

import os
import time

from ...base import files
from ...base.notices import logger, warn_once
from ...base.states import Cause, Verdict
from ...base.timeouts import LEAVE_SECONDS
from ...base.units import format_clock, parse_timeout
from ...errors import ClusterError, Unanswered
from ...jobs import causes
from ...store.record import Launch

PERIOD = 10.0
#: A job that runs on for so long after a sign of its end was not ended by it.
OUTLIVE_SECONDS = 20.0
SILENCE_TIMEOUT = "5m"


class JobWatch:
    """It counts its own looks rather than the time, so that a suspension does not count."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._record = launch, launch.record
        self._limit = parse_timeout(os.environ.get("MPICLUSTER_SILENCE_TIMEOUT", SILENCE_TIMEOUT))
        self._period = min(PERIOD, self._limit / 2)
        self._next_look = time.monotonic() + self._period
        self._ending_for = self._silent_for = self._signs_for = 0.0
        self._head_stamp: object = None
        self._log_size = 0
        self._signs: list[str] = []
        self.is_ending = False

    def is_overdue(self) -> bool:
        """Whether the launcher must now be ended."""
        if time.monotonic() > self._next_look:
            self._ending_for += self._period * self.is_ending
            try:
                self._look()
            except (ClusterError, OSError) as error:  # the file system may come back
                warn_once(f"the job cannot read its files: {error}")
            self._next_look = time.monotonic() + self._period
        return self._ending_for >= LEAVE_SECONDS

    def _look(self) -> None:
        if self.is_ending or self._launch.outcome():
            self.is_ending = True
        elif not self._launch.holds_head and self._launch.head_has_ended():
            self._launch.declare(Verdict(Cause.HEAD_LOST, "exited, as its head was gone"))
            self.is_ending = True
        else:
            self._outlive_signs()
            if self._launch.holds_head:
                self._listen_to_head()

    def _outlive_signs(self) -> None:
        """A task's own step can run out of memory or time, which must not explain a later end."""
        if (size := os.fstat(2).st_size) != self._log_size:
            self._log_size = size
            _, signs = causes.signs(self._launch, files.tail(self._launch.log))
            if signs != self._signs:
                self._signs, self._signs_for = signs, 0
                return
        self._signs_for += self._period
        if self._signs and self._signs_for >= OUTLIVE_SECONDS:
            logger.info(causes.OUTLIVED)

    def _listen_to_head(self) -> None:
        stamp, before = self._record.head_stamp(), self._head_stamp
        self._head_stamp = stamp
        if stamp is None or stamp != before or self._head_answers():
            self._silent_for = 0
            return
        self._silent_for += self._period
        if self._silent_for >= self._limit:
            summary = f"was ended, as its head had been silent for {format_clock(self._limit)}"
            remedy = (
                "The head was frozen, or busy with a very large graph. To wait longer for it, "
                'set env={"MPICLUSTER_SILENCE_TIMEOUT": "30m"}.'
            )
            self._launch.declare(Verdict(Cause.HEAD_LOST, summary, (), remedy))
            self._ending_for = LEAVE_SECONDS

    def _head_answers(self) -> bool:
        """Its reports also stop when the disk is full."""
        from ...net import control

        try:
            return bool(control.reachable(self._record, self._record.head().endpoints, timeout=2))
        except Unanswered:
            return False
