"""A batch system in memory, and a clock that moves only when told to. Nothing runs: a test says
what befalls each job, and the job's own files are written as by its script."""

import time
from itertools import count

from mpicluster.base.states import Cause, JobState, JobStatus
from mpicluster.batch.systems.slurm import Slurm
from mpicluster.errors import Unanswered


class Clock:
    """Stands in for the `time` module."""

    def __init__(self):
        self.elapsed, self._epoch = 1000.0, time.time()

    def monotonic(self):
        return self.elapsed

    def time(self):
        return self._epoch + self.elapsed

    def thread_time(self):
        return 0

    def sleep(self, seconds):
        self.elapsed += seconds

    def __getattr__(self, name):
        return getattr(time, name)


class MemorySystem(Slurm):
    """It writes scripts and reads logs as Slurm does."""

    def __init__(self, clock):
        self.clock, self._ids = clock, map(str, count(1))
        self.jobs, self.listed, self.accounting = {}, {}, {}
        self.queries, self.cancelled = 0, []
        self.is_down = False
        #: Raised by the next submissions, in turn.
        self.refusals = []

    def _answer(self):
        if self.is_down:
            raise Unanswered("the controller is down")

    def fit(self, jobs):
        return list(jobs)

    def max_walltime(self, job):
        return None

    def submit(self, job, script):
        self._answer()
        if self.refusals:
            raise self.refusals.pop(0)
        self.jobs[job_id := next(self._ids)] = job
        self.show(job_id, JobState.QUEUED)
        return job_id

    def poll(self, ids):
        self.queries += 1
        self._answer()
        return dict(self.listed)

    def marks(self):
        self._answer()
        return {id: seen.mark for id, seen in self.listed.items()}

    def history(self, job_id, token):
        return self.accounting.get(job_id)

    def cancel(self, job_id):
        self._answer()
        self.cancelled.append(job_id)
        self.end(job_id, "cancelled", status=143, signal="TERM")

    def waiting(self, ids):
        return []

    # What befalls a job

    def show(self, job_id, state, cause=None, **fields):
        self.listed[job_id] = JobStatus(state, cause, mark=self.jobs[job_id].token, **fields)

    def start(self, job_id, *, up=True):
        folder = self.jobs[job_id].folder
        (folder / "started").write_text(f"{job_id} node1 {self.clock.time():.0f}\n")
        if up:
            (folder / "up").touch()
        self.show(job_id, JobState.RUNNING)

    def end(self, job_id, cause, *, status=None, signal="-", log=""):
        """With no status it leaves no exit record, and with no cause it leaves the listing."""
        folder = self.jobs[job_id].folder
        if (folder / "started").exists() and not (folder / "exit").exists():
            (folder / "log").write_text(log)
            seconds = self.clock.time() - float((folder / "started").read_text().split()[2])
            if status is not None:
                (folder / "exit").write_text(f"{status} {max(0, round(seconds))} {signal}\n")
        if cause is None:
            del self.listed[job_id]
        else:
            self.show(job_id, JobState.ENDED, Cause(cause))
