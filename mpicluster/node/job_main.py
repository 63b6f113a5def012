"""The job's first process: starts the ranks, holds their start-up to a deadline, and gives the
job its exit status."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

from ..base.errors import ClusterError
from ..base.notices import logger
from ..base.processes import end_process
from ..base.states import Cause, JobState, Verdict
from ..base.units import format_clock, parse_timeout
from ..batch import mpi_library
from ..batch.runner import RANK_VARIABLES
from ..store.record import Launch
from . import interpreter

STARTUP_TIMEOUT = "10m"
#: Names the variables that look like a launcher's, but were set before it ran.
KEPT_VARIABLES = "MPICLUSTER_KEPT_VARIABLES"


class JobMain:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._child: subprocess.Popen[bytes]

    def run(self) -> int:
        if self._is_unwanted():
            return self._status(0)
        command, env = self._command()
        logger.info(shlex.join(command))
        try:
            self._child = subprocess.Popen(command, env=env)
        except OSError as error:
            raise ClusterError(f"the launcher {command[0]} cannot be run: {error}") from None
        signal.signal(signal.SIGTERM, lambda *_: self._child.terminate())
        try:
            self._await_start_up()
            if self._launch.holds_head and self._launch.record.stored.script:
                from .detached import run_script

                if (status := run_script(self._launch, self._has_ended)) is not None:
                    end_process(self._child, patience=10)
                    return status
            return self._status(self._child.wait())
        finally:
            end_process(self._child)
            if self._launch.holds_head:
                self._cancel_queued_groups()

    def _is_unwanted(self) -> bool:
        launch, record = self._launch, self._launch.record
        head = record.launches()[0]
        if order := record.stop_order():
            launch.declare(Verdict(Cause.STOPPED, f"was stopped by {order.by}"))
        elif not launch.holds_head and (head.exit() or head.verdict() or head.outcome()):
            launch.declare(Verdict(Cause.HEAD_LOST, "exited at once, as its head had ended"))
        if outcome := launch.outcome() or launch.verdict():
            logger.warning(f"there is nothing to do: this job {outcome.summary}")
        return bool(outcome or order)

    def _command(self) -> tuple[list[str], dict[str, str]]:
        launch = self._launch
        role = "head" if launch.pool is None else "rank"
        python = [sys.executable] if role == "head" else interpreter.command(launch)
        command = [*python, "-m", "mpicluster.node", role, str(launch.folder)]
        if role == "head":
            return command, dict(os.environ)
        library = interpreter.detect_mpi(launch)
        kept = " ".join(name for name in os.environ if name.startswith(RANK_VARIABLES))
        env = mpi_library.environment(library) | dict(os.environ) | {KEPT_VARIABLES: kept}
        if launch.group.launcher:
            return [*launch.group.launcher, *command], env
        os.environ.update(env)  # a launcher may have to name each variable that it passes on
        launcher = launch.system.launcher(launch.job, library)
        return [*launcher.command, *command], env | dict(launcher.env) | dict(launch.group.env)

    def _has_ended(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
        return self._child.returncode is not None

    def _await_start_up(self) -> None:
        limit = parse_timeout(os.environ.get("MPICLUSTER_STARTUP_TIMEOUT", STARTUP_TIMEOUT))
        deadline = time.monotonic() + limit
        while not self._has_ended(0.25) and not self._launch.is_up():
            if self._launch.outcome():  # a rank has failed, and the others may wait for it
                end_process(self._child, patience=1)
            elif time.monotonic() > deadline:
                from ..base import files
                from ..jobs import causes

                summary = f"could not start: its workers had not joined after {format_clock(limit)}"
                evidence = causes.evidence_lines(files.tail(self._launch.log))
                remedy = (
                    "Check the launcher and the interface with `mpicluster doctor`. On a slow file "
                    'system, allow more with env={"MPICLUSTER_STARTUP_TIMEOUT": "30m"}.'
                )
                self._launch.declare(Verdict(Cause.COULD_NOT_START, summary, evidence, remedy))
                end_process(self._child)

    def _status(self, launcher_status: int) -> int:
        status = 128 - launcher_status if launcher_status < 0 else launcher_status
        if outcome := self._launch.outcome():
            return (status or 1) if outcome.cause.is_failure else 0
        return status or int(not self._launch.is_up())

    def _cancel_queued_groups(self) -> None:
        groups = [launch for launch in self._launch.record.launches()[1:] if not launch.started()]
        if not groups:
            return
        from ..jobs import acting, looking

        outcome = Verdict(Cause.STOPPED, "was cancelled, as its head had ended")
        for view in looking.observe(groups):
            if view.state is not JobState.ENDED:
                try:
                    acting.cancel(view, outcome)
                except ClusterError as error:
                    logger.warning(f"{view.launch} could not be cancelled: {error}")
