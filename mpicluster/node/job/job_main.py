"""The job's first process: starts the ranks, holds their start-up to a deadline, and gives the
job its exit status."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

from ... import __version__
from ...base import files
from ...base.notices import logger
from ...base.passing import Backoff
from ...base.processes import end_process, exit_status
from ...base.states import Cause, JobState, Verdict
from ...base.units import format_clock, parse_timeout
from ...batch import mpi_library
from ...batch.runner import RANK_VARIABLES, STEP_PLUGIN
from ...errors import ClusterError, Unanswered
from ...jobs import causes
from ...store.record import Launch
from . import interpreter
from .job_watch import JobWatch

STARTUP_TIMEOUT = "10m"
#: Names the variables that look like a launcher's, but were set before it ran.
KEPT_VARIABLES = "MPICLUSTER_KEPT_VARIABLES"
_UPGRADED = Verdict(
    Cause.COULD_NOT_START,
    "could not start: mpicluster has been upgraded since its head started",
    remedy="Close this cluster, and start a new one.",
)


class JobMain:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._child: subprocess.Popen[bytes] | None = None
        self._is_over = self._is_signalled = False
        self._watch = JobWatch(launch)

    def run(self) -> int:
        try:
            if self._is_unwanted():
                return self._status(0)
            self._start()
            script_status = self._run_script()
            while not self._has_ended(1):
                pass
            self._note_preemption()
            status = self._status(self._launcher_status)
            return script_status or status
        finally:
            self._end()
            if self._launch.holds_head:
                if self._launch.record.stored.resubmit:
                    from .continuations import cancel_unless_needed

                    cancel_unless_needed(self._launch, self._is_signalled)
                self._cancel_queued_groups()

    def _run_script(self) -> int:
        if not (self._launch.holds_head and self._launch.record.stored.script):
            return 0
        from .detached import run_script

        return run_script(
            self._launch,
            head_has_ended=lambda wait: self._has_ended(wait) or self._is_signalled,
            is_signalled=lambda: self._is_signalled,
        )

    def _note_preemption(self) -> None:
        """A job that ends within its grace time looks as if it had failed, and the batch system
        soon forgets that it had given notice."""
        launch, outcome = self._launch, self._launch.outcome()
        if self._is_signalled or (outcome and not outcome.cause.is_failure):
            return
        if launch.was_signalled() or self._launcher_status:
            try:
                if launch.system.is_preempted(str(launch.job_id())):
                    launch.note("preempted")
            except Unanswered as error:
                logger.warning(f"whether this job was preempted cannot be found out: {error}")

    def _on_sigterm(self, *_: object) -> None:
        self._watch.is_ending = self._is_signalled = True
        if self._child:
            self._child.terminate()

    def _start(self) -> None:
        """Again and again, while the launcher fails only for want of the controller."""
        command, env = self._command()
        limit = parse_timeout(os.environ.get("MPICLUSTER_STARTUP_TIMEOUT", STARTUP_TIMEOUT))
        backoff, launch = Backoff(limit), self._launch
        while True:
            logger.info(started := shlex.join(command))
            try:
                self._child, self._is_over = subprocess.Popen(command, env=env), False
            except OSError as error:
                raise ClusterError(f"the launcher {command[0]} cannot be run: {error}") from None
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._await_start_up(limit)
            if not self._is_over or self._watch.is_ending or launch.is_up() or launch.outcome():
                return
            said = "\n".join(files.tail(launch.log)).rpartition(started)[2]
            complaint = re.search(launch.system.passing_launch, said)
            if not complaint or (pause := backoff.pause_after(Unanswered(complaint[0]))) is None:
                return
            logger.warning(f"{launch.system.name} did not answer; trying again in {pause:.0f} s")
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(pause)

    def _is_unwanted(self) -> bool:
        launch, record = self._launch, self._launch.record
        if order := record.stop_order():
            launch.declare(Verdict(Cause.STOPPED, f"was stopped by {order.by}"))
        elif not launch.holds_head and launch.head_has_ended():
            launch.declare(Verdict(Cause.HEAD_LOST, "exited at once, as its head had ended"))
        elif not launch.holds_head and record.head().version != __version__ and record.head().beat:
            launch.declare(_UPGRADED)
        elif launch.holds_head and launch.number and not launch.outcome():
            from .continuations import take_over

            take_over(launch)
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
        env.pop(STEP_PLUGIN, None)  # of a cluster that has started this one
        words = launch.group.launcher
        if not words:
            os.environ.update(env)  # a launcher may have to name each variable that it passes on
            launcher = launch.system.launcher(launch.job, library)
            words, env = tuple(launcher.command), env | dict(launcher.env) | dict(launch.group.env)
        if os.path.basename(words[0]) == "srun":
            plugins = [word.removeprefix("--mpi=") for word in words if word.startswith("--mpi=")]
            env[STEP_PLUGIN] = plugins[-1] if plugins else ""
        return [*words, *command], env

    def _end(self, patience: float = 0) -> None:
        if self._child:
            end_process(self._child, patience)
        self._is_over = True  # also if not even SIGKILL has ended it

    @property
    def _launcher_status(self) -> int:
        return (
            1 if self._child is None or self._child.returncode is None else self._child.returncode
        )

    def _has_ended(self, seconds: float) -> bool:
        assert self._child
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
        if self._child.returncode is not None or self._watch.is_overdue():
            self._end()
        return self._is_over

    def _await_start_up(self, limit: float) -> None:
        waited = 0.0  # counted, so that a suspension does not use it up
        while not self._has_ended(0.25) and not self._launch.is_up():
            waited += 0.25
            if self._launch.outcome():  # a rank has failed, and the others may wait for it
                self._end(patience=1)
            elif waited > limit:
                summary = f"could not start: its workers had not joined after {format_clock(limit)}"
                evidence = causes.evidence_lines(files.tail(self._launch.log))
                remedy = (
                    "Check the launcher and the interface with `mpicluster doctor`. On a slow file "
                    'system, allow more with env={"MPICLUSTER_STARTUP_TIMEOUT": "30m"}.'
                )
                self._launch.declare(Verdict(Cause.COULD_NOT_START, summary, evidence, remedy))
                self._end()

    def _status(self, launcher_status: int) -> int:
        status = exit_status(launcher_status)
        if outcome := self._launch.outcome():
            return (status or 1) if outcome.cause.is_failure else 0
        if not status and self._launch.was_signalled():
            return exit_status(-signal.SIGTERM)
        return status or int(not self._launch.is_up())

    def _cancel_queued_groups(self) -> None:
        groups = [
            launch
            for launch in self._launch.record.launches()
            if launch.plan.head == self._launch.number
            and not (launch.holds_head or launch.is_settled or launch.started())
        ]
        if not groups:
            return
        from ...jobs import acting, looking

        outcome = Verdict(Cause.STOPPED, "was cancelled, as its head had ended")
        for view in looking.observe(groups):
            if view.state is not JobState.ENDED:
                try:
                    acting.cancel(view, outcome)
                except ClusterError as error:
                    logger.warning(f"{view.launch} could not be cancelled: {error}")
