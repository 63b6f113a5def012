"""A cluster's worker as a host of ranks: it gets cores from the head, and reaches the other hosts
over Dask's own connections."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, TypeVar

from distributed import Reschedule
from distributed.protocol.serialize import ToPickle
from distributed.utils import thread_state
from distributed.utils_comm import gather_from_workers

from ..base import records
from ..base.records import Fields
from ..batch.runner import TASK_VARIABLES
from ..checkpoints import outcomes
from ..engine.checkpoint_link import CheckpointLink
from ..engine.dask_worker import QuietWorker
from ..engine.mpi_tasks import BlockKey, LendingWorker
from ..errors import ClusterError, InvalidRequest
from ..net.needs import Shape
from ..net.reservation_messages import (
    GPUS,
    OPERATION,
    Ask,
    Drop,
    Grant,
    Release,
    Revoke,
    ToHead,
    ToWorker,
)
from .calls import Unreachable, first_of
from .host import Host, OutOfMemory
from .launching import Site, on_own_node

T = TypeVar("T")
#: If a worker cannot be reached, the head has so long to say that it is lost.
_LOSS_SECONDS = 60.0


class MpiWorker(LendingWorker, QuietWorker):
    def __init__(self, *args: Any, site: Site, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        host = WorkerHost(self, site)
        self.handlers["mpicluster_host"] = host.answer
        self.stream_handlers[OPERATION] = host.hear
        self.startup_information = self.startup_information | {GPUS: lambda _: site.gpus}
        _allow_plain_mpi(site)
        outcomes.set_listener(CheckpointLink(self))


def _allow_plain_mpi(site: Site) -> None:
    """For a task that starts an MPI program, or mpirun, by itself."""
    os.environ.pop("SLURM_STEP_ID", None)  # or Open MPI takes it for one of the cluster's ranks
    added = {
        name: value for name, value in on_own_node(site.cores).items() if name not in os.environ
    }
    os.environ.update(added | {TASK_VARIABLES: " ".join(added)})


class WorkerHost(Host):
    def __init__(self, worker: LendingWorker, site: Site) -> None:
        super().__init__(asyncio.get_running_loop(), site, worker.cores)
        self._worker = worker
        self._inboxes: dict[str, asyncio.Queue[Grant | Revoke]] = {}

    # With the head

    def calling_task(self) -> Any:
        return getattr(thread_state, "key", None)

    async def _tell_head(self, message: ToHead) -> Fields:
        reply = await self._worker.scheduler.mpicluster_cores(message=records.plain(message))
        return dict(reply)

    def hear(self, message: Fields) -> None:
        said: ToWorker = records.check(message, ToWorker, "The head's message")
        if isinstance(said, Drop):
            self.blocks.pop(said.claim, None)
            self._spawn(self.leave(said.claim))
        elif inbox := self._inboxes.get(said.claim):
            inbox.put_nowait(said)
            if isinstance(said, Revoke):
                del self._inboxes[said.claim]
        else:  # its task has not come to the call, or is past it
            self._over.append(said.claim)
            self._spawn(self._tell_head(Release(said.claim)))

    async def with_cores(self, shape: Shape, task: Any, work: Callable[[Grant], Awaitable[T]]) -> T:
        inbox: asyncio.Queue[Grant | Revoke] = asyncio.Queue()
        admission, claim = self._worker.admission(task), os.urandom(8).hex()
        grant: Grant | None = records.check(admission or None, Grant | None, "The head's grant")
        if grant and grant.shape == shape and grant.claim not in self._over:
            claim = grant.claim
            inbox.put_nowait(grant)
        self._inboxes[claim] = inbox
        self._worker.count_caller(task, +1)
        was_asked, has_succeeded, short_of_memory = inbox.empty(), False, None
        try:
            with self._worker.uncounted(task):
                if was_asked:
                    await self._tell_head(Ask(claim, shape, self._worker.address, task))
                said = await inbox.get()
            if isinstance(said, Revoke):
                raise _error(said)
            result = await first_of(self._patiently(work(said)), self._until_revoked(inbox))
            has_succeeded = True
            return result
        except OutOfMemory as error:
            short_of_memory = error.args[0]
        finally:
            self._over.append(claim)
            was_revoked = not self._inboxes.pop(claim, None)
            try:
                if was_asked or was_revoked or not has_succeeded:  # else the task's end says it
                    reply = await self._tell_head(Release(claim, short_of_memory))
            finally:
                self._worker.count_caller(task, -1)
        raise _error(Revoke(claim, reply.get("error")))

    async def _until_revoked(self, inbox: "asyncio.Queue[Any]") -> Any:
        raise _error(await inbox.get())

    async def _patiently(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except Unreachable as error:
            await asyncio.sleep(_LOSS_SECONDS)
            raise ClusterError(f"A worker of this MPI task cannot be reached: {error}") from None

    # With the other workers

    async def ask(
        self, worker: str, method: Callable[..., Awaitable[T]], claim: str, *args: Any
    ) -> T:
        if worker == self._worker.address:
            return await super().ask(worker, method, claim, *args)
        request = ToPickle((method.__name__, claim, *args))
        try:
            error, value = await self._worker.rpc(worker).mpicluster_host(request=request)
        except OSError as lost:
            raise Unreachable(f"{worker}: {lost}") from None
        if error:
            raise error
        return value  # type: ignore[no-any-return]

    async def answer(self, request: tuple[Any, ...]) -> ToPickle[tuple[Exception | None, Any]]:
        await asyncio.wait([served := self._spawn(self._serve(*request))])
        if served.cancelled():
            return ToPickle((Unreachable("it has let go of the task"), None))
        error: Any = served.exception()
        return ToPickle((error, None if error else served.result()))

    # On this worker

    async def _lend(self, claim: str, cores: int) -> None:
        await self._worker.lend(claim, cores)

    async def leave(self, claim: str, keep_as: Hashable = None, was_killed: bool = False) -> bool:
        try:
            return await super().leave(claim, keep_as, was_killed)
        finally:
            self._worker.take_back(claim)

    async def _fetch(self, blocks: Mapping[int, Any]) -> Mapping[int, Any]:
        """If a block is lost, the head revokes the claim, which ends this."""
        worker = self._worker
        keys = {block.key for block in blocks.values() if isinstance(block, BlockKey)}
        data = {key: worker.data[key] for key in keys if key in worker.data}
        while missing := list(keys - data.keys()):
            holders = await worker.scheduler.who_has(keys=missing)
            fetched, _, failed, _ = await gather_from_workers(holders, worker.rpc)
            if failed:
                raise ClusterError(
                    f"The block {failed[0]!r} could not be sent; see cluster.logs()."
                )
            data |= fetched
            await asyncio.sleep(0 if fetched else 0.5)
        return {rank: data[b.key] if isinstance(b, BlockKey) else b for rank, b in blocks.items()}


def _error(revoke: Revoke) -> Exception:
    if revoke.error is None:
        return Reschedule()
    return (InvalidRequest if revoke.is_invalid else ClusterError)(revoke.error)
