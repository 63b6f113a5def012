"""Runs the batch systems' commands: never through a shell, and never without a time limit."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import Unanswered

QUERY_TIMEOUT = 30.0
#: sbatch itself retries for two minutes when the job table is full.
SUBMIT_TIMEOUT = 150.0
#: What an MPI launcher gives to a rank. It would mislead a new job, or a task that uses MPI.
RANK_VARIABLES = ("PMI_", "PMIX_", "OMPI_", "HYDRA_", "HYDI_", "MPI_LOCAL", "PRTE_")


class CommandMissing(Unanswered):
    """The command did not run at all."""


class Reply(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def complaint(self) -> str:
        return self.err.strip() or self.out.strip() or f"exit status {self.status}"

    def checked(self) -> str:
        if self.status:
            raise Unanswered(self.complaint)
        return self.out


def environment(without: tuple[str, ...] = ()) -> dict[str, str]:
    """Ours, less the variables that start as given."""
    if os.environ.keys() & {"PMI_RANK", "PMIX_RANK"}:
        without += RANK_VARIABLES
    return {key: value for key, value in os.environ.items() if not key.startswith(without)}


def run(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    cwd: Path | None = None,
    timeout: float = QUERY_TIMEOUT,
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
