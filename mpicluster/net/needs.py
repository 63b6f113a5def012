"""What a task needs of the place where it runs."""

import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..base.units import count, format_memory, parse_memory, parse_timeout
from ..errors import InvalidRequest

T = TypeVar("T", int, float)
#: The Dask annotation that names a task's pool.
POOL = "mpicluster-pool"
#: The attribute by which the head knows a function's shape before it runs: a Shape, or IN_KEYWORDS.
SHAPE, IN_KEYWORDS = "mpi_shape", "in the keywords"
#: GPUs are counted in so many parts each.
GPU_PARTS = 1000
Limit = Literal["memory", "timeout"]


class Shape(Struct, frozen=True):
    """What a task's own processes need. Threads and GPUs are for each rank."""

    ranks: int
    nodes: int | None = None
    threads: int = 1
    gpus: float = 0
    #: Ladders, of which the first value is in force. Memory is for all ranks together.
    memory: tuple[int, ...] = ()
    timeout: tuple[float, ...] = ()

    @classmethod
    def checked(
        cls,
        ranks: Any = None,
        nodes: Any = None,
        threads: Any = 1,
        gpus: Any = 0,
        memory: Any = None,
        timeout: Any = None,
        **_: object,
    ) -> "Shape":
        shape = cls(
            ranks=whole("ranks", ranks),
            nodes=None if nodes is None else whole("nodes", nodes),
            threads=whole("threads", threads),
            gpus=_gpus(gpus),
            memory=_ladder("memory", memory, parse_memory),
            timeout=_ladder("timeout", timeout, _seconds),
        )
        if (shape.nodes or 1) > shape.ranks:
            raise InvalidRequest(f"nodes: {count(ranks, 'rank')} cannot run on {nodes} nodes")
        return shape

    @property
    def cores(self) -> int:
        return self.ranks * self.threads

    @property
    def memory_per_rank(self) -> int:
        return self.memory[0] // self.ranks if self.memory else 0

    @property
    def gpu_parts(self) -> int:
        """Of each GPU that a rank has."""
        return math.floor(min(1, self.gpus) * GPU_PARTS)

    def climbed(self, limit: Limit, rungs: int = 1) -> "Shape":
        return replace(self, **{limit: getattr(self, limit)[rungs:]})

    def ranks_on(self, cores: int, gpus: list[int], memory: float) -> int:
        """How many fit on a node. `gpus` has the free parts of each."""
        ranks = cores // self.threads
        if self.gpus:
            shares = sum(free // self.gpu_parts for free in gpus)
            ranks = min(ranks, shares // math.ceil(self.gpus))
        if self.memory_per_rank and memory < math.inf:
            ranks = min(ranks, int(memory // self.memory_per_rank))
        return max(0, ranks)

    def __str__(self) -> str:
        parts = [count(self.cores, "core")]
        if self.gpus:
            gpus = self.ranks * self.gpus
            parts.append(f"{gpus:g} GPU" if gpus <= 1 else f"{gpus:g} GPUs")
        if self.memory:
            parts.append(format_memory(self.memory[0]))
        text = " and ".join(parts)
        if self.nodes:
            text += f" on {count(self.nodes, 'node')}"
        if self.ranks > 1:
            text += f" ({count(self.ranks, 'rank')} of {count(self.threads, 'thread')})"
        return text


def whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise InvalidRequest(f"{name}: {value!r} is not a whole number of at least 1")
    return operator.index(value)


def _gpus(value: Any) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if number >= 0 and number.is_integer():
            return int(number)
        if 1 / GPU_PARTS <= number < 1:
            return number
    raise InvalidRequest(f"gpus: {value!r} is neither a whole number nor a part of one, as 0.5")


def _seconds(value: object) -> float:
    if (seconds := parse_timeout(value)) <= 0:
        raise InvalidRequest(f"{value!r} leaves no time; None is no limit")
    return seconds


def _ladder(name: str, given: Any, parse: Callable[[object], T]) -> tuple[T, ...]:
    if given is None:
        return ()
    try:
        ladder = tuple(map(parse, given if isinstance(given, list | tuple) else [given]))
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}") from None
    if not ladder or any(map(operator.gt, ladder, ladder[1:])):
        raise InvalidRequest(f"{name}: {given!r} is not a list of values, the smallest first")
    return ladder


class Needs(Struct, frozen=True):
    """The default is an ordinary task, which may run on any worker's thread."""

    pool: str | None = None
    #: Of processes of its own, for which the head reserves room.
    shape: Shape | None = None
    #: The time that a job must have left for it.
    seconds: float = 0
    #: The lowest rung of its pool's ladder that will do.
    rung: int = 0
