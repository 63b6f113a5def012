"""What the head and the workers say to each other about the cores of MPI tasks."""

from typing import Any

from msgspec import Struct

from .messages import Message
from .needs import Shape

#: The operation that carries these messages.
OPERATION = "mpicluster_cores"
#: The annotation of a task that starts even if no thread is free. It holds its Grant, if any.
ADMITTED = "mpicluster-admitted"
#: Under this name, a worker tells the scheduler how many GPUs its node has.
GPUS = "mpicluster-gpus"


class Part(Struct, frozen=True):
    """What one worker gives to an MPI task, and the ranks that it looks after."""

    worker: str
    cores: int
    ranks: tuple[int, ...]
    node: str = ""
    #: Places among the node's GPUs, in the order of the ranks.
    gpus: tuple[int, ...] = ()


class Ask(Message, tag="ask"):
    claim: str
    shape: Shape
    worker: str
    #: None if the caller is not a task's own thread.
    key: Any


class Release(Message, tag="release"):
    claim: str
    #: A worker on the node where the ranks ran out of memory.
    out_of_memory: str | None = None


class Grant(Message, tag="grant"):
    claim: str
    shape: Shape
    #: The first has rank 0.
    parts: tuple[Part, ...]
    #: Tells apart those that have equal parts at one time, so that each finds its own warm world.
    twin: int = 0


class Revoke(Message, tag="revoke"):
    """The ranks must end. Without an error, the task is run again if anybody still wants it."""

    claim: str
    error: str | None = None
    is_invalid: bool = False


class Drop(Message, tag="drop"):
    """Let go of all that is kept for a claim: cores, ranks and blocks."""

    claim: str


ToHead = Ask | Release
ToWorker = Grant | Revoke | Drop
