"""What mpicluster needs from a batch system."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from ..base.states import Cause, JobStatus
from ..errors import (
    InvalidOption,
    SubmissionDeferred,
    SubmissionRefused,
    Unanswered,
)
from . import directives
from .dependents import Dependents, Waiting, find_dependents
from .job import Job
from .launchers import Launcher, Mpi
from .runner import Reply


class BatchSystem(ABC):
    """Builds commands and parses replies. It keeps no state, and decides nothing.

    A job id is the system's own, with whatever else is needed to address the job again.
    """

    name: str
    #: Its name in a sentence.
    title: str
    #: What starts a directive line.
    prefix: str
    #: The nodes are other hosts, with a controller that must not be asked often.
    remote = True
    #: A cluster can get more jobs.
    submits = True
    #: A job that waits for others starts however they end.
    waits_for_any_end = False
    #: Seconds for which a job may be missing from `poll` before `history` or its own record shows.
    settle_time = 0.0
    #: Lines by which the system explains an end in the job's log, the most telling first.
    log_signs: Sequence[tuple[Cause, str]] = ()
    #: Matches the names, as `settings` gives them, of the options that ask for CPUs, GPUs and such.
    size_options = r"(?!)"
    #: Values of skip_directives for the doctor to try, where the system cannot be asked beforehand.
    other_forms: Sequence[tuple[str, ...]] = ()
    #: The complaints of a submission that may have been taken all the same.
    lost_reply: str
    #: The refusals that pass, in the system's own words. What a site's filter says is final.
    passing_refusal = r"(?!)"
    #: What the launcher writes when only the controller's absence kept it from starting the ranks.
    passing_launch = r"(?!)"

    @abstractmethod
    def own_directives(self, job: Job) -> list[str]:
        """Return ours, without the prefix. Raises InvalidRequest for what cannot be expressed."""

    @abstractmethod
    def settings(self, directive: str) -> Iterable[tuple[str, str]]:
        """Yield each option with its value. Those that replace each other get one name."""

    def options_in(self, *directives: str) -> set[str]:
        return {name for line in directives for name, _ in self.settings(line)}

    def given(self, job: Job) -> dict[str, str]:
        """Return what the user's own directives set."""
        return dict(pair for line in self.user_directives(job) for pair in self.settings(line))

    def directives(self, job: Job) -> list[str]:
        """Return ours, less those that the user skips or replaces, and then the user's."""
        extra = self.user_directives(job)
        dropped = self.options_in(*extra) | self.skipped(job)
        ours = [line for line in self.own_directives(job) if not self.options_in(line) & dropped]
        return [f"{self.prefix} {line}" for line in (*ours, *extra)]

    def skipped(self, job: Job) -> set[str]:
        return self.options_in(*job.skip)

    def options_sent(self, job: Job) -> set[str]:
        return self.options_in(*(line.removeprefix(self.prefix) for line in self.directives(job)))

    def without_size(self, lines: Iterable[str]) -> tuple[str, ...]:
        """Return the user's directives, less the options that ask for the workers' resources."""

        def is_size(option: str) -> bool:
            return any(re.fullmatch(self.size_options, name) for name in self.options_in(option))

        kept = []
        for line in lines:
            options = directives.split_options(line.removeprefix(self.prefix))
            rest = [option for option in options if not is_size(option)]
            kept.append(line if rest == options else " ".join(rest))
        return tuple(filter(None, kept))

    def user_directives(self, job: Job) -> list[str]:
        lines = [line.removeprefix(self.prefix).strip() for line in job.extra]
        for line in filter(None, lines):
            if not line.startswith("-"):
                raise InvalidOption.of(
                    f"{self.name}_extra",
                    f"{line!r} is not a directive; shell lines go in job_extra",
                )
        return list(filter(None, lines))

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        """Check the jobs against the site's limits, raising SubmissionRefused, and return them as
        they will run: with the site's defaults, and what the user's directives override."""
        return list(jobs)

    def max_walltime(self, job: Job) -> int | None:
        """Return the longest that the job's queue allows, if that can be known."""
        return None

    def takes_whole_node(self, job: Job) -> bool:
        """Whether the site would give, and bill, a whole node to this job that asks for less."""
        return False

    def blocks(self, running: Job, waiting: Job) -> str | None:
        """Return any known rule by which the second job cannot start while the first runs."""
        return None

    def limit_on(self, jobs: Sequence[Job]) -> str | None:
        """Return any known rule by which these cannot all be in the queue at once."""
        return None

    @abstractmethod
    def submit(self, job: Job, script: Path) -> str:
        """Return the job's id. Raises SubmissionRefused, or Unanswered if it may exist anyway."""

    def submitted(self, reply: Reply, job_id: str | None, hint: str = "") -> str:
        """Return the id that was found in a submission's reply, or raise as `submit` does."""
        if job_id and reply.status == 0:
            return job_id
        if reply.status <= 0 or re.search(self.lost_reply, reply.complaint):
            raise Unanswered(reply.complaint)
        passes = re.search(self.passing_refusal, reply.complaint)
        kind = SubmissionDeferred if passes else SubmissionRefused
        raise kind(f"{self.title} refused the job:\n{reply.complaint}{hint}")

    @abstractmethod
    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """Ask about all in one query. A job that is left out is gone. Raises Unanswered."""

    @abstractmethod
    def marks(self) -> dict[str, str]:
        """Return this user's jobs, each with the text that holds its token. Raises Unanswered."""

    def find(self, token: str) -> str | None:
        whole = re.compile(rf"\b{re.escape(token)}\b")
        return next((id for id, mark in self.marks().items() if whole.search(mark)), None)

    def history(self, job_id: str, token: str) -> JobStatus | None:
        """Return what accounting knows of a job that has ended, if the site has any.

        An empty token matches any job.
        """
        return None

    def is_preempted(self, job_id: str) -> bool:
        """Whether it has been given notice, and runs only for a grace time. Raises Unanswered."""
        return False

    @abstractmethod
    def cancel(self, job_id: str) -> None:
        """Cancel the job. One that has already ended is no error. Raises Unanswered."""

    @abstractmethod
    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        """Return this user's jobs that wait for others: at least all that descend from `ids`."""

    def dependents(self, ids: Collection[str]) -> Dependents:
        return find_dependents(ids, self.waiting(ids))

    def forget(self, job_id: str, token: str) -> None:  # noqa: B027
        """Remove what we keep about an ended job outside its workdir."""

    def plain_id(self, job_id: str) -> str:
        """Return the id as the system's own commands show it."""
        return job_id

    @staticmethod
    @abstractmethod
    def launcher(job: Job, mpi: Mpi) -> Launcher:
        """Return how to start the ranks. It is called in the job, on its first node."""

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        """Return the CPUs and memory of the calling rank. None is the whole machine."""
        return job.cpus, job.memory

    def gives_one_thread_per_core(self) -> bool:
        """Whether the calling rank is to leave the other hardware threads of its cores idle."""
        return False

    def cores(self) -> int | None:
        """Return the physical cores of the calling rank, where its node cannot show them."""
        return None

    def gpus(self, job: Job) -> int | None:
        """Return how many GPUs are to be divided among the calling rank's workers."""
        return job.gpus

    def sign_in_log(self, lines: Sequence[str]) -> tuple[Cause, list[str]] | None:
        for cause, pattern in self.log_signs:
            found = [line for line in lines if re.search(pattern, line)]
            if found:
                return cause, found
        return None
