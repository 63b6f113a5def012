"""What the head and the workers say to each other about the cores of MPI tasks."""

import math
import operator
from typing import Any

from msgspec import Struct

from ..base.units import count
from ..errors import InvalidRequest
from .messages import Message

#: The operation that carries these messages.
OPERATION = "mpicluster_cores"
#: The attribute by which the head knows a task's needs before it runs: a Shape, or IN_KEYWORDS.
SHAPE, IN_KEYWORDS = "mpi_shape", "in the keywords"
#: The annotation of a task that starts even if no thread is free. It holds its Grant, if any.
ADMITTED = "mpicluster-admitted"
#: Under this name, a worker tells the scheduler how many GPUs its node has.
GPUS = "mpicluster-gpus"


class Shape(Struct, frozen=True):
    """What an MPI task needs. Threads and GPUs are per rank."""

    ranks: int
    nodes: int | None = None
    threads: int = 1
    gpus: int = 0

    @classmethod
    def checked(
        cls, ranks: Any = None, nodes: Any = None, threads: Any = 1, gpus: Any = 0, **_: object
    ) -> "Shape":
        shape = cls(
            _whole("ranks", ranks, 1),
            None if nodes is None else _whole("nodes", nodes, 1),
            _whole("threads", threads, 1),
            _whole("gpus", gpus, 0),
        )
        if (shape.nodes or 1) > shape.ranks:
            raise InvalidRequest(f"nodes: {count(ranks, 'rank')} cannot run on {nodes} nodes")
        return shape

    @property
    def cores(self) -> int:
        return self.ranks * self.threads

    def ranks_on(self, cores: int, gpus: int) -> int:
        """How many fit on a node that has so many."""
        return max(0, min(cores // self.threads, gpus // self.gpus if self.gpus else cores))

    def fewest_nodes(self, cores: int, gpus: int) -> float:
        """Infinite if no number of such nodes would do."""
        each = self.ranks_on(cores, gpus)
        if not each or (self.nodes and self.nodes * each < self.ranks):
            return math.inf
        return self.nodes or math.ceil(self.ranks / each)

    def __str__(self) -> str:
        text = count(self.cores, "core")
        text += f" and {count(self.ranks * self.gpus, 'GPU')}" if self.gpus else ""
        text += f" on {count(self.nodes, 'node')}" if self.nodes else ""
        return f"{text} ({count(self.ranks, 'rank')} of {count(self.threads, 'thread')})"


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InvalidRequest(f"{name}: {value!r} is not a whole number of at least {least}")
    return operator.index(value)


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
