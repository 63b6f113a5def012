"""A collective over the blocks of a Dask array: one task that runs the ranks, and one for each
block that takes its result."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import dask.array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import TaskRef

from ..engine.mpi_tasks import BlockKey, Collective, TakeBlock
from ..errors import InvalidRequest
from ..hosting import calls
from ..hosting.caller import Caller
from ..hosting.calls import KeptBlocks
from ..hosting.functions import Function
from ..hosting.servers import Call
from ..net.needs import Shape


class _OverBlocks(Function):
    def __call__(self, /, *blocks: Any, **_: Any) -> Any:
        call, keep = Call(bytes(self._sealed), (), {}), any(isinstance(b, BlockKey) for b in blocks)
        return calls.call(self.mpi_shape, self._server((), {}), call, blocks, keep)


def _take(results: list[Any] | KeptBlocks, rank: int, shape: tuple[float, ...]) -> Any:
    if isinstance(results, KeptBlocks):
        block = Caller.current().take_block(results.reservation, results.workers[rank], rank)
    else:
        block = results[rank]
    found = getattr(block, "shape", None)
    if found is None or (found != shape and not any(map(math.isnan, shape))):
        what = type(block).__name__ if found is None else f"an array of shape {found}"
        raise ValueError(f"Rank {rank} returned {what} for a block of shape {shape}.")
    return block


def map_blocks(f: Callable[[Any], Any], array: Any, dtype: Any, threads: int) -> dask.array.Array:
    if not isinstance(array, dask.array.Array):
        raise InvalidRequest(
            f"array: a {type(array).__name__} is not a Dask array. Of a chunked xarray, pass .data"
        )
    function = _OverBlocks(f, Shape.checked(array.npartitions, threads=threads))
    token = tokenize(f, array, dtype, threads)
    name, collective = f"{function.__name__.strip('<>')}-{token}", f"mpi-{token}"
    places = list(product(*map(range, array.numblocks)))
    blocks = (TaskRef((array.name, *place)) for place in places)
    layer: dict[Any, Any] = {collective: Collective(collective, function, *blocks)}
    for rank, (place, shape) in enumerate(zip(places, product(*array.chunks), strict=True)):
        layer[(name, *place)] = TakeBlock((name, *place), _take, TaskRef(collective), rank, shape)
    graph = HighLevelGraph.from_collections(name, layer, dependencies=[array])  # type: ignore[list-item]
    meta = dask.array.utils.meta_from_array(array, dtype=array.dtype if dtype is None else dtype)
    return dask.array.Array(graph, name, array.chunks, meta=meta)
