"""Runs trials until one gets far enough. What keeps a job from starting is reported and then
worked around in the next job, so that it does not hide the other checks."""

import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .. import batch, request
from ..base import files
from ..base.states import Cause
from ..base.units import GIB, count, format_clock
from ..errors import ClusterError, SubmissionRefused, Unanswered
from ..jobs import job_extra
from ..manage import creation
from ..request import DEFAULT_POOL, Request, Resources, defaults, options
from . import checks, ranks
from .checks import Check, Result
from .findings import Findings
from .trial import Trial

NAME = "mpicluster-doctor"
SMALL = Resources(cpus_per_task=1, memory=GIB, walltime=600)
#: How long a job of the user's own size may wait, before a small one is tried in its place.
LARGE_JOB_PATIENCE = 120.0
#: In the order of the report.
TOPICS = (
    *("request", "job", "workdir", "script", "python", "mpi", "interfaces"),
    *("client", "way back", "submitting", "accounting"),
)
_REQUEST_REMEDY = (
    "Check the account (-A) and the queue (-p). Add what the site demands with "
    "--{system}-extra, and drop what it forbids with --skip-directives."
)


def other_systems(patience: float = 5.0) -> list[str]:
    """Return the batch systems that answer on this host."""
    answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def ask(name: str) -> None:
        answer = None
        with suppress(ClusterError):
            batch.get(name).find(NAME)
            answer = name
        answers.put(answer)

    names = [name for name in batch.names() if name != batch.LOCAL]
    for name in names:
        threading.Thread(target=ask, args=(name,), daemon=True).start()
    found = []
    deadline = time.monotonic() + patience
    with suppress(queue.Empty):
        for _ in names:
            found.append(answers.get(timeout=max(0.0, deadline - time.monotonic())))
    return sorted(filter(None, found))


def _lines(error: object) -> list[str]:
    return str(error).splitlines()


def examinations(
    system: str, keywords: Mapping[str, Any], nodes: object
) -> dict[str, "Examination"]:
    """Return one for each pool.

    Raises InvalidRequest as `start` would, but not for what only the site refuses.
    """
    batch.get(system)
    given = options.parse(keywords, options.CLUSTER_OPTIONS, system)
    values = defaults.configured(system) | options.without_blanks(given)
    wanted = request.build(system, values)
    refusal = []
    try:
        wanted = creation.create(system, keywords, dry_run=True).record.request
    except SubmissionRefused as error:
        refusal = _lines(error)
    return {
        pool: Examination(wanted, pool, values=values, nodes=nodes, refusal=refusal)
        for pool in wanted.pools
    }


