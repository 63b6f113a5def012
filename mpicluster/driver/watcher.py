"""What a driver does in the background while it holds a handle: renews its lease, and tells the
user, unasked, of retries and of the cluster's end."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..base.notices import from_head, logger
from ..engine import clients
from ..errors import ClusterError, ClusterFailed, Unanswered
from ..jobs import snapshot
from ..jobs.snapshot import Info
from ..jobs.tracker import Observation, Tracker
from ..net import control
from ..store.record import Record, lease_period

#: Between looks at the files: at first, and once the handle is some minutes old.
PERIOD, LONGEST_PERIOD = 1.0, 5.0
#: How long a close waits for the reason why a client has just lost its scheduler.
REPORT_END_SECONDS = 20.0
_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_watchers.clear)


class Watcher:
    def __init__(self, owner: object, tracker: Tracker) -> None:
        self._tracker = tracker
        self._record = tracker.record
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._last_notice = max((n for n, _ in self._record.head().notices), default=0)
        self._complaints: set[str] = set()
        self._waits = 0
        self._is_head_gone = False
        self._is_head_silent = False
        self._has_told = False
        self.is_relaying = True
        weakref.finalize(owner, self._done.set).atexit = False
        _watchers.add(self)
        began = time.monotonic()
        self._repeat(
            self._look, lambda: min(LONGEST_PERIOD, PERIOD + (time.monotonic() - began) / 200)
        )
        # In a thread of its own, so that a slow controller cannot make the lease lapse.
        grace = self._record.request.grace
        if grace:
            self._guarded(self._renew_lease)
            self._repeat(self._renew_lease, lambda: lease_period(grace))

    def _renew_lease(self) -> None:
        control.renew_lease(self._record)

    def stop(self) -> None:
        self._done.set()

    def keep_quiet(self) -> None:
        """Do not tell of the end. We stay until no job is left, to cancel any that needs it."""
        self._has_told = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Do not look while a wait does. The cause that it raises is not told again."""
        self._waits += 1
        try:
            yield
        except ClusterFailed:
            head = self._record.launches()[0]
            if head.outcome() or head.verdict():
                self.keep_quiet()
            raise
        finally:
            self._waits -= 1

    def _repeat(self, routine: Callable[[], None], period: Callable[[], float]) -> None:
        def loop() -> None:
            while not self._done.wait(period()):
                self._guarded(routine)

        threading.Thread(target=loop, name="mpicluster", daemon=True).start()

    def _guarded(self, routine: Callable[[], None]) -> None:
        try:
            routine()
        except (OSError, ClusterError) as error:
            if not self._record.folder.exists():
                self.stop()
            elif type(error).__name__ not in self._complaints:
                self._complaints.add(type(error).__name__)
                logger.warning(f"cannot keep watch on {self._record.workdir}: {error}")

    def _look(self) -> None:
        with self._lock:
            if self._waits or self._done.is_set():
                return
            self._tracker.doubt = self._is_head_gone or _has_lost_scheduler(self._record)
            observation = self._tracker.look().settle()
            info = snapshot.take(observation)
            self.relay(observation)
            if observation.is_silent and not self._is_head_silent:
                logger.warning(f"{observation.jobs[0].launch}: {info.reason}")
            self._is_head_silent = observation.is_silent
            if self._waits or self._done.is_set():  # since we began to look
                return
            if info.status not in ("Q", "R"):
                self._tell_of_end(info)
                if not observation.has_jobs:
                    self.stop()

    def relay(self, observation: Observation) -> None:
        """Log the head's new notices."""
        notices = observation.head.notices
        fresh = [(number, text) for number, text in notices if number > self._last_notice]
        if fresh:
            self._last_notice = fresh[-1][0]
            if self.is_relaying:
                for _, text in fresh:
                    from_head(text, "report")

    def _tell_of_end(self, info: Info) -> None:
        orphans = clients.of(self._record)
        if not self._has_told and (info.error or self._is_head_gone or orphans):
            logger.warning(info.error or info.reason)
        clients.end(orphans, info.error or f"The cluster has ended: {info.reason}.")
        self._has_told = True

    def report_end(self, *, is_suspicious: bool = False) -> None:
        """Tell of an end that has begun, before a close could pass for its cause."""
        if self._done.is_set() or self._has_told:
            return
        if not is_suspicious and not _has_lost_scheduler(self._record):
            return
        with suppress(Unanswered):
            control.reachable(self._record, self._record.head().endpoints, timeout=2)
            return
        self._is_head_gone = True
        deadline = time.monotonic() + REPORT_END_SECONDS
        while time.monotonic() < deadline and not (self._done.is_set() or self._has_told):
            self._guarded(self._look)
            self._done.wait(0.2)


def _has_lost_scheduler(record: Record) -> bool:
    return any(client.status == "connecting" for client in clients.of(record))
