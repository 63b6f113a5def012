"""What mpicluster needs from a batch system."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.errors import InvalidRequest
from ..base.states import Cause, JobStatus
from .dependents import Dependents, Waiting, find_dependents


class Job(NamedTuple):
    """One job to ask for. CPUs, memory (bytes) and GPUs are per node; walltime is seconds."""

    #: Unique, and of letters, digits and "-". The job must carry it, so that `poll` can show it.
    token: str
    #: The job's own folder, named as the token. None if it does not exist at submission.
    folder: Path | None
    name: str
    account: str | None = None
    queue: str | None = None
    nodes: int = 1
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    walltime: int = 3600
    #: Without `cpus` a job takes whole nodes; this is the user's override.
    exclusive: bool | None = None
    after: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    #: Directives that `fit` chose from the site's configuration. None if it has not been asked.
    site: tuple[str, ...] | None = None

    @property
    def whole_nodes(self) -> bool:
        return self.cpus is None if self.exclusive is None else self.exclusive

    @property
    def log(self) -> Path | None:
        return self.folder and self.folder / "log"


class Mpi(NamedTuple):
    """The library that mpi4py loads in the job."""

    vendor: str
    version: str
    #: Its own mpiexec, if one was found.
    mpiexec: str | None
    #: Installed in the Python environment, so built with no knowledge of this site.
    bundled: bool

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"


class Launcher(NamedTuple):
    """A command that starts one rank on each node, and ends them all if one fails."""

    command: Sequence[str]
    env: Mapping[str, str] = {}


class BatchSystem(ABC):
    """Builds commands and parses replies. It keeps no state, and decides nothing.

    A job id is the system's own, with whatever else is needed to address the job again.
    """

    name: str
    #: What starts a directive line.
    prefix: str
    #: The nodes are other hosts, with a controller that must not be asked often.
    remote = True
    #: Seconds for which a job may be missing from `poll` before `history` or its own record shows.
    settle_time = 0.0
    #: Lines by which the system explains an end in the job's log, the most telling first.
    log_signs: Sequence[tuple[Cause, str]] = ()

    @abstractmethod
    def own_directives(self, job: Job) -> list[str]:
        """Ours, without the prefix. Raises InvalidRequest for what the system cannot express."""

    @abstractmethod
    def options_in(self, directive: str) -> set[str]:
        """The options that a directive sets. Those that replace each other get one name."""

    def directives(self, job: Job) -> list[str]:
        """Ours, less those that the user skips or replaces, then the user's."""
        extra = self.user_directives(job)
        dropped = {name for line in (*extra, *job.skip) for name in self.options_in(line)}
        ours = [line for line in self.own_directives(job) if not self.options_in(line) & dropped]
        return [f"{self.prefix} {line}" for line in (*ours, *extra)]

    def user_directives(self, job: Job) -> list[str]:
        lines = [line.removeprefix(self.prefix).strip() for line in job.extra]
        for line in filter(None, lines):
            if not line.startswith("-"):
                raise InvalidRequest(
                    f"{self.name}_extra: {line!r} is not a directive; shell lines go in job_extra"
                )
        return list(filter(None, lines))

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        """Check the jobs against the site's limits, raising SubmissionRefused, and return them as
        they will run: with the site's defaults, and what the user's directives override."""
        return list(jobs)

    def max_walltime(self, job: Job) -> int | None:
        """The longest that the job's queue allows, if that can be known."""
        return None

    @abstractmethod
    def submit(self, job: Job, script: Path) -> str:
        """The job's id. Raises SubmissionRefused, or Unanswered if the job may exist anyway."""

    @abstractmethod
    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """One query for all. A job that is left out is gone. Raises Unanswered."""

    @abstractmethod
    def find(self, token: str) -> str | None:
        """The id of this user's job that carries the token. Raises Unanswered."""

    def history(self, job_id: str, token: str) -> JobStatus | None:
        """What accounting knows of a job that has ended, if the site has any.
        An empty token matches any job."""
        return None

    @abstractmethod
    def cancel(self, job_id: str) -> None:
        """A job that has already ended is no error. Raises Unanswered."""

    @abstractmethod
    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        """This user's jobs that wait for others: at least all that descend from `ids`."""

    def dependents(self, ids: Collection[str]) -> Dependents:
        return find_dependents(ids, self.waiting(ids))

    def forget(self, job_id: str, token: str) -> None:  # noqa: B027
        """Remove what we keep about an ended job outside its workdir."""

    def plain_id(self, job_id: str) -> str:
        """The id as the system's own commands show it."""
        return job_id

    @abstractmethod
    def launcher(self, job: Job, mpi: Mpi) -> Launcher:
        """Called in the job, on its first node."""

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        """Called in each rank: the CPUs and memory that it has. None is the whole machine."""
        return job.cpus, job.memory

    def sign_in_log(self, lines: Sequence[str]) -> tuple[Cause, list[str]] | None:
        for cause, pattern in self.log_signs:
            if found := [line for line in lines if re.search(pattern, line)]:
                return cause, found
        return None


def own_mpiexec(mpi: Mpi) -> str:
    if mpi.mpiexec is None:
        raise InvalidRequest(
            f"mpi4py loads {mpi.vendor} {mpi.version}, but its mpiexec is not on the PATH. "
            "Load its module in job_extra, or name it in launcher"
        )
    return mpi.mpiexec
