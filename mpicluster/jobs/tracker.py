"""Follows clusters from outside: their jobs, and what their heads report."""

import queue
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..base.states import JobState
from ..store import registry
from ..store.formats import HeadReport
from ..store.record import Launch, Record
from . import acting, looking
from .looking import JobView

#: The head reports at least this often. Three missed reports make us ask the batch system.
HEARTBEAT = 5.0


class Observation(NamedTuple):
    """All that is known of one cluster at one moment."""

    record: Record
    #: The head's job comes first.
    jobs: list[JobView]
    head: HeadReport

    @property
    def has_jobs(self) -> bool:
        return any(view.state is not JobState.ENDED for view in self.jobs)

    @property
    def is_live(self) -> bool:
        """Its head is there or to come, and nobody has told it to end."""
        if not self.jobs or self.jobs[0].state in (JobState.ENDING, JobState.ENDED):
            return False
        return not self.record.stop_order() and not self.jobs[0].launch.outcome()

    def settle(self) -> "Observation":
        return self._replace(jobs=acting.settle(self.jobs))


class Tracker:
    def __init__(self, record: Record) -> None:
        self.record = record
        self._looking: queue.SimpleQueue[Observation | Exception] | None = None
        self._beat: object = None
        self._beat_seen_at = time.monotonic()
        #: Set by whoever has a hint that the head is gone.
        self.doubt: object = None

    def look(self, *, ask: bool = True) -> Observation:
        return look_at([self], ask=ask)[0]

    def follow(self) -> Observation:
        """For a wait: looks and settles. While the batch system hangs, it returns what was known
        before, so that the wait can end."""
        if self._looking is None:
            self._looking = queue.SimpleQueue()
            threading.Thread(target=self._look_into, args=(self._looking,), daemon=True).start()
        try:
            result = self._looking.get(timeout=0.5)
        except queue.Empty:
            return self.look(ask=False)
        self._looking = None
        if isinstance(result, Exception):
            raise result
        return result

    def _look_into(self, results: "queue.SimpleQueue[Observation | Exception]") -> None:
        try:
            results.put(self.look().settle())
        except Exception as error:
            results.put(error)

    def _reports(self, head: HeadReport, launches: Sequence[Launch]) -> bool:
        started = bool(launches and launches[0].started())
        beat = (started, head.beat)
        if beat != self._beat:
            self._beat, self._beat_seen_at = beat, time.monotonic()
        return started and time.monotonic() - self._beat_seen_at < 3 * HEARTBEAT


def look_at(
    trackers: Sequence[Tracker], *, ask: bool = True, judge: bool = True
) -> list[Observation]:
    """With one query for all."""
    launches = [tracker.record.launches() for tracker in trackers]
    heads = [tracker.record.head() for tracker in trackers]
    trusted: set[str] = set()
    doubted = []
    for tracker, own, head in zip(trackers, launches, heads, strict=True):
        if tracker._reports(head, own) and not tracker.doubt:
            trusted.update(launch.token for launch in own)
        elif head.beat:
            doubted += [(launch.token, (tracker.doubt, tracker._beat)) for launch in own[:1]]
    everything = [launch for own in launches for launch in own]
    views = iter(
        looking.observe(everything, ask=ask, judge=judge, trusted=trusted, doubted=doubted)
    )

    observations = []
    for tracker, own, head in zip(trackers, launches, heads, strict=True):
        own_views = [next(views) for _ in own]
        if own and own_views[0].state is JobState.ENDED:
            head = tracker.record.head()  # it may have written its last report since
        observations.append(Observation(tracker.record, own_views, head))
    return observations


def survey(records: Sequence[Record], *, settle: bool = False) -> list[Observation]:
    observations = look_at([Tracker(record) for record in records])
    return [observation.settle() for observation in observations] if settle else observations


def listed(*, ended_too: bool) -> list[Observation]:
    """This user's clusters that have a job, or all of them."""
    records = registry.records(ended_too=ended_too)
    if not ended_too:
        unjudged = look_at([Tracker(record) for record in records], judge=False)
        records = [observation.record for observation in unjudged if observation.has_jobs]
    return survey(records)
