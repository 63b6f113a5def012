"""What drivers and ranks send to the head, and what it sends them. A driver may be of a later
release than the head, so give a new field a default."""

from typing import Any

from msgspec import Struct

from ..base.records import Fields
from ..base.timeouts import STOP_SECONDS
from ..store.formats import Unheard
from .needs import Shape

#: The annotation of a call whose key is a tuple, as those of an array's pieces are.
IS_CALL = "mpicluster-call"
#: The operations that carry a `TimeBudget`, and by which a worker hands a task back.
TIME_BUDGET, TOO_LONG = "mpicluster-time", "mpicluster-too-long"
#: In the scheduler's identity: the folder of the head's job, by which a client knows it as ours.
HEAD_FOLDER = "mpicluster"
#: There too: for how long a lost client's futures are kept.
GRACE = "mpicluster-grace"
#: The operations by which a client asks for the keys of kept futures, and takes them.
KEPT_KEYS, TAKE_KEPT = "mpicluster_kept_keys", "mpicluster-take"
#: The operations by which a client says that it is ours, and which errors its user has fetched.
GREETING, FETCHED, RETRIED = "mpicluster-client", "mpicluster-fetched", "mpicluster-retried"
#: The operation by which a worker says that the kernel has killed a task's program for memory.
PROGRAM_KILLED = "mpicluster_program_killed"
#: The operation that carries a `TaskNote`.
TASK_NOTE = "mpicluster-task"
#: The operations by which a worker gives its node its `Holdings`, and is told its memory limit.
HOLDINGS, MEMORY_LIMIT = "mpicluster_holdings", "mpicluster_memory_limit"
#: Among what a worker says of itself as it joins: texts for the user.
NOTICES = "mpicluster-notices"


class Message(Struct, tag_field="op"):
    pass


class Delivery(Message, tag="wish"):
    name: str
    #: An order of the kind that goes with the name.
    wish: Fields


class AwaitFlush(Message, tag="flushed"):
    """Is answered once the head has all that these clients submitted before their marks."""

    marks: list[str]


class AskUnheard(Message, tag="unheard"):
    pass


class StoreEvents(Message, tag="store-events"):
    """Is answered once the log of tasks is up to date."""


class Reply(Struct, omit_defaults=True):
    error: str | None = None
    unheard: Unheard | None = None


class Hello(Struct):
    """A rank's first message."""

    group: int
    rank: int
    host: str
    cpus: int
    memory: int
    workers: int
    time_left: float
    #: Its workers' address on a fabric, and the one by which the head is to reach them.
    detour: tuple[str, str] | None = None


class NodeUsage(Message, tag="usage"):
    cpu: float
    peak: int


class WorkerOutOfMemory(Message, tag="memory"):
    worker: str | None
    used: int


class ProgramKilled(Message, tag="killed"):
    """For memory, by the kernel. Its task may not have noticed."""


class WorkerDied(Message, tag="died"):
    worker: str | None
    status: int | None


class ExitRank(Message, tag="exit"):
    status: int
    #: For the programs that tasks have started to save their state.
    seconds: float = STOP_SECONDS


class EndPrograms(Message, tag="end-programs"):
    """The walltime is near."""

    seconds: float


class TimeBudget(Struct):
    """Tells a worker which tasks to leave to a successor."""

    left: float
    #: The longest task that a successor could finish.
    longest: float
    #: The seconds that tasks need, by their kind.
    kinds: dict[str, float]
    #: The keys, as text, of tasks that no successor could be given.
    pinned: list[str]


class TaskNote(Struct, omit_defaults=True):
    """What a worker knows of a running task, and Dask does not tell."""

    key: Any
    #: Processes of its own have been started, the first of them on that worker's node.
    first_worker: str | None = None
    shape: Shape | None = None
    #: Relative to the cluster's folder.
    log: str | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    #: Its result came from a checkpoint.
    is_reused: bool = False
    #: This attempt is over, and another follows.
    cut_short_by: str | None = None


class Team(Struct):
    """The processes of one task, or of none just now, that one worker looks after."""

    wrappers: list[int] = []
    launchers: list[int] = []
    #: What is reserved for them.
    memory: int = 0
    is_idle: bool = False


class Holdings(Struct):
    """What a worker has set aside for the processes of tasks."""

    worker: int
    cpus: list[int] = []
    memory: int = 0
    teams: list[Team] = []


class KillWorker(Message, tag="kill"):
    worker: str


FromDriver = Delivery | AwaitFlush | AskUnheard | StoreEvents
FromRank = NodeUsage | WorkerOutOfMemory | WorkerDied | ProgramKilled
ToRank = ExitRank | EndPrograms | KillWorker
