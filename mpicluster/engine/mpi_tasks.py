"""The tasks of `mpi.map_blocks`, as Dask's graphs hold them."""

from typing import NamedTuple

from dask._task_spec import Task
from dask.typing import Key


class _Unfused(Task):
    """The head must be able to recognise it."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


class Collective(_Unfused):
    """Its arguments are blocks, one for each rank. In a cluster it gets only their keys."""

    __slots__ = ()


class TakeBlock(_Unfused):
    """Its arguments are a Collective and a rank. If it can, it runs where that rank did."""

    __slots__ = ()


class BlockKey(NamedTuple):
    key: Key
