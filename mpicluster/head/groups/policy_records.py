"""What the policy is told of a pool, what it remembers, and what it can decide."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ...base.states import Cause
from ...request import GroupRequest

#: Under `adapt`, a group goes after being unwanted for so long, unless `idle` says otherwise.
IDLE_SECONDS = 5.0


class Phase(Enum):
    #: Also while it is being submitted, and while the batch system does not answer.
    QUEUED = auto()
    STARTING = auto()
    RUNNING = auto()
    #: It has fallen silent, and the cause is not known yet.
    SILENT = auto()
    ENDED = auto()


class Leave(Enum):
    REPLACED = auto()
    EXPIRING = auto()
    SPENT = auto()
    SURPLUS = auto()
    #: It was bought for large tasks, which are through.
    OVERSIZED = auto()


@dataclass(frozen=True)
class Target:
    request: GroupRequest
    minimum: int
    maximum: int
    stopped: bool = False
    idle: float = IDLE_SECONDS


@dataclass(frozen=True)
class Group:
    """A group as observed. One that has ended is shown once, and one that was let go, never."""

    number: int
    nodes: int = 1
    rung: int = 0
    phase: Phase = Phase.RUNNING
    #: Why it has just ended, or lost a worker.
    trouble: Cause | None = None
    #: Whether tasks were running when the trouble came.
    had_tasks: bool = False
    holds_head: bool = False
    busy: bool = False
    holds_results: bool = False
    #: How many nodes of the first rung it takes to hold them.
    results_size: float = 0.0
    #: It has done its `tasks_max`.
    spent: bool = False
    #: It waits because the site allows the user no more jobs, so for one of the others to end.
    over_quota: bool = False
    #: Since it last had a task that had not seceded. Until it runs: since the pool last wanted all
    #: the nodes that it has asked for.
    idle_for: float = 0.0
    time_left: float = math.inf
    #: Tasks wait that it has too little time left for.
    is_late: bool = False
    #: If it was bought for tasks that asked for much: since the last of them.
    oversized_for: float = 0.0


@dataclass(frozen=True)
class Reserved:
    """What a pool's tasks with processes of their own need, of which Dask knows nothing."""

    nodes: int = 0
    #: Of those that wait, one needs so many nodes in one group.
    widest: int = 0
    #: Some that wait are too large for the pool's present rung: the one that they need, and of it
    #: how many nodes.
    rung: int = 0
    large_nodes: int = 0
    #: The groups in which ranks run; those in which they are too large for that rung; and those
    #: that hold results of `map_blocks` which only they can give.
    busy: frozenset[int] = frozenset()
    needed_for_size: frozenset[int] = frozenset()
    holding_blocks: frozenset[int] = frozenset()
    #: Of those that wait, and that some group has too little time left for.
    timeouts: frozenset[float] = frozenset()


@dataclass(frozen=True)
class Observed:
    groups: Sequence[Group] = ()
    #: Tasks that this pool could run are waiting or running.
    has_work: bool = False
    #: Nodes that Dask would like.
    demand: int = 0
    head_time_left: float = math.inf
    reserved: Reserved = Reserved()
    #: The rung that tasks need for their length.
    needed_rung: int = 0
    #: Tasks for which the pool has climbed are still unfinished.
    is_retrying: bool = False
    #: A client has submitted tasks since the last decision.
    has_new_work: bool = False
    #: Not while all that is left are the futures of a lost client.
    may_buy: bool = True


@dataclass(frozen=True)
class History:
    """What one decision hands to the next."""

    #: Retries in a row, which is also the rung of the next launch.
    rung: int = 0
    interruptions: int = 0
    #: The newest group at the last mishap. Only a later one can be a retry that failed again.
    newest_at_interruption: int = -1
    #: Set when a group was given up: the pool does not grow past this until it is scaled anew.
    ceiling: int | None = None
    #: A group ran out of time with nothing to do, so the next waits for work.
    dormant: bool = False
    #: A job has been bought only to hold results. Until new work comes, no other is.
    has_renewed: bool = False
    leaving: Mapping[int, Leave] = field(default_factory=dict)
    #: Leaving groups that take tasks again, since their successor is slow to come.
    standing_in: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Submit:
    rung: int
    nodes: int = 1
    #: Its rung is for tasks that ask for much, and no retry.
    is_for_size: bool = False


@dataclass(frozen=True)
class Retry:
    """Announces a retry. If it is `in_place`, the group now stands for `rung`."""

    group: int
    cause: Cause
    rung: int
    in_place: bool = False


@dataclass(frozen=True)
class Expire:
    """Announces that its successor is due."""

    group: int


@dataclass(frozen=True)
class Exhaust:
    """Fail the tasks to blame. If it is `in_place`, the group now stands for the first rung."""

    group: int
    cause: Cause
    in_place: bool = False


@dataclass(frozen=True)
class GiveUp:
    group: int
    cause: Cause


@dataclass(frozen=True)
class Drain:
    """Give it no new tasks."""

    group: int


@dataclass(frozen=True)
class Resume:
    """Undo a drain: give it tasks again, with no `tasks_max`, until it is drained anew."""

    group: int


@dataclass(frozen=True)
class Retire:
    """Move its results off, and let it go. With `force`, also if some cannot be moved."""

    group: int
    force: bool = False
    #: Leaving groups that may take its results too.
    into: tuple[int, ...] = ()


@dataclass(frozen=True)
class DropResults:
    """Cancel the futures of its results, or they would be computed again, job after job."""

    group: int


@dataclass(frozen=True)
class Cancel:
    group: int


Action = Submit | Retry | Expire | Exhaust | GiveUp | Drain | Resume | Retire | DropResults | Cancel
