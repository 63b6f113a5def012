"""PBS Professional and OpenPBS. Torque is another dialect."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from ....base.states import Cause, JobState, JobStatus
from ....base.units import format_hms
from ....errors import InvalidOption, InvalidRequest
from ... import directives, launchers, runner
from ...dependents import Waiting
from ...job import Job
from ...system import BatchSystem
from . import pbs_replies, pbs_requests
from .pbs_replies import GONE, TOKEN, checked_id, own_jobs, parse_state, short_id
from .pbs_resources import Site


class PBS(BatchSystem):
    name = "pbs"
    title = "PBS"
    prefix = "#PBS"
    settings = staticmethod(pbs_requests.settings)
    launcher = staticmethod(launchers.pbs)
    lost_reply = r"cannot connect to server|End of File|Premature end|Protocol failure|timed out"
    passing_refusal = r"would exceed .*limit(?! on resource)|Maximum number of jobs"
    size_options = r"select|place|ncpus|ngpus|v?mem|mpiprocs"
    other_forms = (("select",), ("-A",), ("select", "-A"))
    log_signs = (
        (Cause.OUT_OF_MEMORY, r"PBS: job killed: v?mem .* exceeded limit"),
        (Cause.OUT_OF_MEMORY, r"Cgroup mem(sw|ory)? limit exceeded"),
        (Cause.WALLTIME, r"PBS: job killed: walltime .* exceeded limit"),
        (Cause.NODE_FAILURE, r"^PBS cannot reach all of the job's nodes"),  # from our template
    )

    def own_directives(self, job: Job) -> list[str]:
        skipped = self.skipped(job)
        lines = [f"-N {pbs_requests.legal_name(job.name)}"]
        if job.account:
            lines.append(f"-A {shlex.quote(job.account)}")
            if "-A" in skipped:
                lines.append(f"-P {shlex.quote(job.account)}")
        if job.queue:
            lines.append(f"-q {shlex.quote(job.queue)}")
        lines += pbs_requests.resources(job, self.given(job), skipped)
        lines.append(f"-l walltime={format_hms(job.walltime)}")
        if job.after:
            lines.append(f"-W depend={job.dependency_list(checked_id)}")
        lines.append("-j oe")
        if job.folder:  # the script writes the log, which PBS would overwrite at the end
            lines.append("-o /dev/null")
        lines += ["-S /bin/bash", "-r n"]
        # PBS shows these variables to every user, so `submit` uses a private file instead.
        if not job.folder:
            lines.append("-V")
        return lines

    def directives(self, job: Job) -> list[str]:
        settings = self.given(job)
        if job.after and "depend" in settings:
            raise InvalidOption.of(
                "pbs_extra",
                "PBS takes one list of dependencies, so this would replace after=. "
                "Give them all in one place",
            )
        if "-v" in self.options_in(*job.skip):
            raise InvalidRequest("-v cannot be skipped, as the job is recognised by a variable")
        # Only the last -v counts, so ours repeats the user's.
        variables = ",".join(filter(None, [f"{TOKEN}={job.token}", settings.get("-v")]))
        return [*super().directives(job), f"{self.prefix} -v {shlex.quote(variables)}"]

    def max_walltime(self, job: Job) -> int | None:
        _, queue = Site().queue(job, self.given(job))
        return directives.seconds(queue.get("resources_max.walltime", ""))

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        site = Site()
        return [site.fit(job, self.given(job)) for job in jobs]

    def takes_whole_node(self, job: Job) -> bool:
        return Site().gives_whole_nodes(job, self.given(job))

    def blocks(self, running: Job, waiting: Job) -> str | None:
        site = Site()
        own, theirs = (site.one_job_rules(job, self.given(job)) for job in (running, waiting))
        return next((f"{owner} allows you one job at a time" for owner in own & theirs), None)

    def submit(self, job: Job, script: Path) -> str:
        env = runner.environment(("PBS_DPREFIX",))
        if job.folder:
            given = re.findall(r"(?:^|,) *(\w+)=", self.given(job).get("-v", ""))
            runner.save_environment(job.folder, pbs_requests.OWN_VARIABLES, [*given, "PBS_DPREFIX"])
        # Without -f, qsub leaves a process behind to speed up the next one.
        reply = runner.run(["qsub", "-f", str(script)], env=env, timeout=runner.SUBMIT_TIMEOUT)
        return self.submitted(reply, pbs_replies.parse_submission(reply.out))

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        """Ask without -x, which shows nothing at all where history is off."""
        listed = pbs_replies.listed_jobs(sorted(ids))
        jobs = {id: listed[short_id(id)] for id in ids if short_id(id) in listed}
        seen = {id: parse_state(job) for id, job in jobs.items()}
        for id, parent in pbs_replies.stranded(jobs, listed).items():
            reason = f"job {parent}, which it waits for, was deleted before it ran"
            seen[id] = seen[id]._replace(reason=reason, never_starts=True)
        return seen

    def marks(self) -> dict[str, str]:
        return {id: parse_state(job).mark or "" for id, job in own_jobs().items()}

    def history(self, job_id: str, token: str) -> JobStatus | None:
        reply = pbs_replies.qstat("-x", "-f", "-w", checked_id(job_id))
        if "not configured to maintain job history" in reply.err:
            return None
        seen = parse_state(pbs_replies.parse_jobs(reply).get(short_id(job_id), {}))
        return seen if seen.state is JobState.ENDED and token in ("", seen.mark) else None

    def cancel(self, job_id: str) -> None:
        runner.run(["qdel", checked_id(job_id)]).checked(f"{GONE}|invalid for state of job")

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        jobs = own_jobs("-s", "H")
        full = {short_id(id): id for id in (*jobs, *ids)}
        waiting = []
        for id, job in jobs.items():
            parents = [full.get(short_id(parent), parent) for parent in pbs_replies.parents_of(job)]
            if parents:
                waiting.append(Waiting(id, frozenset(parents)))
        return waiting

    def allocation(self, job: Job) -> tuple[int | None, int | None]:
        given = None if job.whole_nodes else directives.integer(os.environ.get("NCPUS"))
        return job.cpus or given, job.memory


SYSTEM = PBS()
