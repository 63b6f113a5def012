"""The first process of the doctor's job. It stores its findings after each step, so that a step
which hangs does not hide those before it."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from .. import batch
from ..base import files, records
from ..base.processes import end_process
from ..base.states import Cause, Verdict
from ..base.units import format_clock, parse_timeout
from ..batch import mpi_library
from ..errors import ClusterError, SubmissionRefused
from ..jobs import causes, submission
from ..node.job import interpreter
from ..store.record import Launch
from . import ranks
from .findings import Answer, Findings, Imports, Survey, Tried, World
from .listener import Listener

LAUNCH_TIMEOUT = "2m"
#: Longer than NFS may hide a new file from the login host, and its answer from us.
LOGIN_PATIENCE = 150.0
#: Some launchers start any program, so the nodes can be surveyed though mpi4py loads nothing.
_NO_MPI = batch.Mpi(vendor="no MPI", version="", mpiexec=None, bundled=False)


class Probe:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._findings = Findings()
        self._library = _NO_MPI

    def run(self) -> None:
        launch = self._launch
        if launch.outcome():  # the doctor has given up on this job
            return
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        launch.mark_up()
        self._findings.endpoints = Listener(launch).endpoints
        self._store()
        deadline = time.monotonic() + LOGIN_PATIENCE
        self._step("mpi", self._detect_mpi)
        self._step("launcher", self._try_launchers)
        self._step("first_node", self._survey_first_node)
        if launch.system.submits:
            self._step("submitting", self._submit_a_job)
        while time.monotonic() < deadline and not launch.record.orders().keys() & {"tried", "stop"}:
            time.sleep(0.1)

    def _store(self) -> None:
        files.replace(self._launch.folder / ranks.FINDINGS, records.to_json(self._findings))

    def _step(self, name: str, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:  # the next steps can still be made
            kind = "" if isinstance(error, ClusterError) else f"{type(error).__name__}: "
            is_python = isinstance(error, interpreter.InterpreterFailed)
            self._findings.errors["python" if is_python else name] = f"{kind}{error}"
        self._store()

    def _detect_mpi(self) -> None:
        self._library = interpreter.detect_mpi(self._launch)
        self._findings.mpi = f"{self._library.vendor} {self._library.version}"

    def _try_launchers(self) -> None:
        """Try the user's launcher, and if that fails ours, which may then be the remedy."""
        launch = self._launch
        group = launch.group
        env = mpi_library.environment(self._library) | dict(os.environ)
        if group.launcher:
            self._findings.given = self._try(group.launcher, env)
            if not self._findings.given.problem:
                return
            self._store()
        os.environ.update(env)  # a launcher may have to name each variable that it passes on
        own = launch.system.launcher(launch.job, self._library)
        self._findings.own = self._try(own.command, env | dict(own.env) | dict(group.env))

    def _try(self, launcher: Sequence[str], env: Mapping[str, str]) -> Tried:
        nodes = self._launch.nodes
        answers, problem, lines = self._start(launcher, env, "survey")
        hosts = sorted({answer.host for answer in answers})
        if not problem and len(answers) != nodes:
            problem = f"started {len(answers)} of {nodes} ranks"
        elif not problem and self._launch.system.remote and len(hosts) < nodes:
            problem = f"put {nodes} ranks on {', '.join(hosts)}, not one on each node"
        if not problem and self._library is not _NO_MPI:
            answers, problem, lines = self._start(launcher, env, "world")
            sizes = [answer.size for answer in answers if isinstance(answer, World)]
            if not problem and sizes != [nodes] * nodes:
                problem = f"made a world of size {min(sizes, default=0)}, not {nodes}"
        return Tried(shlex.join(launcher), problem, lines)

    def _survey_first_node(self) -> None:
        """Find out here whatever no launcher has brought back."""
        if not self._findings.nodes:
            self._start((), os.environ, "survey")
        if not self._findings.imports:
            self._start((), os.environ, "imports")

    def _start(
        self, launcher: Sequence[str], env: Mapping[str, str], role: str
    ) -> tuple[list[Answer], str | None, tuple[str, ...]]:
        """Run the ranks, and return their answers, what went wrong, and the lines that show it."""
        command = [
            *launcher,
            *interpreter.command(self._launch),
            "-m",
            __package__,
            role,
            str(self._launch.folder),
        ]
        limit = parse_timeout(os.environ.get("MPICLUSTER_STARTUP_TIMEOUT", LAUNCH_TIMEOUT))
        with tempfile.TemporaryFile(dir=self._launch.folder) as output:
            try:
                process = subprocess.Popen(command, env=env, stdout=output, stderr=output)
            except OSError as error:
                return [], f"cannot be run: {error.strerror}", ()
            problem: str | None = f"had not finished after {format_clock(limit)}"
            try:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(limit)
                    problem = f"failed with exit status {status}" if status else None
            finally:
                end_process(process)
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()
        others = [line for line in lines if ranks.MARK not in line]
        answers = ranks.answers(lines)
        self._findings.nodes |= {own.host: own for own in answers if isinstance(own, Survey)}
        self._findings.imports |= {own.host: own for own in answers if isinstance(own, Imports)}
        self._store()
        return answers, problem, causes.evidence_lines(others)

    def _submit_a_job(self) -> None:
        """Do all that a head does with its groups. The job waits for ours, so it never starts."""
        from ..jobs import scripts

        launch = self._launch
        system = launch.system
        job = launch.job._replace(nodes=1, after=(str(launch.job_id()),))
        child = submission.plan(
            launch.record, 1, pool=launch.pool, rung=0, job=job, system=system.name
        )
        script = scripts.render(child)
        submission.store(child)
        files.replace(child.script, script)
        try:
            job_id = submission.submit(child)
        except SubmissionRefused:
            child.conclude(Verdict(Cause.REFUSED, "was refused"))
            raise
        child.declare(Verdict(Cause.STOPPED, "was only a test"))
        system.poll([job_id])
        system.cancel(job_id)
        self._findings.has_submitted = True
