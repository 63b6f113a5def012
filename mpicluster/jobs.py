"""Submits a cluster's jobs, and finds out how they are."""

import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from . import batch, causes, files, poller
from .batch._runner import SUBMIT_TIMEOUT, CommandMissing
from .errors import SubmissionRefused, Unanswered
from .record import Launch, Record
from .states import Cause, JobState, Seen, Verdict

#: Pauses between looks for a job whose submission was not answered.
ADOPTION_PAUSES = (0.5, 1, 2, 4, 8, 15, 30)
#: So many listings without the job mean that it was not accepted.
LISTINGS_TO_BE_SURE = 3
#: After its exit record, a job that the batch system still lists is judged by that record.
LINGERING = 10.0
NOT_ACCEPTED = Verdict(Cause.NOT_ACCEPTED, "was not accepted", remedy="Submit it again.")


class JobView(NamedTuple):
    launch: Launch
    state: JobState
    #: Why it ended, or is ending.
    verdict: Verdict | None = None
    seen: Seen | None = None


def plan(
    record: Record, number: int, pool: str | None, rung: int, job: batch.Job, system: str
) -> Launch:
    fields = {key: value for key, value in job._asdict().items() if key not in ("token", "folder")}
    stored = {"number": number, "pool": pool, "rung": rung, "system": system, "job": fields}
    return Launch(record, record.launch_folder(number), stored | {"created": time.time()})


def store(launch: Launch) -> None:
    """Before the submission, so that a crash leaves no job that we do not know of."""
    launch.folder.mkdir(mode=0o700)
    files.replace(launch.folder / "plan.json", files.to_json(launch.plan))


def submit(launch: Launch) -> str:
    """Never submits twice. Raises Unanswered if the job was not found, and may yet appear."""
    try:
        job_id = launch.system.submit(launch.job, launch.script)
    except CommandMissing as error:
        raise SubmissionRefused(str(error)) from None
    except Unanswered as error:
        job_id = _adopt(launch, error)
    _remember(launch, job_id)
    poller.of(launch.system).submitted(job_id)
    return job_id


def _remember(launch: Launch, job_id: str) -> None:
    launch.plan = {**launch.plan, "job_id": job_id}
    with suppress(OSError):  # on a full disk, others find the job by its token
        files.replace(launch.folder / "id", job_id)


def _adopt(launch: Launch, error: Unanswered) -> str:
    listings = 0
    for pause in ADOPTION_PAUSES:
        time.sleep(pause)
        with suppress(Unanswered):
            if job_id := launch.job_id() or launch.system.find(launch.token):
                return job_id
            listings += 1
        if listings == LISTINGS_TO_BE_SURE:
            break
    # Should the job turn up after all, it sees this and exits.
    launch.declare(NOT_ACCEPTED._replace(evidence=(str(error),)))
    if listings == LISTINGS_TO_BE_SURE:
        launch.conclude(NOT_ACCEPTED._replace(evidence=(str(error),)))
    raise Unanswered(
        f"{launch.system.name} did not confirm the submission: {error}\n"
        "If the job turns up, it exits as soon as it starts. It is safe to submit again."
    )


_searched_at: dict[str, float] = {}


def _without_id(launch: Launch, ask: bool, urgent: bool) -> JobView | None:
    """Its submitter is still at work, or died. None if the job has now been found."""
    unknown = JobView(launch, JobState.UNKNOWN, seen=Seen(JobState.UNKNOWN, reason="submitting"))
    searched_at = _searched_at.get(launch.token)
    if not ask or (searched_at and time.monotonic() - searched_at < (1 if urgent else 20)):
        return unknown
    _searched_at[launch.token] = time.monotonic()
    try:
        job_id = launch.system.find(launch.token)
    except Unanswered as error:
        return unknown._replace(seen=Seen(JobState.UNKNOWN, reason=str(error)))
    if job_id:
        _remember(launch, job_id)
        return None
    outcome = launch.outcome()
    if outcome or time.time() - launch.plan["created"] > 2 * SUBMIT_TIMEOUT:
        launch.declare(outcome or NOT_ACCEPTED)
        launch.conclude(outcome or NOT_ACCEPTED)
        return JobView(launch, JobState.ENDED, outcome or NOT_ACCEPTED)
    return unknown


def _is_ours(launch: Launch, seen: Seen) -> bool:
    """Ids are reused, so a listed job must also carry our token."""
    if launch.record.is_legacy:
        places = (str(launch.record.stored["workdir"]), str(launch.record.workdir))
        return os.path.realpath(seen.directory or "") in map(os.path.realpath, places)
    return seen.mark is None or launch.token in seen.mark


def _has_settled(launch: Launch) -> bool:
    """A job that has just vanished may be missing from one listing, or not yet in accounting."""
    if not launch.system.settle_time or launch.outcome():
        return True
    exit = launch.exit()
    if exit and exit.status < 128 and not exit.signal:
        return True
    try:
        files.claim(launch.folder / "missed", str(time.time()))
    except OSError:
        return True
    missed_at = float(files.read_text(launch.folder / "missed") or 0)
    return time.time() - missed_at > launch.system.settle_time or bool(causes.history(launch))


