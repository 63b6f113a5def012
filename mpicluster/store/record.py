"""One cluster's files. docs/architecture.md lists them, each with its one writer."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from .. import batch
from ..base import files, records
from ..base.states import Verdict
from ..errors import ClusterError, ClusterNotFound
from ..request import GroupRequest, Request, Resources
from .formats import (
    FORMAT,
    ClusterFile,
    Context,
    EndedJob,
    HeadReport,
    Order,
    Plan,
    SizeOrder,
    StopOrder,
    order_kind,
)

FOLDER_PREFIX, SPILL_PREFIX = "mpicluster-", "mpicluster-spill-"
RECORD, SCRIPT, SCHEDULER_FILE = "cluster.json", "scheduler.sh", "scheduler.json"
CONTEXT, SCRIPT_COPY, MODULE_COPIES = "context.json", "script.py", "modules.json"
#: The head adds jobs to ended.json so many at a time.
ENDED_BATCH = 10


class Started(NamedTuple):
    job_id: str
    host: str
    time: float


class Exit(NamedTuple):
    status: int
    seconds: int
    signal: str | None


class Launch:
    """One job of a cluster, and its folder."""

    def __init__(
        self, record: "Record", folder: Path, plan: Plan, ended: EndedJob | None = None
    ) -> None:
        self.record, self.folder, self.plan = record, folder, plan
        self.token = folder.name
        self.log = folder / "log"
        #: `pool` is None for a head in a job of its own.
        self.number, self.pool, self.rung = plan.number, plan.pool, plan.rung
        fields = plan.job | {"token": self.token, "folder": folder}
        self.job: batch.Job = records.check(fields, batch.Job, folder / "plan.json")
        self.nodes: int = self.job.nodes
        self.holds_head = self.number == plan.head
        self._declared: Verdict | None = None
        # What can no longer change is read only once.
        self._verdict = ended and ended.verdict
        self._texts = ended.texts if ended else {}

    @classmethod
    def open(cls, folder: Path) -> "Launch":
        files.names(folder)
        plan = records.read(folder / "plan.json", Plan)
        if plan is None:
            raise ClusterError(f"{folder} cannot be seen from {os.uname().nodename}")
        return cls(Record.in_folder(folder.parent), folder, plan)

    @property
    def system(self) -> batch.BatchSystem:
        return batch.get(self.plan.system)

    @property
    def group(self) -> GroupRequest:
        request = self.record.request
        group = request.head_job if self.pool is None else request.pools[self.pool]
        assert group is not None
        return group

    @property
    def resources(self) -> Resources:
        return self.group.rung(self.rung)._replace(
            memory=self.job.memory, walltime=self.job.walltime
        )

    @property
    def script(self) -> Path:
        return self.record.workdir / SCRIPT if self.number == 0 else self.folder / "job.sh"

    def job_id(self) -> str | None:
        if known := self.plan.job_id or self._text("id"):
            return known
        started = self.started()
        return started.job_id if started else None

    def plain_id(self) -> str | None:
        job_id = self.job_id()
        return job_id and self.system.plain_id(job_id)

    def __str__(self) -> str:
        job_id = self.plain_id()
        within = "" if self.system.submits else "the cluster in "  # that job goes on without it
        return f"{within}job {job_id}" if job_id else "the job"

    def _text(self, name: str, end: str = "") -> str:
        """The shell writes in place, so its text counts only once it has its end."""
        if name not in self._texts:
            text = files.read_text(self.folder / name) or ""
            text = text if text.endswith(end) else ""
            if not (text or self._verdict):
                return ""
            self._texts[name] = text
        return self._texts[name]

    def _words(self, name: str) -> list[str] | None:
        words = self._text(name, "\n").split()
        return words if len(words) == 3 else None

    def started(self) -> Started | None:
        words = self._words("started")
        return Started(words[0], words[1], float(words[2])) if words else None

    def exit(self) -> Exit | None:
        words = self._words("exit")
        return Exit(int(words[0]), int(words[1]), words[2].strip("-") or None) if words else None

    def time_left(self) -> float:
        """Asked inside the job."""
        started = float(os.environ.get("MPICLUSTER_JOB_START") or time.time())
        return self.job.walltime - max(0.0, time.time() - started)

    @property
    def head_folder(self) -> Path:
        return self.record.launch_folder(self.plan.head)

    def head_has_ended(self) -> bool:
        """As far as its own files tell."""
        return bool({"exit", "outcome.json", "verdict.json"} & set(files.names(self.head_folder)))

    def has_taken_over(self) -> bool:
        """It is a continuation, and runs the script in its turn."""
        return bool(self._text("took-over"))

    def was_signalled(self) -> bool:
        """The batch system has told its ranks to end."""
        return "signalled" in files.names(self.folder)

    def was_preempted(self) -> bool:
        """It was given a grace time, and has ended within it."""
        return "preempted" in files.names(self.folder)

    def note(self, event: Literal["signalled", "preempted"]) -> None:
        with suppress(OSError):  # on a full disk, the batch system's word has to do
            files.claim(self.folder / event, "")

    def is_up(self) -> bool:
        """All its workers have joined, or its head listens."""
        return "up" in files.names(self.folder)

    def mark_up(self) -> None:
        files.claim(self.folder / "up", "")

    def _claim_verdict(self, name: str, verdict: Verdict) -> None:
        # A full disk must not keep a job from being ended; its cause is then worked out afresh.
        with suppress(OSError):
            files.claim(self.folder / name, records.to_json(verdict._asdict()))

    def outcome(self) -> Verdict | None:
        """Why it is ending, as said beforehand by whoever ends it. The first to speak counts."""
        return records.read_or_skip(self.folder / "outcome.json", Verdict) or self._declared

    def declare(self, outcome: Verdict) -> None:
        self._declared = self._declared or outcome  # for us at least, should the disk be full
        self._claim_verdict("outcome.json", outcome)

    def overrule(self, failure: Verdict) -> None:
        """Replace the success that is stored as its outcome, and as its verdict."""
        for name in {"outcome.json", "verdict.json"}.intersection(files.names(self.folder)):
            files.replace(self.folder / name, records.to_json(failure._asdict()))
        self._verdict = None

    def verdict(self) -> Verdict | None:
        """Why it ended. Stored only once the job is known to be gone."""
        self._verdict = self._verdict or records.read_or_skip(self.folder / "verdict.json", Verdict)
        return self._verdict

    @property
    def is_settled(self) -> bool:
        """Its verdict has been read."""
        return self._verdict is not None

    def as_ended(self) -> EndedJob:
        assert self._verdict
        self.job_id(), self.started(), self.exit()
        return EndedJob(self.plan, self._verdict, self._texts.copy())

    def conclude(self, verdict: Verdict) -> None:
        self._claim_verdict("verdict.json", verdict)


class Record:
    """A cluster's folder, inside a workdir that may also hold the user's files."""

    def __init__(self, workdir: Path, stored: ClusterFile) -> None:
        self.workdir, self.stored = workdir, stored
        self.id = stored.id
        self.folder = workdir / (FOLDER_PREFIX + self.id)
        self._launches: dict[str, Launch] = {}

    @classmethod
    def in_workdir(cls, workdir: Path) -> "Record | None":
        stored = _read_cluster_file(workdir / RECORD)
        return None if stored is None else cls(workdir, stored)

    @classmethod
    def in_folder(cls, folder: Path) -> "Record":
        """When a workdir is used again, the earlier record moves into that cluster's folder."""
        for place in (folder, folder.parent):
            stored = _read_cluster_file(place / RECORD)
            if stored and (record := cls(folder.parent, stored)).folder == folder:
                return record
        raise ClusterNotFound(f"Cluster has not been created. There is no record of {folder}.")

    @cached_property
    def request(self) -> Request:
        return Request.from_fields(self.stored.request, self.workdir / RECORD)

    @cached_property
    def context(self) -> Context:
        return records.read(self.folder / CONTEXT, Context) or Context()

    def launch_folder(self, number: int) -> Path:
        return self.folder / f"job{number}-{self.id}"

    def launches(self) -> list[Launch]:
        """The job of the latest head comes first."""
        names = files.names(self.folder)
        new = [name for name in names if name.endswith(self.id) and name not in self._launches]
        ended = None
        if len(new) > ENDED_BATCH:
            ended = records.read_or_skip(self.folder / "ended.json", dict[str, EndedJob])
        for name in new:
            known = ended and ended.get(name)
            if (
                plan := known.plan
                if known
                else records.read(self.folder / name / "plan.json", Plan)
            ):
                self._launches[name] = Launch(self, self.folder / name, plan, known or None)
        launches = sorted(self._launches.copy().values(), key=lambda launch: launch.number)
        for launch in reversed(launches[1 : self.stored.resubmit + 1]):
            if launch.holds_head and launch.has_taken_over():
                return [launch, *(other for other in launches if other is not launch)]
        return launches

    def store_ended(self, launches: Iterable[Launch]) -> None:
        ended = {launch.token: launch.as_ended() for launch in launches}
        with suppress(OSError):  # a look is then only slower
            files.replace(self.folder / "ended.json", records.to_json(ended))

    def head(self) -> HeadReport:
        """What the supervisor last reported."""
        return records.read_or_skip(self.folder / "head.json", HeadReport) or HeadReport()

    def head_stamp(self) -> object:
        """Changes with the report, and is far cheaper to read."""
        with suppress(OSError):
            status = os.stat(self.folder / "head.json")
            return status.st_ino, status.st_mtime_ns
        return None

    def order(self, name: str) -> Order | None:
        return records.read_or_skip(self.folder / f"wish-{name}.json", order_kind(name))

    def stop_order(self) -> StopOrder | None:
        return records.read_or_skip(self.folder / "wish-stop.json", StopOrder)

    def size_order(self, pool: str) -> SizeOrder | None:
        return records.read_or_skip(self.folder / f"wish-size-{pool}.json", SizeOrder)

    def orders(self) -> dict[str, Order]:
        names = [name[5:-5] for name in files.names(self.folder) if name.startswith("wish-")]
        return {name: order for name in names if (order := self.order(name))}

    def is_ended_from_inside(self) -> bool:
        """Its own script or one of its tasks has ordered its end."""
        return any(order.inside for order in self.orders().values())

    def store_order(self, name: str, order: Order) -> None:
        """The last order of a name counts, but for "stop", where the first does."""
        if isinstance(order, SizeOrder) and isinstance(last := self.order(name), SizeOrder):
            order.replaces = [*last.replaces, last.stamp][-20:]
        write = files.claim if name == "stop" else files.replace
        write(self.folder / f"wish-{name}.json", records.to_json(order))

    def renew_lease(self) -> None:
        files.replace(self.folder / "lease", os.urandom(8).hex())

    def lease(self) -> str | None:
        """Changes while a driver lives. Clocks are never compared across hosts."""
        return files.read_text(self.folder / "lease")


def _read_cluster_file(path: Path) -> ClusterFile | None:
    if (fields := records.read(path, records.Fields)) is None:
        return None
    if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
        raise ClusterError(f"{path} is from a newer mpicluster; please upgrade.")
    if missing := [name for name in ("format", "id", "workdir") if name not in fields]:
        raise ClusterNotFound(
            f"Cluster has not been created. {path} is not a cluster's record: "
            f"it lacks {', '.join(missing)}."
        )
    return records.check(fields, ClusterFile, path)


def lease_period(grace: float) -> float:
    return min(30.0, max(0.1, grace / 5))
