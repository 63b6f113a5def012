"""Grid Engine. It counts slots, not nodes, and each site names its own parallel environments and
memory resources, so `fit` reads the site's configuration to find directives that mean the same."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ....base.notices import logger
from ....base.states import Cause, JobStatus
from ....base.units import count, format_hms, format_memory
from ....errors import InvalidOption, SubmissionRefused, Unanswered
from ... import directives, launchers, runner
from ...dependents import Waiting
from ...job import Job
from ...system import BatchSystem
from . import gridengine_requests
from .gridengine_replies import (
    job_details,
    mark,
    own_jobs,
    parse_ending,
    parse_records,
    parse_state,
)
from .gridengine_requests import checked_id
from .gridengine_resources import GPUS, MEMORY, Fitting, Site


class GridEngine(BatchSystem):
    name = "gridengine"
    title = "Grid Engine"
    waits_for_any_end = True
    prefix = "#$"
    settings = staticmethod(gridengine_requests.settings)
    launcher = staticmethod(launchers.gridengine)
    lost_reply = (
        r"unable to (contact|send message to) qmaster|failed receiving gdi request|commlib error"
    )
    passing_refusal = r"[Oo]nly [0-9]+ jobs are allowed"
    passing_launch = lost_reply
    size_options = "|".join(["-pe", "excl(usive)?", *MEMORY, *GPUS])
    #: Accounting is written every 15 s by default.
    settle_time = 20.0

    def own_directives(self, job: Job) -> list[str]:
        found = re.search(r"\$(HOME|USER|HOSTNAME|JOB_ID|JOB_NAME|TASK_ID)", str(job.folder))
        if found:
            raise InvalidOption.of(
                "workdir", f"Grid Engine would expand the {found[0]} in its path"
            )
        if job.gpu_type:
            raise InvalidOption.of(
                "gpus",
                "Grid Engine has no types of GPU. Give just their number, and the site's own "
                "request for the type in gridengine_extra",
            )
        gridengine_requests.one_word("account", job.account or "")
        given = self.given(job)
        lines = [f"-N {gridengine_requests.legal_name(job.name)}"]
        if job.queue:
            lines.append(f"-q {gridengine_requests.one_word('queue', job.queue)}")
        lines += gridengine_requests.guesses(job, given) if job.site is None else job.site
        lines.append(f"-l h_rt={format_hms(job.walltime)}")
        if job.after:
            lines.append(f"-hold_jid {','.join(map(checked_id, job.parents))}")
        # `submit` names the folder, since a directive cannot hold every path.
        lines += ["-S /bin/bash", "-cwd"]
        if job.folder and "-cwd" not in given:
            lines.append("-o log")
        # -notify sends a signal before the SIGKILL, so that the job can write its record.
        lines += ["-j y", "-r n", "-notify"]
        if job.token:
            lines.append(f"-ac mpicluster={job.token}")
        return lines

    def user_directives(self, job: Job) -> list[str]:
        """Leave out a lone `-pe NAME`, which only chooses the environment: the slots are ours."""
        lines = super().user_directives(job)
        return [line for line in lines if not re.fullmatch(r"-pe +\S+", line)]

    def given(self, job: Job) -> dict[str, str]:
        lines = [line.partition("#")[0] for line in super().user_directives(job)]
        return dict(gridengine_requests.settings(" ".join(lines)))

    def _fitting(self, site: Site, job: Job) -> Fitting:
        return Fitting(site, job, given=self.given(job), skipped=self.options_in(*job.skip))

    def max_walltime(self, job: Job) -> int | None:
        with suppress(Unanswered):
            return self._fitting(Site(), job).max_walltime()
        return None

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        jobs = [self._checked(job) for job in jobs]
        site = Site()
        try:
            fitted = [self._fitting(site, job).job() for job in jobs]
            for job in fitted:
                self._verify(site, job)
        except Unanswered as error:
            logger.warning(
                "Grid Engine cannot be asked how the site names its parallel "
                f"environments and resources, so the script only guesses: {error}"
            )
            return jobs
        return fitted

    def blocks(self, running: Job, waiting: Job) -> str | None:
        with suppress(Unanswered):
            if re.search(r"^maxujobs +1$", Site().qconf("-ssconf"), re.M):
                return "Grid Engine allows you one job at a time"
        return None

    def _checked(self, job: Job) -> Job:
        self.own_directives(job)
        given = self.given(job)
        if "-t" in given:
            raise InvalidOption.of(
                "gridengine_extra", "set the number of nodes with nworkers, not -t"
            )
        if given.get("-sync", "n").lower().startswith("y"):
            raise InvalidOption.of("gridengine_extra", "with -sync, qsub would not return in time")
        return job._replace(walltime=directives.seconds(given.get("h_rt", "")) or job.walltime)

    def _verify(self, site: Site, job: Job) -> None:
        """Refuse a job that can never run, which Grid Engine would take and keep for ever."""
        script = "\n".join([*self.directives(job._replace(folder=None, after=())), "true", ""])
        if not site.consumables(["mem_free"]):  # then it is a load, which this check cannot see
            script = re.sub(r"\b(mem_free|mf)=", "mem_total=", script)
        reply = runner.run(["qsub", "-w", "v"], stdin=script)
        if reply.status == 0 or "found suitable queue" in reply.out:
            return
        if re.search(self.lost_reply, reply.complaint):
            raise Unanswered(reply.complaint)
        for name in re.findall(r"requests unknown resource \((\w+)\)", reply.complaint):
            if not site.consumables([name]):
                return  # another load
        lines = [line for line in reply.complaint.splitlines() if line != "Exiting."]
        memory = f" and memory={format_memory(job.memory)}" if job.memory else ""
        raise SubmissionRefused(
            f"Grid Engine would never start a job of {count(job.nodes, 'node')} with "
            f"{count(job.cpus or 1, 'CPU')}{memory}:\n" + "\n".join(lines[:6])
        )

    def submit(self, job: Job, script: Path) -> str:
        if job.site is None:  # a guess must not run
            Site().qconf("-sql")
            raise Unanswered("Grid Engine did not answer when it was asked for its configuration")
        assert job.folder
        runner.save_environment(job.folder, gridengine_requests.OWN_VARIABLES)
        place = [] if "-cwd" in self.given(job) else ["-wd", str(job.folder)]
        reply = runner.run(["qsub", "-terse", *place, str(script)], timeout=runner.SUBMIT_TIMEOUT)
        ids: list[str] = re.findall(r"^(?:Your job )?([0-9]+)(?: \(.*submitted)?$", reply.out, re.M)
        reply = reply._replace(err=reply.err.replace("\nExiting.", ""))
        return self.submitted(reply, ids[-1] if ids else None)

    def poll(self, ids: Collection[str]) -> dict[str, JobStatus]:
        states = {id: row.findtext("state", "") for id, row in own_jobs()}
        # Only this says that a job is gone: the user's sge_qstat file can filter the listing.
        return {id: parse_state(states.get(id, ""), row) for id, row in job_details(ids).items()}

    def marks(self) -> dict[str, str]:
        return {id: mark(row) for id, row in job_details({id for id, _ in own_jobs()}).items()}

    def history(self, job_id: str, token: str) -> JobStatus | None:
        """Return the newest job with the id, as accounting does not keep the token."""
        owner = ["-o", runner.user()] if token else []
        reply = runner.run(["qacct", "-m", *owner, "-j", checked_id(job_id)])
        if "usage: qacct" in reply.out + reply.err:  # no -m, which leaves out the ranks' records
            reply = runner.run(["qacct", *owner, "-j", job_id])
        records = parse_records(reply.out)
        if not records:
            return None
        newest = [row for row in records if row.get("qsub_time") == records[-1].get("qsub_time")]
        last_of_task = {row.get("taskid"): row for row in newest}
        tasks = [parse_ending(row) for row in last_of_task.values()]
        return next((seen for seen in tasks if seen.cause is not Cause.FINISHED), tasks[0])

    def cancel(self, job_id: str) -> None:
        runner.run(["qdel", checked_id(job_id)]).checked("does not exist|already in deletion")

    def waiting(self, ids: Collection[str]) -> list[Waiting]:
        """Return them by id, also if they were given names. An array stands for its tasks."""
        parents: dict[str, set[str]] = {}
        for id, row in own_jobs("-r"):
            if "q" in row.findtext("state", ""):
                found = [*row.iter("predecessor_jobs"), *row.iter("ad_predecessor_jobs")]
                parents.setdefault(id, set()).update(item.text or "" for item in found)
        return [Waiting(id, frozenset(own)) for id, own in parents.items()]


SYSTEM = GridEngine()
