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
from ..errors import ClusterError, InvalidOption, InvalidRequest, SubmissionRefused
from ..jobs import scripts, submission, tracker
from ..net.needs import Shape
from ..request import GroupRequest, Request, Resources, defaults, options, surprises
from ..request.spec import Spec
from ..store import registry
from ..store.formats import FORMAT, ClusterFile, Plan, SpecSource
from ..store.record import RECORD, SCRIPT_COPY, Launch, Record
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
        asked = record.request
        if record.stored.asked:
            asked = Request.from_fields(record.stored.asked, record.workdir)
        differences = asked.differences(wanted)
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


def plan(
    fitted: site_rules.Fitted,
    workdir: Path | None,
    *,
    spec: Spec | None = None,
    script: Sequence[str] = (),
) -> Launch:
    """Return the head's job of a new cluster. Nothing is written yet."""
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
        spec=SpecSource(str(spec.path), os.path.realpath(spec.path)) if spec else None,
        script=list(script),
        request=wanted.to_fields(),
        python=sys.executable,
    )
    pool = None if wanted.head_job else next(iter(wanted.pools))
    return submission.plan(Record(workdir, stored), 0, pool=pool, rung=0, job=job, system=system)


def _check_templates(launch: Launch) -> None:
    """Render each pool's template, or it would fail only when the head wants its first group."""
    wanted = launch.record.request
    for name, pool in wanted.pools.items():
        if pool.template and name != launch.pool:
            job = scripts.job_for(wanted, pool, rung=0, nodes=1)
            group = submission.plan(
                launch.record, 1, pool=name, rung=0, job=job, system=wanted.system
            )
            scripts.render(group)


def submit(launch: Launch, documents: dict[str, str | bytes]) -> None:
    """Write the cluster's folder, with these further files, and submit its head's job."""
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


def _given(system: str, keywords: Mapping[str, Any], parents: Sequence[Record]) -> dict[str, Any]:
    """Return the caller's keywords, parsed, and with the ids of jobs in `after`."""
    given = options.parse(keywords, options.CLUSTER_OPTIONS, system)
    if given.get("after") or parents:
        given["after"] = tuple(after.job_ids([*parents, *given.get("after", ())], system))
    return options.without_blanks(given)


def _with_defaults(system: str, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {**defaults.configured(system), **given}
    if site_rules.local_parents(values):
        values["head"] = "here"
    if system == batch.ALLOCATION:
        from ..request.within_allocation import completed

        return completed(values)
    return values


def _check_reuse(values: Mapping[str, Any], script: Sequence[str]) -> None:
    if "name" not in values:
        raise InvalidOption.of("reuse", "needs a name, by which to find the cluster")
    if script:
        raise InvalidOption.of("reuse", "cannot go with --detach, which needs a new job")


def _check_room(wanted: Request, shape: Shape) -> None:
    """Refuse what plainly fits no job. The head knows the rest once it has seen a node."""

    def may_hold(pool: GroupRequest, rung: Resources) -> bool:
        if rung.cpus_per_task and shape.cores > rung.cpus_per_task:
            return False
        if rung.memory and shape.memory and shape.memory[0] >= rung.memory:
            return False
        is_unknown = wanted.system == batch.ALLOCATION or any("gpu" in line for line in pool.extra)
        return shape.gpus <= (rung.gpus or 0) or is_unknown

    rungs = [(pool, rung) for pool in wanted.pools.values() for rung in pool.ladder]
    if not any(may_hold(pool, rung) for pool, rung in rungs):
        raise InvalidRequest(
            f"Each command needs {shape}, which does not fit on a node with {rungs[-1][1]}. Some "
            "of a node's memory is for its workers."
        )


def _description(launch: Launch) -> str:
    return records.to_json(_Description(launch.record.stored, launch.plan)._asdict()).strip()


def create(
    system: str,
    keywords: Mapping[str, Any],
    *,
    spec: Spec | None = None,
    script: Sequence[str] = (),
    source: str | None = None,
    default_name: str | None = None,
    modules: Sequence[str] = (),
    imports: Iterable[str] = (),
    shape: Shape | None = None,
    parents: Sequence[Record] = (),
    dry_run: bool = False,
) -> Created:
    """Check the keywords, and submit the cluster or only render its script.

    Args:
        script: A file and its arguments, to be run inside the head's job.
        source: The script's text, if it is not that of its file.
        default_name: Unless the user has given one, also in their defaults.
        modules: Folders to import from, beside this process's own.
        imports: What a script is going to import.
        shape: What each of its tasks is going to ask for.
        parents: Clusters to wait for.
    """
    batch.get(system)
    given = _given(system, keywords, parents)
    values = _with_defaults(system, given)
    wanted = request.build(system, {"name": default_name, **values} if default_name else values)
    if shape:
        _check_room(wanted, shape)
    defaults.point_out_unread(system)
    notices = spec.notices if spec else []
    for notice in [*notices, *surprises.unexpanded(wanted)]:
        logger.warning(notice)
    workdir = Path(os.path.abspath(values["workdir"])) if values.get("workdir") else None
    is_real = values.get("submit", True) and not dry_run

    if values.get("reuse"):
        _check_reuse(values, script)
    documents: dict[str, str | bytes]
    if source and script:
        documents = {SCRIPT_COPY: source}
    else:
        documents = detaching.copy_of(script, values.get("preload") or ())
    with ExitStack() as stack:
        if is_real and values.get("reuse"):
            stack.enter_context(registry.starting(wanted.name, longest=2 * SUBMIT_TIMEOUT))
            live = _reusable(wanted, workdir)
            if live:
                return Created(live, submitted=True)
        fitted = site_rules.fit(wanted, values)
        launch = plan(fitted, workdir, spec=spec, script=script)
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
        if not is_real:
            record.stored.job_script = scripts.render(launch, _description(launch))
            return Created(record, submitted=False)

        record.stored.job_script = scripts.render(launch)
        if spec:
            documents |= spec.documents(keywords, system)
        submit(launch, documents)
        detaching.queue_continuations(launch)
        if launch.system.submits:
            logger.info(f"submitted {launch}, for {surprises.size(fitted.request)}")
    return Created(record, submitted=True)


def prepare_by_hand(description: str, script: Path, job_id: str) -> None:
    """Make the cluster's folder, in a job whose script the user has submitted by hand."""
    described: _Description = records.check(json.loads(description), _Description, script)
    stored = described.record
    stored.submitted = time.time()
    described.plan.job_id = job_id
    with suppress(OSError):  # some batch systems pipe the script into the shell
        stored.job_script = script.read_text(errors="replace")
    record = Record(Path(stored.workdir), stored)
    if record.folder.exists():
        raise ClusterError(f"This script has already run, in {record.workdir}; render a new one.")
    launch = Launch(record, record.launch_folder(0), described.plan)
    workdirs.occupy(launch, {})
    _store_job_id(record, job_id)
