"""Follows clusters from outside: their jobs, and what their heads report."""

import math
import queue
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..base.states import JobState
from ..store import registry
from ..store.formats import HeadReport
from ..store.record import Launch, Record
from . import acting, causes, looking
from .looking import JobView

#: The head reports at least this often.
HEARTBEAT = 5.0
#: After so long without a report we ask the batch system, and after so long we tell the user.
DOUBTFUL_SILENCE, NOTABLE_SILENCE = 20.0, 45.0


class Observation(NamedTuple):
    """All that is known of one cluster at one moment."""

    record: Record
    #: The head's job comes first.
    jobs: list[JobView]
    head: HeadReport
    #: Seconds since its head's job last gave a sign of life. None if that has not started.
    silence: float | None = None

    @property
    def is_silent(self) -> bool:
        """Its head's job runs, but no reports come any more."""
        view = self.jobs[0]
        is_at_work = view.state is JobState.RUNNING and not (view.seen and view.seen.is_suspended)
        return is_at_work and bool(self.head.beat) and (self.silence or 0) > NOTABLE_SILENCE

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
        #: The last report came between these two looks.
        self._beat_between = (-math.inf, -math.inf)
        self._looked_at = -math.inf
        #: Set by whoever has a hint that the head is gone.
        self.doubt: object = None

    def look(self, *, ask: bool = True) -> Observation:
        return look_at([self], ask=ask)[0]

    def follow(self) -> Observation:
        """For a wait: looks and settles. While the batch system hangs, it returns what was known
        before, so that the wait can end."""
        if (results := self._looking) is None:  # waits in several threads may share it
            results = self._looking = queue.SimpleQueue()
            threading.Thread(target=self._look_into, args=(results,), daemon=True).start()
        try:
            result = results.get(timeout=0.5)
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

    def _silence(self, head: HeadReport, launches: Sequence[Launch]) -> float | None:
        """By the head's clock only as far as our own looks cannot tell, since clocks differ."""
        started, now = launches and launches[0].started(), time.monotonic()
        if (beat := (bool(started), head.beat)) != self._beat:
            self._beat, self._beat_between = beat, (self._looked_at, now)
        self._looked_at, (earliest, latest) = now, self._beat_between
        if not started:
            return None
        return max(now - latest, min(time.time() - max(head.time, started.time), now - earliest))


def look_at(
    trackers: Sequence[Tracker], *, ask: bool = True, judge: bool = True, hint: object = None
) -> list[Observation]:
    """With one query for all. With a `hint`, all their jobs are expected to change soon."""
    launches = [tracker.record.launches() for tracker in trackers]
    trusted: set[str] = set()
    doubted: list[tuple[str, object]] = []
    unlisted = []
    for tracker, own in zip(trackers, launches, strict=True):
        head = tracker.record.head()
        silence = tracker._silence(head, own)
        unlisted.append(Observation(tracker.record, [], head, silence))
        reports = silence is not None and silence < DOUBTFUL_SILENCE and not own[0].exit()
        if reports:
            trusted.update(launch.token for launch in own)
        if head.beat and (tracker.doubt or not reports):
            doubted += [(launch.token, (tracker.doubt, tracker._beat)) for launch in own[:1]]
    everything = [launch for own in launches for launch in own]
    doubted += [(launch.token, hint) for launch in everything if hint]
    views = iter(
        looking.observe(everything, ask=ask, judge=judge, trusted=trusted, doubted=doubted)
    )

    observations = []
    for observation, own in zip(unlisted, launches, strict=True):
        observation.jobs.extend(next(views) for _ in own)
        if own and observation.jobs[0].state is JobState.ENDED:
            # It may have written its last report since.
            observation = observation._replace(head=observation.record.head())
        observations.append(_continued(observation))
    return observations


def _continued(observation: Observation) -> Observation:
    """Between two jobs of a script, the cluster is the one that is to come."""
    record, views, head, _ = observation
    while views and views[0].launch.number < record.stored.resubmit:
        verdict, number = views[0].verdict, views[0].launch.number + 1
        coming = [view for view in views if view.launch.number == number]
        if not (verdict and verdict.cause in causes.CONTINUED and coming):
            break
        if record.order("drain"):  # no job is to come, so this one's end is the run's
            break
        others = sorted(set(views) - set(coming), key=lambda view: view.launch.number)
        observation = Observation(record, views := coming + others, head.for_next_head())
    return observation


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
