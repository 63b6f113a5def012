"""Finds the form in which a site takes one job, by asking `sbatch --test-only`. That passes through
the site's filter, and tells the partition, but heeds few limits: those are read from `Site`."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ....base.units import GIB, MIB, clock_seconds, count
from ....errors import InvalidOption, SubmissionRefused, Unanswered
from ... import runner
from ...job import Job
from ...limits import check_limits, check_name
from ...system import BatchSystem
from . import slurm_requests
from .slurm_requests import ALL_MEMORY
from .slurm_resources import (
    FEWEST_NODES,
    JOB_COUNTS,
    NODES_AT_ONCE,
    SUBMIT_COUNTS,
    Limit,
    Row,
    Site,
    number,
)

#: Slurm says this after the filter has passed a job, also while the nodes are only down.
_NO_NODES = r"node configuration is not available"
_NOT_NOW = r"not available \((down|inactive)|nodes are busy|test-only"
#: A job of one CPU may be given all the threads of its core.
_THREADS = 8


class _Answer(NamedTuple):
    #: Empty if the site takes the job, or may later, or does not say.
    refusal: str = ""
    partition: str = ""
    cpus: int = 0

    @property
    def is_filtered_out(self) -> bool:
        return bool(self.refusal) and not re.search(_NO_NODES, self.refusal)


def _gives_whole_nodes(partition: Mapping[str, str]) -> bool:
    """Slurm says so in the second way from 26.05 on."""
    return partition.get("OverSubscribe") == "EXCLUSIVE" or partition.get("Exclusive") == "NODE"


class Fitting:
    def __init__(self, system: BatchSystem, job: Job) -> None:
        given = system.given(job)
        self._system = system
        self._site = Site()
        self._given = given
        if given.get("nodes", str(job.nodes)) != str(job.nodes) or "array" in given:
            raise InvalidOption.of("slurm_extra", "set the number of nodes with nworkers")
        self._job = job._replace(
            walltime=clock_seconds(given.get("time", "")) or job.walltime,
            memory=None if "mem" in given else job.memory,  # the ranks ask what they were given
        )
        self._qos = given.get("qos") or os.environ.get("SBATCH_QOS")
        self._named = given.get("partition") or job.queue or os.environ.get("SBATCH_PARTITION")
        is_elsewhere = "clusters" in given or "SLURM_CLUSTERS" in os.environ
        self._partitions = {} if is_elsewhere else self._site.partitions
        if self._named and self._partitions:
            self._resolve_queue(self._named)

    def _resolve_queue(self, queue: str) -> None:
        if all(name in self._partitions for name in queue.split(",")):
            return
        may_be_qos = queue == self._job.queue and not self._given.keys() & {"partition", "qos"}
        qos_names = self._site.qos if may_be_qos else {}
        is_unanswered = may_be_qos and self._site.has_accounting and not qos_names
        if queue.lower() in qos_names or is_unanswered:  # then the test decides
            self._qos = queue.lower()
            self._named = os.environ.get("SBATCH_PARTITION")
            self._job = self._job._replace(site=("qos",))
            return
        known = list(self._partitions)
        if "," not in queue:  # a job has only one QOS
            known += qos_names
        for name in queue.split(","):
            check_name("Slurm", name, known)

    def _ask(self, job: Job) -> _Answer:
        if not self._site.partitions:  # Slurm does not answer
            return _Answer()
        job = job._replace(folder=None, token="", after=())
        script = "\n".join(["#!/bin/bash", *self._system.directives(job), "true", ""])
        env = slurm_requests.environment(self._system.options_sent(job))
        try:
            reply = runner.run(["sbatch", "--test-only"], env=env, stdin=script)
        except Unanswered:
            return _Answer()
        undecided = f"{_NOT_NOW}|{self._system.lost_reply}|{self._system.passing_refusal}"
        if reply.status > 0 and not re.search(undecided, reply.complaint):
            said = "\n".join(filter(None, [reply.out.strip(), reply.err.strip()]))
            return _Answer(refusal=said or reply.complaint)
        found = re.search(r"using ([0-9]+) processors.* in partition (\S+)", reply.err)
        return _Answer(partition=found[2], cpus=int(found[1])) if found else _Answer()

    def _partition(self, answer: _Answer) -> Row:
        """Return the job's partition. It is empty if it cannot be known, or the job has several."""
        if self._named and "," in self._named:
            return {}
        name = answer.partition or self._named
        if name:
            return self._partitions.get(name, {})
        if not self._partitions or self._site.has_filter:
            return {}
        defaults = (row for row in self._partitions.values() if row.get("Default") == "YES")
        return next(defaults, {})

    def _limits(self, answer: _Answer, *, guessing: bool) -> list[tuple[str, Limit]]:
        if not self._partitions:
            return []
        account = self._given.get("account") or self._job.account or os.getenv("SBATCH_ACCOUNT")
        return self._site.limits(self._partition(answer), self._qos, account, guessing=guessing)

    def _sized(self, left_out: tuple[str, ...], answer: _Answer) -> Job:
        job = self._job._replace(skip=(*self._job.skip, *left_out))
        if self._asks_all_memory(job):  # above the partition's limit, it would be held for ever
            return job._replace(memory=number(self._partition(answer), "MaxMemPerNode", unit=MIB))
        return job

    def _asks_all_memory(self, job: Job) -> bool:
        return f"{self._system.prefix} {ALL_MEMORY}" in self._system.directives(job)

    def _omissions(self) -> Iterator[tuple[str, ...]]:
        """Yield the sets of options that may be left out, the least harmful first."""
        job = self._job
        sent = self._system.options_sent(job)
        memory = (ALL_MEMORY,) if self._asks_all_memory(job) else ()
        if job.memory and "mem" in sent:
            memory = ("--mem",)
        if memory:
            yield memory
        if job.exclusive is None and "exclusive" in sent - self._given.keys():
            both = [(*memory, "--exclusive"), ("--exclusive",)]
            yield from dict.fromkeys(reversed(both) if job.memory else both)

    def _takes_other_amount(self, job: Job) -> bool:
        """Whether it is only the user's amount of memory that is refused, and not the option."""
        other = GIB if job.memory != GIB else 2 * GIB
        skip = tuple(option for option in job.skip if option != "--mem")
        return not self._ask(job._replace(memory=other, skip=skip)).is_filtered_out

    def _negotiate(self) -> tuple[Job, _Answer]:
        """Return the form that the site takes. If none, the answer holds all that it has said."""
        first = self._ask(self._sized((), _Answer()))
        if not first.is_filtered_out:
            return self._sized((), first), first
        refusals = [first.refusal]
        for left_out in self._omissions():
            job = self._sized(left_out, _Answer())
            answer = self._ask(job)
            if answer.is_filtered_out:
                refusals.append(answer.refusal)
            elif "--mem" not in left_out or not self._takes_other_amount(job):
                return self._sized(left_out, answer), answer
        return self._sized((), first), first._replace(refusal="\n".join(dict.fromkeys(refusals)))

    def _check_limits(self, job: Job, answer: _Answer, partition: str) -> None:
        if partition and (job.cpus or job.memory):
            check_limits(job, partition, **self._site.largest_node(partition))
        for key, limit in self._limits(answer, guessing=False):
            if key == FEWEST_NODES and job.nodes < limit.most:
                raise SubmissionRefused(
                    f"nworkers={job.nodes} is too few for {limit.source}, which takes only jobs of "
                    f"{limit.most} nodes or more. Ask for more, or choose another queue."
                )
            if key not in (*JOB_COUNTS, NODES_AT_ONCE, FEWEST_NODES):
                check_limits(job, limit.owner, limit.kind, **{key: limit.most})

    def job(self, *, is_next: bool) -> Job:
        """Return the job as the site takes it, or raise SubmissionRefused.

        If it `is_next` to be submitted, sbatch will tell better than the test whether its nodes do
        not exist or are only down.
        """
        job, answer = self._negotiate()
        partition = self._partition(answer).get("PartitionName", "")
        try:
            self._check_limits(job, answer, partition)
        except SubmissionRefused as error:
            words = f"\nSlurm says:\n{answer.refusal}" if answer.is_filtered_out else ""
            raise SubmissionRefused(f"{error}{words}") from None
        if is_next:
            if answer.is_filtered_out:
                raise SubmissionRefused(f"Slurm refused the job:\n{answer.refusal}")
            return job
        if not answer.refusal:
            return job
        if answer.is_filtered_out or self._site.usable_nodes(partition) >= job.nodes:
            own = self._system.own_directives(job)
            asked = [line for line in own if re.match("--(mem|cpus|gpus|time|part|qos)", line)]
            raise SubmissionRefused(f"Slurm refuses {' '.join(asked)}:\n{answer.refusal}")
        return job

    def _routed(self) -> _Answer:
        """Ask where the job would go, or else one like it that is not too long."""
        answer = self._negotiate()[1]
        if answer.refusal and not self._named and "time" not in self._given:
            return self._ask(self._sized(("--mem", "--exclusive"), answer)._replace(walltime=60))
        return answer

    def max_walltime(self) -> int | None:
        limits = self._limits(self._routed(), guessing=True)
        return min((limit.most for key, limit in limits if key == "walltime"), default=None)

    def takes_whole_node(self) -> bool:
        answer = self._routed()
        is_exclusive = _gives_whole_nodes(self._partition(answer))
        return is_exclusive or answer.cpus > _THREADS * (self._job.cpus or 1)

    def submit_limits(self) -> list[Limit]:
        limits = self._limits(self._routed(), guessing=True)
        return [limit for key, limit in limits if key in SUBMIT_COUNTS]

    def _fills_node_with(self, other: "Fitting", partition: str) -> bool:
        node = self._site.largest_node(partition)
        jobs = (self._job, other._job)
        if node["cpus"] and sum(job.cpus or 1 for job in jobs) > node["cpus"]:
            return True
        memory = sum(job.memory or 0 for job in jobs)
        return memory > node["memory"] if node["memory"] else False

    def blocks(self, waiting: "Fitting") -> str | None:
        own = self._routed()
        theirs = waiting._routed()
        limits = waiting._limits(theirs, guessing=True)
        nodes = self._job.nodes + waiting._job.nodes
        for key, limit in set(limits) & set(self._limits(own, guessing=True)):
            if key in JOB_COUNTS and limit.most < 2:
                return f"{limit.source} allows you one job at a time"
            if key == NODES_AT_ONCE and limit.most < nodes:
                return f"{limit.source} allows you {count(limit.most, 'node')} at a time"
        partition = waiting._partition(theirs)
        total = number(partition, "TotalNodes") or nodes
        if total >= nodes or partition.get("Nodes", "") != self._partition(own).get("Nodes"):
            return None
        name = partition["PartitionName"]
        is_apart = waiting._job.whole_nodes or _gives_whole_nodes(partition)
        if is_apart or self._fills_node_with(waiting, name):
            return f"queue {name} has only {count(total, 'node')}"
        return None
