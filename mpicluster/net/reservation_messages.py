"""What the head and the workers say to each other about room for a task's own processes.

Cores and GPUs go by their place among those of their node, counted from 0.
"""

from typing import Any, Literal

from msgspec import Struct

from .messages import Message
from .needs import Limit, Shape

#: The operation that carries these messages.
OPERATION = "mpicluster_reservations"
#: The annotation of a task that starts even if no thread is free. It holds its Assignment, if any.
ADMITTED = "mpicluster-admitted"
#: Under this name, a worker that joins makes its Offer.
OFFER = "mpicluster-offer"
#: The resource of Dask's by which an ordinary task asks for its worker's GPUs.
GPU_RESOURCE = "GPU"


class Offer(Struct, frozen=True):
    """What a node has for the tasks' own processes, and which of its cores are one worker's."""

    cores: int
    gpus: int
    memory: int
    own_cores: tuple[int, ...] = ()
    #: How many worlds that span nodes its network can carry at once. None is any number.
    network_slots: int | None = None


class Seat(Struct, frozen=True):
    """Where on its node one rank runs."""

    rank: int
    cores: tuple[int, ...] = ()
    gpus: tuple[int, ...] = ()


class Part(Struct, frozen=True):
    """What one worker gives up for a task, and the ranks that it looks after."""

    worker: str
    #: Its node's place in its job.
    node: int = 0
    cores: tuple[int, ...] = ()
    seats: tuple[Seat, ...] = ()
    #: All that the task has on this node, since an idle process of any worker may hold them.
    gpus: tuple[int, ...] = ()
    network_slot: int | None = None


class Ask(Message, tag="ask"):
    reservation: str
    shape: Shape
    worker: str
    #: None if the caller is not a task's own thread.
    key: Any
    #: The name of the function or program.
    kind: str
    #: The task has made an earlier call, whose work a new start would repeat.
    has_called: bool = False


class Release(Message, tag="release"):
    reservation: str
    #: It has passed this limit of its own, and is to run again with the next.
    passed: Limit | None = None
    #: A worker of the node that has run out of memory.
    out_of_memory: str | None = None
    #: What the launchers said, if none could start a rank.
    unlaunched: str | None = None


class Used(Message, tag="used"):
    """By a call with a ladder that has succeeded."""

    key: Any
    kind: str
    shape: Shape
    peak_memory: int
    seconds: float


class AskStep(Message, tag="ask step"):
    """Is answered when the batch system's controller can bear another."""


class Notice(Message, tag="notice"):
    """For the user, about that worker's job."""

    worker: str
    text: str


class Answer(Struct):
    #: To a Release: raise this. Without it, a task that has not succeeded runs again.
    error: str | None = None


class Assignment(Message, tag="assignment"):
    reservation: str
    #: With the rungs that the task starts on.
    shape: Shape
    #: The first has rank 0.
    parts: tuple[Part, ...]


class Revoke(Message, tag="revoke"):
    """The ranks must end. Without an error, the task is run again if anybody still wants it."""

    reservation: str
    error: str | None = None
    error_type: Literal["ClusterError", "InvalidRequest"] = "ClusterError"


class Drop(Message, tag="drop"):
    """Let go of all that is kept for a reservation: cores, ranks and blocks."""

    reservation: str


ToHead = Ask | Release | Used | AskStep | Notice
ToWorker = Assignment | Revoke | Drop
