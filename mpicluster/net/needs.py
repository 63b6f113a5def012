"""What a task needs of the place where it runs."""

import math
import operator
from typing import Any

from msgspec import Struct

from ..base.units import count
from ..errors import InvalidRequest

#: The Dask annotation that names a task's pool.
POOL = "mpicluster-pool"
#: The attribute by which the head knows a function's shape before it runs: a Shape, or IN_KEYWORDS.
SHAPE, IN_KEYWORDS = "mpi_shape", "in the keywords"


class Shape(Struct, frozen=True):
    """What an MPI task needs. Threads and GPUs are per rank."""

    ranks: int
    nodes: int | None = None
    threads: int = 1
    gpus: int = 0
    memory: tuple[int, ...] = ()
    timeout: tuple[float, ...] = ()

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


class Needs(Struct, frozen=True):
    """The default is an ordinary task, which may run on any worker's thread."""

    pool: str | None = None
    #: Of processes of its own, for which the head reserves room.
    shape: Shape | None = None
    #: The time that a job must have left for it.
    seconds: float = 0
    #: The lowest rung of its pool's ladder that will do.
    rung: int = 0