def _view(launch: Launch, job_id: str, ask: bool) -> JobView:
    source = poller.of(launch.system)
    seen = source.answer(job_id)
    if seen and not _is_ours(launch, seen):
        seen = None
    if seen is None or seen.state is JobState.ENDED:
        if not ask or (seen is None and not _has_settled(launch)):
            return JobView(launch, JobState.ENDING, seen=seen)
        verdict = causes.judge(launch, seen)
        launch.conclude(verdict)
        source.forget(job_id)
        return JobView(launch, JobState.ENDED, launch.verdict() or verdict, seen)
    if launch.exit():
        lingers = source.hurry((launch.token, "exit")) > LINGERING
        is_late = ask and (lingers or seen.state is JobState.UNKNOWN)
        judged = causes.judge(launch, None) if is_late else None
        return JobView(launch, JobState.ENDING, judged, seen)
    if seen.state in (JobState.QUEUED, JobState.UNKNOWN) and launch.started():
        unasked = seen.state is JobState.QUEUED or not ask
        return JobView(launch, JobState.RUNNING, seen=Seen(JobState.RUNNING) if unasked else seen)
    return JobView(launch, seen.state, seen=seen)


def observe(
    launches: Sequence[Launch],
    *,
    ask: bool = True,
    trusted: Collection[str] = (),
    doubted: Collection[tuple[str, Any]] = (),
    longest: float = poller.WAITING_INTERVAL,
) -> list[JobView]:
    """At most one query for each batch system, and with `ask` false no command at all.

    A `trusted` token's job is watched by other means, so it needs few queries. `doubted` holds
    tokens, each with a hint that its job has changed.
    """
    views: dict[str, JobView] = {}
    open_jobs: dict[batch.BatchSystem, list[tuple[Launch, str]]] = {}
    hints = dict(doubted)
    for launch in launches:
        present = files.names(launch.folder)
        if "verdict.json" in present and (verdict := launch.verdict()):
            views[launch.token] = JobView(launch, JobState.ENDED, verdict)
            poller.of(launch.system).forget(launch.job_id() or "")
        elif not launch.job_id() and (view := _without_id(launch, ask, launch.token in hints)):
            views[launch.token] = view
        else:
            open_jobs.setdefault(launch.system, []).append((launch, launch.job_id() or ""))
            if "exit" in present:
                hints[launch.token] = "exit"

    for system, pairs in open_jobs.items():
        tokens = {launch.token for launch, _ in pairs}
        for token in tokens & hints.keys():
            poller.of(system).hurry((token, hints[token]))
        if ask:
            healthy = tokens.issubset(trusted) and tokens.isdisjoint(hints)
            poller.of(system).refresh([id for _, id in pairs], healthy=healthy, longest=longest)
        views.update((launch.token, _view(launch, job_id, ask)) for launch, job_id in pairs)
    return [views[launch.token] for launch in launches]


def cancel(view: JobView, outcome: Verdict) -> None:
    """Only a job that a listing has shown to be ours. Raises Unanswered."""
    launch = view.launch
    if not launch.exit():
        launch.declare(outcome)
    if view.state is JobState.ENDED:
        return
    job_id = launch.job_id()
    if job_id is None:
        raise Unanswered("its submission has not been confirmed")
    source = poller.of(launch.system)
    source.refresh([job_id], longest=1)
    seen = source.answer(job_id)
    if seen and seen.state is JobState.UNKNOWN and seen.mark is None:
        raise Unanswered(seen.reason)
    if seen and seen.state is not JobState.ENDED and _is_ours(launch, seen):
        launch.system.cancel(job_id)
    source.hurry((launch.token, "cancel"))


def cancel_if_pointless(view: JobView, head_has_ended: bool) -> JobView:
    """A job that can never start, or whose head is gone, would only wait, or burn its nodes."""
    if view.state is JobState.ENDED or view.launch.exit():
        return view
    if view.seen and view.seen.hopeless:
        evidence = (f"{view.launch.system.name}: {view.seen.reason}",)
        summary = f"can never start ({view.seen.reason.splitlines()[0]}), so it was cancelled"
        outcome = Verdict(Cause.REFUSED, summary, evidence, "Change the request.")
        if view.launch.record.is_legacy:
            return view
    elif head_has_ended and view.state is JobState.QUEUED:
        outcome = Verdict(Cause.HEAD_LOST, "was cancelled, as its head had ended")
    else:
        return view
    try:
        cancel(view, outcome)
    except Unanswered as error:
        return view._replace(seen=Seen(view.state, reason=f"cannot be cancelled yet: {error}"))
    return view._replace(state=JobState.ENDING, verdict=outcome)
