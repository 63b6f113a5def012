"""Turns what `after` names into the ids of the jobs to wait for."""

from collections.abc import Iterable

from ..base.states import Cause
from ..batch.job import ANY_END
from ..errors import InvalidOption, did_you_mean
from ..jobs import tracker
from ..store import registry
from ..store.record import Record
from .site_rules import LOCAL_PARENT


def job_ids(parents: Iterable[Record | str], system: str) -> list[str]:
    ids = []
    for parent in parents:
        record = parent if isinstance(parent, Record) else _meant_by(parent, system)
        if record:
            ids += _of_cluster(record, system)
        else:
            ids.append(str(parent))
    return ids


def _meant_by(word: str, system: str) -> Record | None:
    """Return the newest cluster of that name, or the campaign that this job is of, or None."""
    records = registry.records(ended_too=True)
    named = [record for record in records if record.request.name == word]
    if named:
        live = [seen.record for seen in tracker.survey(named) if seen.is_live]
        return live[-1] if live else named[-1]
    for record in reversed(records):
        heads = [own for own in record.launches() if own.holds_head and own.system.name == system]
        if record.stored.resubmit and word in (own.plain_id() for own in heads):
            return record
    if not any(map(str.isdigit, word)) and system != "flux":  # whose ids may have none
        names = {record.request.name for record in records}
        raise InvalidOption.of(
            "after", f"{word!r} is no job's id and no cluster's name{did_you_mean(word, names)}"
        )
    return None


def _of_cluster(record: Record, system: str) -> list[str]:
    heads = [launch for launch in record.launches() if launch.holds_head]
    if not heads or system not in (heads[0].system.name, record.request.system):
        raise InvalidOption.of(
            "after", f"the head of {record.request.name!r} is not a job of {system}"
        )
    views = tracker.Tracker(record).look().jobs
    verdict = views[0].verdict
    if verdict:  # the batch system may have forgotten it
        if verdict.cause.is_failure or not has_succeeded(record, verdict.cause):
            raise InvalidOption.of("after", f"{views[0].launch} {verdict.summary}")
        return []
    prefix = LOCAL_PARENT if heads[0].system.name != system else ""
    if not record.stored.resubmit:
        return [f"{prefix}{heads[0].job_id()}"]
    # Any of a campaign's jobs may be the one to succeed, so the dependent sees for itself.
    left = [view.launch for view in views if view.launch.holds_head and not view.verdict]
    return [f"{prefix}{ANY_END}{launch.job_id()}" for launch in left]


def has_succeeded(record: Record, cause: Cause) -> bool:
    """Whether it ended well. A campaign that somebody else has stopped is not complete."""
    if cause is Cause.STOPPED and record.stored.resubmit:
        order = record.stop_order()
        return order is not None and order.inside
    return not cause.is_failure


def is_awaited(record: Record, others: Iterable[Record]) -> bool:
    """Whether one of them has yet to read how this campaign went."""
    if not record.stored.resubmit:
        return False
    own = {launch.job_id() for launch in record.launches()}
    launches = (launch for other in others for launch in other.launches())
    return any(own.intersection(launch.job.campaigns_jobs) for launch in launches)
