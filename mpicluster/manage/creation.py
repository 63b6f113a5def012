"""From keywords to a submitted cluster. All is checked before anything is written."""

import json
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from .. import batch, request
from ..base import files, preloads, records
from ..base.notices import logger
from ..batch.runner import SUBMIT_TIMEOUT
from ..errors import ClusterError, InvalidOption, SubmissionRefused
from ..jobs import scripts, submission, tracker
from ..request import Request, defaults, options, surprises
from ..request.spec import Spec
from ..store import registry
from ..store.formats import FORMAT, ClusterFile, Plan, SpecSource
from ..store.record import RECORD, Launch, Record
from . import after, context, detaching, site_rules, workdirs


class Created(NamedTuple):
    record: Record
    submitted: bool


class _Description(NamedTuple):
    """What a script carries that is only rendered, so that it can make its own folder."""

    record: ClusterFile
    plan: Plan


def _reusable(wanted: Request, workdir: Path | None) -> Record | None:
    named = [record for record in registry.records() if record.request.name == wanted.name]
    live = [observation.record for observation in tracker.survey(named) if observation.is_live]
    for record in reversed(live):
        asked = record.stored.asked and Request.from_fields(record.stored.asked, record.workdir)
        differences = (asked or record.request).differences(wanted)
        if workdir not in (None, record.workdir):
            differences.append("workdir")
        if not differences:
            return record
    if live:
        raise InvalidOption(
            f"reuse: the live cluster {wanted.name!r} was started with different "
            f"{', '.join(differences)}. Close it first, or choose another name",
            ("reuse",),
        )
    return None


def _plan(
    fitted: site_rules.Fitted, workdir: Path | None, spec: Spec | None, script: Sequence[str]
) -> Launch:
    wanted, system, job, _ = fitted
    cluster_id = os.urandom(6).hex()
    workdir = workdir or workdirs.default(wanted.name, cluster_id)
    stored = ClusterFile(
        job_id=None,
        workdir=str(workdir),
        job_script="",
        batch_system=wanted.system,
        datetime=datetime.now().isoformat(timespec="seconds"),
        format=FORMAT,
        id=cluster_id,
        submitted=time.time(),
        cwd=os.getcwd(),
        made_workdir=not workdir.exists(),
        spec=spec and SpecSource(str(spec.path), os.path.realpath(spec.path)),
        script=list(script),
        request=wanted.to_fields(),
        python=sys.executable,
    )
    pool = None if wanted.head_job else next(iter(wanted.pools))
    return submission.plan(Record(workdir, stored), 0, pool, 0, job, system)


def _check_templates(launch: Launch) -> None:
    """A pool's template would otherwise fail only when the head wants its first group."""
    wanted = launch.record.request
    for name, pool in wanted.pools.items():
        if pool.template and name != launch.pool:
            job = scripts.job_for(wanted, pool, 0, 1)
            scripts.render(submission.plan(launch.record, 1, name, 0, job, wanted.system))


def _submit(launch: Launch, documents: dict[str, str | bytes]) -> None:
    record = launch.record
    try:
        workdirs.occupy(launch, documents)
    except OSError as error:
        raise ClusterError(
            f"Cannot write the cluster's files, so nothing was submitted: {error}"
        ) from error
    try:
        job_id = submission.submit(launch)
    except SubmissionRefused:
        workdirs.remove(record)
        raise
    _store_job_id(record, launch.system.plain_id(job_id))


def _store_job_id(record: Record, job_id: str) -> None:
    record.stored.job_id = job_id
    try:
        files.replace(record.workdir / RECORD, records.to_json(record.stored))
    except OSError as error:  # the job is there, and can be found by its token
        logger.warning(f"job {job_id} is not noted in {RECORD}: {error}")


def create(
    system: str,
    keywords: Mapping[str, Any],
    *,
    spec: Spec | None = None,
    script: Sequence[str] = (),
    modules: Sequence[str] = (),
    imports: Iterable[str] = (),
    parents: Sequence[Record] = (),
    dry_run: bool = False,
) -> Created:
    """`script` is a file and its arguments, to be run inside the head's job. `modules` are folders
    to import from, beside this process's own, and `imports` what a script is going to import.
    `parents` are clusters to wait for."""
    batch.get(system)
    given = options.parse(keywords, options.CLUSTER_OPTIONS, system)
    if given.get("after") or parents:
        given["after"] = tuple(after.job_ids([*parents, *given.get("after", ())], system))
    for key, nothing in (("account", None), ("queue", (None,))):
        if given.get(key) == nothing:
            given.pop(key, None)
    values = defaults.configured(system) | given
    if site_rules.local_parents(values):
        values["head"] = "here"
    if system == batch.ALLOCATION:
        from ..request.within_allocation import completed

        values = completed(values)
    wanted = request.build(system, values)
    defaults.point_out_unread(system)
    for notice in [*(spec.notices if spec else ()), *surprises.unexpanded(wanted)]:
        logger.warning(notice)
    workdir = values.get("workdir") and Path(os.path.abspath(values["workdir"]))
    is_real = values.get("submit", True) and not dry_run

    if values.get("reuse"):
        if "name" not in values:
            raise InvalidOption("reuse: needs a name, by which to find the cluster", ("reuse",))
        if script:
            raise InvalidOption("reuse: cannot go with --detach, which needs a new job", ("reuse",))
    copy = detaching.copy_of(script)
    with ExitStack() as stack:
        if is_real and values.get("reuse"):
            stack.enter_context(registry.starting(wanted.name, longest=2 * SUBMIT_TIMEOUT))
            if record := _reusable(wanted, workdir):
                return Created(record, True)
        fitted = site_rules.fit(wanted, values)
        launch = _plan(fitted, workdir, spec, script)
        record = launch.record
        record.stored.asked = {} if fitted.request == wanted else wanted.to_fields()
        if values.get("head") == "here" and not given.keys() & {"head", "after"}:
            logger.info(f"the head runs on this host, {os.uname().nodename}, as your defaults say")
        for notice in fitted.notices:
            logger.warning(notice)
        record.stored.resubmit = values.get("resubmit", 0)
        if record.stored.resubmit:
            detaching.check_resubmit(launch, is_real)
        record.context = context.capture(modules)
        if values.get("preload") is None:
            record.context.default_preload = preloads.default(imports)
        else:
            record.context.preload = list(values["preload"])
        _check_templates(launch)
        description = None
        if not is_real:
            description = records.to_json(
                _Description(record.stored, launch.plan)._asdict()
            ).strip()
        record.stored.job_script = scripts.render(launch, description)
        if is_real:
            _submit(launch, copy | (spec.documents(keywords, system) if spec else {}))
            detaching.queue_continuations(launch)
            if launch.system.submits:
                logger.info(f"submitted {launch}, for {surprises.size(fitted.request)}")
    return Created(record, is_real)


def prepare_by_hand(description: str, script: Path, job_id: str) -> None:
    """In a job whose script was only rendered, and then submitted by the user."""
    described: _Description = records.check(json.loads(description), _Description, script)
    stored, plan = described
    stored.submitted, plan.job_id = time.time(), job_id
    with suppress(OSError):  # some batch systems pipe the script into the shell
        stored.job_script = script.read_text(errors="replace")
    record = Record(Path(stored.workdir), stored)
    if record.folder.exists():
        raise ClusterError(f"This script has already run, in {record.workdir}; render a new one.")
    launch = Launch(record, record.launch_folder(0), plan)
    workdirs.occupy(launch, {})
    _store_job_id(record, job_id)
