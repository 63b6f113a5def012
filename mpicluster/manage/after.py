"""Turns what `after` names into the ids of the jobs to wait for."""

from collections.abc import Iterable

from ..base.states import Cause
from ..batch.job import ANY_END
from ..errors import InvalidOption, did_you_mean
from ..jobs import tracker
from ..store import registry
from ..store.record import Record
from .site_rules import LOCAL_PARENT


def _refusal(text: str) -> InvalidOption:
    return InvalidOption(f"after: {text}", ("after",))


def job_ids(parents: Iterable[Record | str], system: str) -> list[str]:
    ids = []
    for parent in parents:
        record = parent if isinstance(parent, Record) else _meant_by(parent, system)
        ids += _of_cluster(record, system) if record else [str(parent)]
    return ids


def _meant_by(word: str, system: str) -> Record | None:
    """The newest cluster of that name, or the campaign that this job is of. None for any other."""
    records = registry.records(ended_too=True)
    if named := [record for record in records if record.request.name == word]:
        live = [seen.record for seen in tracker.survey(named) if seen.is_live]
        return (live or named)[-1]
    for record in reversed(records):
        heads = [own for own in record.launches() if own.holds_head and own.system.name == system]
        if record.stored.resubmit and word in (own.plain_id() for own in heads):
            return record
    if not any(map(str.isdigit, word)) and system != "flux":  # whose ids may have none
        names = {record.request.name for record in records}
        raise _refusal(f"{word!r} is no job's id and no cluster's name{did_you_mean(word, names)}")
    return None


def _of_cluster(record: Record, system: str) -> list[str]:
    heads = [launch for launch in record.launches() if launch.holds_head]
    if not heads or system not in (heads[0].system.name, record.request.system):
        raise _refusal(f"the head of {record.request.name!r} is not a job of {system}")
    views = tracker.Tracker(record).look().jobs
    if verdict := views[0].verdict:  # the batch system may have forgotten it
        if verdict.cause.is_failure or not has_succeeded(record, verdict.cause):
            raise _refusal(f"{views[0].launch} {verdict.summary}")
        return []
    prefix = LOCAL_PARENT if heads[0].system.name != system else ""
    if not record.stored.resubmit:
        return [f"{prefix}{heads[0].job_id()}"]
    # Any of a campaign's jobs may be the one to succeed, so the dependent sees for itself.
    left = [view.launch for view in views if view.launch.holds_head and not view.verdict]
    return [f"{prefix}{ANY_END}{launch.job_id()}" for launch in left]


def has_succeeded(record: Record, cause: Cause) -> bool:
    """A campaign that somebody else has stopped is not complete."""
    if cause is Cause.STOPPED and record.stored.resubmit:
        order = record.stop_order()
        return order is not None and order.inside
    return not cause.is_failure


def is_awaited(record: Record, others: Iterable[Record]) -> bool:
    """Whether one of them has yet to read how this campaign went."""
    own = {launch.job_id() for launch in record.launches()} if record.stored.resubmit else set()
    launches = (launch for other in others for launch in other.launches())
    return any(own.intersection(launch.job.campaigns_jobs) for launch in launches)
