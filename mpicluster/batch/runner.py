"""Runs the batch systems' commands: never through a shell, and never without a time limit."""

import os
import pwd
import re
import shlex
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..base import files
from ..errors import SubmissionRefused, Unanswered

QUERY_TIMEOUT = 30.0
#: sbatch itself retries for two minutes when the job table is full.
SUBMIT_TIMEOUT = 150.0
#: What an MPI launcher gives to a rank. It would mislead a new job, or a task that uses MPI.
RANK_VARIABLES = ("PMI_", "PMIX_", "OMPI_", "HYDRA_", "HYDI_", "MPI_LOCAL", "PRTE_")
#: Names those that a worker has set for its tasks, and that would mislead a new job.
TASK_VARIABLES = "MPICLUSTER_TASK_VARIABLES"
#: Set where srun has started a cluster's own ranks: to its --mpi, if that was given.
STEP_PLUGIN = "MPICLUSTER_STEP_PLUGIN"
#: By which a batch system names the GPUs of a job on one node.
GPU_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    *("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
_OF_HOST_OR_SHELL = (
    rf"HOSTNAME|TMPDIR|KRB5CCNAME|{'|'.join(GPU_VARIABLES)}|MPICLUSTER_(HOME|JOB_START)"
    r"|BASH.*|SHELLOPTS|SHLVL|SECONDS|(OLD)?PWD|E?UID|PPID|_"
)


class CommandMissing(Unanswered):
    """The command did not run at all."""


class Reply(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        return self.err.strip() or self.out.strip() or f"exit status {self.status}"

    def checked(self, unless: str | None = None) -> str:
        """Return the output. A failure raises Unanswered, unless its words match the pattern."""
        is_expected = unless and re.search(unless, self.out + self.err)
        if self.status != 0 and not is_expected:
            raise Unanswered(self.complaint)
        return self.out


def user() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def environment(without: tuple[str, ...] = ()) -> dict[str, str]:
    """Return this process's variables for a command, less those that start as given."""
    if os.environ.keys() & {"PMI_RANK", "PMIX_RANK"}:
        without += RANK_VARIABLES
    without += (TASK_VARIABLES, *os.environ.get(TASK_VARIABLES, "").split())
    return {key: value for key, value in os.environ.items() if not key.startswith(without)}


_replies: ContextVar[dict[object, Reply | Unanswered] | None] = ContextVar("replies", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Put each question only once, in a block that does nothing but ask about the site."""
    outer = _replies.get()
    token = _replies.set({} if outer is None else outer)
    try:
        yield
    finally:
        _replies.reset(token)


def run(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    cwd: Path | None = None,
    timeout: float = QUERY_TIMEOUT,
) -> Reply:
    ask = partial(_run, command, env=env, stdin=stdin, cwd=cwd, timeout=timeout)
    replies = _replies.get()
    if replies is None:
        return ask()
    question = (*command, stdin)
    if question not in replies:
        try:
            replies[question] = ask()
        except Unanswered as error:
            replies[question] = error
    reply = replies[question]
    if isinstance(reply, Unanswered):
        raise reply
    return reply


def _run(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None,
    stdin: str,
    cwd: Path | None,
    timeout: float,
) -> Reply:
    try:
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment() if env is None else env,
            cwd=cwd,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{command[0]} did not answer within {timeout:.0f} s") from None
    except OSError as error:
        host = os.uname().nodename
        raise CommandMissing(f"{command[0]} cannot be run on {host}: {error.strerror}") from None
    return Reply(done.returncode, done.stdout, done.stderr)


def exports(env: Mapping[str, str], own: str, without: Collection[str] = ()) -> str:
    """Return shell lines that give a job its submitter's variables.

    They are for systems that would show them to every user. `own` matches those that the system
    sets for each job.
    """
    return "".join(
        f"export {name}={shlex.quote(value)}\n"
        for name, value in env.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
        and not (name in without or re.fullmatch(f"{own}|{_OF_HOST_OR_SHELL}", name))
    )


def save_environment(folder: Path, own: str, without: Collection[str] = ()) -> None:
    try:
        files.replace(folder / "environment", exports(environment(), own, without))
    except OSError as error:
        raise SubmissionRefused(f"Cannot write the job's environment: {error}") from error