class Examination:
    def __init__(
        self,
        wanted: Request,
        pool: str,
        *,
        values: Mapping[str, Any],
        nodes: object,
        refusal: list[str],
    ) -> None:
        self._system = wanted.system
        self._head = wanted.head
        self._checks: dict[str, Check] = {}
        self._refusals: dict[tuple[Resources, int], list[str]] = {}
        self._silent: Check | None = None
        if refusal:
            self._refuse_request(refusal)
        self._named_head = values.get("head")
        #: The trial that got far enough.
        self._trial: Trial | None = None

        self._group = wanted.pools[pool]._replace(processes=1, max_retries=0)
        self._has_queue_ladder = len({rung.queue for rung in self._group.ladder}) > 1
        self._skipped = self._group.skip_directives
        self._first_refusal: list[str] = []
        self._other_forms = list(batch.get(wanted.system).other_forms)
        asked = self._group.rung(0)
        small = SMALL._replace(queue=asked.queue, gpus=asked.gpus, gpu_type=asked.gpu_type)
        has_walltime = "walltime" in {**values, **(values.get("pools", {}).get(pool) or {})}
        first = small._replace(
            cpus_per_task=asked.cpus_per_task or small.cpus_per_task,
            memory=asked.memory or small.memory,
            walltime=asked.walltime if has_walltime else small.walltime,
        )
        most = max(1, options.whole(0)(nodes)) if nodes else 2
        #: These two list what is being tried, and then what to fall back on.
        self._sizes = list(dict.fromkeys((size, n) for n in (most, 1) for size in (first, small)))
        self._all_sizes = self._sizes.copy()
        self._place = Path(
            os.path.abspath(os.path.expanduser(values.get("workdir") or files.home()))
        )
        self._places = list(dict.fromkeys([self._place, files.home(), Path.cwd(), Path.home()]))
        #: The first trial's folder, which later ones look for.
        self._marker: Path | None = None

    def report(self) -> dict[str, Check]:
        skipped = Check(Result.SKIPPED, "could not be checked")
        shown = [topic for topic in TOPICS if topic != "request" or topic in self._checks]
        return {topic: self._checks.get(topic, skipped) for topic in shown}

    def has_findings(self) -> bool:
        return bool(self._checks)

    def is_healthy(self) -> bool:
        results = [check.result for check in self.report().values()]
        return Result.FAILED not in results and Result.SKIPPED not in results

    def what_worked(self) -> dict[str, Any] | None:
        """Return the keywords with which a cluster can run, or None if no trial has found any."""
        if self._trial is None or self._trial.findings is None:
            return None
        found = self._trial.findings
        group = self._trial.launch.group
        results = {topic: check.result for topic, check in self.report().items()}
        faults = {topic for topic in results if results[topic] in (Result.FAILED, Result.SKIPPED)}
        settings: dict[str, Any] = {
            "account": group.account,
            "queue": group.rung(0).queue,
            f"{self._system}_extra": group.extra,
            "skip_directives": group.skip_directives,
            "job_extra": group.job_extra,
            "env": group.env,
            "python": None if group.python == sys.executable else group.python,
            "head": self._named_head,
            "launcher": group.launcher,
            "interface": group.interface,
        }
        if self._has_queue_ladder:
            del settings["queue"]

        if self._first_refusal:  # which skip_directives has mended
            faults.discard("request")
        own_launcher_works = found.own and not found.own.problem
        if "mpi" in faults and own_launcher_works and found.mpi:
            faults.remove("mpi")
            settings["launcher"] = ()
        working = checks.working_interfaces(found)
        if "interfaces" in faults and working:
            faults.remove("interfaces")
            settings["interface"] = working[0]
        needs_here = {
            topic for topic in ("client", "submitting") if results[topic] is not Result.OK
        }
        if needs_here and results["way back"] is Result.OK and self._named_head in (None, "here"):
            faults -= needs_here
            settings["head"] = "here"
        return None if faults else settings

    def _note(self, topic: str, check: Check | None) -> None:
        """Keep a topic's first check, as a later trial has worked around the fault."""
        if check:
            self._checks.setdefault(topic, check)

    def _fail(self, topic: str, summary: str, evidence: Any = (), remedy: str = "") -> None:
        self._note(topic, Check(Result.FAILED, summary, evidence=evidence, remedy=remedy))

    def _refuse_request(self, evidence: list[str]) -> None:
        self._fail("request", "a cluster like this would be refused", evidence)

    def run(self, timeout: float, say: Callable[[str], None]) -> None:
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        with ExitStack() as trials:
            while self._try(trials, say):
                say("that did not get far; changing the job, to make the other checks")

    def _try(self, trials: ExitStack, say: Callable[[str], None]) -> bool:
        """Run one trial, and return whether another would get further."""
        resources, nodes = self._sizes[0]
        group = self._group._replace(ladder=(resources,), nworkers=nodes)
        tiny = Request(self._system, {DEFAULT_POOL: group}, name=NAME, grace=None)
        is_small = resources == self._sizes[-1][0]
        patience = math.inf if is_small else min(LARGE_JOB_PATIENCE, self._timeout / 3)
        try:
            trial = Trial(tiny, self._places[0], self._marker)
            trials.callback(trial.clear_up)
            trial.run(self._deadline, patience, say)
        except SubmissionRefused as error:
            return self._ask_for_less(_lines(error))
        except Unanswered as error:
            remedy = "Try again when the batch system's own commands answer."
            self._fail(
                "job", f"{self._system} does not answer", evidence=_lines(error), remedy=remedy
            )
            return False
        except ClusterError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            summary = f"{self._places[0]} cannot be written"
            self._fail(
                "workdir", summary, evidence=_lines(error.__cause__), remedy=checks.WORKDIR_REMEDY
            )
            return self._move()
        self._marker = self._marker or trial.launch.record.workdir
        if trial.verdict is None and time.monotonic() < self._deadline:
            trial.end()
            summary = f"a job with {resources} did not start soon, so a smaller one was tried"
            remedy = "If the reason is a limit, and not a busy queue, ask for less."
            self._note(
                "request", Check(Result.WARNING, summary, evidence=[trial.state], remedy=remedy)
            )
            self._sizes = [size for size in self._sizes if size[0] != resources]
            return True
        if trial.verdict and not trial.launch.started():
            return self._explain_no_start(trial)
        if trial.findings:
            self._judge_findings(trial, trial.findings)
        elif trial.verdict and trial.verdict.cause in (Cause.COULD_NOT_START, Cause.CRASH):
            return self._explain_no_probe(trial)
        self._judge_job(trial)
        return False

    def _ask_for_less(self, refusal: list[str]) -> bool:
        """Take the next smaller job, or other directives, and return whether any is left."""
        self._refusals[self._sizes.pop(0)] = refusal
        if not self._sizes and self._other_forms:
            self._first_refusal = self._first_refusal or refusal
            skipped = (*self._skipped, *self._other_forms.pop(0))
            self._group = self._group._replace(skip_directives=skipped)
            self._sizes = self._all_sizes.copy()
            self._refusals.clear()
        elif not self._sizes:
            refusal = list(dict.fromkeys([*self._first_refusal, *refusal]))
            remedy = _REQUEST_REMEDY.format(system=self._system) if self._is_remote() else ""
            self._checks.pop("request", None)
            self._fail(
                "job", f"{self._system} refuses even a tiny job", evidence=refusal, remedy=remedy
            )
        return bool(self._sizes)

    def _is_remote(self) -> bool:
        return batch.get(self._system).remote

    def _move(self) -> bool:
        """Take the next place for a workdir, and return whether there is one."""
        del self._places[0]
        return bool(self._places)

    def _explain_no_start(self, trial: Trial) -> bool:
        verdict = trial.verdict
        assert verdict
        names_folder = any(trial.launch.record.workdir.name in line for line in verdict.evidence)
        if verdict.cause is Cause.REFUSED and not names_folder:
            return self._ask_for_less([f"{trial.launch} {verdict.summary}", *verdict.evidence])
        is_hidden = verdict.cause in (Cause.COULD_NOT_START, Cause.REFUSED)
        failure = Check(Result.FAILED, f"{trial.launch} {verdict.summary}", verdict.evidence)
        if is_hidden and self._move():
            self._silent = self._silent or failure._replace(
                summary=f"{trial.launch} could not start, and wrote nothing; a later one ran",
                remedy="A node may be faulty: tell the site's support that job's id.",
            )
            return True
        self._note("job", failure)
        if is_hidden:
            summary = f"no job could write to {self._place}, the current folder or your home"
            self._fail("workdir", summary, remedy=checks.WORKDIR_REMEDY)
        return False

    def _explain_no_probe(self, trial: Trial) -> bool:
        group = self._group
        lines = trial.interpreter_lines()
        if lines is None:
            summary = "it ended before it ran Python"
            exit = trial.launch.exit()
            if exit:
                summary += f", with status {exit.status}"
            self._fail(
                "script",
                summary,
                evidence=trial.script_lines(),
                remedy="Mend job_extra or the template.",
            )
            self._group = group._replace(job_extra=(), template=None)
        else:
            self._note_script(trial)
            summary = f"{group.python} cannot run mpicluster on the nodes"
            self._fail("python", summary, evidence=lines, remedy=checks.PYTHON_REMEDY)
            self._group = group._replace(python=sys.executable)
        if self._group == group:
            self._judge_job(trial)
        return self._group != group

    def _note_script(self, trial: Trial) -> None:
        lines = trial.script_lines() if self._group.job_extra or self._group.template else ()
        failed = job_extra.failed_lines(trial.launch)
        if not failed:
            summary = "it runs, and prints:" if lines else "it runs"
            self._note("script", Check(Result.OK, summary, lines))
            return
        remedy = "Mend the line, or end it with `|| true`."
        if "conda" in failed[0]:
            remedy = "A job starts no login shell: conda needs `source .../etc/profile.d/conda.sh`."
        self._note(
            "script", Check(Result.WARNING, "; ".join(failed), evidence=lines, remedy=remedy)
        )

    def _judge_job(self, trial: Trial) -> None:
        launch = trial.launch
        verdict = trial.verdict
        if verdict is None:
            remedy = "Allow more with --timeout"
            remedy += "." if launch.started() else ", or ask for a free queue (-p), or for less."
            summary = f"gave up after {format_clock(self._timeout)}: {trial.state}"
            self._fail("job", summary, remedy=remedy)
            return
        if verdict.cause.is_failure:
            evidence = verdict.evidence or trial.interpreter_lines() or ()
            self._fail(
                "job", f"{launch} {verdict.summary}", evidence=evidence, remedy=verdict.remedy
            )
        if self._silent and self.report()["workdir"].result is not Result.FAILED:
            self._note("job", self._silent)  # the workdir was not to blame after all
        size, nodes = self._sizes[0]
        first_size, most = self._all_sizes[0]
        summary = f"{self._system} ran {launch} on {count(nodes, 'node')} ({size})"
        if size != first_size and (first_size, nodes) in self._refusals:
            self._refuse_request(self._refusals[first_size, nodes])
        if nodes < most:
            evidence = (f"{most} nodes were refused:", *self._refusals[size, most])
            remedy = "To test MPI across nodes, choose a queue that allows several."
            self._note("job", Check(Result.WARNING, summary, evidence=evidence, remedy=remedy))
        self._note("job", Check(Result.OK, summary))
        if self._is_remote() and launch.system.submits:
            self._note("accounting", checks.accounting(trial.is_accounted(self._deadline)))
        self._note("accounting", Check(Result.OK, f"not needed on {self._system}"))

    def _judge_findings(self, trial: Trial, found: Findings) -> None:
        self._trial = trial
        head = self._head
        if self._first_refusal:
            flags = " ".join(f"--skip-directives={name}" for name in self._group.skip_directives)
            self._fail(
                "request",
                "a job is refused as we write it",
                evidence=self._first_refusal,
                remedy=f"Use {flags}, which works.",
            )
        if not trial.launch.system.submits:
            self._note("submitting", Check(Result.OK, f"not needed on {self._system}"))
        self._note_script(trial)
        self._note("workdir", checks.workdir(found, str(self._place), os.getcwd()))
        self._note("python", checks.python(found, ranks.versions()))
        self._note("mpi", checks.mpi(found, trial.launch.nodes))
        self._note("interfaces", checks.interfaces(found, self._group.interface))
        self._note("client", checks.client(trial.from_login, head))
        self._note("way back", checks.way_back(found, head))
        self._note("submitting", checks.submitting(found, head))
