"""Takes a workdir for a new cluster, and clears up after an ended one. The user's own files may
be there too, so only names that we wrote are ever moved or deleted."""

import fnmatch
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ..base import files, records
from ..errors import ClusterError, InvalidOption
from ..jobs import submission
from ..jobs.tracker import Tracker
from ..net import keys
from ..request.frozen import SPEC_AS_TYPED, SPEC_RESOLVED
from ..store import registry, task_log
from ..store.record import (
    CONTEXT,
    MODULE_COPIES,
    RECORD,
    SCHEDULER_FILE,
    SCRIPT,
    SCRIPT_COPY,
    SPILL_PREFIX,
    Launch,
    Record,
)

_TOP_FILES = (SCHEDULER_FILE, SCRIPT, RECORD)
_CLUSTER_FILES = {
    *(*_TOP_FILES, SCRIPT_COPY, MODULE_COPIES),
    *(keys.CERTIFICATE, keys.KEY, keys.TOKEN, SPEC_AS_TYPED, SPEC_RESOLVED),
    *(CONTEXT, "head.json", "lease", "superseded", "ended.json", "dashboard.json", "dashboard.log"),
}
_JOB_FILES = {"plan.json", "job.sh", "id", "log", "started", "up", "exit", "missed", "took-over"}
_JOB_FILES |= {"outcome.json", "verdict.json", "environment", "probe.json", "probe.log"}
_JOB_FILES |= {"signalled", "preempted", task_log.EVENTS}
#: Longer than any takeover of a workdir; an older claim was left by a crash.
_TAKEOVER_SECONDS = 60


def default(name: str, cluster_id: str) -> Path:
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40] or "cluster"
    return files.home() / f"{slug}-{cluster_id[:8]}"


def _move_ended_aside(workdir: Path) -> None:
    """Move an ended cluster's files into its own folder, where it still loads."""
    try:
        earlier = Record.in_workdir(workdir)
    except ClusterError as error:
        raise InvalidOption.of(
            "workdir", f"{workdir / RECORD} is in the way; choose another. ({error})"
        ) from None
    if earlier is None:
        for name in set(_TOP_FILES) & set(files.names(workdir)):
            if name == SCHEDULER_FILE:  # some scheduler's: keep it, but let nothing connect to it
                os.rename(workdir / name, workdir / f"{name}.{os.urandom(4).hex()}.old")
            else:
                raise InvalidOption.of(
                    "workdir", f"{workdir / name} is not ours, and would be lost; choose another"
                )
        return
    observation = Tracker(earlier).look().settle()
    if observation.has_jobs:
        raise InvalidOption.of(
            "workdir",
            f"{workdir} holds the live cluster {earlier.request.name!r} "
            f"({observation.jobs[0].launch}). Load it, stop it, or choose another workdir",
        )
    earlier.folder.mkdir(mode=0o700, exist_ok=True)
    marker = earlier.folder / "superseded"
    if not files.claim(marker, "") and time.time() - marker.stat().st_mtime < _TAKEOVER_SECONDS:
        raise InvalidOption.of("workdir", f"another cluster is being started in {workdir}")
    for name in _TOP_FILES:
        with suppress(FileNotFoundError):
            os.rename(workdir / name, earlier.folder / name)


def occupy(launch: Launch, documents: dict[str, str | bytes]) -> None:
    """Write all that the head's job needs, and put the cluster on the list."""
    record = launch.record
    if record.workdir.parent == files.home():
        files.make_folders(files.home(), 0o700)
    files.make_folders(record.workdir, 0o700)
    _move_ended_aside(record.workdir)
    record.folder.mkdir(mode=0o700)
    try:
        keys.create(record.folder)
        files.replace(record.folder / CONTEXT, records.to_json(record.context))
        for name, content in documents.items():
            files.replace(record.folder / name, content)
        submission.store(launch)
        if not files.claim(record.workdir / RECORD, records.to_json(record.stored)):
            raise InvalidOption.of(
                "workdir", f"another cluster is being started in {record.workdir}"
            )
        files.replace(record.workdir / SCRIPT, record.stored.job_script or "")
        registry.add(record)
    except BaseException:
        with suppress(OSError, ClusterError):  # the first error is the one to tell
            remove(record)
        raise


def _remove_own(folder: Path, own: set[str]) -> None:
    for name in files.names(folder):
        stem = re.sub(r"^\.(.*)\.[0-9a-f]{12}$", r"\1", name)  # half written
        # The last are large outputs, as 0.1 kept them.
        if stem in own or re.fullmatch(r"wish-.*\.json|mpi-\w{8}\.std(out|err)", stem):
            (folder / name).unlink(missing_ok=True)
        elif name == task_log.OUTPUT and own is _JOB_FILES:
            _remove_own(folder / name, set(fnmatch.filter(files.names(folder / name), "*.log")))
        elif name.startswith(SPILL_PREFIX):  # of a job that was killed
            shutil.rmtree(folder / name, ignore_errors=True)
    with suppress(OSError):  # not empty
        folder.rmdir()


def remove(record: Record) -> None:
    for launch in record.launches():
        job_id = launch.job_id()
        if job_id:
            launch.system.forget(job_id, launch.token)
    current = Record.in_workdir(record.workdir)
    if current and current.id == record.id:
        for name in _TOP_FILES:
            (record.workdir / name).unlink(missing_ok=True)
    for name in files.names(record.folder):
        if name.endswith(record.id):
            _remove_own(record.folder / name, _JOB_FILES)
    _remove_own(record.folder, _CLUSTER_FILES)
    if record.stored.made_workdir:
        with suppress(OSError):  # it holds the user's files
            record.workdir.rmdir()
    registry.forget(record.id)
