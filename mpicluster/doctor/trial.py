"""One job of the doctor's. It is a cluster's own script with the probe in the cluster's place, and
it is on the list while it lasts, so that `stop` can end it should the doctor be killed."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..base import files, records
from ..base.states import JobState, Verdict
from ..errors import ClusterError, InvalidOption, StopFailed
from ..jobs import acting, causes, scripts, snapshot
from ..jobs.tracker import Tracker
from ..manage import creation, site_rules, workdirs
from ..manage.stopping import Stop, caller, stopped_by
from ..request import Request
from ..show import display
from ..store.formats import DoctorBrief, Order
from .findings import Findings, Problems
from .listener import Listener, try_each
from .ranks import FINDINGS, PROBE_LOG

ACCOUNTING_PATIENCE = 10.0
_CLUSTER_COMMAND = "-m mpicluster.node launch"
#: The redirection also shows that the script got as far as the interpreter.
_PROBE_COMMAND = f'-m {__package__} 2>"$mpicluster_job/{PROBE_LOG}" launch'


class Trial:
    def __init__(self, request: Request, place: Path, workdir: Path | None) -> None:
        """It works in a new folder in `place`. The nodes look for `workdir`, or else for that."""
        folder = place / f"doctor-{os.urandom(4).hex()}"
        fitted = site_rules.fit(request, {"walltime": "its own"})
        self.launch = creation.plan(fitted, folder)
        self._record = self.launch.record
        script = scripts.render(self.launch)
        if _CLUSTER_COMMAND not in script:
            message = f"template: the doctor needs the `{_CLUSTER_COMMAND}` of the launch block"
            raise InvalidOption(message, ("template",))
        self._new_parents = [parent for parent in folder.parents if not os.path.lexists(parent)]
        self._listener = Listener(self.launch)
        stored = self._record.stored
        stored.job_script = script.replace(_CLUSTER_COMMAND, _PROBE_COMMAND)
        stored.cwd = str(folder)  # or load() would prefer it to the user's own cluster
        stored.doctor = DoctorBrief(str(workdir or folder), os.getcwd(), self._listener.endpoints)
        #: None if the time ran out first.
        self.verdict: Verdict | None = None
        self.state = ""
        self.findings: Findings | None = None
        #: As `try_each`, from this host to the job's first node.
        self.from_login: Problems | None = None

    def run(self, deadline: float, queue_patience: float, say: Callable[[str], None]) -> None:
        creation.submit(self.launch, {})
        tracker = Tracker(self._record)
        began = time.monotonic()
        while True:
            observation = tracker.follow()
            self.verdict = observation.jobs[0].verdict
            if FINDINGS in files.names(self.launch.folder):
                findings = records.read(self.launch.folder / FINDINGS, Findings)
                self.findings = findings or self.findings
            if self.verdict:
                return
            state = f"{self.launch} is running"
            if observation.jobs[0].state in (JobState.QUEUED, JobState.UNKNOWN):
                state = display.progress_line(snapshot.take(observation))
            if state != self.state:
                say(state)
            self.state = state
            now = time.monotonic()
            if now > deadline:
                return
            if now - began > queue_patience and not self.launch.started():
                return
            if self.findings and self.from_login is None and not self.launch.exit():
                self.from_login = try_each(self._record, self.findings.endpoints)
                self._record.store_order("tried", Order())
            time.sleep(min(1.0, 0.1 + (now - began) / 100))

    def script_lines(self) -> tuple[str, ...]:
        return causes.evidence_lines(files.tail(self.launch.log))

    def interpreter_lines(self) -> tuple[str, ...] | None:
        """Return what the interpreter complained of, or None if the script never ran it."""
        if PROBE_LOG not in files.names(self.launch.folder):
            return None
        return causes.evidence_lines(files.tail(self.launch.folder / PROBE_LOG))

    def is_accounted(self, deadline: float) -> bool:
        deadline = min(deadline, time.monotonic() + ACCOUNTING_PATIENCE)
        while not causes.history(self.launch):
            if time.monotonic() >= deadline:
                return False
            time.sleep(2)
        return True

    def end(self) -> None:
        """End its jobs. Raises StopFailed, and then they stay on the list."""
        observation = Tracker(self._record).look().settle()
        if not observation.has_jobs:
            return
        act = Stop(caller("`mpicluster doctor`"))
        for view in reversed(observation.jobs):
            if view.state is not JobState.ENDED and not view.launch.exit():
                with suppress(ClusterError):  # tried again, and reported, below
                    acting.cancel(view, stopped_by(act.by))
        act.run([observation], dependents=False)
        if act.problems:
            remedy = f"End it with `mpicluster stop {self._record.workdir}`."
            raise StopFailed("\n".join([*act.problems, remedy]))

    def clear_up(self) -> None:
        self._listener.close()
        if os.path.isdir(self._record.folder):
            self.end()
            for name in (FINDINGS, PROBE_LOG):
                (self.launch.folder / name).unlink(missing_ok=True)
            workdirs.remove(self._record)
        for parent in self._new_parents:
            with suppress(OSError):  # somebody has put it to use
                parent.rmdir()
