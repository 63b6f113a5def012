"""What a cluster's JSON files hold, in format 1. Give a new field a default."""

import os
import time

from msgspec import UNSET, Struct, UnsetType, field

from ..base.records import Fields
from ..base.states import Cause, Verdict

FORMAT = 1
KEPT_NOTICES = 50


class SpecSource(Struct):
    path: str
    real_path: str


class Endpoint(Struct):
    """One of the addresses on which a head listens."""

    interface: str
    host: str
    http_port: int
    address: str = ""


class DoctorBrief(Struct):
    workdir: str
    cwd: str
    endpoints: list[Endpoint]


class ClusterFile(Struct):
    """cluster.json."""

    job_id: str | int | None
    workdir: str
    job_script: str | None
    batch_system: str
    datetime: str
    format: int = 0
    id: str = ""
    submitted: float = 0
    cwd: str = ""
    made_workdir: bool = False
    spec: SpecSource | None = None
    #: A file and its arguments, to be run inside the head's job.
    script: list[str] = []
    #: Checked when it is first used, as `Record.request`.
    request: Fields = {}
    doctor: DoctorBrief | None = None
    #: The request as it was made, if the site's rules changed what was left to us.
    asked: Fields = {}
    #: So many continuations are queued, which are jobs 1 to this.
    resubmit: int = 0
    #: The interpreter that made the cluster.
    python: str = ""


class Context(Struct):
    """context.json: what the jobs take over from the driver that made the cluster."""

    #: Dask's settings that are the user's own, and the DASK_ variables that went into them.
    config: Fields = {}
    variables: dict[str, str] = {}
    #: Variables that must be set, or with None unset, before Python starts.
    startup: dict[str, str | None] = {}
    #: The driver's `sys.prefix`, and what it had in `sys.path` around its installed packages.
    prefix: str = ""
    path_before: list[str] = []
    path_after: list[str] = []
    #: The modules that the user has named, or else those that we chose.
    preload: list[str] | None = None
    default_preload: list[str] = []


class Plan(Struct):
    """plan.json: one job, as it is about to be submitted."""

    number: int
    pool: str | None
    rung: int
    system: str
    #: Checked as `Launch.job`.
    job: Fields
    created: float = 0
    job_id: str | None = None
    #: Where it was submitted.
    host: str = ""
    #: The number of its head's job, which for a head is its own.
    head: int = 0


class EndedJob(Struct):
    """An entry of ended.json, which spares a look the files of each job that has ended."""

    plan: Plan
    verdict: Verdict
    #: Of its files `id`, `started` and `exit`.
    texts: dict[str, str]


class PoolReport(Struct):
    minimum: int
    maximum: int
    nodes_wanted: int
    nodes: int = 0
    workers: int = 0
    retries: int = 0
    failure: str | None = None


class GroupReport(Struct):
    #: While it is queued.
    reason: str | None = None
    expected_start: str | None = None
    #: Why it was replaced while its job was still well.
    cause: Cause | None = None
    ended_at: float | None = None
    cpus: int = 0
    cpu_seconds: float = 0
    #: Of its fullest node.
    peak_memory: int = 0
    memory: int = 0
    #: The most bytes that a node had on disk, on average over its nodes.
    peak_spill: int = 0
    #: For which its workers ran many tasks at once, on one core's worth of CPU time.
    gil_seconds: float = 0
    #: While it runs: why its nodes are paid for.
    kept_for: str = ""


class TaskReport(Struct):
    done: int = 0
    running: int = 0
    waiting: int = 0
    failed: int = 0
    #: The key of the task that has been running for longest, and its seconds.
    longest: tuple[str, float] | None = None
    #: The first tasks that failed, each with its error on one line.
    errors: tuple[tuple[str, str], ...] = ()
    #: How people know the tasks of this report, by key.
    calls: dict[str, str] = {}
    #: The tasks that were running when the head's own time ran out, with their seconds.
    cut_short: tuple[tuple[str, float], ...] = ()
    #: How many results `checkpoint` has reused, and why others were computed again.
    checkpoints: tuple[str, ...] = ()


class Unheard(Struct):
    """Tasks that have failed for good, and whose errors nobody has fetched."""

    count: int = 0
    #: Beside those: the tasks of `fire_and_forget` that have not ended.
    unfinished: int = 0
    #: Of the first that have failed, by key.
    errors: dict[str, str] = {}
    calls: dict[str, str] = {}


class HeadReport(Struct):
    """head.json."""

    #: Counts the reports, so it is zero until the head has written one.
    beat: int = 0
    time: float = 0
    endpoints: list[Endpoint] = []
    #: It can take work; and all the workers that are wanted have joined.
    ready: bool = False
    settled: bool = False
    #: Of the latest order of each name that it has carried out.
    stamps: dict[str, str] = {}
    workers: int = 0
    workers_wanted: int = 0
    cores: int = 0
    memory: int = 0
    pools: dict[str, PoolReport] = {}
    groups: dict[int, GroupReport] = {}
    #: When and why it will end if nothing changes.
    ends: tuple[float | None, str] | None = None
    ends_for_grace: bool = False
    notices: list[tuple[int, str]] = []
    #: When each was given, by its number.
    notice_times: dict[int, float] = {}
    failed_tasks: list[str] = []
    #: Of clients that were lost.
    kept_futures: int = 0
    unheard: Unheard = field(default_factory=Unheard)
    #: Why work makes no progress just now.
    trouble: str | None = None
    #: Of mpicluster. Its groups must have the same.
    version: str = ""
    tasks: TaskReport | None = None

    def for_next_head(self) -> "HeadReport":
        return HeadReport(
            time=self.time,
            groups=self.groups,
            notices=self.notices,
            notice_times=self.notice_times,
            tasks=self.tasks,
        )

    def add_notice(self, text: str) -> None:
        number = self.notices[-1][0] + 1 if self.notices else 1
        self.notices = [*self.notices, (number, text)][-KEPT_NOTICES:]
        self.notice_times = self.notice_times | {number: time.time()}
        self.notice_times.pop(number - KEPT_NOTICES, None)


class Order(Struct, kw_only=True):
    """wish-NAME.json: what a user wants of the head."""

    #: Lets the head act once on an order that reaches it both as a file and as a call.
    stamp: str = field(default_factory=lambda: os.urandom(8).hex())
    #: Given by a task or script of the cluster itself.
    inside: bool = False


class StopOrder(Order):
    by: str
    #: The worker and thread of the task that gave it, which may finish first.
    worker: str | UnsetType = UNSET
    thread: int | None = None


class SizeOrder(Order):
    minimum: int
    maximum: int
    stopped_by: str | None = None
    #: The stamps of the orders just before it, which a slow file system may still show.
    replaces: list[str] = []
    #: Seconds for which idle nodes are kept.
    idle: float | None = None


class ScriptOrder(Order):
    """A script or a `with` block is to say how the run went. Until then it has not succeeded."""

    what: str
    #: It has failed, after it had handed over its tasks.
    failure: str | None = None


def order_kind(name: str) -> type[Order]:
    if name == "script":
        return ScriptOrder
    if name in ("stop", "drain"):
        return StopOrder
    return SizeOrder if name.startswith("size-") else Order


class ListEntry(Struct):
    """A file in the list of clusters."""

    folder: str
    format: int
    #: So that the cluster can still be stopped when its folder is gone.
    name: str = ""
    tags: tuple[str, ...] = ()
    system: str | None = None
