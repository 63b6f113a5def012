"""Ends clusters in the right order, and confirms that their jobs are gone."""

import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from .. import batch
from ..base.notices import logger
from ..base.states import Cause, JobState, Verdict
from ..base.timeouts import CONFIRM_SECONDS, OBEY_SECONDS
from ..base.units import count
from ..errors import ClusterError, InvalidRequest, StopFailed, Unanswered
from ..jobs import acting, tracker
from ..jobs.looking import JobView
from ..net import control
from ..store import registry
from ..store.formats import Order, SizeOrder, StopOrder
from ..store.record import Launch, Record
from . import unreadable

CANCEL_TRIES = 3


def caller(what: str) -> str:
    return f"{what} on {os.uname().nodename} (process {os.getpid()})"


def stopped_by(by: str) -> Verdict:
    return Verdict(Cause.STOPPED, f"was stopped by {by}")


class Stop:
    """One act of stopping. A job that cannot be cancelled does not spare the rest."""

    def __init__(
        self,
        by: str,
        *,
        pool: str | None = None,
        dry_run: bool = False,
        drain: bool = False,
        inside: bool = False,
    ) -> None:
        if drain and pool:
            raise InvalidRequest(
                "Only a whole cluster is drained. For a pool, scale it to 0 nodes."
            )
        self.by = by
        self.pool = pool
        self.dry_run = dry_run
        self.drain = drain
        #: It is the doing of the cluster's own script.
        self.inside = inside
        self.dependents_cancelled: list[str] = []
        self.dependents_left: list[str] = []
        self.problems: list[str] = []
        #: The ids of the clusters that still have a job.
        self.unfinished: set[str] = set()

    def concerns(self, launch: Launch) -> bool:
        return self.pool is None or launch.pool == self.pool

    def cancel_dependents(self, views: Iterable[JobView]) -> None:
        alive = [view.launch for view in views if view.state is not JobState.ENDED]
        ids = [(launch.system, launch.job_id()) for launch in alive if self.concerns(launch)]
        self._cancel_dependents_of([(system, job_id) for system, job_id in ids if job_id])

    def _cancel_dependents_of(self, jobs: Iterable[tuple[batch.BatchSystem, str]]) -> None:
        """Cancel the jobs that wait for these. Raises if they cannot be listed, and might start."""
        parents: dict[batch.BatchSystem, list[str]] = {}
        for system, job_id in jobs:
            parents.setdefault(system, []).append(job_id)
        for system, ids in parents.items():
            try:
                found = system.dependents(ids)
            except Unanswered as error:
                message = f"The dependent jobs cannot be listed, so nothing was stopped: {error}"
                raise StopFailed(message) from None
            self.dependents_left += map(system.plain_id, found.left)
            ours = _launches_by_id(system) if found.doomed else {}
            for job_id in found.doomed:
                self._cancel_dependent(system, job_id, ours.get(job_id))

    def _cancel_dependent(
        self, system: batch.BatchSystem, job_id: str, ours: Launch | None
    ) -> None:
        try:
            if not self.dry_run:
                if ours:
                    ours.declare(stopped_by(f"{self.by}, as a dependent"))
                system.cancel(job_id)
            self.dependents_cancelled.append(system.plain_id(job_id))
        except Unanswered as error:
            self.problems.append(f"The dependent job {job_id} could not be cancelled: {error}")

    def run(self, observations: Sequence[tracker.Observation], dependents: bool) -> None:
        views = [view for observation in observations for view in observation.jobs]
        if dependents:
            self.cancel_dependents(views)
        if self.dry_run:
            return
        records = [observation.record for observation in observations]
        if self.drain:
            self.await_drain(observations)
            observations = tracker.survey(records)
            views = [view for observation in observations for view in observation.jobs]
        name, order = self._order()
        # Queued jobs go first: one of them may be waiting for a running one to end.
        for view in reversed(views):
            if view.state is JobState.QUEUED and view.launch.holds_head and not self.pool:
                self._cancel(view)
        for observation in observations:
            self._store(observation, name, order)
        heads = [seen.record for seen in observations if _has_head(seen)]
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda record: control.deliver(record, name, order, timeout=2), heads))
        self._confirm(records)
        for record in records:
            tracker.Tracker(record).look(ask=False).settle()  # takes it off the live list
        if self.pool is None:
            self._stop_deleted(records, dependents)

    def _stop_deleted(self, records: Sequence[Record], dependents: bool) -> None:
        """End the groups that we never heard of, as their cluster's folder is gone."""
        deleted = {record.id for record in records if not record.folder.exists()}
        if not deleted:
            return
        _, unreadable_clusters = registry.read_all()
        for cluster in unreadable_clusters:
            if cluster.id in deleted:
                self.run_unreadable(cluster, dependents)

    def run_unreadable(self, cluster: registry.Unreadable, dependents: bool) -> list[str]:
        """End a cluster whose files are gone or damaged, and return the ids of its jobs."""
        deadline = time.monotonic() + CONFIRM_SECONDS
        jobs: list[tuple[batch.BatchSystem, str]] = []
        try:
            # Again and again, since its head may be submitting a group just now.
            while left := unreadable.jobs_of(cluster):
                new = [job for job in left if job not in jobs]
                jobs += new
                if dependents:
                    self._cancel_dependents_of(new)
                if self.dry_run:
                    break
                for system, job_id in new:
                    system.cancel(job_id)
                if time.monotonic() > deadline:
                    raise Unanswered(f"job {left[0][1]} is still there")
                time.sleep(1)
            if jobs and not self.dry_run:
                registry.mark_ended(cluster.id)
        except Unanswered as error:
            self.unfinished.add(cluster.id)
            self.problems.append(f"The cluster in {cluster.workdir} could not be stopped: {error}")
        return [system.plain_id(job_id) for system, job_id in jobs]

    def order_drain(self, observations: Sequence[tracker.Observation]) -> list[Record]:
        """Tell the clusters that have a head at work to drain, and return them."""
        working = [seen for seen in observations if seen.is_live and seen.head.beat]
        order = StopOrder(self.by)
        for seen in working:
            with suppress(OSError):
                seen.record.store_order("drain", order)
            control.deliver(seen.record, "drain", order)
        return [seen.record for seen in working]

    def await_drain(self, observations: Sequence[tracker.Observation]) -> None:
        """Order a drain, and wait for as long as their tasks run, which the walltime bounds."""
        trackers = [tracker.Tracker(record) for record in self.order_drain(observations)]
        began = time.monotonic()
        told = 0
        while True:
            live = [seen for seen in tracker.look_at(trackers) if seen.is_live and seen.head.beat]
            if not live:
                return
            running = sum(seen.head.tasks.running for seen in live if seen.head.tasks)
            if running not in (0, told):
                logger.info(f"waiting for {count(running, 'running task')}")
                told = running
            time.sleep(min(5.0, 0.2 + (time.monotonic() - began) / 100))

    def _order(self) -> tuple[str, Order]:
        if self.pool is None:
            return "stop", StopOrder(self.by, inside=self.inside)
        return f"size-{self.pool}", SizeOrder(0, 0, self.by)

    def _store(self, observation: tracker.Observation, name: str, order: Order) -> None:
        try:
            observation.record.store_order(name, order)
        except OSError:
            return  # a full disk or a deleted folder: the head is told, or cancelled, all the same
        for view in observation.jobs:
            is_running = view.state is not JobState.ENDED and not view.launch.exit()
            if is_running and self.concerns(view.launch) and not view.launch.was_signalled():
                view.launch.declare(stopped_by(self.by))

    def _cancel(self, view: JobView) -> str | None:
        try:
            acting.cancel(view, stopped_by(self.by))
        except ClusterError as error:
            return str(error)
        return None

    def _confirm(self, records: Sequence[Record]) -> None:
        """Wait until the jobs are gone, and cancel those that do not end by themselves."""
        began = time.monotonic()
        trackers = [tracker.Tracker(record) for record in records]
        failures: dict[str, list[str]] = {}
        next_cancel: dict[str, float] = {}
        while True:
            # Listed afresh, since a head may have been submitting a group just then.
            observations = tracker.look_at(trackers, hint=began)
            views = [
                view for seen in observations for view in seen.jobs if self.concerns(view.launch)
            ]
            waited = time.monotonic() - began
            left = [view for view in views if not _is_gone(view)]
            to_try = [v for v in left if len(failures.get(v.launch.token, ())) < CANCEL_TRIES]
            if not to_try or waited > CONFIRM_SECONDS:
                break
            for view in to_try:
                token = view.launch.token
                if waited >= next_cancel.get(token, _patience(view)):
                    error = self._cancel(view)
                    next_cancel[token] = time.monotonic() - began + (1 if error else 20)
                    if error:
                        failures.setdefault(token, []).append(error)
            time.sleep(max(0.05, waited / 50))
        for view in left:
            self.unfinished.add(view.launch.record.id)
            errors = failures.get(view.launch.token)
            why = f"could not be cancelled: {errors[-1]}" if errors else f"is still {view.state}"
            self.problems.append(f"{view.launch.record.request.name}: {view.launch} {why}")

    def raise_problems(self) -> None:
        if self.problems:
            raise StopFailed("\n".join(self.problems))


def _has_head(observation: tracker.Observation) -> bool:
    return bool(observation.head.beat) and observation.jobs[0].state is not JobState.ENDED


def _is_gone(view: JobView) -> bool:
    return view.state is JobState.ENDED or view.is_missing


def _patience(view: JobView) -> float:
    """Return the seconds before it is cancelled. A job that has started ends by itself."""
    if view.launch.exit():
        return 3 * OBEY_SECONDS
    return 0 if view.state is JobState.QUEUED else OBEY_SECONDS


def _launches_by_id(system: batch.BatchSystem) -> dict[str | None, Launch]:
    """Return our own jobs, which as dependents are to show as stopped, and not as failed."""
    launches = [own for record in registry.records() for own in record.launches()]
    return {own.job_id(): own for own in launches if own.system is system and not own.verdict()}
