"""Fits what the user left to us to the site's rules: the default walltime, directives of our own,
and the place of the head. Every rung of every pool is checked on the way."""

import os
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from .. import batch
from ..base.units import format_hms
from ..errors import InvalidOption, SubmissionRefused
from ..jobs.scripts import job_for
from ..request import GroupRequest, Request
from ..request.building import HEAD_DEFAULTS

_WHY_LEFT_OUT = {
    "--mem": "the site takes no memory option, so --mem is left out, and the workers keep to "
    "`memory` by themselves",
    "--exclusive": "the site refuses --exclusive, so it is left out. If a job then gets less than "
    "whole nodes, give cpus_per_task",
}
_ON_A_LOGIN_HOST = (
    "Some sites end long or large processes there. To keep it in a job, name a queue that shares "
    'nodes in head_options={"queue": ...}, or set head="job".'
)


#: Starts an entry of `after` that is the head of a cluster on a login host.
LOCAL_PARENT = f"{batch.LOCAL}:"


def local_parents(values: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the parents whose heads are on a login host. No batch system can wait for these."""
    ids = tuple(
        id.removeprefix(LOCAL_PARENT)
        for id in values.get("after", ())
        if id.startswith(LOCAL_PARENT)
    )
    if ids and values.get("head") not in (None, "here"):
        raise InvalidOption(
            'after: that cluster\'s head is on a login host, so this one needs head="here"',
            ("after",),
        )
    return ids


class Fitted(NamedTuple):
    request: Request
    #: Where and how the head runs.
    system: str
    job: batch.Job
    notices: list[str]


def _rungs(wanted: Request, pool: GroupRequest) -> list[batch.Job]:
    rungs = range(min(len(pool.ladder), pool.max_retries + 1))
    return [job_for(wanted, pool, rung=rung, nodes=max(1, pool.nworkers)) for rung in rungs]


class _Fitting:
    def __init__(self, wanted: Request, values: Mapping[str, Any]) -> None:
        in_queue = tuple(id for id in wanted.after if not id.startswith(LOCAL_PARENT))
        self._wanted = wanted._replace(after=in_queue)
        self._values = values
        self._system = batch.get(wanted.system)
        self._notices: list[str] = []

    def _within_limit(self, name: str, pool: GroupRequest) -> GroupRequest:
        own = self._values.get("pools", {}).get(name) or {}
        if "walltime" in self._values or own.get("walltime") is not None:
            return pool
        ladder = list(pool.ladder)
        for index, job in enumerate(_rungs(self._wanted, pool)):
            longest = self._system.max_walltime(job)
            if longest and longest < job.walltime:
                ladder[index] = ladder[index]._replace(walltime=longest)
        return pool._replace(ladder=tuple(ladder))

    def _fit_pools(self) -> list[batch.Job]:
        pools = {name: self._within_limit(name, pool) for name, pool in self._wanted.pools.items()}
        rungs = {name: _rungs(self._wanted, pool) for name, pool in pools.items()}
        asked = list(dict.fromkeys(job for jobs in rungs.values() for job in jobs))
        for job in asked:
            self._system.directives(job)
        first = asked[0]._replace(after=self._wanted.after)
        fitted = dict(zip(asked, self._system.fit([first, *asked[1:]]), strict=True))
        for name, jobs in rungs.items():
            self._notices += [
                f"the default walltime is cut to the queue's limit, {format_hms(job.walltime)}"
                for job, wished in zip(jobs, self._wanted.pools[name].ladder, strict=False)
                if fitted[job].walltime == job.walltime < wished.walltime
            ]
            left_out = [fitted[job].skip[len(job.skip) :] for job in jobs]
            self._notices += [
                _WHY_LEFT_OUT.get(option, f"the site refuses {option}, so it is left out")
                for options in left_out
                for option in options
            ]
            if len(set(left_out)) == 1:  # then the head need not find it out again
                pools[name] = pools[name]._replace(skip_directives=fitted[jobs[0]].skip)
        at_once = {name: fitted[jobs[0]] for name, jobs in rungs.items() if pools[name].nworkers}
        for one, other in combinations(at_once, 2):
            rule = self._system.blocks(at_once[one], at_once[other])
            if rule:
                self._notices.append(
                    f"the pools {one} and {other} cannot run at once: {rule}. To have them take "
                    "turns, give them nworkers=0, let each adapt, and pass results in files."
                )
        self._wanted = self._wanted._replace(pools=pools)
        return list(fitted.values())

    def _head_job(self, job: batch.Job, workers: Collection[batch.Job]) -> batch.Job:
        """Return the head's job with the longest walltime that the site takes.

        Its filter may hide its limits, so multiples of the workers' walltime are tried too.
        """
        job = job._replace(after=self._wanted.after)
        if not self._wanted.head_walltime_is_default:
            return self._system.fit([job])[0]
        longest = min(job.walltime, self._system.max_walltime(job) or job.walltime)
        shorter = [times * max(worker.walltime for worker in workers) for times in (4, 2, 1)]
        *longer, last = [longest, *(seconds for seconds in shorter if seconds < longest)]
        for walltime in longer:
            try:
                return self._system.fit([job._replace(walltime=walltime)])[0]
            except SubmissionRefused:
                continue
        return self._system.fit([job._replace(walltime=last)])[0]

    def _here(self, job: batch.Job, why: str) -> Fitted:
        if why:
            host = os.uname().nodename
            self._notices.append(
                f"the head runs on this host, {host}, as {why}. {_ON_A_LOGIN_HOST}"
            )
        parents = local_parents(self._values)
        local = batch.Job(
            token="", folder=None, name=job.name, walltime=job.walltime, after=parents
        )
        request = self._wanted._replace(head="here")
        return Fitted(request, system=batch.LOCAL, job=local, notices=self._notices)

    def _over_quota(self, head: batch.Job, workers: Sequence[batch.Job]) -> str | None:
        """Return the site's rule against these jobs and the continuations, which queue at once."""
        continuations = self._values.get("resubmit", 0)
        if not continuations:
            return None
        return self._system.limit_on([head] * (1 + continuations) + list(workers))

    def _refuse_if(self, quota: str | None) -> None:
        if quota:
            raise SubmissionRefused(
                f"resubmit={self._values['resubmit']} needs more jobs at once than you may have: "
                f"{quota}. The first job and each continuation count, and so does a job of "
                'workers. Lower resubmit, or use head="here".'
            )

    def _in_job(self, job: batch.Job) -> Fitted:
        return Fitted(self._wanted, system=self._system.name, job=job, notices=self._notices)

    def _blocking_rule(self, head: batch.Job, workers: Sequence[batch.Job]) -> str | None:
        for worker in workers:
            rule = self._system.blocks(head, worker)
            if rule:
                return rule
        return None

    def fit(self) -> Fitted:
        workers = self._fit_pools()
        wanted = self._wanted
        if wanted.head_job is None:
            self._refuse_if(self._over_quota(workers[0], []))
            return self._in_job(workers[0])
        asked = job_for(wanted, wanted.head_job, rung=0, nodes=1)
        if wanted.head != "here":
            return self._place_head(asked, workers)
        if local_parents(self._values):
            return self._here(asked, "it waits for a head on a login host")
        return self._here(asked, why="")

    def _place_head(self, asked: batch.Job, workers: Sequence[batch.Job]) -> Fitted:
        """Give the head a job of its own, or where that is better and allowed, run it here."""
        may_move = not self._values.get("head")
        options = {**self._values.get(HEAD_DEFAULTS, {}), **self._values.get("head_options", {})}
        try:
            job = self._head_job(asked, workers)
        except SubmissionRefused as error:
            if options or not may_move:
                raise
            refusal = " ".join(str(error).split())
            return self._here(asked, f"a small job of its own is refused ({refusal})")
        rule = self._blocking_rule(job, workers)
        if may_move and rule:
            why = f"a job of its own would keep its workers from starting ({rule})"
            return self._here(asked, why)
        quota = self._over_quota(job, workers[:1])
        if quota and may_move and not options:
            return self._here(asked, f"its jobs would leave the workers none ({quota})")
        self._refuse_if(quota)
        has_chosen_nodes = "queue" in options or job.whole_nodes
        if may_move and not has_chosen_nodes and self._system.takes_whole_node(job):
            return self._here(asked, "a job of its own would be billed a whole node")
        if rule:
            self._notices.append(
                f'with head="job", the head\'s job will keep its workers from starting: {rule}. '
                'Use head="here", or give it another queue in head_options.'
            )
        elif self._wanted.head_walltime_is_default and job.walltime < asked.walltime:
            self._notices.append(
                f"the head's queue allows {format_hms(job.walltime)}, less than the "
                f"{format_hms(asked.walltime)} that every attempt could take; the cluster ends "
                'then. To change that, use head_options or head="here".'
            )
        return self._in_job(job)


def fit(wanted: Request, values: Mapping[str, Any]) -> Fitted:
    """Fit the request to the site. `values`, its keywords, tell what the user has chosen."""
    with batch.runner.remembering():
        fitted = _Fitting(wanted, values).fit()
    return fitted._replace(notices=list(dict.fromkeys(fitted.notices)))
